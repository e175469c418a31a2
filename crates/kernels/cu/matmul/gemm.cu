// The GEMM kernels of prefill, one for each `Scaling`, and those that prepare their operands.
#include "gemm_float.cuh"
#include "gemm_quantised.cuh"
#include "runs.cuh"

RESIDENT_BLOCKS(gemm_in_pairs, 2, 2)
KERNEL(gemm_in_pairs, 128, GemmArgs) { multiply_quantised<Scaling::InPairs>(a); }
RESIDENT_BLOCKS(gemm_one_scale, 2, 2)
KERNEL(gemm_one_scale, 128, GemmArgs) { multiply_quantised<Scaling::OneScale>(a); }
RESIDENT_BLOCKS(gemm_with_offset, 2, 2)
KERNEL(gemm_with_offset, 128, GemmArgs) { multiply_quantised<Scaling::WithOffset>(a); }
RESIDENT_BLOCKS(gemm_two_scales, 2, 2)
KERNEL(gemm_two_scales, 128, GemmArgs) { multiply_quantised<Scaling::TwoScales>(a); }
RESIDENT_BLOCKS(gemm_short_blocks, 2, 2)
KERNEL(gemm_short_blocks, 128, GemmArgs) { multiply_quantised<Scaling::ShortBlocks>(a); }
RESIDENT_BLOCKS(gemm_floats, 2, 2)
KERNEL(gemm_floats, 256, GemmArgs) { multiply_floats(a); }

// Quantises `out` from its own values. Bound by VRAM bandwidth.
KERNEL(quantize_runs, 256, ActivateArgs) {
    Eight own = eight_of(a);
    f32 values[8];
    load_floats(a.out.values + (u64)own.row * a.out.width + min_u32(own.column, a.columns - 8), values);
    write_run(a, own, values);
}

KERNEL(unpack_weights, 256, UnpackArgs) { unpack_matrix(a); }
