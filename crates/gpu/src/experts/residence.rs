//! Carries out the cache's decisions beside decoding: an expert leaves the table at once, and enters it when its copy
//! has landed, so no step waits for an upload.

use std::collections::VecDeque;
use std::ops::Range;

use cuesta_driver::{Device, Event, Stream};
use cuesta_experts::{Cache, ExpertId, Keeper, LayerShape};

use super::{Layers, Store};
use crate::error::Result;
use crate::options::{DEADLINE, GpuOptions};
use crate::pinned::AddressTable;
use crate::progress::{LoadObserver, LoadStage};

/// Uploads are queued in batches, a few at a time: a long queue would block the host in the driver.
const BATCH: usize = 32;
const BATCHES_IN_FLIGHT: usize = 4;

type Upload = (ExpertId, u64);

pub struct Residence {
    /// Each expert's address on the card, or 0.
    pub table: AddressTable,
    pub cache: Cache,
    /// For copies that run beside kernels.
    pub copies: Stream,
    pub uploads: u64,
    device: Device,
    keeper: Option<Keeper>,
    /// Where the policy wants each expert, whether or not it has landed.
    assigned: Vec<u64>,
    waiting: VecDeque<Upload>,
    in_flight: VecDeque<(Event, Vec<Upload>)>,
    usable: Range<u64>,
    /// All the slots. The cache counts its offsets from their start.
    slots: Range<u64>,
    /// Where those end that have not been given to other programs.
    end: u64,
    /// Whether slots have come back that the next update must fill.
    regained: bool,
    adapt_every: usize,
    windows: usize,
}

impl Residence {
    pub fn new(device: &Device, table: u64, layers: &Layers, slots: Range<u64>, options: &GpuOptions) -> Result<Self> {
        let shape = |layer: &super::layers::Layer| LayerShape {
            experts: layer.experts,
            used: layer.used,
            expert_bytes: layer.slab.bytes as u64,
        };
        let shapes: Vec<_> = layers.0.iter().map(shape).collect();
        let mut cache = Cache::new(&shapes, 0..slots.end - slots.start, options.adaptation);
        Ok(Residence {
            keeper: options.expert_profile.as_ref().and_then(|file| Keeper::start(file, &shapes, &mut cache)),
            table: AddressTable::new(device, table, layers.expert_count())?,
            cache,
            copies: device.stream()?,
            uploads: 0,
            device: device.clone(),
            assigned: vec![0; layers.expert_count()],
            waiting: VecDeque::new(),
            in_flight: VecDeque::new(),
            end: slots.end,
            usable: slots.clone(),
            slots,
            regained: true,
            adapt_every: options.adaptation.every,
            windows: 0,
        })
    }

    /// The first fill, which is reported.
    pub fn load(&mut self, store: &Store, observer: &LoadObserver) -> Result<()> {
        self.advance(store)?;
        let bytes = |&(id, _): &Upload| store.layers.0[store.layers.find(id).0].slab.bytes as u64;
        let queued = self.in_flight.iter().flat_map(|(_, batch)| batch).chain(&self.waiting);
        let meter = observer.begin(LoadStage::Cache, queued.map(bytes).sum());
        self.drain(store, |batch| meter.advance(batch.iter().map(bytes).sum()))?;
        self.uploads = 0;
        Ok(())
    }

    /// Fills the empty slots and waits until all have landed.
    fn fill(&mut self, store: &Store) -> Result<()> {
        // No update is made while the last one's copies are on their way.
        self.drain(store, |_| {})?;
        self.advance(store)?;
        self.drain(store, |_| {})
    }

    /// An expert's claim to RAM where that is short: its forecast, or less than any if the card holds it.
    pub fn worth(&self, id: usize) -> f32 {
        if self.assigned[id] == 0 { self.cache.forecasts()(id as ExpertId) } else { -1.0 }
    }

    fn drain(&mut self, store: &Store, landed: impl Fn(&[Upload])) -> Result<()> {
        self.send(store)?;
        while let Some((event, batch)) = self.in_flight.front() {
            event.finish(DEADLINE)?;
            landed(batch);
            self.admit_first();
            self.send(store)?;
        }
        Ok(())
    }

    /// Uses every slot from `start` on. Those that a prompt had borrowed are filled first: decoding would miss more
    /// experts than that moves, and share the RAM's bandwidth with the copies.
    pub fn take_back(&mut self, start: u64, store: &Store) -> Result<()> {
        let lent = self.usable.end < self.end;
        self.restrict(start..self.end)?;
        if lent { self.fill(store) } else { Ok(()) }
    }

    /// The same, and fills every empty slot.
    pub fn refill(&mut self, start: u64, store: &Store) -> Result<()> {
        self.restrict(start..self.end)?;
        self.fill(store)
    }

    /// Gives up the slots below `start`, and takes none back.
    pub fn start_at(&mut self, start: u64) -> Result<()> {
        self.restrict(start.max(self.usable.start)..self.usable.end)
    }

    /// Follows the arena's end. Slots that come back are filled beside decoding.
    pub fn end_at(&mut self, end: u64) -> Result<()> {
        let lent = self.usable.end < self.end;
        self.end = end.min(self.slots.end);
        self.restrict(self.usable.start..if lent { self.usable.end.min(self.end) } else { self.end })
    }

    /// Follows an arena that has moved by a wrapping `shift`, and lost its experts. All the slots then count as lent.
    pub fn move_by(&mut self, shift: u64) -> Result<()> {
        self.restrict(0..0)?;
        self.slots = self.slots.start.wrapping_add(shift)..self.slots.end.wrapping_add(shift);
        self.end = self.slots.end;
        Ok(())
    }

    /// Whether other programs have some of the slots.
    pub fn is_cut(&self) -> bool {
        self.end < self.slots.end
    }

    /// The room for experts from `start` on.
    pub fn bytes_from(&self, start: u64) -> u64 {
        self.end.saturating_sub(start.max(self.slots.start))
    }

    pub fn set_pace(&mut self, every: usize, max_swaps: usize) {
        self.adapt_every = every;
        self.cache.set_pace(every, max_swaps);
    }

    /// Gives up the slots outside `usable`, and takes back those inside. No kernel may be running.
    pub fn restrict(&mut self, usable: Range<u64>) -> Result<()> {
        if usable == self.usable {
            return Ok(());
        }
        self.regained |= usable.start < self.usable.start || usable.end > self.usable.end;
        self.usable = usable.clone();
        let mut unlanded = false;
        let [start, end] = [usable.start, usable.end].map(|address| address.saturating_sub(self.slots.start));
        for expert in self.cache.restrict(start..end) {
            unlanded |= self.table.get(expert as usize) == 0;
            self.evict(expert);
        }
        if unlanded {
            // A copy in flight would land in memory that is now lent.
            self.copies.finish(DEADLINE)?;
            self.waiting.retain(|&(expert, address)| self.assigned[expert as usize] == address);
        }
        self.admit_landed()
    }

    /// Called before each window, with no kernel running.
    pub fn advance(&mut self, store: &Store) -> Result<()> {
        self.admit_landed()?;
        self.keeper.iter_mut().for_each(|keeper| keeper.step(&mut self.cache));
        self.windows += 1;
        let due = self.regained || (self.adapt_every > 0 && self.windows >= self.adapt_every);
        // With nothing on its way, a slot never has two uploads that could be taken for each other.
        if due && self.waiting.is_empty() && self.in_flight.is_empty() {
            (self.windows, self.regained) = (0, false);
            for swap in self.cache.update() {
                swap.evicted.into_iter().for_each(|expert| self.evict(expert));
                let address = self.slots.start + swap.offset;
                self.assigned[swap.admitted as usize] = address;
                self.waiting.push_back((swap.admitted, address));
            }
        }
        self.send(store)
    }

    fn evict(&mut self, expert: ExpertId) {
        self.assigned[expert as usize] = 0;
        self.table.set(expert as usize, 0);
    }

    fn admit_landed(&mut self) -> Result<()> {
        while self.in_flight.front().map_or(Ok(false), |(event, _)| event.is_done())? {
            self.admit_first();
        }
        Ok(())
    }

    fn admit_first(&mut self) {
        for (expert, address) in self.in_flight.pop_front().into_iter().flat_map(|(_, batch)| batch) {
            if self.assigned[expert as usize] == address {
                self.table.set(expert as usize, address);
            }
        }
    }

    fn send(&mut self, store: &Store) -> Result<()> {
        while !self.waiting.is_empty() && self.in_flight.len() < BATCHES_IN_FLIGHT {
            let place = |&(id, address): &Upload| {
                let (layer, expert) = store.layers.find(id);
                (layer, expert, address)
            };
            let placed: Vec<_> = self.waiting.iter().take(BATCH).map(place).collect();
            // A batch that cannot be read stays waiting.
            store.upload(&self.copies, &placed)?;
            let batch: Vec<_> = self.waiting.drain(..placed.len()).collect();
            let event = self.device.untimed_event()?;
            self.copies.record(&event)?;
            self.uploads += batch.len() as u64;
            self.in_flight.push_back((event, batch));
        }
        Ok(())
    }
}

impl Drop for Residence {
    fn drop(&mut self) {
        if let Some(keeper) = self.keeper.take() {
            keeper.finish(&mut self.cache);
        }
    }
}
