//! The formats whose quants index a table of four or eight values, for AVX2.
//!
//! Arithmetic bounds these kernels, so each takes the form with the fewest vector operations. The IQ2 formats put a
//! whole entry in each group's 64 bits and apply their small scales as integers. The others look up signed values, and
//! exist with and without gathers.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::avx2_lookup::{longs, words};
use super::avx2_tables::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::chunk::{LaneOrder, QuantCoding, Quants, Unpack, Unpacked, format_kernel, odd_multiples};
use super::vector::Vector;

type V = Avx2<false>;

/// A shuffle index that gives zero.
const NONE: usize = 0x80;

/// A constant vector of the expression's values for each of its bytes, or for each of its 16-bit parts.
macro_rules! constant {
    ($element:ty, |$index:ident| $value:expr) => {
        const {
            let (mut elements, mut $index) = ([0; 32 / size_of::<$element>()], 0);
            while $index < elements.len() {
                elements[$index] = ($value) as $element;
                $index += 1;
            }
            std::mem::transmute::<[$element; 32 / size_of::<$element>()], V>(elements)
        }
    };
}

/// Shuffles the bytes of each quarter: byte `$at` of the vector becomes the one that the expression names.
macro_rules! pick {
    ($vector:expr, |$at:ident| $index:expr) => {
        $vector.shuffle(constant!(u8, |$at| $index).opaque())
    };
}

/// The [`longs`] of four vectors, each with its own `$first`.
macro_rules! entries {
    ($table:expr, $indices:expr, $bytes:literal, [$($first:literal)*], $near:literal, $far:literal) => {
        [$(longs::<$bytes, $first, $near, $far>($table, $indices)),*]
    };
}

impl V {
    /// Shuffles by constant indices, each increased by `bytes`.
    #[inline(always)]
    unsafe fn pick_later(self, indices: V, bytes: usize) -> V {
        self.shuffle(indices.add(V::splat(0x0101_0101 * bytes as i32)).opaque())
    }

    #[inline(always)]
    unsafe fn mul_shorts(self, other: V) -> V {
        Self(_mm256_mullo_epi16(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn shift_shorts_right<const BITS: i32>(self) -> V {
        Self(_mm256_srli_epi16::<BITS>(self.0))
    }

    /// In each quarter, the first eight bytes of both vectors by turns; and the last eight.
    #[inline(always)]
    unsafe fn zip_bytes(self, other: V) -> [V; 2] {
        [Self(_mm256_unpacklo_epi8(self.0, other.0)), Self(_mm256_unpackhi_epi8(self.0, other.0))]
    }

    /// The 32 bytes at `at`. Of their four eights, the middle two change places.
    #[inline(always)]
    unsafe fn load_crossed(at: *const u8) -> V {
        Self(_mm256_permute4x64_epi64::<0xd8>(V::load(at).0)).opaque()
    }

    /// The low nibble of each byte, and the high one under `mask`.
    #[inline(always)]
    unsafe fn nibbles(self, mask: u8) -> [V; 2] {
        [self.and(V::splat_byte(15)), self.shift_shorts_right::<4>().and(V::splat_byte(mask))]
    }
}

/// Takes four times seven signs in each lane, and puts each seven in a byte, below a stray bit.
#[inline(always)]
unsafe fn sevens_to_bytes(words: V) -> V {
    let fourteens: V = Avx2(_mm256_blend_epi16::<0xaa>(words.0, words.shift_left(2).0));
    fourteens.add_shorts(fourteens.and(V::splat(0xff80_ff80_u32.cast_signed()).opaque()))
}

/// The first four and the last four signs of each byte of seven. The eighth makes their count even.
#[inline(always)]
unsafe fn even_signs(sevens: V) -> [V; 2] {
    let [first, last] = sevens.nibbles(7);
    [first, last.or(constant!(u8, |at| (at % 16).count_ones() % 2 * 8).opaque().shuffle(first.xor(last)))]
}

/// All of an IQ2 block but its magnitudes.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    /// For each part, short `4g + v` has the signs of entry `v` of its group `g` at the top of its bytes. The first
    /// part has groups 0, 1, 4 and 5.
    signs: [V; 2],
    /// Byte `g` of group `g`'s quarter has the odd factor of its first half.
    steps: V,
    unit: V,
}

impl Factors {
    /// The tops of byte `4g + v` in the two `signs` have the first and the last four signs of entry `v` of group `g`.
    #[inline(always)]
    unsafe fn new(at: *const u8, signs: [V; 2], steps: V) -> Factors {
        // A low bit keeps each byte from becoming zero when its sign is shifted to the top.
        let [first, last] = two!(|half| signs[half].or(V::splat_byte(1)));
        Factors { signs: first.zip_bytes(last), steps, unit: V::half_at(at).mul_floats(V::splat_float(0.125)) }
    }

    /// For a format with seven signs in each byte of `sevens`.
    #[inline(always)]
    unsafe fn with_even_signs(at: *const u8, sevens: V, steps: V) -> Factors {
        let signs = even_signs(sevens);
        Factors::new(at, two!(|half| signs[half].shift_left(4)), steps)
    }

    /// The factors of the groups' second halves are `second` bytes after those of the first.
    #[inline(always)]
    unsafe fn chunk<const PART: usize>(&self, magnitudes: [__m256i; 4], second: usize) -> Unpacked<V> {
        let signs = four!(|v| {
            let entry = self.signs[PART].pick_later(constant!(u8, |at| at & 9), 2 * v);
            entry.mul_shorts(constant!(u16, |at| 8 >> (at % 4)).opaque())
        });
        let firsts = constant!(u8, |at| if at % 2 == 0 { at / 16 * 4 + 2 * PART + at / 8 % 2 } else { NONE });
        let steps = two!(|half| self.steps.pick_later(firsts, half * second));
        Unpacked { steps, ..Unpacked::new(Quants::Magnitudes(magnitudes.map(Avx2), signs), self.unit) }
    }
}

/// In each quarter, the odd factors for the low nibbles of the 8 bytes at `at`, then for the high ones.
#[inline(always)]
unsafe fn odd_steps(at: *const u8) -> V {
    let nibbles = V::long_at(at).shift_right_each(V::table(lanes!(|k| (k & 2) * 2), 0)).and(V::splat_byte(15));
    constant!(u8, |at| at % 16 * 2 + 1).opaque().shuffle(nibbles)
}

// Each group has a word of indices, then a word of signs and scale.
format_kernel!(Iq2Xxs for V, QuantCoding::Signed { largest: 43 }, LaneOrder::Riffled, |at| -> Factors {
    let [a, b] = two!(|half| _mm256_castsi256_ps(V::quarters(at.add(2 + 16 * half), 32).0));
    let words: V = Avx2(_mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(a, b)));
    let steps = pick!(words.shift_right(27).or(V::splat(1)), |at| at % 4 * 4);
    Factors::with_even_signs(at, sevens_to_bytes(words), steps)
}, |at, factors| {
    factors.chunk::<PART>(entries!(&IQ2_XXS.0, at.add(2 + 16 * PART), 1, [0 1 2 3], 8, 32), 0)
});

format_kernel!(Iq2Xs for V, QuantCoding::Signed { largest: 43 }, LaneOrder::Riffled, |at| -> ([V; 2], Factors) {
    let halves = two!(|half| V::quarters(at.add(2 + 16 * half), 32));
    let [a, b] = two!(|half| halves[half].shift_shorts_right::<9>().0);
    let factors = Factors::with_even_signs(at, Avx2(_mm256_packus_epi16(a, b)), odd_steps(at.add(66)));
    (two!(|half| halves[half].and(V::splat(0x01ff_01ff))), factors)
}, |_at, found| {
    found.1.chunk::<PART>(entries!(&IQ2_XS.0, found.0.as_ptr().add(PART).cast(), 2, [0 2 4 6], 8, 16), 8)
});

format_kernel!(Iq2S for V, QuantCoding::Signed { largest: 43 }, LaneOrder::Riffled, |at| -> ([V; 2], Factors) {
    // Byte `4v + g` of each quarter is of entry `v` of its group `g`.
    let low = pick!(V::load(at.add(2)), |at| at % 4 * 4 + at / 4 % 4);
    let high = pick!(V::long_at(at.add(66)), |at| at / 16 * 4 + at % 4);
    let high = high.shift_right_each(V::table(lanes!(|k| k % 4 * 2), 0)).and(V::splat_byte(3));
    let signs = V::load(at.add(34));
    (low.zip_bytes(high), Factors::new(at, [signs.shift_left(4), signs], odd_steps(at.add(74))))
}, |_at, found| {
    found.1.chunk::<PART>(entries!(&IQ2_S.0, found.0.as_ptr().cast::<u8>().add(4 * PART), 2, [0 8 32 40], 2, 16), 8)
});

/// The byte of its quarter that goes to place `at`, to put the first two bytes of all four lanes before the last two.
const fn shorts_apart(at: usize) -> usize {
    at % 8 / 2 * 4 + at % 16 / 8 * 2 + at % 2
}

/// An IQ3 block with its indices made whole. A lane is a group, in [`LaneOrder::FoursApart`].
#[derive(Clone, Copy)]
pub(super) struct Fours {
    /// For the even entries and the odd ones, a lane's two indices of each part.
    indices: [[V; 2]; 2],
    scales: V,
}

impl Fours {
    /// The indices' low bytes are at `low`. `high` has those of the even entries and the odd, as [`shorts_apart`].
    #[inline(always)]
    unsafe fn new(low: *const u8, high: [V; 2], scales: V) -> Fours {
        // Each quarter's two groups, as words of entries 0 and 2, 4 and 6, 1 and 3, 5 and 7.
        let [a, b] =
            two!(|half| pick!(V::load(low.add(32 * half)), |at| (at & 2) * 4 + (at & 4) + at % 2 * 2 + at / 8 % 2).0);
        let low: [V; 2] = [Avx2(_mm256_unpacklo_epi32(a, b)), Avx2(_mm256_unpackhi_epi32(a, b))];
        Fours { indices: two!(|odd| low[odd].opaque().zip_bytes(high[odd])), scales }
    }

    #[inline(always)]
    unsafe fn chunk<const GATHER: bool, const VNNI: bool, const PART: usize>(
        &self,
        table: &[u32],
    ) -> Unpacked<Avx2<VNNI>> {
        let entries = two!(|odd| words::<GATHER>(table.as_ptr(), &self.indices[odd][PART].0));
        Unpacked::new(Quants::Unsigned(four!(|v| Avx2(entries[v % 2][v / 2]))), Avx2(self.scales.0))
    }
}

format_kernel!(Iq3Xxs<GATHER, VNNI> for Avx2<VNNI>, QuantCoding::Offset { offset: 31, largest: 62 },
LaneOrder::FoursApart, |at| -> Fours {
    // Each group's scale is the top nibble of its word of signs.
    let words = V::load_crossed(at.add(66));
    let signs = even_signs(pick!(sevens_to_bytes(words), |at| shorts_apart(at)));
    Fours::new(at.add(2), signs, odd_multiples(words.shift_right(28), 0.5, V::half_at(at)))
}, |_at, found| { found.chunk::<GATHER, VNNI, PART>(&IQ3_XXS.0) });

format_kernel!(Iq3S<GATHER, VNNI> for Avx2<VNNI>, QuantCoding::Offset { offset: 15, largest: 30 },
LaneOrder::FoursApart, |at| -> Fours {
    let signs = pick!(V::load_crossed(at.add(74)), |at| shorts_apart(at)).nibbles(15);
    let ninths = pick!(V::long_at(at.add(66)), |at| at / 16 * 2 + (at & 4) + at / 2 % 2);
    // A set bit becomes 16. The top one would negate that, so it meets -16.
    let bit = constant!(u8, |at| 1 << (shorts_apart(at) % 4 * 2));
    let sixteens = [V::splat_byte(16), constant!(u8, |at| if shorts_apart(at) % 4 == 3 { 240 } else { 16 })];
    let high = two!(|odd| signs[odd].or(sixteens[odd].apply_signs(ninths.and(bit.shift_left(odd as i32).opaque()))));
    let groups = V::table(lanes!(|k| LaneOrder::FoursApart.run(k) / 2 * 4), 0);
    let steps = V::word_at(at.add(106)).shift_right_each(groups).and(V::splat(15));
    Fours::new(at.add(2), high, odd_multiples(steps, 1.0, V::half_at(at)))
}, |_at, found| { found.chunk::<GATHER, VNNI, PART>(&IQ3_S.0) });

// Quants count in eighths from -9. Each part's indices and scales are found first.
format_kernel!(Iq1M<GATHER> for V, QuantCoding::Offset { offset: 9, largest: 18 }, LaneOrder::Fours,
|at| -> [[V; 2]; 2] {
    // The block's scale is spread over the top nibbles of the four scale words.
    let nibbles = at.add(48).cast::<u64>().read_unaligned() >> 12 & 0x000f_000f_000f_000f;
    let unit = V::splat_half((nibbles.wrapping_mul(0x0001_0010_0100_1000) >> 48) as u16);
    two!(|part| {
        let low = pick!(V::repeat(at.add(16 * part)), |at| if at % 2 == 0 { at / 2 } else { NONE });
        let high = pick!(V::repeat(at.add(32 + 8 * part)), |at| at / 4);
        let high = high.mul_shorts(constant!(u16, |at| 256 >> (at % 2 * 4))).and(V::splat(0x0f00_0f00));
        let steps = V::word_at(at.add(48 + 4 * part)).shift_right_each(V::table(lanes!(|k| k / 4 * 16 + k % 4 * 3), 0));
        [low.or(high), odd_multiples(steps.and(V::splat(7)), 0.125, unit)]
    })
}, |_at, found| { iq1_chunk::<GATHER>(&found[PART]) });

format_kernel!(Iq1S<GATHER> for V, QuantCoding::Offset { offset: 9, largest: 18 }, LaneOrder::Fours,
|at| -> [[V; 2]; 2] {
    let unit = V::half_at(at);
    two!(|part| {
        let low = pick!(V::repeat(at.add(2 + 16 * part)), |at| if at % 2 == 0 { at / 2 } else { NONE });
        // For each entry, its group's 16 bits: three for each of four entries, three of scale, and the shift's sign.
        let packed = pick!(V::long_at(at.add(34 + 8 * part)), |at| at / 8 * 2 + at % 2);
        let own = packed.mul_shorts(constant!(u16, |at| 1 << (13 - at % 4 * 3))).shift_shorts_right::<5>();
        let minus = packed.shift_shorts_right::<4>().and(V::splat(0x0800_0800));
        let indices = low.or(own.and(V::splat(0x0700_0700))).or(minus);
        [indices, odd_multiples(packed.shift_right(28).and(V::splat(7)), 0.125, unit)]
    })
}, |_at, found| { iq1_chunk::<GATHER>(&found[PART]) });

#[inline(always)]
unsafe fn iq1_chunk<const GATHER: bool>([indices, scales]: &[V; 2]) -> Unpacked<V> {
    let entries = words::<GATHER>(IQ1.0.as_ptr(), &indices.0);
    let quants = four!(|v| {
        let entry: V = Avx2(entries[v / 2]);
        if v.is_multiple_of(2) { entry.add(entry) } else { entry.shift_right(3) }.and(V::splat_byte(0x1e))
    });
    Unpacked::new(Quants::Unsigned(quants), *scales)
}
