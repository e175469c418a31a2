//! From answers to OpenAI's JSON: a chunk for each delta, or one object at the end.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use cuesta_engine::Logprobs;
use cuesta_text::Tokenizer;
use serde_json::{Map, Value, json};

use super::Endpoint;
use super::request::Delivery;
use crate::reply::{Usage, ratio};
use crate::routes::unix_time;
use crate::{Delta, Ending, Input, Piece, ServedModel, ToolCall};

/// JSON has no minus infinity; this is what OpenAI writes for it.
const LEAST_LOGPROB: f32 = -9999.0;

/// What an answer has gained since it was last written out.
#[derive(Default)]
struct Unsent {
    reasoning: String,
    content: String,
    calls: Vec<ToolCall>,
    scored: Vec<(u32, Logprobs)>,
    ending: Option<Ending>,
}

#[derive(Default)]
struct Choice {
    unsent: Unsent,
    calls_sent: usize,
    /// Characters of the tokens whose log-probabilities were sent.
    offset: usize,
}

pub(super) struct Writer {
    model: Arc<ServedModel>,
    endpoint: Endpoint,
    delivery: Delivery,
    id: String,
    created: u64,
    choices: Vec<Choice>,
}

pub(super) fn echo(input: &Input, tokenizer: &Tokenizer) -> String {
    match input {
        Input::Text(text) => text.clone(),
        Input::Tokens(tokens) => tokenizer.decode(tokens),
        Input::Conversation(_) => String::new(),
    }
}

fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(0))
}

impl Writer {
    /// `echoes` has the text that each answer begins with.
    pub fn new(model: Arc<ServedModel>, endpoint: Endpoint, delivery: Delivery, echoes: Vec<String>) -> Self {
        let choice = |content| Choice { unsent: Unsent { content, ..Unsent::default() }, ..Choice::default() };
        let id = fresh_id(if endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" });
        Self { model, endpoint, delivery, id, created: unix_time(), choices: echoes.into_iter().map(choice).collect() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn streams(&self) -> bool {
        self.delivery.stream
    }

    pub fn gather(&mut self, index: usize, delta: Delta) {
        let unsent = &mut self.choices[index].unsent;
        match delta {
            Delta::Output { pieces, scored } => {
                unsent.scored.extend(scored);
                for piece in pieces {
                    match piece {
                        Piece::Reasoning(text) => unsent.reasoning += &text,
                        Piece::Content(text) => unsent.content += &text,
                        Piece::Call(call) => unsent.calls.push(call),
                    }
                }
            }
            Delta::Finished(ending, _) => unsent.ending = Some(ending),
            Delta::Progress(_) | Delta::Failed(_) => {}
        }
    }

    pub fn whole(&mut self, usage: &Usage) -> Value {
        let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
        self.with_usage(choices, usage)
    }

    /// The chunks that start a stream before any token exists.
    pub fn opening(&self) -> Vec<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        let choice = |index| json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
        let count = if self.endpoint == Endpoint::Chat { self.choices.len() } else { 0 };
        (0..count).map(|index| self.envelope(vec![choice(index)])).collect()
    }

    /// The chunk for a delta, if it shows the client anything. `usage` comes with the very last delta.
    pub fn chunk(&mut self, index: usize, delta: Delta, usage: Option<&Usage>) -> Option<Value> {
        let progress = match &delta {
            Delta::Progress(progress) if self.delivery.progress => Some(*progress),
            Delta::Progress(_) => return None,
            Delta::Output { pieces, scored: None } if pieces.is_empty() => return None,
            _ => None,
        };
        self.gather(index, delta);
        let choice = self.take_choice(index);
        let mut chunk = self.envelope(vec![choice]);
        if let Some(progress) = progress {
            chunk["prompt_progress"] = json!({
                "total": progress.total,
                "cache": progress.cached,
                "processed": progress.processed,
                "time_ms": progress.elapsed.as_millis() as u64,
            });
        }
        if let Some(usage) = usage.filter(|_| !self.delivery.include_usage) {
            chunk["timings"] = timings(usage);
        }
        Some(chunk)
    }

    pub fn closing(&self, usage: &Usage) -> Option<Value> {
        self.delivery.include_usage.then(|| self.with_usage(Vec::new(), usage))
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match (self.endpoint, self.delivery.stream) {
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Completions, _) => "text_completion",
        };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model.name, "choices": choices})
    }

    fn with_usage(&self, choices: Vec<Value>, usage: &Usage) -> Value {
        let prompt_tokens = usage.cached_tokens + usage.read_tokens;
        let mut envelope = self.envelope(choices);
        envelope["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        });
        envelope["timings"] = timings(usage);
        envelope
    }

    fn take_choice(&mut self, index: usize) -> Value {
        let choice = &mut self.choices[index];
        let unsent = std::mem::take(&mut choice.unsent);
        let reason = unsent.ending.map(|ending| match ending {
            Ending::EndOfTurn | Ending::StopString => "stop",
            Ending::ToolCalls => "tool_calls",
            Ending::Length => "length",
        });
        let scored = self.delivery.logprobs && !(self.delivery.stream && unsent.scored.is_empty());
        let logprobs = scored.then(|| match self.endpoint {
            Endpoint::Chat => chat_logprobs(&unsent.scored, &self.model.tokenizer),
            Endpoint::Completions => text_logprobs(&unsent.scored, &self.model.tokenizer, &mut choice.offset),
        });
        let (key, output) = match (self.endpoint, self.delivery.stream) {
            (Endpoint::Completions, _) => ("text", unsent.content.into()),
            (Endpoint::Chat, true) => ("delta", chat_delta(unsent, &mut choice.calls_sent)),
            (Endpoint::Chat, false) => ("message", chat_message(unsent)),
        };
        json!({"index": index, key: output, "logprobs": logprobs, "finish_reason": reason})
    }
}

fn tool_call(call: ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": Value::Object(call.arguments).to_string()});
    json!({"id": fresh_id("call_"), "type": "function", "function": function})
}

fn chat_message(Unsent { reasoning, content, calls, .. }: Unsent) -> Value {
    let content = (calls.is_empty() || !content.is_empty()).then_some(content);
    let mut message = json!({"role": "assistant", "content": content});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(tool_call).collect();
    }
    message
}

fn chat_delta(Unsent { reasoning, content, calls, .. }: Unsent, calls_sent: &mut usize) -> Value {
    let texts = [("reasoning_content", reasoning), ("content", content)];
    let mut delta: Value = texts.into_iter().filter(|(_, text)| !text.is_empty()).collect();
    if !calls.is_empty() {
        let numbered = |call| {
            let mut call = tool_call(call);
            call["index"] = (*calls_sent).into();
            *calls_sent += 1;
            call
        };
        delta["tool_calls"] = calls.into_iter().map(numbered).collect();
    }
    delta
}

fn chat_logprobs(scored: &[(u32, Logprobs)], tokenizer: &Tokenizer) -> Value {
    let entry = |id: u32, logprob: f32| {
        let (token, bytes) = (tokenizer.decode(&[id]), tokenizer.token_bytes(id));
        json!({"id": id, "token": token, "logprob": logprob.max(LEAST_LOGPROB), "bytes": bytes})
    };
    let with_alternatives = |(id, logprobs): &(u32, Logprobs)| {
        let mut chosen = entry(*id, logprobs.chosen);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        chosen
    };
    json!({"content": scored.iter().map(with_alternatives).collect::<Value>()})
}

/// OpenAI's lists, and beside them llama-server's `content`, which has the ids.
fn text_logprobs(scored: &[(u32, Logprobs)], tokenizer: &Tokenizer, offset: &mut usize) -> Value {
    let (mut tokens, mut chosen, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (id, logprobs) in scored {
        let mut top = Map::new();
        for &(id, logprob) in &logprobs.top {
            top.entry(tokenizer.decode(&[id])).or_insert(logprob.max(LEAST_LOGPROB).into());
        }
        tokens.push(tokenizer.decode(&[*id]));
        chosen.push(logprobs.chosen.max(LEAST_LOGPROB));
        tops.push(top);
        offsets.push(*offset);
        let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        if !tokenizer.is_control(*id) {
            *offset += tokenizer.token_bytes(*id).iter().filter(starts_character).count();
        }
    }
    let content = chat_logprobs(scored, tokenizer)["content"].take();
    json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets, "content": content})
}

fn timings(usage: &Usage) -> Value {
    let (prompt_ms, predicted_ms) = (usage.prompt_time.as_secs_f64() * 1e3, usage.decode_time.as_secs_f64() * 1e3);
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.read_tokens,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, usage.read_tokens as f64),
        "prompt_per_second": usage.prompt_rate(),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, usage.decoded_tokens as f64),
        "predicted_per_second": usage.decode_rate(),
    })
}
