//! Qwen3.8-Flash-Next: hyper-connected residual streams, gated delta nets with sparse attention every few layers, and
//! a hashed n-gram embedding.

use crate::architectures::qwen::{delta_net, experts, gated_attention, is_recurrent};
use crate::builder::Builder;
use crate::keys::{MAX_COUNT, MAX_TAPS, MAX_TOKENS, MAX_WIDTH};
use crate::tensors::tensor_error;
use crate::{
    Activation, Buffer, HeadOrder, HyperRead, Indexer, Matmul, ModelError, NgramMix, Ngrams, Op, Program, Source,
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
        block(&mut b, streams, gains, |b, x| match recurrent {
            true => delta_net(b, x, Activation::Sigmoid, HeadOrder::Tiled),
            false => attention(b, x, layer),
        })?;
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

    let x = read(b, streams, "hc_ffn", Some(gains))?;
    let update = experts(b, x)?;
    b.push(Op::HyperWrite { streams, update, gains });
    Ok(())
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
    if let Some(scale) =
        [&down, &up].into_iter().chain(inject.iter().map(|own| &own.0)).find_map(|own| own.scale.as_ref())
    {
        return Err(tensor_error(&scale.tensor.name, "scales a hyper-connection"));
    }
    let out = b.buffer("x", b.width);
    b.push(Op::HyperRead(Box::new(HyperRead { streams, norm, down, up, inject, out })));
    Ok(out)
}

fn attention(b: &mut Builder<'_>, x: Buffer, layer: usize) -> Result<Buffer, ModelError> {
    gated_attention(b, x, |b, rotated, matmuls| indexer(b, layer, rotated, matmuls))
}

/// The layer's indexer, if its attention is sparse. Its two projections join `matmuls`.
fn indexer(
    b: &mut Builder<'_>,
    layer: usize,
    rotated: usize,
    matmuls: &mut Vec<Matmul>,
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
    let [query, key] = [b.matmul("indexer query", query), b.matmul("indexer key", key)];
    let indexer = Indexer {
        query: query.out,
        key: key.out,
        query_norm: b.tensors.vector("indexer.q_norm", size)?,
        key_norm: b.tensors.vector("indexer.k_norm", size)?,
        block_rope: b.rope_table(rotated, block_tokens),
        block_tokens,
        budget_blocks: b.keys.multiple("attention.indexer.top_k", block_tokens, MAX_TOKENS)? / block_tokens,
    };
    matmuls.extend([query, key]);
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
    let [key, value] = b.matmuls(ngrams.rows, [("n-gram key", key), ("n-gram value", value)]);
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
