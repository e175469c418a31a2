//! The weights that always live on the GPU: where each goes, in what form, and their upload.

use std::collections::HashMap;

use cuesta_formats::{Format, Gguf, Read, dequantize, quantize};
use cuesta_kernels::abi;
use cuesta_model::{LoadObserver, LoadStage, Op, Program, Source, Weights};
use cuesta_simd::Pool;

use crate::carve::Carver;
use crate::error::Result;
use crate::experts::Slab;
use crate::gpu::Gpu;
use crate::parallel::in_parallel;
use crate::pinned::Pinned;
use crate::repack;

/// Weights go to the GPU through a pinned buffer of this size.
const STAGING_BYTES: usize = 32 << 20;

/// How a matrix's rows are rewritten for the GPU.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Unchanged,
    /// As `repack` writes them.
    Aligned,
    Converted(Format),
    /// Rounded to Q8_0, and aligned.
    Rounded,
}

impl Form {
    fn for_matmul(format: Format) -> Form {
        match format {
            Format::Q8_0 | Format::Q3K | Format::Q6K => Form::Aligned,
            Format::Fp8 => Form::Converted(Format::F16),
            _ => Form::Unchanged,
        }
    }

    /// The hyper-connection kernels take f32 activations, and read only floats and Q8_0. A block of that must not span
    /// two streams, which have `width` columns each.
    fn for_hyper_connection(weights: &Weights, width: usize, rounded: bool) -> Form {
        let has_whole_blocks = weights.columns.is_multiple_of(32) && width.is_multiple_of(32);
        match weights.format {
            Format::Q8_0 if has_whole_blocks => Form::Aligned,
            _ if rounded && has_whole_blocks => Form::Rounded,
            Format::F32 | Format::F16 | Format::Bf16 => Form::Unchanged,
            _ => Form::Converted(Format::F16),
        }
    }

    /// The kernels' format id and the bytes from one row to the next.
    fn describe(self, weights: &Weights) -> (u32, usize) {
        match (self, weights.format) {
            (Form::Unchanged, format) => (format.id(), weights.row_bytes()),
            (Form::Converted(format), _) => (format.id(), format.row_bytes(weights.columns)),
            (Form::Aligned, Format::Q3K) => (abi::ALIGNED_Q3_K, weights.columns / 256 * 112),
            (Form::Aligned, Format::Q6K) => (abi::ALIGNED_Q6_K, weights.row_bytes().next_multiple_of(16)),
            (Form::Aligned | Form::Rounded, _) => {
                (abi::ALIGNED_Q8_0, Format::Q8_0.row_bytes(weights.columns).next_multiple_of(16))
            }
        }
    }

    fn rewrite_row(self, stored: Format, columns: usize, from: &[u8], to: &mut [u8]) {
        match (self, stored) {
            (Form::Rounded, _) => {
                let mut rounded = vec![0; Format::Q8_0.row_bytes(columns)];
                Form::Converted(Format::Q8_0).rewrite_row(stored, columns, from, &mut rounded);
                Form::Aligned.rewrite_row(Format::Q8_0, columns, &rounded, to);
            }
            (Form::Unchanged, _) => to.copy_from_slice(from),
            (Form::Converted(format), _) => {
                let mut values = vec![0.0; columns];
                dequantize(stored, from, &mut values);
                quantize(format, &values, to);
            }
            (Form::Aligned, Format::Q3K) => repack::q3_k(from, to),
            (Form::Aligned, Format::Q6K) => repack::q6_k(from, to),
            (Form::Aligned, _) => repack::q8_0(from, to),
        }
    }
}

struct Placed {
    weights: Weights,
    form: Form,
    matrix: abi::Matrix,
}

pub struct Dense {
    placed: HashMap<(usize, u64), Placed>,
    /// These stay on the host, which looks each token up.
    embeddings: Vec<Weights>,
    hyper_q8: bool,
}

impl Dense {
    pub fn lay_out(program: &Program, hyper_q8: bool, carver: &mut Carver) -> Dense {
        let embeddings = program.inputs.iter().filter_map(|input| match &input.source {
            Source::Embedding { table, .. } => Some(table.clone()),
            _ => None,
        });
        let mut dense = Dense { placed: HashMap::new(), embeddings: embeddings.collect(), hyper_q8 };
        program.ops.iter().for_each(|op| dense.place_op(op, carver));
        if let Some(draft) = &program.draft {
            dense.place(&draft.embedding_norm, Form::Converted(Format::F32), carver);
            dense.place(&draft.stream_norm, Form::Converted(Format::F32), carver);
            dense.place(&draft.projection, Form::for_matmul(draft.projection.format), carver);
            draft.ops.iter().for_each(|op| dense.place_op(op, carver));
        }
        dense
    }

    fn place_op(&mut self, op: &Op, carver: &mut Carver) {
        let mut vectors = Vec::new();
        match op {
            Op::Norm { weight, .. } => vectors.push(weight),
            Op::Matmuls { matmuls, .. } => {
                for matmul in matmuls {
                    self.place(&matmul.weights, Form::for_matmul(matmul.weights.format), carver);
                }
            }
            Op::HyperRead(read) => {
                vectors.push(&read.norm);
                let inject = read.inject.iter().map(|inject| (&inject.0, false));
                for (matrix, rounded) in
                    [(&read.down, self.hyper_q8), (&read.up, self.hyper_q8)].into_iter().chain(inject)
                {
                    self.place(matrix, Form::for_hyper_connection(matrix, read.out.width, rounded), carver);
                }
            }
            Op::NgramMix(mix) => vectors.extend([&mix.key_norm, &mix.query_norm, &mix.conv_norm, &mix.conv]),
            Op::DeltaNet(net) => vectors.extend([&net.conv, &net.decay_rate, &net.step_bias, &net.norm]),
            Op::Attention(attention) => {
                vectors.extend(attention.norms.iter().flat_map(|(query, key)| [query, key]));
                vectors.extend(attention.indexer.iter().flat_map(|indexer| [&indexer.query_norm, &indexer.key_norm]));
            }
            Op::Experts(experts) => {
                vectors.extend(experts.scale_tensors().into_iter().flatten());
                if let Some(shared) = &experts.shared {
                    let slab = Slab::new([&shared.gate, &shared.up, &shared.down]);
                    let start = carver.bytes(slab.bytes);
                    for (part, offset) in [&shared.gate, &shared.up, &shared.down].into_iter().zip(slab.offsets()) {
                        self.place_at(part, Form::Unchanged, start + offset as u64);
                    }
                }
            }
            Op::Copy { .. } | Op::Add { .. } | Op::HyperWrite { .. } | Op::SelectOutputs { .. } => {}
        }
        vectors.into_iter().for_each(|vector| self.place(vector, Form::Converted(Format::F32), carver));
    }

    fn place(&mut self, weights: &Weights, form: Form, carver: &mut Carver) {
        if !self.placed.contains_key(&(weights.shard, weights.offset)) {
            self.place_at(weights, form, carver.bytes(weights.rows * form.describe(weights).1));
        }
    }

    fn place_at(&mut self, weights: &Weights, form: Form, data: u64) {
        let (format, row_bytes) = form.describe(weights);
        let (rows, columns) = (weights.rows as u32, weights.columns as u32);
        let matrix = abi::Matrix { data, format, rows, columns, row_bytes: row_bytes as u32 };
        self.placed.insert((weights.shard, weights.offset), Placed { weights: weights.clone(), form, matrix });
    }

    /// Panics unless `weights` belongs to the program that was laid out.
    pub fn matrix(&self, weights: &Weights) -> abi::Matrix {
        self.placed[&(weights.shard, weights.offset)].matrix
    }

    pub fn address(&self, weights: &Weights) -> u64 {
        self.matrix(weights).data
    }

    /// What [`Dense::upload`] passes the weights through.
    pub fn staging(&self, gpu: &Gpu) -> Result<Pinned<u8>> {
        let widest = self.placed.values().map(|placed| placed.matrix.row_bytes as usize).max().unwrap_or(0);
        Pinned::new(&gpu.device, STAGING_BYTES.max(widest))
    }

    /// Also copies the token embedding to RAM, as the file is not mapped. The weights leave no new copy in the page
    /// cache.
    pub fn upload(
        &self,
        file: &Gguf,
        gpu: &Gpu,
        mut staging: Pinned<u8>,
        pool: &mut Pool,
        observer: &LoadObserver,
    ) -> Result<()> {
        let mut placed: Vec<_> = self.placed.values().collect();
        placed.sort_by_key(|placed| (placed.weights.shard, placed.weights.offset));
        let total = placed.iter().map(|placed| placed.weights.rows as u64 * u64::from(placed.matrix.row_bytes)).sum();
        let meter = observer.begin(LoadStage::Dense, total);
        self.embeddings.iter().try_for_each(|table| file.hold(table.shard, table.offset, table.byte_len()))?;
        for placed in placed {
            let row_bytes = placed.matrix.row_bytes as usize;
            let batch = staging.items().len() / row_bytes;
            for first in (0..placed.weights.rows).step_by(batch) {
                let staged = &mut staging.items_mut()[..batch.min(placed.weights.rows - first) * row_bytes];
                placed.stage(file, first, staged, pool)?;
                gpu.write(placed.matrix.data + (first * row_bytes) as u64, staged)?;
                meter.advance(staged.len() as u64);
            }
        }
        Ok(())
    }
}

impl Placed {
    /// Fills `staged` with the rows from `first` on.
    fn stage(&self, file: &Gguf, first: usize, staged: &mut [u8], pool: &mut Pool) -> Result<()> {
        let (from_bytes, to_bytes) = (self.weights.row_bytes(), self.matrix.row_bytes as usize);
        let rows_each = ((256 << 10) / to_bytes).max(1);
        let parts = staged.chunks_mut(rows_each * to_bytes).enumerate();
        in_parallel(pool, parts, |(index, part)| {
            let mut rows = vec![0; part.len() / to_bytes * from_bytes];
            let offset = self.weights.offset + ((first + index * rows_each) * from_bytes) as u64;
            let read = Read { shard: self.weights.shard, offset, out: &mut rows };
            file.read_for_load(read, &mut Vec::new())?;
            for (from, to) in rows.chunks_exact(from_bytes).zip(part.chunks_exact_mut(to_bytes)) {
                self.form.rewrite_row(self.weights.format, self.weights.columns, from, to);
            }
            Ok(())
        })
    }
}
