// Several dense matrices, each of its own format, applied to one input in one launch. Bound by reading the weights.
// Grid: x counts blocks of rows through all the matrices, y windows of tokens.
#include "row_products.cuh"

template <u32 W> DEVICE void project(const ProjectArgs &a) {
    SHARED f32 waves[PRODUCT_THREADS / 32][W][2];
    u32 index = 0, first_block = 0;
    while (block_x() >= a.products[index].block_end) first_block = a.products[index++].block_end;
    const Product &product = a.products[index];
    u32 lanes = product.lanes, rows = product.weights.rows;
    u32 row = 2 * (((block_x() - first_block) * PRODUCT_THREADS + thread_id()) >> popcount(lanes - 1));

    Tokens<W> tokens;
    tokens.count = min_u32(W, a.tokens - block_y() * W);
#pragma unroll
    for (u32 t = 0; t < W; t++) tokens.rows[t] = block_y() * W + t;
    f32 sums[W][2];
    multiply_pair<true>(product.weights, product.weights.data, row, a.input, tokens, lanes, sums);

    if (lanes > 32) {
#pragma unroll
        for (u32 t = 0; t < W; t++)
            if (lane_id() == 0) waves[wave_id()][t][0] = sums[t][0], waves[wave_id()][t][1] = sums[t][1];
        barrier();
    }
    if (thread_id() & (lanes - 1)) return;
#pragma unroll
    for (u32 t = 0; t < W; t++) {
        if (t >= tokens.count) break;
#pragma unroll
        for (u32 r = 0; r < 2; r++) {
#pragma unroll 1
            for (u32 wave = 1; wave < lanes / 32; wave++) sums[t][r] += waves[wave_id() + wave][t][r];
            if (row + r < rows) product.out[(u64)tokens.rows[t] * rows + row + r] = sums[t][r] * product.scale;
        }
    }
}

RESIDENT_BLOCKS(project_one, 4)
KERNEL(project_one, PRODUCT_THREADS, ProjectArgs) { project<1>(a); }
RESIDENT_BLOCKS(project_window, 2)
KERNEL(project_window, PRODUCT_THREADS, ProjectArgs) { project<WINDOW>(a); }
