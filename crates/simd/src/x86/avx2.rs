//! Vectors of 8 lanes, with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::chunk::{Codes, Found, Order};
use super::codebook_tables::{Eights, Fours};
use super::lookup;
use super::vector::{LaneTable, Vector, binary_operations};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx2<const VNNI: bool>(__m256i);

/// The 32 bits at `at`, in every lane.
#[inline(always)]
pub(super) unsafe fn word_at(at: *const u8) -> __m256i {
    _mm256_set1_epi32(at.cast::<i32>().read_unaligned())
}

/// The first 16 bits of each lane, in both of its halves.
#[inline(always)]
pub(super) unsafe fn double_shorts(words: __m256i) -> __m256i {
    let control = _mm_setr_epi32(0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c);
    _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(control))
}

/// The sum of each vector's lanes.
#[inline(always)]
pub(super) unsafe fn sum_eights([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
    let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
    bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
}

impl<const VNNI: bool> Avx2<VNNI> {
    #[inline(always)]
    unsafe fn floats(self) -> __m256 {
        _mm256_castsi256_ps(self.0)
    }

    #[inline(always)]
    unsafe fn from_floats(floats: __m256) -> Self {
        Self(_mm256_castps_si256(floats))
    }

    /// Bytes that are negative where a value's bit is set, and positive elsewhere.
    #[inline(always)]
    unsafe fn sign_bytes(bits: Self) -> [Self; 4] {
        let first_byte = Self::table(lanes!(|k| k % 4 * 0x0404_0404), 0);
        four!(|v| {
            let byte = bits.shuffle(first_byte.add_bytes(Self::splat_byte(v as u8 / 2)));
            if v.is_multiple_of(2) {
                byte.and(Self::splat(0x0804_0201)).add_bytes(Self::splat(0x787c_7e7f))
            } else {
                Self(_mm256_sub_epi8(_mm256_set1_epi8(1), byte.and(Self::splat(0x0804_0201 << 4)).0))
            }
        })
    }
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const LANES: usize = 8;
    const VNNI: bool = VNNI;
    const CODEBOOK_ORDER: Order = Order::Fours;

    binary_operations! {
        and = _mm256_and_si256;
        or = _mm256_or_si256;
        xor = _mm256_xor_si256;
        add = _mm256_add_epi32;
        add_bytes = _mm256_add_epi8;
        min_bytes = _mm256_min_epu8;
        shift_left_each = _mm256_sllv_epi32;
        shift_right_each = _mm256_srlv_epi32;
        shuffle = _mm256_shuffle_epi8;
        apply_signs = _mm256_sign_epi8;
    }

    #[inline(always)]
    unsafe fn load(at: *const u8) -> Self {
        Self(_mm256_loadu_si256(at.cast()))
    }

    #[inline(always)]
    unsafe fn splat(value: i32) -> Self {
        Self(_mm256_set1_epi32(value))
    }

    #[inline(always)]
    unsafe fn repeat(at: *const u8) -> Self {
        Self(_mm256_broadcastsi128_si256(_mm_loadu_si128(at.cast())))
    }

    #[inline(always)]
    unsafe fn quarters(at: *const u8, stride: usize) -> Self {
        Self(_mm256_loadu2_m128i(at.add(stride).cast(), at.cast()))
    }

    #[inline(always)]
    unsafe fn runs(at: *const u8, bytes: usize, runs: &LaneTable, part: usize) -> [Self; 4] {
        if bytes <= 64 {
            let source = Self::load(at.add(part * (bytes - 32))).0;
            let first = Self::table(runs, part).shift_left(2).and(Self::splat(7));
            return four!(|v| Self(_mm256_permutevar8x32_epi32(source, first.add(Self::splat(v as i32)).0)));
        }
        let runs = &runs[8 * part..];
        let [a, b, c, d] = four!(|k| _mm256_loadu2_m128i(
            at.add(16 * runs[k + 4] as usize).cast(),
            at.add(16 * runs[k] as usize).cast()
        ));
        let [first, second] = Self(_mm256_unpacklo_epi32(a, b)).interleave(Self(_mm256_unpacklo_epi32(c, d)));
        let [third, fourth] = Self(_mm256_unpackhi_epi32(a, b)).interleave(Self(_mm256_unpackhi_epi32(c, d)));
        [first, second, third, fourth]
    }

    #[inline(always)]
    unsafe fn word_per_group(at: *const u8, stride: usize) -> Self {
        if stride == 4 {
            return Self(_mm256_permutevar8x32_epi32(Self::repeat(at).0, Self::table(lanes!(|k| k / 2), 0).0));
        }
        let [a, b, c, d] = four!(|group| word_at(at.add(group * stride)));
        Self(_mm256_blend_epi32::<0xf0>(_mm256_blend_epi32::<0x0c>(a, b), _mm256_blend_epi32::<0xc0>(c, d)))
    }

    #[inline(always)]
    unsafe fn half_per_block(at: *const u8, stride: usize, lanes_per_block: usize) -> Self {
        let [a, b, c, d] = four!(|pair| word_at(at.add(2 * pair / lanes_per_block * stride)));
        let words = _mm256_blend_epi32::<0x0c>(_mm256_blend_epi32::<0x02>(a, b), _mm256_blend_epi32::<0x08>(c, d));
        Self::from_floats(_mm256_cvtph_ps(_mm256_castsi256_si128(double_shorts(words))))
    }

    #[inline(always)]
    unsafe fn splat_half(bits: u16) -> Self {
        Self::from_floats(_mm256_cvtph_ps(_mm_set1_epi16(bits.cast_signed())))
    }

    #[inline(always)]
    unsafe fn load_halves(at: *const u8) -> Self {
        Self::from_floats(_mm256_cvtph_ps(_mm_loadu_si128(at.cast())))
    }

    #[inline(always)]
    unsafe fn load_shorts(at: *const u8) -> Self {
        Self(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast())))
    }

    #[inline(always)]
    unsafe fn load_byte_pairs(at: *const u8) -> Self {
        Self(_mm256_cvtepu8_epi16(_mm_loadu_si128(at.cast())))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [Self(_mm256_unpacklo_epi64(self.0, other.0)), Self(_mm256_unpackhi_epi64(self.0, other.0))]
    }

    #[inline(always)]
    unsafe fn to_float(self) -> Self {
        Self::from_floats(_mm256_cvtepi32_ps(self.0))
    }

    #[inline(always)]
    unsafe fn mul_floats(self, other: Self) -> Self {
        Self::from_floats(_mm256_mul_ps(self.floats(), other.floats()))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        Self::from_floats(_mm256_fmadd_ps(self.floats(), factor.floats(), sum.floats()))
    }

    #[inline(always)]
    unsafe fn sum_floats(vectors: [Self; 4]) -> [f32; 4] {
        sum_eights(four!(|v| vectors[v].floats()))
    }

    #[inline(always)]
    unsafe fn dot(start: Self, codes: [Self; 4], largest: i32, bytes: [Self; 4]) -> Self {
        let mut sum = start.0;
        if VNNI {
            for v in 0..4 {
                sum = _mm256_dpbusd_avx_epi32(sum, codes[v].0, bytes[v].0);
            }
            return Self(sum);
        }
        // Products are added in 16 bits for as long as they cannot overflow.
        let [a, b, c, d] = four!(|v| _mm256_maddubs_epi16(codes[v].0, bytes[v].0));
        let (ab, cd) = (_mm256_add_epi16(a, b), _mm256_add_epi16(c, d));
        let pairs: &[__m256i] = match i32::from(i16::MAX) / (2 * 127 * largest) {
            4.. => &[_mm256_add_epi16(ab, cd)],
            2.. => &[ab, cd],
            _ => &[a, b, c, d],
        };
        for &pair in pairs {
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pair, _mm256_set1_epi16(1)));
        }
        Self(sum)
    }

    #[inline(always)]
    unsafe fn signed(bytes: [Self; 4]) -> Codes<Self> {
        let unsigned =
            four!(|v| if VNNI { bytes[v].xor(Self::splat_byte(128)) } else { Self(_mm256_abs_epi8(bytes[v].0)) });
        Codes { unsigned, signs: bytes }
    }

    #[inline(always)]
    unsafe fn find_eights<const N: usize>(_: &Eights<N>, indices: Self) -> Found<Self> {
        [indices, Self::splat(0)]
    }

    #[inline(always)]
    unsafe fn read_eights<const N: usize>(book: &Eights<N>, found: &Found<Self>) -> [Self; 4] {
        lookup::eights(book.entries.as_ptr(), found.as_ptr().cast()).map(Self)
    }

    #[inline(always)]
    unsafe fn find_fours<const N: usize>(_: &Fours<N>, low: *const u8, high: *const u8, part: usize) -> Found<Self> {
        let low = low.add(32 * part);
        let mut indices = [Self::load_byte_pairs(low), Self::load_byte_pairs(low.add(16))];
        if N > 256 {
            let bits = _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128);
            let high = Self(word_at(high.add(4 * part)));
            for (half, indices) in indices.iter_mut().enumerate() {
                let byte = Self::table(lanes!(|k| k / 4 * 0x0101_0101), half);
                let set = Self(_mm256_cmpeq_epi16(high.shuffle(byte).and(Self(bits)).0, bits));
                *indices = indices.or(set.and(Self::splat(0x0100_0100)));
            }
        }
        indices
    }

    #[inline(always)]
    unsafe fn read_fours<const N: usize>(book: &Fours<N>, found: &Found<Self>) -> [Self; 4] {
        lookup::fours(book.entries.as_ptr(), found.as_ptr().cast()).map(Self)
    }

    #[inline(always)]
    unsafe fn negate(values: [Self; 4], bits: Self) -> [Self; 4] {
        let signs = Self::sign_bytes(bits);
        four!(|v| values[v].apply_signs(signs[v]))
    }

    #[inline(always)]
    unsafe fn with_signs(magnitudes: [Self; 4], bits: Self) -> Codes<Self> {
        if VNNI {
            Self::signed(Self::negate(magnitudes, bits))
        } else {
            Codes { unsigned: magnitudes, signs: Self::sign_bytes(bits) }
        }
    }
}
