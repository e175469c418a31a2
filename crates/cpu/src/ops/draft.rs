//! The draft layer: it follows each step of the trunk as far as its KV cache, and runs whole for a draft.

use cuesta_formats::Gguf;
use cuesta_model::{Buffer, Draft, MAX_DECODE_ROWS, Matmul, Op, Weights};
use cuesta_simd::{Matrix, Precision};

use super::attention::AttentionHeads;
use super::{Operation, prepare};
use crate::lanes::dispatch;
use crate::math;
use crate::memory::AlignedBuffer;
use crate::sequence::{StateOffsets, TokenHistory};
use crate::step::{CpuStep, matrix};

pub(crate) struct CpuDraftLayer {
    pub inputs: Vec<usize>,
    join: Join,
    before: Vec<Box<dyn Operation>>,
    attention: AttentionHeads,
    after: Vec<Box<dyn Operation>>,
    head_input: Buffer,
    head: Matmul,
    /// The tokens to score, and their rows of the head side by side.
    pub vocabulary: Vec<u32>,
    head_rows: AlignedBuffer,
    logits: Vec<f32>,
    /// For each sequence, its latest draft since the last step.
    chains: Vec<Chain>,
}

#[derive(Clone, Default)]
struct Chain {
    /// The sequence's length at the time.
    length: usize,
    pending: Vec<u32>,
    streams: Vec<f32>,
}

struct Join {
    embedding: Buffer,
    streams: Buffer,
    embedding_norm: Vec<f32>,
    stream_norm: Vec<f32>,
    projection: Weights,
    joined: Buffer,
    out: Buffer,
    /// The trunk's streams.
    history: TokenHistory,
}

impl CpuDraftLayer {
    /// `None` if the layer has no attention.
    pub fn new(
        draft: Draft,
        head: Matmul,
        file: &Gguf,
        precision: Precision,
        layout: &mut StateOffsets,
    ) -> Option<Self> {
        let history = layout.history(1, draft.streams.width);
        // Drafts write ahead of the sequence, which must still be able to go back a decode batch.
        layout.lookahead = MAX_DECODE_ROWS;
        let (mut before, mut attention, mut after) = (Vec::new(), None, Vec::new());
        for op in draft.ops {
            match op {
                Op::Attention(op) if attention.is_none() => {
                    attention = Some(AttentionHeads::new(*op, file, precision, layout))
                }
                op if attention.is_none() => before.push(prepare(op, file, precision, layout)),
                op => after.push(prepare(op, file, precision, layout)),
            }
        }
        let Draft { inputs, embedding, streams, projection, joined, out, head_input, reach, .. } = draft;
        let (embedding_norm, stream_norm) = (draft.embedding_norm.to_f32(file), draft.stream_norm.to_f32(file));
        Some(CpuDraftLayer {
            inputs,
            join: Join { embedding, streams, embedding_norm, stream_norm, projection, joined, out, history },
            before,
            attention: attention?.with_reach(reach),
            after,
            head_input,
            head,
            vocabulary: Vec::new(),
            head_rows: AlignedBuffer::default(),
            logits: Vec::new(),
            chains: Vec::new(),
        })
    }

    /// Copies only the rows that change.
    pub fn set_vocabulary(&mut self, file: &Gguf, tokens: &[u32]) {
        let (table, size) = (self.head.weights.bytes(file), self.head.weights.row_bytes());
        for (index, row) in self.head_rows.sized::<u8>(tokens.len() * size).chunks_mut(size).enumerate() {
            if self.vocabulary.get(index) != Some(&tokens[index]) {
                row.copy_from_slice(&table[tokens[index] as usize * size..][..size]);
            }
        }
        tokens.clone_into(&mut self.vocabulary);
    }

    /// Call it once the trunk's layers have run on all of the step's rows.
    pub fn follow(&mut self, step: &mut CpuStep) {
        self.join.run(step, None);
        for place in &step.places {
            let fixed = &mut step.sequences[place.sequence].fixed;
            self.join.history.record(fixed, place, step.buffers.get(self.join.streams));
            if let Some(chain) = self.chains.get_mut(place.sequence) {
                chain.pending.clear();
            }
        }
        self.before.iter().for_each(|operation| operation.run(step));
        self.attention.store(step);
    }

    /// Whether `pending` starts a chain of drafts, or adds one token to the sequence's last.
    pub fn accepts(&self, sequence: usize, length: usize, pending: &[u32]) -> bool {
        let goes_on = |chain: &Chain, earlier| chain.length == length && chain.pending == earlier;
        pending.split_last().is_some_and(|(_, earlier)| {
            earlier.is_empty() || self.chains.get(sequence).is_some_and(|chain| goes_on(chain, earlier))
        })
    }

    /// Runs the step's one row, which is the last of `pending`.
    pub fn draft(&mut self, step: &mut CpuStep, pending: &[u32]) -> &[f32] {
        self.chains.resize_with(step.sequences.len(), Chain::default);
        let place = step.places[0];
        let chain = &mut self.chains[place.sequence];
        self.join.run(step, (pending.len() > 1).then_some(&chain.streams));
        self.before.iter().for_each(|operation| operation.run(step));
        self.attention.run(step);
        // A trace is of the trunk's routing alone.
        let trace = step.trace.take();
        self.after.iter().for_each(|operation| operation.run(step));
        step.trace = trace;

        chain.length = place.start + 1 - pending.len();
        pending.clone_into(&mut chain.pending);
        step.buffers.get(self.join.out).clone_into(&mut chain.streams);

        let (weights, rows) = (&self.head.weights, self.vocabulary.len());
        let bytes = &self.head_rows.values()[..rows * weights.row_bytes()];
        let head = Matrix { format: weights.format, columns: weights.columns, rows, bytes };
        self.logits.resize(rows, 0.0);
        let input = step.buffers.get(self.head_input);
        step.multiplier.matmul(&mut step.workers.pool, input, &mut [(head, &mut self.logits)]);
        self.logits.iter_mut().for_each(|logit| *logit *= self.head.scale);
        &self.logits
    }
}

impl Join {
    /// Joins each row's embedding with `given` streams, or else with the trunk's at the position before.
    fn run(&self, step: &mut CpuStep, given: Option<&[f32]>) {
        let CpuStep { buffers, workers, multiplier, sequences, rows, file, isa, epsilon, .. } = step;
        let width = self.embedding_norm.len();
        buffers.write(self.joined, |joined, buffers| {
            workers.light(joined, self.joined.width, |index, joined| {
                let row = &rows[index];
                let streams = given.or_else(|| {
                    let (fixed, trunk) = (&sequences[row.place.sequence].fixed, buffers.get(self.streams));
                    Some(self.history.row(fixed, &row.place, trunk, row.position.checked_sub(1)?))
                });
                let embedding = &buffers.row(self.embedding, index)[..width];
                for (stream, joined) in joined.chunks_mut(2 * width).enumerate() {
                    let ((first, second), at) = (joined.split_at_mut(width), stream * width..(stream + 1) * width);
                    dispatch!(isa, math::norm(embedding, &self.embedding_norm, *epsilon, first));
                    match streams {
                        Some(streams) => {
                            dispatch!(isa, math::norm(&streams[at.clone()], &self.stream_norm[at], *epsilon, second));
                        }
                        None => second.fill(0.0),
                    }
                }
            });
        });
        // The projection takes each stream of each token as a row of its own.
        buffers.write(self.out, |out, buffers| {
            multiplier.matmul(
                &mut workers.pool,
                buffers.get(self.joined),
                &mut [(matrix(file, &self.projection), out)],
            );
            let factor = self.projection.factor(0);
            out.iter_mut().for_each(|value| *value *= factor);
        });
    }
}
