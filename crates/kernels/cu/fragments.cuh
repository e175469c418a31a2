// A wave's products of small tiles in shared memory, for cards whose prelude has no matrix instructions.
//
// A fragment is 16 rows of 32 bytes. A product takes all rows of `left` with eight of `right`, the first or the second
// eight by `part`. Its result i in lane l is of left row l / 4 + i / 2 * 8 and right row l % 4 * 2 + i % 2.
#pragma once
#include "common.cuh"

#ifndef MATRIX_INSTRUCTIONS
struct Fragment {
    const u8 *start;
    u32 stride;
};

DEVICE Fragment load_fragment(const u8 *start, u32 stride) { return {start, stride}; }

template <class Visit>
DEVICE void each_result(const Fragment &left, const Fragment &right, u32 part, u32 half, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 4; i++)
        visit(i, load<Words>(left.start + (lane_id() / 4 + i / 2 * 8) * left.stride + half * 16),
              load<Words>(right.start + (part * 8 + lane_id() % 4 * 2 + i % 2) * right.stride + half * 16));
}

// Of signed bytes: the first or the second 16 of each row.
DEVICE void multiply_half_bytes(const Fragment &left, const Fragment &right, u32 part, u32 half, i32 (&sums)[4]) {
    each_result(left, right, part, half, [&](u32 i, Words x, Words y) {
#pragma unroll
        for (u32 k = 0; k < 4; k++) sums[i] = dot4(x.at[k], y.at[k], sums[i]);
    });
}

DEVICE void multiply_bytes(const Fragment &left, const Fragment &right, u32 part, i32 (&sums)[4]) {
    multiply_half_bytes(left, right, part, 0, sums);
    multiply_half_bytes(left, right, part, 1, sums);
}

// Of f16 values.
DEVICE void multiply_floats(const Fragment &left, const Fragment &right, u32 part, f32 (&sums)[4]) {
#pragma unroll
    for (u32 half = 0; half < 2; half++)
        each_result(left, right, part, half, [&](u32 i, Words x, Words y) {
            f32 xs[8], ys[8];
            unpack_halves(x, xs);
            unpack_halves(y, ys);
            sums[i] = dot8(xs, ys, sums[i]);
        });
}
#endif
