//! The architectures that cuesta runs. They are listed here so that a file which cannot even be parsed, for a tensor
//! of an unknown type, is first refused for its architecture: another quantisation of it would not run either.

use crate::quoted;

/// A value of `general.architecture`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Architecture {
    Qwen4Exp,
    Qwen35Moe,
    Qwen3Next,
    Qwen3Moe,
    GraniteMoe,
}

/// Each architecture's name in a file, and a published model that has it.
const KNOWN: [(Architecture, &str, &str); 5] = [
    (Architecture::Qwen4Exp, "qwen4exp", "Qwen3.8-Flash-Next"),
    (Architecture::Qwen35Moe, "qwen35moe", "Qwen3.6-35B-A3B"),
    (Architecture::Qwen3Next, "qwen3next", "Qwen3-Coder-Next"),
    (Architecture::Qwen3Moe, "qwen3moe", "Qwen3-Coder-30B-A3B"),
    (Architecture::GraniteMoe, "granitemoe", "Granite 3.1 MoE"),
];

/// The name of an architecture that cuesta does not run.
#[derive(Debug, thiserror::Error)]
#[error(
    "the architecture {} is not supported; use one of these models: {}",
    quoted(.0),
    KNOWN.map(|(_, name, model)| format!("{model} ({name})")).join(", ")
)]
pub struct UnsupportedArchitecture(String);

impl Architecture {
    /// The architecture with this name in a file.
    pub fn from_name(name: &str) -> Result<Architecture, UnsupportedArchitecture> {
        let found = KNOWN.iter().find(|known| known.1 == name);
        found.map(|known| known.0).ok_or_else(|| UnsupportedArchitecture(name.to_owned()))
    }
}
