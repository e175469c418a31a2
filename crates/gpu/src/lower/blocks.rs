//! How the decode matmuls are cut into blocks, for the GEMVs of one token and for the tiles of a batch.
//!
//! How many threads share a row decides the order of its sums, so that depends on the matrix alone, not on the GPU or
//! the batch.

use cuesta_kernels::abi::{self, ExpertArgs, ExpertMatmul, Matrix, Scaling};

const TILE_ROWS: u32 = abi::BATCH_TILE_ROWS;
const FLOAT_BYTES: u32 = size_of::<f32>() as u32;

pub fn scaling(matrix: &Matrix) -> Scaling {
    Scaling::of(matrix.format).expect("the upload converts every format that no kernel reads")
}

pub fn is_float(matrix: &Matrix) -> bool {
    scaling(matrix) == Scaling::Floats
}

/// Shared memory for `rows` rows, which are copied together or, if `listed`, one by one. Floats are not copied.
pub fn staged_bytes(matrix: &Matrix, rows: u32, listed: bool) -> u32 {
    let (copies, bytes) = if listed { (rows, matrix.row_bytes) } else { (1, rows * matrix.row_bytes) };
    if is_float(matrix) { 0 } else { copies * ((bytes + abi::ROW_SLACK) & !15) }
}

/// The three matrices of the routed experts, then the shared expert's if there is one.
fn each_expert(args: &mut ExpertArgs) -> impl Iterator<Item = &mut [ExpertMatmul]> {
    args.matmuls.chunks_mut(3).filter(|own| own[0].weights.rows > 0)
}

/// The largest figure for one of these `parts` of gate, up and down.
fn largest(args: &mut ExpertArgs, parts: &[usize], of: impl Fn(&ExpertMatmul) -> u32) -> u32 {
    each_expert(args).flat_map(|own| parts.iter().map(|&part| of(&own[part]))).fold(0, u32::max)
}

fn cut(matmul: &mut ExpertMatmul, block_rows: u32, shift: u32) {
    *matmul = ExpertMatmul { block_rows, blocks: matmul.weights.rows.div_ceil(block_rows), shift, ..*matmul };
}

/// The arguments, grid and shared memory of a launch.
pub type ExpertLaunch = (ExpertArgs, [u32; 3], u32);

pub mod gemv {
    use super::*;

    /// Threads that keep a large GPU busy.
    const BUSY_THREADS: u32 = 48 << 10;
    /// A block takes fewer rows while its shared memory would exceed this, so that several fit on a multiprocessor.
    const MAX_STAGED_BYTES: u32 = 34 << 10;

    pub fn block_rows(shift: u32) -> u32 {
        (2 * abi::GEMV_THREADS) >> shift
    }

    pub fn sums_bytes(shift: u32) -> u32 {
        block_rows(shift.min(5)) * FLOAT_BYTES
    }

    /// The threads to a pair of rows are doubled, up to `threads`, until each has at most six loads (two if the GPU
    /// would be underfilled) and the rows fit. The launch has `all_rows`, and a block needs `other_bytes` besides.
    pub fn shift(matrix: &Matrix, all_rows: u32, threads: u32, other_bytes: u32) -> u32 {
        let loads = matrix.columns / if is_float(matrix) { 8 } else { 32 };
        let is_enough = |&shift: &u32| {
            loads <= if all_rows.div_ceil(2) << shift < BUSY_THREADS { 2 } else { 6 } << shift
                && staged_bytes(matrix, block_rows(shift), true) + other_bytes <= MAX_STAGED_BYTES
        };
        (1..threads.ilog2()).find(is_enough).unwrap_or(threads.ilog2())
    }

    /// For gate and up, and for down. The same blocks serve the routed experts and the shared one.
    pub fn experts(mut args: ExpertArgs) -> [ExpertLaunch; 2] {
        let (used, input_bytes) = (args.used, (args.hidden_width + args.hidden_width / 4).next_multiple_of(16));
        args.shared_jobs = each_expert(&mut args).count() as u32 - 1;
        [(&[0, 1][..], 0), (&[2], input_bytes)].map(|(parts, input_bytes)| {
            let sides = parts.len() as u32;
            let shift = largest(&mut args, parts, |own| {
                shift(&own.weights, sides * used * own.weights.rows, abi::GEMV_THREADS / sides, input_bytes)
            });
            for own in each_expert(&mut args) {
                parts.iter().for_each(|&part| cut(&mut own[part], block_rows(shift) / sides, shift));
            }
            let staged = |own: &ExpertMatmul| staged_bytes(&own.weights, own.block_rows, false);
            args.second_offset = largest(&mut args, &parts[..1], staged);
            args.sums_offset = args.second_offset + largest(&mut args, &parts[1..], staged) + input_bytes;
            let grid =
                [largest(&mut args, parts, |own| own.blocks), args.shared_jobs + args.tokens * used, args.tokens];
            (args, grid, args.sums_offset + sums_bytes(shift))
        })
    }
}

pub mod batch {
    use super::*;

    /// Waves that keep a GPU busy.
    const BUSY_WAVES: u32 = 1500;
    /// The bytes of an expert's rows in one block: as a rule, and at most.
    const STAGED_BYTES: [u32; 2] = [24 << 10, 32 << 10];
    /// For those rows and their input, so that a codebook fits beside them.
    const SHARED_BYTES: u32 = 38 << 10;

    /// At least two waves share a tile of a dense matrix, as VRAM is slow at shorter runs of a row.
    pub fn shift(matrix: &Matrix, all_rows: u32) -> u32 {
        if is_float(matrix) || 2 * all_rows.div_ceil(TILE_ROWS) < BUSY_WAVES { 2 } else { 1 }
    }

    pub fn block_rows(shift: u32) -> u32 {
        (TILE_ROWS * abi::BATCH_THREADS / 32) >> shift
    }

    /// For the waves' sums of `width` tokens, and for the input if a matrix is quantised.
    pub fn shared_bytes(threads: u32, width: u32, quantised_columns: u32) -> u32 {
        let chunks = (quantised_columns.div_ceil(abi::BATCH_CHUNK) * width).min(abi::BATCH_STAGED_CHUNKS);
        threads / 32 * width * TILE_ROWS * FLOAT_BYTES + chunks * abi::BATCH_TOKEN_BYTES
    }

    /// Of two tokens. A block's last row may read on into them.
    fn input_bytes(matmul: &ExpertMatmul) -> u32 {
        let chunks = if is_float(&matmul.weights) { 0 } else { matmul.weights.columns.div_ceil(abi::BATCH_CHUNK) };
        2 * chunks * abi::BATCH_TOKEN_BYTES
    }

    /// Two tiles where the bytes allow it, and up to two for each wave.
    fn cut_expert(matmul: &mut ExpertMatmul, [usual, max]: [u32; 2]) {
        let waves = abi::EXPERT_THREADS / 32;
        let fitting = |bytes: u32| 1 << (bytes / matmul.weights.row_bytes).max(1).ilog2();
        let rows = fitting(usual).clamp(fitting(max).min(2 * TILE_ROWS), 2 * waves * TILE_ROWS);
        let rows = if is_float(&matmul.weights) { TILE_ROWS } else { rows };
        cut(matmul, rows, (waves / rows.div_ceil(TILE_ROWS)).max(1).ilog2());
    }

    /// For gate and up, and for down.
    pub fn experts(mut args: ExpertArgs) -> [ExpertLaunch; 2] {
        [&[0, 1][..], &[2]].map(|parts| {
            let input_bytes = largest(&mut args, parts, input_bytes);
            let [usual, max] = STAGED_BYTES.map(|bytes| bytes.min(SHARED_BYTES - input_bytes));
            // Each block of down quantises the input anew.
            let usual = if parts == [2] { max } else { usual };
            // A launch's shared memory is that of its largest block, which should not be one of the shared expert's few.
            let mut blocks = [0; 2];
            for ((own, limits), blocks) in each_expert(&mut args).zip([[usual, max], [usual; 2]]).zip(&mut blocks) {
                parts.iter().for_each(|&part| cut_expert(&mut own[part], limits));
                *blocks = parts.iter().map(|&part| own[part].blocks).sum();
            }
            args.shared_jobs = blocks[1].div_ceil(blocks[0]);
            args.second_offset = largest(&mut args, parts, |own| staged_bytes(&own.weights, own.block_rows, false));
            args.codebook_offset = args.second_offset + input_bytes;
            args.sums_offset =
                args.codebook_offset + largest(&mut args, parts, |own| abi::codebook_bytes(own.weights.format));
            let grid = [blocks[0], args.shared_jobs + args.tokens * args.used, 1];
            (args, grid, args.sums_offset + abi::EXPERT_THREADS * FLOAT_BYTES)
        })
    }
}
