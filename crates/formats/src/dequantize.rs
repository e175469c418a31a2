//! Blocks to values, written to be read: the tuned kernels are tested against this.

use half::{bf16, f16};

use crate::{Format, codebooks};

/// Decodes whole blocks into `out`.
///
/// # Panics
/// Unless `blocks` holds exactly `out.len()` values.
pub fn dequantize(format: Format, blocks: &[u8], out: &mut [f32]) {
    assert!(
        out.len().is_multiple_of(format.block_values()) && blocks.len() == format.row_bytes(out.len()),
        "{} bytes of {format} do not hold {} values",
        blocks.len(),
        out.len()
    );
    match format {
        Format::F32 => each(blocks, out, |b: &[u8; 4], y| *y = [f32::from_le_bytes(*b)]),
        Format::F16 => each(blocks, out, |b: &[u8; 2], y| *y = [f16::from_le_bytes(*b).to_f32()]),
        Format::Bf16 => each(blocks, out, |b: &[u8; 2], y| *y = [bf16::from_le_bytes(*b).to_f32()]),
        Format::Fp8 => each(blocks, out, |b: &[u8; 1], y| *y = [fp8_e4m3(b[0])]),
        Format::Q2_0 => each(blocks, out, q2_0),
        Format::Q4_0 => each(blocks, out, q4_0),
        Format::Q4_1 => each(blocks, out, q4_1),
        Format::Q5_0 => each(blocks, out, q5_0),
        Format::Q5_1 => each(blocks, out, q5_1),
        Format::Q8_0 => each(blocks, out, q8_0),
        Format::Q2K => each(blocks, out, q2_k),
        Format::Q3K => each(blocks, out, q3_k),
        Format::Q4K => each(blocks, out, q4_k),
        Format::Q5K => each(blocks, out, q5_k),
        Format::Q6K => each(blocks, out, q6_k),
        Format::Iq4Nl => each(blocks, out, iq4_nl),
        Format::Iq4Xs => each(blocks, out, iq4_xs),
        Format::Iq2Xxs => each(blocks, out, iq2_xxs),
        Format::Iq2Xs => each(blocks, out, iq2_xs),
        Format::Iq2S => each(blocks, out, iq2_s),
        Format::Iq3Xxs => each(blocks, out, iq3_xxs),
        Format::Iq3S => each(blocks, out, iq3_s),
        Format::Iq1M => each(blocks, out, iq1_m),
        Format::Iq1S => each(blocks, out, iq1_s),
        Format::Mxfp4 => each(blocks, out, mxfp4),
        Format::Nvfp4 => each(blocks, out, nvfp4),
    }
}

fn each<const BYTES: usize, const VALUES: usize>(
    blocks: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    for (block, values) in blocks.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        decode(block, values);
    }
}

/// Sets each value from its index.
fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    for (index, slot) in out.iter_mut().enumerate() {
        *slot = value(index);
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}

fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

/// `count` bits of `word`, from bit `first`.
fn bits(word: impl Into<u32>, first: usize, count: usize) -> i32 {
    ((word.into() >> first) & ((1 << count) - 1)) as i32
}

/// Of 32 quants in 16 bytes, the first 16 are the low nibbles.
fn nibble(quants: &[u8], index: usize) -> i32 {
    bits(quants[index % 16], 4 * (index / 16), 4)
}

/// E4M3 has no infinities, and one NaN for each sign.
fn fp8_e4m3(byte: u8) -> f32 {
    let magnitude = if byte & 0x7f == 0x7f { f32::NAN } else { e4m3_magnitude(byte) };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

fn e4m3_magnitude(byte: u8) -> f32 {
    match (bits(byte, 3, 4), bits(byte, 0, 3)) {
        (0, mantissa) => mantissa as f32 / 512.0,
        (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
    }
}

fn q2_0(b: &[u8; 18], out: &mut [f32; 64]) {
    let d = half_at(b, 0);
    fill(out, |i| d * (bits(b[2 + i / 4], 2 * (i % 4), 2) - 1) as f32);
}

fn q4_0(b: &[u8; 18], out: &mut [f32; 32]) {
    let d = half_at(b, 0);
    fill(out, |i| d * (nibble(&b[2..], i) - 8) as f32);
}

fn q4_1(b: &[u8; 20], out: &mut [f32; 32]) {
    let (d, minimum) = (half_at(b, 0), half_at(b, 2));
    fill(out, |i| d * nibble(&b[4..], i) as f32 + minimum);
}

fn q5_0(b: &[u8; 22], out: &mut [f32; 32]) {
    let (d, high) = (half_at(b, 0), u32_at(b, 2));
    fill(out, |i| d * (nibble(&b[6..], i) + 16 * bits(high, i, 1) - 16) as f32);
}

fn q5_1(b: &[u8; 24], out: &mut [f32; 32]) {
    let (d, minimum, high) = (half_at(b, 0), half_at(b, 2), u32_at(b, 4));
    fill(out, |i| d * (nibble(&b[8..], i) + 16 * bits(high, i, 1)) as f32 + minimum);
}

fn q8_0(b: &[u8; 34], out: &mut [f32; 32]) {
    let d = half_at(b, 0);
    fill(out, |i| d * f32::from(b[2 + i] as i8));
}

fn iq4_nl(b: &[u8; 18], out: &mut [f32; 32]) {
    let d = half_at(b, 0);
    fill(out, |i| d * f32::from(codebooks::IQ4_NL[nibble(&b[2..], i) as usize]));
}

fn mxfp4(b: &[u8; 17], out: &mut [f32; 32]) {
    // 2 to the power of `b[0] - 127`, halved for the table. In f64, as the smallest are subnormal in f32.
    let scale = f64::from_bits((u64::from(b[0]) + 1023 - 128) << 52) as f32;
    fill(out, |i| scale * f32::from(codebooks::FP4[nibble(&b[1..], i) as usize]));
}

/// A matrix in this format usually has a `.scale` tensor too, which is not applied here.
fn nvfp4(b: &[u8; 36], out: &mut [f32; 64]) {
    for (k, run) in out.chunks_exact_mut(16).enumerate() {
        // As in ggml, a scale has no sign, 0x7f stands for 0, and 0xff is a number.
        let scale = if b[k] == 0x7f { 0.0 } else { 0.5 * e4m3_magnitude(b[k]) };
        fill(run, |i| scale * f32::from(codebooks::FP4[bits(b[4 + 8 * k + i % 8], 4 * (i / 8), 4) as usize]));
    }
}

fn iq4_xs(b: &[u8; 136], out: &mut [f32; 256]) {
    let (d, high, low) = (half_at(b, 0), u16_at(b, 2), u32_at(b, 4));
    for (g, group) in out.chunks_exact_mut(32).enumerate() {
        let scale = d * (bits(low, 4 * g, 4) + 16 * bits(high, 2 * g, 2) - 32) as f32;
        fill(group, |i| scale * f32::from(codebooks::IQ4_NL[nibble(&b[8 + 16 * g..], i) as usize]));
    }
}

/// Value `i` of 256 two-bit quants, where a byte holds one code from each of four groups of 32.
fn crumb(quants: &[u8], i: usize) -> i32 {
    bits(quants[32 * (i / 128) + i % 32], 2 * (i / 32 % 4), 2)
}

fn q2_k(b: &[u8; 84], out: &mut [f32; 256]) {
    let (d, minimum) = (half_at(b, 80), half_at(b, 82));
    for (k, run) in out.chunks_exact_mut(16).enumerate() {
        let (scale, offset) = (d * bits(b[k], 0, 4) as f32, minimum * bits(b[k], 4, 4) as f32);
        fill(run, |i| scale * crumb(&b[16..], 16 * k + i) as f32 - offset);
    }
}

fn q3_k(b: &[u8; 110], out: &mut [f32; 256]) {
    let (high, quants, scales, d) = (&b[..32], &b[32..96], &b[96..108], half_at(b, 108));
    for (k, run) in out.chunks_exact_mut(16).enumerate() {
        let scale = bits(scales[k % 8], 4 * (k / 8), 4) + 16 * bits(scales[8 + k % 4], 2 * (k / 4), 2) - 32;
        let scale = d * scale as f32;
        fill(run, |j| {
            let i = 16 * k + j;
            scale * (crumb(quants, i) + 4 * bits(high[i % 32], i / 32, 1) - 4) as f32
        });
    }
}

/// The scale and offset of group `g` of a Q4_K or Q5_K block: six bits each.
fn scale_and_offset(b: &[u8], g: usize) -> (f32, f32) {
    let s = &b[4..16];
    let (scale, offset) = match g {
        0..4 => (bits(s[g], 0, 6), bits(s[g + 4], 0, 6)),
        _ => (bits(s[g + 4], 0, 4) + 16 * bits(s[g - 4], 6, 2), bits(s[g + 4], 4, 4) + 16 * bits(s[g], 6, 2)),
    };
    (half_at(b, 0) * scale as f32, half_at(b, 2) * offset as f32)
}

fn q4_k(b: &[u8; 144], out: &mut [f32; 256]) {
    for (g, group) in out.chunks_exact_mut(32).enumerate() {
        let (scale, offset) = scale_and_offset(b, g);
        fill(group, |r| scale * bits(b[16 + 32 * (g / 2) + r], 4 * (g % 2), 4) as f32 - offset);
    }
}

fn q5_k(b: &[u8; 176], out: &mut [f32; 256]) {
    let (high, low) = (&b[16..48], &b[48..]);
    for (g, group) in out.chunks_exact_mut(32).enumerate() {
        let (scale, offset) = scale_and_offset(b, g);
        fill(group, |r| {
            scale * (bits(low[32 * (g / 2) + r], 4 * (g % 2), 4) + 16 * bits(high[r], g, 1)) as f32 - offset
        });
    }
}

fn q6_k(b: &[u8; 210], out: &mut [f32; 256]) {
    let (low, high, scales, d) = (&b[..128], &b[128..192], &b[192..208], half_at(b, 208));
    fill(out, |i| {
        let code = bits(low[64 * (i / 128) + i % 64], 4 * (i / 64 % 2), 4) + 16 * crumb(high, i) - 32;
        d * f32::from(scales[i / 16] as i8) * code as f32
    });
}

/// Extends seven sign bits by an eighth that makes their count even.
fn with_parity(seven: i32) -> u8 {
    (seven as u32 | (seven.count_ones() & 1) << 7) as u8
}

/// Eight values from a codebook's magnitudes; a set bit of `signs` negates.
fn signed(out: &mut [f32], scale: f32, magnitudes: u64, signs: u8) {
    let magnitudes = magnitudes.to_le_bytes();
    fill(out, |j| scale * f32::from(magnitudes[j]) * if bits(signs, j, 1) == 0 { 1.0 } else { -1.0 });
}

fn iq2_xxs(b: &[u8; 66], out: &mut [f32; 256]) {
    let d = half_at(b, 0);
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let (group, l) = (&b[2 + 8 * (e / 4)..], e % 4);
        let packed = u32_at(group, 4);
        let scale = d * (0.5 + bits(packed, 28, 4) as f32) * 0.25;
        signed(eight, scale, codebooks::IQ2_XXS[usize::from(group[l])], with_parity(bits(packed, 7 * l, 7)));
    }
}

fn iq2_xs(b: &[u8; 74], out: &mut [f32; 256]) {
    let d = half_at(b, 0);
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let packed = u16_at(b, 2 + 2 * e);
        let scale = d * (0.5 + bits(b[66 + e / 4], 4 * (e / 2 % 2), 4) as f32) * 0.25;
        signed(eight, scale, codebooks::IQ2_XS[bits(packed, 0, 9) as usize], with_parity(bits(packed, 9, 7)));
    }
}

fn iq2_s(b: &[u8; 82], out: &mut [f32; 256]) {
    let (d, low, signs, high, scales) = (half_at(b, 0), &b[2..34], &b[34..66], &b[66..74], &b[74..]);
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let entry = usize::from(low[e]) + 256 * bits(high[e / 4], 2 * (e % 4), 2) as usize;
        let scale = d * (0.5 + bits(scales[e / 4], 4 * (e / 2 % 2), 4) as f32) * 0.25;
        signed(eight, scale, codebooks::IQ2_S[entry], signs[e]);
    }
}

fn iq3_xxs(b: &[u8; 98], out: &mut [f32; 256]) {
    let d = half_at(b, 0);
    let four = |index: usize| u64::from(codebooks::IQ3_XXS[usize::from(b[2 + index])]);
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let packed = u32_at(b, 66 + 4 * (e / 4));
        let scale = d * (0.5 + bits(packed, 28, 4) as f32) * 0.5;
        signed(eight, scale, four(2 * e) | four(2 * e + 1) << 32, with_parity(bits(packed, 7 * (e % 4), 7)));
    }
}

fn iq3_s(b: &[u8; 110], out: &mut [f32; 256]) {
    let (d, low, high, signs, scales) = (half_at(b, 0), &b[2..66], &b[66..74], &b[74..106], u32_at(b, 106));
    let four = |index: usize| {
        u64::from(codebooks::IQ3_S[usize::from(low[index]) + 256 * bits(high[index / 8], index % 8, 1) as usize])
    };
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let scale = d * (1 + 2 * bits(scales, 4 * (e / 4), 4)) as f32;
        signed(eight, scale, four(2 * e) | four(2 * e + 1) << 32, signs[e]);
    }
}

fn iq1_m(b: &[u8; 56], out: &mut [f32; 256]) {
    let scales = [48, 50, 52, 54].map(|at| u16_at(b, at));
    // The block's scale is spread over the top nibbles of the four scale words.
    let d = f16::from_bits(scales.iter().rev().fold(0, |d, word| d << 4 | word >> 12)).to_f32();
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let high = bits(b[32 + e / 2], 4 * (e % 2), 4) as usize;
        let scale = d * (1 + 2 * bits(scales[e / 8], 3 * (e / 2 % 4), 3)) as f32;
        shifted(eight, scale, usize::from(b[e]) + 256 * (high & 7), high & 8 != 0);
    }
}

fn iq1_s(b: &[u8; 50], out: &mut [f32; 256]) {
    let d = half_at(b, 0);
    for (e, eight) in out.chunks_exact_mut(8).enumerate() {
        let packed = u16_at(b, 34 + 2 * (e / 4));
        let entry = usize::from(b[2 + e]) + 256 * bits(packed, 3 * (e % 4), 3) as usize;
        shifted(eight, d * (1 + 2 * bits(packed, 12, 3)) as f32, entry, packed >> 15 != 0);
    }
}

/// Eight values from the IQ1 codebook, moved up or `down` by an eighth.
fn shifted(out: &mut [f32], scale: f32, entry: usize, down: bool) {
    let (values, shift) = (codebooks::IQ1[entry].to_le_bytes(), if down { -0.125 } else { 0.125 });
    fill(out, |j| scale * (f32::from(values[j] as i8) + shift));
}
