//! From a chat request's messages and tools to a conversation.

use serde_json::{Map, Value, json};

use crate::error::Refusal;
use crate::field::Field;
use crate::{Conversation, Message, Role, ToolCall};

pub(super) fn conversation(body: &Field<'_>) -> Result<Conversation, Refusal> {
    let list = body.get("messages");
    let messages: Vec<_> = list.items()?.map(|item| message(&item)).collect::<Result<_, _>>()?;
    if messages.is_empty() {
        return Err(list.invalid("is required, and must hold at least one message"));
    }
    let effort = body.get("reasoning_effort").or(body.get("reasoning").get("effort"));
    Ok(Conversation {
        messages,
        tools: tools(body)?,
        effort: effort.string()?.map(str::parse).transpose().map_err(|problem| effort.invalid(problem))?,
        variables: body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default(),
    })
}

fn message(field: &Field<'_>) -> Result<Message, Refusal> {
    field.object()?;
    let role = match field.get("role").required_string()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(field.get("role").invalid("must be system, developer, user, assistant or tool")),
    };
    let content = field.get("content");
    if content.value.is_null() && matches!(role, Role::System | Role::User) {
        return Err(content.invalid("is required"));
    }
    Ok(Message {
        role,
        content: text(&content, role)?,
        reasoning: field.get("reasoning_content").or(field.get("reasoning")).value.as_str().map(String::from),
        calls: field.get("tool_calls").items()?.map(|item| call(&item)).collect::<Result<_, _>>()?,
        answers: field.get("tool_call_id").string()?.map(String::from),
    })
}

/// What a user attaches must be seen or refused. Parts of the history that are not text are left out, since a
/// refusal would come again with every later turn.
fn text(content: &Field<'_>, role: Role) -> Result<String, Refusal> {
    match content.value {
        Value::String(text) => return Ok(text.clone()),
        Value::Null | Value::Array(_) => {}
        _ => return Err(content.invalid("must be a string or an array of parts")),
    }
    let mut text = String::new();
    for part in content.items()? {
        match part.value.as_str() {
            Some(plain) => text += plain,
            None => match part.get("type").string()?.unwrap_or("text") {
                "text" | "input_text" | "output_text" => text += part.get("text").required_string()?,
                _ if matches!(role, Role::Assistant | Role::Tool) => {}
                _ => return Err(part.get("type").invalid("must be \"text\": images, sound and files cannot be read")),
            },
        }
    }
    Ok(text)
}

fn call(field: &Field<'_>) -> Result<(String, ToolCall), Refusal> {
    let function = field.get("function");
    // The history may hold arguments that were cut off.
    let arguments = match function.get("arguments").value {
        Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
        Value::Object(arguments) => arguments.clone(),
        _ => Map::new(),
    };
    let id = field.get("id").string()?.unwrap_or_default();
    Ok((id.into(), ToolCall { name: function.get("name").required_string()?.into(), arguments }))
}

fn tools(body: &Field<'_>) -> Result<Vec<Value>, Refusal> {
    let mut tools = Vec::new();
    for tool in body.get("tools").items()? {
        // Hosted tools, such as a web search, are skipped: nothing here could run them.
        if tool.get("type").string()?.is_none_or(|kind| kind == "function") {
            let function = tool.get("function");
            function.get("name").required_string()?;
            function.get("parameters").object()?;
            tools.push(json!({"type": "function", "function": function.value}));
        }
    }
    let choice = body.get("tool_choice");
    match choice.value.as_str() {
        Some("none") => Ok(Vec::new()),
        Some("auto") => Ok(tools),
        _ if choice.value.is_null() => Ok(tools),
        _ => Err(choice.invalid("must be \"auto\" or \"none\": a call cannot be forced")),
    }
}
