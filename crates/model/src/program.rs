//! A model as plain data: inputs that the host computes, then a list of model-sized operations.
//!
//! An architecture builds a [`Program`] from the file's header alone. A backend runs it on a batch of rows, one row a
//! token. Each operation that remembers something about a sequence owns that state.

use cuesta_formats::Format;

/// A matrix, or a vector (one row), where it lies in the model's files. Rows are contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    /// The tensor's name, for messages. A part of a fused tensor has the name it would have alone.
    pub name: String,
    pub format: Format,
    /// Values in a row: the width of the input.
    pub columns: usize,
    /// The width of the output.
    pub rows: usize,
    pub shard: usize,
    /// Bytes from the start of the shard's file.
    pub offset: u64,
    /// A factor on all values, as NVFP4 has. Only a [`Matmul`], an expert and the draft layer's projection take one.
    pub scale: Option<Box<crate::Scale>>,
}

impl Weights {
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    pub fn byte_len(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

/// One matrix for each expert of a layer.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertWeights {
    /// Expert 0's matrix.
    pub first: Weights,
    /// Bytes from one expert's matrix to the next one's.
    pub stride: u64,
}

/// A scratch buffer of f32 values, one row a token. Layers reuse buffers; nothing in one outlives a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    /// Index into [`Program::buffers`].
    pub index: usize,
    /// Values in a row.
    pub width: usize,
}

/// Everything that a backend needs to run a model.
#[derive(Clone, Debug)]
pub struct Program {
    /// Every buffer, in index order.
    pub buffers: Vec<Buffer>,
    /// Buffers that the host fills before the first operation. No operation writes to them.
    pub inputs: Vec<Input>,
    pub ops: Vec<Op>,
    /// The last operation's output; its width is the vocabulary.
    pub logits: Buffer,
    /// The ε of every norm.
    pub epsilon: f32,
    /// Tokens that the model was trained for, times any rope scaling.
    pub context: usize,
    pub draft: Option<Draft>,
}

/// The draft (MTP) layer, which guesses the token after the next.
///
/// Its row at position `p` joins token `p` with the streams `H` of position `p − 1`, zeros for position 0:
///
/// ```text
/// joined[c] = rms(embedding) ⊙ embedding_norm ‖ rms(H[c]) ⊙ stream_norm[c]
/// out[c]    = projection · joined[c]
/// ```
///
/// Every step of the trunk also runs this on its rows, with the trunk's own streams as `H`, as far as `ops`' attention
/// needs to fill its KV cache. A draft is one more row, run through all of `ops` and some rows of the trunk's
/// head; its `out` is the next draft's `H`.
#[derive(Clone, Debug)]
pub struct Draft {
    /// The places in [`Program::inputs`] of those that a draft needs.
    pub inputs: Vec<usize>,
    /// An input whose rows begin with the token's embedding.
    pub embedding: Buffer,
    /// The trunk's streams after its last layer, or after its final norm. The trunk's head leaves them alone.
    pub streams: Buffer,
    pub embedding_norm: Weights,
    pub stream_norm: Weights,
    pub projection: Weights,
    pub joined: Buffer,
    pub out: Buffer,
    /// One attention layer on `out`, then the read that gives `head_input`. There is no `SelectOutputs`, and none of
    /// them writes to `streams` or the logits.
    pub ops: Vec<Op>,
    pub head_input: Buffer,
    /// Without an indexer, the layer attends to this many of the latest tokens.
    pub reach: usize,
}

impl Program {
    /// The trunk's operations, then the draft layer's.
    pub fn all_ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().chain(self.draft.iter().flat_map(|draft| &draft.ops))
    }

    /// The matmul that gives the logits.
    pub fn head(&self) -> Option<&Matmul> {
        match self.ops.last() {
            Some(Op::Matmuls { matmuls, .. }) => matmuls.iter().find(|matmul| matmul.out == self.logits),
            _ => None,
        }
    }
}

/// A buffer whose rows depend on token ids and positions alone. Its tables never go to the GPU.
#[derive(Clone, Debug)]
pub struct Input {
    pub source: Source,
    pub out: Buffer,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// `scale · table[token]` or an image's embedding, written `copies` times in a row.
    Embedding { table: Weights, scale: f32, copies: usize },
    /// The hashed n-gram rows, joined.
    Ngrams(Ngrams),
    /// `cos θ_i` for each frequency, then `sin θ_i`, both times `magnitude`. `θ_i` is the frequency times the position
    /// of the first token in the row's block of `block` tokens; a `block` of 1 gives the row's own position. `axes`
    /// says for each frequency whether that is the time, the row or the column, which differ only in an image.
    RopeTable { frequencies: Vec<f32>, axes: Vec<usize>, magnitude: f32, block: usize },
}

#[derive(Clone, Debug)]
pub struct Ngrams {
    /// The table's parts, whose rows follow one another.
    pub table: Vec<Weights>,
    pub scale: f32,
    /// One for each token of the longest n-gram, the newest first.
    pub multipliers: Vec<u64>,
    pub heads_per_ngram: usize,
    pub head_offsets: Vec<u64>,
    pub head_sizes: Vec<u64>,
    /// The token that ends a document, and stands in for tokens before the start.
    pub boundary_token: u32,
    /// What each token of an image is hashed as.
    pub image_token: u32,
}

/// `σ` is the logistic function and `rms(x) = x / sqrt(mean(x²) + ε)`.
#[derive(Clone, Debug)]
pub enum Op {
    /// `to = from`.
    Copy {
        from: Buffer,
        to: Buffer,
    },
    /// `residual += scale · update`.
    Add {
        residual: Buffer,
        update: Buffer,
        scale: f32,
    },
    /// `out = rms(input) ⊙ weight`.
    Norm {
        input: Buffer,
        weight: Weights,
        out: Buffer,
    },
    /// Several matrices applied to one input.
    Matmuls {
        input: Buffer,
        matmuls: Vec<Matmul>,
    },
    HyperRead(Box<HyperRead>),
    /// `streams[c] += gains[c] · update`, for each of the `gains.width` streams.
    HyperWrite {
        streams: Buffer,
        update: Buffer,
        gains: Buffer,
    },
    NgramMix(Box<NgramMix>),
    DeltaNet(Box<DeltaNet>),
    Attention(Box<Attention>),
    Experts(Box<Experts>),
    /// Gathers the rows that need logits. Later operations run on those rows alone, and only `Norm`, `HyperRead` and
    /// `Matmuls` may follow.
    SelectOutputs {
        from: Buffer,
        to: Buffer,
    },
}

/// `out = scale · weights · input`.
#[derive(Clone, Debug)]
pub struct Matmul {
    pub weights: Weights,
    pub scale: f32,
    pub out: Buffer,
}

/// Mixes the `n = streams.width / out.width` residual streams into a layer's input.
///
/// ```text
/// N[c]  = rms(streams[c]) ⊙ norm[c]
/// out   = mean over c of σ(up · silu(down · N / n))[c] ⊙ N[c]
/// gains = 2·σ(inject · N / n)
/// ```
#[derive(Clone, Debug)]
pub struct HyperRead {
    pub streams: Buffer,
    pub norm: Weights,
    pub down: Weights,
    pub up: Weights,
    /// The `inject` matrix and where its gains go.
    pub inject: Option<(Weights, Buffer)>,
    pub out: Buffer,
}

/// Gates the n-gram embedding into each of the `streams.width / value.width` streams.
///
/// ```text
/// s[c] = (rms(key[c]) ⊙ key_norm[c]) · (rms(streams[c]) ⊙ query_norm[c]) / sqrt(value.width)
/// U[c] = σ(sign(s[c]) · sqrt(max(|s[c]|, 1e-6))) · value
/// Z[c] = rms(U[c]) ⊙ conv_norm[c]
/// streams += U + silu(conv(Z))
/// ```
#[derive(Clone, Debug)]
pub struct NgramMix {
    pub streams: Buffer,
    pub key: Buffer,
    pub value: Buffer,
    pub key_norm: Weights,
    pub query_norm: Weights,
    pub conv_norm: Weights,
    /// A row of taps for each channel; the last tap is the current token.
    pub conv: Weights,
    /// Tokens between taps.
    pub dilation: usize,
}

/// The gated delta net, from its projections to the normalised, gated heads.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Query heads, key heads, then value heads, before the convolution.
    pub qkv: Buffer,
    pub gate: Buffer,
    pub alpha: Buffer,
    pub beta: Buffer,
    /// A row of taps for each channel; the last tap is the current token.
    pub conv: Weights,
    /// Per value head, already negative.
    pub decay_rate: Weights,
    pub step_bias: Weights,
    pub norm: Weights,
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_order: HeadOrder,
    pub key_size: usize,
    pub value_size: usize,
    pub gate_activation: Activation,
    pub out: Buffer,
}

/// How a delta net's value heads share its query and key heads, with `n = value_heads / key_heads`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Value head `h` uses key head `h mod key_heads`.
    Tiled,
    /// It uses key head `h / n`. `alpha` and `beta` are one buffer: for each key head, `n` betas and then `n` alphas.
    Grouped,
}

impl DeltaNet {
    /// A value head's key head, and the columns of its beta and its alpha.
    pub fn sources(&self, head: usize) -> [usize; 3] {
        let group = self.value_heads / self.key_heads;
        match self.head_order {
            HeadOrder::Tiled => [head % self.key_heads, head, head],
            HeadOrder::Grouped => [head / group, head + head / group * group, head + (head / group + 1) * group],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Sigmoid,
    Silu,
}

/// Causal attention, from its projections to the joined heads. It may overwrite its query buffers.
#[derive(Clone, Debug)]
pub struct Attention {
    /// For each head its query and, if `gated`, then the gate whose `σ` multiplies the head's output.
    pub query: Buffer,
    pub key: Buffer,
    pub value: Buffer,
    pub gated: bool,
    /// RMS norm weights for each query head and each key head, applied before RoPE.
    pub norms: Option<(Weights, Weights)>,
    /// A [`Source::RopeTable`] input. Its width is the number of leading values that are rotated.
    pub rope_table: Buffer,
    pub pairing: Pairing,
    pub heads: usize,
    /// Query head `h` uses head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub kv: crate::KvType,
    /// Without one, attention is dense.
    pub indexer: Option<Indexer>,
    pub out: Buffer,
}

/// Which two values RoPE's frequency `i` rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `i` and `i + rope_table.width / 2`.
    Halves,
    /// `2i` and `2i + 1`.
    Adjacent,
}

/// Chooses the `budget_blocks` complete blocks that a token attends to, besides the incomplete one at the end.
///
/// A block's key is `rope(rms(mean of its raw keys) ⊙ key_norm)`, and its score the sum over query heads of
/// `max(0, rope(rms(query) ⊙ query_norm) · key)`. Ties go to the earlier block.
#[derive(Clone, Debug)]
pub struct Indexer {
    /// `query.width / key.width` heads.
    pub query: Buffer,
    pub key: Buffer,
    pub query_norm: Weights,
    pub key_norm: Weights,
    /// A [`Source::RopeTable`] input at the first token of each row's block.
    pub block_rope: Buffer,
    pub block_tokens: usize,
    pub budget_blocks: usize,
}

/// The mixture of experts, each `down · (silu(gate · input) ⊙ (up · input))`.
///
/// The `used` largest router logits choose the experts, the lower id winning a tie, and a softmax over them weights
/// the outputs. These are summed in rank order, the shared expert last.
#[derive(Clone, Debug)]
pub struct Experts {
    pub input: Buffer,
    /// The router's logits; the width is the number of experts.
    pub router: Buffer,
    pub used: usize,
    pub gate: ExpertWeights,
    pub up: ExpertWeights,
    pub down: ExpertWeights,
    pub shared: Option<SharedExpert>,
    pub out: Buffer,
}

#[derive(Clone, Debug)]
pub struct SharedExpert {
    pub gate: Weights,
    pub up: Weights,
    pub down: Weights,
    /// One value a row, whose `σ` weights the output.
    pub logit: Buffer,
}
