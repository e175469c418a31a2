// The prelude for NVIDIA, sm_75 and later.
#pragma once

template <class Kernel> constexpr u32 RESIDENT = 1;
#define RESIDENT_BLOCKS(name, blocks, from_sm_100) \
    template <> constexpr u32 RESIDENT<struct name##_tag> = __CUDA_ARCH__ < 1000 ? blocks : from_sm_100;

// A kernel takes one structure from abi.cuh, named `a` in its body.
#define KERNEL(name, threads, Args)                                                  \
    struct name##_tag;                                                               \
    extern "C" __global__ __launch_bounds__(threads, RESIDENT<name##_tag>) void name( \
        const __grid_constant__ Args a)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__ __align__(16)
#define TABLE __device__ const __align__(16)

DEVICE u32 thread_id() { return threadIdx.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }
DEVICE u32 grid_x() { return gridDim.x; }

DEVICE void barrier() { __syncthreads(); }
// Orders one wave's accesses to shared memory.
DEVICE void wave_barrier() { __syncwarp(); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 wave_max_u32(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (u32 mask = 16; mask; mask >>= 1) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

DEVICE u32 popcount(u32 bits) { return __popc(bits); }
// `sum` plus the dot product of four signed bytes.
DEVICE i32 dot4(u32 x, u32 y, i32 sum) { return __dp4a((i32)x, (i32)y, sum); }
// Byte i of the result is the byte of `high:low` that nibble i of `picks` names. Those four nibbles must be under 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(picks));
    return picked;
}
// The low word of `high:low` shifted right by `shift` modulo 32.
DEVICE u32 funnel_right(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

// Hides that a value is constant, as the compiler would load it anew for each permute. No grid has 2^30 blocks.
DEVICE u32 in_register(u32 value) { return value ^ (thread_id() & grid_x() >> 30); }

// Here a nibble of 8 or more makes `pick_bytes` spread its byte's top bit. So these of common.cuh are one instruction.
#define PERMUTES_SIGNS
DEVICE u32 sign_masks(u32 bytes) { return pick_bytes(bytes, 0, 0xba98); }
DEVICE u32 byte_pair(u32 low, u32 high, u32 i) { return pick_bytes(low, high, 0xcc40 + 0x1111 * i); }

// For batch.cuh: `sums` += A B, with operands laid out over the lanes as PTX documents for m16n8k32 and m16n8k16.
#define HAS_BYTE_MMA
DEVICE void mma_bytes(const u32 (&a)[4], u32 b0, u32 b1, i32 (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%4}, {%8}, {%0, %1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%5}, {%8}, {%2, %3};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%6}, {%9}, {%0, %1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%7}, {%9}, {%2, %3};"
#endif
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#if __CUDA_ARCH__ >= 800
#define HAS_BF16_MMA
DEVICE void mma_bf16(const u32 (&a)[4], u32 b0, u32 b1, f32 (&sums)[4]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

DEVICE f32 as_f32(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_u32(f32 value) { return __float_as_uint(value); }
DEVICE f32 from_half(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE u16 to_half(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#if __CUDA_ARCH__ >= 800
// Replaces the portable version in common.cuh.
#define PACKS_HALVES
DEVICE u32 pack_halves(f32 low, f32 high) {
    u32 packed;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}
#endif
DEVICE f32 mul_add(f32 x, f32 y, f32 z) { return __fmaf_rn(x, y, z); }
DEVICE f32 exp_f32(f32 x) { return __expf(x); }
DEVICE f32 log_f32(f32 x) { return logf(x); }
DEVICE f32 sqrt_f32(f32 x) { return sqrtf(x); }
DEVICE f32 rsqrt_f32(f32 x) { return rsqrtf(x); }
DEVICE f32 abs_f32(f32 x) { return fabsf(x); }
DEVICE f32 max_f32(f32 x, f32 y) { return fmaxf(x, y); }
// To the nearest, ties to even.
DEVICE i32 round_i32(f32 x) { return __float2int_rn(x); }

// A hint that a cache line will be read soon.
DEVICE void prefetch_line(const u8 *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Loads 16 bytes of global memory that the caches need not keep.
template <class Words> DEVICE Words load_once(const u8 *address) {
    uint4 words = __ldcs((const uint4 *)address);
    return {{words.x, words.y, words.z, words.w}};
}
// Dynamic shared memory, sized by the launch.
DEVICE u8 *sized_shared() {
    extern __shared__ __align__(16) u8 bytes[];
    return bytes;
}
// Copies 16 aligned bytes to shared memory. They are there after this thread's `await_copies`.
DEVICE void copy_async(u8 *to, const u8 *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from));
#else
    *(uint4 *)to = *(const uint4 *)from;
#endif
}
// Replaces the portable version in common.cuh.
#define HAS_COPY
#if __CUDA_ARCH__ >= 800
// The condition is a predicate, since a branch would have each copy work out its addresses anew.
#define COPY_IF(cache, hint, policy)                                                                   \
    asm volatile("{.reg .pred p; .reg .b64 once; setp.ne.u32 p, %3, 0;"                                \
                 "createpolicy.fractional.L2::evict_first.b64 once;"                                   \
                 "@p cp.async." cache ".shared.global" hint " [%0], [%1], %2" policy ";}"              \
                 ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from), "n"(sizeof(T)), "r"((u32)real))
#else
#define COPY_IF(...) (real ? void(*to = *from) : void())
#endif
template <class T, Reuse REUSE> struct Copy {
    DEVICE void start(T *to, const T *from, bool real) {
        if constexpr (REUSE == Reuse::Nearby) COPY_IF("ca", "", "");
        else if constexpr (REUSE == Reuse::Elsewhere) COPY_IF("cg", "", "");
        else COPY_IF("cg", ".L2::cache_hint", ", once");
    }
    DEVICE void finish(T *, bool) {}
};
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
// Programmatic dependent launch: from sm_90 on, a launch may start once all blocks of the previous one have called
// `release_next`. It then waits for that one to end in `await_launch`.
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Keeps the compiler from splitting an address in global memory into parts, which it would add anew for each use.
DEVICE const u8 *opaque(const u8 *address) {
#if __CUDA_ARCH__ >= 800
    asm("" : "+l"(address));
#endif
    return address;
}
// Tells the compiler where a stored pointer points, as a generic load is slower.
DEVICE const u8 *in_global_memory(const u8 *address) {
    __builtin_assume(__isGlobal(address));
    return address;
}
// The compiler for sm_100 and later starts multiplies so early that it spills. It moves nothing past this instruction,
// which only counts an event for profilers.
DEVICE void keep_order() {
#if __CUDA_ARCH__ >= 1000
    asm volatile("pmevent 0;");
#endif
}
// Returns the old value. Works on shared and device memory.
DEVICE u32 atomic_add(u32 *counter, u32 amount) { return atomicAdd(counter, amount); }
// Bypasses the caches, for memory that the host or another block writes or reads while the kernel runs.
DEVICE u32 load_fresh(const u32 *address) { return *(const volatile u32 *)address; }
DEVICE void store_fresh(u32 *address, u32 value) { *(volatile u32 *)address = value; }
DEVICE void fence_system() { __threadfence_system(); }
DEVICE u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
// Called in each iteration of a loop that polls the host.
DEVICE void spin_pause() {}
