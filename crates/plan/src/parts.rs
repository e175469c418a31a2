//! A plan's bytes by name, as they stand while the last chunk of a prompt that fills the context is read.

use crate::{Needs, Plan, RamWishes, Residents};

/// Named sizes in bytes, of which no two overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts(pub Vec<(&'static str, u64)>);

impl Parts {
    pub fn total(&self) -> u64 {
        self.0.iter().map(|part| part.1).sum()
    }

    /// Zero for a part that is absent.
    pub fn get(&self, name: &str) -> u64 {
        self.0.iter().find(|part| part.0 == name).map_or(0, |part| part.1)
    }
}

impl Plan {
    /// Tokens in a chunk when every sequence is at the end of the context.
    pub fn deepest_rows(&self, needs: &Needs) -> usize {
        self.rows.min(needs.rows_within(self.arena_bytes - needs.keys_and_values(self.context)))
    }

    pub fn vram_parts(&self, needs: &Needs) -> Parts {
        let (pages, rows) = (needs.keys_and_values(self.context), self.deepest_rows(needs));
        let indexer = self.context.div_ceil(needs.page_tokens) as u64 * needs.indexer_page;
        let lent_from = self.arena_bytes - needs.borrowed(rows);
        let cache = lent_from.min(self.cache_offset + self.cache_bytes).saturating_sub(pages.max(self.cache_offset));
        Parts(vec![
            ("dense", needs.dense),
            ("state", needs.state),
            ("kv", pages - indexer),
            ("indexer", indexer),
            ("scratch", needs.scratch + needs.prompt(rows) - needs.ring(rows)),
            ("ring", needs.ring(rows)),
            ("tower", needs.borrowed(rows) - needs.prompt(rows)),
            ("expert_cache", cache),
            ("idle", lent_from - pages - cache),
        ])
    }

    pub fn ram_parts(&self, needs: &Needs, wishes: RamWishes) -> Parts {
        let (experts, read_buffers) = match self.residents {
            Residents::All => (needs.experts, 0),
            Residents::Hottest { bytes, .. } => (bytes, needs.ram.read_buffers),
        };
        Parts(vec![
            ("experts", experts),
            ("kv", needs.keys_and_values_in_ram(self.context)),
            ("ngram_table", if wishes.table_in_ram { needs.ram.ngram_table } else { 0 }),
            ("embedding", needs.ram.embedding),
            ("tower", needs.ram.tower),
            ("buffers", needs.ram.buffers + read_buffers),
        ])
    }
}
