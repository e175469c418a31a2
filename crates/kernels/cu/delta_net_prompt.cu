// The gated delta net for prompts. Only the recurrence runs token by token; what comes before and after it does not.
#include "delta_net.cuh"

DEVICE u32 all_heads(const DeltaNetArgs &a) { return 2 * a.key_heads + a.value_heads; }
DEVICE f32 *mixed_head(const DeltaNetArgs &a, u32 row, u32 head) {
    return a.mixed + ((u64)row * all_heads(a) + head) * DELTA_HEAD;
}

// A wave convolves a head, and normalises it if it is a query or a key. Grid: x eights of heads, y rows.
KERNEL(delta_net_convolve, 256, DeltaNetArgs) {
    await_previous(a.link);
    u32 head = block_x() * 8 + wave_id(), row = block_y(), keys = 2 * a.key_heads;
    if (head >= all_heads(a)) return;
    u32 size = head < keys ? a.key_size : a.value_size, width = keys * a.key_size + a.value_heads * a.value_size;
    u32 first = head < keys ? head * size : keys * a.key_size + (head - keys) * size;
    RowInfo info = a.rows[row];
    f32 values[4] = {}, squares = 0;
#pragma unroll 4
    for (u32 back = 0; back < min_u32(a.taps, info.position + 1); back++) {
        const f32 *from = earlier_row(a.qkv, a.history, info, row, back, width);
#pragma unroll
        for (u32 k = 0; k < 4; k++) {
            u32 channel = first + min_u32(k * 32 + lane_id(), size - 1);
            values[k] = mul_add(a.conv[(channel + 1) * a.taps - 1 - back], from[channel], values[k]);
        }
    }
#pragma unroll
    for (u32 k = 0; k < 4; k++) {
        values[k] = k * 32 + lane_id() < size ? silu(values[k]) : 0.0f;
        squares = mul_add(values[k], values[k], squares);
    }
    f32 factor = head < keys ? rsqrt_f32(wave_sum(squares) + a.epsilon) : 1.0f;
    if (head < a.key_heads) factor *= rsqrt_f32((f32)size);
#pragma unroll
    for (u32 k = 0; k < 4; k++) mixed_head(a, row, head)[k * 32 + lane_id()] = values[k] * factor;
    if (head >= keys && lane_id() == 0)
        store(a.rates + ((u64)row * a.value_heads + head - keys) * 4, decay_and_beta(a, row, head - keys));
}

constexpr u32 TOKENS = 8, COLUMNS = 32;

struct Token {
    f32 query[DELTA_HEAD], key[DELTA_HEAD], value[COLUMNS], rates[4];
};

DEVICE void request_tokens(const DeltaNetArgs &a, u32 first_row, u32 count, Token *tokens) {
    u32 head = block_x() / 4, t = thread_id() / 16, lane = thread_id() % 16, row = first_row + t;
    if (t >= count) return;
    auto copy = [&](f32 *to, const f32 *from, u32 run) {
        copy_async((u8 *)(to + run * 4), (const u8 *)(from + run * 4));
    };
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        copy(tokens[t].query, mixed_head(a, row, head % a.key_heads), h * 16 + lane);
        copy(tokens[t].key, mixed_head(a, row, a.key_heads + head % a.key_heads), h * 16 + lane);
    }
    if (lane < 8) copy(tokens[t].value, mixed_head(a, row, 2 * a.key_heads + head) + block_x() % 4 * COLUMNS, lane);
    if (lane == 8) copy(tokens[t].rates, a.rates + ((u64)row * a.value_heads + head) * 4, 0);
}

// Columns are independent, so a block takes a quarter of a head's. The results are left in `out` unnormalised.
// Grid: x quarters of value heads, y spans.
KERNEL(delta_net_recur, 128, DeltaNetArgs) {
    SHARED Token tokens[2][TOKENS];
    await_previous(a.link);
    SpanInfo span = a.step->spans[block_y()];
    u32 head = block_x() / 4, slot = span.sequence * a.value_heads + head, lane = thread_id() % 16;
    u32 own = thread_id() / 16 * 4, column = block_x() % 4 * COLUMNS + own;
    request_tokens(a, span.first_row, span.rows, tokens[0]);
    State state;
    read_state(a, span, slot, column, state);
    replay(a.log + (u64)slot * WINDOW * DELTA_LOG_FLOATS, span.replay, column, state);

    f32 *out = a.out.values + (u64)span.first_row * a.out.width + head * a.value_size + column + lane / 4;
    for (u32 first = 0, turn = 0; first < span.rows; first += TOKENS, turn ^= 1) {
        await_copies();
        barrier();
        if (first + TOKENS < span.rows)
            request_tokens(a, span.first_row + first + TOKENS, span.rows - first - TOKENS, tokens[turn ^ 1]);
        for (u32 t = 0; t < min_u32(TOKENS, span.rows - first); t++, out += a.out.width) {
            const Token &token = tokens[turn][t];
            Floats values = load<Floats>(token.value + own);
            f32 output = recur(state, token.query, token.key, values, token.rates[0], token.rates[1]);
            if (lane % 4 == 0 && column + lane / 4 < a.value_size) *out = output;
        }
    }
    write_state(a, slot, column, state);
}

// A wave normalises and gates a head of `out`. Grid: x eights of value heads, y rows.
KERNEL(delta_net_finish, 256, DeltaNetArgs) {
    await_previous(a.link);
    u32 head = block_x() * 8 + wave_id(), row = block_y(), size = a.value_size;
    if (head >= a.value_heads) return;
    f32 values[4], factors[4], squares = 0;
#pragma unroll
    for (u32 k = 0; k < 4; k++) {
        u32 i = min_u32(k * 32 + lane_id(), size - 1);
        u64 at = (u64)row * a.out.width + head * size + i;
        values[k] = k * 32 + lane_id() < size ? a.out.values[at] : 0.0f;
        factors[k] = a.norm[i] * output_gate(a, a.gate[at]);
        squares = mul_add(values[k], values[k], squares);
    }
    f32 factor = rms_factor(wave_sum(squares), size, a.epsilon);
#pragma unroll
    for (u32 k = 0; k < 4; k++) {
        u32 i = k * 32 + lane_id();
        if (k * 32 < size) write_activation(a.out, row, head * size + i, values[k] * factor * factors[k], i < size);
    }
}
