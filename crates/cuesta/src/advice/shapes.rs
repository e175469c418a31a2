//! The keys and tensors of the catalog's models that have no synthetic release.

use cuesta_formats::{Format, Metadata, TensorInfo};

type Tensors = &'static [(&'static str, &'static [u64])];

pub struct Shapes {
    architecture: &'static str,
    layers: u32,
    sizes: &'static [(&'static str, u32)],
    rope_base: f32,
    /// Of the matrices, unless the table of formats says otherwise.
    format: Format,
    outer: Tensors,
    every_layer: Tensors,
    attention: Tensors,
    /// If there are any, three layers in four have these in place of attention.
    delta_net: Tensors,
}

impl Shapes {
    pub fn metadata(&self) -> Metadata {
        let (mut metadata, key) = (Metadata::new(), |key: &str| format!("{}.{key}", self.architecture));
        metadata.insert("general.architecture", self.architecture);
        metadata.insert(key("block_count"), self.layers);
        metadata.insert(key("attention.layer_norm_rms_epsilon"), 1e-6f32);
        metadata.insert(key("rope.freq_base"), self.rope_base);
        for &(name, size) in self.sizes {
            metadata.insert(key(name), size);
        }
        metadata
    }

    /// Without their sizes in bytes.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        let layers = (0..self.layers).flat_map(|layer| {
            let mixer = if self.delta_net.is_empty() || layer % 4 == 3 { self.attention } else { self.delta_net };
            mixer.iter().chain(self.every_layer).map(move |&(name, shape)| (format!("blk.{layer}.{name}"), shape))
        });
        let tensor = |(name, shape): (String, &[u64])| {
            let is_f32 = shape.len() == 1 || name.ends_with("gate_inp") || name.ends_with("conv1d");
            let ending = if name.ends_with("ssm_a") || name.ends_with(".bias") { "" } else { ".weight" };
            let format = if is_f32 { Format::F32 } else { self.format };
            TensorInfo { name: name + ending, shape: shape.into(), format, shard: 0, offset: 0, bytes: 0 }
        };
        layers.chain(self.outer.iter().map(|&(name, shape)| (name.into(), shape))).map(tensor).collect()
    }
}

/// As it is imported by default.
pub const STARTER: Shapes = Shapes {
    architecture: "granitemoe",
    layers: 24,
    sizes: &[
        ("context_length", 131_072),
        ("embedding_length", 1024),
        ("feed_forward_length", 512),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 8),
        ("expert_count", 32),
        ("expert_used_count", 8),
    ],
    rope_base: 1.5e6,
    format: Format::Q8_0,
    outer: &[("token_embd", &[1024, 49_155]), ("output_norm", &[1024])],
    every_layer: &[
        ("attn_norm", &[1024]),
        ("ffn_norm", &[1024]),
        ("ffn_gate_inp", &[1024, 32]),
        ("ffn_gate_exps", &[1024, 512, 32]),
        ("ffn_up_exps", &[1024, 512, 32]),
        ("ffn_down_exps", &[512, 1024, 32]),
    ],
    attention: &[
        ("attn_q", &[1024, 1024]),
        ("attn_k", &[1024, 512]),
        ("attn_v", &[1024, 512]),
        ("attn_output", &[1024, 1024]),
    ],
    delta_net: &[],
};

const QWEN3_OUTER: Tensors =
    &[("token_embd", &[2048, 151_936]), ("output", &[2048, 151_936]), ("output_norm", &[2048])];

pub const QWEN3_CODER_30B: Shapes = Shapes {
    architecture: "qwen3moe",
    layers: 48,
    sizes: &[
        ("context_length", 262_144),
        ("embedding_length", 2048),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 4),
        ("attention.key_length", 128),
        ("attention.value_length", 128),
        ("expert_count", 128),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", 768),
    ],
    rope_base: 1e7,
    format: Format::Q4K,
    outer: QWEN3_OUTER,
    every_layer: &[
        ("attn_norm", &[2048]),
        ("ffn_norm", &[2048]),
        ("ffn_gate_inp", &[2048, 128]),
        ("ffn_gate_exps", &[2048, 768, 128]),
        ("ffn_up_exps", &[2048, 768, 128]),
        ("ffn_down_exps", &[768, 2048, 128]),
    ],
    attention: &[
        ("attn_q", &[2048, 4096]),
        ("attn_k", &[2048, 512]),
        ("attn_v", &[2048, 512]),
        ("attn_output", &[4096, 2048]),
        ("attn_q_norm", &[128]),
        ("attn_k_norm", &[128]),
    ],
    delta_net: &[],
};

pub const QWEN3_CODER_NEXT: Shapes = Shapes {
    architecture: "qwen3next",
    layers: 48,
    sizes: &[
        ("context_length", 262_144),
        ("embedding_length", 2048),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 256),
        ("attention.value_length", 256),
        ("rope.dimension_count", 64),
        ("full_attention_interval", 4),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", 32),
        ("ssm.inner_size", 4096),
        ("expert_count", 512),
        ("expert_used_count", 10),
        ("expert_feed_forward_length", 512),
        ("expert_shared_feed_forward_length", 512),
    ],
    rope_base: 5e6,
    format: Format::Q4K,
    outer: QWEN3_OUTER,
    every_layer: &[
        ("attn_norm", &[2048]),
        ("post_attention_norm", &[2048]),
        ("ffn_gate_inp", &[2048, 512]),
        ("ffn_gate_exps", &[2048, 512, 512]),
        ("ffn_up_exps", &[2048, 512, 512]),
        ("ffn_down_exps", &[512, 2048, 512]),
        ("ffn_gate_inp_shexp", &[2048]),
        ("ffn_gate_shexp", &[2048, 512]),
        ("ffn_up_shexp", &[2048, 512]),
        ("ffn_down_shexp", &[512, 2048]),
    ],
    attention: &[
        ("attn_q", &[2048, 8192]),
        ("attn_k", &[2048, 512]),
        ("attn_v", &[2048, 512]),
        ("attn_output", &[4096, 2048]),
        ("attn_q_norm", &[256]),
        ("attn_k_norm", &[256]),
    ],
    delta_net: &[
        ("attn_qkv", &[2048, 8192]),
        ("attn_gate", &[2048, 4096]),
        ("ssm_a", &[32]),
        ("ssm_ba", &[2048, 64]),
        ("ssm_conv1d", &[4, 8192]),
        ("ssm_dt.bias", &[32]),
        ("ssm_norm", &[128]),
        ("ssm_out", &[4096, 2048]),
    ],
};
