//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escapes.

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind};

use crate::mask::STAND_INS;

/// Above the 128 levels that a JSON request may have.
const MAX_DEPTH: usize = 160;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

pub(crate) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_INDENT)),
        None => indent.as_str().unwrap_or_default().to_owned(),
    });
    let (after_item, after_key) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = options.get::<Option<Value>>("ensure_ascii")?.or(ensure_ascii);
    let style = Style {
        ensure_ascii: ensure_ascii.is_some_and(|flag| flag.is_true()),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        after_item,
        after_key,
    };
    options.assert_all_used()?;
    let mut json = String::new();
    style.write(value, 0, &mut json)?;
    Ok(json)
}

impl Style {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let invalid = |why: String| Err(Error::new(ErrorKind::InvalidOperation, why));
        match value.kind() {
            _ if depth > MAX_DEPTH => return invalid(format!("tojson: more than {MAX_DEPTH} levels of nesting")),
            ValueKind::None | ValueKind::Undefined => json.push_str("null"),
            ValueKind::Bool => json.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => json.push_str(&value.to_string()),
            ValueKind::Number => json.push_str(&python_float(f64::try_from(value.clone())?)),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default(), json),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, json)?,
            kind => return invalid(format!("tojson: a {kind} has no JSON form")),
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                json.push_str(&self.after_item);
            }
            self.start_line(depth + 1, json);
            if is_map {
                self.write_string(&item.to_string(), json);
                json.push_str(&self.after_key);
                self.write(&value.get_item(item)?, depth + 1, json)?;
            } else {
                self.write(item, depth + 1, json)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth, json);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, json: &mut String) {
        let quoted = serde_json::to_string(text).unwrap_or_default();
        if !self.ensure_ascii {
            return json.push_str(&quoted);
        }
        for letter in quoted.chars() {
            // A stand-in must stay one character, to be swapped back.
            if letter <= '~' || STAND_INS.contains(&letter) {
                json.push(letter);
            } else {
                json.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }
}

/// Rust and Python pick the same digits and notation; Python signs and pads the exponent.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
