// What the decode kernels for experts share: which expert a block works on, and for which tokens. Grid y counts jobs.
#pragma once
#include "expert_scales.cuh"

constexpr u32 GATE = 0, UP = 1, DOWN = 2;

// Lane t of each wave holds the job's t-th use (a token-expert pair; see abi.cuh).
struct BlockJob {
    const u8 *weights;
    u32 count;
    u32 own_use;
    bool fetched;
};

DEVICE bool is_shared(const ExpertArgs &a) { return block_y() < a.shared_jobs; }
DEVICE const ExpertMatmul &job_matmul(const ExpertArgs &a, u32 which) { return a.matmuls[is_shared(a) * 3 + which]; }
DEVICE u32 token_of_use(const ExpertArgs &a, u32 use) { return use * a.token_factor >> 16; }

// Before `await_previous`, the job must be read `fresh`.
DEVICE BlockJob block_job(const ExpertArgs &a, bool fresh) {
    u32 t = lane_id() % MAX_DECODE_ROWS;
    if (is_shared(a)) return {a.shared_weights, a.tokens, t * (a.used + 1) + a.used, false};
    // One word a lane, then shuffles: thousands of waves load the same few bytes, and L2 serialises those loads.
    const u32 *address =
        (const u32 *)&a.jobs[block_y() - a.shared_jobs] + min_u32(lane_id(), sizeof(ExpertJob) / 4 - 1);
    u32 word = fresh ? load_fresh(address) : *address;
    u64 weights = (u64)shuffle(word, 1) << 32 | shuffle(word, 0);
    return {(const u8 *)weights, shuffle(word, 3), shuffle(word, 4 + t), shuffle(word, 2) != 0};
}

// Ends the block's copies to shared memory. A fetched expert's rows come straight from host memory.
DEVICE void await_expert(const ExpertArgs &a, const BlockJob &job) {
    u64 start = job.fetched && a.link.stamps ? clock_ns() : 0;
    await_copies();
    barrier();
    if (job.fetched && thread_id() == 0) note_wait(a.link, start);
}
