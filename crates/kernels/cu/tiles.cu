// Matrices applied to many tokens, for prompts. Bound by arithmetic.
//
// A block makes 128 rows for 64 tokens. In turns it unpacks 128 bytes of each row to shared memory, as signed bytes
// with scales or as f16, and its waves multiply 32 rows with every other 16 tokens. Grid: x counts blocks of rows
// through all the matrices; y counts jobs, or without a list blocks of tokens.
#include "formats.cuh"
#include "fragments.cuh"

// Rows are padded so that eight of them start in different banks.
constexpr u32 THREADS = 256, GROUPS = 4, STRIDE = GROUPS * 32 + 16;

struct Tile {
    u8 weights[TILE_ROWS][STRIDE];
    u8 input[TILE_TOKENS][STRIDE];
    // The two halves' scales, then their offsets.
    Floats weight_scales[GROUPS][TILE_ROWS];
    f32 input_scales[GROUPS][TILE_TOKENS];
    // The sum of each half's values.
    f32 input_sums[GROUPS][2][TILE_TOKENS];
    u32 uses[TILE_TOKENS], input_rows[TILE_TOKENS];
};

struct Work {
    const u8 *data;
    u32 first_row, tokens;
};

// By 16 rows, 16 tokens and 8 tokens.
typedef f32 Results[2][2][2][4];

DEVICE u32 wave_row(u32 m) { return wave_id() % 4 * 32 + m * 16; }
DEVICE u32 wave_token(u32 n) { return (wave_id() / 4 + 2 * n) * 16; }

DEVICE const u8 *row_of(const Matrix &matrix, const Work &work, u32 row) {
    return work.data + (u64)min_u32(work.first_row + row, matrix.rows - 1) * matrix.row_bytes;
}

template <class F> DEVICE void unpack_groups(const Matrix &matrix, const Work &work, u32 group, Tile &tile) {
    u32 slot = thread_id() % GROUPS;
#pragma unroll 1
    for (u32 turn = 0; turn < TILE_ROWS * GROUPS / THREADS; turn++) {
        u32 row = (turn * THREADS + thread_id()) / GROUPS;
        Group own = {};
        F::unpack(row_of(matrix, work, row), matrix.columns, group, own);
        Words halves[2];
#pragma unroll
        for (u32 i = 0; i < 8; i++)
            halves[i / 4].at[i % 4] = F::BIAS ? (own.codes[i] + (128 - F::BIAS) * ONES) ^ 128 * ONES : own.codes[i];
        store(&tile.weights[row][slot * 32], halves[0]);
        store(&tile.weights[row][slot * 32 + 16], halves[1]);
        tile.weight_scales[slot][row] = {{own.scale[0], own.scale[1], own.offset[0], own.offset[F::TWO_SCALES]}};
    }
}

// An integer sum that starts from these bits is, read as a float, MAGIC more than its value. No scale has so many
// digits that its product with MAGIC is rounded, so one multiply-add both converts and scales.
constexpr i32 MAGIC_BITS = 0x4b400000;
constexpr f32 MAGIC = 12582912.0f;

template <bool TWO_SCALES, bool OFFSETS>
DEVICE void multiply_group(const Tile &tile, u32 g, u32 tokens, Results &results) {
    Fragment left[2];
    Floats scales[2][2];
#pragma unroll
    for (u32 i = 0; i < 4; i++)
        scales[i / 2][i % 2] = tile.weight_scales[g][wave_row(i / 2) + i % 2 * 8 + lane_id() / 4];
#pragma unroll
    for (u32 m = 0; m < 2; m++) left[m] = load_fragment(&tile.weights[wave_row(m)][g * 32], STRIDE);
#pragma unroll
    for (u32 n = 0; n < 2; n++) {
        if (wave_token(n) >= tokens) break;
        Fragment right = load_fragment(&tile.input[wave_token(n)][g * 32], STRIDE);
#pragma unroll
        for (u32 turn = 0; turn < 4; turn++) {
            u32 part = turn / 2, m = turn % 2, token = wave_token(n) + part * 8 + lane_id() % 4 * 2;
            auto pair = [&](const f32 *values) { return load<Pack<f32, 2>>(values + token); };
#pragma unroll
            for (u32 half = 0; half < 1 + TWO_SCALES; half++) {
                i32 sums[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
                if (TWO_SCALES) multiply_half_bytes(left[m], right, part, half, sums);
                else multiply_bytes(left[m], right, part, sums);
#pragma unroll
                for (u32 i = 0; i < 4; i++) {
                    f32 scale = scales[m][i / 2].at[half], &result = results[m][n][part][i];
                    f32 value = mul_add(as_f32(sums[i]), scale, -MAGIC * scale);
                    result = mul_add(value, pair(tile.input_scales[g]).at[i % 2], result);
                    if (!OFFSETS) continue;
                    f32 sum = pair(tile.input_sums[g][half]).at[i % 2];
                    if (!TWO_SCALES) sum += pair(tile.input_sums[g][1]).at[i % 2];
                    result = mul_add(-scales[m][i / 2].at[2 + half], sum, result);
                }
            }
        }
    }
}

DEVICE void multiply_quantised(const TileArgs &a, const Matrix &matrix, const Work &work, Tile &tile,
                               Results &results) {
    u32 groups = matrix.columns / 32, token = thread_id() / GROUPS, slot = thread_id() % GROUPS;
#pragma unroll 1
    for (u32 first = 0; first < groups; first += GROUPS) {
        u32 group = min_u32(first + slot, groups - 1), input_row = tile.input_rows[token], kind = 0;
        GroupScale scale = a.input.scales[(u64)input_row * (a.input.width / 32) + group];
#pragma unroll
        for (u32 half = 0; half < 2; half++)
            copy_async(&tile.input[token][slot * 32 + half * 16],
                       (const u8 *)code_at(a.input, input_row, group * 32 + half * 16));
        with_any_format(matrix.format, [&](auto format) {
            typedef decltype(format) F;
            if constexpr (!F::FLOAT) unpack_groups<F>(matrix, work, group, tile), kind = 2 * F::TWO_SCALES + F::OFFSETS;
        });
        tile.input_scales[slot][token] = scale.scale;
        tile.input_sums[slot][0][token] = scale.scale * (f32)scale.low_sum;
        tile.input_sums[slot][1][token] = scale.scale * (f32)scale.high_sum;
        await_copies();
        barrier();
#pragma unroll 1
        for (u32 g = 0; g < min_u32(GROUPS, groups - first); g++) {
            if (kind == 0) multiply_group<false, false>(tile, g, work.tokens, results);
            else if (kind == 1) multiply_group<false, true>(tile, g, work.tokens, results);
            else if (kind == 2) multiply_group<true, false>(tile, g, work.tokens, results);
            else multiply_group<true, true>(tile, g, work.tokens, results);
        }
        barrier();
    }
}

// Eight values as f16, held within its range, or zeros unless `real`.
DEVICE void store_halves(u8 *to, const f32 (&values)[8], bool real) {
    Words packed = {};
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        packed.at[i / 2] |= (u32)to_half(max_f32(-max_f32(-values[i], -65504.0f), -65504.0f)) << i % 2 * 16;
    store(to, real ? packed : Words{});
}

DEVICE void multiply_unquantised(const TileArgs &a, const Matrix &matrix, const Work &work, Tile &tile,
                                 Results &results) {
    constexpr u32 LINES = THREADS / 8;
    u32 line = thread_id() / 8, slot = thread_id() % 8;
#pragma unroll 1
    for (u32 first = 0; first < matrix.columns; first += GROUPS * 16) {
        u32 column = min_u32(first + slot * 8, matrix.columns - 8);
        bool real = first + slot * 8 < matrix.columns;
        f32 values[TILE_TOKENS / LINES][8];
#pragma unroll
        for (u32 i = 0; i < TILE_TOKENS / LINES; i++)
            load_floats(a.input.values + (u64)tile.input_rows[i * LINES + line] * a.input.width + column, values[i]);
        with_float_format(matrix.format, [&](auto format) {
            constexpr u32 BATCH = sizeof(typename decltype(format)::Raw) > 16 ? 2 : TILE_ROWS / LINES;
#pragma unroll 1
            for (u32 row = line; row < TILE_ROWS; row += BATCH * LINES) {
                typename decltype(format)::Raw raw[BATCH];
#pragma unroll
                for (u32 i = 0; i < BATCH; i++)
                    raw[i] = format.fetch(row_of(matrix, work, row + i * LINES), matrix.columns, column);
#pragma unroll
                for (u32 i = 0; i < BATCH; i++) {
                    f32 weights[8];
                    format.unpack(raw[i], weights);
                    store_halves(&tile.weights[row + i * LINES][slot * 16], weights, real);
                }
            }
        });
#pragma unroll
        for (u32 i = 0; i < TILE_TOKENS / LINES; i++)
            store_halves(&tile.input[i * LINES + line][slot * 16], values[i], real);
        barrier();
#pragma unroll 1
        for (u32 g = 0; g < GROUPS && first + g * 16 < matrix.columns; g++) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                u32 n = i / 2, m = i % 2;
                if (wave_token(n) >= work.tokens || work.first_row + wave_row(0) >= matrix.rows) break;
                Fragment left = load_fragment(&tile.weights[wave_row(m)][g * 32], STRIDE);
                Fragment right = load_fragment(&tile.input[wave_token(n)][g * 32], STRIDE);
                multiply_floats(left, right, 0, results[m][n][0]);
                multiply_floats(left, right, 1, results[m][n][1]);
            }
        }
        barrier();
    }
}

RESIDENT_BLOCKS(multiply_tiles, 2, 2)
KERNEL(multiply_tiles, 256, TileArgs) {
    SHARED Tile tile;
    await_previous(a.link);
    u32 index = 0, first_block = 0;
    while (block_x() >= a.products[index].block_end) first_block = a.products[index++].block_end;
    const TileProduct &product = a.products[index];
    const Matrix &matrix = product.weights;
    TileJob job = {nullptr, block_y() * TILE_TOKENS, min_u32(TILE_TOKENS, a.tokens - block_y() * TILE_TOKENS)};
    if (a.jobs) job = a.jobs[block_y()];
    Work work = {(const u8 *)((u64)job.weights + (u64)matrix.data), (block_x() - first_block) * TILE_ROWS, job.count};
    u32 own_use = job.first + min_u32(thread_id(), job.count - 1);
    if (a.jobs) own_use = a.uses[own_use];
    if (thread_id() < TILE_TOKENS)
        tile.uses[thread_id()] = own_use, tile.input_rows[thread_id()] = own_use / a.uses_per_input;
    barrier();

    Results results = {};
    if (a.as_floats || is_float(matrix.format)) multiply_unquantised(a, matrix, work, tile, results);
    else multiply_quantised(a, matrix, work, tile, results);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        u32 n = i / 4, part = i / 2 % 2, token = wave_token(n) + part * 8 + lane_id() % 4 * 2 + i % 2;
        if (token >= work.tokens) continue;
        f32 *out = product.out + (u64)tile.uses[token] * product.out_stride;
#pragma unroll
        for (u32 j = 0; j < 4; j++) {
            u32 row = work.first_row + wave_row(j / 2) + j % 2 * 8 + lane_id() / 4;
            if (row < matrix.rows) out[row] = results[j / 2][n][part][j % 2 * 2 + i % 2] * product.scale;
        }
    }
}

// hidden = silu(gate) * up, in the gate's place and quantised. Grid x counts uses.
KERNEL(activate_experts, 128, ActivateArgs) {
    await_previous(a.link);
    u32 use = a.uses[block_x()];
    for (u32 column = thread_id() * 8; column - lane_id() * 8 < a.columns; column += 128 * 8) {
        u64 at = (u64)use * a.gate.width + min_u32(column, a.columns - 8);
        Floats halves[2];
        f32 values[8], up[8];
        load_floats(a.gate.values + at, values);
        load_floats(a.up + at, up);
#pragma unroll
        for (u32 i = 0; i < 8; i++) halves[i / 4].at[i % 4] = values[i] = silu(values[i]) * up[i];
        if (a.gate.codes) write_eight_codes(a.gate, use, column, values, column < a.columns);
        else if (column < a.columns) store(a.gate.values + at, halves[0]), store(a.gate.values + at + 4, halves[1]);
    }
}
