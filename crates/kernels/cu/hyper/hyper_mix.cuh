// The end of a prefill hyper-connection read: the GEMM with `up`, fused with the mix of the streams (hyper.cuh has the
// formula), so that the gates stay in shared memory.
#pragma once
#include "gemm_float.cuh"

// A block takes 32 columns of four streams at a time. Grid: x parts of 32 columns, y blocks of tokens.
DEVICE void mix_streams(const HyperPrefillArgs &a) {
    constexpr u32 GATE_STRIDE = TILE_ROWS * 2 + 16;
    static_assert(TILE_TOKENS * GATE_STRIDE <= sizeof(Tile), "the gates take the tile's place");
    SHARED Tile tile;
    await_previous(a.link);
    u32 width = a.out.width, first_token = block_y() * TILE_TOKENS,
        count = min_u32(TILE_TOKENS, a.tokens - first_token);
#pragma unroll 1
    for (u32 first_stream = 0; first_stream < a.stream_count; first_stream += 4) {
        u32 streams = min_u32(4, a.stream_count - first_stream), tokens = wave_id() % 4 < streams ? count : 0;
        Results results = {};
        auto input = [&](u32 line) {
            return (const u8 *)(a.low_rank + (first_token + min_u32(line, count - 1)) * a.rank);
        };
        auto weights = [&](u32 line) {
            u32 row = (first_stream + line / 32) * width + block_x() * 32 + line % 32;
            return a.up.data + row_offset(a.up, nullptr, row);
        };
        with_float_format(a.up.format, [&](auto format) {
            multiply_staged(tile, Side<F16>(input, a.rank), Side<decltype(format)>(weights, a.rank), 0, a.rank, tokens,
                            results);
        });
        u8 *gates = (u8 *)&tile;
#pragma unroll
        for (u32 iter = 0; iter < 8; iter++) {
            const Sums<f32> &own = results[iter / 2][iter % 2];
            each_pair([&](u32 i, u32 j) {
                store(gates + (wave_token(iter / 2) + left_row(i)) * GATE_STRIDE +
                          2 * (wave_row(iter % 2) + right_row(j)),
                      pack_halves(sigmoid(own.at[i][j]), sigmoid(own.at[i][j + 1])));
            });
        }
        barrier();

        u32 own = thread_id() % 4 * 8, column = min_u32(block_x() * 32 + own, width - 8);
        Words normalised[2][4];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u64 row = first_token + min_u32(i / 4 * 64 + thread_id() / 4, count - 1);
            u32 stream = first_stream + min_u32(i % 4, streams - 1);
            normalised[i / 4][i % 4] = load<Words>(a.normalised + (row * a.stream_count + stream) * width + column);
        }
#pragma unroll
        for (u32 iter = 0; iter < 2; iter++) {
            u32 token = iter * 64 + thread_id() / 4, row = first_token + min_u32(token, count - 1);
            bool active = token < count && block_x() * 32 + own < width, last = first_stream + 4 >= a.stream_count;
            f32 sums[8] = {}, gate[8], values[8];
            if (first_stream) load_floats(a.out.values + (u64)row * width + column, sums);
#pragma unroll
            for (u32 stream = 0; stream < 4; stream++) {
                if (stream >= streams) break;
                unpack_halves(load<Words>(gates + token * GATE_STRIDE + 2 * (stream * 32 + own)), gate);
                unpack_halves(normalised[iter][stream], values);
#pragma unroll
                for (u32 k = 0; k < 8; k++) sums[k] = mul_add(gate[k], values[k], sums[k]);
            }
#pragma unroll
            for (u32 k = 0; k < 8; k++) sums[k] *= last ? 1.0f / (f32)a.stream_count : 1.0f;
            write_eight(a.out, row, column, sums, active);
        }
        barrier();
    }
}
