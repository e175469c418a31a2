//! Launches for attention and its indexer.

use cuesta_kernels::abi;
use cuesta_model::{Attention, Indexer, KvType, MAX_WINDOW, Pairing};

use super::Lowering;
use crate::command::Launch;
use crate::scratch::WINDOW_SPLITS;
use crate::state::OpState;

/// Blocks of the scoring kernel that keep a large card busy.
const SCORING_BLOCKS: usize = 512;
/// Rows in one launch, so that a slow card stays far under the time at which Windows resets its driver.
const MOST_ATTENDING_ROWS: usize = 4096;

impl Lowering<'_> {
    /// Rotates the queries too, and returns the arguments of the later launches.
    pub(super) fn store_keys(&mut self, attention: &Attention, state: &OpState) -> abi::AttentionArgs {
        let (layout, rows) = (self.target.layout, self.rows);
        let tiles = self.shape.depth.div_ceil(abi::ATTENTION_CELLS as usize);
        let splits = (MAX_WINDOW * WINDOW_SPLITS / rows).clamp(1, WINDOW_SPLITS).min(tiles);
        let norms = attention.norms.as_ref().map(|(query, key)| [query, key].map(|norm| layout.dense.address(norm)));
        let [query_norm, key_norm] = norms.unwrap_or_default();
        let args = abi::AttentionArgs {
            link: Default::default(),
            rows: self.scratch.rows,
            query: self.overwrite(attention.query),
            key: self.values(attention.key),
            value: self.values(attention.value),
            query_norm,
            key_norm,
            rotation: self.values(attention.rotation),
            pages: layout.page_table,
            partials: self.scratch.attention_partials,
            indexer: attention.indexer.as_ref().map(|indexer| self.indexer_args(indexer, state)).unwrap_or_default(),
            out: self.produce(attention.out, attention.head_size.is_multiple_of(32)),
            heads: attention.heads as u32,
            kv_heads: attention.kv_heads as u32,
            head_size: attention.head_size as u32,
            gated: u32::from(attention.gated),
            rotated: attention.rotation.width as u32,
            adjacent_pairs: u32::from(attention.pairing == Pairing::Adjacent),
            sequence_pages: layout.sequence_pages as u32,
            key_offset: state.key_offset,
            value_offset: state.value_offset,
            cell_bytes: state.cell_bytes,
            key_bits: attention.kv.bits()[0] as u32,
            value_bits: attention.kv.bits()[1] as u32,
            splits: splits as u32,
            reach: self.reach,
            scale: attention.scale,
            epsilon: self.target.program.epsilon,
        };
        let heads = attention.heads + 2 * attention.kv_heads + args.indexer.heads as usize + 1;
        self.launch(abi::ATTENTION_PREPARE, [heads.div_ceil(4), rows, 1], args);
        args
    }

    pub(super) fn attention(&mut self, attention: &Attention, state: &OpState) {
        let args = self.store_keys(attention, state);
        let (rows, splits) = (self.rows, args.splits as usize);
        if attention.indexer.is_some() {
            self.select_blocks(args);
        }
        let groups = (attention.heads / attention.kv_heads).div_ceil(abi::ATTENTION_HEADS as usize);
        let kernel = if attention.kv == KvType::Fp16 { abi::ATTEND_HALVES } else { abi::ATTEND_CODES };
        for first in (0..rows).step_by(MOST_ATTENDING_ROWS) {
            let indexer = abi::IndexerArgs { first_row: first as u32, ..args.indexer };
            let grid = [splits, attention.kv_heads * groups, MOST_ATTENDING_ROWS.min(rows - first)];
            self.push(Launch::new(kernel, grid, abi::AttentionArgs { indexer, ..args }).labelled("attend", 0));
        }
        if splits > 1 {
            self.launch(abi::ATTENTION_MERGE, [attention.head_size.div_ceil(32), attention.heads, rows], args);
        }
    }

    fn indexer_args(&mut self, indexer: &Indexer, state: &OpState) -> abi::IndexerArgs {
        let dense = &self.target.layout.dense;
        abi::IndexerArgs {
            query: self.overwrite(indexer.query),
            key: self.values(indexer.key),
            query_norm: dense.address(&indexer.query_norm),
            key_norm: dense.address(&indexer.key_norm),
            block_rotation: self.values(indexer.block_rotation),
            history: state.history,
            scores: self.scratch.scores,
            selected: self.scratch.selected,
            heads: (indexer.query.width / indexer.key.width) as u32,
            size: indexer.key.width as u32,
            block_tokens: indexer.block_tokens as u32,
            budget_blocks: indexer.budget_blocks as u32,
            page_offset: state.block_key_offset,
            score_stride: (self.shape.depth / indexer.block_tokens).max(1) as u32,
            first_row: 0,
        }
    }

    fn select_blocks(&mut self, mut args: abi::AttentionArgs) {
        let blocks = args.indexer.score_stride as usize;
        let batch = (self.scratch.score_count / blocks).max(1);
        for first in (0..self.rows).step_by(batch) {
            let rows = batch.min(self.rows - first);
            args.indexer.first_row = first as u32;
            self.launch(abi::INDEXER_SCORES, [blocks.div_ceil(32).min(SCORING_BLOCKS.div_ceil(rows)), rows, 1], args);
            if blocks > args.indexer.budget_blocks as usize {
                self.launch(abi::INDEXER_SELECT, [1, rows, 1], args);
            }
        }
    }
}
