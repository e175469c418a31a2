//! Where a model's draft layer lies, and whether a sidecar belongs to the model.

use cuesta_formats::{Header, quoted};

use crate::ModelError;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::tensors::layer_of;

/// Whether the model's own files hold a draft layer.
pub fn has_own_draft_layer(header: &Header) -> bool {
    header.tensors().iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"))
}

/// Whether the model's architecture can use a draft layer.
pub fn takes_draft_layer(header: &Header) -> bool {
    matches!(architecture(header), "qwen4exp" | "qwen35moe" | "qwen3next")
}

pub(crate) fn architecture(header: &Header) -> &str {
    header.metadata().optional("general.architecture").ok().flatten().unwrap_or_default()
}

/// Refuses a sidecar that was made for another model. Its experts may differ, as pruned models share one sidecar.
pub(crate) fn check(model: &Header, sidecar: &Header) -> Result<(), ModelError> {
    let (name, other) = (architecture(model), architecture(sidecar));
    if !has_own_draft_layer(sidecar) {
        return Err(ModelError::Sidecar("it has no `nextn` tensors, so it is no draft layer".into()));
    }
    if name != other {
        return Err(ModelError::Sidecar(format!("its architecture is {}, not {}", quoted(other), quoted(name))));
    }
    let [ours, theirs] = [model, sidecar].map(|header| Keys::new(header.metadata(), name));
    let differ = |what: &str, ours: Option<usize>, theirs: Option<usize>| match ours.zip(theirs) {
        Some((ours, theirs)) if ours != theirs => {
            Err(ModelError::Sidecar(format!("it was made for a model whose {what} is {theirs}, not {ours}")))
        }
        _ => Ok(()),
    };
    for key in ["embedding_length", "hyper_connection.count"] {
        differ(key, ours.optional_count(key, 1..=MAX_WIDTH)?, theirs.optional_count(key, 1..=MAX_WIDTH)?)?;
    }
    let layers = ours.count("block_count", 1..=MAX_LAYERS)?
        - ours.optional_count("nextn_predict_layers", 0..=ours.count("block_count", 1..=MAX_LAYERS)?)?.unwrap_or(0);
    let draft_tensors = sidecar.tensors().iter().filter(|tensor| tensor.name.contains(".nextn."));
    differ("number of layers", Some(layers), draft_tensors.filter_map(|tensor| layer_of(&tensor.name)).min())?;
    differ("vocabulary", ours.listed_tokens(), theirs.listed_tokens())
}
