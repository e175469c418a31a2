//! A stand-in model with a token for each byte, which answers every prompt with the same text.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use cuesta_engine::{Engine, Sampling};
use cuesta_formats::Metadata;
use cuesta_model::{Backend, Checkpoint, Counters, Limits, Span, StepError};
use cuesta_server::ServedModel;
use cuesta_text::{ChatTemplate, Tokenizer, byte_spelling};

use crate::client::DEADLINE;

const CONTROL: [&str; 3] = ["<|im_end|>", "<|answer|>", "<|tool_call|>"];
pub const END: u32 = 256;
/// The scripted answer begins after this token.
pub const ANSWER: u32 = 257;
const VOCABULARY: usize = 259;
/// A byte that makes the backend fail. The model never writes it.
pub const POISON: char = '\u{7}';

const TEMPLATE: &str = "\
    {% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
    {% for message in messages %}\
        {% if message.content == 'forbidden' %}{{ raise_exception('not that') }}{% endif %}\
        {{ message.role }}:{{ message.content }}\
        {% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\
    {% endfor %}\
    {{ reasoning_effort }}<|answer|>{% if enable_thinking %}<think>{% endif %}";

pub struct Script {
    /// Followed by the end of the turn. A model that is asked to think must begin it with `<think>`.
    pub answer: &'static str,
    pub context: usize,
    /// The first step waits for this to close.
    pub gate: Option<Receiver<()>>,
    /// What the sequence holds, as text.
    pub seen: Arc<Mutex<String>>,
}

impl Script {
    pub fn new(answer: &'static str) -> Self {
        Self { answer, context: 1000, gate: None, seen: Arc::default() }
    }

    pub fn into_model(self) -> ServedModel {
        let tokens = (0..=255).map(|byte| byte_spelling(byte).to_string()).chain(CONTROL.map(String::from));
        let mut metadata = Metadata::new();
        metadata.insert("tokenizer.ggml.model", "gpt2");
        metadata.insert("tokenizer.ggml.pre", "qwen2");
        metadata.insert("tokenizer.ggml.tokens", tokens.collect::<Vec<_>>());
        metadata.insert("tokenizer.ggml.token_type", [vec![1i32; 256], vec![3; CONTROL.len()]].concat());
        metadata.insert("tokenizer.ggml.merges", Vec::<String>::new());
        let tokenizer = Arc::new(Tokenizer::from_metadata(&metadata).unwrap());
        let answer = tokenizer.encode(self.answer, true).unwrap();
        let backend = Scripted { script: self, answer, tokens: Vec::new(), logits: Vec::new() };
        ServedModel {
            name: "scripted".into(),
            engine: Engine::start(Box::new(backend)),
            tokenizer,
            template: ChatTemplate::with_source(&metadata, TEMPLATE),
            sampling: Sampling::greedy(),
        }
    }
}

struct Scripted {
    script: Script,
    answer: Vec<u32>,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Backend for Scripted {
    fn device_name(&self) -> String {
        "script".into()
    }

    fn limits(&self) -> Limits {
        Limits { sequences: 1, context: self.script.context, rows: 64, outputs: 8, vocabulary: VOCABULARY }
    }

    fn tokens(&self, _: usize) -> &[u32] {
        &self.tokens
    }

    fn step(&mut self, spans: &[Span<'_>]) -> Result<&[f32], StepError> {
        if let Some(gate) = self.script.gate.take() {
            let _ = gate.recv_timeout(DEADLINE);
        }
        if spans[0].tokens.contains(&(POISON as u32)) {
            return Err(StepError::Failed("the card fell off".into()));
        }
        self.tokens.extend(spans[0].tokens);
        let spell = |&token: &u32| u8::try_from(token).map_or('|', char::from);
        *self.script.seen.lock().unwrap() = self.tokens.iter().map(spell).collect();
        let written = self.tokens.iter().rev().take_while(|&&token| token != ANSWER).count();
        self.logits = vec![0.0; VOCABULARY];
        self.logits[POISON as usize] = f32::NEG_INFINITY;
        self.logits[*self.answer.get(written).unwrap_or(&END) as usize] = 8.0;
        Ok(&self.logits[..spans[0].outputs * VOCABULARY])
    }

    fn truncate(&mut self, _: usize, length: usize) -> bool {
        self.tokens.truncate(length);
        true
    }

    fn checkpoint(&mut self, _: usize) -> Result<Checkpoint, StepError> {
        Ok(Checkpoint { length: self.tokens.len(), bytes: Vec::new() })
    }

    fn restore(&mut self, _: usize, checkpoint: &Checkpoint) -> Result<(), StepError> {
        self.tokens.truncate(checkpoint.length);
        Ok(())
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}
