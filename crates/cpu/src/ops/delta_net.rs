//! The gated delta net.
//!
//! A token's update `S ← g·S + k δᵀ` is recorded, and applied by the pass of the token after it. That pass also takes
//! `Sᵀk` and `Sᵀq`, from which `δ = β·(v − g·Sᵀk)` and `o = g·Sᵀq + (k·q)·δ` follow. So the state is read and written
//! once a token, and the tokens of a short span can be dropped by forgetting their records.

use std::ops::Range;

use cuesta_formats::Gguf;
use cuesta_model::{Activation, DeltaNet, MAX_DECODE_ROWS};

use super::Operation;
use super::convolution::Convolution;
use crate::lanes::{WIDEST, dispatch, kernels};
use crate::math::{exp, sigmoid, silu};
use crate::memory::{StepBuffers, with_scratch};
use crate::sequence::StateOffsets;
use crate::step::{CpuStep, RowPlace};

/// A head's state is stored in strips of this many value columns, each strip key by key.
const STRIP: usize = 32;

pub struct Net {
    op: DeltaNet,
    convolution: Convolution,
    decay_rate: Vec<f32>,
    step_bias: Vec<f32>,
    norm: Vec<f32>,
    /// The value size, padded to whole strips.
    columns: usize,
    /// Values in a record: `δ`, then `k`, then `g`.
    record: usize,
    /// For each head its state, then [`MAX_DECODE_ROWS`] records.
    heads: Range<usize>,
}

impl Net {
    pub fn new(op: DeltaNet, file: &Gguf, layout: &mut StateOffsets) -> Net {
        let columns = op.value_size.next_multiple_of(STRIP);
        let record = (columns + op.key_size + 1).next_multiple_of(WIDEST);
        Net {
            convolution: Convolution::new(&op.conv, 1, file, layout),
            decay_rate: op.decay_rate.to_f32(file),
            step_bias: op.step_bias.to_f32(file),
            norm: op.norm.to_f32(file),
            heads: layout.fixed(op.value_heads * (op.key_size * columns + MAX_DECODE_ROWS * record)),
            columns,
            record,
            op,
        }
    }
}

/// One value head's part in a span.
pub struct HeadSpan<'a> {
    net: &'a Net,
    head: usize,
    place: &'a RowPlace,
    pending: usize,
    /// The convolved rows of the whole batch.
    qkv: &'a [f32],
    buffers: &'a StepBuffers,
    epsilon: f32,
}

impl Operation for Net {
    fn run(&self, CpuStep { buffers, workers, temporaries, sequences, places, rows, isa, epsilon, .. }: &mut CpuStep) {
        let (op, epsilon) = (&self.op, *epsilon);
        let [qkv, results, _] = temporaries;
        let qkv = qkv.sized::<f32>(rows.len() * op.qkv.width);
        workers.light(qkv, op.qkv.width, |row, out| {
            self.convolution.apply(*isa, sequences, &rows[row], buffers.get(op.qkv), out);
        });
        self.convolution.record(sequences, places, buffers.get(op.qkv));

        // Each span's results lie head by head, so that a head's task writes one run.
        let results = results.sized::<f32>(rows.len() * op.out.width);
        for place in places.iter() {
            let sequence = &mut sequences[place.sequence];
            let (pending, heads) = (sequence.pending, &mut sequence.fixed.values_mut()[self.heads.clone()]);
            let results = (&mut results[place.first_row * op.out.width..], place.count * op.value_size);
            workers.paired((heads, self.heads.len() / op.value_heads), results, |head, memory, results| {
                let span = HeadSpan { net: self, head, place, pending, qkv, buffers, epsilon };
                with_scratch(2 * self.columns + op.key_size * self.columns, |scratch| {
                    dispatch!(isa, run_head(&span, memory, scratch, results));
                });
            });
        }
        buffers.write(op.out, |out, buffers| {
            workers.light(out, op.out.width, |row, out| {
                let RowPlace { first_row, count, .. } = rows[row].place;
                let results = &results[first_row * op.out.width + (row - first_row) * op.value_size..];
                dispatch!(isa, norm_and_gate(self, results, count, buffers.row(op.gate, row), epsilon, out));
            });
        });
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

kernels!(
    pub fn run_head(span: &HeadSpan<'_>, memory: &mut [f32], scratch: &mut [f32], results: &mut [f32]) {
        let HeadSpan { net, head, place, buffers, epsilon, .. } = *span;
        let DeltaNet { key_heads, key_size, value_size, .. } = net.op;
        let [key_head, beta_column, alpha_column] = net.op.sources(head);
        let (state, records) = memory.split_at_mut(key_size * net.columns);
        let (sums, copy) = scratch.split_at_mut(2 * net.columns);
        let slot = |index: usize| index * net.record..(index + 1) * net.record;
        if place.start == 0 {
            state.fill(0.0);
        }
        if span.pending == 0 {
            // An update that changes nothing.
            records[slot(0)].fill(0.0);
            records[net.columns + key_size] = 1.0;
        }
        let mut newest = span.pending.saturating_sub(1);
        for older in 0..newest {
            let unused = &records[..key_size];
            pass(net, state, &records[slot(older)], unused, unused, sums);
        }

        let undoable = place.count <= MAX_DECODE_ROWS;
        for (offset, result) in results.chunks_mut(value_size).enumerate() {
            let row = place.first_row + offset;
            let qkv = &span.qkv[row * net.op.qkv.width..];
            let query = &qkv[key_head * key_size..][..key_size];
            let key = &qkv[(key_heads + key_head) * key_size..][..key_size];
            let value = &qkv[2 * key_heads * key_size + head * value_size..][..value_size];
            if undoable && offset == 1 {
                copy.copy_from_slice(state);
            }
            let target = if undoable && offset > 0 { &mut *copy } else { &mut *state };
            pass(net, target, &records[slot(newest)], key, query, sums);

            let key_scale = 1.0 / (dot(key, key) + epsilon).sqrt();
            let query_scale = 1.0 / ((dot(query, query) + epsilon) * key_size as f32).sqrt();
            let overlap = dot(key, query) * key_scale;
            let beta = sigmoid(buffers.row(net.op.beta, row)[beta_column]);
            let step = softplus(buffers.row(net.op.alpha, row)[alpha_column] + net.step_bias[head]);
            let decay = exp(net.decay_rate[head] * step);

            newest = if undoable { offset } else { 0 };
            let (deltas, rest) = records[slot(newest)].split_at_mut(net.columns);
            let (recalled, queried) = sums.split_at(net.columns);
            for ((delta, value), recalled) in deltas.iter_mut().zip(value).zip(recalled) {
                *delta = beta * (value - decay * key_scale * recalled);
            }
            for ((result, delta), queried) in result.iter_mut().zip(deltas).zip(queried) {
                *result = (decay * queried + overlap * *delta) * query_scale;
            }
            for (stored, key) in rest.iter_mut().zip(key) {
                *stored = key * key_scale;
            }
            rest[key_size] = decay;
        }
    }

    /// Applies a record to the state, and leaves `Sᵀkey` and then `Sᵀquery` in `sums`.
    fn pass(net: &Net, state: &mut [f32], record: &[f32], key: &[f32], query: &[f32], sums: &mut [f32]) {
        const VECTORS: usize = STRIP / LANES;
        let (deltas, rest) = record.split_at(net.columns);
        let (old_key, decay) = (&rest[..key.len()], V::splat(rest[key.len()]));
        let strips = state.as_chunks_mut::<LANES>().0.as_chunks_mut::<VECTORS>().0.chunks_exact_mut(key.len());
        let deltas = deltas.as_chunks::<LANES>().0.as_chunks::<VECTORS>().0;
        let (all_recalled, all_queried) = sums.as_chunks_mut::<LANES>().0.split_at_mut(net.columns / LANES);
        for (index, (strip, deltas)) in strips.zip(deltas).enumerate() {
            let (mut recalled, mut queried) = ([V::splat(0.0); VECTORS], [V::splat(0.0); VECTORS]);
            for (((elements, &old_key), &key), &query) in strip.iter_mut().zip(old_key).zip(key).zip(query) {
                for at in 0..VECTORS {
                    let element =
                        V::load(&elements[at]).times(decay).plus_product(V::splat(old_key), V::load(&deltas[at]));
                    element.store(&mut elements[at]);
                    recalled[at] = recalled[at].plus_product(element, V::splat(key));
                    queried[at] = queried[at].plus_product(element, V::splat(query));
                }
            }
            for at in 0..VECTORS {
                recalled[at].store(&mut all_recalled[index * VECTORS + at]);
                queried[at].store(&mut all_queried[index * VECTORS + at]);
            }
        }
    }

    /// `results` starts at this row's first head, and the heads lie `count` rows apart.
    pub fn norm_and_gate(net: &Net, results: &[f32], count: usize, gates: &[f32], epsilon: f32, out: &mut [f32]) {
        let size = net.op.value_size;
        for (head, out) in out.chunks_mut(size).enumerate() {
            norm(&results[head * count * size..][..size], &net.norm, epsilon, out);
        }
        let pairs = out.iter_mut().zip(gates);
        match net.op.gate_activation {
            Activation::Sigmoid => pairs.for_each(|(out, &gate)| *out *= sigmoid(gate)),
            Activation::Silu => pairs.for_each(|(out, &gate)| *out *= silu(gate)),
        }
    }
);
