//! Compact copies of the codebooks, made at compile time, that AVX-512 can search with permutes.
//!
//! A codebook has few distinct values, its *levels*. A compact entry holds each value's level in 2 or 4 bits.

use cuesta_formats::codebooks;

pub(super) static IQ2_XXS: Eights<256> = Eights::new(&codebooks::IQ2_XXS, &[8, 25, 43]);
pub(super) static IQ2_XS: Eights<512> = Eights::new(&codebooks::IQ2_XS, &[8, 25, 43]);
pub(super) static IQ2_S: Eights<1024> = Eights::new(&codebooks::IQ2_S, &[8, 25, 43]);
pub(super) static IQ3_XXS: Fours<256> = Fours::new(&codebooks::IQ3_XXS, &[4, 12, 20, 28, 36, 44, 52, 62]);
pub(super) static IQ3_S: Fours<512> = Fours::new(&codebooks::IQ3_S, &[1, 3, 5, 7, 9, 11, 13, 15]);

/// A codebook of eight values an entry.
#[repr(C, align(64))]
pub(super) struct Eights<const N: usize> {
    /// Two bits a value.
    pub compact: [u16; N],
    /// The value for any six bits whose lowest two are a level.
    pub levels: [u8; 64],
}

/// A codebook of four values an entry.
#[repr(C, align(64))]
pub(super) struct Fours<const N: usize> {
    /// Four bits a value: the first two values of each entry, then the last two.
    pub compact: [[u8; N]; 2],
    /// The value for any six bits whose lowest four are a level.
    pub levels: [u8; 64],
}

impl<const N: usize> Eights<N> {
    const fn new(entries: &[u64; N], levels: &[u8]) -> Self {
        let mut compact = [0; N];
        let mut index = 0;
        while index < N {
            compact[index] = compress(&entries[index].to_le_bytes(), levels, 2);
            index += 1;
        }
        Self { compact, levels: repeat(levels, 4) }
    }
}

impl<const N: usize> Fours<N> {
    const fn new(entries: &[u32; N], levels: &[u8]) -> Self {
        let mut compact = [[0; N]; 2];
        let mut index = 0;
        while index < N {
            [compact[0][index], compact[1][index]] = compress(&entries[index].to_le_bytes(), levels, 4).to_le_bytes();
            index += 1;
        }
        Self { compact, levels: repeat(levels, 16) }
    }
}

/// Packs each value's position in `levels`. A value that is not there stops the build.
const fn compress(values: &[u8], levels: &[u8], bits: usize) -> u16 {
    let (mut packed, mut index) = (0, 0);
    while index < values.len() {
        let mut level = 0;
        while levels[level] != values[index] {
            level += 1;
        }
        packed |= (level as u16) << (bits * index);
        index += 1;
    }
    packed
}

const fn repeat(levels: &[u8], period: usize) -> [u8; 64] {
    let (mut table, mut index) = ([0; 64], 0);
    while index < 64 {
        if index % period < levels.len() {
            table[index] = levels[index % period];
        }
        index += 1;
    }
    table
}
