//! Where a conversation's pictures stand in its prompt.
//!
//! A message with pictures has a list of parts as its content: `{"type": "text", "text": ...}` and `{"type": "image"}`.

use serde_json::Value;

use crate::mask::Mask;
use crate::tokenizer::Literals;

/// The control token that stands for a picture, once in the result of [`ChatTemplate::encode`](crate::ChatTemplate::encode).
pub const PICTURE_PAD: &str = "<|image_pad|>";
/// What Qwen's templates write for a picture.
pub(crate) const PLACEHOLDER: [&str; 3] = ["<|vision_start|>", PICTURE_PAD, "<|vision_end|>"];

fn parts(message: &Value) -> impl Iterator<Item = &Value> {
    message["content"].as_array().into_iter().flatten()
}

pub(crate) fn count(message: &Value) -> usize {
    parts(message).filter(|part| part["type"] == "image").count()
}

/// The message for a template that knows only text: its parts are masked, and joined with the placeholders.
pub(crate) fn spell_out(message: &Value, mask: &Mask, literals: &[&Literals]) -> minijinja::Value {
    let spell = |part: &Value| match part["type"] == "image" {
        true => PLACEHOLDER.concat(),
        false => mask.hide(literals, &part["text"]).to_string(),
    };
    let fields = message.as_object().into_iter().flatten().map(|(key, value)| match key.as_str() {
        "content" => (key.as_str(), parts(message).map(spell).collect::<String>().into()),
        key => (key, mask.hide(literals, value)),
    });
    minijinja::Value::from_pairs(fields)
}
