// Chooses each token's experts, hands the missed ones to the host, and sums the outputs.
#include "common.cuh"

// Orders as the floats do, and gives even a NaN a place, so that a choice is always a real expert.
DEVICE u32 sort_key(f32 value) {
    u32 bits = as_u32(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE u32 ticket(const StepInfo *step, u32 layer) { return step->serial << 10 | layer; }

// One wave ranks one token's logits. The `used`-th highest of the lanes' maxima bounds the winners from below, which
// leaves a dozen candidates to rank against each other. Lane r returns the expert of rank r.
DEVICE u32 choose(const RouteArgs &a, u32 token) {
    SHARED u16 candidates[WINDOW][MAX_EXPERTS];
    SHARED u32 counts[WINDOW], ranked[WINDOW][MAX_USED];
    const f32 *logits = a.logits + (u64)token * a.experts;
    u32 wave = wave_id(), lane = lane_id(), best = 0, above = 0;
    if (lane == 0) counts[wave] = 0;
#pragma unroll 16
    for (u32 e = lane; e < a.experts; e += 32) {
        u32 key = sort_key(logits[e]);
        best = key > best ? key : best;
    }
#pragma unroll
    for (u32 other = 0; other < 32; other++) {
        u32 key = shuffle(best, other);
        above += key > best || (key == best && other < lane);
    }
    u32 bound = wave_max_u32(above == a.used - 1 ? best : 0), passing = 0;
#pragma unroll 16
    for (u32 e = lane; e < a.experts; e += 32) passing |= (u32)(sort_key(logits[e]) >= bound) << e / 32;
    wave_barrier();
    for (; passing; passing &= passing - 1)
        candidates[wave][atomic_add(&counts[wave], 1)] = (u16)(popcount(~passing & (passing - 1)) * 32 + lane);
    wave_barrier();

    u32 count = counts[wave];
    for (u32 i = lane; i < count; i += 32) {
        u32 expert = candidates[wave][i], key = sort_key(logits[expert]), rank = 0;
#pragma unroll 4
        for (u32 j = 0; j < count; j++) {
            u32 other = candidates[wave][j], other_key = sort_key(logits[other]);
            rank += other_key > key || (other_key == key && other < expert);
        }
        if (rank < a.used) ranked[wave][rank] = expert;
    }
    wave_barrier();

    u32 expert = ranked[wave][min_u32(lane, a.used - 1)];
    f32 weight = lane < a.used ? exp_f32(logits[expert] - logits[ranked[wave][0]]) : 0.0f;
    f32 total = wave_sum(weight);
    if (lane < a.used) a.shares[token * a.used + lane] = weight / total;
    return expert;
}

// For a prompt, whose jobs the host lists. Grid x counts windows of tokens.
KERNEL(choose_experts, 256, RouteArgs) {
    u32 token = block_x() * WINDOW + wave_id();
    if (token >= a.tokens) return;
    u32 expert = choose(a, token);
    if (lane_id() < a.used) a.choices[token * a.used + lane_id()] = expert;
}

// For a window: one block, a thread for each choice. The first choice of an expert becomes the job for all of them.
KERNEL(route_window, MAX_CHOICES, RouteArgs) {
    SHARED u32 experts[MAX_CHOICES], places[MAX_CHOICES], missing[MAX_CHOICES / 32];
    u32 own = thread_id(), count = a.tokens * a.used, fetch_share = a.host_experts ? a.step->fetch_share : 0;
    prefetch_range((const u8 *)a.residence, a.experts * 8, own, MAX_CHOICES);
    if (wave_id() < a.tokens) {
        u32 expert = choose(a, wave_id());
        if (lane_id() < a.used) experts[wave_id() * a.used + lane_id()] = expert;
    }
    barrier();

    u32 expert = experts[min_u32(own, count - 1)], leader = own, uses = 0;
    u8 *weights = (u8 *)a.residence[expert];
    if (own < count) {
        for (u32 token = 0; token < a.tokens; token++) {
#pragma unroll 5
            for (u32 rank = 0; rank < a.used; rank++) {
                if (experts[token * a.used + rank] != expert) continue;
                if (uses == 0) leader = token * a.used + rank;
                a.jobs[own].uses[uses++] = token * (a.used + 1) + rank;
            }
        }
    }
    bool leads = own < count && leader == own;
    u32 missed = ballot(leads && !weights);
    if (lane_id() == 0) missing[wave_id()] = popcount(missed);
    barrier();

    u32 misses = 0, ordinal = popcount(missed & ((1u << lane_id()) - 1));
#pragma unroll
    for (u32 wave = 0; wave < MAX_CHOICES / 32; wave++) {
        misses += missing[wave];
        if (wave < wave_id()) ordinal += missing[wave];
    }
    u32 fetched = min_u32(misses * fetch_share / 256, a.staging_slots);
    u32 place = weights ? PLACE_CACHE : ordinal < fetched ? PLACE_FETCHED : PLACE_HOST;
    places[own] = place;
    if (own < count) {
        ExpertJob &job = a.jobs[own];
        job.weights = place == PLACE_FETCHED ? a.staging + (u64)ordinal * a.expert_bytes : weights;
        job.source = place == PLACE_FETCHED ? a.host_experts + (u64)expert * a.expert_bytes : nullptr;
        job.count = leads && place != PLACE_HOST ? uses : 0;
    }
    barrier();
    u32 choice = expert | places[leader] << 16;
    if (own < count) a.choices[own] = choice;
    if (misses == fetched || a.step->timed_out) return;

    if (own < count) a.mailbox->choices[own] = choice;
#pragma unroll 4
    for (u32 at = own * 4; at < a.tokens * a.width; at += MAX_CHOICES * 4)
        store(a.mailbox_input + at, load<Floats>(a.input + at));
    barrier();
    if (own == 0) {
        // Fences are cumulative: this one also publishes what the other threads wrote before the barrier.
        fence_system();
        store_fresh(&a.mailbox->request, ticket(a.step, a.layer));
    }
}

// Gives up after `patience_us`, and then no later layer of the step waits; the host runs such a step again.
DEVICE void wait_for_host(const CombineArgs &a) {
    u32 expected = ticket(a.step, a.layer);
    if (load_fresh(&a.step->timed_out)) return;
    u64 start = clock_ns();
    while (load_fresh(&a.mailbox->reply) != expected) {
        if (clock_ns() - start > a.patience_us * 1000ull) return store_fresh(&a.step->timed_out, 1);
        spin_pause();
    }
    fence_system();
}

// out = the weighted outputs in rank order, then the shared expert's. Grid: x blocks of columns, y tokens.
KERNEL(combine_experts, 256, CombineArgs) {
    constexpr u32 IN_FLIGHT = 12;
    u32 token = block_y(), column = min_u32(block_x() * 256 + thread_id(), a.width - 1);
    u32 own = token * a.used + min_u32(lane_id(), a.used - 1);
    f32 share = a.shares[own];
    const f32 *outputs = a.outputs + (u64)token * (a.used + 1) * a.width + column;
    f32 shared = a.shared_logit ? sigmoid(a.shared_logit[token]) * outputs[a.used * a.width] : 0.0f;
    u32 on_host = ballot(lane_id() < a.used && a.choices[own] >> 16 == PLACE_HOST);
    if (on_host) {
        if (thread_id() == 0) wait_for_host(a);
        barrier();
    }
    f32 sum = 0;
    for (u32 first = 0; first < a.used; first += IN_FLIGHT) {
        u32 values[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            u32 rank = first + i;
            if (rank >= a.used) break;
            const f32 *from = on_host >> rank & 1 ? a.mailbox_outputs + (token * a.used + rank) * a.width + column
                                                  : outputs + rank * a.width;
            values[i] = load_fresh((const u32 *)from);
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (first + i >= a.used) break;
            sum = mul_add(as_f32(shuffle(as_u32(share), first + i)), as_f32(values[i]), sum);
        }
    }
    a.out[(u64)token * a.width + column] = sum + shared;
}
