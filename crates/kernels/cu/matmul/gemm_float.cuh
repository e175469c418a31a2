// GEMM for float weights. Both sides are rounded to f16 and accumulated in f32, 16 columns a step. A block of eight
// waves multiplies a tile of 128 rows of weights by 128 tokens. A line in shared memory has two stages of 32 columns,
// and one is filled while the other is read. A wave has 32 of the rows and every other group of 16 tokens, so that all
// waves have work even with few tokens.
#pragma once
#include "gemm.cuh"

// Lines are padded so that eight of them start in different banks.
constexpr u32 STAGE_COLUMNS = 32, STAGE_BYTES = 2 * STAGE_COLUMNS, TILE_STRIDE = 2 * STAGE_BYTES + 16;

struct Tile {
    u8 input[TILE_TOKENS][TILE_STRIDE];
    u8 weights[TILE_ROWS][TILE_STRIDE];
};

// A wave's accumulators: 4 fragments of 16 tokens (left rows) by 2 fragments of 16 rows of weights.
typedef Sums<f32> Results[4][2];

DEVICE u32 wave_token(u32 n) { return (wave_id() / 4 + 2 * n) * 16; }
DEVICE u32 wave_row(u32 m) { return wave_id() % 4 * 32 + m * 16; }

// Four threads share a line of the tile, and a thread has two. Adjacent quads are four lines apart, in other banks.
DEVICE u32 staged_line(u32 i) { return i * 64 + wave_id() * 8 + lane_id() / 8 + (lane_id() & 4); }

// A thread's part in staging one side of the tile. Unless it has the registers to be EARLY, it loads only in `finish`.
template <class F, bool EARLY = true> struct Side {
    const u8 *rows[2];
    u32 columns;
    typename F::Raw raw[2];
    Copy<Words, Reuse::Elsewhere> copies[2];

    // `row(line)` is the address of a line's `columns` values.
    template <class Row>
    DEVICE Side(Row row, u32 columns) : rows{row(staged_line(0)), row(staged_line(1))}, columns(columns) {}

    DEVICE typename F::Raw fetch(u32 i, u32 column, u32 end) const {
        return F::fetch(in_global_memory(rows[i]), columns, min_u32(column, end - 8));
    }

    // `to` is the thread's place in its first line.
    DEVICE void start(u8 *to, u32 column, u32 end) {
#pragma unroll
        for (u32 i = 0; i < 2; i++, to += 64 * TILE_STRIDE) {
            if constexpr (F::HALVES)
                copies[i].start((Words *)to, (const Words *)(in_global_memory(rows[i]) + 2 * column), column < end);
            else if (EARLY) raw[i] = fetch(i, column, end);
        }
    }

    DEVICE void finish(u8 *to, u32 column, u32 end) {
#pragma unroll
        for (u32 i = 0; i < 2; i++, to += 64 * TILE_STRIDE) {
            if constexpr (F::HALVES) {
                copies[i].finish((Words *)to, column < end);
            } else {
                f32 values[8];
                F::unpack(EARLY ? raw[i] : fetch(i, column, end), values);
                store(to, pack_eight(values));
            }
        }
    }
};

// Accumulates over columns `first` to `end`. The wave skips tokens from `tokens` on. The tile is free afterwards.
template <class Input, class Weights>
DEVICE void multiply_staged(Tile &tile, Input input, Weights weights, u32 first, u32 end, u32 tokens,
                            Results &results) {
    u32 own = thread_id() % 4 * 8, stage = 0;
    auto both = [&](auto visit) {
        visit(input, &tile.input[staged_line(0)][stage + 2 * own]);
        visit(weights, &tile.weights[staged_line(0)][stage + 2 * own]);
    };
    auto start = [&](auto &side, u8 *to) { side.start(to, first + own, end); };
    both(start);
#pragma unroll 1
    while (first < end) {
        both([&](auto &side, u8 *to) { side.finish(to, first + own, end); });
        if (first + own >= end) both([](auto &, u8 *to) { store(to, Words{}), store(to + 64 * TILE_STRIDE, Words{}); });
        await_copies();
        barrier();
        u32 filled = stage;
        first += STAGE_COLUMNS, stage ^= STAGE_BYTES;
        both(start);
        auto multiply = [&](u32 at, bool full) {
            Right rights[2];
#pragma unroll
            for (u32 m = 0; m < 2; m++) rights[m] = load_right(&tile.weights[wave_row(m)][at], TILE_STRIDE);
#pragma unroll
            for (u32 n = 0; n < 4; n++) {
                if (!full && wave_token(n) >= tokens) break;
                Left left = load_left(&tile.input[wave_token(n)][at], TILE_STRIDE);
#pragma unroll
                for (u32 m = 0; m < 2; m++) multiply_halves(left, rights[m], results[n][m]);
            }
        };
        if (ON_MATRIX_UNITS && tokens > wave_token(3)) {
#pragma unroll 1
            for (u32 at = filled; at < filled + STAGE_BYTES; at += 32) multiply(at, true);
        } else if (tokens > wave_token(0)) {
#pragma unroll 1
            for (u32 at = filled; at < filled + STAGE_BYTES; at += 32) multiply(at, false);
        }
    }
    barrier();
}

// `first_row` is the wave's.
DEVICE void write_results(const GemmArgs &a, const GemmMatmul &matmul, u32 first_row, const Uses &uses, u32 tokens,
                          const Results &results) {
    typedef Pack<f32, 2> Pair;
    u32 rows = matmul.weights.rows, own_row = first_row + right_row(0), stride = matmul.out_stride;
    f32 scale = matmul.scale;
    auto each_own_pair = [&](auto *out, auto write) {
#pragma unroll
        for (u32 iter = 0; iter < 4 * LEFTS; iter++) {
            u32 n = iter / LEFTS, i = iter % LEFTS, token = wave_token(n) + left_row(i);
            if (token >= tokens) break;
            auto *to = out + ((u64)uses.output_rows[token] * stride + own_row);
#pragma unroll
            for (u32 at = 0; at < 2 * RIGHTS; at += 2) {
                const f32 *own = &results[n][at / RIGHTS].at[i][at % RIGHTS];
                write(to, at / RIGHTS * 16 + right_step(at % RIGHTS), Pair{{own[0] * scale, own[1] * scale}});
            }
        }
    };
    if (a.bf16_outputs)
        return each_own_pair((u16 *)matmul.out, [&](u16 *to, u32 step, Pair pair) {
            if (own_row + step < rows) store(to + step, pack_bf16(pair));
        });
    f32 *out = matmul.out + block_z() * a.split_stride;
    if (stride % 2 == 0 && first_row + 32 <= rows)
        return each_own_pair(out, [](f32 *to, u32 step, Pair pair) { store(to + step, pair); });
    each_own_pair(out, [&](f32 *to, u32 step, Pair pair) {
        if (own_row + step < rows) to[step] = pair.at[0];
        if (own_row + step + 1 < rows) to[step + 1] = pair.at[1];
    });
}

// For matrices of one format. Rows are assigned in parts of 32, so that small matrices share a block.
// Grid: x groups of four parts, y jobs, z splits of the columns (split-K).
DEVICE void multiply_floats(const GemmArgs &a) {
    SHARED Tile tile;
    SHARED Uses uses;
    SHARED u64 rows[TILE_ROWS];
    await_previous(a.link);
    GemmJob job = job_of(a, block_y(), TILE_TOKENS);
    list_uses(a, job, uses);
    const Matrix &matrix = a.matmuls[0].weights;
    if (thread_id() < TILE_ROWS) {
        Place place = place_of(a, block_x() * 4 + wave_id());
        const Matrix &own = a.matmuls[place.matmul].weights;
        rows[thread_id()] =
            (u64)own.data - (u64)matrix.data + row_offset(own, job.weights, place.part * 32 + lane_id());
    }
    barrier();
    Place place = place_of(a, block_x() * 4 + wave_id() % 4);
    const GemmMatmul &matmul = a.matmuls[place.matmul];
    u32 columns = matrix.columns, end = min_u32(columns, (block_z() + 1) * a.split_columns);
    u32 tokens = place.part * 32 < matmul.weights.rows ? job.count : 0;

    Results results = {};
    auto input = [&](u32 line) {
        return (const u8 *)a.input.values + (u64)uses.input_rows[line] * (a.input.width * (a.half_input ? 2 : 4));
    };
    with_float_format(matrix.format, [&](auto format) {
        typedef decltype(format) F;
        auto weights = [&](u32 line) { return matrix.data + rows[line]; };
        auto multiply = [&](auto first, auto second) {
            multiply_staged(tile, first, second, block_z() * a.split_columns, end, tokens, results);
        };
        // Registers hold only one side early, and F32 input comes from further away. Q8_0 is never given that.
        if (a.half_input) multiply(Side<F16>(input, columns), Side<F>(weights, columns));
        else if constexpr (!F::IS_Q8_0) multiply(Side<F32>(input, columns), Side<F, false>(weights, columns));
    });
    write_results(a, matmul, place.part * 32, uses, tokens, results);
}
