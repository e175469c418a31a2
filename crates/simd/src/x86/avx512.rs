//! Vectors of 16 lanes.

use std::arch::x86_64::*;

use super::avx2::{double_shorts, sum_eights, word_at};
use super::vector::{Vector, binary_operations};

#[derive(Clone, Copy)]
pub(super) struct Avx512(pub __m512i);

/// Lane `j` is the 32 bits at `at + j * stride`.
#[inline(always)]
unsafe fn eight_words(at: *const u8, stride: usize) -> __m256i {
    let [a, b, c, d] = four!(|pair| {
        _mm256_blend_epi32::<0xaa>(word_at(at.add(2 * pair * stride)), word_at(at.add((2 * pair + 1) * stride)))
    });
    _mm256_blend_epi32::<0xf0>(_mm256_blend_epi32::<0x0c>(a, b), _mm256_blend_epi32::<0xc0>(c, d))
}

impl Avx512 {
    #[inline(always)]
    unsafe fn floats(self) -> __m512 {
        _mm512_castsi512_ps(self.0)
    }

    #[inline(always)]
    unsafe fn from_floats(floats: __m512) -> Self {
        Self(_mm512_castps_si512(floats))
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const VNNI: bool = true;

    binary_operations! {
        and = _mm512_and_si512;
        or = _mm512_or_si512;
        xor = _mm512_xor_si512;
        add = _mm512_add_epi32;
        add_shorts = _mm512_add_epi16;
        add_bytes = _mm512_add_epi8;
        min_bytes = _mm512_min_epu8;
        shift_left_each = _mm512_sllv_epi32;
        shift_right_each = _mm512_srlv_epi32;
        shuffle = _mm512_shuffle_epi8;
        byte_pairs = _mm512_maddubs_epi16;
        short_pairs = _mm512_madd_epi16;
    }

    #[inline(always)]
    unsafe fn load(at: *const u8) -> Self {
        Self(_mm512_loadu_si512(at.cast()))
    }

    #[inline(always)]
    unsafe fn splat(value: i32) -> Self {
        Self(_mm512_set1_epi32(value))
    }

    #[inline(always)]
    unsafe fn long_at(at: *const u8) -> Self {
        Self(_mm512_set1_epi64(at.cast::<i64>().read_unaligned()))
    }

    #[inline(always)]
    unsafe fn repeat(at: *const u8) -> Self {
        Self(_mm512_broadcast_i32x4(_mm_loadu_si128(at.cast())))
    }

    #[inline(always)]
    unsafe fn quarters(at: *const u8, stride: usize) -> Self {
        // Where it can, one permute picks the words from the first and the last 64 bytes.
        let words = match stride {
            18 => Some(lanes!(|k| k / 4 * 18 / 4 + k % 4 + k / 4 % 2 * 15)),
            32 => Some(lanes!(|k| k / 4 * 8 + k % 4 + k / 8 * 4)),
            36 => Some(lanes!(|k| k / 4 * 9 + k % 4 + k / 8)),
            _ => None,
        };
        if let Some(words) = words {
            let (first, last) = (Self::load(at), Self::load(at.add(3 * stride + 16 - 64)));
            return Self(_mm512_permutex2var_epi32(first.0, Self::table(words, 0).0, last.0));
        }
        if stride == 34 {
            // The same in 16-bit pieces. The last 64 bytes start at the 27th.
            let shorts = Self::table(lanes!(|k| (k / 4 * 17 + k % 4 * 2 + k / 8 * 5) * 0x1_0001 + 0x1_0000), 0);
            return Self(_mm512_permutex2var_epi16(Self::load(at).0, shorts.0, Self::load(at.add(54)).0));
        }
        let low = _mm256_loadu2_m128i(at.add(stride).cast(), at.cast());
        let high = _mm256_loadu2_m128i(at.add(3 * stride).cast(), at.add(2 * stride).cast());
        Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
    }

    #[inline(always)]
    unsafe fn runs(at: *const u8, bytes: usize) -> [Self; 4] {
        let firsts = match bytes {
            32 => lanes!(|k| k & 4),
            64 => lanes!(|k| (k & 2) * 4 + (k & 4)),
            _ => lanes!(|k| k % 4 * 8 + (k & 4)),
        };
        let first = Self::table(firsts, 0);
        four!(|v| {
            let words = first.add(Self::splat(v as i32)).0;
            Self(match bytes {
                32 => _mm512_permutexvar_epi32(words, _mm512_zextsi256_si512(_mm256_loadu_si256(at.cast()))),
                64 => _mm512_permutexvar_epi32(words, Self::load(at).0),
                _ => _mm512_permutex2var_epi32(Self::load(at).0, words, Self::load(at.add(64)).0),
            })
        })
    }

    #[inline(always)]
    unsafe fn word_per_group(at: *const u8, stride: usize) -> Self {
        let words = if stride == 4 { _mm256_loadu_si256(at.cast()) } else { eight_words(at, stride) };
        Self(_mm512_permutexvar_epi32(Self::table(lanes!(|k| k / 2), 0).0, _mm512_zextsi256_si512(words)))
    }

    #[inline(always)]
    unsafe fn half_per_block(at: *const u8, stride: usize, lanes_per_block: usize) -> Self {
        let halves = if stride == 18 {
            // All the scales lie within one or two vectors.
            let pairs = if lanes_per_block == 4 { lanes!(|k| k / 2 * 0x9_0009) } else { lanes!(|k| k * 0x9_0009) };
            let (shorts, first) = (Self::table(pairs, 0).0, Self::load(at).0);
            _mm512_castsi512_si256(match lanes_per_block {
                4 => _mm512_permutexvar_epi16(shorts, first),
                _ => _mm512_permutex2var_epi16(first, shorts, Self::load(at.add(64)).0),
            })
        } else {
            assert_eq!(lanes_per_block, 2);
            double_shorts(eight_words(at, stride))
        };
        Self::from_floats(_mm512_cvtph_ps(halves))
    }

    #[inline(always)]
    unsafe fn two_halves_per_group(at: *const u8, stride: usize) -> [Self; 2] {
        let both = _mm512_cvtph_ps(eight_words(at, stride));
        [Self::from_floats(_mm512_moveldup_ps(both)), Self::from_floats(_mm512_movehdup_ps(both))]
    }

    #[inline(always)]
    unsafe fn mxfp4_scales(at: *const u8) -> Self {
        let (places, first, second) = (Self::table(lanes!(|k| k / 2 * 17), 0), Self::load(at), Self::load(at.add(64)));
        Self(_mm512_maskz_permutex2var_epi8(0x1111_1111_1111_1111, first.0, places.0, second.0)).shift_left(23)
    }

    #[inline(always)]
    unsafe fn nvfp4_scales(at: *const u8) -> Self {
        // Two lanes' bytes go to the 16-bit halves of one.
        let places = Self::table(lanes!(|k| k / 2 % 4 * 0x24_0024 + k % 2 * 0x2_0002 + 0x1_0000), 0).0;
        let (first, second) = (Self::load(at).0, Self::load(at.add(64)).0);
        let shorts = _mm512_castsi512_si256(_mm512_maskz_permutex2var_epi8(0x5555_5555, first, places, second));
        let numbers = _mm256_cmpneq_epi16_mask(shorts, _mm256_set1_epi16(0x7f));
        Self::from_floats(_mm512_maskz_cvtph_ps(numbers, _mm256_srli_epi16::<2>(_mm256_slli_epi16::<9>(shorts))))
    }

    #[inline(always)]
    unsafe fn splat_half(bits: u16) -> Self {
        Self::from_floats(_mm512_cvtph_ps(_mm256_set1_epi16(bits.cast_signed())))
    }

    #[inline(always)]
    unsafe fn load_halves(at: *const u8) -> Self {
        Self::from_floats(_mm512_cvtph_ps(_mm256_loadu_si256(at.cast())))
    }

    #[inline(always)]
    unsafe fn load_shorts(at: *const u8) -> Self {
        Self(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast())))
    }

    #[inline(always)]
    unsafe fn abs_bytes(self) -> Self {
        Self(_mm512_abs_epi8(self.0))
    }

    #[inline(always)]
    unsafe fn permute(self, indices: Self) -> Self {
        Self(_mm512_permutexvar_epi32(indices.0, self.0))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [Self(_mm512_unpacklo_epi64(self.0, other.0)), Self(_mm512_unpackhi_epi64(self.0, other.0))]
    }

    #[inline(always)]
    unsafe fn unzip(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.floats(), other.floats());
        [Self::from_floats(_mm512_shuffle_ps::<0x88>(a, b)), Self::from_floats(_mm512_shuffle_ps::<0xdd>(a, b))]
    }

    #[inline(always)]
    unsafe fn crumbs(self) -> [Self; 4] {
        // A bit matrix that shifts and masks in one step: its last byte selects the source of the lowest bit.
        four!(|v| match v {
            0 => self.and(Self::splat_byte(3)),
            _ => Self(_mm512_gf2p8affine_epi64_epi8::<0>(self.0, _mm512_set1_epi64(0x0102 << (48 + 2 * v)))),
        })
    }

    #[inline(always)]
    unsafe fn to_float(self) -> Self {
        Self::from_floats(_mm512_cvtepi32_ps(self.0))
    }

    #[inline(always)]
    unsafe fn mul_floats(self, other: Self) -> Self {
        Self::from_floats(_mm512_mul_ps(self.floats(), other.floats()))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        Self::from_floats(_mm512_fmadd_ps(self.floats(), factor.floats(), sum.floats()))
    }

    #[inline(always)]
    unsafe fn sum_floats(vectors: [Self; 4]) -> [f32; 4] {
        sum_eights(four!(|v| {
            let floats = vectors[v].floats();
            _mm256_add_ps(_mm512_castps512_ps256(floats), _mm512_extractf32x8_ps::<1>(floats))
        }))
    }

    #[inline(always)]
    unsafe fn add_dot(self, unsigned: Self, signed: Self) -> Self {
        Self(_mm512_dpbusd_epi32(self.0, unsigned.0, signed.0))
    }

    #[inline(always)]
    unsafe fn apply_signs(self, signs: Self) -> Self {
        Self(_mm512_mask_sub_epi8(self.0, _mm512_movepi8_mask(signs.0), _mm512_setzero_si512(), self.0))
    }
}
