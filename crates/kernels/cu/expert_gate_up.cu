// hidden = silu(gate * x) * (up * x), quantised. A block makes 32 hidden values: half its waves take the gate's rows,
// half the up's. For a fetched expert it first copies those rows, and its share of `down`, from host memory.
#include "expert_jobs.cuh"

DEVICE void fetch_bytes(u8 *to, const u8 *from, u32 start, u32 end) {
    constexpr u32 STRIDE = GATE_UP_THREADS * 16, IN_FLIGHT = 3;
#pragma unroll 1
    for (u32 at = start + thread_id() * 16; at < end; at += IN_FLIGHT * STRIDE) {
        Words words[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++)
            if (at + i * STRIDE < end) words[i] = load<Words>(from + at + i * STRIDE);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++)
            if (at + i * STRIDE < end) store(to + at + i * STRIDE, words[i]);
    }
}

DEVICE void fetch_rows(u8 *to, const u8 *from, const Matrix &matrix, u32 rows) {
    u32 offset = (u32)(u64)matrix.data, first = block_x() * rows;
    fetch_bytes(to, from, offset + first * matrix.row_bytes,
                offset + min_u32(first + rows, matrix.rows) * matrix.row_bytes);
}

template <u32 W> DEVICE void gate_up(const ExpertArgs &a) {
    SHARED f32 products[W][64];
    SHARED u32 uses[W];
    const ExpertLayout &layout = block_layout(a);
    BlockJob<W> job = block_job<W>(a);
    u32 hidden = layout.gate.rows;
    if (job.uses.count == 0 || block_x() * 32 >= hidden) return;
    if (job.source) {
        fetch_rows(job.weights, job.source, layout.gate, 32);
        fetch_rows(job.weights, job.source, layout.up, 32);
        // Eight rows are a multiple of 16 bytes in every format.
        fetch_rows(job.weights, job.source, layout.down, div_ceil(layout.down.rows, div_ceil(hidden, 32) * 8) * 8);
        barrier();
    }

    u32 side = thread_id() / 256, row = thread_id() % 256 / 16 * 2;
    Matrix matrix = side ? layout.up : layout.gate;
    Tokens<W> tokens;
    tokens.count = job.uses.count;
#pragma unroll
    for (u32 t = 0; t < W; t++) {
        tokens.rows[t] = job.uses.rows[t] / (a.used + 1);
        if (thread_id() == 0) uses[t] = job.uses.rows[t];
    }
    f32 sums[W][2];
    multiply_pair<false>(matrix, job.weights + (u64)matrix.data, block_x() * 32 + row, a.input, tokens, 16, sums);
#pragma unroll
    for (u32 t = 0; t < W; t++)
        if (thread_id() % 16 == 0) store(products[t] + thread_id() / 8, Pack<f32, 2>{{sums[t][0], sums[t][1]}});
    barrier();

    if (wave_id() >= tokens.count) return;
    f32 value = silu(products[wave_id()][lane_id()]) * products[wave_id()][32 + lane_id()];
    write_activation(a.hidden, uses[wave_id()], block_x() * 32 + lane_id(), value, true);
}

RESIDENT_BLOCKS(expert_gate_up_one, 2)
KERNEL(expert_gate_up_one, GATE_UP_THREADS, ExpertArgs) { gate_up<1>(a); }
KERNEL(expert_gate_up_window, GATE_UP_THREADS, ExpertArgs) { gate_up<WINDOW>(a); }
