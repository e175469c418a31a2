//! Vectors of 8 lanes, with or without AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::vector::{Vector, binary_operations};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx2<const VNNI: bool>(pub __m256i);

/// The 32 bits at `at`, in every lane.
#[inline(always)]
pub(super) unsafe fn word_at(at: *const u8) -> __m256i {
    _mm256_set1_epi32(at.cast::<i32>().read_unaligned())
}

/// The 32 bits at each of four places. Blends can use more ports than the inserts that the compiler would choose.
#[inline(always)]
unsafe fn four_words(places: [*const u8; 4]) -> __m256i {
    let [a, b, c, d] = four!(|word| opaque(word_at(places[word])));
    _mm256_blend_epi32::<0x0c>(_mm256_blend_epi32::<0x02>(a, b), _mm256_blend_epi32::<0x08>(c, d))
}

/// Emits no instruction. A function of its own, as the register class needs the target feature.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn opaque(mut vector: __m256i) -> __m256i {
    asm!("/* {} */", inout(ymm_reg) vector, options(pure, nomem, nostack, preserves_flags));
    vector
}

/// The first 16 bits of each lane, in both of its halves.
#[inline(always)]
pub(super) unsafe fn double_shorts(words: __m256i) -> __m256i {
    Avx2::<false>(words).pick(lanes!(|k| 0x0100_0100 + k % 4 * 0x0404_0404), 0).0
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
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const LANES: usize = 8;
    const VNNI: bool = VNNI;

    binary_operations! {
        and = _mm256_and_si256;
        or = _mm256_or_si256;
        xor = _mm256_xor_si256;
        add = _mm256_add_epi32;
        add_shorts = _mm256_add_epi16;
        add_bytes = _mm256_add_epi8;
        min_bytes = _mm256_min_epu8;
        shift_left_each = _mm256_sllv_epi32;
        shift_right_each = _mm256_srlv_epi32;
        shuffle = _mm256_shuffle_epi8;
        permute = _mm256_permutevar8x32_epi32;
        byte_pairs = _mm256_maddubs_epi16;
        short_pairs = _mm256_madd_epi16;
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
    unsafe fn long_at(at: *const u8) -> Self {
        Self(_mm256_set1_epi64x(at.cast::<i64>().read_unaligned())).opaque()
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
    unsafe fn runs(at: *const u8, bytes: usize) -> [Self; 4] {
        let [a, b, c, d] = four!(|k| Self::load(at.add(k * bytes / 128 * 32)).0);
        if bytes <= 64 {
            let (a, c) = (Self(a).floats(), Self(c).floats());
            let (first, second) = (_mm256_shuffle_ps::<0x00>(a, c), _mm256_shuffle_ps::<0x55>(a, c));
            let words = [first, second, _mm256_shuffle_ps::<0xaa>(a, c), _mm256_shuffle_ps::<0xff>(a, c)];
            return four!(|v| Self::from_floats(words[v]));
        }
        let [first, second] = Self(_mm256_unpacklo_epi32(a, b)).interleave(Self(_mm256_unpacklo_epi32(c, d)));
        let [third, fourth] = Self(_mm256_unpackhi_epi32(a, b)).interleave(Self(_mm256_unpackhi_epi32(c, d)));
        [first, second, third, fourth]
    }

    #[inline(always)]
    unsafe fn word_per_group(at: *const u8, stride: usize) -> Self {
        if stride == 4 {
            return Self(_mm256_permutevar8x32_epi32(Self::repeat(at).0, Self::table(lanes!(|k| k / 2), 0).0));
        }
        let [a, b, c, d] = four!(|group| opaque(word_at(at.add(group * stride))));
        Self(_mm256_blend_epi32::<0xf0>(_mm256_blend_epi32::<0x0c>(a, b), _mm256_blend_epi32::<0xc0>(c, d)))
    }

    #[inline(always)]
    unsafe fn half_per_block(at: *const u8, stride: usize, lanes_per_block: usize) -> Self {
        let words = four_words(four!(|pair| at.add(2 * pair / lanes_per_block * stride)));
        Self::from_floats(_mm256_cvtph_ps(_mm256_castsi256_si128(double_shorts(words))))
    }

    #[inline(always)]
    unsafe fn two_halves_per_group(at: *const u8, stride: usize) -> [Self; 2] {
        let words = four_words(four!(|group| at.add(group * stride)));
        let both = _mm256_cvtph_ps(_mm256_castsi256_si128(words));
        [Self::from_floats(_mm256_moveldup_ps(both)), Self::from_floats(_mm256_movehdup_ps(both))]
    }

    #[inline(always)]
    unsafe fn mxfp4_scales(at: *const u8) -> Self {
        Self::word_per_group(at, 17).shift_left(23).and(Self::splat(0x7f80_0000))
    }

    #[inline(always)]
    unsafe fn nvfp4_scales(at: *const u8) -> Self {
        let [first, second] = two!(|block| _mm_cvtsi32_si128(at.add(36 * block).cast::<i32>().read_unaligned()));
        let bytes = _mm_unpacklo_epi32(first, second);
        let numbers = _mm_andnot_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(0x7f)), bytes);
        let halves = _mm_srli_epi16::<2>(_mm_slli_epi16::<9>(_mm_cvtepu8_epi16(numbers)));
        Self::from_floats(_mm256_cvtph_ps(halves))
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
    unsafe fn abs_bytes(self) -> Self {
        Self(_mm256_abs_epi8(self.0))
    }

    #[inline(always)]
    unsafe fn opaque(self) -> Self {
        Self(opaque(self.0))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [Self(_mm256_unpacklo_epi64(self.0, other.0)), Self(_mm256_unpackhi_epi64(self.0, other.0))]
    }

    #[inline(always)]
    unsafe fn unzip(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.floats(), other.floats());
        [Self::from_floats(_mm256_shuffle_ps::<0x88>(a, b)), Self::from_floats(_mm256_shuffle_ps::<0xdd>(a, b))]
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
    unsafe fn add_dot(self, unsigned: Self, signed: Self) -> Self {
        Self(_mm256_dpbusd_avx_epi32(self.0, unsigned.0, signed.0))
    }
}
