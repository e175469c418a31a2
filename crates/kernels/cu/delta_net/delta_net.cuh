// What the delta net's decode and prefill kernels share. Smaller heads are padded with zeros to 128 by 128.
//
// A head's state is stored as [8][128][4] runs of four floats: run q of column c is at [q / 4][c][q % 4].
#pragma once
#include "common.cuh"

// Offsets, in floats, in a token's log entry. Its key comes first.
constexpr u32 LOG_CORRECTION = DELTA_HEAD, LOG_DECAY = 2 * DELTA_HEAD;

DEVICE f32 softplus(f32 x) {
    f32 power = exp_f32(x);
    // Below this, adding 1 would round away most of the digits.
    if (power < 0.01f) return power * (1.0f - power * (0.5f - power * (1.0f / 3.0f)));
    return x > 20.0f ? x : log_f32(1.0f + power);
}

DEVICE u32 key_head_of(const DeltaNetArgs &a, u32 head) {
    return a.head_group ? head / a.head_group : head % a.key_heads;
}

// A token's log(decay), where decay is the factor on the old state, and its beta, the strength of its update.
DEVICE Pack<f32, 2> log_decay_and_beta(const DeltaNetArgs &a, u32 row, u32 head) {
    u32 at = row * a.value_heads + head;
    if (a.head_group) at = 2 * at - head % a.head_group;
    f32 rate = a.decay_rate[head], step = a.alpha[at + a.head_group] + a.step_bias[head], beta = a.beta[at];
    return {{rate * softplus(step), sigmoid(beta)}};
}

DEVICE Pack<f32, 2> decay_and_beta(const DeltaNetArgs &a, u32 row, u32 head) {
    Pack<f32, 2> rates = log_decay_and_beta(a, row, head);
    return {{exp_f32(rates.at[0]), rates.at[1]}};
}

DEVICE f32 output_gate(const DeltaNetArgs &a, f32 gate) { return a.silu_gate ? silu(gate) : sigmoid(gate); }

// Sixteen lanes share four columns of the state. Lane l of them has the runs l and l + 16 of each.
typedef Floats State[4][2];

DEVICE void load_runs(const f32 *head, Floats (&runs)[2]) {
#pragma unroll
    for (u32 h = 0; h < 2; h++) runs[h] = load<Floats>(head + (h * 16 + thread_id() % 16) * 4);
}

DEVICE f32 partial_dot(const Floats (&x)[2], const Floats (&y)[2]) {
    f32 sum = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) sum = mul_add(x[i / 4].at[i % 4], y[i / 4].at[i % 4], sum);
    return sum;
}

DEVICE void advance(Floats (&column)[2], f32 decay, const Floats (&key)[2], f32 correction) {
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        column[i / 4].at[i % 4] = mul_add(key[i / 4].at[i % 4], correction, column[i / 4].at[i % 4] * decay);
}

DEVICE Floats &stored_run(const DeltaNetArgs &a, u32 slot, u32 column, u32 half) {
    u32 run = half * 16 + thread_id() % 16;
    return ((Floats *)a.state)[(u64)slot * DELTA_HEAD * DELTA_HEAD / 4 + (run / 4 * DELTA_HEAD + column) * 4 + run % 4];
}

// `slot` counts the heads of all sequences, and `column` is the first of the four.
DEVICE void read_state(const DeltaNetArgs &a, const SpanInfo &span, u32 slot, u32 column, State &state) {
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        state[i / 2][i % 2] = span.position ? stored_run(a, slot, column + i / 2, i % 2) : Floats{};
}

DEVICE void write_state(const DeltaNetArgs &a, u32 slot, u32 column, const State &state) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) stored_run(a, slot, column + i / 2, i % 2) = state[i / 2][i % 2];
}

DEVICE void replay(const f32 *log, u32 tokens, u32 column, State &state) {
#pragma unroll 1
    for (const f32 *entry = log; entry < log + tokens * DELTA_LOG_FLOATS; entry += DELTA_LOG_FLOATS) {
        Floats key[2], corrections = load<Floats>(entry + LOG_CORRECTION + column);
        load_runs(entry, key);
#pragma unroll
        for (u32 c = 0; c < 4; c++) advance(state[c], entry[LOG_DECAY], key, corrections.at[c]);
    }
}

// One step of the recurrence. Replaces the four `values` by their corrections. Lane l returns column l / 4's output.
DEVICE f32 recur(State &state, const f32 *query_head, const f32 *key_head, Floats &values, f32 decay, f32 beta) {
    Floats key[2], query[2];
    load_runs(key_head, key);
    load_runs(query_head, query);
    f32 sums[4];
#pragma unroll
    for (u32 c = 0; c < 4; c++) sums[c] = partial_dot(state[c], key);
#pragma unroll
    for (u32 i = 0; i < 16; i++) sums[i % 4] += exchange(sums[i % 4], 1 << i / 4);
#pragma unroll
    for (u32 c = 0; c < 4; c++) {
        values.at[c] = beta * (values.at[c] - decay * sums[c]);
        advance(state[c], decay, key, values.at[c]);
        sums[c] = partial_dot(state[c], query);
    }
    bool upper = thread_id() & 8, odd = thread_id() & 4;
#pragma unroll
    for (u32 c = 0; c < 2; c++) sums[c] = (upper ? sums[c + 2] : sums[c]) + exchange(upper ? sums[c] : sums[c + 2], 8);
    return wave_sum<4>((odd ? sums[1] : sums[0]) + exchange(odd ? sums[0] : sums[1], 4));
}
