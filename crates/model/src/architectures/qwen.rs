//! The mixers, the experts and the sampling settings that Qwen's architectures share.

use cuesta_formats::Metadata;

use crate::builder::{Builder, HeadShape};
use crate::keys::{MAX_COUNT, MAX_TAPS, MAX_WIDTH};
use crate::{Activation, Attention, Buffer, DeltaNet, HeadOrder, Indexer, Matmul, ModelError, Op, Pairing};

/// Whether the layer's mixer is a delta net, and not attention.
pub(crate) fn is_recurrent(b: &Builder<'_>, layer: usize) -> Result<bool, ModelError> {
    if let Some(flag) = b.keys.optional_layer_count("attention.recurrent_layers", layer, 0..=1)? {
        return Ok(flag == 1);
    }
    // Ollama's files may say it only by a list of each layer's KV heads.
    const KV_HEADS: &str = "attention.head_count_kv";
    if b.keys.optional_integers(KV_HEADS).is_ok_and(|list| list.is_some_and(|list| list.contains(&0))) {
        return Ok(b.keys.layer_count(KV_HEADS, layer, 0..=MAX_COUNT)? == 0);
    }
    let interval = b.keys.optional_count("full_attention_interval", 1..=MAX_COUNT)?.unwrap_or(4);
    Ok(!(layer + 1).is_multiple_of(interval))
}

pub(crate) fn delta_net(
    b: &mut Builder<'_>,
    x: Buffer,
    gate_activation: Activation,
    head_order: HeadOrder,
) -> Result<Buffer, ModelError> {
    let key_heads = b.keys.count("ssm.group_count", 1..=MAX_COUNT)?;
    let key_size = b.keys.count("ssm.state_size", 1..=MAX_COUNT)?;
    let value_heads = b.keys.multiple("ssm.time_step_rank", key_heads, MAX_COUNT)?;
    let inner = b.keys.multiple("ssm.inner_size", value_heads, MAX_WIDTH)?;
    let channels = 2 * key_heads * key_size + inner;

    let [qkv, gate] = b.tensors.matrices("attn_qkv_gate", x.width, [("attn_qkv", channels), ("attn_gate", inner)])?;
    let [qkv, gate, alpha, beta] = match head_order {
        HeadOrder::Tiled => {
            let parts = [("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
            let [beta, alpha] = b.tensors.matrices("ssm_beta_alpha", x.width, parts)?;
            b.matmuls(x, [("qkv", qkv), ("gate", gate), ("alpha", alpha), ("beta", beta)])
        }
        HeadOrder::Grouped => {
            let both = b.tensors.matrix("ssm_ba", x.width, 2 * value_heads)?;
            let [qkv, gate, both] = b.matmuls(x, [("qkv", qkv), ("gate", gate), ("beta and alpha", both)]);
            [qkv, gate, both, both]
        }
    };
    let out = b.buffer("heads", inner);
    // The first is Ollama's name.
    let step_bias = if b.tensors.has("ssm_dt") { "ssm_dt" } else { "ssm_dt.bias" };
    let op = DeltaNet {
        qkv,
        gate,
        alpha,
        beta,
        conv: b.tensors.floats("ssm_conv1d", b.keys.count("ssm.conv_kernel", 1..=MAX_TAPS)?, channels)?,
        decay_rate: b.tensors.vector("ssm_a", value_heads)?,
        step_bias: b.tensors.vector(step_bias, value_heads)?,
        norm: b.tensors.vector("ssm_norm", inner / value_heads)?,
        key_heads,
        value_heads,
        head_order,
        key_size,
        value_size: inner / value_heads,
        gate_activation,
        out,
    };
    b.push(Op::DeltaNet(Box::new(op)));
    b.matmul_update(out, "ssm_out")
}

pub(crate) fn ungated_attention(b: &mut Builder<'_>, x: Buffer) -> Result<Buffer, ModelError> {
    attention(b, x, false, |_, _, _| Ok(None))
}

/// `indexer` is given the number of a head's values that RoPE rotates, and may add matmuls of `x`.
pub(crate) fn gated_attention<'a>(
    b: &mut Builder<'a>,
    x: Buffer,
    indexer: impl FnOnce(&mut Builder<'a>, usize, &mut Vec<Matmul>) -> Result<Option<Indexer>, ModelError>,
) -> Result<Buffer, ModelError> {
    attention(b, x, true, indexer)
}

fn attention<'a>(
    b: &mut Builder<'a>,
    x: Buffer,
    gated: bool,
    indexer: impl FnOnce(&mut Builder<'a>, usize, &mut Vec<Matmul>) -> Result<Option<Indexer>, ModelError>,
) -> Result<Buffer, ModelError> {
    let HeadShape { heads, kv_heads, size } = b.heads()?;
    let rotated = b.rotated(size)?;
    let rope_table = b.rope_table(rotated, 1);
    let queries = (1 + usize::from(gated)) * heads * size;
    let parts = [("attn_q", queries), ("attn_k", kv_heads * size), ("attn_v", kv_heads * size)];
    let [query, key, value] = b.tensors.matrices("attn_qkv", x.width, parts)?;
    let mut matmuls = vec![b.matmul("query", query), b.matmul("key", key), b.matmul("value", value)];
    let indexer = indexer(b, rotated, &mut matmuls)?;
    let out = b.buffer("heads", heads * size);
    let op = Attention {
        kv: Default::default(),
        query: matmuls[0].out,
        key: matmuls[1].out,
        value: matmuls[2].out,
        gated,
        norms: Some((b.tensors.vector("attn_q_norm", size)?, b.tensors.vector("attn_k_norm", size)?)),
        rope_table,
        pairing: Pairing::Halves,
        heads,
        kv_heads,
        head_size: size,
        scale: 1.0 / (size as f32).sqrt(),
        indexer,
        out,
    };
    b.push(Op::Matmuls { input: x, matmuls });
    b.push(Op::Attention(Box::new(op)));
    b.matmul_update(out, "attn_output")
}

pub(crate) fn experts(b: &mut Builder<'_>, x: Buffer) -> Result<Buffer, ModelError> {
    let shared_hidden = b.keys.optional_count("expert_shared_feed_forward_length", 0..=MAX_WIDTH)?.filter(|&n| n > 0);
    b.mixture(x, "expert_feed_forward_length", shared_hidden)
}

/// Sampling settings that a model's makers recommend.
#[derive(Clone, Copy, Debug)]
pub struct SamplingPreset {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: usize,
    pub presence_penalty: f32,
}

/// With thinking and without, for a Qwen that can do both. A GGUF file holds at most the first.
pub fn thinking_presets(metadata: &Metadata) -> Option<[SamplingPreset; 2]> {
    let text = |key| metadata.optional::<&str>(key).ok().flatten().unwrap_or_default();
    let is_qwen = text("general.architecture").starts_with("qwen");
    (is_qwen && text("tokenizer.chat_template").contains("enable_thinking")).then_some([
        SamplingPreset { temperature: 1.0, top_p: 0.95, top_k: 20, presence_penalty: 0.0 },
        SamplingPreset { temperature: 0.7, top_p: 0.8, top_k: 20, presence_penalty: 1.5 },
    ])
}
