// A hyper-connection read for prefill (hyper.cuh has the formula): normalise, a GEMM with `down` and `inject`, activate,
// mix. The kernels here are bound by VRAM bandwidth.
#include "hyper_mix.cuh"

// Applies the pending write to a stream, and writes its RMS norm as f16. Grid: x streams, y rows.
KERNEL(hyper_normalise, 128, HyperPrefillArgs) {
    constexpr u32 BATCH = 5, STEP = 128 * 4;
    await_previous(a.link);
    u32 width = a.out.width, own = block_y() * a.stream_count + block_x();
    f32 *stream = a.streams + (u64)own * width, gain = a.update ? a.update_gains[own] : 0.0f, squares = 0;
    for (u32 first = thread_id() * 4; first < width; first += BATCH * STEP) {
        Floats values[BATCH], updates[BATCH] = {};
#pragma unroll
        for (u32 k = 0; k < BATCH; k++) {
            u32 column = min_u32(first + k * STEP, width - 4);
            values[k] = load<Floats>(stream + column);
            if (a.update) updates[k] = load<Floats>(a.update + (u64)block_y() * width + column);
        }
#pragma unroll
        for (u32 k = 0; k < BATCH; k++) {
            if (first + k * STEP >= width) continue;
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                values[k].at[i] = mul_add(gain, updates[k].at[i], values[k].at[i]);
                squares = mul_add(values[k].at[i], values[k].at[i], squares);
            }
            if (a.update) store(stream + first + k * STEP, values[k]);
        }
    }
    f32 factor = rms_factor(block_sum<128>(squares), width, a.epsilon);
#pragma unroll 5
    for (u32 column = thread_id() * 4; column < width; column += STEP) {
        Floats values = load<Floats>(stream + column), norm = load<Floats>(a.norm + block_x() * width + column);
#pragma unroll
        for (u32 i = 0; i < 4; i++) values.at[i] *= factor * norm.at[i];
        store(a.normalised + (u64)own * width + column, pack_four(values.at));
    }
}

// Sums the streams' partials into the low-rank vector and the next write's gains. Grid: x blocks of them, y rows.
KERNEL(hyper_activate, 128, HyperPrefillArgs) {
    await_previous(a.link);
    u32 i = block_x() * 128 + thread_id(), row = block_y(), stride = a.rank + MAX_STREAMS;
    if (i >= a.rank + (a.gains ? a.stream_count : 0)) return;
    f32 sum = 0;
#pragma unroll 4
    for (u32 stream = 0; stream < a.stream_count; stream++)
        sum += a.partials[((u64)stream * a.tokens + row) * stride + i];
    sum /= (f32)a.stream_count;
    if (i < a.rank) a.low_rank[row * a.rank + i] = (u16)pack_halves(silu(sum), 0);
    else a.gains[row * a.stream_count + i - a.rank] = 2.0f * sigmoid(sum);
}

RESIDENT_BLOCKS(hyper_mix, 2, 2)
KERNEL(hyper_mix, 256, HyperPrefillArgs) { mix_streams(a); }
