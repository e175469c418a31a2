// outputs[use] = down * hidden[use], not yet weighted. Rows are short, so few lanes share one.
#include "expert_jobs.cuh"

template <u32 W> DEVICE void down(const ExpertArgs &a) {
    const Matrix &matrix = block_layout(a).down;
    BlockJob<W> job = block_job<W>(a);
    if (job.uses.count == 0) return;
    u32 row = 2 * ((block_x() * PRODUCT_THREADS + thread_id()) >> popcount(a.down_lanes - 1));
    f32 sums[W][2];
    multiply_pair<false>(matrix, job.weights + (u64)matrix.data, row, a.hidden, job.uses, a.down_lanes, sums);
    if (thread_id() & (a.down_lanes - 1) || row >= matrix.rows) return;
#pragma unroll
    for (u32 t = 0; t < W; t++) {
        if (t >= job.uses.count) break;
        store(a.outputs + (u64)job.uses.rows[t] * matrix.rows + row, Pack<f32, 2>{{sums[t][0], sums[t][1]}});
    }
}

RESIDENT_BLOCKS(expert_down_one, 4)
KERNEL(expert_down_one, PRODUCT_THREADS, ExpertArgs) { down<1>(a); }
RESIDENT_BLOCKS(expert_down_window, 2)
KERNEL(expert_down_window, PRODUCT_THREADS, ExpertArgs) { down<WINDOW>(a); }
