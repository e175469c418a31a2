//! Launches for dense matrices.

use cuesta_kernels::abi;
use cuesta_model::{Buffer, MAX_DECODE_ROWS, Matmul};

use super::Lowering;
use super::blocks::{batch, gemv, is_float, staged_bytes};
use super::gemm::{gemm_matmul, quantize_runs, unpack, unpacked_bytes};
use crate::command::Launch;
use crate::profile::role;
use crate::sharing::Work;

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, input: Buffer, matmuls: &[Matmul]) {
        let input = self.consume(input);
        for matmuls in matmuls.chunks(abi::MAX_MATMULS as usize) {
            match self.uses_gemm(self.rows) {
                true => self.gemm_matmuls(input, self.rows, matmuls, self.rows * self.target.layout.widths.unpacked),
                false => self.multiply(input, self.rows, matmuls, None),
            }
        }
    }

    /// With several tiles of tokens, as many matrices as fit in `room` bytes of the work area are unpacked first.
    fn gemm_matmuls(&mut self, input: abi::Activations, tokens: usize, matmuls: &[Matmul], mut room: usize) {
        if matmuls.iter().any(|matmul| !matmul.weights.format.is_float()) {
            self.push(quantize_runs(input, tokens, false));
        }
        let pays = tokens > abi::JOB_TOKENS as usize && self.target.matrix_instructions;
        let (mut work, mut parts) = (self.scratch.work(Work::Unpacked), Vec::new());
        for Matmul { weights, out, scale } in matmuls {
            let mut part = gemm_matmul(self.target.layout.dense.matrix(weights), self.overwrite(*out), *scale);
            if let Some(bytes) = unpacked_bytes(weights).filter(|&bytes| pays && bytes <= room) {
                room -= bytes;
                self.push(unpack(&mut part, work.bytes(bytes)));
            }
            parts.push(part);
        }
        self.push_all(self.gemm(input).dense(tokens, &parts), role(&matmuls[0].weights.name));
    }

    /// `listed` is the address and length of a list of the only rows to compute.
    pub(super) fn multiply(
        &mut self,
        input: abi::Activations,
        tokens: usize,
        matmuls: &[Matmul],
        listed: Option<(u64, usize)>,
    ) {
        let layout = self.target.layout;
        if self.uses_gemm(tokens) {
            return self.gemm_matmuls(input, tokens, matmuls, 0);
        }
        let all_rows = matmuls.iter().map(|matmul| matmul.weights.rows as u32).sum();
        let mut parts: Vec<_> =
            matmuls.iter().map(|matmul| (&matmul.weights, self.overwrite(matmul.out), matmul.scale)).collect();
        if self.decode && self.target.hints && matmuls.len() < abi::MAX_MATMULS as usize {
            let next = matmuls.iter().find_map(|matmul| layout.layers.next_router(self.expert_layer, &matmul.weights));
            parts.extend(next.map(|router| (router, self.scratch.next_router, 1.0)));
            self.ran_next_router |= next.is_some();
        }
        // Small matrices first: at the end of the grid they would be a tail that leaves the GPU idle.
        parts.sort_by_key(|(weights, ..)| weights.rows);

        let is_batch = self.is_batch(tokens);
        let lacking = abi::Matmul { first_block: u32::MAX, ..Default::default() };
        let mut args = abi::GemvArgs { input, tokens: tokens as u32, matmuls: [lacking; _], ..Default::default() };
        if self.decode && matmuls[0].out == self.target.program.logits {
            args.copy = self.target.logits;
        }
        let (mut blocks, mut bytes, mut sums_bytes, mut only_floats) = (0, 0, 0, true);
        for (slot, (weights, out, scale)) in args.matmuls.iter_mut().zip(parts) {
            let (row_ids, rows) = listed.unwrap_or((0, weights.rows));
            let matrix = abi::Matrix { rows: rows as u32, ..layout.dense.matrix(weights) };
            let (shift, block_rows) = if is_batch {
                let shift = batch::shift(&matrix, all_rows);
                (shift, batch::block_rows(shift))
            } else {
                let shift = gemv::shift(&matrix, all_rows, abi::GEMV_THREADS, 0);
                let staged = staged_bytes(&matrix, gemv::block_rows(shift), listed.is_some());
                (args.sums_offset, sums_bytes) =
                    (args.sums_offset.max(staged), sums_bytes.max(gemv::sums_bytes(shift)));
                (shift, gemv::block_rows(shift))
            };
            let chunk_bytes = weights.format.row_bytes(abi::BATCH_CHUNK as usize) as u32;
            *slot =
                abi::Matmul { weights: matrix, row_ids, out, scale, shift, chunk_bytes, first_block: blocks as u32 };
            blocks += rows.div_ceil(block_rows as usize);
            bytes += rows * weights.row_bytes();
            only_floats &= is_float(&matrix);
        }
        let (kernel, width) = match tokens {
            _ if !is_batch => (abi::GEMV, 1),
            _ if only_floats => (abi::BATCH_MATMUL_FLOATS, MAX_DECODE_ROWS),
            ..=2 => (abi::BATCH_MATMUL_TWO, 2),
            3..=4 => (abi::BATCH_MATMUL_FOUR, 4),
            _ => (abi::BATCH_MATMUL_EIGHT, 8),
        };
        let shared_bytes = match is_batch {
            true => batch::shared_bytes(kernel.threads, width as u32, if only_floats { 0 } else { input.width }),
            false => args.sums_offset + sums_bytes,
        };
        let launch = Launch::new(kernel, [blocks, tokens.div_ceil(width), 1], args).with_shared(shared_bytes);
        self.push(launch.labelled(role(&matmuls[0].weights.name), bytes));
    }
}
