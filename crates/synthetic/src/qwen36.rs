//! The keys and the draft layer of Qwen3.6-35B-A3B.

use cuesta_formats::{Format, Metadata};

use crate::Release;
use crate::release::{ATTENTION_INTERVAL, Tensor};

const SIZES: [(&str, u32); 17] = [
    ("context_length", 262_144),
    ("embedding_length", 2048),
    ("full_attention_interval", ATTENTION_INTERVAL as u32),
    ("attention.head_count", 16),
    ("attention.head_count_kv", 2),
    ("attention.key_length", 256),
    ("attention.value_length", 256),
    ("rope.dimension_count", 64),
    ("expert_count", 256),
    ("expert_used_count", 8),
    ("expert_feed_forward_length", 512),
    ("expert_shared_feed_forward_length", 512),
    ("ssm.conv_kernel", 4),
    ("ssm.state_size", 128),
    ("ssm.group_count", 16),
    ("ssm.time_step_rank", 32),
    ("ssm.inner_size", 4096),
];

/// What the draft layer has besides an attention layer's tensors.
const DRAFT_TENSORS: [(&str, &[u64], Format); 4] = [
    ("eh_proj", &[4096, 2048], Format::Q8_0),
    ("enorm", &[2048], Format::F32),
    ("hnorm", &[2048], Format::F32),
    ("shared_head_norm", &[2048], Format::F32),
];

pub(crate) fn add_keys(metadata: &mut Metadata) {
    metadata.insert("general.file_type", 15u32);
    for (key, size) in SIZES {
        metadata.insert(format!("qwen35moe.{key}"), size);
    }
}

/// The keys of a file that holds the draft layer after `layers` layers, and that layer's tensors.
pub(crate) fn draft_layer(layers: usize) -> (Metadata, Vec<Tensor>) {
    let mut metadata = Release::Qwen36.metadata(layers + 1, &[]);
    metadata.insert("qwen35moe.nextn_predict_layers", 1u32);
    let own = DRAFT_TENSORS.map(|(name, shape, format)| (format!("nextn.{name}.weight"), shape.to_vec(), format));
    let place = |(name, shape, format): Tensor| {
        let format = if name.starts_with("ffn_gate_inp") { Format::Bf16 } else { format };
        (format!("blk.{layers}.{name}"), shape, format)
    };
    (metadata, Release::Qwen36.attention_layer().chain(own).map(place).collect())
}
