// GEMM of quantised weights with 8-bit activations. A block of four waves multiplies tiles of 128 rows by the tokens of
// one job. Each wave holds a run of its own 32 rows in registers (gemm_weights.cuh, gemm_held.cuh), and all read the
// tokens' runs, which pass through shared memory 64 tokens at a time, double buffered. Fragments of tokens that the job
// lacks are skipped. Bound by instruction issue: the scaling, and with few tokens the unpacking.
#pragma once
#include "gemm_weights.cuh"

constexpr u32 STAGE_TOKENS = 64, STAGES = 2;

struct Staged {
    u8 runs[2][STAGE_TOKENS][RUN_BYTES];
    u8 lines[TILE_ROWS / 32][WAVE_BYTES];
    Uses uses;
};

// One allocation of shared memory, however many scalings a kernel instantiates.
DEVICE Staged &staged_memory() {
    SHARED Staged staged;
    return staged;
}

// Starts the copy of a run of a stage's tokens. A wave copies 16 of them, with eight lanes to each.
DEVICE void request_runs(const Activations &input, Staged &staged, u32 slot, u32 tokens, u32 stage, u32 run) {
    u32 first = stage * STAGE_TOKENS + wave_id() * 16, token = lane_id() / 8 * 4, own = lane_id() % 8 * 16;
    if (first >= tokens) return;
    u8 (*to)[RUN_BYTES] = &staged.runs[slot][wave_id() * 16 + token];
    Words rows = load<Words>(&staged.uses.input_rows[first + token]);
    u32 row = staged.uses.input_rows[first + token + lane_id() % 4], runs = div_ceil(input.width, RUN_VALUES);
    const u8 *quants = opaque((const u8 *)input.quants + (run * RUN_VALUES + own));
#pragma unroll
    for (u32 i = 0; i < 4; i++) copy_async(to[i] + own, quants + (u64)rows.at[i] * input.width);
    copy_async(to[lane_id() % 4] + RUN_VALUES, (const u8 *)((const RunScale *)input.scales + (row * runs + run)));
}

// A wave's results, for each 16 tokens and each 16 lines.
typedef Sums<f32> WaveResults[JOB_TOKENS / 16][2];

DEVICE void write_rows(const GemmArgs &a, const GemmMatmul &matmul, u32 first_row, const Uses &uses, u32 tokens,
                       const WaveResults &results) {
    u32 row = first_row + left_row(0) * OWN_ROWS, rows = matmul.weights.rows, stride = matmul.out_stride;
    auto each_token = [&](f32 scale, auto write) {
#pragma unroll
        for (u32 n = 0; n < JOB_TOKENS / 16; n++) {
            if (n * 16 >= tokens) break;
#pragma unroll
            for (u32 j = 0; j < RIGHTS; j++) {
                Pack<f32, OWN_ROWS> values;
#pragma unroll
                for (u32 own = 0; own < OWN_ROWS; own++)
                    values.at[own] = results[n][own / LEFTS].at[own % LEFTS][j] * scale;
                // Slots past the job's end write its last use again.
                write((u64)uses.output_rows[n * 16 + right_row(j)] * stride, values);
            }
        }
    };
    if (row >= rows) return;
    if (a.bf16_outputs) {
        u16 *out = (u16 *)matmul.out + row;
        each_token(1.0f, [&](u64 at, const Pack<f32, OWN_ROWS> &values) { store(out + at, pack_bf16(values)); });
    } else if ((stride | rows) % OWN_ROWS == 0) {
        f32 *out = matmul.out + row;
        each_token(matmul.scale, [&](u64 at, const Pack<f32, OWN_ROWS> &values) { store(out + at, values); });
    } else {
        f32 *out = matmul.out + row;
        each_token(matmul.scale, [&](u64 at, const Pack<f32, OWN_ROWS> &values) {
#pragma unroll
            for (u32 own = 0; own < OWN_ROWS; own++)
                if (row + own < rows) out[at + own] = values.at[own];
        });
    }
}

// The tile's first run of weights has been requested, and that of the tokens, to `slot`. With `more`, it leaves the
// same for the next tile.
template <class Source>
DEVICE void multiply_tile(const Activations &input, const Source &source, u32 first_row, u32 runs, u32 tokens,
                          bool more, u32 &slot, WaveResults &results) {
    Staged &staged = staged_memory();
    u8 *lines = staged.lines[wave_id()];
#pragma unroll 1
    for (u32 run = 0, pass = 0; pass < Source::PASSES;) {
        u32 next_run = run + 1 < runs ? run + 1 : 0, next_pass = pass + !next_run;
        bool ends = next_pass == Source::PASSES;
        typename Source::Holder held;
#pragma unroll
        for (u32 stage = 0; stage < STAGES; stage++) {
            if (stage && tokens <= stage * STAGE_TOKENS) break;
            bool last = stage + 1 == STAGES || tokens <= (stage + 1) * STAGE_TOKENS;
            // A source with no room of its own borrows the wave's part of the free slot.
            bool takes = stage == 0 || HELD < RUN_GROUPS, lends = takes && !Source::HAS_ROOM;
            const u8 *own_runs = staged.runs[slot][0];
            slot ^= 1;
            auto request_next = [&] {
                request_runs(input, staged, slot, tokens, last ? 0 : stage + 1, last ? next_run : run);
            };
            await_copies();
            barrier();
            if (!lends) request_next();
#pragma unroll 1
            for (u32 group = 0; group < RUN_GROUPS; group += HELD) {
                if (takes) source.take(held, lines, staged.runs[slot][wave_id() * 16], run * RUN_GROUPS + group, pass);
                if (group + HELD == RUN_GROUPS) {
                    if (lends) request_next();
                    if ((HELD < RUN_GROUPS ? last : stage == 0) && (more || !ends))
                        source.request(lines, first_row + ends * TILE_ROWS, next_run);
                }
#pragma unroll
                for (u32 n = 0; n < STAGE_TOKENS; n += 16) {
                    u32 token = stage * STAGE_TOKENS + n;
                    if (token >= JOB_TOKENS || (n && token >= tokens)) break;
                    held.multiply(own_runs + n * RUN_BYTES, group, results[token / 16]);
                }
            }
        }
        run = next_run, pass = next_pass;
    }
}

// For matrices whose formats all have this scaling. Grid: y parts of rows through them all; x and then z jobs.
template <Scaling OWN> DEVICE void multiply_quantised(const GemmArgs &a) {
    Staged &staged = staged_memory();
    await_previous(a.link);
    u32 index = block_z() * grid_x() + block_x();
    if (!a.jobs && index * JOB_TOKENS >= a.tokens) return;
    GemmJob job = job_of(a, index, JOB_TOKENS);
    Place place = place_of(a, block_y());
    const GemmMatmul &matmul = a.matmuls[place.matmul];
    // With two scales, no registers are left for a loop over tiles.
    constexpr bool LOOPS = OWN < Scaling::TwoScales;
    u32 tile = place.part * a.part_tiles, end = min_u32(tile + a.part_tiles, div_ceil(matmul.weights.rows, TILE_ROWS));
    u32 runs = div_ceil(matmul.weights.columns, RUN_VALUES), slot = 0;
    auto first_row = [&] { return tile * TILE_ROWS + wave_id() * 32; };
    with_source<OWN>(a, matmul, job, [&](auto source) { source.request(staged.lines[wave_id()], first_row(), 0); });
    list_uses(a, job, staged.uses);
    request_runs(a.input, staged, slot, job.count, 0, 0);
#pragma unroll 1
    for (bool more = true; more; tile++) {
        more = LOOPS && tile + 1 < end;
        WaveResults results = {};
        with_source<OWN>(a, matmul, job, [&](auto source) {
            multiply_tile(a.input, source, first_row(), runs, job.count, more, slot, results);
        });
        write_rows(a, matmul, first_row(), staged.uses, job.count, results);
    }
    await_copies();
}
