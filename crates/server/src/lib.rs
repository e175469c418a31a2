//! The HTTP server.
//!
//! A protocol turns its request into a [`Task`]. [`ServedModel`] renders and tokenizes it and hands it to the engine.
//! Each [`Answer`] that comes back is a stream of [`Delta`]s, already split into reasoning, text and tool calls,
//! which the protocol spells in its own way. [`Server`] owns the socket.

mod answer;
mod body;
mod conversation;
mod error;
mod field;
mod listen;
mod model;
mod openai;
mod output;
mod reply;
mod routes;
mod signals;
mod task;

pub use answer::{Answer, Delta, Ending};
pub use body::BODY_LIMIT;
pub use listen::{Server, ServerError, Settings};
pub use model::{ServedModel, TaskError};
pub use output::{Piece, ToolCall};
pub use task::{Conversation, Effort, Input, Message, Role, Task};
