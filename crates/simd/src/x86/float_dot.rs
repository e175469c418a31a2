//! Float weights times f32 activations, a few rows by a few tokens at a time, with one vector of sums for each pair.

use super::vector::Vector;
use crate::kernel::{Rows, Token};
use crate::prefetch;

/// A format that converts to f32.
pub(super) trait Widen {
    const BYTES: usize;

    unsafe fn load<V: Vector>(at: *const u8) -> V;
}

macro_rules! widen {
    ($name:ident, $bytes:literal, |$at:ident| $load:expr) => {
        pub(super) struct $name;

        impl Widen for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<V: Vector>($at: *const u8) -> V {
                $load
            }
        }
    };
}

widen!(F32, 4, |at| V::load(at));
widen!(F16, 2, |at| V::load_halves(at));
widen!(Bf16, 2, |at| V::load_shorts(at).shift_left(16));

#[inline(always)]
pub(super) unsafe fn dot<V: Vector, W: Widen>(rows: &Rows, mut tokens: &[Token]) {
    while !tokens.is_empty() {
        tokens = match tokens.len() {
            1 => batch::<V, W, 4, 1>(rows, tokens),
            2 => batch::<V, W, 4, 2>(rows, tokens),
            // Sixteen sums need the 32 registers of AVX-512.
            _ if const { V::LANES == 16 } => batch::<V, W, 4, 4>(rows, tokens),
            _ => batch::<V, W, 2, 4>(rows, tokens),
        };
    }
}

/// Computes the first `TOKENS` tokens and returns the rest.
#[inline(always)]
unsafe fn batch<'a, V: Vector, W: Widen, const ROWS: usize, const TOKENS: usize>(
    rows: &Rows,
    tokens: &'a [Token],
) -> &'a [Token] {
    let (batch, rest) = Token::split::<TOKENS>(tokens);
    let rows = *rows;
    for first in (0..rows.count).step_by(ROWS) {
        // A short last tile repeats its last row.
        let numbers: [usize; ROWS] = std::array::from_fn(|row| (first + row).min(rows.count - 1));
        let starts = numbers.map(|row| rows.start.wrapping_add(row * rows.stride));
        // The following rows are prefetched in address order, at the rate at which these are read.
        let distance = prefetch::DISTANCE.max(ROWS * rows.stride);
        let ahead = starts[0].wrapping_add(rows.prefetch_distance(starts[ROWS - 1].add(rows.stride), distance));
        let mut sums = [[V::splat(0); TOKENS]; ROWS];
        for step in 0..rows.columns.div_ceil(V::LANES) {
            let offset = step * V::LANES * W::BYTES;
            prefetch::span(ahead.wrapping_add(ROWS * offset), ROWS * V::LANES * W::BYTES);
            for row in 0..ROWS {
                let weights = W::load::<V>(starts[row].add(offset));
                for token in 0..TOKENS {
                    let values = V::load(batch[token].input.cast::<u8>().add(step * V::BYTES));
                    sums[row][token] = weights.mul_add(values, sums[row][token]);
                }
            }
        }
        for (row, sums) in numbers.into_iter().zip(sums) {
            for token in 0..TOKENS {
                *batch[token].out.add(row) = sums[token].sum_floats();
            }
        }
    }
    rest
}
