// The prelude for AMD, RDNA 2 and later, from clang's builtins alone. prelude_nvidia.cuh says what each name does.
#pragma once

#define KERNEL(name, threads, Args) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name(const Args a)
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared, aligned(16)))
#define TABLE __attribute__((device, aligned(16))) const

DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 block_z() { return __builtin_amdgcn_workgroup_id_z(); }
// The first hidden argument. The dispatch packet has it too, but in the host's memory.
DEVICE u32 grid_x() { return *(const u32 __attribute__((address_space(4))) *)__builtin_amdgcn_implicitarg_ptr(); }

DEVICE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void wave_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE u32 shuffle(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute((lane & 31) * 4, value); }
// `row_xmask`, which the next instruction can take as an operand.
template <u32 MASK> DEVICE u32 xor_in_row(u32 value) {
    return __builtin_amdgcn_update_dpp(0u, value, 0x160 | MASK, 0xf, 0xf, true);
}
// The constant masks of reductions use DPP, which avoids a round trip through the shared memory's crossbar.
DEVICE u32 shuffle_xor(u32 value, u32 mask) {
    switch (__builtin_constant_p(mask) ? mask : 0) {
        case 1: return xor_in_row<1>(value);
        case 2: return xor_in_row<2>(value);
        case 4: return xor_in_row<4>(value);
        case 8: return xor_in_row<8>(value);
        case 16: return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
        default: return shuffle(value, thread_id() ^ mask);
    }
}
DEVICE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
DEVICE u32 wave_max_u32(u32 value) {
#pragma unroll
    for (u32 mask = 16; mask; mask >>= 1) value = __builtin_elementwise_max(value, shuffle_xor(value, mask));
    return value;
}

DEVICE u32 popcount(u32 bits) { return __builtin_popcount(bits); }
DEVICE i32 dot4(u32 x, u32 y, i32 sum) {
#if defined(__GFX10__)
    return __builtin_amdgcn_sdot4(x, y, sum, false);
#else
    return __builtin_amdgcn_sudot4(true, x, true, y, sum, false);
#endif
}
// The instruction takes its picks as bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    const u32 pairs = __builtin_amdgcn_perm(0, picks, 0x04010400);
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
DEVICE u32 funnel_right(u32 low, u32 high, u32 shift) { return __builtin_amdgcn_alignbit(high, low, shift); }

DEVICE f32 as_f32(u32 bits) { return __builtin_bit_cast(f32, bits); }
DEVICE u32 as_u32(f32 value) { return __builtin_bit_cast(u32, value); }
DEVICE f32 from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 to_half(f32 value) { return __builtin_bit_cast(u16, (_Float16)value); }
#define PACKS_HALVES
DEVICE u32 pack_halves(f32 low, f32 high) {
    auto held = [](f32 value) { return to_half(__builtin_amdgcn_fmed3f(value, -65504.0f, 65504.0f)); };
    return held(low) | (u32)held(high) << 16;
}
#define DOTS_HALVES
template <class Words> DEVICE f32 dot_halves(const Words (&x)[2], const Words (&y)[2], f32 sum) {
    auto pair = [](u32 word) { return __builtin_bit_cast(_Float16 __attribute__((ext_vector_type(2))), word); };
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        sum = __builtin_amdgcn_fdot2(pair(x[i / 4].at[i % 4]), pair(y[i / 4].at[i % 4]), sum, false);
    return sum;
}
DEVICE f32 mul_add(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
DEVICE f32 exp_f32(f32 x) { return __builtin_amdgcn_exp2f(x * 1.44269504f); }
DEVICE f32 log_f32(f32 x) { return __builtin_logf(x); }
DEVICE f32 sqrt_f32(f32 x) { return __builtin_sqrtf(x); }
DEVICE f32 rsqrt_f32(f32 x) { return __builtin_amdgcn_rsqf(x); }
DEVICE f32 abs_f32(f32 x) { return __builtin_fabsf(x); }
DEVICE f32 max_f32(f32 x, f32 y) { return __builtin_fmaxf(x, y); }
DEVICE i32 round_i32(f32 x) { return (i32)__builtin_rintf(x); }

// RDNA has no instruction that prefetches for a lane, and its launches never overlap.
DEVICE void prefetch_line(const u8 *) {}
template <class Words> DEVICE Words load_once(const u8 *address) { return *(const Words *)address; }
DEVICE u8 *sized_shared() {
    extern __attribute__((shared, aligned(16))) u8 bytes[];
    return bytes;
}
DEVICE void copy_async(u8 *to, const u8 *from) {
    typedef u32 Sixteen __attribute__((vector_size(16)));
    // Cast to the global address space, since a generic load also stalls those from shared memory.
    *(Sixteen *)to = *(const Sixteen __attribute__((address_space(1))) *)from;
}
DEVICE void await_copies() {}
DEVICE void release_next() {}
DEVICE void await_launch() {}
DEVICE const u8 *opaque(const u8 *address) { return address; }
DEVICE const u8 *in_global_memory(const u8 *address) {
    return (const u8 *)(const u8 __attribute__((address_space(1))) *)(u64)address;
}
DEVICE void keep_order() {}
DEVICE u32 atomic_add(u32 *counter, u32 amount) {
    return __scoped_atomic_fetch_add(counter, amount, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
DEVICE u32 load_fresh(const u32 *address) {
    return __scoped_atomic_load_n(address, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
DEVICE void store_fresh(u32 *address, u32 value) {
    __scoped_atomic_store_n(address, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
// The steady counter runs at 100 MHz.
DEVICE u64 clock_ns() { return __builtin_readsteadycounter() * 10; }
DEVICE void spin_pause() { __builtin_amdgcn_s_sleep(1); }
