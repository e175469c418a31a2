// The dense matmuls of a decode batch: out = scale * W x, for several matrices of any formats with one input.
//
// A block's waves are dealt out to tiles of 16 rows (batch.cuh). They read the weights where they lie, and a quantised
// input from shared memory. Bound by VRAM or, on few multiprocessors, by unpacking.
// Grid: x blocks of rows through all the matrices, y groups of W tokens.
#include "batch.cuh"

// A wave's part of a launch.
struct WaveTile {
    const u8 *rows[2];
    // This is wave number `wave` of the tile's `waves`.
    u32 wave, waves;
    u32 first_token, tokens;
};

// A long input passes through `staged` in segments.
template <class F, u32 W>
DEVICE void multiply_quants(F reader, const Matmul &matmul, const WaveTile &tile, const Activations &input,
                            TokenChunk *staged, f32 (&sums)[W][2]) {
    constexpr u32 SEGMENT = BATCH_STAGED_CHUNKS / W;
    u32 columns = matmul.weights.columns, groups = columns / 32, chunks = div_ceil(groups, CHUNK_GROUPS);
    u32 chunk = tile.wave;
#pragma unroll 1
    for (u32 first = 0; first < chunks; first += SEGMENT) {
        if (first) barrier();
        u32 count = min_u32(groups - first * CHUNK_GROUPS, SEGMENT * CHUNK_GROUPS);
#pragma unroll 1
        for (u32 t = wave_id(); t < tile.tokens; t += BATCH_THREADS / 32)
            stage_token<W>(reader, input, tile.first_token + t, first * CHUNK_GROUPS, count, staged + t);
        await_copies();
        barrier();
#pragma unroll 1
        for (; chunk < min_u32(first + SEGMENT, chunks); chunk += tile.waves) {
            // Only one chunk ahead: whole tiles would overflow the L2 cache of a small GPU.
            u32 ahead = (chunk + tile.waves) * matmul.chunk_bytes + quad_lane() * (matmul.chunk_bytes / 4);
            if (chunk + tile.waves < chunks) prefetch_line(tile.rows[0] + ahead), prefetch_line(tile.rows[1] + ahead);
            auto unpack = [&](u32 r, u32 group, Group &out) {
                F::unpack(tile.rows[r], columns, chunk * CHUNK_GROUPS | group, out);
            };
            add_chunk(reader, unpack, staged + (chunk - first) * W, tile.tokens, groups - chunk * CHUNK_GROUPS, sums);
        }
    }
}

// With ONLY_FLOATS, all of a larger block's waves share one tile.
template <u32 W, bool ONLY_FLOATS = false> DEVICE void batch_matmul(const GemvArgs &a) {
    constexpr u32 WAVES = (ONLY_FLOATS ? BATCH_FLOAT_THREADS : BATCH_THREADS) / 32;
    const Matmul &matmul = block_matmul(a);
    const Matrix &matrix = matmul.weights;
    bool floats = ONLY_FLOATS || is_float(matrix.format);
    u32 block = block_x() - matmul.first_block, waves = ONLY_FLOATS ? WAVES : 1 << matmul.shift;
    u32 first_row = (ONLY_FLOATS ? block : (block * WAVES + wave_id()) >> matmul.shift) * BATCH_TILE_ROWS;
    WaveTile tile = {{}, ONLY_FLOATS ? wave_id() : wave_id() & (waves - 1), waves, block_y() * W,
                     min_u32(W, a.tokens - block_y() * W)};
    u32 first_bytes = floats ? matrix.row_bytes : min_u32(matrix.row_bytes, waves * matmul.chunk_bytes);
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
        u32 row = min_u32(first_row + tile_row(r), matrix.rows - 1);
        tile.rows[r] = matrix.data + (u64)(matmul.row_ids ? (u32)matmul.row_ids[row] : row) * matrix.row_bytes;
        prefetch(tile.rows[r], first_bytes, tile.wave * 4 + quad_lane(), waves * 4);
    }
    await_previous(a.link);

    // By wave, token and row.
    auto partials = (f32(*)[W * BATCH_TILE_ROWS])sized_shared();
    auto keep = [&](u32 t, u32 row, f32 sum) { partials[wave_id()][t * BATCH_TILE_ROWS + row] = sum; };
    if (floats) {
        const f32 *input = a.input.values + tile.first_token * a.input.width;
        auto values = [&](u32 t, u32 column) { return load<Floats>(input + t * a.input.width + column); };
        with_format<true>(matrix.format, [&](auto format) {
            if constexpr (decltype(format)::FLOAT)
                multiply_floats<W, ONLY_FLOATS ? 4 : 2>(format, tile.rows, matrix.columns, tile.wave, waves, values,
                                                        tile.tokens, keep);
        });
    } else if constexpr (!ONLY_FLOATS) {
        f32 sums[W][2] = {};
        with_format<true>(matrix.format, [&](auto format) {
            if constexpr (!decltype(format)::FLOAT)
                multiply_quants(batch_reader(format), matmul, tile, a.input, (TokenChunk *)(partials + WAVES), sums);
        });
        each_quad_sum(sums, tile.tokens, keep);
    }
    barrier();

    // A tile's waves share out its results.
    u32 row = first_row + lane_id() % BATCH_TILE_ROWS;
    if (row >= matrix.rows) return;
#pragma unroll 1
    for (u32 at = tile.wave * 32 + lane_id(); at < tile.tokens * BATCH_TILE_ROWS; at += waves * 32) {
        f32 sum = 0;
#pragma unroll
        for (u32 other = 0; other < WAVES; other++)
            if (other < waves) sum += partials[wave_id() - tile.wave + other][at];
        write_result(a, matmul, tile.first_token + at / BATCH_TILE_ROWS, row, sum);
    }
}

RESIDENT_BLOCKS(batch_matmul_two, 4, 4)
KERNEL(batch_matmul_two, BATCH_THREADS, GemvArgs) { batch_matmul<2>(a); }
RESIDENT_BLOCKS(batch_matmul_four, 4, 3)
KERNEL(batch_matmul_four, BATCH_THREADS, GemvArgs) { batch_matmul<4>(a); }
RESIDENT_BLOCKS(batch_matmul_eight, 4, 3)
KERNEL(batch_matmul_eight, BATCH_THREADS, GemvArgs) { batch_matmul<8>(a); }
// For routers, which have few rows.
RESIDENT_BLOCKS(batch_matmul_floats, 2, 1)
KERNEL(batch_matmul_floats, BATCH_FLOAT_THREADS, GemvArgs) { batch_matmul<MAX_DECODE_ROWS, true>(a); }
