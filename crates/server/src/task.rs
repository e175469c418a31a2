//! The one request type. Every protocol, and the terminal, maps to it.

use cuesta_engine::Sampling;
use serde_json::{Map, Value};

use crate::ToolCall;

#[derive(Clone, Debug)]
pub struct Task {
    pub input: Input,
    /// `None` is the room left in the context.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Strings that end the answer. They do not apply to reasoning.
    pub stop: Vec<String>,
    /// Report each token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Answers to draw. With a seed, each takes the next one.
    pub choices: usize,
    /// Go on past the model's own end of text.
    pub ignore_eos: bool,
    pub cache_prompt: bool,
}

impl Task {
    pub fn new(input: Input, sampling: Sampling) -> Self {
        Self {
            input,
            max_tokens: None,
            sampling,
            stop: Vec::new(),
            logprobs: None,
            choices: 1,
            ignore_eos: false,
            cache_prompt: true,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Input {
    Conversation(Conversation),
    /// Continued as it is. Spellings of control tokens become those tokens.
    Text(String),
    Tokens(Vec<u32>),
}

impl Input {
    /// The size of the text, less what a template may leave out.
    pub(crate) fn text_bytes(&self) -> usize {
        match self {
            Self::Conversation(conversation) => conversation.messages.iter().map(|message| message.content.len()).sum(),
            Self::Text(text) => text.len(),
            Self::Tokens(_) => 0,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters"}}`, as templates expect.
    pub tools: Vec<Value>,
    pub effort: Option<Effort>,
    /// Variables for the chat template, which win over `effort`.
    pub variables: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    /// An assistant's calls, each with its id.
    pub calls: Vec<(String, ToolCall)>,
    /// The id of the call that a tool's message answers.
    pub answers: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, calls: Vec::new(), answers: None }
    }
}

/// How long the model thinks before it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Off,
    Low,
    Medium,
    High,
}

impl std::str::FromStr for Effort {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "none" | "minimal" | "off" | "false" => Ok(Self::Off),
            "low" => Ok(Self::Low),
            "medium" => Ok(Self::Medium),
            "high" | "xhigh" | "max" => Ok(Self::High),
            _ => Err("must be none, low, medium or high"),
        }
    }
}
