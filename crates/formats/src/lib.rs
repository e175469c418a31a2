//! GGUF files and their block formats.

mod format;

pub use format::Format;
