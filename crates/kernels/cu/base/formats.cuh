// Unpacks weights. Every block format unpacks 32 values at a time to one form, `Group`: signed bytes with a scale and
// an offset for each 16, so that one integer dot product serves them all. Float formats give 8 values at a time.
//
// Blocks in GGUF layout may be only 2-byte aligned, and reading one can touch up to 4 bytes after it.
#pragma once
#include "common.cuh"
#include "codebooks.cuh"
#include "format_table.cuh"

// value = scale * (quant - BIAS) - offset
struct Group {
    u32 quants[8];
    f32 scale[2];
    f32 offset[2];
    // With STEPS: scale = unit * step, where the step is small enough that step * (quant - BIAS) fits in a byte.
    f32 unit;
    i32 steps[2];
};

template <bool TWO_SCALES_, bool OFFSETS_, i32 BIAS_, bool SUPER_BLOCKS_ = false> struct BlockFormat {
    static constexpr bool FLOAT = false, TWO_SCALES = TWO_SCALES_, OFFSETS = OFFSETS_;
    // With PAIRS, two adjacent groups share their scale, or with STEPS their unit.
    static constexpr bool STEPS = false, PAIRS = false;
    static constexpr i32 BIAS = BIAS_;
    // Whether a block has eight groups.
    static constexpr bool SUPER_BLOCKS = SUPER_BLOCKS_;
    // A format with a codebook has a `codebook()`, and its `unpack` takes the address of a copy.
    static constexpr bool CODEBOOK = false;
    // Whether the quants come in another order than the columns; see batch.cuh.
    static constexpr bool TRANSPOSED = false;
};

constexpr u32 ONES = 0x01010101;

template <u32 ALIGN, u32 N> DEVICE void read_words(const u8 *address, u32 (&words)[N]) {
    if constexpr (ALIGN == 2) {
        u32 skew = (u32)(u64)address & 2, raw[N + 1];
#pragma unroll
        for (u32 i = 0; i <= N; i++) raw[i] = load<u32>(address - skew + 4 * i);
#pragma unroll
        for (u32 i = 0; i < N; i++) words[i] = funnel_right(raw[i], raw[i + 1], skew * 8);
    } else {
        constexpr u32 STEP = ALIGN / 4;
#pragma unroll
        for (u32 i = 0; i < N; i += STEP) {
            Pack<u32, STEP> pack = load<Pack<u32, STEP>>(address + 4 * i);
#pragma unroll
            for (u32 j = 0; j < STEP; j++) words[i + j] = pack.at[j];
        }
    }
}

DEVICE f32 read_half(const u8 *address) { return from_half(load<u16>(address)); }
DEVICE u32 read_word(const u8 *address) { return load<u16>(address) | (u32)load<u16>(address + 2) << 16; }
DEVICE u32 rotate_right(u32 word, u32 bits) { return funnel_right(word, word, bits & 31); }
// The lowest four bits, each at the bottom of its own byte.
DEVICE u32 spread_bits(u32 bits) { return ((bits & 15) * 0x00204081) & ONES; }

DEVICE void split_nibbles(const u32 (&words)[4], Group &group) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) group.quants[i] = words[i] & 15 * ONES, group.quants[i + 4] = words[i] >> 4 & 15 * ONES;
}

DEVICE void add_fifth_bits(u32 bits, Group &group) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) group.quants[i] |= spread_bits(bits >> 4 * i) << 4;
}

// The sixteen non-linear levels of IQ4 for the four nibbles of one half of a word, looked up by byte permutes.
DEVICE u32 iq4_levels(u32 nibbles, u32 half) {
    constexpr u32 NEGATIVE[2] = {0xbfad9881, 0xf6eaddcf}, POSITIVE[2] = {0x26190d01, 0x71594535};
#ifdef PERMUTES_SIGNS
    constexpr u32 TOPS = 128 * ONES;
    // Each table holds distances from 0x80, and gives 0 for the other's nibbles.
    u32 above = pick_bytes(in_register(NEGATIVE[0] - TOPS), NEGATIVE[1] - TOPS, nibbles >> 16 * half);
    u32 below = pick_bytes(in_register(TOPS - POSITIVE[0]), TOPS - POSITIVE[1], (nibbles ^ 0x88888888) >> 16 * half);
    return TOPS + above - below;
#else
    u32 places = (nibbles & 0x77777777) >> 16 * half, tables = (0x32103210 | (nibbles & 0x88888888) >> 1) >> 16 * half;
    u32 negative = pick_bytes(NEGATIVE[0], NEGATIVE[1], places);
    return pick_bytes(negative, pick_bytes(POSITIVE[0], POSITIVE[1], places), tables);
#endif
}

DEVICE void look_up_nibbles(const u32 (&words)[4], Group &group) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        u32 first = iq4_levels(words[i], 0), second = iq4_levels(words[i], 1);
        group.quants[i] = pick_bytes(first, second, 0x6420);
        group.quants[i + 4] = pick_bytes(first, second, 0x7531);
    }
}

struct Q2_0 : BlockFormat<false, false, 0> {
    static constexpr bool PAIRS = true;
    // The quants are FACTOR times larger, and the scale that much smaller.
    template <u32 FACTOR = 1> static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        constexpr u32 LEVELS = 0x02010000 * FACTOR + 256 - FACTOR;
        const u8 *block = row + g / 2 * 18;
        u32 words[2];
        read_words<2>(block + 2 + g % 2 * 8, words);
        group.scale[0] = FACTOR == 1 ? read_half(block) : read_half(block) * (1.0f / FACTOR);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            u32 even = pick_bytes(LEVELS, 0, (words[i / 2] & 0x33333333) >> 16 * (i % 2));
            u32 odd = pick_bytes(LEVELS, 0, (words[i / 2] >> 2 & 0x33333333) >> 16 * (i % 2));
            group.quants[2 * i] = pick_bytes(even, odd, 0x5140);
            group.quants[2 * i + 1] = pick_bytes(even, odd, 0x7362);
        }
    }
};

template <bool FIFTH_BIT, bool MINIMUM> struct Linear : BlockFormat<false, MINIMUM, MINIMUM ? 0 : FIFTH_BIT ? 16 : 8> {
    static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        constexpr u32 HEAD = 2 + 2 * MINIMUM + 4 * FIFTH_BIT;
        const u8 *block = row + g * (HEAD + 16);
        u32 words[4];
        read_words<MINIMUM ? 4 : 2>(block + HEAD, words);
        split_nibbles(words, group);
        if (FIFTH_BIT) add_fifth_bits(read_word(block + HEAD - 4), group);
        group.scale[0] = read_half(block);
        if (MINIMUM) group.offset[0] = -read_half(block + 2);
    }
};

typedef Linear<false, false> Q4_0;
typedef Linear<false, true> Q4_1;
typedef Linear<true, false> Q5_0;
typedef Linear<true, true> Q5_1;

// Aligned: a row's quants, then its scales.
template <bool ALIGNED> struct Q8_0 : BlockFormat<false, false, 0> {
    static DEVICE void unpack(const u8 *row, u32 columns, u32 g, Group &group) {
        read_words<ALIGNED ? 16 : 2>(ALIGNED ? row + g * 32 : row + g * 34 + 2, group.quants);
        group.scale[0] = read_half(ALIGNED ? row + columns + g * 2 : row + g * 34);
    }
};

struct IQ4_NL : BlockFormat<false, false, 0> {
    static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        u32 words[4];
        read_words<2>(row + g * 18 + 2, words);
        look_up_nibbles(words, group);
        group.scale[0] = read_half(row + g * 18);
    }
};

// The formats below have super-blocks of 256 values, and `g` is the group within one.

struct IQ4_XS : BlockFormat<false, false, 0, true> {
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group) {
        const u8 *block = row + index / 8 * 136;
        u32 g = index % 8, head[2], words[4];
        read_words<8>(block, head);
        read_words<8>(block + 8 + g * 16, words);
        look_up_nibbles(words, group);
        i32 scale = (i32)((head[1] >> 4 * g & 15) | (head[0] >> (16 + 2 * g) & 3) << 4) - 32;
        group.scale[0] = from_half((u16)head[0]) * (f32)scale;
    }
};

struct Q2_K : BlockFormat<true, true, 0, true> {
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group) {
        const u8 *block = row + index / 8 * 84;
        u32 g = index % 8, scales = load<u16>(block + 2 * g);
        read_words<4>(block + 16 + g / 4 * 32, group.quants);
#pragma unroll
        for (u32 i = 0; i < 8; i++) group.quants[i] = group.quants[i] >> 2 * (g % 4) & 3 * ONES;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            group.scale[half] = read_half(block + 80) * (f32)(scales >> 8 * half & 15);
            group.offset[half] = read_half(block + 82) * (f32)(scales >> (8 * half + 4) & 15);
        }
    }
};

// With SIGNED, a quant fills the top three bits of a signed byte, and needs no bias.
// Aligned: each block is padded to 112 bytes. A group's signed quants are in three words: eight quants in the top six
// bits of each word's bytes, and the last eight in the bits left. The first two words of all groups precede the third.
template <bool ALIGNED, bool SIGNED = false> struct Q3_K : BlockFormat<true, false, SIGNED ? 0 : 4, true> {
    static constexpr bool STEPS = !SIGNED, PAIRS = !SIGNED;
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group) {
        constexpr u32 SHIFT = SIGNED ? 5 : 0;
        const u8 *block = row + index / 8 * (ALIGNED ? 112 : 110);
        u32 g = index % 8, tail[4];
        if constexpr (ALIGNED) {
            u32 firsts[4], thirds[2];
            read_words<16>(block + g / 2 * 16, firsts);
            read_words<8>(block + 64 + g / 2 * 8, thirds);
            bool odd = g % 2;
            u32 words[3] = {odd ? firsts[2] : firsts[0], odd ? firsts[3] : firsts[1], odd ? thirds[1] : thirds[0]};
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                u32 top = i < 6 ? words[i / 2] << i % 2 * 3 & 224 * ONES
                                : (words[i % 2] << 6 & 192 * ONES) | (words[2] << (11 - i) & 32 * ONES);
                group.quants[i] = SIGNED ? top : top >> 5 ^ 4 * ONES;
            }
        } else {
            u32 high[8];
            read_words<2>(block, high);
            read_words<2>(block + 32 + g / 4 * 32, group.quants);
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                u32 top = rotate_right(high[i], g - 2 - SHIFT);
                u32 low = rotate_right(group.quants[i], 2 * (g % 4) - SHIFT);
                group.quants[i] = (low & 3 * ONES << SHIFT) | ((SIGNED ? ~top : top) & 4 * ONES << SHIFT);
            }
        }
        read_words<ALIGNED ? 16 : 2>(block + 96, tail);
        // Those of this group and its neighbour, a byte each.
        u32 scales = ((g & 2 ? tail[1] : tail[0]) >> (g & 4) & 15 * ONES) | (tail[2] >> (g & 6) & 3 * ONES) << 4;
        group.unit = from_half((u16)tail[3]) * (SIGNED ? 1.0f / 32 : 1.0f);
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            u32 biased = byte_pair(scales, 0, g % 2 * 2 + half);
            group.steps[half] = (i32)biased - 32;
            group.scale[half] = mul_add((f32)biased, group.unit, -32.0f * group.unit);
        }
    }
};

template <bool FIFTH_BIT> struct NibblesK : BlockFormat<false, true, 0, true> {
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group) {
        const u8 *block = row + index / 8 * (FIFTH_BIT ? 176 : 144);
        u32 g = index % 8, head[4], high[8];
        read_words<16>(block, head);
        read_words<16>(block + (FIFTH_BIT ? 48 : 16) + g / 2 * 32, group.quants);
        if (FIFTH_BIT) read_words<16>(block + 16, high);
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            group.quants[i] = group.quants[i] >> 4 * (g % 2) & 15 * ONES;
            if (FIFTH_BIT) group.quants[i] |= rotate_right(high[i], g - 4) & 16 * ONES;
        }
        // The scales of this group and its neighbour, then their minima, a byte each.
        u32 both = pick_bytes(head[1], head[2], g & 2 ? 0x7632 : 0x5410);
        u32 nibbles = pick_bytes(head[3], head[3] >> 4, g & 2 ? 0x7632 : 0x5410);
        both = g < 4 ? both & 63 * ONES : (nibbles & 15 * ONES) | (both >> 2 & 48 * ONES);
        u32 scale = both >> g % 2 * 8 & 255, minimum = both >> (16 + g % 2 * 8) & 255;
        group.scale[0] = from_half((u16)head[0]) * (f32)scale;
        group.offset[0] = from_half((u16)(head[0] >> 16)) * (f32)minimum;
    }
};

typedef NibblesK<false> Q4_K;
typedef NibblesK<true> Q5_K;

// A quant fills the top six bits of a signed byte, and so needs no bias.
// Aligned: a row's blocks without their f16 scale, then those scales. A group is six words of such bytes, whose spare
// bits hold its last two words. The first four words of all groups precede the other two.
template <bool ALIGNED> struct Q6_K : BlockFormat<true, false, 0, true> {
    static DEVICE void unpack(const u8 *row, u32 columns, u32 index, Group &group) {
        const u8 *block = row + index / 8 * (ALIGNED ? 208 : 210);
        u32 g = index % 8, scales[1];
        if constexpr (ALIGNED) {
            u32 first[4], second[4];
            read_words<16>(block + g * 16, first);
            read_words<16>(block + 128 + g / 2 * 16, second);
            auto word = [&](u32 i) { return i < 4 ? first[i] : g % 2 ? second[i - 2] : second[i - 4]; };
#pragma unroll
            for (u32 i = 0; i < 6; i++) group.quants[i] = word(i) & 252 * ONES;
#pragma unroll
            for (u32 i = 0; i < 6; i += 3)
                group.quants[6 + i / 3] =
                    (word(i) & 3 * ONES) * 64 + (word(i + 1) & 3 * ONES) * 16 + (word(i + 2) & 3 * ONES) * 4;
        } else {
            u32 high[8];
            read_words<2>(block + g / 4 * 64 + g % 2 * 32, group.quants);
            read_words<2>(block + 128 + g / 4 * 32, high);
#pragma unroll
            for (u32 i = 0; i < 8; i++)
                group.quants[i] = (rotate_right(group.quants[i], 2 * (g & 2) - 2) & 60 * ONES) |
                                  (rotate_right(high[i] ^ 0xaaaaaaaa, 2 * (g % 4) - 6) & 192 * ONES);
        }
        read_words<ALIGNED ? 4 : 2>(block + 192 + g / 2 * 4, scales);
        f32 d = read_half(ALIGNED ? row + columns / 256 * 208 + index / 8 * 2 : block + 208) * 0.25f;
#pragma unroll
        for (u32 half = 0; half < 2; half++) group.scale[half] = d * (f32)(i8)(scales[0] >> 8 * (g % 2 * 2 + half));
    }
};

// 0xff in byte i if bit i of the nibble is set.
DEVICE u32 nibble_masks(u32 nibble) { return sign_masks(nibble * 0x10204080); }

// For word i of a group, from the group's 32 sign bits.
DEVICE u32 word_masks(u32 signs, u32 i) { return nibble_masks(byte_pair(signs >> i % 2 * 4 & 15 * ONES, 0, i / 2)); }

// No codebook holds a zero, so one subtraction negates four bytes.
DEVICE u32 with_signs(u32 magnitudes, u32 signs, u32 i) {
    u32 masks = word_masks(signs, i);
    return (magnitudes & ~masks) | ((0x01010100 - magnitudes) & masks);
}

// Gives each byte's seven sign bits an eighth that makes their count even.
DEVICE u32 with_parity(u32 sevens) {
    u32 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 128 * ONES);
}

// The same for four runs of seven bits in a word's lowest 28.
DEVICE u32 packed_signs(u32 bits) {
    u32 halves = (bits & 0x3fff) | (bits << 2 & 0x3fff0000);
    return with_parity(halves + (halves & 0x3f803f80));
}

DEVICE void set_eight(Group &group, u32 l, u64 magnitudes, u32 signs) {
    group.quants[2 * l] = with_signs((u32)magnitudes, signs, 2 * l);
    group.quants[2 * l + 1] = with_signs((u32)(magnitudes >> 32), signs, 2 * l + 1);
}

DEVICE void set_nibble_scales(Group &group, f32 d, u32 scales) {
    group.scale[0] = d * (0.5f + (f32)(scales & 15)) * 0.25f;
    group.scale[1] = d * (0.5f + (f32)(scales >> 4)) * 0.25f;
}

struct IQ2_XXS : BlockFormat<false, false, 0, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ2_XXS_GRID) &codebook() { return IQ2_XXS_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u64 *grid = codebook()) {
        const u8 *block = row + index / 8 * 66;
        u32 words[2];
        read_words<2>(block + 2 + index % 8 * 8, words);
#pragma unroll
        for (u32 l = 0; l < 4; l++) set_eight(group, l, grid[byte_pair(words[0], 0, l)], packed_signs(words[1]));
        group.scale[0] = read_half(block) * (0.5f + (f32)(words[1] >> 28)) * 0.25f;
    }
};

struct IQ2_XS : BlockFormat<true, false, 0, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ2_XS_GRID) &codebook() { return IQ2_XS_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u64 *grid = codebook()) {
        const u8 *block = row + index / 8 * 74;
        u32 g = index % 8, words[2];
        read_words<2>(block + 2 + g * 8, words);
        u32 signs = with_parity(pick_bytes(words[0], words[1], 0x7531) >> 1 & 127 * ONES);
#pragma unroll
        for (u32 l = 0; l < 4; l++) set_eight(group, l, grid[words[l / 2] >> 16 * (l % 2) & 511], signs);
        set_nibble_scales(group, read_half(block), block[66 + g]);
    }
};

struct IQ2_S : BlockFormat<true, false, 0, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ2_S_GRID) &codebook() { return IQ2_S_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u64 *grid = codebook()) {
        const u8 *block = row + index / 8 * 82;
        u32 g = index % 8, low = read_word(block + 2 + g * 4), signs = read_word(block + 34 + g * 4);
        u32 pairs = block[66 + g] * 0x1001, high = (pairs | pairs << 6) & 3 * ONES;
#pragma unroll
        for (u32 l = 0; l < 4; l++) set_eight(group, l, grid[byte_pair(low, high, l)], signs);
        set_nibble_scales(group, read_half(block), block[74 + g]);
    }
};

struct IQ3_XXS : BlockFormat<false, false, 0, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ3_XXS_GRID) &codebook() { return IQ3_XXS_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u32 *grid = codebook()) {
        const u8 *block = row + index / 8 * 98;
        u32 g = index % 8, entries[2], extra = read_word(block + 66 + g * 4);
        read_words<2>(block + 2 + g * 8, entries);
#pragma unroll
        for (u32 i = 0; i < 8; i++)
            group.quants[i] = with_signs(grid[byte_pair(entries[i / 4], 0, i % 4)], packed_signs(extra), i);
        group.scale[0] = read_half(block) * (0.5f + (f32)(extra >> 28)) * 0.5f;
    }
};

struct IQ3_S : BlockFormat<false, false, 0, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ3_S_GRID) &codebook() { return IQ3_S_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u32 *grid = codebook()) {
        const u8 *block = row + index / 8 * 110;
        u32 g = index % 8, low[2], high = block[66 + g], signs = read_word(block + 74 + g * 4);
        read_words<2>(block + 2 + g * 8, low);
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 entry = byte_pair(low[i / 4], spread_bits(high >> i / 4 * 4), i % 4);
            // This codebook's values are odd, so flipping all other bits negates them.
            group.quants[i] = grid[entry] ^ (word_masks(signs, i) & ~ONES);
        }
        group.scale[0] = read_half(block) * (f32)(1 + 2 * (block[106 + g / 2] >> 4 * (g % 2) & 15));
    }
};

// Quants are 8 * (entry + 1) + 1 +- 1, so that the shift of an eighth is a whole number and no byte is negative.
struct IQ1_M : BlockFormat<true, false, 9, true> {
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group) {
        const u8 *block = row + index / 8 * 56;
        u32 g = index % 8, low = load<u32>(block + g * 4), high = load<u16>(block + 32 + g * 2), scales[2];
        read_words<8>(block + 48, scales);
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 l = i / 2, extra = high >> 4 * l;
            u32 entry = (u32)(IQ1_GRID[(low >> 8 * l & 255) | (extra & 7) << 8] >> 32 * (i % 2));
            group.quants[i] = (((entry & 3 * ONES) + ONES) & 3 * ONES) * 8 + (extra & 8 ? 0 : 2 * ONES);
        }
        u32 d =
            (scales[0] >> 12 & 15) | (scales[0] >> 24 & 0xf0) | (scales[1] >> 4 & 0xf00) | (scales[1] >> 16 & 0xf000);
        u32 own = (g < 4 ? scales[0] : scales[1]) >> (g / 2 % 2 * 16 + g % 2 * 6);
        group.scale[0] = from_half((u16)d) * (f32)(1 + 2 * (own & 7)) * 0.125f;
        group.scale[1] = from_half((u16)d) * (f32)(1 + 2 * (own >> 3 & 7)) * 0.125f;
    }
};

// Quants are as in IQ1_M. The codebook has two values in each byte, so that it fits in shared memory.
struct IQ1_S : BlockFormat<false, false, 9, true> {
    static constexpr bool CODEBOOK = true;
    static DEVICE decltype(IQ1_S_GRID) &codebook() { return IQ1_S_GRID; }
    static DEVICE void unpack(const u8 *row, u32, u32 index, Group &group, const u32 *grid = codebook()) {
        const u8 *block = row + index / 8 * 50;
        u32 g = index % 8, low = read_word(block + 2 + g * 4), packed = load<u16>(block + 34 + g * 2);
        u32 pairs = (packed & 63) | (packed & 63 << 6) << 10, high = (pairs | pairs << 5) & 7 * ONES;
        u32 shift = packed >> 15 ? 0 : 2 * ONES;
#pragma unroll
        for (u32 l = 0; l < 4; l++) {
            u32 entry = grid[byte_pair(low, high, l)];
            group.quants[2 * l] = (entry & 24 * ONES) | shift;
            group.quants[2 * l + 1] = (entry << 3 & 24 * ONES) | shift;
        }
        group.scale[0] = read_half(block) * mul_add((f32)(packed >> 12 & 7), 0.25f, 0.125f);
    }
};

// The last two formats hold 4-bit floats, a sign and a magnitude. A quant is twice the value, plus FP4_BIAS.
constexpr u32 FP4_BIAS = 16;

// The quants for the four nibbles of one half of a word, as in `iq4_levels`.
DEVICE u32 fp4_levels(u32 nibbles, u32 half) {
    constexpr u32 MAGNITUDES[2] = {0x03020100, 0x0c080604}, ZEROS = FP4_BIAS * ONES;
#ifdef PERMUTES_SIGNS
    u32 above = pick_bytes(in_register(MAGNITUDES[0]), MAGNITUDES[1], nibbles >> 16 * half);
    u32 below = pick_bytes(in_register(MAGNITUDES[0]), MAGNITUDES[1], (nibbles ^ 0x88888888) >> 16 * half);
    return ZEROS + above - below;
#else
    u32 places = (nibbles & 0x77777777) >> 16 * half, signs = (0x32103210 | (nibbles & 0x88888888) >> 1) >> 16 * half;
    u32 magnitudes = pick_bytes(MAGNITUDES[0], MAGNITUDES[1], places);
    return pick_bytes(ZEROS + magnitudes, ZEROS - magnitudes, signs);
#endif
}

DEVICE void look_up_fp4(u32 word, u32 &low_nibbles, u32 &high_nibbles) {
    u32 first = fp4_levels(word, 0), second = fp4_levels(word, 1);
    low_nibbles = pick_bytes(first, second, 0x6420), high_nibbles = pick_bytes(first, second, 0x7531);
}

// A block has 17 bytes, and so no alignment at all. The least scale, 2^-127, is read as 0.
struct MXFP4 : BlockFormat<false, false, FP4_BIAS> {
    static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        const u8 *block = row + g * 17;
        u32 skew = (u32)(u64)(block + 1) & 3, raw[5];
        read_words<4>(block + 1 - skew, raw);
#pragma unroll
        for (u32 i = 0; i < 4; i++)
            look_up_fp4(funnel_right(raw[i], raw[i + 1], skew * 8), group.quants[i], group.quants[i + 4]);
        group.scale[0] = as_f32((u32)block[0] << 23) * 0.5f;
    }
};

// A matrix's own scale is applied to its results.
struct NVFP4 : BlockFormat<true, false, FP4_BIAS> {
    static DEVICE void unpack(const u8 *row, u32, u32 g, Group &group) {
        const u8 *block = row + g / 2 * 36;
        u32 words[4], scales = load<u16>(block + g % 2 * 2);
        read_words<4>(block + 4 + g % 2 * 16, words);
#pragma unroll
        for (u32 i = 0; i < 4; i++) look_up_fp4(words[i], group.quants[i + (i & 2)], group.quants[i + (i & 2) + 2]);
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            // As the top of an f16, an unsigned E4M3 is 256 times too small. Its NaN stands for 0.
            u32 bits = scales >> 8 * half & 255;
            group.scale[half] = bits == 127 ? 0.0f : from_half((u16)((bits & 127) << 7)) * 128.0f;
        }
    }
};

// `fetch` only loads, so that a kernel can have many loads in flight; `unpack` converts to f32.
template <class Format> struct FloatFormat {
    static constexpr bool FLOAT = true, HALVES = false, IS_BF16 = false, IS_Q8_0 = false;
    static DEVICE void read(const u8 *row, u32 columns, u32 at, f32 (&values)[8]) {
        Format::unpack(Format::fetch(row, columns, at), values);
    }
};

struct F32 : FloatFormat<F32> {
    struct Raw {
        Floats halves[2];
    };
    static DEVICE Raw fetch(const u8 *row, u32, u32 at) { return load<Raw>(row + 4 * at); }
    static DEVICE void unpack(const Raw &raw, f32 (&values)[8]) {
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] = raw.halves[i / 4].at[i % 4];
    }
};

struct F16 : FloatFormat<F16> {
    static constexpr bool HALVES = true;
    typedef Words Raw;
    static DEVICE Raw fetch(const u8 *row, u32, u32 at) { return load<Raw>(row + 2 * at); }
    static DEVICE void unpack(const Raw &raw, f32 (&values)[8]) { unpack_halves(raw, values); }
};

struct BF16 : FloatFormat<BF16> {
    static constexpr bool IS_BF16 = true;
    typedef Words Raw;
    static DEVICE Raw fetch(const u8 *row, u32, u32 at) { return load<Raw>(row + 2 * at); }
    static DEVICE void unpack(const Raw &raw, f32 (&values)[8]) {
#pragma unroll
        for (u32 i = 0; i < 4; i++)
            values[2 * i] = as_f32(raw.at[i] << 16), values[2 * i + 1] = as_f32(raw.at[i] & 0xffff0000);
    }
};

// Aligned Q8_0, dequantised for matmuls with float activations.
struct Q8_0AsFloats : FloatFormat<Q8_0AsFloats> {
    static constexpr bool IS_Q8_0 = true;
    struct Raw {
        Pack<u32, 2> quants;
        u16 scale;
    };
    static DEVICE Raw fetch(const u8 *row, u32 columns, u32 at) {
        return {load<Pack<u32, 2>>(row + at), load<u16>(row + columns + at / 32 * 2)};
    }
    static DEVICE void unpack(const Raw &raw, f32 (&values)[8]) {
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] = from_half(raw.scale) * (f32)(i8)(raw.quants.at[i / 4] >> 8 * (i % 4));
    }
};

// InPairs: a scale for two groups. OneScale: for one. WithOffset: with an offset too. TwoScales: for each half group.
// ShortBlocks: the same without super-blocks. It has a GEMM kernel of its own, as that one has no register to spare.
template <class F> DEVICE constexpr Scaling scaling_of() {
    if constexpr (F::FLOAT) return Scaling::Floats;
    else if (F::PAIRS) return Scaling::InPairs;
    else if (F::TWO_SCALES) return F::SUPER_BLOCKS ? Scaling::TwoScales : Scaling::ShortBlocks;
    else return F::OFFSETS ? Scaling::WithOffset : Scaling::OneScale;
}

DEVICE bool is_float(u32 format) { return format == FORMAT_F32 || format == FORMAT_F16 || format == FORMAT_BF16; }

// Calls `body` with a value of the format's type.
template <bool ALIGNED, class Body> DEVICE void with_format(u32 format, Body body) {
#define CALL(Format, id, scaling)                                                                        \
    case id:                                                                                             \
        static_assert(scaling_of<Format>() == Scaling::scaling, "the host would launch another kernel"); \
        return body(Format());
    switch (format) { EACH_FORMAT(CALL) }
#undef CALL
}

// Any quantised format, aligned or not. Clang would not inline it if it went through `with_format`.
template <class Body> DEVICE void with_block_format(u32 format, Body body) {
    constexpr bool ALIGNED = false;
#define CALL(Format, id, ...)                         \
    case id:                                          \
        if constexpr (!Format::FLOAT) body(Format()); \
        return;
    switch (format) { EACH_ALIGNED_FORMAT(CALL) EACH_FORMAT(CALL) }
#undef CALL
}

template <class Body> DEVICE void with_float_format(u32 format, Body body) {
    switch (format) {
    case FORMAT_F32: return body(F32());
    case FORMAT_F16: return body(F16());
    case FORMAT_BF16: return body(BF16());
    case ALIGNED_Q8_0: return body(Q8_0AsFloats());
    }
}
