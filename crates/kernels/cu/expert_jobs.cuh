// What the two expert kernels share: which expert a block works on, and for which tokens. Grid y counts jobs.
#pragma once
#include "row_products.cuh"

template <u32 W> struct BlockJob {
    u8 *weights;
    const u8 *source;
    Tokens<W> uses;
};

DEVICE const ExpertLayout &block_layout(const ExpertArgs &a) { return block_y() < a.shared_jobs ? a.shared : a.routed; }

template <u32 W> DEVICE BlockJob<W> block_job(const ExpertArgs &a) {
    BlockJob<W> job;
    if (block_y() < a.shared_jobs) {
        job.weights = a.shared_weights;
        job.source = nullptr;
        job.uses.count = min_u32(W, a.tokens - block_y() * W);
#pragma unroll
        for (u32 t = 0; t < W; t++) job.uses.rows[t] = (block_y() * W + t) * (a.used + 1) + a.used;
    } else {
        const ExpertJob &listed = a.jobs[block_y() - a.shared_jobs];
        job.weights = listed.weights;
        job.source = listed.source;
        job.uses.count = listed.count;
#pragma unroll
        for (u32 t = 0; t < W; t++) job.uses.rows[t] = listed.uses[t];
    }
    return job;
}
