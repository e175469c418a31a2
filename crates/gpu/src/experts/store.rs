//! The host's experts: all of them in pinned RAM or, where RAM is short, the hottest.

use std::sync::Arc;

use cuesta_driver::{Device, Registration, Stream};
use cuesta_formats::Gguf;
use cuesta_plan::{Limit, Residents, Size};
use cuesta_simd::{Matrix, Pool};
use tracing::{info, warn};

use super::Layers;
use super::partial::{Partial, ROUND, Worth};
use super::slabs::Slabs;
use crate::error::Result;
use crate::options::GpuOptions;
use crate::progress::{LoadObserver, LoadStage};

pub struct Store {
    pub layers: Layers,
    // Unpinned before it is unmapped.
    pinned: Option<Registration>,
    held: Held,
}

enum Held {
    All(Slabs),
    Hottest(Box<Partial>),
}

impl Store {
    pub fn new(
        file: Arc<Gguf>,
        layers: Layers,
        residents: Residents,
        options: &GpuOptions,
        device: &Device,
        pool: &mut Pool,
    ) -> Result<Store> {
        let size = Size(layers.total_bytes() as u64);
        if let Residents::Hottest { bytes, limit } = residents {
            let line = format!("RAM holds {} of {size} of experts, and the rest is read from the files", Size(bytes));
            match limit {
                Limit::Card => info!("the card shares the RAM, which holds only {} of experts beside it", Size(bytes)),
                Limit::Budget => info!("by --resident-budget-gib, {line}"),
                Limit::Ram => warn!("as it is short, {line}, which is slower"),
            }
            if options.shared_arena.is_some() {
                warn!("--shared-expert-arena is not used, as it needs all the experts in RAM");
            }
            if let Err(error) = file.check_uncached() {
                warn!("experts are read through the page cache, as unbuffered reads fail: {error}");
            }
            let partial = Partial::new(file, layers.clone(), bytes, device)?;
            return Ok(Store { layers, pinned: None, held: Held::Hottest(Box::new(partial)) });
        }
        let slabs = match &options.shared_arena {
            Some(path) => Slabs::shared(path, &file, &layers, pool, &options.observer)?,
            None => Slabs::private(&file, &layers, pool, &options.observer)?,
        };
        let pin = || {
            options.observer.begin(LoadStage::Pinning, 0);
            // SAFETY: the mapping is ours, and the order of the fields drops the registration first.
            let pinned = unsafe { device.register(slabs.bytes().as_ptr(), slabs.bytes().len()) };
            let slower = "uploads will be slower, and misses all on the CPU. The system limits pinned RAM: raise \
                          `ulimit -l`, or under WSL run the Windows build";
            match options.testing {
                true => pinned.map(Some),
                false => Ok(pinned.inspect_err(|error| warn!("cannot pin {size} of experts ({error}); {slower}")).ok()),
            }
        };
        Ok(Store { layers, pinned: options.pinning.then(pin).transpose()?.flatten(), held: Held::All(slabs) })
    }

    /// Where RAM is short, fills it with the experts of the highest worth.
    pub fn fill(&mut self, worth: Worth<'_>, observer: &LoadObserver) -> Result<()> {
        match &mut self.held {
            Held::All(_) => Ok(()),
            Held::Hottest(partial) => partial.fill(worth, observer),
        }
    }

    /// The card's address for a layer's slabs, if it can read them.
    pub fn address(&self, layer: usize) -> Option<u64> {
        self.pinned.as_ref().map(|pinned| pinned.address() + self.layers.0[layer].offset as u64)
    }

    pub fn is_in_ram(&self, id: usize) -> bool {
        let (layer, expert) = self.layers.find(id as u32);
        self.matrices(layer, expert).is_some()
    }

    /// Experts read from the files since the load.
    pub fn file_reads(&self) -> u64 {
        match &self.held {
            Held::All(_) => 0,
            Held::Hottest(partial) => partial.file_reads.get(),
        }
    }

    /// The most experts that one [`Store::bring`] takes.
    pub fn round(&self) -> usize {
        if matches!(self.held, Held::All(_)) { usize::MAX } else { ROUND }
    }

    /// Makes [`Store::brought`] good for these experts, until the next call.
    pub fn bring(&mut self, layer: usize, experts: &[usize], worth: Worth<'_>) -> Result<()> {
        match &mut self.held {
            Held::All(_) => Ok(()),
            Held::Hottest(partial) => partial.bring(layer, experts, worth),
        }
    }

    /// Gate, up and down of an expert of the last [`Store::bring`].
    pub fn brought(&self, layer: usize, expert: usize) -> [Matrix<'_>; 3] {
        let slab = match &self.held {
            Held::All(slabs) => self.run(slabs, layer, expert, 1),
            Held::Hottest(partial) => partial.brought(layer, expert).expect("the expert was brought"),
        };
        self.split(layer, slab)
    }

    /// Gate, up and down, if RAM holds them.
    pub fn matrices(&self, layer: usize, expert: usize) -> Option<[Matrix<'_>; 3]> {
        let slab = match &self.held {
            Held::All(slabs) => self.run(slabs, layer, expert, 1),
            Held::Hottest(partial) => partial.held(layer, expert)?,
        };
        Some(self.split(layer, slab))
    }

    fn run<'a>(&self, slabs: &'a Slabs, layer: usize, first: usize, count: usize) -> &'a [u8] {
        let layer = &self.layers.0[layer];
        &slabs.bytes()[layer.offset + first * layer.slab.bytes..][..count * layer.slab.bytes]
    }

    fn split<'a>(&self, layer: usize, slab: &'a [u8]) -> [Matrix<'a>; 3] {
        let shape = &self.layers.0[layer];
        std::array::from_fn(|index| {
            let weights = &shape.parts[index].first;
            let bytes = &slab[shape.slab.offsets()[index]..][..weights.byte_len()];
            Matrix { format: weights.format, columns: weights.columns, rows: weights.rows, bytes }
        })
    }

    /// Queues the copy of each `(layer, expert)` to its address, which nothing may be reading.
    pub fn upload(&self, stream: &Stream, experts: &[(usize, usize, u64)]) -> Result<()> {
        let slabs = match &self.held {
            Held::All(slabs) => slabs,
            Held::Hottest(partial) => return partial.upload(stream, experts),
        };
        let neighbours = |&(layer, expert, to): &(usize, usize, u64), next: &(usize, usize, u64)| {
            *next == (layer, expert + 1, to + self.layers.0[layer].slab.bytes as u64)
        };
        for run in experts.chunk_by(neighbours) {
            let (layer, first, to) = run[0];
            let from = self.run(slabs, layer, first, run.len());
            // SAFETY: the slabs never change, and the backend waits for its streams before it drops the store.
            unsafe { stream.upload(to, from.as_ptr(), from.len())? };
        }
        Ok(())
    }
}
