// The gated delta net: convolution, recurrence, norm and gate. A block takes one value head of one span and holds its
// state in registers, four lanes to a column. Smaller heads are padded with zeros to 128 by 128.
//
// A window leaves the state unwritten and logs each token's decay, key and correction. The sequence's next step first
// replays the tokens that were kept, so any prefix of a window can be kept, and the state is still read once and
// written once a step.
#include "common.cuh"

constexpr u32 THREADS = 512, QUERY = 0, KEY = 1, VALUE = 2;
// Floats into a token's log entry; its key comes first.
constexpr u32 LOG_CORRECTION = DELTA_HEAD, LOG_DECAY = 2 * DELTA_HEAD;

struct Tile {
    f32 inputs[WINDOW][3][DELTA_HEAD];
    f32 outputs[WINDOW][DELTA_HEAD];
    f32 log[WINDOW][DELTA_LOG_FLOATS];
    f32 decay[WINDOW];
    f32 beta[WINDOW];
};

// This thread's share of a key or query: four values out of every sixteen.
DEVICE Floats key_slice(const f32 *key, u32 i) { return load<Floats>(key + 16 * i + thread_id() % 4 * 4); }

DEVICE f32 state_dot(const Floats (&state)[8], const f32 *key) {
    f32 sums[4] = {};
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        Floats slice = key_slice(key, i);
#pragma unroll
        for (u32 j = 0; j < 4; j++) sums[j] = mul_add(state[i].at[j], slice.at[j], sums[j]);
    }
    return wave_sum<4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

DEVICE void advance(Floats (&state)[8], f32 decay, const f32 *key, f32 correction) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        Floats slice = key_slice(key, i);
#pragma unroll
        for (u32 j = 0; j < 4; j++) state[i].at[j] = mul_add(slice.at[j], correction, state[i].at[j] * decay);
    }
}

DEVICE void write_state(Floats *memory, const Floats (&state)[8]) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) memory[i * THREADS] = state[i];
}

DEVICE f32 softplus(f32 x) {
    f32 power = exp_f32(x);
    // Below this, adding 1 would round away most of the digits.
    if (power < 0.01f) return power * (1.0f - power * (0.5f - power * (1.0f / 3.0f)));
    return x > 20.0f ? x : log_f32(1.0f + power);
}

// A thread for each channel of the head's query, key and value.
DEVICE void convolve(const DeltaNetArgs &a, const SpanInfo &span, u32 first, u32 count, Tile &tile) {
    u32 kind = thread_id() / DELTA_HEAD, i = thread_id() % DELTA_HEAD, head = block_x();
    u32 key_width = a.key_heads * a.key_size, width = 2 * key_width + a.value_heads * a.value_size;
    if (i >= (kind == VALUE ? a.value_size : a.key_size)) {
        for (u32 t = 0; t < count; t++) tile.inputs[t][kind][i] = 0;
        return;
    }
    u32 channel = kind * key_width + (kind == VALUE ? head * a.value_size : head % a.key_heads * a.key_size) + i;
    u32 row = span.first_row + first;
    RowInfo info = {span.sequence, span.position + first, span.position, 0};
    // Both are by distance back from the current token.
    f32 taps[MAX_TAPS], recent[MAX_TAPS], inputs[WINDOW];
#pragma unroll
    for (u32 back = 0; back < MAX_TAPS; back++) {
        taps[back] = back < a.taps ? a.conv[(channel + 1) * a.taps - 1 - back] : 0.0f;
        recent[back] = back && back < a.taps ? earlier(a.qkv, a.history, info, row, back, width, channel) : 0.0f;
    }
#pragma unroll
    for (u32 t = 0; t < WINDOW; t++) inputs[t] = t < count ? a.qkv[(u64)(row + t) * width + channel] : 0.0f;
#pragma unroll
    for (u32 t = 0; t < WINDOW; t++) {
        if (t >= count) break;
        recent[0] = inputs[t];
        tile.inputs[t][kind][i] = silu(dot8(taps, recent, 0));
#pragma unroll
        for (u32 back = MAX_TAPS - 1; back; back--) recent[back] = recent[back - 1];
        // The history is a window longer than the taps reach, so this overwrites nothing that another block reads.
        if (a.window && (kind == VALUE || head < a.key_heads))
            history_row(a.history, span.sequence, info.position + t, width)[channel] = inputs[t];
    }
}

// A wave for each token's query and key.
DEVICE void normalise(const DeltaNetArgs &a, u32 count, Tile &tile) {
    if (wave_id() / 2 >= count) return;
    f32 *head = tile.inputs[wave_id() / 2][wave_id() % 2] + lane_id() * 4, squares = 0;
    Floats values = load<Floats>(head);
#pragma unroll
    for (u32 j = 0; j < 4; j++) squares = mul_add(values.at[j], values.at[j], squares);
    f32 factor = rsqrt_f32(wave_sum(squares) + a.epsilon) * (wave_id() % 2 == QUERY ? rsqrt_f32((f32)a.key_size) : 1.0f);
#pragma unroll
    for (u32 j = 0; j < 4; j++) values.at[j] *= factor;
    store(head, values);
}

// Grid: x value heads, y spans.
KERNEL(delta_net, 512, DeltaNetArgs) {
    SHARED Tile tile;
    SpanInfo span = a.step->spans[block_y()];
    u32 head = block_x(), column = thread_id() / 4, slot = span.sequence * a.value_heads + head;
    Floats *memory = (Floats *)(a.state + (u64)slot * DELTA_HEAD * DELTA_HEAD) + thread_id(), state[8];
    f32 *log = a.log + (u64)slot * WINDOW * DELTA_LOG_FLOATS;
#pragma unroll
    for (u32 i = 0; i < 8; i++) state[i] = span.position ? memory[i * THREADS] : Floats{};
    if (thread_id() >= 3 * DELTA_HEAD)
        for (u32 i = thread_id() % DELTA_HEAD * 4; i < span.replay * DELTA_LOG_FLOATS; i += DELTA_HEAD * 4)
            store(tile.log[0] + i, load<Floats>(log + i));

    for (u32 first = 0; first < span.rows; first += WINDOW) {
        u32 count = min_u32(WINDOW, span.rows - first), row = span.first_row + first;
        // What the last stage needs, asked for now. There a wave takes 32 values of every fourth token.
        u32 i = thread_id() % DELTA_HEAD, out_column = head * a.value_size + i;
        f32 gates[2], weight = i < a.value_size ? a.norm[i] : 0.0f;
#pragma unroll
        for (u32 turn = 0; turn < 2; turn++) {
            u32 t = thread_id() / DELTA_HEAD + 4 * turn;
            gates[turn] = t < count && i < a.value_size ? a.gate[(u64)(row + t) * a.out.width + out_column] : 0.0f;
        }
        if (thread_id() < 3 * DELTA_HEAD) {
            convolve(a, span, first, count, tile);
        } else if (THREADS - 1 - thread_id() < count) {
            u32 t = THREADS - 1 - thread_id(), at = (row + t) * a.value_heads + head;
            tile.decay[t] = exp_f32(a.decay_rate[head] * softplus(a.alpha[at] + a.step_bias[head]));
            tile.beta[t] = sigmoid(a.beta[at]);
        }
        barrier();
        normalise(a, count, tile);
        if (first == 0) {
            for (u32 t = 0; t < span.replay; t++)
                advance(state, tile.log[t][LOG_DECAY], tile.log[t], tile.log[t][LOG_CORRECTION + column]);
            if (a.window && (span.replay || span.position == 0)) write_state(memory, state);
        }
        barrier();

#pragma unroll 1
        for (u32 t = 0; t < count; t++) {
            const f32 *key = tile.inputs[t][KEY];
            f32 correction = tile.beta[t] * (tile.inputs[t][VALUE][column] - tile.decay[t] * state_dot(state, key));
            advance(state, tile.decay[t], key, correction);
            f32 output = state_dot(state, tile.inputs[t][QUERY]);
            f32 *entry = log + t * DELTA_LOG_FLOATS;
            if (thread_id() % 4 == 0) tile.outputs[t][column] = output;
            if (a.window && thread_id() % 4 == 1) entry[column] = key[column];
            if (a.window && thread_id() % 4 == 2) entry[LOG_CORRECTION + column] = correction;
            if (a.window && thread_id() == 3) entry[LOG_DECAY] = tile.decay[t];
        }
        barrier();

#pragma unroll
        for (u32 turn = 0; turn < 2; turn++) {
            u32 t = thread_id() / DELTA_HEAD + 4 * turn;
            if (t >= count || i - lane_id() >= a.value_size) break;
            Floats values = load<Floats>(tile.outputs[t] + lane_id() * 4);
            f32 squares = 0;
#pragma unroll
            for (u32 j = 0; j < 4; j++) squares = mul_add(values.at[j], values.at[j], squares);
            f32 value = tile.outputs[t][i] * rms_factor(wave_sum(squares), a.value_size, a.epsilon) * weight;
            value *= a.silu_gate ? silu(gates[turn]) : sigmoid(gates[turn]);
            write_activation(a.out, row + t, out_column, value, i < a.value_size);
        }
    }
    if (!a.window) write_state(memory, state);
}
