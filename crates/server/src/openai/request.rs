//! From a request's JSON to tasks. Unknown fields are ignored; a known one that cannot be honoured is refused.

use cuesta_engine::Sampling;
use serde_json::Value;

use super::{Endpoint, messages};
use crate::error::Refusal;
use crate::field::Field;
use crate::{Input, Task};

/// Answers to one request: `n` times the prompts.
const MOST_ANSWERS: usize = 128;
const MOST_LOGPROBS: i64 = 100;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

pub(super) struct Order {
    pub inputs: Vec<Input>,
    /// The settings for every input.
    pub task: Task,
    pub delivery: Delivery,
}

/// How the client wants its answers.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub stream: bool,
    pub include_usage: bool,
    pub progress: bool,
    pub echo: bool,
    pub logprobs: bool,
}

pub(super) fn parse(endpoint: Endpoint, body: &Value, defaults: &Sampling) -> Result<Order, Refusal> {
    let body = Field::root(body);
    let flag = |key| body.get(key).boolean();
    let inputs = match endpoint {
        Endpoint::Chat => vec![Input::Conversation(messages::conversation(&body)?)],
        Endpoint::Completions => prompts(&body.get("prompt"))?,
    };
    let limit = body.get("max_completion_tokens").or(body.get("max_tokens")).or(body.get("n_predict"));
    let task = Task {
        max_tokens: limit.integer(-1..=i64::MAX)?.filter(|&tokens| tokens > 0).map(|tokens| tokens as usize),
        stop: stop_strings(&body.get("stop"))?,
        logprobs: logprobs(&body)?,
        choices: body.get("n").integer(1..=MOST_ANSWERS as i64)?.unwrap_or(1) as usize,
        ignore_eos: flag("ignore_eos")?.unwrap_or(false),
        cache_prompt: flag("cache_prompt")?.unwrap_or(true),
        ..Task::new(Input::Tokens(Vec::new()), sampling(&body, defaults)?)
    };
    if inputs.len() * task.choices > MOST_ANSWERS {
        return Err(body.get("prompt").invalid(format!("times `n` asks for over {MOST_ANSWERS} answers")));
    }
    body.get("stream_options").object()?;
    let delivery = Delivery {
        stream: flag("stream")?.unwrap_or(false),
        include_usage: body.get("stream_options").get("include_usage").boolean()?.unwrap_or(false),
        progress: flag("return_progress")?.unwrap_or(false),
        echo: endpoint == Endpoint::Completions && flag("echo")?.unwrap_or(false),
        logprobs: task.logprobs.is_some(),
    };
    if delivery.echo && delivery.logprobs {
        return Err(body.get("echo").invalid("cannot be combined with `logprobs`; `cuesta score` scores a prompt"));
    }
    refuse_unsupported(&body)?;
    Ok(Order { inputs, task, delivery })
}

fn refuse_unsupported(body: &Field<'_>) -> Result<(), Refusal> {
    let format = body.get("response_format");
    if format.object()?.is_some() && format.get("type").string()?.is_some_and(|kind| kind != "text") {
        return Err(format.invalid("can only be of type \"text\"; ask for JSON in the prompt instead"));
    }
    if body.get("suffix").string()?.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(body.get("suffix").invalid("is not supported; write the model's fill-in tokens in `prompt`"));
    }
    Ok(())
}

/// A text, a list of token ids, or a list of either.
fn prompts(field: &Field<'_>) -> Result<Vec<Input>, Refusal> {
    let input = |field: &Field<'_>| {
        let ids = |items: &Vec<Value>| items.iter().map(|id| u32::try_from(id.as_u64()?).ok()).collect();
        let text = field.value.as_str().map(|text| Input::Text(text.into()));
        text.or_else(|| field.value.as_array().and_then(ids).map(Input::Tokens))
            .ok_or_else(|| field.invalid("must be a string or an array of token ids"))
    };
    match field.value {
        Value::Null => Err(field.invalid("is required")),
        list if list[0].is_string() || list[0].is_array() => field.items()?.map(|item| input(&item)).collect(),
        _ => Ok(vec![input(field)?]),
    }
}

fn stop_strings(field: &Field<'_>) -> Result<Vec<String>, Refusal> {
    let strings: Vec<String> = match field.value {
        Value::String(text) => vec![text.clone()],
        _ => field.items()?.map(|item| item.required_string().map(String::from)).collect::<Result<_, _>>()?,
    };
    if strings.len() > MOST_STOPS || strings.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(field.invalid(format!("may hold up to {MOST_STOPS} strings of up to {LONGEST_STOP} bytes")));
    }
    Ok(strings)
}

/// Chats spell it as a switch and a count, and plain completions as a count. Either is taken from both.
fn logprobs(body: &Field<'_>) -> Result<Option<usize>, Refusal> {
    let top = body.get("top_logprobs").integer(0..=MOST_LOGPROBS)?;
    let count = match body.get("logprobs").value {
        Value::Bool(true) => top.or(Some(0)),
        Value::Bool(false) | Value::Null => top.filter(|&count| count > 0),
        _ => body.get("logprobs").integer(0..=MOST_LOGPROBS)?,
    };
    Ok(count.map(|count| count as usize))
}

fn sampling(body: &Field<'_>, defaults: &Sampling) -> Result<Sampling, Refusal> {
    let number = |key, default| body.get(key).number().map(|number| number.unwrap_or(default));
    let repeat_penalty = body.get("repeat_penalty").or(body.get("repetition_penalty")).number()?;
    let last_n = body.get("penalty_last_n").or(body.get("repeat_last_n")).integer(-1..=i64::MAX)?;
    let seed = body.get("seed");
    Ok(Sampling {
        temperature: number("temperature", defaults.temperature)?,
        top_k: body.get("top_k").integer(-1..=i64::MAX)?.map_or(defaults.top_k, |count| count.max(0) as usize),
        top_p: number("top_p", defaults.top_p)?,
        min_p: number("min_p", defaults.min_p)?,
        presence_penalty: number("presence_penalty", defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", defaults.frequency_penalty)?,
        repeat_penalty: repeat_penalty.unwrap_or(defaults.repeat_penalty),
        penalty_last_n: last_n.map_or(defaults.penalty_last_n, |count| count.try_into().unwrap_or(usize::MAX)),
        logit_bias: logit_bias(&body.get("logit_bias"))?.into_iter().collect(),
        seed: match (seed.value.as_u64(), seed.integer(i64::MIN..=i64::MAX)?) {
            (_, None) => defaults.seed,
            (_, Some(-1)) => None,
            (unsigned, Some(signed)) => unsigned.or(Some(signed as u64)),
        },
    })
}

/// OpenAI's `{"ID": bias}`, or llama-server's `[[ID, bias]]`, in which `false` forbids a token.
fn logit_bias(field: &Field<'_>) -> Result<Vec<(u32, f32)>, Refusal> {
    let bias = |value: &Value| if value == false { Some(f32::NEG_INFINITY) } else { value.as_f64().map(|x| x as f32) };
    let pair = |pair: &Value| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?));
    let biases = match field.value {
        Value::Null => Some(Vec::new()),
        Value::Object(map) => map.iter().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect(),
        Value::Array(pairs) => pairs.iter().map(pair).collect(),
        _ => None,
    };
    biases.ok_or_else(|| field.invalid("must map token ids to numbers"))
}
