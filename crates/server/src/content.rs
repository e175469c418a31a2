//! Reads the text of a message's content, and the arguments of a call in the history, for every protocol.

use serde_json::{Map, Value};

use crate::error::Refusal;
use crate::field::Field;

const MEDIA: [&str; 8] =
    ["image", "image_url", "input_image", "input_audio", "video_url", "file", "input_file", "document"];
const LEFT_OUT: &str = "[an attachment that this model cannot read]";

/// What to do with an image, a sound or a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Media {
    /// The user has just attached it, and should learn that it cannot be seen.
    Refuse,
    /// It is history, and a refusal would come again with every later turn.
    Mention,
}

impl Media {
    pub fn of_message(from_user: bool, index: usize, messages: &Field<'_>) -> Self {
        let is_last = messages.value.as_array().is_some_and(|messages| index + 1 == messages.len());
        if from_user && is_last { Self::Refuse } else { Self::Mention }
    }
}

/// A string, or parts whose texts are joined by `separator`.
pub(crate) fn text(content: &Field<'_>, separator: &str, media: Media) -> Result<String, Refusal> {
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Null | Value::Array(_) => {
            let texts = content.items()?.filter_map(|item| part(&item, media).transpose());
            Ok(texts.collect::<Result<Vec<_>, _>>()?.join(separator))
        }
        _ => Err(content.invalid("must be a string or an array of parts")),
    }
}

/// A part of an unknown kind has no text.
pub(crate) fn part<'a>(part: &Field<'a>, media: Media) -> Result<Option<&'a str>, Refusal> {
    if let Value::String(text) = part.value {
        return Ok(Some(text));
    }
    part.object()?;
    match part.get("type").string()?.unwrap_or("text") {
        "text" | "input_text" | "output_text" => part.get("text").required_string().map(Some),
        "document" if part.value["source"]["type"] == "text" => part.get("source").get("data").string(),
        kind if !MEDIA.contains(&kind) => Ok(None),
        _ if media == Media::Mention => Ok(Some(LEFT_OUT)),
        _ => Err(part.get("type").invalid("must be text: images, sound and files cannot be read")),
    }
}

/// Those that were cut off count as none.
pub(crate) fn arguments(value: &Value) -> Map<String, Value> {
    match value {
        Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
        Value::Object(arguments) => arguments.clone(),
        _ => Map::new(),
    }
}
