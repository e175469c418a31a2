//! Each architecture as a list of operations, and the interface that runs one.
//!
//! [`build`] checks a file's header and describes its model as a [`Program`]. A [`Backend`] runs the program: the host
//! fills each [`Input`], and each [`Op`] reads its [`Weights`] where they lie in the file.

mod architectures;
mod backend;
mod builder;
mod error;
mod fast_paths;
mod images;
mod input;
mod keys;
mod kv;
mod ngrams;
mod program;
mod rope;
mod scales;
mod sidecar;
mod tensors;
mod vision;
mod weights;

use cuesta_formats::{Architecture, Header};

pub use architectures::qwen::{SamplingPreset, thinking_presets};
pub use backend::*;
pub use error::ModelError;
pub use fast_paths::{Disabled, FastPath, FastPathRow, Symptom};
pub use images::{Grid, Images, ResizedImage, is_image_token};
pub use kv::{KV_GROUP, KvType};
pub use program::*;
pub use rope::{ModelOptions, RopeScaling};
pub use scales::Scale;
pub use sidecar::{has_own_draft_layer, takes_draft_layer};
pub use tensors::{expert_bytes, is_expert_tensor, is_ngram_tensor, unused_parts};
pub use vision::*;

/// The program for a file, after checking every key and tensor that it relies on. No tensor data is read.
pub fn build(header: &Header, options: &ModelOptions) -> Result<Program, ModelError> {
    if let Some(kind) = companion_kind(header) {
        return Err(ModelError::Companion(kind));
    }
    let architecture: &str = header.metadata().require("general.architecture")?;
    let describe = match Architecture::from_name(architecture)? {
        Architecture::Qwen4Exp => architectures::qwen4exp::build,
        Architecture::Qwen35Moe => architectures::qwen35moe::build,
        Architecture::Qwen3Next => architectures::qwen3next::build,
        Architecture::Qwen3Moe => architectures::qwen3moe::build,
        Architecture::GraniteMoe => architectures::granitemoe::build,
    };
    if let Some(attached) = header.sidecar() {
        sidecar::check(header, attached)?;
        if !takes_draft_layer(header) {
            return Err(ModelError::Sidecar(format!("the architecture {architecture} has no draft layer")));
        }
    }
    describe(builder::Builder::new(header, keys::Keys::new(header.metadata(), architecture), options)?)?
        .with_kv(options.kv)
}

/// What a file is, if it is one of those published beside a model.
fn companion_kind(header: &Header) -> Option<&'static str> {
    let text = |key| header.metadata().optional::<&str>(key).ok().flatten();
    let names = || header.tensors().iter().map(|tensor| tensor.name.as_str());
    let has_draft = names().any(|name| name.contains(".nextn.") || name.starts_with("mtp."));
    match (text("general.architecture"), text("general.type")) {
        (Some("clip"), _) | (_, Some("mmproj")) => Some("a vision projector (mmproj)"),
        (_, Some("adapter")) => Some("a LoRA adapter"),
        (_, Some("imatrix")) => Some("an importance matrix"),
        _ if has_draft && !names().any(|name| tensors::layer_of(name) == Some(0)) => Some("a draft (MTP) sidecar"),
        _ => None,
    }
}
