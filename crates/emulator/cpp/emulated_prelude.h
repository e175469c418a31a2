// The prelude for the host. prelude_nvidia.cuh says what each name does.
// Each kernel file becomes a library of its own, whose thread-local storage is its shared memory.
#pragma once

#include "lane.h"

namespace emulator {

static thread_local Lane *current;

extern "C" {
[[gnu::visibility("default")]] Module cuesta_module = {nullptr, [] { return &current; }};
}

[[gnu::always_inline, gnu::no_sanitize("alignment")]] inline u32 stop(Stop why, Site site, u32 value = 0,
                                                                      u32 operand = 0) {
    Lane *lane = current;
    lane->stop = why;
    // By field: a copy of the whole goes through the stack, and stalls there.
    lane->site.file = site.file;
    lane->site.line = site.line;
    lane->value = value;
    lane->operand = operand;
    current = lane = static_cast<Lane *>(switch_fibre(lane, lane->next));
    return lane->result;
}

template <typename Args, void (*body)(const Args &)> struct Listed : Kernel {
    Listed(const char *name, u32 threads) : Kernel{name, threads, sizeof(Args), start, cuesta_module.kernels} {
        cuesta_module.kernels = this;
    }

    static void start(Fibre *, Fibre *self) {
        current = static_cast<Lane *>(self);
        body(*static_cast<const Args *>(current->block->arguments));
        stop(Stop::Exit, Site());
    }
};

// The compiler's alignment and bounds checks call these, with a record that starts with the file and the line.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void *site, void *) {
    current->block->fail(MISALIGNED_ADDRESS, "misaligned address", *static_cast<Site *>(site));
}
extern "C" void __ubsan_handle_out_of_bounds_abort(void *site, void *) {
    current->block->fail(ILLEGAL_ADDRESS, "array index out of bounds", *static_cast<Site *>(site));
}

}  // namespace emulator

#define KERNEL(name, threads, Args)                                    \
    static void name(const Args &__restrict__ a);                      \
    static emulator::Listed<Args, name> listed_##name(#name, threads); \
    static void name(const Args &__restrict__ a)
#define DEVICE inline
#define SHARED static thread_local __attribute__((aligned(16)))
#define TABLE static const __attribute__((aligned(16)))

DEVICE u32 thread_id() { return emulator::current->id; }
DEVICE u32 block_x() { return emulator::current->block->index[0]; }
DEVICE u32 block_y() { return emulator::current->block->index[1]; }
DEVICE u32 block_z() { return emulator::current->block->index[2]; }
DEVICE u32 grid_x() { return emulator::current->block->grid_x; }

DEVICE void barrier(emulator::Site site = {}) { emulator::stop(emulator::Stop::Barrier, site); }
DEVICE void wave_barrier(emulator::Site site = {}) { emulator::stop(emulator::Stop::WaveBarrier, site); }
DEVICE u32 shuffle(u32 value, u32 lane, emulator::Site site = {}) {
    return emulator::stop(emulator::Stop::Shuffle, site, value, lane);
}
DEVICE u32 shuffle_xor(u32 value, u32 mask, emulator::Site site = {}) {
    return emulator::stop(emulator::Stop::ShuffleXor, site, value, mask);
}
DEVICE u32 ballot(bool vote, emulator::Site site = {}) { return emulator::stop(emulator::Stop::Ballot, site, vote); }
DEVICE u32 wave_max_u32(u32 value, emulator::Site site = {}) {
    return emulator::stop(emulator::Stop::WaveMax, site, value);
}

DEVICE u32 popcount(u32 bits) { return __builtin_popcount(bits); }
DEVICE i32 dot4(u32 x, u32 y, i32 sum) {
    const auto product = [&](u32 shift) { return (i8)(x >> shift) * (i8)(y >> shift); };
    return (u32)sum + (product(0) + product(8) + product(16) + product(24));
}
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks, emulator::Site site = {}) {
    if (picks & 0x8888) emulator::current->block->fail(emulator::LAUNCH_FAILED, "a byte pick above 7", site);
    const auto pick = [&](u32 i) { return (u32)(u8)(((u64)high << 32 | low) >> (picks >> 4 * i & 7) * 8) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}
DEVICE u32 funnel_right(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> (shift & 31); }

DEVICE f32 as_f32(u32 bits) { return __builtin_bit_cast(f32, bits); }
DEVICE u32 as_u32(f32 value) { return __builtin_bit_cast(u32, value); }
DEVICE f32 from_half(u16 bits) {
    const u32 sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7fff;
    if (magnitude < 0x400) return as_f32(sign | as_u32(magnitude * 0x1p-24f));
    return as_f32(sign | (magnitude + (magnitude < 0x7c00 ? 112 << 10 : 224 << 10)) << 13);
}
DEVICE u16 to_half(f32 value) {
    const u32 sign = as_u32(value) >> 16 & 0x8000, magnitude = as_u32(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7fff;
    if (as_f32(magnitude) >= 65520.0f) return sign | 0x7c00;
    if (as_f32(magnitude) < 0x1p-14f) return sign | (u32)__builtin_rintf(as_f32(magnitude) * 0x1p24f);
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}
#ifdef __F16C__
#define DOTS_HALVES
template <class Words> DEVICE f32 dot_halves(const Words (&x)[2], const Words (&y)[2], f32 sum) {
    typedef short Halves __attribute__((vector_size(16)));
    const auto floats = [](const Words &words) {
        return __builtin_ia32_vcvtph2ps256(__builtin_bit_cast(Halves, words));
    };
    const auto eight = floats(x[0]) * floats(y[0]) + floats(x[1]) * floats(y[1]);
    const auto four = __builtin_ia32_vextractf128_ps256(eight, 0) + __builtin_ia32_vextractf128_ps256(eight, 1);
    return sum + ((four[0] + four[2]) + (four[1] + four[3]));
}
#endif
DEVICE f32 mul_add(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
DEVICE f32 exp_f32(f32 x) { return __builtin_expf(x); }
DEVICE f32 log_f32(f32 x) { return __builtin_logf(x); }
DEVICE f32 sqrt_f32(f32 x) { return __builtin_sqrtf(x); }
DEVICE f32 rsqrt_f32(f32 x) { return 1.0f / __builtin_sqrtf(x); }
DEVICE f32 abs_f32(f32 x) { return __builtin_fabsf(x); }
DEVICE f32 max_f32(f32 x, f32 y) { return x > y || y != y ? x : y; }
// As on a GPU, it saturates and NaN gives zero.
DEVICE i32 round_i32(f32 x) {
    if (abs_f32(x) < 0x1p31f) return (i32)__builtin_rintf(x);
    return x != x ? 0 : x > 0 ? 0x7fffffff : -0x7fffffff - 1;
}

DEVICE void prefetch_line(const u8 *) {}
template <class Words> DEVICE Words load_once(const u8 *address) { return *(const Words *)address; }
DEVICE u8 *sized_shared() { return emulator::current->block->sized_shared; }
DEVICE void copy_async(u8 *to, const u8 *from) {
    typedef u32 Sixteen __attribute__((vector_size(16)));
    *(Sixteen *)to = *(const Sixteen *)from;
}
DEVICE void await_copies() {}
DEVICE void release_next() {}
DEVICE void await_launch() {}
DEVICE const u8 *opaque(const u8 *address) { return address; }
DEVICE const u8 *in_global_memory(const u8 *address) { return address; }
DEVICE void keep_order() {}
DEVICE u32 atomic_add(u32 *counter, u32 amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }
DEVICE u32 load_fresh(const u32 *address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
DEVICE void store_fresh(u32 *address, u32 value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }
DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE u64 clock_ns() { return emulator::current->block->clock_ns(); }
DEVICE void spin_pause(emulator::Site site = {}) { emulator::stop(emulator::Stop::Pause, site); }
