//! The HTTP server.
//!
//! A protocol (`openai`, `responses`, `anthropic`, `ollama`, `native`) turns its request into a [`Task`].
//! [`ServedModel`] renders and tokenizes it and hands it to the engine. Each [`Answer`] that comes back is a stream of
//! [`Delta`]s, already split into reasoning, text and tool calls, which the protocol spells in its own way.
//! `exchange` carries a request
//! through these steps, and [`Server`] owns the socket.

mod admin;
mod generate;
mod http;
mod images;
mod protocols;
mod registry;

pub use generate::answer::{Answer, CutOff, Delta, Ending};
pub use generate::effort::EffortPosition;
pub use generate::model::{ChatDefaults, ModelFile, Overflow, ServedModel, TaskError};
pub use generate::output::Fragment;
pub use generate::steering::Guides;
pub use generate::task::{Conversation, Effort, Message, Pin, Role, Task, TaskInput, Tool, ToolCall, ToolChoice};
pub use http::access::Access;
pub use http::app::Settings;
pub use http::body::BODY_LIMIT;
pub use http::listen::{Server, ServerError, Starting, Stopper};
pub use images::ImageSources;
