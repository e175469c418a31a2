// Dense GEMV: out = scale * W x for several matrices of any formats with one input, in one launch (see gemv.cuh). Bound
// by reading the weights from VRAM. Grid: x blocks of rows through all the matrices, y tokens.
#include "gemv.cuh"

RESIDENT_BLOCKS(gemv, 8, 6)
KERNEL(gemv, GEMV_THREADS, GemvArgs) {
    const Matmul &matmul = block_matmul(a);
    const Matrix &matrix = matmul.weights;
    u32 rows = 2 * GEMV_THREADS >> matmul.shift, first_row = (block_x() - matmul.first_block) * rows;
    RowPair pair =
        request_rows(matrix, matrix.data, matmul.row_ids, first_row, matmul.shift, 0, thread_id(), GEMV_THREADS);
    await_previous(a.link);
    await_rows();

    RowSums sums = {(f32 *)(sized_shared() + a.sums_offset), matmul.shift};
    multiply_pairs<true>(matrix, pair, token_of(a.input, block_y()), sums);
    if (thread_id() < rows && first_row + thread_id() < matrix.rows)
        write_result(a, matmul, block_y(), first_row + thread_id(), sums.of_row(thread_id()));
}
