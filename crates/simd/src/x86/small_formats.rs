//! The formats with blocks of 32 or 64 values, several to a chunk.

use cuesta_formats::codebooks::{FP4, IQ4_NL};

use super::chunk::{LaneOrder, QuantCoding, Quants, Unpack, Unpacked, format_kernel};
use super::vector::Vector;

/// Bytes 0 to 7, and 8 to 15, of each group, whose 16 bytes are `stride` apart.
#[inline(always)]
pub(super) unsafe fn eights<V: Vector>(at: *const u8, stride: usize) -> [V; 2] {
    V::quarters(at, 2 * stride).interleave(V::quarters(at.add(stride), 2 * stride))
}

/// The 4-bit quants of groups whose low nibbles come first, in [`LaneOrder::Eights`].
#[inline(always)]
unsafe fn nibbles<V: Vector>(at: *const u8, stride: usize) -> [V; 4] {
    split_nibbles(eights(at, stride))
}

#[inline(always)]
unsafe fn split_nibbles<V: Vector>(bytes: [V; 2]) -> [V; 4] {
    four!(|v| bytes[v % 2].shift_right(4 * (v / 2) as i32).and(V::splat_byte(15)))
}

/// The same with fifth bits, which lie in the 4 bytes before each group's nibbles.
#[inline(always)]
unsafe fn five_bits<V: Vector>(at: *const u8, stride: usize) -> [V; 4] {
    // Each lane's four bits for vector `v` go to the top of byte `v`, where any that is set is at least 16.
    let high = V::word_per_group(at.sub(4), stride).shift_left_each(V::table(lanes!(|k| 4 - k % 2 * 4), 0));
    let (low, first_byte) = (nibbles::<V>(at, stride), V::table(lanes!(|k| k % 4 * 0x0404_0404), 0));
    four!(|v| {
        let bits = high.shuffle(first_byte.add(V::splat(0x0101_0101 * v as i32)).opaque());
        low[v].or(bits.and(V::splat(0x8040_2010_u32.cast_signed())).min_bytes(V::splat_byte(16)))
    })
}

/// Nibbles that index the non-linear table.
#[inline(always)]
pub(super) unsafe fn non_linear<V: Vector>(bytes: [V; 2]) -> Quants<V> {
    let (indices, table) = (split_nibbles(bytes), V::repeat(IQ4_NL.as_ptr().cast()));
    if V::VNNI {
        let table = table.xor(V::splat_byte(128));
        Quants::Unsigned(four!(|v| table.shuffle(indices[v])))
    } else {
        Quants::Signed(four!(|v| table.shuffle(indices[v])))
    }
}

/// 4-bit floats count in halves from -6.
const FP4_CODING: QuantCoding = QuantCoding::Offset { offset: 12, largest: 24 };

#[inline(always)]
unsafe fn fp4<V: Vector>(bytes: [V; 2]) -> Quants<V> {
    let (indices, table) = (split_nibbles(bytes), V::repeat(FP4.as_ptr().cast()).add_bytes(V::splat_byte(12)));
    Quants::Unsigned(four!(|v| table.shuffle(indices[v])))
}

format_kernel!(Q2_0, QuantCoding::Offset { offset: 1, largest: 3 }, LaneOrder::Ones, |at| {
    Unpacked::new(Quants::Unsigned(V::quarters(at.add(2), 18).crumbs()), V::half_per_block(at, 18, 4))
});

format_kernel!(Q4_0, QuantCoding::Offset { offset: 8, largest: 15 }, LaneOrder::Eights, |at| {
    Unpacked::new(Quants::Unsigned(nibbles(at.add(2), 18)), V::half_per_block(at, 18, 2))
});

format_kernel!(Q4_1, QuantCoding::AboveMinimum { largest: 15 }, LaneOrder::Eights, |at| {
    Unpacked::with_minimums(Quants::Unsigned(nibbles(at.add(4), 20)), V::two_halves_per_group(at, 20))
});

format_kernel!(Q5_0, QuantCoding::Offset { offset: 16, largest: 31 }, LaneOrder::Eights, |at| {
    Unpacked::new(Quants::Unsigned(five_bits(at.add(6), 22)), V::half_per_block(at, 22, 2))
});

format_kernel!(Q5_1, QuantCoding::AboveMinimum { largest: 31 }, LaneOrder::Eights, |at| {
    Unpacked::with_minimums(Quants::Unsigned(five_bits(at.add(8), 24)), V::two_halves_per_group(at, 24))
});

format_kernel!(Q8_0, QuantCoding::Signed { largest: 128 }, LaneOrder::Eights, |at| {
    let ([first, second], [third, fourth]) = (eights(at.add(2), 34), eights(at.add(18), 34));
    Unpacked::new(Quants::Signed([first, second, third, fourth]), V::half_per_block(at, 34, 2))
});

format_kernel!(Iq4Nl, QuantCoding::Signed { largest: 127 }, LaneOrder::Eights, |at| {
    Unpacked::new(non_linear(eights(at.add(2), 18)), V::half_per_block(at, 18, 2))
});

format_kernel!(Mxfp4, FP4_CODING, LaneOrder::Eights, |at| {
    Unpacked::new(fp4(eights(at.add(1), 17)), V::mxfp4_scales(at).mul_floats(V::splat_float(0.5)))
});

// A lane is one of a block's four runs of 16 values, which lie in two words.
format_kernel!(Nvfp4, FP4_CODING, LaneOrder::Fours, |at| {
    let words = V::quarters(at.add(4), 36).unzip(V::quarters(at.add(20), 36));
    Unpacked::new(fp4(words), V::nvfp4_scales(at).mul_floats(V::splat_float(128.0)))
});
