// What the decode matmuls share: the dot product of a group of weights with a group of quantised activations.
#pragma once
#include "formats.cuh"

// Integer dot products start from these bits. Read as a float, the result is then MAGIC more than the sum.
constexpr i32 MAGIC_BITS = 0x4b400000;
constexpr f32 MAGIC = 12582912.0f;

// A token's GroupScale.
template <class F> struct TokenScale {
    Pack<u32, 2> packed;

    // The sum of the quants that the weights' scale number `part` applies to.
    DEVICE i32 sum(u32 part) const {
        i32 low = (i16)packed.at[1], high = (i32)packed.at[1] >> 16;
        return !F::TWO_SCALES ? low + high : part ? high : low;
    }

    DEVICE i32 start(u32 part) const { return MAGIC_BITS - F::BIAS * sum(part); }

    // `dot` began at `start`. No scale has so many digits that its product with MAGIC is rounded, so one multiply-add
    // both converts and scales.
    DEVICE f32 added(const Group &weights, u32 part, i32 dot, f32 total) const {
        f32 value = mul_add(as_f32(dot), weights.scale[part], -MAGIC * weights.scale[part]);
        if (F::OFFSETS) value = mul_add(-weights.offset[part], (f32)sum(part), value);
        return mul_add(value, as_f32(packed.at[0]), total);
    }
};

// Adds a group's dot product with a token's `quants` to `total`.
template <class F> DEVICE f32 add_dot(const Group &weights, const Words (&quants)[2], TokenScale<F> scale, f32 total) {
    constexpr u32 PARTS = F::TWO_SCALES ? 2 : 1;
#pragma unroll
    for (u32 part = 0; part < PARTS; part++) {
        i32 dot = scale.start(part);
#pragma unroll
        for (u32 i = part * 4; i < part * 4 + 8 / PARTS; i++)
            dot = dot4(weights.quants[i], quants[i / 4].at[i % 4], dot);
        total = scale.added(weights, part, dot, total);
    }
    return total;
}

// Byte j of word i becomes byte i of word j.
DEVICE Words transposed_bytes(const Words &words) {
    Words result;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        u32 picks = half ? 0x7362 : 0x5140;
        u32 first = pick_bytes(words.at[0], words.at[1], picks), second = pick_bytes(words.at[2], words.at[3], picks);
        result.at[2 * half] = pick_bytes(first, second, 0x5410);
        result.at[2 * half + 1] = pick_bytes(first, second, 0x7632);
    }
    return result;
}

// The reader that is cheapest in decoding, which the GEMM's need not be.
template <class F> DEVICE F decode_reader(F format) { return format; }
template <bool ALIGNED> DEVICE Q3_K<ALIGNED, true> decode_reader(Q3_K<ALIGNED>) { return {}; }

// The matmul that a block of a dense launch works on.
DEVICE const Matmul &block_matmul(const GemvArgs &a) {
    u32 index = 0;
#pragma unroll
    for (u32 i = 1; i < MAX_MATMULS; i++) index += block_x() >= a.matmuls[i].first_block;
    return a.matmuls[index];
}

DEVICE void write_result(const GemvArgs &a, const Matmul &matmul, u32 token, u32 row, f32 sum) {
    u64 at = (u64)token * matmul.weights.rows + row;
    matmul.out[at] = sum * matmul.scale;
    if (a.copy) a.copy[at] = sum * matmul.scale;
}
