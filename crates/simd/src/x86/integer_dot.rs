//! Quantised weights times 8-bit activations: each chunk is unpacked once and serves up to eight tokens.

use std::marker::PhantomData;

use super::chunk::{Bias, Chunk, Found, Meaning, Unpack};
use super::quantize::CHUNK_VECTORS;
use super::tile::{Step, multiply};
use super::vector::Vector;
use crate::kernel::{Rows, Token};

#[inline(always)]
pub(super) unsafe fn dot<V: Vector, U: Unpack>(rows: &Rows, mut tokens: &[Token]) {
    while !tokens.is_empty() {
        tokens = match tokens.len() {
            // Small blocks unpack so quickly that loading activations and summing lanes are worth sharing.
            1 if const { U::FORMAT.block_values() < 256 } => multiply::<V, Integers<U>, 4, 1>(rows, tokens),
            1 => multiply::<V, Integers<U>, 1, 1>(rows, tokens),
            2 => multiply::<V, Integers<U>, 1, 2>(rows, tokens),
            3..=6 => multiply::<V, Integers<U>, 1, 4>(rows, tokens),
            _ => multiply::<V, Integers<U>, 1, 8>(rows, tokens),
        };
    }
}

/// A step is a chunk, or a block if that is larger.
pub(super) struct Integers<U>(PhantomData<U>);

impl<V: Vector, U: Unpack> Step<V> for Integers<U> {
    const VALUES: usize = if U::FORMAT.block_values() == 256 { 256 } else { 16 * V::LANES };
    const WEIGHT_BYTES: usize = U::FORMAT.row_bytes(<Self as Step<V>>::VALUES);
    const INPUT_BYTES: usize = <Self as Step<V>>::VALUES / 16 * 4 * CHUNK_VECTORS;

    /// The lookups for each part.
    type Carry = [Found<V>; 2];

    #[inline(always)]
    unsafe fn begin(weights: *const u8) -> Self::Carry {
        let first = U::find::<V, 0>(weights);
        [first, if const { <Self as Step<V>>::VALUES > 16 * V::LANES } { U::find::<V, 1>(weights) } else { first }]
    }

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const TOKENS: usize>(
        found: &mut Self::Carry,
        next: *const u8,
        weights: [*const u8; ROWS],
        inputs: [*const u8; TOKENS],
        sums: &mut [[V; ROWS]; TOKENS],
    ) {
        add_part::<V, U, ROWS, TOKENS, 0>(&mut found[0], next, weights, inputs, sums);
        if const { <Self as Step<V>>::VALUES > 16 * V::LANES } {
            add_part::<V, U, ROWS, TOKENS, 1>(&mut found[1], next, weights, inputs, sums);
        }
    }
}

#[inline(always)]
unsafe fn add_part<V: Vector, U: Unpack, const ROWS: usize, const TOKENS: usize, const PART: usize>(
    found: &mut Found<V>,
    next: *const u8,
    weights: [*const u8; ROWS],
    inputs: [*const u8; TOKENS],
    sums: &mut [[V; ROWS]; TOKENS],
) {
    for row in 0..ROWS {
        let chunk = U::unpack::<V, PART>(weights[row], found);
        *found = U::find::<V, PART>(next);
        for token in 0..TOKENS {
            let input = inputs[token].add(PART * CHUNK_VECTORS * V::BYTES);
            sums[token][row] = add_chunk::<V, U>(&chunk, input, sums[token][row]);
        }
    }
}

#[inline(always)]
unsafe fn add_chunk<V: Vector, U: Unpack>(chunk: &Chunk<V>, input: *const u8, sum: V) -> V {
    let mut bytes = four!(|v| V::load(input.add(v * V::BYTES)));
    let (scales, bias) = (V::load(input.add(4 * V::BYTES)), V::load(input.add(5 * V::BYTES)));
    if const { !V::VNNI && matches!(U::CODES, Meaning::Signed { .. }) } {
        bytes = four!(|v| bytes[v].apply_signs(chunk.codes.signs[v]));
    }
    let start = if const { matches!(U::CODES.bias::<V>(), Bias::Offset(1..)) } { bias } else { V::splat(0) };
    let products = V::dot(start, chunk.codes.unsigned, const { U::CODES.largest() }, bytes);
    let sum = products.to_float().mul_add(chunk.scales.mul_floats(scales), sum);
    if const { matches!(U::CODES, Meaning::AboveMinimum { .. }) } { chunk.minimums.mul_add(bias, sum) } else { sum }
}
