//! Reads the inside of a tool call: `<function=NAME>` with `<parameter=KEY>` blocks, or JSON.

use serde_json::{Map, Value};

use super::schema;

const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

pub(super) enum Verdict {
    Calls(Vec<ToolCall>),
    /// A value is still open, so the closing tag that followed was part of it.
    Unfinished,
    /// Not a call of a declared tool.
    Text,
}

pub(super) fn parse(body: &str, tools: &[Value]) -> Verdict {
    let body = body.trim();
    if body.starts_with(['{', '[']) {
        parse_json(body, tools)
    } else {
        parse_tags(body, tools).unwrap_or(Verdict::Text)
    }
}

/// As [`parse`], when no more text will come: closing tags that the model left out are supplied.
pub(super) fn parse_at_end(body: &str, tools: &[Value]) -> Verdict {
    let Some(open) = body.trim_end().strip_suffix(END_FUNCTION) else { return parse(body, tools) };
    match parse(body, tools) {
        Verdict::Unfinished => parse(&format!("{open}{END_PARAMETER}{END_FUNCTION}"), tools),
        verdict => verdict,
    }
}

fn declared<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

fn parse_json(body: &str, tools: &[Value]) -> Verdict {
    let items = match serde_json::from_str(body) {
        Ok(Value::Array(items)) => items,
        Ok(item) => vec![item],
        Err(error) if error.is_eof() => return Verdict::Unfinished,
        Err(_) => return Verdict::Text,
    };
    let call = |item: &Value| {
        let name = item["name"].as_str().filter(|name| declared(tools, name).is_some())?;
        let arguments = match item.get("arguments").or_else(|| item.get("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(text)) => serde_json::from_str(text).ok()?,
            Some(value) => value.as_object()?.clone(),
        };
        Some(ToolCall { name: name.into(), arguments })
    };
    let calls: Option<Vec<_>> = items.iter().map(call).collect();
    calls.filter(|calls| !calls.is_empty()).map_or(Verdict::Text, Verdict::Calls)
}

fn parse_tags(mut rest: &str, tools: &[Value]) -> Option<Verdict> {
    let mut calls = Vec::new();
    while calls.is_empty() || !rest.is_empty() {
        let (name, inside) = rest.strip_prefix("<function=")?.split_once('>')?;
        let parameters = &declared(tools, name.trim())?["parameters"];
        let mut arguments = Map::new();
        rest = inside.trim_start();
        while let Some(parameter) = rest.strip_prefix(PARAMETER) {
            let (key, text) = parameter.split_once('>')?;
            let Some((text, after)) = split_value(text) else { return Some(Verdict::Unfinished) };
            // One line end on each side is layout; all other whitespace is data.
            let text = text.strip_prefix('\n').unwrap_or(text);
            let text = text.strip_suffix('\n').unwrap_or(text);
            arguments.insert(key.trim().into(), schema::typed(text, key.trim(), parameters));
            rest = after;
        }
        if !rest.is_empty() {
            rest = rest.strip_prefix(END_FUNCTION)?.trim_start();
        }
        calls.push(ToolCall { name: name.trim().into(), arguments });
    }
    Some(Verdict::Calls(calls))
}

/// A value ends at the first closing tag that the call's own markup follows; any other is quoted.
fn split_value(text: &str) -> Option<(&str, &str)> {
    text.match_indices(END_PARAMETER)
        .map(|(start, tag)| (&text[..start], text[start + tag.len()..].trim_start()))
        .find(|(_, after)| after.is_empty() || after.starts_with(PARAMETER) || after.starts_with(END_FUNCTION))
}
