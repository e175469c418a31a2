// The kernels that a prompt cannot do without, on dot products in place of matrix instructions.
#define PLAIN_FRAGMENTS
#include "delta_net_chunks.cuh"
#include "hyper_mix.cuh"
#include "tiles_quantised.cuh"

KERNEL(multiply_code_tiles_plain, 256, TileArgs) {
    Kind kind = ONE_SCALE;
    with_block_format(a.products[0].weights.format, [&](auto format) { kind = KIND<decltype(format)>; });
    if (kind == IN_PAIRS) multiply_quantised<IN_PAIRS>(a);
    else if (kind == ONE_SCALE) multiply_quantised<ONE_SCALE>(a);
    else if (kind == WITH_OFFSET) multiply_quantised<WITH_OFFSET>(a);
    else multiply_quantised<TWO_SCALES>(a);
}

KERNEL(multiply_float_tiles_plain, 256, TileArgs) { multiply_floats(a); }
KERNEL(hyper_mix_plain, 256, HyperPromptArgs) { mix_streams(a); }
KERNEL(delta_net_solve_plain, 128, DeltaNetArgs) { solve_chunks(a); }
KERNEL(delta_net_recur_plain, 128, DeltaNetArgs) { recur_chunks(a); }
