//! Codebook lookups for AVX2, in [`super::chunk::Order::Fours`].
//!
//! An entry costs three instructions: load its index, broadcast it from memory, blend it in. Gathers are slower on
//! AMD, and on Intel with the Downfall microcode. This is assembly because the compiler turns the same intrinsics into
//! inserts, which all need the shuffle port, and loads the indices so early that it must spill them.

use std::arch::asm;
use std::arch::x86_64::*;

/// A vector of table entries, each given as `position of its index => mask of its lanes`. Positions count from the
/// constant `FIRST`, whose entry fills the other lanes.
macro_rules! collect {
    (
        $table:expr, $indices:expr, $broadcast:literal, $entry_bytes:literal,
        $($position:literal => $lanes:literal),*
    ) => {{
        let vector;
        asm!(
            "movzx {index:e}, word ptr [{indices} + 2 * {first}]",
            concat!($broadcast, " {vector}, [{table} + ", $entry_bytes, " * {index}]"),
            $(
                concat!("movzx {index:e}, word ptr [{indices} + 2 * ({first} + ", $position, ")]"),
                concat!($broadcast, " {entry}, [{table} + ", $entry_bytes, " * {index}]"),
                concat!("vpblendd {vector}, {vector}, {entry}, ", $lanes),
            )*
            table = in(reg) $table,
            indices = in(reg) $indices,
            first = const FIRST,
            index = out(reg) _,
            entry = out(ymm_reg) _,
            vector = out(ymm_reg) vector,
            options(pure, readonly, nostack, preserves_flags),
        );
        vector
    }};
}

/// The entries for 32 indices, four to a lane.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn fours(table: *const u32, indices: *const u16) -> [__m256i; 4] {
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn vector<const FIRST: usize>(table: *const u32, indices: *const u16) -> __m256i {
        collect!(table, indices, "vbroadcastss", 4, 4 => 2, 8 => 4, 12 => 8, 16 => 16, 20 => 32, 24 => 64, 28 => 128)
    }
    [vector::<0>(table, indices), vector::<1>(table, indices), vector::<2>(table, indices), vector::<3>(table, indices)]
}

/// The entries for 16 indices, two to a lane.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn eights(table: *const u64, indices: *const u16) -> [__m256i; 4] {
    /// One entry each of lanes 0, 1, 4 and 5, counted from that of index `FIRST`.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn vector<const FIRST: usize>(table: *const u64, indices: *const u16) -> __m256 {
        collect!(table, indices, "vbroadcastsd", 8, 2 => 0x0c, 8 => 0x30, 10 => 0xc0)
    }
    let (a, b) = (vector::<0>(table, indices), vector::<4>(table, indices));
    let (c, d) = (vector::<1>(table, indices), vector::<5>(table, indices));
    bytemuck::cast([
        _mm256_shuffle_ps::<0x88>(a, b),
        _mm256_shuffle_ps::<0xdd>(a, b),
        _mm256_shuffle_ps::<0x88>(c, d),
        _mm256_shuffle_ps::<0xdd>(c, d),
    ])
}
