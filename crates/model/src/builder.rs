//! Collects a [`Program`] as an architecture describes it, with the pieces that architectures share.

use std::collections::HashMap;
use std::mem::{replace, take};

use cuesta_formats::Header;

use crate::keys::{Keys, MAX_COUNT, MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH};
use crate::rope::Rope;
use crate::tensors::{Tensors, self_contained, tensor_error};
use crate::{
    Buffer, Draft, Experts, Input, Matmul, ModelError, ModelOptions, Op, Program, SharedExpert, Source, Weights,
    has_own_draft_layer,
};

/// Bounds the cost of a draft at long context, where the layer has no indexer.
const DRAFT_REACH: usize = 32_768;

pub(crate) struct Builder<'a> {
    pub keys: Keys<'a>,
    pub tensors: Tensors<'a>,
    pub rope: Rope,
    /// Values in one residual stream.
    pub width: usize,
    /// The layers that run. Draft layers follow them in some files.
    pub layers: usize,
    layer: usize,
    buffers: HashMap<(&'static str, usize), Buffer>,
    inputs: Vec<Input>,
    ops: Vec<Op>,
    /// The header that holds the draft layer, if one is to be built.
    draft_header: Option<&'a Header>,
    draft: Option<Draft>,
}

/// The sizes of a layer's attention heads.
#[derive(Clone, Copy)]
pub(crate) struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub size: usize,
}

impl<'a> Builder<'a> {
    pub fn new(header: &'a Header, keys: Keys<'a>, options: &ModelOptions) -> Result<Self, ModelError> {
        let blocks = keys.count("block_count", 1..=MAX_LAYERS)?;
        let drafts = keys.optional_count("nextn_predict_layers", 0..=blocks - 1)?.unwrap_or(0);
        Ok(Builder {
            tensors: Tensors::new(header),
            rope: Rope::new(&keys, options)?,
            width: keys.count("embedding_length", 1..=MAX_WIDTH)?,
            layers: blocks - drafts,
            layer: 0,
            buffers: HashMap::new(),
            inputs: Vec::new(),
            ops: Vec::new(),
            draft_header: header
                .sidecar()
                .or((options.own_draft_layer && has_own_draft_layer(header)).then_some(header)),
            draft: None,
            keys,
        })
    }

    pub fn enter_layer(&mut self, layer: usize) {
        self.layer = layer;
        self.tensors.scope(Some(layer));
    }

    pub fn leave_layers(&mut self) {
        self.tensors.scope(None);
    }

    /// The one buffer with this role and width.
    pub fn buffer(&mut self, role: &'static str, width: usize) -> Buffer {
        let index = self.buffers.len();
        *self.buffers.entry((role, width)).or_insert(Buffer { index, width })
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    pub fn input(&mut self, role: &'static str, width: usize, source: Source) -> Buffer {
        let out = self.buffer(role, width);
        self.inputs.push(Input { source, out });
        out
    }

    /// The RoPE table for the first `dimensions` values of a head, at the first token of each row's block.
    pub fn rope_table(&mut self, dimensions: usize, block: usize) -> Buffer {
        let known = self.inputs.iter().find(|input| {
            input.out.width == dimensions && matches!(input.source, Source::RopeTable { block: b, .. } if b == block)
        });
        if let Some(input) = known {
            return input.out;
        }
        // RoPE tables share a role and a width, so each takes a key of its own.
        let out = Buffer { index: self.buffers.len(), width: dimensions };
        self.buffers.insert(("rotation", out.index), out);
        self.inputs.push(Input { source: self.rope.source(dimensions, block), out });
        out
    }

    /// Starts the residual as `copies` copies of the token's embedding.
    pub fn embed(&mut self, scale: f32, copies: usize) -> Result<Buffer, ModelError> {
        let table = self.embedding_table()?;
        let from = self.input("embedding", copies * self.width, Source::Embedding { table, scale, copies });
        let to = self.buffer("residual", from.width);
        self.push(Op::Copy { from, to });
        Ok(to)
    }

    fn embedding_table(&mut self) -> Result<Weights, ModelError> {
        let table = self_contained(self.tensors.table("token_embd", self.width)?)?;
        match self.keys.listed_tokens() {
            Some(tokens) if tokens != table.rows => {
                Err(tensor_error(&table.name, format!("has {} rows, but the tokenizer {tokens} tokens", table.rows)))
            }
            _ => Ok(table),
        }
    }

    pub fn matmul(&mut self, role: &'static str, weights: Weights) -> Matmul {
        Matmul { out: self.buffer(role, weights.rows), weights, scale: 1.0 }
    }

    /// Applies several matrices to one input, in one operation.
    pub fn matmuls<const N: usize>(&mut self, input: Buffer, matrices: [(&'static str, Weights); N]) -> [Buffer; N] {
        let matmuls = matrices.map(|(role, weights)| self.matmul(role, weights));
        let outs = matmuls.each_ref().map(|matmul| matmul.out);
        self.push(Op::Matmuls { input, matmuls: matmuls.into() });
        outs
    }

    /// Brings a mixer's heads back to the residual's width.
    pub fn matmul_update(&mut self, heads: Buffer, name: &str) -> Result<Buffer, ModelError> {
        let weights = self.tensors.matrix(name, heads.width, self.width)?;
        Ok(self.matmuls(heads, [("update", weights)])[0])
    }

    pub fn norm(&mut self, input: Buffer, name: &str) -> Result<Buffer, ModelError> {
        self.norm_into("x", input, name)
    }

    /// A norm whose result must outlive the next one's.
    pub fn norm_into(&mut self, role: &'static str, input: Buffer, name: &str) -> Result<Buffer, ModelError> {
        let weight = self.tensors.vector(name, input.width)?;
        let out = self.buffer(role, input.width);
        self.push(Op::Norm { input, weight, out });
        Ok(out)
    }

    pub fn heads(&self) -> Result<HeadShape, ModelError> {
        let keys = &self.keys;
        let heads = keys.layer_count("attention.head_count", self.layer, 1..=MAX_COUNT)?;
        let kv_heads = keys.optional_layer_count("attention.head_count_kv", self.layer, 1..=heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(keys.error("attention.head_count_kv", format!("is {kv_heads}, no divisor of {heads} heads")));
        }
        let size = keys.optional_count("attention.key_length", 1..=MAX_COUNT)?.unwrap_or((self.width / heads).max(1));
        if let Some(other) = keys.optional_count("attention.value_length", 1..=MAX_COUNT)?.filter(|&v| v != size) {
            return Err(keys.error("attention.value_length", format!("is {other}, but keys have {size} values")));
        }
        Ok(HeadShape { heads, kv_heads, size })
    }

    /// How many leading values of a head of `size` RoPE rotates.
    pub fn rotated(&self, size: usize) -> Result<usize, ModelError> {
        let dimensions = self.keys.optional_count("rope.dimension_count", 2..=size)?.unwrap_or(size);
        if !dimensions.is_multiple_of(2) {
            return Err(self.keys.error("rope.dimension_count", format!("is {dimensions}, but values turn in pairs")));
        }
        Ok(dimensions)
    }

    /// The router and its experts, whose width is under `hidden_key`, and a gated shared expert if `shared_hidden`.
    pub fn mixture(&mut self, x: Buffer, hidden_key: &str, shared_hidden: Option<usize>) -> Result<Buffer, ModelError> {
        let width = self.width;
        let count = self.keys.count("expert_count", 1..=MAX_EXPERTS)?;
        let used = self.keys.layer_count("expert_used_count", self.layer, 1..=count)?;
        let hidden = self.keys.layer_count(hidden_key, self.layer, 1..=MAX_WIDTH)?;
        if let Some(scale) = self.keys.optional_positive("expert_weights_scale")?.filter(|&scale| scale != 1.0) {
            return Err(self.keys.error("expert_weights_scale", format!("is {scale}, but only 1 is supported")));
        }
        let [gate, up, down] = self.tensors.experts(width, hidden, count)?;
        let router = ("router", self.tensors.matrix("ffn_gate_inp", width, count)?);
        let (router, shared) = match shared_hidden {
            None => (self.matmuls(x, [router])[0], None),
            Some(hidden) => {
                let logit = ("shared logit", self.tensors.matrix("ffn_gate_inp_shexp", width, 1)?);
                let [router, logit] = self.matmuls(x, [router, logit]);
                let gate = self.tensors.matrix("ffn_gate_shexp", width, hidden)?;
                let up = self.tensors.matrix("ffn_up_shexp", width, hidden)?;
                let down = self.tensors.matrix("ffn_down_shexp", hidden, width)?;
                (router, Some(SharedExpert { gate, up, down, logit }))
            }
        };
        let out = self.buffer("update", width);
        self.push(Op::Experts(Box::new(Experts { input: x, router, used, gate, up, down, shared, out })));
        Ok(out)
    }

    pub fn select_outputs(&mut self, from: Buffer) -> Buffer {
        let to = self.buffer("selected", from.width);
        self.push(Op::SelectOutputs { from, to });
        to
    }

    /// Adds the draft layer, if there is one, with the keys and tensors of the file that holds it. `describe` turns
    /// the layer's streams into the head's input.
    pub fn draft_layer(
        &mut self,
        streams: Buffer,
        describe: impl FnOnce(&mut Self, Buffer) -> Result<Buffer, ModelError>,
    ) -> Result<(), ModelError> {
        let Some(header) = self.draft_header else { return Ok(()) };
        let (keys, layer, width) = (self.keys.within(header.metadata()), self.layers, self.width);
        let trunk =
            (replace(&mut self.keys, keys), replace(&mut self.tensors, Tensors::new(header)), take(&mut self.ops));
        self.enter_layer(layer);
        let (embedding, out) = (self.buffer("embedding", streams.width), self.buffer("draft streams", streams.width));
        let head_input = describe(self, out)?;
        let mut needed = vec![embedding];
        for op in &self.ops {
            if let Op::Attention(op) = op {
                needed.extend(op.indexer.iter().map(|indexer| indexer.block_rope).chain([op.rope_table]));
            }
        }
        self.draft = Some(Draft {
            inputs: (0..self.inputs.len()).filter(|&index| needed.contains(&self.inputs[index].out)).collect(),
            embedding,
            streams,
            embedding_norm: self.tensors.vector("nextn.enorm", width)?,
            stream_norm: self.tensors.stream_vector("nextn.hnorm", width, streams.width / width)?,
            projection: self.tensors.matrix("nextn.eh_proj", 2 * width, width)?,
            joined: self.buffer("draft joined", 2 * streams.width),
            out,
            ops: take(&mut self.ops),
            head_input,
            reach: DRAFT_REACH,
        });
        self.tensors.finish(|other| other != Some(layer))?;
        (self.keys, self.tensors, self.ops) = trunk;
        Ok(())
    }

    /// Ends with the head, which is the embedding table if the file has no other.
    pub fn finish(mut self, x: Buffer, logit_scale: f32) -> Result<Program, ModelError> {
        let mut weights = self.embedding_table()?;
        if self.tensors.has("output") {
            weights = self.tensors.matrix("output", self.width, weights.rows)?;
        }
        let head = Matmul { scale: logit_scale, ..self.matmul("logits", weights) };
        let logits = head.out;
        self.push(Op::Matmuls { input: x, matmuls: vec![head] });
        self.tensors.skip_bundled();
        let drafts = self.layers..self.keys.count("block_count", 1..=MAX_LAYERS)?;
        self.tensors.finish(|layer| layer.is_some_and(|layer| drafts.contains(&layer)))?;

        let epsilon = self.keys.fraction("attention.layer_norm_rms_epsilon")?;
        let mut buffers: Vec<Buffer> = self.buffers.into_values().collect();
        buffers.sort_by_key(|buffer| buffer.index);
        let context = self.rope.context();
        Ok(Program { buffers, inputs: self.inputs, ops: self.ops, logits, epsilon, context, draft: self.draft })
    }
}
