// Wave-level matmuls (mma, WMMA). A fragment is 16 rows of 32 bytes, loaded from shared memory, and a multiply gives
// the 16 by 16 dot products of a `Left`'s rows with a `Right`'s. The whole wave must make each call.
//
// A lane holds the results of LEFTS left rows with RIGHTS right rows, which `left_row` and `right_row` name. Right rows
// come in adjacent pairs, and lanes whose ids differ only in the bits of RIGHT_LANES have the same left rows.
// fragments_plain.cuh documents each function. A file that defines PLAIN_FRAGMENTS gets that version on every GPU.
#pragma once
#include "common.cuh"

// Ends a multiply before the next one's loads. AMD's compiler would otherwise hold all fragments at once, and spill.
template <class Sums> DEVICE void finish_multiply([[maybe_unused]] Sums &sums) {
#if defined(__HIP__)
#pragma unroll
    for (auto &row : sums.at)
#pragma unroll
        for (auto &sum : row) asm volatile("" : "+v"(sum) : : "memory");
#endif
}

#if defined(PLAIN_FRAGMENTS) || defined(CUESTA_EMULATOR) || defined(__GFX10__)
constexpr bool ON_MATRIX_UNITS = false;
#include "fragments_plain.cuh"
#elif defined(__HIP__)
constexpr bool ON_MATRIX_UNITS = true;
#include "fragments_amd.cuh"
#else
constexpr bool ON_MATRIX_UNITS = true;
#include "fragments_nvidia.cuh"
#endif

// Calls `visit(i, j)` for each of a lane's results.
template <class Visit> DEVICE void each_result(Visit visit) {
#pragma unroll
    for (u32 at = 0; at < LEFTS * RIGHTS; at++) visit(at / RIGHTS, at % RIGHTS);
}

// The same for the first of each pair.
template <class Visit> DEVICE void each_pair(Visit visit) {
#pragma unroll
    for (u32 at = 0; at < LEFTS * RIGHTS; at += 2) visit(at / RIGHTS, at % RIGHTS);
}

#ifndef MULTIPLIES_THIN
// The left side of a multiply of only N columns, at most four. Left rows are f32, and right rows f16.
template <u32 N> struct Thin {
    Pack<f32, N> rows[LEFTS];

    DEVICE void read(const u8 *start, u32 stride) {
#pragma unroll
        for (u32 i = 0; i < LEFTS; i++) rows[i] = load<Pack<f32, N>>(start + left_row(i) * stride);
    }
    DEVICE void multiply(const u8 *right, u32 stride, Sums<f32> &sums) const {
        each_result([&](u32 i, u32 j) {
            Pack<u16, N> halves = load<Pack<u16, N>>(right + right_row(j) * stride);
#pragma unroll
            for (u32 k = 0; k < N; k++) sums.at[i][j] = mul_add(rows[i].at[k], from_half(halves.at[k]), sums.at[i][j]);
        });
    }
};
#endif

// The largest of a left row's 16 results, in every lane that has the row.
DEVICE f32 row_max(const f32 (&own)[RIGHTS]) {
    f32 largest = own[0];
#pragma unroll
    for (u32 j = 1; j < RIGHTS; j++) largest = max_f32(largest, own[j]);
#pragma unroll
    for (u32 mask = 1; mask < 32; mask *= 2)
        if (RIGHT_LANES & mask) largest = max_f32(largest, exchange(largest, mask));
    return largest;
}
