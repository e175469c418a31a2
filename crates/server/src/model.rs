//! A running engine with its tokenizer and template: turns a task into answers.

use std::sync::Arc;

use cuesta_engine::{Engine, EngineError, Request, Sampling};
use cuesta_text::{ChatTemplate, Tokenizer};

use crate::output::{self, Splitter, Stops};
use crate::{Answer, Input, Task, conversation};

/// Tokens at a prompt's end that are enough to spell `<think>` and a line end, even byte by byte.
const OPENING_TOKENS: usize = 16;
/// Real text has 2 to 6 bytes a token. One with far more than the context can hold is refused without being
/// tokenized, which could take a minute.
const MOST_BYTES_A_TOKEN: usize = 32;
/// Up to this size a text is always tokenized, so that its refusal has the count.
const QUICK_BYTES: usize = 1 << 20;

pub struct ServedModel {
    /// The id that clients see.
    pub name: String,
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    /// Without one, only plain completions work. The error says why.
    pub template: Result<ChatTemplate, cuesta_text::Error>,
    /// For what a request leaves out.
    pub sampling: Sampling,
}

#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    /// The input cannot be made into tokens.
    #[error("{0}")]
    Input(String),
    #[error(
        "the prompt of {bytes} bytes exceeds the context window of {context} tokens; shorten it or raise --max-context"
    )]
    TooLong { bytes: usize, context: usize },
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<cuesta_text::Error> for TaskError {
    fn from(error: cuesta_text::Error) -> Self {
        Self::Input(error.to_string())
    }
}

impl ServedModel {
    /// Tokenizes the input, which may take a while, and submits a request for each choice.
    pub fn start(&self, task: Task) -> Result<Vec<Answer>, TaskError> {
        let (bytes, context) = (task.input.text_bytes(), self.engine.limits().context);
        if bytes > context.saturating_mul(MOST_BYTES_A_TOKEN).max(QUICK_BYTES) {
            return Err(TaskError::TooLong { bytes, context });
        }
        let (prompt, tools) = match task.input {
            Input::Tokens(tokens) => (tokens, None),
            Input::Text(text) => {
                let mut tokens = self.tokenizer.encode(&text, true)?;
                if let Some(bos) = self.tokenizer.bos().filter(|bos| tokens.first() != Some(bos)) {
                    tokens.insert(0, bos);
                }
                (tokens, None)
            }
            Input::Conversation(conversation) => {
                let template = self.template.as_ref().map_err(|error| TaskError::Input(error.to_string()))?;
                let chat = conversation::to_chat(conversation, template.source());
                (template.encode(&self.tokenizer, &chat)?, Some(chat.tools))
            }
        };
        let opening = self.tokenizer.decode(&prompt[prompt.len().saturating_sub(OPENING_TOKENS)..]);
        let thinking = opening.trim_end().ends_with(output::THINK);
        let request = Request {
            sampling: task.sampling,
            stop_tokens: if task.ignore_eos { Vec::new() } else { self.tokenizer.stop_tokens().to_vec() },
            logprobs: task.logprobs,
            cache_prompt: task.cache_prompt,
            ..Request::new(prompt, task.max_tokens.unwrap_or(usize::MAX))
        };
        let start_choice = |choice: usize| {
            let mut request = request.clone();
            request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(choice as u64));
            let splitter = tools.clone().map_or_else(Splitter::raw, |tools| Splitter::chat(thinking, tools));
            let generation = self.engine.submit(request)?;
            Ok(Answer::new(generation, self.tokenizer.clone(), splitter, Stops::new(&task.stop)))
        };
        (0..task.choices).map(start_choice).collect()
    }
}
