//! Gives sequences their pages of keys and values, in slots at the low end of the arena.
//!
//! A page has two parts: attention's cells, and the indexer's keys. With `--kv-resident` only a sequence's latest pages
//! are *hot*, and fill a slot each. The others are *cold*: their cells lie in pinned RAM, where the same kernels read
//! them, and their indexer keys share slots.

mod ram;
mod stage;

use std::collections::{BTreeSet, VecDeque};

use cuesta_driver::Device;
use cuesta_kernels::abi::PAGE_TOKENS;
use cuesta_plan::ColdPages;

use self::ram::PageRam;
pub use self::stage::Stage;
use crate::card::Card;
use crate::command::Launch;
use crate::error::Result;
use crate::layout::Layout;
use crate::pinned::AddressTable;

/// A sequence's pages: the cold ones, then the hot.
#[derive(Clone, Default)]
struct Owned {
    /// Their numbers in RAM.
    cold: Vec<usize>,
    key_slots: Vec<u64>,
    hot: VecDeque<u64>,
}

impl Owned {
    fn len(&self) -> usize {
        self.cold.len() + self.hot.len()
    }
}

#[derive(Default)]
struct Slots {
    /// Those below `count` that no sequence owns. The lowest goes first, so the cache gets the others back.
    free: BTreeSet<u64>,
    count: u64,
}

impl Slots {
    fn take(&mut self) -> u64 {
        let slot = self.free.pop_first().unwrap_or(self.count);
        self.count = self.count.max(slot + 1);
        slot
    }

    fn give(&mut self, slots: impl IntoIterator<Item = u64>) {
        self.free.extend(slots);
        while self.count > 0 && self.free.remove(&(self.count - 1)) {
            self.count -= 1;
        }
    }
}

pub struct Pages {
    /// As `page_of` in `pages.cuh` reads it. With cold pages, a [`Stage`]'s table follows.
    pub table: AddressTable,
    arena: u64,
    page_bytes: u64,
    cells_bytes: u64,
    sequence_pages: usize,
    cold: Option<ColdPages>,
    owned: Vec<Owned>,
    slots: Slots,
    ram: PageRam,
}

fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS as usize)
}

impl Pages {
    pub fn table_entries(sequences: usize, sequence_pages: usize, cold: Option<ColdPages>) -> usize {
        2 * sequences * sequence_pages * if cold.is_some() { 2 } else { 1 }
    }

    pub fn new(device: &Device, layout: &Layout, sequences: usize, arena: u64) -> Result<Pages> {
        let (state, sequence_pages, cold) = (&layout.state, layout.sequence_pages, layout.needs.cold);
        let most_cold = cold.map_or(0, |cold| sequences * (sequence_pages - cold.hot));
        Ok(Pages {
            table: AddressTable::new(device, layout.page_table, Pages::table_entries(sequences, sequence_pages, cold))?,
            arena,
            page_bytes: state.page_bytes,
            cells_bytes: state.cells_bytes,
            sequence_pages,
            cold,
            owned: vec![Owned::default(); sequences],
            slots: Slots::default(),
            ram: PageRam::new(state.cells_bytes as usize, most_cold),
        })
    }

    /// Leaves the sequence with just the pages for `tokens` tokens. New ones are hot.
    pub fn resize(&mut self, sequence: usize, tokens: usize) {
        let (owned, wanted) = (&mut self.owned[sequence], pages_for(tokens));
        self.ram.give(owned.cold.drain(wanted.min(owned.cold.len())..));
        self.slots.give(owned.hot.drain((wanted - owned.cold.len()).min(owned.hot.len())..));
        for page in owned.len()..wanted {
            self.owned[sequence].hot.push_back(self.slots.take());
            self.publish(sequence, page);
        }
        self.release_key_slots(sequence);
    }

    /// Takes the RAM and the slots that [`Pages::cool`] will need, and says whether it has anything to do.
    pub fn prepare_to_cool(&mut self, device: &Device, sequence: usize, tokens: usize) -> Result<bool> {
        let (wanted, owned) = (self.cold_pages_for(tokens), &mut self.owned[sequence]);
        let Some(cold) = self.cold.filter(|_| wanted > owned.cold.len()) else { return Ok(false) };
        self.ram.reserve(device, wanted - owned.cold.len())?;
        owned.key_slots.resize_with(cold.key_slots(wanted), || self.slots.take());
        Ok(true)
    }

    /// Gives back the slots that hold no cold page's indexer keys.
    pub fn release_key_slots(&mut self, sequence: usize) {
        let owned = &mut self.owned[sequence];
        self.slots.give(owned.key_slots.drain(self.cold.map_or(0, |cold| cold.key_slots(owned.cold.len()))..));
    }

    /// Makes cold all but the latest pages of `tokens` tokens, and waits. A page that is yet to be written starts cold.
    pub fn cool(&mut self, card: &Card, sequence: usize, tokens: usize) -> Result<()> {
        let (mut copies, mut emptied) = (Vec::new(), Vec::new());
        let sizes = [self.cells_bytes, self.page_bytes - self.cells_bytes];
        for page in self.owned[sequence].cold.len()..self.cold_pages_for(tokens) {
            let slot = self.owned[sequence].hot.pop_front();
            self.owned[sequence].cold.push(self.ram.take());
            self.publish(sequence, page);
            if let Some(slot) = slot {
                let (from, to) = (self.slot_parts(slot), self.parts(sequence, page));
                copies.extend((0..2).map(|part| (from[part], to[part], sizes[part] as usize)));
                emptied.push(slot);
            }
        }
        self.slots.give(emptied);
        Launch::copies(&copies).iter().try_for_each(|launch| card.launch(launch))?;
        // The expert cache may fill the emptied slots from another stream.
        card.finish()
    }

    /// Copies a page's two parts, joined, after all the work that is queued.
    pub fn read(&mut self, card: &Card, sequence: usize, page: usize, to: &mut [u8]) -> Result<()> {
        let [first, keys_address] = self.parts(sequence, page);
        let Some(&number) = self.owned[sequence].cold.get(page) else { return card.read(to, first) };
        let (cells, keys) = to.split_at_mut(self.cells_bytes as usize);
        if keys.is_empty() { card.finish() } else { card.read(keys, keys_address) }?;
        cells.copy_from_slice(self.ram.bytes(number));
        Ok(())
    }

    pub fn write(&mut self, card: &Card, sequence: usize, page: usize, from: &[u8]) -> Result<()> {
        let [first, keys_address] = self.parts(sequence, page);
        let Some(&number) = self.owned[sequence].cold.get(page) else { return card.write(first, from) };
        let (cells, keys) = from.split_at(self.cells_bytes as usize);
        if keys.is_empty() { card.finish() } else { card.write(keys_address, keys) }?;
        self.ram.bytes(number).copy_from_slice(cells);
        Ok(())
    }

    /// Follows an arena that has moved with its contents.
    pub fn move_to(&mut self, arena: u64) {
        self.arena = arena;
        for sequence in 0..self.owned.len() {
            (0..self.owned[sequence].len()).for_each(|page| self.publish(sequence, page));
        }
    }

    /// The address after the last slot in use.
    pub fn end(&self) -> u64 {
        self.arena + self.slots.count * self.page_bytes
    }

    pub fn cold_tokens(&self, sequence: usize) -> usize {
        self.owned[sequence].cold.len() * PAGE_TOKENS as usize
    }

    /// Pinned so far. It is kept for later conversations.
    pub fn ram_bytes(&self) -> u64 {
        self.ram.pinned_pages() as u64 * self.cells_bytes
    }

    fn cold_pages_for(&self, tokens: usize) -> usize {
        self.cold.map_or(0, |cold| pages_for(tokens).saturating_sub(cold.hot))
    }

    fn slot_parts(&self, slot: u64) -> [u64; 2] {
        [0, self.cells_bytes].map(|offset| self.arena + slot * self.page_bytes + offset)
    }

    /// Where the card finds a page's cells and its indexer keys.
    fn parts(&self, sequence: usize, page: usize) -> [u64; 2] {
        let owned = &self.owned[sequence];
        let Some(&number) = owned.cold.get(page) else { return self.slot_parts(owned.hot[page - owned.cold.len()]) };
        let keys = self.cold.and_then(|cold| cold.keys_per_slot).map_or(0, |keys| {
            let offset = (page % keys) as u64 * (self.page_bytes - self.cells_bytes);
            self.slot_parts(owned.key_slots[page / keys])[0] + offset
        });
        [self.ram.address(number), keys]
    }

    fn publish(&mut self, sequence: usize, page: usize) {
        for (part, address) in self.parts(sequence, page).into_iter().enumerate() {
            self.table.set((2 * sequence + part) * self.sequence_pages + page, address);
        }
    }
}
