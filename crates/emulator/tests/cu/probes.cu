// Small kernels that test the driver and the emulator, some of them wrong on purpose.
#include "prelude.cuh"

struct ProbeArgs {
    const u32 *in;
    u32 *out;
    u32 count;
};

KERNEL(add_one, 64, ProbeArgs) {
    const u32 i = (block_z() * 2 + block_y()) * grid_x() * 64 + block_x() * 64 + thread_id();
    if (i < a.count) a.out[i] = a.in[i] + 1;
}

// Waves past `count` return before the barrier.
KERNEL(block_sum, 256, ProbeArgs) {
    SHARED u32 sums[8];
    if (thread_id() >= a.count) return;
    u32 sum = a.in[block_x() * a.count + thread_id()];
    for (u32 mask = 16; mask; mask >>= 1) sum += shuffle_xor(sum, mask);
    if (thread_id() % 32 == 0) sums[thread_id() / 32] = sum;
    barrier();
    if (thread_id() > 0) return;
    for (u32 wave = 1; wave < a.count / 32; wave++) sum += sums[wave];
    a.out[block_x()] = sum;
}

KERNEL(wave_exchanges, 32, ProbeArgs) {
    const u32 lane = thread_id(), value = a.in[lane];
    a.out[lane] = shuffle(value, lane + 3);
    a.out[32 + lane] = ballot(value & 1);
    a.out[64 + lane] = wave_max_u32(value);
}

// Six results for each three inputs.
KERNEL(arithmetic, 64, ProbeArgs) {
    const u32 i = block_x() * 64 + thread_id(), x = a.in[3 * i], y = a.in[3 * i + 1], z = a.in[3 * i + 2];
    u32 *out = a.out + 6 * i;
    out[0] = dot4(x, y, z);
    out[1] = pick_bytes(x, y, z & 0xffff7777);
    out[2] = funnel_right(x, y, z & 31);
    out[3] = as_u32(from_half(i));
    out[4] = to_half(as_f32(x));
    out[5] = round_i32(as_f32(x));
}

// Thread 1 posts a request while thread 0 already waits for the reply.
KERNEL(ask_host, 64, ProbeArgs) {
    SHARED u32 reply;
    if (thread_id() == 0) {
        const u64 start = clock_ns();
        while (!(reply = load_fresh(a.in)) && clock_ns() - start < 60000000000ull) spin_pause();
    }
    if (thread_id() == 1) store_fresh(a.out, 1);
    barrier();
    if (thread_id() == 63) a.out[1] = reply;
}

// Thread 0 writes and thread `count` reads, with no barrier between.
KERNEL(missing_barrier, 64, ProbeArgs) {
    SHARED u32 note;
    if (thread_id() == 0) note = block_x();
    if (thread_id() == a.count) a.out[block_x()] = note;
}

KERNEL(unwritten_shared, 32, ProbeArgs) {
    SHARED u32 notes[4];
    a.out[0] = notes[a.count];
    barrier();
    notes[a.count] = 7;
}

KERNEL(divergent_barrier, 64, ProbeArgs) {
    if (thread_id() < a.count) barrier();
    barrier();
}

KERNEL(store_at, 32, ProbeArgs) { *(u32 *)((u8 *)a.out + (i32)a.count) = 5; }
