//! What can go wrong with a GGUF file.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Architecture, Metadata};

/// A problem with one file. It prints as `path: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    /// The file at fault.
    pub path: PathBuf,
    /// The cause.
    pub problem: Problem,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// The system refused to read or write.
    #[error("{0}")]
    Io(io::Error),
    /// Not a GGUF file; the text says what it seems to be.
    #[error("not a GGUF file: {0}")]
    Foreign(String),
    /// The file ends early.
    #[error("the file is cut short or damaged: {0}; download it again")]
    Cut(String),
    /// Other bytes were written into the open file.
    #[error("the file was overwritten while in use; restart to load the new one")]
    Overwritten,
    /// The header contradicts itself or passes a limit.
    #[error("damaged header: {0}; download the file again")]
    Damaged(String),
    /// A sound file that needs something cuesta lacks.
    #[error("{0}")]
    Unsupported(String),
    /// A tensor has a type that cuesta does not read.
    #[error("{0}")]
    TensorType(String),
    /// A shard is missing or belongs to another set.
    #[error("{0}")]
    Shards(String),
    /// The file cannot be written as asked.
    #[error("cannot be written: {0}")]
    Unwritable(String),
}

impl Problem {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), problem: self }
    }

    /// Names the architecture in place of a tensor's type, if neither is supported.
    pub(crate) fn or_architecture(self, metadata: &Metadata) -> Problem {
        let name = metadata.optional::<&str>("general.architecture").ok().flatten();
        // A vision encoder is no model, and another format of it would do.
        match (&self, name.filter(|&name| name != "clip").map(Architecture::from_name)) {
            (Problem::TensorType(_), Some(Err(unsupported))) => Problem::Unsupported(unsupported.to_string()),
            _ => self,
        }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Problem::Io(error)
    }
}

/// Text from a file, made safe for a message: quoted, escaped and short.
pub fn quoted(text: &str) -> String {
    const MAX_CHARACTERS: usize = 120;
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
