//! Qwen3.8-Flash-Next: hyper-connected residual streams, gated delta nets with sparse attention every few layers, and
//! a hashed n-gram embedding.

use crate::builder::{Builder, Heads};
use crate::keys::{MAX_COUNT, MAX_TAPS, MAX_TOKENS, MAX_WIDTH};
use crate::{
    Activation, Attention, Buffer, DeltaNet, HyperRead, Indexer, ModelError, NgramMix, Ngrams, Op, Pairing, Product,
    Program, Source,
};

pub(crate) fn build(mut b: Builder<'_>) -> Result<Program, ModelError> {
    let stream_count = b.keys.count("hyper_connection.count", 2..=64)?;
    let streams = b.embed(1.0, stream_count)?;
    let ngrams = ngram_input(&mut b)?;
    let gains = b.buffer("gains", stream_count);
    for layer in 0..b.layers {
        b.enter_layer(layer);
        if let Some(ngrams) = ngrams.filter(|ngrams| ngrams.layer == layer) {
            ngram_mix(&mut b, streams, ngrams)?;
        }
        let recurrent = is_recurrent(&b, layer)?;
        block(&mut b, streams, gains, |b, x| if recurrent { delta_net(b, x) } else { attention(b, x, layer) })?;
    }
    b.draft_layer(streams, |b, streams| {
        block(b, streams, gains, |b, x| attention(b, x, b.layers))?;
        read(b, streams, "nextn.hc_head", None)
    })?;
    b.leave_layers();
    let selected = b.select_outputs(streams);
    let x = read(&mut b, selected, "output_hc", None)?;
    b.finish(x, 1.0)
}

/// One layer: a mixer, then the experts.
fn block<'a>(
    b: &mut Builder<'a>,
    streams: Buffer,
    gains: Buffer,
    mixer: impl FnOnce(&mut Builder<'a>, Buffer) -> Result<Buffer, ModelError>,
) -> Result<(), ModelError> {
    let x = read(b, streams, "hc_attn", Some(gains))?;
    let update = mixer(b, x)?;
    b.push(Op::HyperWrite { streams, update, gains });

    let shared_hidden = b.keys.optional_count("expert_shared_feed_forward_length", 0..=MAX_WIDTH)?.filter(|&n| n > 0);
    let x = read(b, streams, "hc_ffn", Some(gains))?;
    let update = b.mixture(x, "expert_feed_forward_length", shared_hidden)?;
    b.push(Op::HyperWrite { streams, update, gains });
    Ok(())
}

fn is_recurrent(b: &Builder<'_>, layer: usize) -> Result<bool, ModelError> {
    if let Some(flag) = b.keys.optional_layer_count("attention.recurrent_layers", layer, 0..=1)? {
        return Ok(flag == 1);
    }
    let interval = b.keys.optional_count("full_attention_interval", 1..=MAX_COUNT)?.unwrap_or(4);
    Ok(!(layer + 1).is_multiple_of(interval))
}

/// The hyper-connection that stands in for a layer norm.
fn read(b: &mut Builder<'_>, streams: Buffer, stem: &str, gains: Option<Buffer>) -> Result<Buffer, ModelError> {
    let rank = b.keys.count("hyper_connection.low_rank", 1..=MAX_WIDTH)?;
    let name = |part: &str| format!("{stem}_{part}");
    let (down, inject) = match gains {
        Some(gains) => {
            let parts = [(&*name("down"), rank), (&*name("inject"), gains.width)];
            let [down, inject] = b.tensors.matrices(&name("down_inject"), streams.width, parts)?;
            (down, Some((inject, gains)))
        }
        None => (b.tensors.matrix(&name("down"), streams.width, rank)?, None),
    };
    let norm = b.tensors.stream_vector(&name("norm"), b.width, streams.width / b.width)?;
    let up = b.tensors.matrix(&name("up"), rank, streams.width)?;
    let out = b.buffer("x", b.width);
    b.push(Op::HyperRead(Box::new(HyperRead { streams, norm, down, up, inject, out })));
    Ok(out)
}

fn delta_net(b: &mut Builder<'_>, x: Buffer) -> Result<Buffer, ModelError> {
    let key_heads = b.keys.count("ssm.group_count", 1..=MAX_COUNT)?;
    let key_size = b.keys.count("ssm.state_size", 1..=MAX_COUNT)?;
    let value_heads = b.keys.multiple("ssm.time_step_rank", key_heads, MAX_COUNT)?;
    let inner = b.keys.multiple("ssm.inner_size", value_heads, MAX_WIDTH)?;
    let channels = 2 * key_heads * key_size + inner;

    let [qkv, gate] = b.tensors.matrices("attn_qkv_gate", x.width, [("attn_qkv", channels), ("attn_gate", inner)])?;
    let parts = [("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
    let [beta, alpha] = b.tensors.matrices("ssm_beta_alpha", x.width, parts)?;
    let [qkv, gate, alpha, beta] = b.project(x, [("qkv", qkv), ("gate", gate), ("alpha", alpha), ("beta", beta)]);
    let out = b.buffer("heads", inner);
    let op = DeltaNet {
        qkv,
        gate,
        alpha,
        beta,
        conv: b.tensors.floats("ssm_conv1d", b.keys.count("ssm.conv_kernel", 1..=MAX_TAPS)?, channels)?,
        decay_rate: b.tensors.vector("ssm_a", value_heads)?,
        step_bias: b.tensors.vector("ssm_dt.bias", value_heads)?,
        norm: b.tensors.vector("ssm_norm", inner / value_heads)?,
        key_heads,
        value_heads,
        key_size,
        value_size: inner / value_heads,
        gate_activation: Activation::Sigmoid,
        out,
    };
    b.push(Op::DeltaNet(Box::new(op)));
    b.project_update(out, "ssm_out")
}

fn attention(b: &mut Builder<'_>, x: Buffer, layer: usize) -> Result<Buffer, ModelError> {
    let Heads { heads, kv_heads, size } = b.heads()?;
    let rotated = b.rotated(size)?;
    let rotation = b.rotation(rotated, 1);
    let parts = [("attn_q", 2 * heads * size), ("attn_k", kv_heads * size), ("attn_v", kv_heads * size)];
    let [query, key, value] = b.tensors.matrices("attn_qkv", x.width, parts)?;
    let mut products = vec![b.product("query", query), b.product("key", key), b.product("value", value)];
    let indexer = indexer(b, layer, rotated, &mut products)?;
    let out = b.buffer("heads", heads * size);
    let op = Attention {
        query: products[0].out,
        key: products[1].out,
        value: products[2].out,
        gated: true,
        norms: Some((b.tensors.vector("attn_q_norm", size)?, b.tensors.vector("attn_k_norm", size)?)),
        rotation,
        pairing: Pairing::Halves,
        heads,
        kv_heads,
        head_size: size,
        scale: 1.0 / (size as f32).sqrt(),
        indexer,
        out,
    };
    b.push(Op::Project { input: x, products });
    b.push(Op::Attention(Box::new(op)));
    b.project_update(out, "attn_output")
}

/// The layer's indexer, if its attention is sparse. Its two projections join `products`.
fn indexer(
    b: &mut Builder<'_>,
    layer: usize,
    rotated: usize,
    products: &mut Vec<Product>,
) -> Result<Option<Indexer>, ModelError> {
    let block_tokens = b.keys.optional_layer_count("attention.compress_ratios", layer, 0..=MAX_COUNT)?.unwrap_or(0);
    if block_tokens == 0 {
        let unused = ["q_proj", "k_proj", "q_norm", "k_norm"].map(|part| b.tensors.skip(&format!("indexer.{part}")))[0];
        // The published draft layers are all like that.
        if unused && layer < b.layers {
            tracing::warn!("layer {layer} has an indexer but a compress ratio of 0, so its attention is dense");
        }
        return Ok(None);
    }
    let heads = b.keys.count("attention.indexer.head_count", 1..=MAX_COUNT)?;
    let size = b.keys.count("attention.indexer.key_length", rotated..=MAX_COUNT)?;
    let query = b.tensors.matrix("indexer.q_proj", b.width, heads * size)?;
    let key = b.tensors.matrix("indexer.k_proj", b.width, size)?;
    let [query, key] = [b.product("indexer query", query), b.product("indexer key", key)];
    let indexer = Indexer {
        query: query.out,
        key: key.out,
        query_norm: b.tensors.vector("indexer.q_norm", size)?,
        key_norm: b.tensors.vector("indexer.k_norm", size)?,
        block_rotation: b.rotation(rotated, block_tokens),
        block_tokens,
        budget_blocks: b.keys.multiple("attention.indexer.top_k", block_tokens, MAX_TOKENS)? / block_tokens,
    };
    products.extend([query, key]);
    Ok(Some(indexer))
}

/// The n-gram embedding, and the layer before which it is mixed in.
#[derive(Clone, Copy)]
struct NgramInput {
    rows: Buffer,
    layer: usize,
    /// Tokens in the longest n-gram.
    order: usize,
}

fn ngram_input(b: &mut Builder<'_>) -> Result<Option<NgramInput>, ModelError> {
    let layer = match b.keys.optional_integers("ple.layers")?.as_deref() {
        None | Some([]) => return Ok(None),
        Some(&[layer]) if layer < b.layers as u64 => layer as usize,
        Some(_) => return Err(b.keys.error("ple.layers", format!("must name one of the {} layers", b.layers))),
    };
    let ngrams = Ngrams::find(&b.keys, &mut b.tensors)?;
    let (order, width) = (ngrams.multipliers.len(), ngrams.head_sizes.len() * ngrams.table[0].columns);
    Ok(Some(NgramInput { rows: b.input("n-grams", width, Source::Ngrams(ngrams)), layer, order }))
}

fn ngram_mix(b: &mut Builder<'_>, streams: Buffer, ngrams: NgramInput) -> Result<(), ModelError> {
    let (width, stream_count) = (b.width, streams.width / b.width);
    let key = b.tensors.matrix("ple_key", ngrams.rows.width, streams.width)?;
    let value = b.tensors.matrix("ple_value", ngrams.rows.width, width)?;
    let [key, value] = b.project(ngrams.rows, [("n-gram key", key), ("n-gram value", value)]);
    let op = NgramMix {
        streams,
        key,
        value,
        key_norm: b.tensors.stream_vector("ple_norm_key", width, stream_count)?,
        query_norm: b.tensors.stream_vector("ple_norm_query", width, stream_count)?,
        conv_norm: b.tensors.stream_vector("ple_norm_conv", width, stream_count)?,
        conv: b.tensors.floats("ple_conv1d", b.keys.count("ple.conv_kernel", 1..=MAX_TAPS)?, streams.width)?,
        dilation: ngrams.order,
    };
    b.push(Op::NgramMix(Box::new(op)));
    Ok(())
}
