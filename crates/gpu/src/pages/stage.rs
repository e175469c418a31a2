//! Room on the card for one layer's cells. Each row of a prompt gathers its own, so cold ones would cross the bus
//! thousands of times; staged, they cross it once.

use cuesta_model::{Op, Program};

use super::{Pages, pages_for};
use crate::command::Launch;

pub struct Stage {
    /// A page table in which every layer's cells start at offset 0.
    pub table: u64,
    /// Where each page's cells lie, and where one layer of them goes.
    moves: Vec<(u64, u64)>,
}

impl Stage {
    /// Whether `rows` rows at this depth would read more cells than there are.
    pub fn pays(program: &Program, rows: usize, depth: usize) -> bool {
        let layers = program.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op) } else { None });
        let cells = layers.map(|op| op.indexer.as_ref().map_or(depth, |own| own.budget_blocks * own.block_tokens));
        rows * cells.max().unwrap_or(0) > depth
    }

    /// Stages the `bytes` that start `offset` into each page.
    pub fn copies(&self, offset: u32, bytes: usize) -> Vec<Launch> {
        let parts: Vec<_> = self.moves.iter().map(|&(from, to)| (from + u64::from(offset), to, bytes)).collect();
        Launch::copies(&parts)
    }
}

impl Pages {
    /// For a step that ends with each `(sequence, tokens)`; `None` if all its pages are hot.
    pub fn stage_bytes(&self, ends: &[(usize, usize)]) -> Option<u64> {
        let pages: usize = ends.iter().map(|&(_, tokens)| pages_for(tokens)).sum();
        ends.iter().any(|&(sequence, _)| self.cold_tokens(sequence) > 0).then(|| pages as u64 * self.staged_page())
    }

    /// Lays those bytes out from `start`.
    pub fn stage(&mut self, ends: &[(usize, usize)], start: u64) -> Stage {
        let (first_entry, mut moves) = (Pages::table_entries(self.owned.len(), self.sequence_pages, None), Vec::new());
        for &(sequence, tokens) in ends {
            for page in 0..pages_for(tokens) {
                let to = start + moves.len() as u64 * self.staged_page();
                self.table.set(first_entry + 2 * sequence * self.sequence_pages + page, to);
                moves.push((self.parts(sequence, page)[0], to));
            }
        }
        Stage { table: self.table.address(first_entry), moves }
    }

    fn staged_page(&self) -> u64 {
        self.cold.map_or(0, |cold| cold.staged / self.owned.len() as u64)
    }
}
