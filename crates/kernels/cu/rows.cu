// Copies, sums and norms of whole rows: bound by latency in decode, and by bandwidth in prefill. Unless a kernel says
// otherwise, grid x counts blocks of columns and y rows.
#include "common.cuh"

// Either end may be mapped host memory: inside a graph this is quicker than the copy engine. Grid y counts segments,
// which are 16-byte aligned and padded.
KERNEL(copy_segments, 256, CopyArgs) {
    await_previous(a.link);
    const Segment &segment = a.segments[block_y()];
    for (u32 at = (block_x() * 256 + thread_id()) * 4; at < segment.words; at += grid_x() * 1024)
        store(segment.to + at, load<Words>(segment.from + at));
}

// Sends the host the logits' block maxes, so that the sampler can skip most blocks. NaN counts as +inf.
KERNEL(send_block_maxes, LOGIT_BLOCK, LogitsArgs) {
    SHARED f32 waves[LOGIT_BLOCK / 32];
    await_previous(a.link);
    u32 column = min_u32(block_x() * LOGIT_BLOCK + thread_id(), a.width - 1), at = block_y() * a.width + column;
    f32 logit = a.logits[at], infinity = as_f32(0x7f800000);
    f32 block_max = wave_max(logit == logit ? logit : infinity);
    if (lane_id() == 0) waves[wave_id()] = block_max;
    barrier();
    if (wave_id()) return;
    block_max = wave_max(waves[lane_id() % (LOGIT_BLOCK / 32)]);
    if (lane_id() == 0) a.block_maxes[block_y() * grid_x() + block_x()] = block_max;
}

KERNEL(signal_finished, 32, SignalArgs) {
    await_previous(a.link);
    if (thread_id()) return;
    store_fresh(a.finished + 1, a.step->timed_out);
    fence_system();
    store_fresh(a.finished, a.step->serial);
}

KERNEL(stamp_time, 32, StampArgs) { await_previous(a.link); }

KERNEL(gather_outputs, 256, GatherArgs) {
    await_previous(a.link);
    u32 column = block_x() * 256 + thread_id();
    if (column < a.width)
        a.to[(u64)block_y() * a.width + column] = a.from[(u64)a.step->output_rows[block_y()] * a.width + column];
}

// Writes each row, which may lie in mapped host memory, several times over.
KERNEL(repeat_rows, 256, RepeatArgs) {
    await_previous(a.link);
    u32 column = block_x() * 256 + thread_id();
    if (column >= a.width) return;
    f32 value = a.from[block_y() * a.width + column];
    for (u32 copy = 0; copy < a.copies; copy++) a.to[(block_y() * a.copies + copy) * a.width + column] = value;
}

KERNEL(add_update, 256, AddArgs) {
    await_previous(a.link);
    u32 column = block_x() * 256 + thread_id(), row = block_y();
    if (column >= a.width) return;
    f32 gain = a.gains ? a.gains[row * (a.width / a.update_width) + column / a.update_width] : a.scale;
    f32 &value = a.residual[(u64)row * a.width + column];
    value = mul_add(gain, a.update[(u64)row * a.update_width + column % a.update_width], value);
}

// Each run's largest magnitude is scaled to this, which leaves 29 binades of f16 for the smaller values.
constexpr f32 PARKED_MAX = 32768.0f;

DEVICE f32 &parked_scale(const ParkArgs &a, u32 column) {
    return a.scales[block_y() * div_ceil(a.width, PARKED_RUN) + column / PARKED_RUN];
}

// Ends a layer for one micro-batch: adds the update and saves the residual as f16. A thread takes four values, and so a
// wave one run of PARKED_RUN.
KERNEL(park_residual, 256, ParkArgs) {
    await_previous(a.link);
    u32 own = (block_x() * 256 + thread_id()) * 4, column = min_u32(own, a.width - 4), row = block_y();
    f32 gain = a.gains ? a.gains[row * (a.width / a.update_width) + column / a.update_width] : a.scale, largest = 0;
    Floats values = load<Floats>(a.residual + (u64)row * a.width + column);
    Floats update = load<Floats>(a.update + (u64)row * a.update_width + column % a.update_width);
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        values.at[i] = mul_add(gain, update.at[i], values.at[i]);
        largest = max_f32(largest, abs_f32(values.at[i]));
    }
    f32 scale = max_f32(wave_max(largest) / PARKED_MAX, 1e-30f), factor = 1.0f / scale;
    if (own >= a.width) return;
    Pack<u16, 4> halves;
#pragma unroll
    for (u32 i = 0; i < 4; i++) halves.at[i] = to_half(values.at[i] * factor);
    store(a.halves + (u64)row * a.width + column, halves);
    if (lane_id() == 0) parked_scale(a, column) = scale;
}

KERNEL(unpark_residual, 256, ParkArgs) {
    await_previous(a.link);
    u32 column = (block_x() * 256 + thread_id()) * 4;
    if (column >= a.width) return;
    Pack<u16, 4> halves = load<Pack<u16, 4>>(a.halves + (u64)block_y() * a.width + column);
    f32 scale = parked_scale(a, column);
    Floats values;
#pragma unroll
    for (u32 i = 0; i < 4; i++) values.at[i] = from_half(halves.at[i]) * scale;
    store(a.residual + (u64)block_y() * a.width + column, values);
}

// out = input / rms(input) * weight, with an optional residual add before and quantisation after. One block a row. A
// thread keeps its first KEPT values in registers, so that most rows take one memory round trip.
KERNEL(rms_norm, 1024, NormArgs) {
    constexpr u32 KEPT = 3;
    u32 row = block_y(), width = a.out.width;
    f32 *input = a.input + (u64)row * width;
    f32 weights[KEPT], values[KEPT], squares = 0;
    // Without an update, the same loads are made, so that no load is behind a branch.
    const f32 *update = a.update ? a.update + (u64)row * width : input;
    auto updated = [&](u32 i) { return mul_add(a.scale, update[i], input[i]); };
    auto count = [&](u32 i, f32 value) {
        if (a.update) input[i] = value;
        squares = mul_add(value, value, squares);
    };
#pragma unroll
    for (u32 k = 0; k < KEPT; k++) weights[k] = a.weight[min_u32(k * 1024 + thread_id(), width - 1)];
    await_previous(a.link);
#pragma unroll
    for (u32 k = 0; k < KEPT; k++) values[k] = updated(min_u32(k * 1024 + thread_id(), width - 1));
#pragma unroll
    for (u32 k = 0; k < KEPT; k++)
        if (k * 1024 + thread_id() < width) count(k * 1024 + thread_id(), values[k]);
    for (u32 i = KEPT * 1024 + thread_id(); i < width; i += 1024) count(i, updated(i));
    f32 factor = rms_factor(block_sum<1024>(squares), width, a.epsilon);
#pragma unroll
    for (u32 k = 0; k < KEPT; k++) {
        u32 i = k * 1024 + thread_id();
        if (i - lane_id() < width)
            write_activation(a.out, row, i, i < width ? values[k] * factor * weights[k] : 0.0f, i < width);
    }
    for (u32 i = KEPT * 1024 + thread_id(); i - lane_id() < width; i += 1024)
        write_activation(a.out, row, i, i < width ? input[i] * factor * a.weight[i] : 0.0f, i < width);
}

KERNEL(quantize_rows, 256, QuantizeArgs) {
    await_previous(a.link);
    u32 column = block_x() * 256 + thread_id();
    if (column < a.buffer.width)
        write_quants(a.buffer, block_y(), column, a.buffer.values[(u64)block_y() * a.buffer.width + column]);
}

// Saves each span's last rows. It must run after the kernel that reads the history, whose rows it overwrites.
KERNEL(save_history, 256, SaveHistoryArgs) {
    await_previous(a.link);
    RowInfo info = a.rows[block_y()];
    if (info.position + a.history.length < info.span_end) return;
    f32 *to = history_row(a.history, info.sequence, info.position, a.width);
    for (u32 i = block_x() * 256 + thread_id(); i < a.width; i += grid_x() * 256)
        to[i] = a.values[(u64)block_y() * a.width + i];
}
