//! vLLM's `/render` routes: the tokens of a request's prompt, by which a cache-aware router chooses a replica.

use serde_json::{Value, json};

use crate::error::{FieldNames, Refusal};
use crate::exchange::{Call, Prepared};
use crate::{Input, openai, responses};

fn rendered(call: &Call, input: Input, names: FieldNames) -> Result<Value, Refusal> {
    let tokens = call.model.prompt(input).map_err(|error| Refusal::of_task(error, names))?;
    Ok(json!({"model": call.model.name, "token_ids": tokens}))
}

pub(crate) fn chat(call: &Call) -> Result<Prepared, Refusal> {
    rendered(call, Input::Conversation(openai::conversation(call)?), openai::CHAT_FIELDS).map(Prepared::Json)
}

pub(crate) fn response(call: &Call) -> Result<Prepared, Refusal> {
    rendered(call, responses::input(call)?, responses::FIELDS).map(Prepared::Json)
}

/// A list, with an entry for each prompt.
pub(crate) fn completion(call: &Call) -> Result<Prepared, Refusal> {
    let prompts = openai::prompts(&call.body().get("prompt"))?.into_iter();
    prompts.map(|input| rendered(call, input, openai::PROMPT_FIELDS)).collect::<Result<_, _>>().map(Prepared::Json)
}
