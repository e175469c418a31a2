//! Random contents for a tensor, scaled so that activations stay near unit size.

use std::ops::Range;

use cuesta_formats::{Format, TensorInfo, quantize};
use fastrand::Rng;
use half::f16;

use crate::release::Tensor;

/// How unequal the experts of a draft layer or a miniature are. At 0.33 the busiest fifth takes about 83% of the
/// routings.
const ROUTER_SKEW: f32 = 0.33;

/// NVFP4 blocks are this many times too large, so that their scales have all their digits. A `.scale` tensor undoes it.
const NVFP4_GAIN: f32 = 1024.0;

/// Adds a `.scale` tensor after each NVFP4 matrix, with a value for each expert.
pub(crate) fn with_scale_tensors(tensors: Vec<Tensor>) -> Vec<Tensor> {
    let with_scale = |tensor: Tensor| {
        let (name, count) = (tensor.0.replace(".weight", ".scale"), tensor.1.get(2).copied().unwrap_or(1));
        let scale = (tensor.2 == Format::Nvfp4).then(|| (name, vec![count], Format::F32));
        [tensor].into_iter().chain(scale)
    };
    tensors.into_iter().flat_map(with_scale).collect()
}

/// Fills `out` with these rows of the tensor. They depend on the seed, the tensor's name and the range alone.
pub(crate) fn fill(tensor: &TensorInfo, rows: Range<u64>, seed: u64, out: &mut [u8]) {
    fill_boosted(tensor, rows, seed, 1.0, out);
}

/// The same, with a matrix's values `boost` times as large.
pub(crate) fn fill_boosted(tensor: &TensorInfo, rows: Range<u64>, seed: u64, boost: f32, out: &mut [u8]) {
    let mut random = generator(tensor, rows.start, seed);
    let role = role(&tensor.name);
    let columns = tensor.shape[0] as usize;
    let spread = boost * if role.ends_with("token_embd") { 1.0 } else { gain(role) / (columns as f32).sqrt() };
    if !tensor.format.is_float() {
        return fill_blocks(tensor.format, spread, &mut random, out);
    }

    let mut values = vec![0.0; columns * (rows.end - rows.start) as usize];
    match role {
        // Minus the decay rate.
        "ssm_a" => values.fill_with(|| -1.0 - 15.0 * random.f32()),
        // The inverse softplus of a time step from 0.001 to 0.1.
        "ssm_dt" => values.fill_with(|| 10f32.powf(-1.0 - 2.0 * random.f32()).exp_m1().ln()),
        _ if role.ends_with(".scale") => values.fill_with(|| (0.7 + 0.6 * random.f32()) / NVFP4_GAIN),
        _ if role.contains("norm") || is_layer_norm_gain(&tensor.name) => values.fill_with(|| 0.9 + 0.2 * random.f32()),
        _ => values.fill_with(|| spread * bell(&mut random)),
    }
    if role == "ffn_gate_inp" {
        let lengths = router_row_lengths(tensor.shape[1] as usize, &mut Rng::with_seed(name_seed(&tensor.name, seed)));
        for (row, length) in values.chunks_exact_mut(columns).zip(&lengths[rows.start as usize..]) {
            row.iter_mut().for_each(|value| *value *= length);
        }
    }
    quantize(tensor.format, &values, out);
}

pub(crate) fn name_seed(name: &str, seed: u64) -> u64 {
    name.bytes().fold(seed, |hash, byte| mix(hash, byte.into()))
}

/// For the rows of a tensor that start at `first_row`.
pub(crate) fn generator(tensor: &TensorInfo, first_row: u64, seed: u64) -> Rng {
    Rng::with_seed(mix(name_seed(&tensor.name, seed), first_row))
}

fn is_layer_norm_gain(name: &str) -> bool {
    ["ln1.weight", "ln2.weight", "post_ln.weight"].iter().any(|end| name.ends_with(end))
}

/// The name without its layer and its `.weight` or `.bias`.
pub(crate) fn role(name: &str) -> &str {
    let name = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, rest)| rest);
    name.trim_end_matches(".weight").trim_end_matches(".bias")
}

/// The size of a matmul's output over the size of its input. Weak branches leave the residual stream dependent on the
/// token, and a weak convolution keeps SiLU from adding a fixed direction to it; otherwise all tokens would route
/// alike.
fn gain(role: &str) -> f32 {
    match role {
        "ssm_out" | "ssm_conv1d" | "ple_conv1d" => 0.25,
        "attn_output" | "ple_value" => 0.5,
        "ffn_gate_inp" => 0.7,
        "ffn_down_exps" | "ffn_down_shexp" => 2.0,
        _ => 1.0,
    }
}

/// A longer row reaches the top of the router's ranking more often. Lengths of `1 / (1 - skew * z)` act like a bias
/// in proportion to `z`, which runs over the quantiles of a normal distribution.
fn router_row_lengths(experts: usize, random: &mut Rng) -> Vec<f32> {
    // Tukey's lambda approximation.
    let quantile = |p: f32| 4.91 * (p.powf(0.14) - (1.0 - p).powf(0.14));
    let length = |rank| 1.0 / (1.0 - ROUTER_SKEW * quantile((rank as f32 + 0.5) / experts as f32)).max(0.15);
    let mut lengths: Vec<f32> = (0..experts).map(length).collect();
    random.shuffle(&mut lengths);
    lengths
}

/// Close to normal, with mean 0 and variance 1: the sum of four uniform values.
pub(crate) fn bell(random: &mut Rng) -> f32 {
    let bits = random.u64(..);
    let sum: i32 = [0, 16, 32, 48].iter().map(|shift| i32::from((bits >> shift) as i16)).sum();
    (sum + 2) as f32 * (3f32.sqrt() / 65536.0)
}

fn mix(hash: u64, value: u64) -> u64 {
    Rng::with_seed(hash ^ value).u64(..)
}

/// What it takes to turn random bytes into a sane block. Any codes are valid; only the f16 scales need care.
struct WeightBlock {
    scale_at: usize,
    /// The root mean square of the values when the scale is 1.
    unit_spread: f32,
    /// If an f16 minimum follows the scale: the multiple of the scale that centres the values.
    minimum: Option<f32>,
}

fn block(format: Format) -> WeightBlock {
    let (scale_at, unit_spread, minimum) = match format {
        Format::Q2_0 => (0, 1.225, None),
        Format::Q4_0 => (0, 4.64, None),
        Format::Q5_0 => (0, 9.25, None),
        Format::Q5_1 => (0, 9.23, Some(-15.5)),
        Format::Q8_0 => (0, 73.5, None),
        Format::Iq2S => (0, 56.5, None),
        Format::Iq3Xxs => (0, 142.3, None),
        Format::Iq3S => (0, 140.4, None),
        Format::Iq4Nl => (0, 67.4, None),
        Format::Iq4Xs => (0, 1246.0, None),
        Format::Q3K => (108, 43.3, None),
        Format::Q4K => (0, 258.0, Some(7.5)),
        Format::Q5K => (0, 527.0, Some(15.5)),
        Format::Q6K => (208, 1366.0, None),
        Format::Q4_1 => (0, 4.61, Some(-7.5)),
        Format::Q2K => (80, 13.9, Some(1.5)),
        Format::Iq2Xxs => (0, 56.5, None),
        Format::Iq2Xs => (0, 56.5, None),
        Format::Iq1M => (48, 7.2, None),
        Format::Iq1S => (0, 7.2, None),
        Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 | Format::Mxfp4 | Format::Nvfp4 => {
            unreachable!("{format} has no f16 scale")
        }
    };
    WeightBlock { scale_at, unit_spread, minimum }
}

/// The same for the formats of 4-bit floats, whose scales are a byte each.
fn fill_fp4_blocks(format: Format, spread: f32, random: &mut Rng, out: &mut [u8]) {
    /// The root mean square of the sixteen floats.
    const UNIT_SPREAD: f32 = 2.926;
    let size = spread / UNIT_SPREAD;
    let scales: [u8; 256] = std::array::from_fn(|choice| {
        let share = choice as f32 / 255.0;
        if format == Format::Nvfp4 {
            // E4M3 is the top of an f16 that is 256 times smaller.
            let half = f16::from_f32((0.7 + 0.6 * share) * size * NVFP4_GAIN / 256.0);
            return ((half.to_bits() + 64) >> 7).min(0x7e) as u8;
        }
        // The two nearest powers of two, mixed so that their mean square is right.
        let lower = size.log2().floor();
        (lower + 127.0) as u8 + u8::from(share < ((size / lower.exp2()).powi(2) - 1.0) / 3.0)
    });
    random.fill(out);
    let count = format.block_bytes() - format.block_values() / 2;
    for block in out.chunks_exact_mut(format.block_bytes()) {
        block[..count].iter_mut().for_each(|scale| *scale = scales[usize::from(*scale)]);
    }
}

fn fill_blocks(format: Format, spread: f32, random: &mut Rng, out: &mut [u8]) {
    if matches!(format, Format::Mxfp4 | Format::Nvfp4) {
        return fill_fp4_blocks(format, spread, random, out);
    }
    let WeightBlock { scale_at, unit_spread, minimum } = block(format);
    let scales: [[[u8; 2]; 2]; 256] = std::array::from_fn(|choice| {
        let size = (0.7 + 0.6 * choice as f32 / 255.0) * spread / unit_spread;
        // With both signs, lopsided codes such as Q2_0's -1 to 2 average to zero.
        let scale = if minimum.is_none() && choice % 2 == 0 { -size } else { size };
        [scale, size * minimum.unwrap_or(0.0)].map(|value| f16::from_f32(value).to_le_bytes())
    });
    random.fill(out);
    if format == Format::Q8_0 {
        // No quantiser writes -128, and integer kernels may rely on that.
        out.iter_mut().filter(|code| **code == 0x80).for_each(|code| *code = 0);
    }
    for block in out.chunks_exact_mut(format.block_bytes()) {
        let chosen = &scales[usize::from(block[scale_at])];
        if format == Format::Iq1M {
            // Its scale is spread over the top nibbles of four words.
            for (word, bytes) in block[scale_at..].chunks_exact_mut(2).enumerate() {
                bytes[1] = bytes[1] & 0x0f | (chosen[0][word / 2] >> (word % 2 * 4)) << 4;
            }
            continue;
        }
        block[scale_at..scale_at + 2].copy_from_slice(&chosen[0]);
        if minimum.is_some() {
            block[scale_at + 2..scale_at + 4].copy_from_slice(&chosen[1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use cuesta_formats::dequantize;

    use super::*;
    use crate::Release;

    fn values(tensor: &TensorInfo, rows: u64) -> Vec<f32> {
        let mut values = vec![f32::NAN; (tensor.shape[0] * rows) as usize];
        let mut bytes = vec![0; tensor.format.row_bytes(values.len())];
        fill(tensor, 0..rows, 0, &mut bytes);
        dequantize(tensor.format, &bytes, &mut values);
        values
    }

    #[test]
    fn every_format_is_centred_and_scaled() {
        for &format in Format::ALL.iter().filter(|&&format| format != Format::Fp8) {
            let name = "blk.0.ssm_out.weight".into();
            let tensor = TensorInfo { name, shape: vec![1024, 256], format, shard: 0, offset: 0, bytes: 0 };
            let expected = 0.25 / 32.0 * if format == Format::Nvfp4 { NVFP4_GAIN } else { 1.0 };
            let values: Vec<f32> = values(&tensor, 256).iter().map(|value| value / expected).collect();
            let mean = values.iter().sum::<f32>() / values.len() as f32;
            let spread = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
            assert!(mean.abs() < 0.04 && (spread - 1.0).abs() < 0.05, "{format}: mean {mean}, spread {spread}");
        }
    }

    #[test]
    fn a_fifth_of_the_experts_takes_most_routings() {
        let header = Release::Q2_0.header();
        let router = values(header.tensor("blk.5.ffn_gate_inp.weight").unwrap(), 512);
        let mut random = Rng::with_seed(1);
        let mut counts = [0; 512];
        for _ in 0..200 {
            let input: Vec<f32> = (0..2560).map(|_| bell(&mut random)).collect();
            let score = |row: &[f32]| row.iter().zip(&input).map(|(a, b)| a * b).sum::<f32>();
            let mut ranking: Vec<(f32, usize)> = router.chunks(2560).map(score).zip(0..).collect();
            ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
            ranking[..10].iter().for_each(|&(_, expert)| counts[expert] += 1);
        }
        counts.sort_unstable();
        let share = counts[512 - 102..].iter().sum::<i32>() as f32 / 2000.0;
        assert!((0.80..0.92).contains(&share), "{share}");
    }

    #[test]
    fn norms_and_decays_are_in_their_ranges() {
        let header = Release::Q2_0.header();
        for (name, range) in [
            ("blk.0.ssm_a", -16.0..=-1.0),
            ("blk.0.ssm_dt.bias", -6.91..=-2.25),
            ("blk.3.indexer.k_norm.weight", 0.9..=1.1),
        ] {
            assert!(values(header.tensor(name).unwrap(), 1).iter().all(|value| range.contains(value)), "{name}");
        }
    }
}
