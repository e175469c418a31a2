// The hyper-connections of a decode batch (hyper.cuh), on tiles of 16 rows (batch.cuh). Blocks are few and large,
// because each reads all of every token's input.
#include "batch.cuh"
#include "hyper.cuh"

// The first launch takes the tokens in passes. Each of its waves has 128 columns at a time, in four steps.
constexpr u32 PASS_TOKENS = 4, DOWN_WAVES = HYPER_DOWN_THREADS / 32, DOWN_TILES = HYPER_DOWN_ROWS / BATCH_TILE_ROWS;

// A wave's shared memory: its columns of each token and later its sums, and its sums of squares.
struct DownScratch {
    union {
        Words fours[PASS_TOKENS][32 + 1];
        f32 sums[PASS_TOKENS][HYPER_DOWN_ROWS + 4];
    };
    f32 squares[PASS_TOKENS];
};

// It has the least else to do.
DEVICE bool block_has_squares() { return block_x() == grid_x() - 1; }

// A lane weights and encodes four values of each token of a pass.
template <class Tile> DEVICE void stage_streams(const HyperArgs &a, u32 first_token, u32 column, DownScratch &own) {
    u32 stream = block_y(), at = min_u32(column, a.out.width - 4);
    Floats norm = load<Floats>(a.norm + (stream * a.out.width + at));
#pragma unroll
    for (u32 pair = 0; pair < PASS_TOKENS; pair += 2) {
        if (pair && first_token + pair >= a.tokens) break;
        Floats values[2];
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            u32 token = min_u32(first_token + pair + i, a.tokens - 1);
            values[i] = load_written(a, token, stream, at, update_gain(a, token, stream));
        }
#pragma unroll
        for (u32 t = 0; t < 2; t++) {
            f32 squares = 0;
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                squares = mul_add(values[t].at[i], values[t].at[i], squares);
                values[t].at[i] *= norm.at[i];
            }
            own.fours[pair + t][lane_id()] = Tile::encode(values[t]);
            if (!block_has_squares()) continue;
            squares = wave_sum(column == at ? squares : 0.0f);
            if (lane_id() == 0) own.squares[pair + t] += squares;
        }
    }
}

// Code for sm_100 and later needs more registers, so it fetches its last step's weights in each pass.
#if __CUDA_ARCH__ >= 1000
constexpr u32 HELD_STEPS = 3;
#else
constexpr u32 HELD_STEPS = 4;
#endif

// With HELD, a wave has just one run of columns. It asks for all its weights at once, and keeps them for the next pass.
template <bool HELD, class F>
DEVICE void multiply_down(F, const HyperArgs &a, const DownRows &rows, DownScratch (&scratch)[DOWN_WAVES]) {
    const Matrix &matrix = rows.matrix;
    typedef FloatTile<F, PASS_TOKENS> Tile;
    [[maybe_unused]] constexpr u32 UNROLLED = HELD ? 4 : 1;
    u32 width = a.out.width, stream = block_y();
    DownScratch &own = scratch[wave_id()];
    typename F::Raw raw[4][2 * DOWN_TILES];
    auto fetch = [&](u32 first, u32 step) {
#pragma unroll
        for (u32 r = 0; r < 2 * DOWN_TILES; r++) {
            const u8 *row = matrix.data + min_u32(rows.first + tile_row(r), matrix.rows - 1) * matrix.row_bytes;
            raw[HELD ? step : 0][r] =
                fetch_or_zeros<F>(row, matrix.columns, stream * width, first + step * 32 + quad_lane() * 8, width);
        }
    };
#pragma unroll
    for (u32 step = 0; HELD && step < HELD_STEPS; step++) fetch(wave_id() * 128, step);
    prefetch((const u8 *)(a.norm + stream * width), width * sizeof(f32), thread_id(), HYPER_DOWN_THREADS);
    await_previous(a.link);

#pragma unroll 1
    for (u32 first_token = 0; first_token < a.tokens; first_token += PASS_TOKENS) {
        u32 tokens = min_u32(PASS_TOKENS, a.tokens - first_token);
        Tile tiles[DOWN_TILES];
        if (lane_id() == 0) store(own.squares, Floats{});
#pragma unroll 1
        for (u32 first = wave_id() * 128; first < width; first += DOWN_WAVES * 128) {
            stage_streams<Tile>(a, first_token, first + lane_id() * 4, own);
            wave_barrier();
#pragma unroll UNROLLED
            for (u32 step = 0; step < 4; step++) {
                if (!HELD || step >= HELD_STEPS) fetch(first, step);
                Tile::add(tiles, raw[HELD ? step : 0], tokens, [&](u32 t) {
                    return load<Encoded>(own.fours[t] + step * 8 + quad_lane() * 2);
                });
            }
            wave_barrier();
            if (HELD) break;
        }
#pragma unroll
        for (u32 n = 0; n < DOWN_TILES; n++)
            tiles[n].each_sum(tokens, [&](u32 t, u32 row, f32 sum) { own.sums[t][n * BATCH_TILE_ROWS + row] = sum; });
        barrier();

        u32 t = thread_id() / (2 * HYPER_DOWN_ROWS), row = thread_id() % (2 * HYPER_DOWN_ROWS);
        bool is_squares = block_has_squares() && row == HYPER_DOWN_ROWS;
        if (t < tokens && (is_squares || (row < HYPER_DOWN_ROWS && rows.first + row < div_ceil(matrix.rows, 4) * 4))) {
            f32 sum = 0;
#pragma unroll 10
            for (u32 wave = 0; wave < DOWN_WAVES; wave++)
                sum += *(is_squares ? &scratch[wave].squares[t] : &scratch[wave].sums[t][row]);
            if (is_squares) write_squares(a, first_token + t, stream, sum);
            else partials_of(a, first_token + t, stream)[rows.partial + row] = sum;
        }
        if (first_token + PASS_TOKENS < a.tokens) barrier();
    }
}

// Grid: x blocks of rows, y streams.
KERNEL(hyper_down_batch, HYPER_DOWN_THREADS, HyperArgs) {
    SHARED DownScratch scratch[DOWN_WAVES];
    DownRows rows = down_rows(a, HYPER_DOWN_ROWS);
    // Other formats, and multiply-adds, would need too many registers.
    if (FLOATS_ON_MMA && rows.matrix.format == FORMAT_BF16 && a.out.width <= DOWN_WAVES * 128)
        return multiply_down<FLOATS_ON_MMA>(BF16(), a, rows, scratch);
    with_float_format(rows.matrix.format, [&](auto format) { multiply_down<false>(format, a, rows, scratch); });
}

// The two parts of the second launch's shared memory.
struct UpInputs {
    // For each token and stream, the block's columns: normalised, and later times their gates.
    f32 *values;
    // For each token, the low rank as `encode` gives it.
    Words *low_rank;
    u32 fours_per_token;

    // Odd tokens swap each two fours, so that a quarter of a wave reads all the banks.
    DEVICE Words &four(u32 token, u32 index) const { return low_rank[token * fours_per_token + (index ^ token % 2)]; }
};

// A thread takes four values at a time. The streams start from the last thread, so that few tokens need one round.
template <class Tile> DEVICE void finish_inputs(const HyperArgs &a, const UpInputs &inputs) {
    constexpr u32 FOURS = HYPER_UP_COLUMNS / 4;
    u32 rank_fours = div_ceil(a.up.columns + a.inject.rows, 4);
#pragma unroll 1
    for (u32 i = thread_id(); i < a.tokens * rank_fours; i += HYPER_UP_THREADS) {
        u32 token = i / rank_fours, four = i % rank_fours;
        Floats values = finish_low_rank(a, token, four * 4);
        if (four * 4 < a.up.columns) inputs.four(token, four) = Tile::encode(values);
    }
#pragma unroll 1
    for (u32 i = HYPER_UP_THREADS - 1 - thread_id(); i < a.tokens * a.stream_count * FOURS; i += HYPER_UP_THREADS) {
        u32 column = block_x() * HYPER_UP_COLUMNS + i % FOURS * 4;
        store(inputs.values + i * 4, finish_stream(a, i / FOURS / a.stream_count, i / FOURS % a.stream_count, column));
    }
}

// A wave's tile is the rows of `up` that gate 16 columns of one stream.
template <class F> DEVICE void gate_streams(F, const HyperArgs &a, const UpInputs &inputs) {
    typedef FloatTile<F, MAX_DECODE_ROWS> Tile;
    constexpr u32 STEPS = FLOATS_ON_MMA && (F::IS_BF16 || F::IS_Q8_0) ? 10 : sizeof(typename F::Raw) > 16 ? 2 : 5;
    constexpr u32 TILES = HYPER_UP_COLUMNS / BATCH_TILE_ROWS, WAVES = HYPER_UP_THREADS / 32;
    u32 width = a.out.width, rank = a.up.columns, own_column = wave_id() % TILES * BATCH_TILE_ROWS;
#pragma unroll 1
    for (u32 first_stream = 0; first_stream < a.stream_count; first_stream += WAVES / TILES) {
        u32 stream = first_stream + wave_id() / TILES;
        Tile tile[1];
#pragma unroll 1
        for (u32 first = 0; first < rank; first += STEPS * 32) {
            auto column = [&](u32 step) { return first + step * 32 + quad_lane() * 8; };
            typename F::Raw raw[STEPS][2];
#pragma unroll
            for (u32 i = 0; i < 2 * STEPS; i++) {
                u32 gated = min_u32(block_x() * HYPER_UP_COLUMNS + own_column + tile_row(i % 2), width - 1);
                const u8 *row = a.up.data + (u64)(min_u32(stream, a.stream_count - 1) * width + gated) * a.up.row_bytes;
                raw[i / 2][i % 2] = fetch_or_zeros<F>(row, rank, 0, column(i / 2), rank);
            }
            // Here, so that the first weights are on their way meanwhile.
            if (first_stream == 0 && first == 0) {
                await_previous(a.link);
                finish_inputs<Tile>(a, inputs);
                barrier();
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                if (first + step * 32 >= rank) break;
                u32 four = min_u32(column(step), rank - 8) / 4;
                Tile::add(tile, raw[step], a.tokens,
                          [&](u32 t) { return Encoded{{inputs.four(t, four), inputs.four(t, four + 1)}}; });
            }
        }
        tile[0].each_sum(a.tokens, [&](u32 t, u32 row, f32 gate) {
            if (stream < a.stream_count)
                inputs.values[(t * a.stream_count + stream) * HYPER_UP_COLUMNS + own_column + row] *= sigmoid(gate);
        });
    }
}

// Grid x counts blocks of the output's columns.
KERNEL(hyper_up_batch, HYPER_UP_THREADS, HyperArgs) {
    static_assert(HYPER_UP_THREADS == MAX_DECODE_ROWS * HYPER_UP_COLUMNS, "a thread for each output");
    f32 *values = (f32 *)sized_shared();
    UpInputs inputs = {values, (Words *)(values + a.tokens * a.stream_count * HYPER_UP_COLUMNS),
                       div_ceil(a.up.columns, 32) * 8};
    with_float_format(a.up.format, [&](auto format) { gate_streams(format, a, inputs); });
    barrier();

    u32 token = thread_id() / HYPER_UP_COLUMNS, own = thread_id() % HYPER_UP_COLUMNS;
    u32 column = block_x() * HYPER_UP_COLUMNS + own;
    if (token >= a.tokens || column - lane_id() >= a.out.width) return;
    f32 sum = 0;
#pragma unroll 4
    for (u32 stream = 0; stream < a.stream_count; stream++)
        sum += values[(token * a.stream_count + stream) * HYPER_UP_COLUMNS + own];
    write_activation(a.out, token, column, sum * a.per_stream, column < a.out.width);
}
