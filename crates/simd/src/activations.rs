//! Rows of activations, in the form that a kernel reads.

use bytemuck::{Pod, Zeroable};

use crate::pool::Pool;
use crate::shared::SharedSlice;

/// Values that share one scale.
pub(crate) const GROUP: usize = 32;
/// A group whose largest magnitude is not above this becomes zeros, as the inverse of its scale could overflow.
pub(crate) const SMALLEST_MAGNITUDE: f32 = 1e-30;
/// Fewer values than this are packed sooner by one thread than by the pool.
const PARALLEL_VALUES: usize = 32 * 1024;

/// A cache line.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([f32; Line::FLOATS]);

impl Line {
    pub const FLOATS: usize = 16;
}

/// The form of a kernel's input. Rows are padded with zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    /// The values as they are.
    Floats,
    /// Floats that have been through 8 bits and back.
    Rounded,
    /// Bytes and their scales.
    #[cfg(target_arch = "x86_64")]
    Bytes(crate::x86::Layout),
}

impl Packing {
    fn lines(self, columns: usize) -> usize {
        match self {
            Self::Floats | Self::Rounded => columns.next_multiple_of(GROUP) / Line::FLOATS,
            #[cfg(target_arch = "x86_64")]
            Self::Bytes(layout) => layout.lines(columns),
        }
    }

    fn pack(self, values: &[f32], out: &mut [Line]) {
        match self {
            Self::Floats | Self::Rounded => {
                let (copy, padding) = bytemuck::cast_slice_mut(out).split_at_mut(values.len());
                copy.copy_from_slice(values);
                padding.fill(0.0);
                if self == Self::Rounded {
                    copy.chunks_mut(GROUP).for_each(round_to_8_bits);
                }
            }
            #[cfg(target_arch = "x86_64")]
            Self::Bytes(layout) => layout.pack(values, out),
        }
    }
}

fn round_to_8_bits(group: &mut [f32]) {
    // Compared as integers, so that a NaN is the largest and reaches the result.
    let largest = f32::from_bits(group.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    let inverse = if largest > SMALLEST_MAGNITUDE { 127.0 / largest } else { 0.0 };
    for value in group {
        *value = (*value * inverse).round_ties_even() * (largest / 127.0);
    }
}

/// Packed rows. The buffer only grows, so that a steady load allocates nothing.
#[derive(Default)]
pub(crate) struct Packed {
    lines: Vec<Line>,
    row_lines: usize,
}

impl Packed {
    fn reserve(&mut self, packing: Packing, columns: usize, rows: usize) {
        self.row_lines = packing.lines(columns);
        if self.lines.len() < rows * self.row_lines {
            self.lines.resize(rows * self.row_lines, Line::default());
        }
    }

    /// Packs every row of `values` on this thread.
    pub fn fill(&mut self, packing: Packing, values: &[f32], columns: usize) {
        self.reserve(packing, columns, values.len() / columns);
        for (row, out) in values.chunks_exact(columns).zip(self.lines.chunks_exact_mut(self.row_lines)) {
            packing.pack(row, out);
        }
    }

    pub fn row(&self, row: usize) -> &[Line] {
        &self.lines[row * self.row_lines..][..self.row_lines]
    }
}

/// One input in every packing that the matrices of a call need.
#[derive(Default)]
pub(crate) struct Inputs {
    packings: Vec<Packing>,
    packed: Vec<Packed>,
}

impl Inputs {
    pub fn clear(&mut self) {
        self.packings.clear();
    }

    /// Asks for a packing, and returns its index for [`Inputs::get`].
    pub fn request(&mut self, packing: Packing) -> usize {
        self.packings.iter().position(|&known| known == packing).unwrap_or_else(|| {
            self.packings.push(packing);
            self.packings.len() - 1
        })
    }

    /// Packs the rows of `values` that are `needed`, in each packing requested.
    pub fn fill(&mut self, pool: &mut Pool, values: &[f32], columns: usize, needed: impl Fn(usize) -> bool + Sync) {
        let rows = values.len() / columns;
        if self.packed.len() < self.packings.len() {
            self.packed.resize_with(self.packings.len(), Packed::default);
        }
        for (&packing, packed) in self.packings.iter().zip(&mut self.packed) {
            packed.reserve(packing, columns, rows);
            let row_lines = packed.row_lines;
            let lines = SharedSlice::new(&mut packed.lines);
            let pack_row = |row: usize| {
                if needed(row) {
                    // SAFETY: each row is packed once, into lines of its own.
                    let out = unsafe { lines.part(row * row_lines, row_lines) };
                    packing.pack(&values[row * columns..][..columns], out);
                }
            };
            if values.len() < PARALLEL_VALUES { (0..rows).for_each(pack_row) } else { pool.for_each(rows, &pack_row) }
        }
    }

    pub fn get(&self, index: usize) -> &Packed {
        &self.packed[index]
    }
}
