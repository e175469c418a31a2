//! The host's experts: slabs in pinned RAM or, where RAM is short, the mapped files.

use std::sync::Arc;

use cuesta_driver::{Device, Registration, Stream};
use cuesta_formats::Gguf;
use cuesta_plan::Size;
use cuesta_simd::{Matrix, Pool};
use memmap2::MmapMut;
use tracing::warn;

use super::Layers;
use crate::error::Result;
use crate::parallel::in_parallel;

const HUGE_PAGE: usize = 2 << 20;

pub struct Store {
    pub layers: Layers,
    file: Arc<Gguf>,
    // Unpinned before it is unmapped.
    pinned: Option<Registration>,
    slabs: Option<MmapMut>,
}

impl Store {
    pub fn new(file: Arc<Gguf>, layers: Layers, in_ram: bool, device: &Device, pool: &mut Pool) -> Result<Store> {
        let size = Size(layers.total_bytes() as u64);
        let mut store = Store { layers, file, pinned: None, slabs: None };
        if !in_ram {
            warn!("RAM is too short to hold {size} of experts; reading them from the files as needed, which is slower");
            return Ok(store);
        }
        let mut slabs = match MmapMut::map_anon(store.layers.total_bytes().next_multiple_of(HUGE_PAGE).max(HUGE_PAGE)) {
            Ok(slabs) => slabs,
            Err(error) => {
                warn!("no RAM for {size} of experts ({error}); reading them from the files as needed, which is slower");
                return Ok(store);
            }
        };
        // Only advice: without huge pages the experts are the same, and a little slower.
        #[cfg(target_os = "linux")]
        let _ = slabs.advise(memmap2::Advice::HugePage);
        store.read_into(&mut slabs, pool)?;
        // SAFETY: the mapping is ours, and the order of the fields drops the registration first.
        match unsafe { device.register(slabs.as_ptr(), slabs.len()) } {
            Ok(pinned) => store.pinned = Some(pinned),
            Err(error) => {
                warn!("cannot pin {size} of experts ({error}); uploads will be slower, and misses all on the CPU")
            }
        }
        store.slabs = Some(slabs);
        Ok(store)
    }

    fn read_into(&self, mut slabs: &mut [u8], pool: &mut Pool) -> Result<()> {
        // Runs of experts, so that threads do not fault in the same huge page and disks see long reads.
        const RUN: usize = 16;
        let mut runs = Vec::new();
        for layer in &self.layers.0 {
            let own;
            (own, slabs) = slabs.split_at_mut(layer.experts * layer.slab.bytes);
            runs.extend(
                own.chunks_mut(RUN * layer.slab.bytes).enumerate().map(|(index, run)| (layer, index * RUN, run)),
            );
        }
        in_parallel(pool, runs.into_iter(), |(layer, first, run)| {
            for (part, at) in layer.parts.iter().zip(layer.slab.offsets()) {
                for (expert, slab) in (first..).zip(run.chunks_mut(layer.slab.bytes)) {
                    let offset = part.first.offset + expert as u64 * part.stride;
                    self.file.read_at(part.first.shard, offset, &mut slab[at..][..part.first.byte_len()])?;
                }
            }
            Ok(())
        })
    }

    /// The card's address for a layer's slabs, if it can read them.
    pub fn address(&self, layer: usize) -> Option<u64> {
        self.pinned.as_ref().map(|pinned| pinned.address() + self.layers.0[layer].offset as u64)
    }

    fn slabs(&self, layer: usize, first: usize, count: usize) -> Option<&[u8]> {
        let layer = &self.layers.0[layer];
        self.slabs.as_ref().map(|slabs| &slabs[layer.offset + first * layer.slab.bytes..][..count * layer.slab.bytes])
    }

    /// Gate, up and down.
    pub fn matrices(&self, layer: usize, expert: usize) -> [Matrix<'_>; 3] {
        let (shape, slab) = (&self.layers.0[layer], self.slabs(layer, expert, 1));
        std::array::from_fn(|index| {
            let (part, weights) = (&shape.parts[index], &shape.parts[index].first);
            let bytes = match slab {
                Some(slab) => &slab[shape.slab.offsets()[index]..][..weights.byte_len()],
                None => part.bytes(&self.file, expert),
            };
            Matrix { format: weights.format, columns: weights.columns, rows: weights.rows, bytes }
        })
    }

    /// Queues the copy of `count` neighbouring experts to as many slabs at `to`, which nothing may be reading.
    pub fn upload(&self, stream: &Stream, layer: usize, first: usize, count: usize, to: u64) -> Result<()> {
        // SAFETY: the store never changes, and the backend waits for its streams before it drops the store.
        let copy = |to: u64, from: &[u8]| unsafe { stream.upload(to, from.as_ptr(), from.len()) };
        if let Some(slabs) = self.slabs(layer, first, count) {
            return Ok(copy(to, slabs)?);
        }
        let slab = &self.layers.0[layer].slab;
        for index in 0..count {
            for (part, offset) in self.matrices(layer, first + index).iter().zip(slab.offsets()) {
                copy(to + (index * slab.bytes + offset) as u64, part.bytes)?;
            }
        }
        Ok(())
    }
}
