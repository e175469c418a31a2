//! Keys and values of which the card holds only the latest pages.

/// An older page's cells lie in pinned RAM. Its indexer keys stay on the card, as every token reads them all.
#[derive(Clone, Copy, Debug)]
pub struct ColdPages {
    /// Pages of each sequence that stay whole on the card.
    pub hot: usize,
    /// The cold pages whose indexer keys fill the room of one whole page; `None` without an indexer.
    pub keys_per_slot: Option<usize>,
    /// One page's cells, for every sequence.
    pub cells: u64,
    /// The same for one layer. A prompt brings each layer's cells to the card in turn.
    pub staged: u64,
}

impl ColdPages {
    /// Rooms of a whole page that the indexer keys of `cold` pages take.
    pub fn key_slots(&self, cold: usize) -> usize {
        self.keys_per_slot.map_or(0, |keys| cold.div_ceil(keys))
    }

    /// For sequences of `pages` pages, of which a whole one takes `page`.
    pub(crate) fn vram(&self, pages: usize, page: u64) -> u64 {
        if pages <= self.hot {
            return (pages as u64).saturating_mul(page);
        }
        // Drafts may begin a page before the oldest has left.
        let slots = self.hot + 1 + self.key_slots(pages - self.hot);
        (slots as u64).saturating_mul(page).saturating_add((pages as u64).saturating_mul(self.staged))
    }

    pub(crate) fn ram(&self, pages: usize) -> u64 {
        (pages.saturating_sub(self.hot) as u64).saturating_mul(self.cells)
    }
}
