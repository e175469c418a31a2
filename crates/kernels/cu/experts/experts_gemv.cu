// The experts of a one-row step, as a GEMV (gemv.cuh) for each job. Bound by reading the weights, from VRAM or over
// PCIe. Grid: x blocks of rows, y jobs, z a job's tokens.
#include "expert_jobs.cuh"
#include "gemv.cuh"

// hidden[use] = silu(gate * x) * (up * x). Half of a block's waves take rows of gate, and half the same rows of up.
RESIDENT_BLOCKS(expert_gate_up_gemv, 8, 6)
KERNEL(expert_gate_up_gemv, GEMV_THREADS, ExpertArgs) {
    constexpr u32 HALF = GEMV_THREADS / 2;
    // The shared expert's weights can start loading while the routing still runs.
    if (!is_shared(a)) await_previous(a.link);
    BlockJob job = block_job(a, false);
    u32 side = thread_id() / HALF;
    const ExpertMatmul &matmul = job_matmul(a, GATE + side);
    const Matrix &matrix = matmul.weights;
    if (block_z() >= job.count || block_x() >= matmul.blocks) return;
    u32 first_row = block_x() * matmul.block_rows, use = shuffle(job.own_use, block_z());
    RowPair pair = request_rows(matrix, job.weights + (u64)matrix.data, nullptr, first_row, matmul.shift,
                                side * a.second_offset, thread_id() % HALF, HALF);
    if (is_shared(a)) await_previous(a.link);
    await_expert(a, job);

    RowSums sums = {(f32 *)(sized_shared() + a.sums_offset), matmul.shift};
    multiply_pairs<false>(matrix, pair, token_of(a.input, token_of_use(a, use)), sums);
    u32 row = thread_id();
    Pack<f32, 2> scales = expert_scales(a.scales, use);
    if (row < matmul.block_rows && first_row + row < matrix.rows)
        a.hidden[use * a.hidden_width + first_row + row] =
            expert_activation(sums.of_row(row) * scales.at[0], sums.of_row(matmul.block_rows + row) * scales.at[1]);
}

// outputs[use] = down * hidden[use], before the router's weights. Rows are short, so few lanes share one, and each
// block can afford to quantise its own input.
RESIDENT_BLOCKS(expert_down_gemv, 8, 6)
KERNEL(expert_down_gemv, GEMV_THREADS, ExpertArgs) {
    const ExpertMatmul &matmul = job_matmul(a, DOWN);
    const Matrix &matrix = matmul.weights;
    BlockJob job = block_job(a, true);
    if (block_z() >= job.count) return await_previous(a.link);
    u32 first_row = block_x() * matmul.block_rows, use = shuffle(job.own_use, block_z()), columns = matrix.columns;
    RowPair pair = request_rows(matrix, job.weights + (u64)matrix.data, nullptr, first_row, matmul.shift, 0,
                                thread_id(), GEMV_THREADS);
    await_previous(a.link);

    i8 *quants = (i8 *)sized_shared() + a.second_offset;
    Activations input = {a.hidden + use * a.hidden_width, quants, (GroupScale *)(quants + columns), columns};
#pragma unroll 1
    for (u32 at = thread_id() * 8; at - lane_id() * 8 < columns && !is_float(matrix.format); at += GEMV_THREADS * 8) {
        f32 values[8];
        load_floats(input.values + min_u32(at, columns - 8), values);
        write_eight_quants(input, 0, at, values, at < columns);
    }
    await_expert(a, job);
    RowSums sums = {(f32 *)(sized_shared() + a.sums_offset), matmul.shift};
    multiply_pairs<false>(matrix, pair, input, sums);
    if (thread_id() < matmul.block_rows && first_row + thread_id() < matrix.rows)
        a.outputs[use * matrix.rows + first_row + thread_id()] = sums.of_row(thread_id());
}
