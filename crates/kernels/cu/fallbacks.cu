// Fallbacks for the kernels that prefill cannot do without, on dot products in place of matrix instructions.
#define PLAIN_FRAGMENTS
#include "delta_net_chunks.cuh"
#include "hyper_mix.cuh"
#include "gemm_quantised.cuh"

KERNEL(gemm_quants_plain, 128, GemmArgs) {
    Scaling scaling = Scaling::OneScale;
    with_block_format(a.matmuls[0].weights.format, [&](auto format) { scaling = scaling_of<decltype(format)>(); });
    if (scaling == Scaling::InPairs) multiply_quantised<Scaling::InPairs>(a);
    else if (scaling == Scaling::OneScale) multiply_quantised<Scaling::OneScale>(a);
    else if (scaling == Scaling::WithOffset) multiply_quantised<Scaling::WithOffset>(a);
    else if (scaling == Scaling::ShortBlocks) multiply_quantised<Scaling::ShortBlocks>(a);
    else multiply_quantised<Scaling::TwoScales>(a);
}

KERNEL(gemm_floats_plain, 256, GemmArgs) { multiply_floats(a); }
KERNEL(hyper_mix_plain, 256, HyperPrefillArgs) { mix_streams(a); }
KERNEL(delta_net_solve_plain, 128, DeltaNetArgs) { solve_chunks(a); }
KERNEL(delta_net_recur_plain, 128, DeltaNetArgs) { recur_chunks(a); }
