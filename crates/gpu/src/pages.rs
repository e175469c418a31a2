//! Gives sequences their pages of keys and values, from the low end of the arena.

use std::collections::BTreeSet;

use cuesta_kernels::abi::PAGE_TOKENS;

use crate::pinned::AddressTable;

pub struct Pages {
    pub table: AddressTable,
    arena: u64,
    page_bytes: u64,
    sequence_pages: usize,
    owned: Vec<Vec<u64>>,
    /// Pages below `count` that no sequence owns. The lowest goes first, so the cache gets the others back.
    free: BTreeSet<u64>,
    count: u64,
}

impl Pages {
    pub fn new(table: AddressTable, arena: u64, page_bytes: u64, sequences: usize, sequence_pages: usize) -> Pages {
        let owned = vec![Vec::new(); sequences];
        Pages { table, arena, page_bytes, sequence_pages, owned, free: BTreeSet::new(), count: 0 }
    }

    /// Leaves the sequence with just the pages for `tokens` tokens.
    pub fn resize(&mut self, sequence: usize, tokens: usize) {
        let (owned, wanted) = (&mut self.owned[sequence], tokens.div_ceil(PAGE_TOKENS as usize));
        self.free.extend(owned.drain(wanted.min(owned.len())..));
        while owned.len() < wanted {
            let page = self.free.pop_first().unwrap_or(self.count);
            self.count = self.count.max(page + 1);
            self.table.set(sequence * self.sequence_pages + owned.len(), self.arena + page * self.page_bytes);
            owned.push(page);
        }
        while self.count > 0 && self.free.remove(&(self.count - 1)) {
            self.count -= 1;
        }
    }

    /// Follows an arena that has moved with its contents.
    pub fn move_to(&mut self, arena: u64) {
        for index in 0..self.owned.len() * self.sequence_pages {
            let page = self.table.get(index);
            if (self.arena..self.end()).contains(&page) {
                self.table.set(index, page - self.arena + arena);
            }
        }
        self.arena = arena;
    }

    /// The address after the last page in use.
    pub fn end(&self) -> u64 {
        self.arena + self.count * self.page_bytes
    }
}
