//! Quantised weights times 8-bit activations: each chunk is unpacked once and serves up to eight tokens.
//!
//! A token's arithmetic is the same in every variant, so its result does not depend on the batch.

use super::chunk::{Bias, Meaning, Unpack};
use super::quantize::CHUNK_VECTORS;
use super::vector::Vector;
use crate::kernel::{Rows, Token};
use crate::prefetch;

/// Values in one turn of the loop: a chunk, or a block if that is larger.
const fn step_values<V: Vector, U: Unpack>() -> usize {
    if U::FORMAT.block_values() > 16 * V::LANES { U::FORMAT.block_values() } else { 16 * V::LANES }
}

pub(super) const fn step_bytes<V: Vector, U: Unpack>() -> usize {
    U::FORMAT.row_bytes(step_values::<V, U>())
}

#[inline(always)]
pub(super) unsafe fn dot<V: Vector, U: Unpack>(rows: &Rows, mut tokens: &[Token]) {
    // Computing one token twice costs less than unpacking twice.
    while !tokens.is_empty() {
        tokens = match tokens.len() {
            1 => batch::<V, U, 1>(rows, tokens),
            2 => batch::<V, U, 2>(rows, tokens),
            3..=6 => batch::<V, U, 4>(rows, tokens),
            _ => batch::<V, U, 8>(rows, tokens),
        };
    }
}

/// Computes the first `TOKENS` tokens and returns the rest.
#[inline(always)]
unsafe fn batch<'a, V: Vector, U: Unpack, const TOKENS: usize>(rows: &Rows, tokens: &'a [Token]) -> &'a [Token] {
    let (batch, rest) = Token::split::<TOKENS>(tokens);
    let rows = *rows;
    let step_bytes = const { step_bytes::<V, U>() };
    let steps = rows.columns.div_ceil(const { step_values::<V, U>() });
    for row in 0..rows.count {
        let mut at = rows.start.add(row * rows.stride);
        let ahead = rows.prefetch_distance(at.add(rows.stride), prefetch::DISTANCE);
        let mut sums = [V::splat(0); TOKENS];
        let mut input = 0;
        for _ in 0..steps {
            prefetch::span(at.wrapping_add(ahead), step_bytes);
            add_chunk::<V, U, TOKENS, 0>(at, &batch, &mut input, &mut sums);
            if const { step_values::<V, U>() > 16 * V::LANES } {
                add_chunk::<V, U, TOKENS, 1>(at, &batch, &mut input, &mut sums);
            }
            at = at.add(step_bytes);
        }
        for token in 0..TOKENS {
            *batch[token].out.add(row) = sums[token].sum_floats();
        }
    }
    rest
}

/// Adds one chunk to each token's sums. `input` is the chunk's offset in the activations, and moves on.
#[inline(always)]
unsafe fn add_chunk<V: Vector, U: Unpack, const TOKENS: usize, const PART: usize>(
    at: *const u8,
    batch: &[Token; TOKENS],
    input: &mut usize,
    sums: &mut [V; TOKENS],
) {
    let chunk = U::unpack::<V, PART>(at);
    for token in 0..TOKENS {
        let packed = batch[token].input.cast::<u8>().add(*input);
        let mut bytes = four!(|v| V::load(packed.add(v * V::BYTES)));
        let (scales, bias) = (V::load(packed.add(4 * V::BYTES)), V::load(packed.add(5 * V::BYTES)));
        if const { !V::VNNI && matches!(U::CODES, Meaning::Signed { .. }) } {
            bytes = four!(|v| bytes[v].apply_signs(chunk.codes.signs[v]));
        }
        let start = if const { matches!(U::CODES.bias::<V>(), Bias::Offset(1..)) } { bias } else { V::splat(0) };
        let products = V::dot(start, chunk.codes.unsigned, const { U::CODES.largest() }, bytes);
        sums[token] = products.to_float().mul_add(chunk.scales.mul_floats(scales), sums[token]);
        if const { matches!(U::CODES, Meaning::AboveMinimum { .. }) } {
            sums[token] = chunk.minimums.mul_add(bias, sums[token]);
        }
    }
    *input += CHUNK_VECTORS * V::BYTES;
}
