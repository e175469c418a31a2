//! The weights that make a run of consecutive token ids route as real text does.
//!
//! Measured routing fits a score for each expert that sums a fixed popularity, white noise and three AR(1) processes
//! with time constants of 2, 24 and 400 tokens. Here each term has its own channels of the embedding. A channel is
//! plus or minus one size, and flips from one id to the next just often enough to have its term's autocorrelation. A
//! router row is random, so its sum over hundreds of such channels is the Gaussian process that is wanted.
//!
//! The embedding is so large that the layers' outputs barely move the residual, so every layer sees the same
//! statistics. That alone would let the next layer's router foresee every choice from this layer's input. So each
//! layer's norm negates a few channels, and its router negates them back.
//!
//! The white channels also identify the token. The head holds them one row later, so the likeliest id after `i` is
//! `i + 1`.

use std::ops::Range;

use cuesta_formats::{TensorInfo, dequantize, quantize};
use fastrand::Rng;

use crate::signs::{self, BLOCK, Signs};
use crate::vocabulary::{END_OF_TEXT, SIZE};
use crate::{Release, weights};

/// One term of an expert's score.
#[derive(Clone, Copy)]
struct Term {
    /// In tokens.
    time_constant: f32,
    /// Its standard deviation; for popularity, in units of the layer's [`POPULARITY`].
    weight: f32,
    /// Blocks of the embedding that carry it.
    blocks: usize,
}

const WHITE: Term = Term { time_constant: 0.0, weight: 0.9, blocks: 2 };
const CONSTANT: Term = Term { time_constant: f32::INFINITY, weight: 0.97, blocks: 1 };
const MEDIUM: Term = Term { time_constant: 24.0, weight: 1.35, blocks: 1 };
const SLOW: Term = Term { time_constant: 400.0, weight: 1.6, blocks: 2 };
/// It takes the blocks that the others leave.
const FAST: Term = Term { time_constant: 2.0, weight: 3.0, blocks: 0 };

/// How unequal each layer's experts are, fitted to published counts for Qwen3.8-Flash-Next.
const POPULARITY: [f32; 48] = [
    1.16, 1.69, 1.82, 2.70, 2.30, 2.05, 1.87, 1.76, 2.05, 2.42, 1.72, 2.14, 1.89, 1.73, 2.36, 3.17, 2.92, 2.25, 1.86,
    2.21, 2.32, 2.10, 1.75, 2.28, 2.18, 2.59, 1.92, 2.36, 2.01, 1.92, 2.36, 3.05, 2.89, 2.18, 1.88, 2.35, 2.53, 2.46,
    2.01, 2.84, 2.96, 2.68, 2.48, 2.80, 2.91, 2.83, 2.45, 2.31,
];

/// The share of channels that a layer's norm negates. The next router then finds about half of the misses.
const NEGATED_SHARE: f32 = 0.03;
/// Router logits for a unit of score, at an input of unit size. The chosen experts get similar weights.
const ROUTER_GAIN: f32 = 0.15;
/// The next id's logit. The others have a spread of about 1.2, so sampling at temperature 1 follows the run too.
const NEXT_LOGIT: f32 = 26.0;
/// The precision of a channel's chance to flip.
const CHANCE_BITS: u32 = 12;

/// Makes the tensors of one model.
pub(crate) struct Routing {
    seed: u64,
    /// The term of each block of a row.
    terms: Vec<Term>,
    /// Every row of the embedding.
    signs: Vec<Signs>,
    embedding_size: f32,
    /// The size of the head's input, after the last norm.
    head_input: f32,
}

impl Routing {
    pub fn new(release: Release, seed: u64) -> Self {
        // Hyper-connections halve a layer's input. The embedding is about five times all layers' outputs together.
        let (width, embedding_size, head_input) = match release {
            Release::Qwen36 => (2048, 24.0, 1.0),
            _ => (2560, 8.0, 0.5),
        };
        let mut terms: Vec<Term> =
            [WHITE, CONSTANT, MEDIUM, SLOW].into_iter().flat_map(|term| vec![term; term.blocks]).collect();
        terms.resize(width / BLOCK, Term { blocks: width / BLOCK - terms.len(), ..FAST });
        let signs = embedding_signs(&terms, &mut Rng::with_seed(weights::name_seed("token_embd", seed)));
        Self { seed, terms, signs, embedding_size, head_input }
    }

    /// Fills `out` with these rows of any tensor of the model.
    pub fn fill(&self, tensor: &TensorInfo, rows: Range<u64>, out: &mut [u8]) {
        let layer = tensor.name.split('.').nth(1).and_then(|layer| layer.parse().ok());
        match (weights::role(&tensor.name), layer) {
            ("token_embd", _) => self.fill_embedding(tensor, rows, out),
            ("output", _) => self.fill_head(tensor, rows, out),
            ("ffn_gate_inp", Some(layer)) => self.fill_router(tensor, layer, rows, out),
            ("hc_ffn_norm" | "post_attention_norm", Some(layer)) => self.fill_norm(tensor, layer, out),
            _ => weights::fill(tensor, rows, self.seed, out),
        }
    }

    fn row(&self, id: u64) -> &[Signs] {
        &self.signs[id as usize * self.terms.len()..][..self.terms.len()]
    }

    fn fill_embedding(&self, tensor: &TensorInfo, rows: Range<u64>, out: &mut [u8]) {
        let blocks = out.chunks_exact_mut(tensor.format.row_bytes(BLOCK));
        for (block, signs) in blocks.zip(rows.flat_map(|id| self.row(id))) {
            signs::encode(tensor.format, signs, self.embedding_size, block);
        }
    }

    /// The other channels stay random, so that the layers still show in the logits. No id leads to a control token.
    fn fill_head(&self, tensor: &TensorInfo, rows: Range<u64>, out: &mut [u8]) {
        weights::fill(tensor, rows.clone(), self.seed, out);
        let (block_bytes, ordinary) = (tensor.format.row_bytes(BLOCK), u64::from(END_OF_TEXT));
        let size = NEXT_LOGIT / (self.head_input * (WHITE.blocks * BLOCK) as f32);
        for (row, id) in out.chunks_exact_mut(block_bytes * self.terms.len()).zip(rows.start..rows.end.min(ordinary)) {
            let previous = &self.row((id + ordinary - 1) % ordinary)[..WHITE.blocks];
            for (block, signs) in row.chunks_exact_mut(block_bytes).zip(previous) {
                signs::encode(tensor.format, signs, size, block);
            }
        }
    }

    fn fill_router(&self, tensor: &TensorInfo, layer: usize, rows: Range<u64>, out: &mut [u8]) {
        let spread = |(channel, sign): (usize, f32)| {
            let term = self.terms[channel / BLOCK];
            let popularity = if term.time_constant.is_infinite() { POPULARITY[layer] } else { 1.0 };
            sign * ROUTER_GAIN * popularity * term.weight / ((term.blocks * BLOCK) as f32).sqrt()
        };
        let spreads: Vec<f32> = self.norm_signs(layer).into_iter().enumerate().map(spread).collect();
        let mut random = weights::generator(tensor, rows.start, self.seed);
        let values: Vec<f32> = rows.flat_map(|_| &spreads).map(|spread| spread * weights::bell(&mut random)).collect();
        quantize(tensor.format, &values, out);
    }

    /// With hyper-connections, the norm has a row of channels for each stream.
    fn fill_norm(&self, tensor: &TensorInfo, layer: usize, out: &mut [u8]) {
        let mut values = vec![0.0; tensor.shape[0] as usize];
        weights::fill(tensor, 0..1, self.seed, out);
        dequantize(tensor.format, out, &mut values);
        values.iter_mut().zip(self.norm_signs(layer).iter().cycle()).for_each(|(value, sign)| *value *= sign);
        quantize(tensor.format, &values, out);
    }

    fn norm_signs(&self, layer: usize) -> Vec<f32> {
        let mut random = Rng::with_seed(weights::name_seed(&format!("signs of layer {layer}"), self.seed));
        (0..self.terms.len() * BLOCK).map(|_| if random.f32() < NEGATED_SHARE { -1.0 } else { 1.0 }).collect()
    }
}

fn embedding_signs(terms: &[Term], random: &mut Rng) -> Vec<Signs> {
    // A sign that flips with chance q has autocorrelation 1 - 2q from one id to the next.
    let chance = |term: &Term| (1.0 - (-1.0 / term.time_constant).exp()) / 2.0;
    let chances: Vec<u32> =
        terms.iter().map(|term| (chance(term) * (1 << CHANCE_BITS) as f32).round() as u32).collect();
    let mut row: Vec<[u64; 4]> = terms.iter().map(|_| std::array::from_fn(|_| random.u64(..))).collect();
    let mut signs = vec![Signs::default(); SIZE * terms.len()];
    for out in signs.chunks_exact_mut(terms.len()) {
        for ((words, block), &chance) in row.iter_mut().zip(out).zip(&chances) {
            for (word, bytes) in words.iter_mut().zip(block.as_chunks_mut().0) {
                *word ^= random_bits(chance, random);
                *bytes = word.to_le_bytes();
            }
        }
    }
    signs
}

/// Each bit is set with a probability of `chance / 2^CHANCE_BITS`. From the lowest binary digit of that up, AND with
/// fair bits halves the probability, and OR halves it and adds a half.
fn random_bits(chance: u32, random: &mut Rng) -> u64 {
    let mut bits = 0;
    for digit in chance.trailing_zeros()..CHANCE_BITS {
        let fair = random.u64(..);
        bits = if (chance >> digit) & 1 == 1 { bits | fair } else { bits & fair };
    }
    bits
}

#[cfg(test)]
mod tests;
