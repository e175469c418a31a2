// The delta net's recurrence for prefill, as matmuls over chunks of 16 tokens. The state is f32, and multiplied as f16.
//
// With G the running sum of a chunk's log decays, M[i][j] = exp(G[i] - G[j]) for j <= i, and S the state before it:
//   corrections D = T (V - exp(G) K S),  where T = M * (1 / beta + the part of K K' under the diagonal)^-1
//   outputs     O = exp(G) Q S + P D,    where P = M * Q K'
//   state       S = exp(G[last]) S + K' (exp(G[last] - G) D)
#pragma once
#include "delta_net.cuh"
#include "fragments.cuh"

constexpr u32 HEAD_STRIDE = DELTA_HEAD * 2 + 16, HEAD_STEPS = DELTA_HEAD / 16;

// `solve_chunks`' output for one token of one value head: its rows of T and P. The size also avoids bank conflicts.
struct Solved {
    Words t[2], p[2];
    // The decay from the chunk's start to the token, from there to the end, and over the whole chunk.
    f32 decay_before, decay_after, decay, unused;
};
static_assert(sizeof(Solved) == DELTA_SOLVED_BYTES, "the host sizes the buffer");

DEVICE u32 all_heads(const DeltaNetArgs &a) { return 2 * a.key_heads + a.value_heads; }
DEVICE u16 *mixed_head(const DeltaNetArgs &a, u32 row, u32 head) {
    return a.mixed + ((u64)row * all_heads(a) + head) * DELTA_HEAD;
}
DEVICE Solved *solved_of(const DeltaNetArgs &a, u32 row, u32 head) {
    return (Solved *)a.solved + (u64)row * a.value_heads + head;
}

// Computes T and P, which do not depend on S, so all chunks run in parallel. A wave takes a chunk of one key head; each
// half-wave inverts for one value head at a time by substitution, with a lane for each token.
// Grid: x groups of four key heads, y chunks, z spans.
DEVICE void solve_chunks(const DeltaNetArgs &a) {
    SHARED u8 all_staged[4][2][DELTA_CHUNK][HEAD_STRIDE];
    SHARED f32 all_products[4][2][DELTA_CHUNK][20], all_rates[4][2][32];
    await_previous(a.link);
    SpanInfo span = a.step->spans[block_z()];
    u32 key_head = block_x() * 4 + wave_id(), first = block_y() * DELTA_CHUNK;
    if (key_head >= a.key_heads || first >= span.rows) return;
    u32 count = min_u32(DELTA_CHUNK, span.rows - first), first_row = span.first_row + first;
    u32 own = lane_id() % 16, side = lane_id() / 16, row = first_row + min_u32(own, count - 1);
    auto &staged = all_staged[wave_id()];
    auto &products = all_products[wave_id()];
    f32 *betas = all_rates[wave_id()][0] + side * 16, *sums = all_rates[wave_id()][1] + side * 16;
#pragma unroll 4
    for (u32 t = 0; t < DELTA_CHUNK; t++) {
        const u16 *head = mixed_head(a, first_row + min_u32(t, count - 1), side * a.key_heads + key_head);
        copy_async(&staged[side][t][own * 16], (const u8 *)head + own * 16);
    }
    await_copies();
    wave_barrier();

    // Q K' and K K'.
    Sums<f32> both[2] = {};
#pragma unroll 2
    for (u32 step = 0; step < HEAD_STEPS; step++) {
        Right keys = load_right(&staged[1][0][step * 32], HEAD_STRIDE);
#pragma unroll
        for (u32 k = 0; k < 2; k++) multiply_halves(load_left(&staged[k][0][step * 32], HEAD_STRIDE), keys, both[k]);
    }
#pragma unroll
    for (u32 k = 0; k < 2; k++)
        each_result([&](u32 i, u32 j) { products[k][left_row(i)][right_row(j)] = both[k].at[i][j]; });

    // The key head's value heads are `apart` from one another, and before `end`.
    u32 apart = a.head_group ? 1 : a.key_heads, end = a.head_group ? (key_head + 1) * a.head_group : a.value_heads;
#pragma unroll 1
    for (u32 pair = a.head_group ? key_head * a.head_group : key_head; pair < end; pair += 2 * apart) {
        u32 head = pair + side * apart;
        Pack<f32, 2> rates = log_decay_and_beta(a, row, min_u32(head, a.value_heads - 1));
        f32 sum = own < count ? rates.at[0] : 0.0f;
#pragma unroll
        for (u32 step = 1; step < DELTA_CHUNK; step *= 2) {
            f32 lower = as_f32(shuffle(as_u32(sum), (lane_id() - step) & 31));
            if (own >= step) sum += lower;
        }
        betas[own] = rates.at[1], sums[own] = sum;
        wave_barrier();
        f32 t[2][8], p[2][8];
#pragma unroll
        for (u32 j = DELTA_CHUNK - 1; j < DELTA_CHUNK; j--) {
            f32 rest = j == own;
#pragma unroll
            for (u32 m = j + 1; m < DELTA_CHUNK; m++) rest = mul_add(-t[m / 8][m % 8], products[1][j][m], rest);
            t[j / 8][j % 8] = betas[j] * rest;
        }
#pragma unroll
        for (u32 j = 0; j < DELTA_CHUNK; j++) {
            f32 kept = j <= own ? exp_f32(sum - sums[j]) : 0.0f;
            t[j / 8][j % 8] *= kept, p[j / 8][j % 8] = kept * products[0][own][j];
        }
        f32 whole = sums[DELTA_CHUNK - 1];
        if (own < count && head < end)
            *solved_of(a, row, head) = {{pack_eight(t[0]), pack_eight(t[1])}, {pack_eight(p[0]), pack_eight(p[1])},
                                        exp_f32(sum), exp_f32(whole - sum), exp_f32(whole), 0};
        wave_barrier();
    }
}

constexpr u32 CHUNK_COLUMNS = 64;

struct Chunk {
    u8 queries[DELTA_CHUNK][HEAD_STRIDE], keys[DELTA_CHUNK][HEAD_STRIDE];
    u16 values[DELTA_CHUNK][CHUNK_COLUMNS + 8];
    Solved solved[DELTA_CHUNK];
};

// Calls `take(to, from)` for each 16 bytes of a chunk that this thread stages. `row` is that of its own token.
template <class Take> DEVICE void each_piece(const DeltaNetArgs &a, u32 row, Chunk &chunk, Take take) {
    u32 head = block_x() / 2, key_head = key_head_of(a, head), t = thread_id() / 8, at = thread_id() % 8 * 16;
#pragma unroll
    for (u32 own = at; own < at + 256; own += 128) {
        take(chunk.queries[t] + own, (const u8 *)mixed_head(a, row, key_head) + own);
        take(chunk.keys[t] + own, (const u8 *)mixed_head(a, row, a.key_heads + key_head) + own);
    }
    const u16 *values = mixed_head(a, row, 2 * a.key_heads + head) + block_x() % 2 * CHUNK_COLUMNS;
    take((u8 *)chunk.values[t] + at, (const u8 *)values + at);
    if (at < sizeof(Solved)) take((u8 *)&chunk.solved[t] + at, (const u8 *)solved_of(a, row, head) + at);
}

// Tokens past the span's end are zeros, which change nothing.
DEVICE void request_chunk(const DeltaNetArgs &a, const SpanInfo &span, u32 first, Chunk &chunk) {
    constexpr u32 AHEAD = 4 * DELTA_CHUNK;
    u32 token = first + thread_id() / 8, row = span.first_row + token;
    if (token < span.rows) each_piece(a, row, chunk, [](u8 *to, const u8 *from) { copy_async(to, from); });
    else each_piece(a, span.first_row, chunk, [](u8 *to, const u8 *) { store(to, Words{}); });
    if (token + AHEAD < span.rows && thread_id() % 4 == 0)
        each_piece(a, row + AHEAD, chunk, [](u8 *, const u8 *from) { prefetch(from, 1, 0, 1); });
}

// Computes D, O and S chunk after chunk, double buffered. Columns of S are independent, so a wave keeps 16 in
// registers, as left rows. O goes to `out` unnormalised. Bound by the latency of this serial chain.
// Grid: x halves of value heads, y spans.
DEVICE void recur_chunks(const DeltaNetArgs &a) {
    SHARED Chunk chunks[2];
    await_previous(a.link);
    SpanInfo span = a.step->spans[block_y()];
    u32 head = block_x() / 2, column = block_x() % 2 * CHUNK_COLUMNS + wave_id() * 16;
    if (block_x() % 2 * CHUNK_COLUMNS >= a.value_size) return;
    request_chunk(a, span, 0, chunks[0]);
    f32 *stored = a.state + (u64)(span.sequence * a.value_heads + head) * DELTA_HEAD * DELTA_HEAD;
    auto kept = [&](u32 step, u32 i, u32 j) -> f32 & {
        return stored[(step * DELTA_HEAD + column + left_row(i)) * 16 + right_row(j)];
    };
    Sums<f32> state[HEAD_STEPS];
#pragma unroll
    for (u32 step = 0; step < HEAD_STEPS; step++)
        each_result([&](u32 i, u32 j) { state[step].at[i][j] = kept(step, i, j); });

#pragma unroll 1
    for (u32 first = 0, stage = 0; first < span.rows; first += DELTA_CHUNK, stage ^= 1) {
        await_copies();
        barrier();
        if (first + DELTA_CHUNK < span.rows) request_chunk(a, span, first + DELTA_CHUNK, chunks[stage ^ 1]);
        if (column >= a.value_size) continue;
        const Chunk &chunk = chunks[stage];
        auto solved = [&](u32 j) -> const Solved & { return chunk.solved[right_row(j)]; };
        Sums<f32> known = {}, outputs = {}, corrections = {};
#pragma unroll
        for (u32 step = 0; step < HEAD_STEPS; step++) {
            Left own = as_left(state[step]);
            multiply_halves(own, load_right(&chunk.keys[0][step * 32], HEAD_STRIDE), known);
            multiply_halves(own, load_right(&chunk.queries[0][step * 32], HEAD_STRIDE), outputs);
        }
        each_result([&](u32 i, u32 j) {
            f32 value = from_half(chunk.values[right_row(j)][wave_id() * 16 + left_row(i)]);
            known.at[i][j] = mul_add(-solved(j).decay_before, known.at[i][j], value);
            outputs.at[i][j] *= solved(j).decay_before;
        });
        multiply_halves(as_left(known), load_right((const u8 *)chunk.solved[0].t, sizeof(Solved)), corrections);
        multiply_halves(as_left(corrections), load_right((const u8 *)chunk.solved[0].p, sizeof(Solved)), outputs);
        each_result([&](u32 i, u32 j) { corrections.at[i][j] *= solved(j).decay_after; });
        Left decayed = as_left(corrections);
#pragma unroll
        for (u32 step = 0; step < HEAD_STEPS; step++) {
            each_result([&](u32 i, u32 j) { state[step].at[i][j] *= chunk.solved[0].decay; });
            multiply_halves(decayed, load_transposed(&chunk.keys[0][step * 32], HEAD_STRIDE), state[step]);
        }
        f32 *out = a.out.values + (u64)(span.first_row + first) * a.out.width + head * a.value_size + column;
        each_result([&](u32 i, u32 j) {
            if (first + right_row(j) < span.rows && column + left_row(i) < a.value_size)
                out[right_row(j) * a.out.width + left_row(i)] = outputs.at[i][j];
        });
    }
#pragma unroll
    for (u32 step = 0; step < HEAD_STEPS; step++)
        each_result([&](u32 i, u32 j) { kept(step, i, j) = state[step].at[i][j]; });
}
