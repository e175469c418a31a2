// A prompt's hyper-connection read, around its products with `down` and `up`. All three are bound by the memory.
#include "common.cuh"

// Applies the write that a stream is owed, and normalises it. Grid: x streams, y rows.
KERNEL(hyper_normalise, 256, HyperPromptArgs) {
    await_previous(a.link);
    u32 width = a.out.width, own = block_y() * a.stream_count + block_x();
    f32 *stream = a.streams + (u64)own * width, gain = a.update ? a.update_gains[own] : 0.0f, squares = 0;
#pragma unroll 3
    for (u32 column = thread_id() * 4; column < width; column += 1024) {
        Floats values = load<Floats>(stream + column), update = {};
        if (a.update) update = load<Floats>(a.update + (u64)block_y() * width + column);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            values.at[i] = mul_add(gain, update.at[i], values.at[i]);
            squares = mul_add(values.at[i], values.at[i], squares);
        }
        if (a.update) store(stream + column, values);
    }
    f32 factor = rms_factor(block_sum<256>(squares), width, a.epsilon);
#pragma unroll 3
    for (u32 column = thread_id() * 4; column < width; column += 1024) {
        Floats values = load<Floats>(stream + column), norm = load<Floats>(a.norm + block_x() * width + column);
#pragma unroll
        for (u32 i = 0; i < 4; i++) values.at[i] *= factor * norm.at[i];
        store(a.normalised + (u64)own * width + column, values);
    }
}

// Grid: x blocks of the low rank, y rows.
KERNEL(hyper_activate, 256, HyperPromptArgs) {
    await_previous(a.link);
    u32 i = block_x() * 256 + thread_id();
    f32 *low_rank = a.low_rank + (u64)block_y() * a.rank, *gains = a.gains + block_y() * a.stream_count;
    if (i < a.rank) low_rank[i] = silu(low_rank[i] / (f32)a.stream_count);
    if (a.gains && i < a.stream_count) gains[i] = 2.0f * sigmoid(gains[i] / (f32)a.stream_count);
}

// Grid: x blocks of columns, y rows.
KERNEL(hyper_mix, 256, HyperPromptArgs) {
    await_previous(a.link);
    u32 width = a.out.width, column = block_x() * 256 + thread_id();
    if (column - lane_id() >= width) return;
    f32 sum = 0;
#pragma unroll 4
    for (u32 stream = 0; stream < a.stream_count; stream++) {
        u64 at = ((u64)block_y() * a.stream_count + stream) * width + min_u32(column, width - 1);
        sum = mul_add(sigmoid(a.gates[at]), a.normalised[at], sum);
    }
    write_activation(a.out, block_y(), column, sum / (f32)a.stream_count, column < width);
}
