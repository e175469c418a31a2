//! Why a file cannot be run.

use cuesta_formats::{MetadataError, UnsupportedArchitecture, quoted};

/// A header that describes no model that can be run, or options that make no sense for it.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("--kv needs attention heads of a multiple of 32 values, and these have {0}; use --kv fp16")]
    KvGroups(usize),
    #[error(transparent)]
    Architecture(#[from] UnsupportedArchitecture),
    #[error("this file is {0}, not a language model; give the main model's file instead")]
    Companion(&'static str),
    #[error("this file is from an early converter ({0}); download a newer release, or convert the model again")]
    Outdated(&'static str),
    #[error("the metadata key {key} {problem}; the file is damaged or was converted wrongly")]
    Key { key: String, problem: String },
    #[error("tensor {} {problem}; the file is damaged, or is a variant that is not supported", quoted(name))]
    Tensor { name: String, problem: String },
    #[error("{0}; the file is damaged or was converted wrongly")]
    Metadata(MetadataError),
    #[error("the draft sidecar does not fit this model: {0}; give the model's own sidecar, or --mtp none")]
    Sidecar(String),
    #[error("the vision encoder does not fit this model: {0}; give the model's own mmproj file, or --no-mmproj")]
    VisionEncoder(String),
    #[error("{flag} {problem}")]
    Flag { flag: &'static str, problem: String },
}

impl From<MetadataError> for ModelError {
    fn from(error: MetadataError) -> Self {
        ModelError::Metadata(error)
    }
}
