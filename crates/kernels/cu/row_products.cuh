// The product of two rows of weights with up to W tokens: the core of every matrix kernel for a few tokens.
//
// A lane takes every `lanes`-th group of both rows, so each activation that it loads serves twice, and each unpacked
// group serves every token. The order of a token's sums does not depend on W.
#pragma once
#include "formats.cuh"

template <u32 W> struct Tokens {
    u32 rows[W];
    u32 count;
};

template <class F> DEVICE f32 group_product(const Group &group, const Words &low, const Words &high, u32 sums) {
    i32 low_sum = (i16)sums, high_sum = (i32)sums >> 16, first = -F::BIAS * low_sum, second = -F::BIAS * high_sum;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        first = dot4(group.codes[i], low.at[i], first);
        second = dot4(group.codes[i + 4], high.at[i], second);
    }
    if constexpr (F::TWO_SCALES) {
        f32 sum = mul_add(group.scale[1], (f32)second, group.scale[0] * (f32)first);
        if (F::OFFSETS) sum -= mul_add(group.offset[1], (f32)high_sum, group.offset[0] * (f32)low_sum);
        return sum;
    } else {
        f32 sum = group.scale[0] * (f32)(first + second);
        return F::OFFSETS ? mul_add(-group.offset[0], (f32)(low_sum + high_sum), sum) : sum;
    }
}

template <class F, u32 W>
DEVICE void accumulate_pair(const u8 *first, const u8 *second, u32 columns, const Activations &input,
                            const Tokens<W> &tokens, u32 lane, u32 lanes, f32 (&sums)[W][2]) {
    if constexpr (F::FLOAT) {
#pragma unroll 1
        for (u32 at = lane * 8; at < columns; at += lanes * 8) {
            f32 weights[2][8], values[8];
            F::read(first, columns, at, weights[0]);
            F::read(second, columns, at, weights[1]);
#pragma unroll
            for (u32 t = 0; t < W; t++) {
                if (t && t >= tokens.count) break;
                load_floats(input.values + (u64)tokens.rows[t] * input.width + at, values);
                sums[t][0] = dot8(weights[0], values, sums[t][0]);
                sums[t][1] = dot8(weights[1], values, sums[t][1]);
            }
        }
    } else {
        u32 row_groups = input.width / 32;
#pragma unroll 1
        for (u32 g = lane; g < columns / 32; g += lanes) {
            Group groups[2];
            F::unpack(first, columns, g, groups[0]);
            F::unpack(second, columns, g, groups[1]);
#pragma unroll
            for (u32 t = 0; t < W; t++) {
                if (t && t >= tokens.count) break;
                u32 row_start = tokens.rows[t] * row_groups;
                const Words *codes = (const Words *)input.codes + (2 * row_start + g);
                Words low = codes[0], high = codes[row_groups];
                Pack<u32, 2> scale = load<Pack<u32, 2>>(input.scales + (row_start + g));
#pragma unroll
                for (u32 r = 0; r < 2; r++)
                    sums[t][r] =
                        mul_add(as_f32(scale.at[0]), group_product<F>(groups[r], low, high, scale.at[1]), sums[t][r]);
            }
        }
    }
}

// Rows `row` and `row + 1` of the matrix at `data`, summed over each run of `lanes` lanes but at most over a wave.
// A row past the end gives the last row's result.
template <bool ALIGNED, u32 W>
DEVICE void multiply_pair(const Matrix &matrix, const u8 *data, u32 row, const Activations &input,
                          const Tokens<W> &tokens, u32 lanes, f32 (&sums)[W][2]) {
    u32 lane = thread_id() & (lanes - 1), columns = matrix.columns;
    const u8 *first = data + (u64)min_u32(row, matrix.rows - 1) * matrix.row_bytes;
    const u8 *second = row + 1 < matrix.rows ? first + matrix.row_bytes : first;
    prefetch_range(first, (u32)(second - first) + matrix.row_bytes, lane, lanes);
#pragma unroll
    for (u32 t = 0; t < W; t++) sums[t][0] = sums[t][1] = 0;
    with_format<ALIGNED>(matrix.format, [&](auto format) {
        accumulate_pair<decltype(format), W>(first, second, columns, input, tokens, lane, lanes, sums);
    });
    for (u32 mask = min_u32(lanes, 32) / 2; mask; mask >>= 1) {
#pragma unroll
        for (u32 t = 0; t < W; t++) {
            if (t && t >= tokens.count) break;
            sums[t][0] += exchange(sums[t][0], mask);
            sums[t][1] += exchange(sums[t][1], mask);
        }
    }
}
