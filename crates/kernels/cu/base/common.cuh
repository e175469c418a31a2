// Vector loads, reductions, activation functions and the quantisation of activations.
//
// A decode kernel lasts only a few memory round trips, so loads are issued in fixed-size batches with clamped indices:
// a loop that may exit between two loads would serialise them.
#pragma once
#include "prelude.cuh"
#include "abi.cuh"

template <class T, u32 N> struct alignas(sizeof(T) * N) Pack {
    T at[N];
};
typedef Pack<u32, 4> Words;
typedef Pack<f32, 4> Floats;

template <class T> DEVICE T load(const void *address) { return *(const T *)address; }
template <class T> DEVICE void store(void *address, T value) { *(T *)address = value; }

#ifndef HAS_COPY
// A copy to shared memory, in two steps so that many can be in flight. Unless `real`, it does nothing. The value is
// there after `finish` and `await_copies`. It has 16 bytes, or may have 8 if it is reused nearby.
template <class T, Reuse> struct Copy {
    // A structure would be kept on the stack.
    typedef u32 Vector __attribute__((vector_size(sizeof(T)), may_alias));
    Vector held = {};
    DEVICE void start(T *, const T *from, bool real) {
        if (real) held = *(const Vector *)from;
    }
    DEVICE void finish(T *to, bool real) {
        if (real) *(Vector *)to = held;
    }
};
#endif

// A hint that some bytes will be read soon, given by `threads` threads together.
DEVICE void prefetch(const u8 *start, u32 bytes, u32 thread, u32 threads) {
#pragma unroll 1
    for (u32 at = thread * 128; at < bytes; at += threads * 128) prefetch_line(start + at);
}

DEVICE u32 min_u32(u32 x, u32 y) { return x < y ? x : y; }
DEVICE u32 div_ceil(u32 x, u32 y) { return (x + y - 1) / y; }
DEVICE u32 lane_id() { return thread_id() & 31; }
DEVICE u32 wave_id() { return thread_id() >> 5; }
DEVICE f32 lowest_f32() { return as_f32(0xff7fffffu); }

DEVICE f32 exchange(f32 value, u32 mask) { return as_f32(shuffle_xor(as_u32(value), mask)); }

// All-reduce over each group of `LANES` adjacent lanes.
template <u32 LANES = 32> DEVICE f32 wave_sum(f32 value) {
#pragma unroll
    for (u32 mask = LANES / 2; mask; mask >>= 1) value += exchange(value, mask);
    return value;
}

DEVICE f32 wave_max(f32 value) {
#pragma unroll
    for (u32 mask = 16; mask; mask >>= 1) value = max_f32(value, exchange(value, mask));
    return value;
}

// Sums eight values over the wave in nine shuffles. Lane l gets the sum of value l / 4.
DEVICE f32 wave_sum_eight(f32 (&values)[8]) {
#pragma unroll
    for (u32 kept = 4; kept; kept >>= 1) {
        bool upper = lane_id() & (kept * 4);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            if (i >= kept) continue;
            f32 low = values[i], high = values[i + kept];
            values[i] = (upper ? high : low) + exchange(upper ? low : high, kept * 4);
        }
    }
    return wave_sum<4>(values[0]);
}

// The sum over a block of `THREADS`, in every thread.
template <u32 THREADS> DEVICE f32 block_sum(f32 value) {
    SHARED f32 waves[THREADS / 32];
    value = wave_sum(value);
    barrier();
    if (lane_id() == 0) waves[wave_id()] = value;
    barrier();
    f32 total = 0;
#pragma unroll
    for (u32 i = 0; i < THREADS / 32; i++) total += waves[i];
    return total;
}

DEVICE f32 sigmoid(f32 x) { return 1.0f / (1.0f + exp_f32(-x)); }
DEVICE f32 silu(f32 x) { return x * sigmoid(x); }
DEVICE f32 expert_activation(f32 gate, f32 up) { return silu(gate) * up; }
DEVICE f32 rms_factor(f32 sum_of_squares, u32 count, f32 epsilon) {
    return rsqrt_f32(sum_of_squares / (f32)count + epsilon);
}

// Launches may overlap (programmatic dependent launch). Until a thread has called this, the previous launch may still
// be running. Earlier ones have ended, but their writes may be stale in L1. The grid's first thread must call it.
DEVICE void await_previous(const Link &link) {
    await_launch();
    release_next();
    if (link.stamps && (thread_id() | block_x() | block_y() | block_z()) == 0) link.stamps->ready = clock_ns();
}

DEVICE void note_wait(const Link &link, u64 start) {
    if (link.stamps) link.stamps->wait_start = start, link.stamps->wait_end = clock_ns();
}

// The swizzled index of value `i` in shared memory, so that lanes that read eight values each have no bank conflict:
// the first four are at this index, the others 32 further.
DEVICE u32 banked(u32 i) { return (i & ~63u) | (i & 4) << 3 | (i & 56) >> 1 | (i & 3); }

DEVICE f32 quant_factor(f32 largest) { return largest > 1e-30f ? 127.0f / largest : 0.0f; }

DEVICE i8 *quant_at(const Activations &out, u32 row, u32 column) {
    return out.quants + (u64)row * out.width + column / 16 % 2 * (out.width / 2) + column / 32 * 16 + column % 16;
}

DEVICE void write_scale(const Activations &out, u32 row, u32 column, f32 largest, u32 low_sum, u32 high_sum) {
    Pack<u32, 2> packed = {{as_u32(largest / 127.0f), (low_sum & 0xffff) | high_sum << 16}};
    store(out.scales + (u64)row * (out.width / 32) + column / 32, packed);
}

DEVICE GroupScale load_scale(const Activations &from, u32 row, u32 group) {
    Pack<u32, 2> packed = load<Pack<u32, 2>>(from.scales + (u64)row * (from.width / 32) + group);
    return {as_f32(packed.at[0]), (i16)packed.at[1], (i16)(packed.at[1] >> 16)};
}

// Quantises to 8 bits. Called by a whole wave: four lanes hold a group of 32, each the eight values from `column` on.
DEVICE void write_eight_quants(const Activations &out, u32 row, u32 column, const f32 (&values)[8], bool active) {
    f32 largest = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) largest = max_f32(largest, abs_f32(values[i]));
    largest = max_f32(largest, exchange(largest, 1));
    largest = max_f32(largest, exchange(largest, 2));
    Pack<u32, 2> quants = {};
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        quants.at[i / 4] |= (round_i32(values[i] * quant_factor(largest)) & 255u) << 8 * (i % 4);
    u32 sum = dot4(quants.at[0], 0x01010101, dot4(quants.at[1], 0x01010101, 0));
    sum += shuffle_xor(sum, 1);
    u32 other = shuffle_xor(sum, 2);
    if (active) store(quant_at(out, row, column), quants);
    if (active && column % 32 == 0) write_scale(out, row, column, largest, sum, other);
}

// Writes the f32 values, and their quants too if `out` has them.
DEVICE void write_eight(const Activations &out, u32 row, u32 column, const f32 (&values)[8], bool active) {
#pragma unroll
    for (u32 i = 0; active && i < 8; i += 4)
        store(out.values + (u64)row * out.width + column + i,
              Floats{{values[i], values[i + 1], values[i + 2], values[i + 3]}});
    if (out.quants) write_eight_quants(out, row, column, values, active);
}

// Called by a whole wave that holds one group of 32 values, `column` being each lane's own.
DEVICE void write_quants(const Activations &out, u32 row, u32 column, f32 value) {
    f32 largest = as_f32(wave_max_u32(as_u32(abs_f32(value))));
    i32 quant = round_i32(value * quant_factor(largest));
    *quant_at(out, row, column) = (i8)quant;
    u32 sum = (u32)quant;
#pragma unroll
    for (u32 mask = 8; mask; mask >>= 1) sum += shuffle_xor(sum, mask);
    u32 other = shuffle_xor(sum, 16);
    if (lane_id() == 0) write_scale(out, row, column, largest, sum, other);
}

// Called by a whole wave. With quants, it holds one group and every lane is `active`.
DEVICE void write_activation(const Activations &out, u32 row, u32 column, f32 value, bool active) {
    if (active) out.values[(u64)row * out.width + column] = value;
    if (out.quants) write_quants(out, row, column, value);
}

DEVICE u32 use_at(const UseList &uses, u32 i) { return uses.listed ? uses.listed[i] : uses.first + i * uses.step; }

DEVICE f32 *history_row(const History &history, u32 sequence, u32 position, u32 width) {
    return history.rows + ((u64)sequence * history.length + position % history.length) * width;
}

// The row of the token `back` before `row`, in this step's buffer or in the history. There must be such a token.
DEVICE const f32 *earlier_row(const f32 *values, const History &history, const RowInfo &info, u32 row, u32 back,
                              u32 width) {
    if (info.position - back >= info.span_position) return values + (u64)(row - back) * width;
    return history_row(history, info.sequence, info.position - back, width);
}

// One value of that row, or zero before the sequence's start.
DEVICE f32 earlier(const f32 *values, const History &history, const RowInfo &info, u32 row, u32 back, u32 width,
                   u32 column) {
    return back > info.position ? 0.0f : earlier_row(values, history, info, row, back, width)[column];
}

DEVICE void unpack_halves(Words packed, f32 (&values)[8]) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] = from_half((u16)(packed.at[i / 2] >> 16 * (i % 2)));
}

#ifndef PERMUTES_SIGNS
// 0xff for each byte whose top bit is set, and 0 for the others.
DEVICE u32 sign_masks(u32 bytes) {
    u32 tops = bytes & 0x80808080;
    return (tops << 1) - (tops >> 7);
}
// Byte i of `low`, with byte i of `high` above it. That one must be under 128.
DEVICE u32 byte_pair(u32 low, u32 high, u32 i) { return (low >> 8 * i & 255) | (high >> 8 * i & 255) << 8; }
#endif

#ifndef PACKS_HALVES
// Two values as f16, saturating.
DEVICE u32 pack_halves(f32 low, f32 high) {
    auto held = [](f32 value) { return to_half(value > 65504.0f ? 65504.0f : value < -65504.0f ? -65504.0f : value); };
    return held(low) | (u32)held(high) << 16;
}
#endif

DEVICE Pack<u32, 2> pack_four(const f32 (&values)[4]) {
    return {{pack_halves(values[0], values[1]), pack_halves(values[2], values[3])}};
}

DEVICE Words pack_eight(const f32 (&values)[8]) {
    Words packed;
#pragma unroll
    for (u32 i = 0; i < 4; i++) packed.at[i] = pack_halves(values[2 * i], values[2 * i + 1]);
    return packed;
}

// Rounds to the nearest.
template <u32 N> DEVICE Pack<u32, N / 2> pack_bf16(const Pack<f32, N> &values) {
    Pack<u32, N / 2> packed;
#pragma unroll
    for (u32 i = 0; i < N / 2; i++)
        packed.at[i] = pick_bytes(as_u32(values.at[2 * i]) + 0x8000, as_u32(values.at[2 * i + 1]) + 0x8000, 0x7632);
    return packed;
}

DEVICE void load_floats(const f32 *address, f32 (&values)[8], u32 gap = 4) {
    Floats low = load<Floats>(address), high = load<Floats>(address + gap);
#pragma unroll
    for (u32 i = 0; i < 4; i++) values[i] = low.at[i], values[i + 4] = high.at[i];
}

DEVICE f32 dot8(const f32 (&x)[8], const f32 (&y)[8], f32 sum) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) sum = mul_add(x[i], y[i], sum);
    return sum;
}
