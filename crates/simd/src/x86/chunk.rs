//! Unpacked weights, and what a format must say about itself.

use cuesta_formats::Format;

use super::vector::Vector;

/// Which value of a group of 32 is byte `b` of vector `v`, in lane `h` of the group's two.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// `8v + 4h + b`.
    Eights,
    /// `16h + 4v + b`.
    Fours,
    /// `16h + 4b + v`.
    Ones,
}

/// What a format's codes stand for, before scaling.
#[derive(Clone, Copy)]
pub(super) enum Meaning {
    /// `code - offset`, for codes up to `largest`.
    Offset { offset: i32, largest: i32 },
    /// Codes up to `largest`, with the chunk's minimum added after scaling.
    AboveMinimum { largest: i32 },
    /// Signed bytes of magnitude up to `largest`.
    Signed { largest: i32 },
}

/// What is stored with each lane of activations, so that a token pays nothing for offsets and one step for minimums.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bias {
    /// The sum of the lane's bytes times minus this offset, as an integer.
    Offset(i32),
    /// The sum of the lane's values, as a float.
    Sum,
}

impl Meaning {
    pub const fn bias<V: Vector>(self) -> Bias {
        match self {
            Self::Offset { offset, .. } => Bias::Offset(offset),
            Self::AboveMinimum { .. } => Bias::Sum,
            Self::Signed { .. } => Bias::Offset(if V::VNNI { 128 } else { 0 }),
        }
    }

    pub const fn largest(self) -> i32 {
        let (Self::Offset { largest, .. } | Self::AboveMinimum { largest } | Self::Signed { largest }) = self;
        largest
    }
}

/// Unsigned codes. Signed formats add 128 with VNNI; without it they give magnitudes, and signs for the activations.
#[derive(Clone, Copy)]
pub(super) struct Codes<V> {
    pub unsigned: [V; 4],
    pub signs: [V; 4],
}

impl<V: Vector> Codes<V> {
    #[inline(always)]
    pub fn unsigned(codes: [V; 4]) -> Self {
        Self { unsigned: codes, signs: codes }
    }
}

/// Sixteen weights a lane.
#[derive(Clone, Copy)]
pub(super) struct Chunk<V> {
    pub codes: Codes<V>,
    pub scales: V,
    /// Read only for [`Meaning::AboveMinimum`].
    pub minimums: V,
}

impl<V: Vector> Chunk<V> {
    #[inline(always)]
    pub fn new(codes: Codes<V>, scales: V) -> Self {
        Self { codes, scales, minimums: scales }
    }
}

/// Codebook lookups half done. They are begun a block early, or the core would wait out their latency.
pub(super) type Found<V> = [V; 2];

pub(super) trait Unpack {
    const FORMAT: Format;
    const CODES: Meaning;

    fn order<V: Vector>() -> Order;

    /// Begins the lookups for part `PART` of the block at `at`, if the format has a codebook.
    #[inline(always)]
    unsafe fn find<V: Vector, const PART: usize>(_at: *const u8) -> Found<V> {
        [V::splat(0); 2]
    }

    /// Unpacks the blocks at `at` that fill a chunk, or part `PART` of a block that is larger than one. Reads nothing
    /// outside those blocks.
    unsafe fn unpack<V: Vector, const PART: usize>(at: *const u8, found: &Found<V>) -> Chunk<V>;
}

/// Defines a type named after a [`Format`], and its [`Unpack`]: from `unpack` alone, or from `find` and `unpack`.
macro_rules! format_kernel {
    ($name:ident, $meaning:expr, $order:expr, |$at:ident| $unpack:block) => {
        format_kernel!(@define $name, $meaning, $order, |$at, _found| $unpack);
    };
    ($name:ident, $meaning:expr, |$block:ident| $find:block, |$at:ident, $found:ident| $unpack:block) => {
        format_kernel!(@define $name, $meaning, V::CODEBOOK_ORDER, |$at, $found| $unpack, |$block| $find);
    };
    (
        @define $name:ident, $meaning:expr, $order:expr,
        |$at:ident, $found:ident| $unpack:block $(, |$block:ident| $find:block)?
    ) => {
        pub(super) struct $name;

        impl Unpack for $name {
            const FORMAT: cuesta_formats::Format = cuesta_formats::Format::$name;
            const CODES: Meaning = $meaning;

            fn order<V: Vector>() -> Order {
                $order
            }

            $(#[inline(always)]
            unsafe fn find<V: Vector, const PART: usize>($block: *const u8) -> Found<V> $find)?

            #[inline(always)]
            unsafe fn unpack<V: Vector, const PART: usize>($at: *const u8, $found: &Found<V>) -> Chunk<V> $unpack
        }
    };
}
pub(super) use format_kernel;
