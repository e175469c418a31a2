// The gated delta net for a decode batch, fused: convolution, recurrence, norm and gate. For each token,
//   correction = beta * (v - decay * k S),   S = decay * S + k' correction,   output = q S.
// A block takes one value head of one span, with its state S in registers. Bound by reading and writing S.
//
// Draft tokens may be rejected, so a step does not store its own tokens' updates of S: it logs each token's decay, key
// and correction. The sequence's next step replays the accepted prefix of that log and stores the result. So rollback
// is free, and S is still read once and written once a step.
#include "delta_net.cuh"

constexpr u32 THREADS = 512, QUERY = 0, KEY = 1, VALUE = 2;

struct Tile {
    f32 inputs[MAX_DECODE_ROWS][3][DELTA_HEAD];
    f32 outputs[MAX_DECODE_ROWS][DELTA_HEAD];
    f32 log[MAX_DECODE_ROWS][DELTA_LOG_FLOATS];
    Pack<f32, 2> rates[MAX_DECODE_ROWS];
};

// The causal convolution and SiLU, with a thread for each channel of the head's query, key and value.
template <u32 TAPS> DEVICE void convolve(const DeltaNetArgs &a, const SpanInfo &span, Tile &tile) {
    u32 count = span.rows, kind = thread_id() / DELTA_HEAD, i = thread_id() % DELTA_HEAD, head = block_x();
    u32 key_width = a.key_heads * a.key_size, width = 2 * key_width + a.value_heads * a.value_size;
    if (i >= (kind == VALUE ? a.value_size : a.key_size)) {
        for (u32 t = 0; t < count; t++) tile.inputs[t][kind][i] = 0;
        return;
    }
    u32 channel = kind * key_width + (kind == VALUE ? head * a.value_size : key_head_of(a, head) * a.key_size) + i;
    bool is_first_of_key = a.head_group ? head % a.head_group == 0 : head < a.key_heads;
    u32 position = span.position, length = a.history.length, slot = position % length;
    const f32 *own = a.qkv + (u64)span.first_row * width + channel;
    f32 *history = a.history.rows + (u64)span.sequence * length * width + channel;
    // `taps` and `recent` are indexed by distance back from the current token.
    f32 taps[TAPS], recent[TAPS], inputs[MAX_DECODE_ROWS];
#pragma unroll
    for (u32 back = 0; back < TAPS; back++) {
        const f32 *from = history + (slot - back + (slot < back) * length) * width;
        taps[back] = back < a.taps ? a.conv[(channel + 1) * a.taps - 1 - back] : 0.0f;
        recent[back] = back && back < a.taps && back <= position ? *from : 0.0f;
    }
#pragma unroll
    for (u32 t = 0; t < MAX_DECODE_ROWS; t++) inputs[t] = t < count ? own[t * width] : 0.0f;
#pragma unroll
    for (u32 t = 0; t < MAX_DECODE_ROWS; t++) {
        if (t >= count) break;
        f32 sum = 0;
        recent[0] = inputs[t];
#pragma unroll
        for (u32 back = 0; back < TAPS; back++) sum = mul_add(taps[back], recent[back], sum);
        tile.inputs[t][kind][i] = silu(sum);
#pragma unroll
        for (u32 back = TAPS - 1; back; back--) recent[back] = recent[back - 1];
        // The history is one decode batch longer than the taps, so this overwrites nothing that another block reads.
        if (kind == VALUE || is_first_of_key)
            history[(slot + t - (slot + t >= length) * length) * width] = inputs[t];
    }
}

// L2-normalises each token's query and key, a wave for each, and scales the query.
DEVICE void normalise(const DeltaNetArgs &a, u32 count, Tile &tile) {
    if (wave_id() / 2 >= count) return;
    f32 *head = tile.inputs[wave_id() / 2][wave_id() % 2] + lane_id() * 4, squares = 0;
    Floats values = load<Floats>(head);
#pragma unroll
    for (u32 j = 0; j < 4; j++) squares = mul_add(values.at[j], values.at[j], squares);
    f32 factor =
        rsqrt_f32(wave_sum(squares) + a.epsilon) * (wave_id() % 2 == QUERY ? rsqrt_f32((f32)a.key_size) : 1.0f);
#pragma unroll
    for (u32 j = 0; j < 4; j++) values.at[j] *= factor;
    store(head, values);
}

// Grid: x value heads, y spans.
KERNEL(delta_net, 512, DeltaNetArgs) {
    SHARED Tile tile;
    SpanInfo span = a.step->spans[block_y()];
    u32 head = block_x(), column = thread_id() / 16 * 4, slot = span.sequence * a.value_heads + head, count = span.rows;
    f32 *log = a.log + (u64)slot * MAX_DECODE_ROWS * DELTA_LOG_FLOATS;
    State state;
    read_state(a, span, slot, column, state);
    for (u32 i = thread_id() * 4; i < span.replay * DELTA_LOG_FLOATS; i += THREADS * 4)
        copy_async((u8 *)(tile.log[0] + i), (const u8 *)(log + i));
    await_previous(a.link);

    // Loaded early for the final norm and gate, where a wave takes 32 values of every fourth token.
    u32 i = thread_id() % DELTA_HEAD, out_column = head * a.value_size + i;
    f32 gates[2], weight = i < a.value_size ? a.norm[i] : 0.0f;
#pragma unroll
    for (u32 iter = 0; iter < 2; iter++) {
        u32 t = thread_id() / DELTA_HEAD + 4 * iter;
        gates[iter] =
            t < count && i < a.value_size ? a.gate[(u64)(span.first_row + t) * a.out.width + out_column] : 0.0f;
    }
    if (thread_id() < 3 * DELTA_HEAD) a.taps <= 4 ? convolve<4>(a, span, tile) : convolve<MAX_TAPS>(a, span, tile);
    else if (i < count) tile.rates[i] = decay_and_beta(a, span.first_row + i, head);
    await_copies();
    barrier();
    normalise(a, count, tile);
    replay(tile.log[0], span.replay, column, state);
    if (span.replay || span.position == 0) write_state(a, slot, column, state);
    barrier();

#pragma unroll 1
    for (u32 t = 0; t < count; t++) {
        auto &inputs = tile.inputs[t];
        Floats values = load<Floats>(inputs[VALUE] + column);
        f32 output = recur(state, inputs[QUERY], inputs[KEY], values, tile.rates[t].at[0], tile.rates[t].at[1]);
        f32 *entry = log + t * DELTA_LOG_FLOATS;
        if (thread_id() % 4 == 0) tile.outputs[t][thread_id() / 4] = output;
        if (thread_id() % 16 == 0) store(entry + LOG_CORRECTION + column, values);
        if (thread_id() < DELTA_HEAD) entry[i] = inputs[KEY][i];
        if (thread_id() == DELTA_HEAD) entry[LOG_DECAY] = tile.rates[t].at[0];
    }
    barrier();

#pragma unroll
    for (u32 iter = 0; iter < 2; iter++) {
        u32 t = thread_id() / DELTA_HEAD + 4 * iter;
        if (t >= count || i - lane_id() >= a.value_size) break;
        Floats values = load<Floats>(tile.outputs[t] + lane_id() * 4);
        f32 squares = 0;
#pragma unroll
        for (u32 j = 0; j < 4; j++) squares = mul_add(values.at[j], values.at[j], squares);
        f32 value = tile.outputs[t][i] * rms_factor(wave_sum(squares), a.value_size, a.epsilon) * weight;
        write_activation(a.out, span.first_row + t, out_column, value * output_gate(a, gates[iter]), i < a.value_size);
    }
}
