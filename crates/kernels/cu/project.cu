// Several dense matrices, each of its own format, applied to one input in one launch. Bound by reading the weights.
// Grid: x counts blocks of rows through all the matrices, y windows of tokens.
#include "row_products.cuh"

template <u32 W> DEVICE void project(const ProjectArgs &a) {
    u32 index = 0, first_block = 0;
    while (block_x() >= a.products[index].block_end) first_block = a.products[index++].block_end;
    const Product &product = a.products[index];
    const Matrix &matrix = product.weights;
    u32 shift = popcount(2 * PRODUCT_THREADS - 1) - popcount(product.lanes - 1);
    u32 first_row = (block_x() - first_block) << shift, first_token = block_y() * WINDOW;
    u32 count = W == 1 ? 1 : min_u32(WINDOW, a.tokens - first_token);
    RowPair pair =
        request_rows(matrix, matrix.data, product.row_ids, first_row, product.lanes, 0, thread_id(), PRODUCT_THREADS);
    await_previous(a.link);
    await_rows();

    Sums sums = {(f32 *)(sized_shared() + a.sums_offset), product.lanes};
#pragma unroll 1
    for (u32 first = 0; first < count; first += W) {
        Tokens<W> tokens;
        tokens.count = min_u32(W, count - first);
#pragma unroll
        for (u32 t = 0; t < W; t++) tokens.values[t] = tokens.codes[t] = first_token + first + t;
        multiply_pair<true>(matrix, pair, a.input, tokens, sums, first);
    }
    barrier();
    for (u32 i = thread_id(); i < count << shift; i += PRODUCT_THREADS) {
        u32 t = i >> shift, row = i - (t << shift);
        if (first_row + row < matrix.rows)
            product.out[(u64)(first_token + t) * matrix.rows + first_row + row] = sums.of_row(t, row) * product.scale;
    }
}

RESIDENT_BLOCKS(project_one, 8, 6)
KERNEL(project_one, PRODUCT_THREADS, ProjectArgs) { project<1>(a); }
RESIDENT_BLOCKS(project_window, 5, 4)
KERNEL(project_window, PRODUCT_THREADS, ProjectArgs) { project<CHUNK>(a); }
