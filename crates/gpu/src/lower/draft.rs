//! Launches for the draft layer.

use cuesta_kernels::abi::{self, Activations};
use cuesta_model::{Draft, Matmul, Op};

use super::Lowering;
use crate::state::OpState;

impl Lowering<'_> {
    /// After a step of the trunk, fills the draft layer's KV cache for the same rows.
    pub(super) fn follow_trunk(&mut self, draft: &Draft, states: &[OpState]) {
        self.rows = self.shape.rows;
        self.send_inputs(self.target.program.inputs.iter().position(|input| input.out == draft.embedding));
        self.join(draft);
        self.save_history(draft.streams, self.target.layout.state.draft_streams);
        for (index, op) in draft.ops.iter().enumerate() {
            if let Op::Attention(attention) = op {
                self.ops(&draft.ops[..index], states);
                self.store_keys(attention, &states[index]);
                if let Some(indexer) = &attention.indexer {
                    self.save_history(indexer.key, states[index].history);
                }
            }
        }
    }

    pub(super) fn draft(&mut self, draft: &Draft, states: &[OpState]) {
        let layout = self.target.layout;
        self.expert_layer = layout.layers.0.iter().filter(|layer| !layer.draft).count();
        self.reach = draft.reach as u32;
        self.join(draft);
        self.ops(&draft.ops, states);
        self.save_history(draft.out, layout.state.draft_streams);
        let input = self.consume(draft.head_input);
        let listed = Some((layout.draft_vocabulary, self.shape.draft_tokens));
        self.multiply(input, 1, self.target.program.head().cloned().as_slice(), listed);
    }

    /// The projection takes each stream of each token as a row of its own.
    fn join(&mut self, draft: &Draft) {
        let (layout, width) = (self.target.layout, draft.projection.columns);
        let streams = draft.joined.width / width;
        let args = abi::DraftJoinArgs {
            link: Default::default(),
            rows: self.scratch.rows,
            embedding: self.values(draft.embedding),
            streams: self.values(draft.streams),
            embedding_norm: layout.dense.address(&draft.embedding_norm),
            stream_norm: layout.dense.address(&draft.stream_norm),
            history: layout.state.draft_streams,
            out: Activations { width: width as u32, ..self.produce(draft.joined, true) },
            embedding_stride: draft.embedding.width as u32,
            epsilon: self.target.program.epsilon,
        };
        self.launch(abi::DRAFT_JOIN, [streams, self.rows, 1], args);
        let matmul = Matmul { weights: draft.projection.clone(), scale: draft.projection.factor(0), out: draft.out };
        let input = Activations { width: args.out.width, ..self.scratch.buffers[draft.joined.index] };
        self.multiply(input, self.rows * streams, &[matmul], None);
    }
}
