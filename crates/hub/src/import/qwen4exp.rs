//! Qwen3.8-Flash-Next checkpoints. The GGUF has the separate tensors of the published releases.

use super::config::Config;
use super::plan::{Care, Plan, Run, Source, Step};
use crate::Error;

/// The sizes that every part needs.
#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    /// All residual streams together.
    streams: usize,
    stream_count: usize,
    rank: usize,
}

pub(super) fn describe(plan: &mut Plan<'_>, config: &Config) -> Result<(), Error> {
    let (layers, width) = plan.trunk(config)?;
    config.expect("norm_topk_prob", true)?;
    if config.text("output_gate_type") != Some("sigmoid") {
        return Err(config.error("output_gate_type must be \"sigmoid\", which a qwen4exp GGUF implies"));
    }
    let stream_count = plan.set_size("hyper_connection.count", config.size_or("hc_count", 4)?);
    let rank = plan.set_size("hyper_connection.low_rank", config.size_or("hc_lowrank", 320)?);
    let sizes = Sizes { width, streams: stream_count * width, stream_count, rank };
    let recurrent = layer_kinds(plan, config, layers)?;
    let ngram_layer = match config.integers("ple_layer_ids")?[..] {
        [] => None,
        [number] if (1..=layers).contains(&(number as usize)) => Some(number as usize - 1),
        _ => return Err(config.error(format!("ple_layer_ids must name at most one layer, from 1 to {layers}"))),
    };
    rotation(plan, config)?;

    hyper_connection(plan, "output_hc", "hyper_connection_mixer", sizes)?;
    for (layer, &is_recurrent) in recurrent.iter().enumerate() {
        plan.enter(Some(layer));
        for (name, from) in [("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")] {
            hyper_connection(plan, name, from, sizes)?;
            let (name, from) = (format!("{name}_inject"), format!("{from}.block_inject_weight"));
            plan.matrix(&name, Care::Float, &from, [sizes.stream_count, sizes.streams])?;
        }
        if is_recurrent { delta_net(plan, config, width) } else { attention(plan, config, width) }?;
        mixture(plan, config, width)?;
    }
    if let Some(layer) = ngram_layer {
        ngrams(plan, config, layer, sizes)?;
    }
    plan.leave_out("visual.", "the image encoder");
    plan.leave_out("mtp.", "the draft layer");
    Ok(())
}

/// For each layer, whether it is a gated delta net.
fn layer_kinds(plan: &mut Plan<'_>, config: &Config, layers: usize) -> Result<Vec<bool>, Error> {
    let interval = plan.set_size("full_attention_interval", config.size_or("full_attention_interval", 4)?);
    let kind = |kind: &serde_json::Value| match kind.as_str()? {
        "linear_attention" => Some(true),
        "full_attention" | "indexed_attention" => Some(false),
        _ => None,
    };
    let recurrent: Vec<bool> = match config.get("layer_types") {
        None => (1..=layers).map(|number| !number.is_multiple_of(interval)).collect(),
        Some(kinds) => (kinds.as_array().filter(|kinds| kinds.len() == layers))
            .and_then(|kinds| kinds.iter().map(kind).collect())
            .ok_or_else(|| config.error(format!("layer_types must give a known kind for each of {layers} layers")))?,
    };
    let ratio = config.size_or("indexer_compress_ratio", 0)? as i32;
    plan.set("attention.compress_ratios", recurrent.iter().map(|&x| if x { 0 } else { ratio }).collect::<Vec<_>>());
    plan.set("attention.recurrent_layers", recurrent.clone());
    Ok(recurrent)
}

fn rotation(plan: &mut Plan<'_>, config: &Config) -> Result<(), Error> {
    let share = config.positive("partial_rotary_factor")?.unwrap_or(1.0).min(1.0);
    plan.set_size("rope.dimension_count", (config.size_or("head_dim", 256)? as f32 * share) as usize);
    let mut sections: Vec<i32> = config.integers("mrope_section")?.into_iter().map(|size| size as i32).collect();
    if sections.is_empty() {
        sections = vec![11, 11, 10];
    }
    sections.resize(4, 0);
    plan.set("rope.dimension_sections", sections);
    Ok(())
}

fn offset_norm(plan: &mut Plan<'_>, name: &str, from: &str, length: usize) -> Result<(), Error> {
    plan.vector(&format!("{name}.weight"), &format!("{from}.weight"), length, Step::AddOne)
}

fn hyper_connection(plan: &mut Plan<'_>, name: &str, from: &str, sizes: Sizes) -> Result<(), Error> {
    offset_norm(plan, &format!("{name}_norm"), &format!("{from}.hc_norm"), sizes.streams)?;
    for (part, shape) in [("down", [sizes.rank, sizes.streams]), ("up", [sizes.streams, sizes.rank])] {
        plan.matrix(&format!("{name}_{part}"), Care::Bulk, &format!("{from}.input_mix_weight_{part}"), shape)?;
    }
    Ok(())
}

/// Rows in the GGUF's order of value heads, after `leading` rows that stay.
fn by_head<'a>(source: Source<'a>, leading: usize, order: &[usize]) -> Vec<Run<'a>> {
    let size = (source.row_count() - leading) / order.len();
    [source.rows(0, leading)]
        .into_iter()
        .chain(order.iter().map(|head| source.rows(leading + head * size, size)))
        .collect()
}

fn delta_net(plan: &mut Plan<'_>, config: &Config, width: usize) -> Result<(), Error> {
    let taps = plan.set_size("ssm.conv_kernel", config.size_or("linear_conv_kernel_dim", 4)?);
    let key_size = plan.set_size("ssm.state_size", config.size_or("linear_key_head_dim", 128)?);
    let key_heads = plan.set_size("ssm.group_count", config.size_or("linear_num_key_heads", 16)?);
    let heads = plan.set_size("ssm.time_step_rank", config.size_or("linear_num_value_heads", 32)?);
    let size = config.size_or("linear_value_head_dim", 128)?;
    let (keys, inner) = (2 * key_heads * key_size, plan.set_size("ssm.inner_size", heads * size));
    if !heads.is_multiple_of(key_heads) {
        return Err(config.error("linear_num_value_heads must be a multiple of linear_num_key_heads"));
    }
    // A checkpoint keeps the value heads of one key head together; in a GGUF, head h uses key head h % key_heads.
    let order: Vec<usize> = (0..heads).map(|h| h % key_heads * (heads / key_heads) + h / key_heads).collect();

    for (name, care, from, leading, shape) in [
        ("attn_qkv", Care::Bulk, "in_proj_qkv", keys, [keys + inner, width]),
        ("attn_gate", Care::Bulk, "in_proj_z", 0, [inner, width]),
        ("ssm_alpha", Care::Float, "in_proj_a", 0, [heads, width]),
        ("ssm_beta", Care::Float, "in_proj_b", 0, [heads, width]),
        ("ssm_conv1d", Care::Exact, "conv1d", keys, [keys + inner, taps]),
    ] {
        let source = plan.source(&format!("linear_attn.{from}.weight"), &shape)?;
        plan.add(name, care, by_head(source, leading, &order));
    }
    plan.vector("ssm_a", "linear_attn.A_log", heads, Step::NegatedExpColumns(order.clone()))?;
    plan.vector("ssm_dt.bias", "linear_attn.dt_bias", heads, Step::Columns(order.clone()))?;
    plan.vector("ssm_norm.weight", "linear_attn.norm.weight", size, Step::Keep)?;
    let columns = order.iter().flat_map(|head| head * size..(head + 1) * size).collect();
    plan.matrix("ssm_out", Care::Bulk, "linear_attn.out_proj", [width, inner])?.step = Step::Columns(columns);
    Ok(())
}

fn attention(plan: &mut Plan<'_>, config: &Config, width: usize) -> Result<(), Error> {
    let heads = plan.set_size("attention.head_count", config.size("num_attention_heads")?);
    let kv_heads = plan.set_size("attention.head_count_kv", config.size("num_key_value_heads")?);
    let size = plan.set_size("attention.key_length", config.size_or("head_dim", 256)?);
    plan.set_size("attention.value_length", size);
    plan.matrix("attn_q", Care::Bulk, "self_attn.q_proj", [2 * heads * size, width])?;
    plan.matrix("attn_k", Care::Bulk, "self_attn.k_proj", [kv_heads * size, width])?;
    plan.matrix("attn_v", Care::Bulk, "self_attn.v_proj", [kv_heads * size, width])?;
    plan.matrix("attn_output", Care::Bulk, "self_attn.o_proj", [width, heads * size])?;
    offset_norm(plan, "attn_q_norm", "self_attn.q_norm", size)?;
    offset_norm(plan, "attn_k_norm", "self_attn.k_norm", size)?;
    if config.get("indexer_compress_ratio").is_none() {
        return Ok(());
    }

    let heads = plan.set_size("attention.indexer.head_count", config.size("indexer_n_heads")?);
    let size = plan.set_size("attention.indexer.key_length", config.size("indexer_head_dim")?);
    plan.set_size("attention.indexer.top_k", config.size("indexer_budget")?);
    let both = plan.source("self_attn.indexer.index_qk_proj.weight", &[(heads + 1) * size, width])?;
    plan.add("indexer.q_proj", Care::Float, [both.rows(0, heads * size)]);
    plan.add("indexer.k_proj", Care::Float, [both.rows(heads * size, size)]);
    offset_norm(plan, "indexer.q_norm", "self_attn.indexer.q_layernorm", size)?;
    offset_norm(plan, "indexer.k_norm", "self_attn.indexer.k_layernorm", size)
}

fn mixture(plan: &mut Plan<'_>, config: &Config, width: usize) -> Result<(), Error> {
    let count = plan.set_size("expert_count", config.size("num_experts")?);
    plan.set_size("expert_used_count", config.size("num_experts_per_tok")?);
    let hidden = plan.set_size("expert_feed_forward_length", config.size("moe_intermediate_size")?);
    let shared = plan.set_size("expert_shared_feed_forward_length", config.size("shared_expert_intermediate_size")?);
    let parts = |hidden| [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])];

    plan.matrix("ffn_gate_inp", Care::Exact, "mlp.gate", [count, width])?;
    if plan.peek("mlp.experts.0.gate_proj.weight").is_none() {
        plan.fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj", [count, hidden, width])?;
    } else {
        // `save_pretrained` writes each expert apart.
        for (part, shape) in parts(hidden) {
            let expert = |id| Ok(plan.source(&format!("mlp.experts.{id}.{part}_proj.weight"), &shape)?.whole());
            let runs = (0..count).map(expert).collect::<Result<Vec<_>, Error>>()?;
            plan.add(&format!("ffn_{part}_exps"), Care::Bulk, runs).outer = vec![shape[0], count];
        }
    }
    plan.vector("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", width, Step::Keep)?;
    for (part, shape) in parts(shared) {
        plan.matrix(&format!("ffn_{part}_shexp"), Care::Bulk, &format!("mlp.shared_expert.{part}_proj"), shape)?;
    }
    Ok(())
}

fn ngrams(plan: &mut Plan<'_>, config: &Config, layer: usize, sizes: Sizes) -> Result<(), Error> {
    plan.enter(Some(layer));
    plan.set("ple.layers", vec![layer as i32]);
    let order = plan.set_size("ple.ngram_size", config.size_or("ngram_size", 3)?);
    let heads = (order - 1) * plan.set_size("ple.heads_per_ngram", config.size_or("heads_per_ngram", 8)?);
    let taps = plan.set_size("ple.conv_kernel", config.size_or("ple_conv_kernel_size", 4)?);
    let embedded = config.size_or("ple_embed_dim", sizes.width)?;
    if !embedded.is_multiple_of(heads) {
        return Err(config.error(format!("ple_embed_dim must be a multiple of the {heads} n-gram heads")));
    }
    let row = plan.set_size("embedding_length_per_layer_input", embedded / heads);
    let boundary = config.integers("eos_token_id")?.first().copied();
    plan.set("ple.eos_token_id", boundary.ok_or_else(|| config.error("eos_token_id is missing"))?);
    if let Some(&image) = config.integers("image_token_id")?.first() {
        plan.set("ple.image_token_id", image);
    }
    for (key, from, count) in [
        ("ple.layer_multipliers", "layer_multipliers", order),
        ("ple.head_offsets", "ngram_heads_offsets", heads),
        ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes", heads),
    ] {
        let values = plan.integers(&format!("ple.ple_embedding.{from}"), count)?;
        plan.set(key, values);
    }

    plan.matrix("ple_key", Care::Bulk, "ple.key_proj", [sizes.streams, embedded])?;
    plan.matrix("ple_value", Care::Bulk, "ple.value_proj", [sizes.width, embedded])?;
    plan.matrix("ple_conv1d", Care::Exact, "ple.conv1d", [sizes.streams, taps])?;
    for part in ["key", "query", "conv"] {
        offset_norm(plan, &format!("ple_norm_{part}"), &format!("ple.norm_{part}"), sizes.streams)?;
    }
    let table = table_parts(plan, row)?;
    plan.enter(None);
    plan.add("per_layer_token_embd", Care::Bulk, table);
    Ok(())
}

/// The n-gram table, which is one tensor or numbered parts.
fn table_parts<'a>(plan: &mut Plan<'a>, row: usize) -> Result<Vec<Run<'a>>, Error> {
    const TABLE: &str = "ple.ple_embedding.ngram_embedding";
    let numbered = (0..).map(|part| format!("{TABLE}.shard_{part}.weight"));
    let mut names: Vec<String> = numbered.take_while(|name| plan.peek(name).is_some()).collect();
    if names.is_empty() {
        names.push(format!("{TABLE}.weight"));
    }
    let part = |name: &String| {
        let rows = plan.peek(name).and_then(|stored| stored.shape.first().copied()).unwrap_or(1);
        Ok(plan.source(name, &[rows, row])?.whole())
    };
    names.iter().map(part).collect()
}
