//! The host's experts where RAM is short: the hottest that the card lacks, with the others read from the files.
//!
//! Each layer has its share of the slots. An expert that the CPU needs takes the slot of the coldest. What goes to the
//! card passes through two pinned buffers and takes no slot, so a prompt, which reads every expert, evicts none.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use cuesta_driver::{Device, Event, Stream};
use cuesta_formats::{Gguf, Read};
use memmap2::MmapMut;

use super::Layers;
use super::layers::Layer;
use super::shelf::Shelf;
use crate::error::{Error, Result};
use crate::options::DEADLINE;
use crate::pinned::Pinned;
use crate::progress::{LoadObserver, LoadStage};

/// Experts that are read together.
pub const ROUND: usize = 16;

/// An expert's claim to RAM, by its id.
pub type Worth<'a> = &'a dyn Fn(usize) -> f32;

struct Staging {
    buffers: [(Pinned<u8>, Event); 2],
    turn: usize,
}

pub struct Partial {
    file: Arc<Gguf>,
    layers: Layers,
    /// Each layer's shelf, and where its slots start in `memory`.
    shelves: Vec<(Shelf, usize)>,
    memory: MmapMut,
    /// Where the room for one round's experts that got no slot starts, and who is there.
    spare: usize,
    guests: Vec<usize>,
    staging: RefCell<Staging>,
    pub file_reads: Cell<u64>,
}

fn round_bytes(layers: &Layers) -> usize {
    layers.0.iter().map(|layer| ROUND.min(layer.experts) * layer.slab.bytes).max().unwrap_or(0)
}

impl Partial {
    /// The RAM that it takes besides its slots.
    pub fn buffer_bytes(layers: &Layers) -> u64 {
        3 * round_bytes(layers) as u64
    }

    /// `bytes` is for slots, which start empty.
    pub fn new(file: Arc<Gguf>, layers: Layers, bytes: u64, device: &Device) -> Result<Partial> {
        let (total, mut spare) = (layers.total_bytes().max(1) as u128, 0);
        let mut shelves = Vec::new();
        for layer in &layers.0 {
            let slots = (layer.experts as u128 * u128::from(bytes).min(total) / total) as usize;
            shelves.push((Shelf::new(layer.experts, slots), spare));
            spare += slots * layer.slab.bytes;
        }
        let size = spare + round_bytes(&layers).max(1);
        let memory = MmapMut::map_anon(size).map_err(|source| Error::Ram { bytes: size as u64, source })?;
        // Only advice: without huge pages the experts are the same, and a little slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let buffer = || Ok::<_, Error>((Pinned::new(device, round_bytes(&layers))?, device.untimed_event()?));
        let staging = RefCell::new(Staging { buffers: [buffer()?, buffer()?], turn: 0 });
        Ok(Partial { file, layers, shelves, memory, spare, guests: Vec::new(), staging, file_reads: Cell::new(0) })
    }

    /// Fills the slots with the experts of the highest worth.
    pub fn fill(&mut self, worth: Worth<'_>, observer: &LoadObserver) -> Result<()> {
        let meter = observer.begin(LoadStage::Residents, self.spare as u64);
        for layer in 0..self.shelves.len() {
            let Layer { experts, first_id, slab, .. } = self.layers.0[layer];
            let mut ranked: Vec<usize> = (0..experts).collect();
            ranked.sort_by(|x, y| worth(first_id + y).total_cmp(&worth(first_id + x)));
            ranked.truncate(self.shelves[layer].0.capacity());
            ranked.sort_unstable();
            for round in ranked.chunks(ROUND) {
                self.bring(layer, round, worth)?;
                meter.advance((round.len() * slab.bytes) as u64);
            }
        }
        self.file_reads.set(0);
        Ok(())
    }

    /// The slab of an expert that has a slot.
    pub fn held(&self, layer: usize, expert: usize) -> Option<&[u8]> {
        let ((shelf, start), bytes) = (&self.shelves[layer], self.layers.0[layer].slab.bytes);
        shelf.slot_of(expert).map(|slot| &self.memory[start + slot * bytes..][..bytes])
    }

    /// The slab of one of the experts of the last [`Partial::bring`].
    pub fn brought(&self, layer: usize, expert: usize) -> Option<&[u8]> {
        let bytes = self.layers.0[layer].slab.bytes;
        let guest = || self.guests.iter().position(|&guest| guest == expert);
        self.held(layer, expert).or_else(|| Some(&self.memory[self.spare + guest()? * bytes..][..bytes]))
    }

    /// Reads those of `experts`, at most a [`ROUND`], that RAM lacks.
    pub fn bring(&mut self, layer: usize, experts: &[usize], worth: Worth<'_>) -> Result<()> {
        let (shape, (shelf, start)) = (&self.layers.0[layer], &mut self.shelves[layer]);
        self.guests.clear();
        let mut places = Vec::new();
        for &expert in experts {
            if shelf.slot_of(expert).is_none() {
                let place = match shelf.admit(expert, experts, |holder| worth(shape.first_id + holder)) {
                    Some(slot) => *start + slot * shape.slab.bytes,
                    None => {
                        self.guests.push(expert);
                        self.spare + (self.guests.len() - 1) * shape.slab.bytes
                    }
                };
                places.push((place, expert));
            }
        }
        places.sort_unstable();
        let (mut rest, mut passed, mut reads) = (&mut self.memory[..], 0, Vec::new());
        for &(place, expert) in &places {
            let slab;
            (slab, rest) = rest[place - passed..].split_at_mut(shape.slab.bytes);
            passed = place + shape.slab.bytes;
            reads.extend(reads_of(shape, expert, slab));
        }
        self.file_reads.update(|count| count + places.len() as u64);
        let read = self.file.read_uncached(reads);
        Ok(read.inspect_err(|_| places.iter().for_each(|&(_, expert)| shelf.remove(expert)))?)
    }

    /// Queues the copy of each `(layer, expert)` to its address.
    pub fn upload(&self, stream: &Stream, mut experts: &[(usize, usize, u64)]) -> Result<()> {
        let staging = &mut *self.staging.borrow_mut();
        let bytes = |layer: usize| self.layers.0[layer].slab.bytes;
        while !experts.is_empty() {
            staging.turn ^= 1;
            let (buffer, copied) = &mut staging.buffers[staging.turn];
            copied.finish(DEADLINE)?;
            let (mut rest, mut reads, mut count) = (buffer.items_mut(), Vec::new(), 0);
            while let Some(&(layer, expert, _)) = experts.get(count).filter(|next| bytes(next.0) <= rest.len()) {
                let slab;
                (slab, rest) = rest.split_at_mut(bytes(layer));
                match self.held(layer, expert) {
                    Some(held) => slab.copy_from_slice(held),
                    None => {
                        self.file_reads.update(|count| count + 1);
                        reads.extend(reads_of(&self.layers.0[layer], expert, slab));
                    }
                }
                count += 1;
            }
            self.file.read_uncached(reads)?;
            let (round, mut from) = (experts.split_off(..count).unwrap_or_default(), 0);
            for &(layer, _, to) in round {
                // SAFETY: the buffer is not written again until `copied` has passed, and the backend waits for its
                // streams before it drops the store.
                unsafe { stream.upload(to, buffer.items()[from..].as_ptr(), bytes(layer))? };
                from += bytes(layer);
            }
            stream.record(copied)?;
        }
        Ok(())
    }
}

/// The reads that fill an expert's slab.
fn reads_of<'a>(layer: &Layer, expert: usize, slab: &'a mut [u8]) -> [Read<'a>; 3] {
    let [_, up_at, down_at] = layer.slab.offsets();
    let (rest, down) = slab.split_at_mut(down_at);
    let (gate, up) = rest.split_at_mut(up_at);
    let [gate_part, up_part, down_part] = &layer.parts;
    [(gate_part, gate), (up_part, up), (down_part, down)].map(|(part, out)| Read {
        shard: part.first.shard,
        offset: part.offset(expert),
        out: &mut out[..part.first.byte_len()],
    })
}
