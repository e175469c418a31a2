//! Runs the vision tower in memory that is borrowed from the expert cache for one picture.
//!
//! Its weights stay in pinned RAM, and stream through two slots: one fills while kernels read the other.

mod launches;
mod weights;

use std::sync::Arc;

use cuesta_driver::Event;
use cuesta_kernels::abi;
use cuesta_model::{ResizedPicture, Tower};
use tracing::warn;

use self::launches::{Buffers, Kernels, Lowering};
use self::weights::{Packing, pad};
use crate::carve::Carver;
use crate::command::Command;
use crate::error::{Error, Result};
use crate::machine::{CardState, Machine};
use crate::options::{DEADLINE, GpuOptions};
use crate::pinned::Pinned;

/// Where a tower's parts lie. It needs no card.
pub struct TowerLayout {
    pub tower: Arc<Tower>,
    kernels: Kernels,
    packing: Packing,
}

impl TowerLayout {
    pub fn new(options: &GpuOptions) -> Option<TowerLayout> {
        let tower = options.tower.clone()?;
        let kernels = Kernels::choose(&tower, options);
        Some(TowerLayout { packing: Packing::new(&tower, kernels.head), kernels, tower })
    }

    pub fn check(&self) -> Result<()> {
        let (size, most) = (self.tower.head_size(), abi::TOWER_WIDE_HEAD as usize);
        let problem = || format!("its vision tower has heads of {size} values, and the limit is {most}");
        if size <= most { Ok(()) } else { Err(Error::Unsupported(problem())) }
    }

    pub fn weight_bytes(&self) -> u64 {
        self.packing.bytes() as u64
    }

    /// The VRAM that a picture of this many tokens borrows.
    pub fn borrowed_bytes(&self, tokens: usize) -> u64 {
        self.buffers(tokens, 0).1
    }

    /// With their end.
    fn buffers(&self, tokens: usize, start: u64) -> (Buffers, u64) {
        let mut carver = Carver::new(start);
        (Buffers::lay_out(&self.tower, &self.packing, self.kernels.head, tokens, &mut carver), carver.end())
    }
}

enum HostBytes {
    Pinned(Pinned<u8>),
    Pageable(Vec<u8>),
}

struct Slot {
    filled: Event,
    /// Recorded after the last kernel that reads the slot.
    drained: Event,
}

pub struct Encoder {
    pub layout: TowerLayout,
    weights: HostBytes,
    slots: [Slot; 2],
}

impl Encoder {
    /// `None` without a tower.
    pub fn new(machine: &mut Machine) -> Result<Option<Encoder>> {
        let Some(layout) = TowerLayout::new(&machine.options) else { return Ok(None) };
        let (device, bytes) = (&machine.gpu.card.device, layout.packing.bytes());
        let refused =
            |error: &Error| warn!("pictures will be slower, as the tower's weights cannot be pinned: {error}");
        let pinned = (machine.options.pin_limit_bytes != Some(0))
            .then(|| Pinned::new(device, bytes).inspect_err(refused).ok())
            .flatten();
        let mut weights = pinned.map_or_else(|| HostBytes::Pageable(vec![0; bytes]), HostBytes::Pinned);
        let out = match &mut weights {
            HostBytes::Pinned(pinned) => pinned.items_mut(),
            HostBytes::Pageable(bytes) => bytes,
        };
        layout.packing.fill(&layout.tower, &mut machine.pool, out)?;
        let slot = || Ok::<_, Error>(Slot { filled: device.untimed_event()?, drained: device.untimed_event()? });
        Ok(Some(Encoder { layout, weights, slots: [slot()?, slot()?] }))
    }

    /// The embeddings of a picture that the tower has checked. The next step gives the memory back to the cache.
    pub fn run(&self, machine: &mut Machine, picture: &ResizedPicture) -> Result<Vec<f32>> {
        let (TowerLayout { tower, kernels, packing }, grid) = (&self.layout, picture.grid);
        let start = machine.gpu.arena.end - self.layout.borrowed_bytes(grid.tokens());
        machine.lend(start)?;
        let (buffers, _) = self.layout.buffers(grid.tokens(), start);
        let CardState { card, residence, profile, .. } = &mut machine.gpu;
        let copies = &residence.transfers.uploads;

        let frequencies = tower.frequencies();
        let places = 0..grid.rows.max(grid.columns) * tower.merge;
        let angles = places.flat_map(|place| frequencies.iter().map(move |turn| place as f32 * turn));
        let turns: Vec<f32> = angles.flat_map(|angle| [angle.cos(), angle.sin()]).collect();
        card.write(buffers.turns, bytemuck::cast_slice(&turns))?;
        card.write(buffers.pixels, &picture.rgb)?;
        let weights = match &self.weights {
            HostBytes::Pinned(pinned) => pinned.items(),
            HostBytes::Pageable(bytes) => bytes,
        };
        for (index, (stage, bytes)) in packing.stages.iter().enumerate() {
            let (Slot { filled, drained }, slot) = (&self.slots[index % 2], buffers.slots[index % 2]);
            copies.wait(drained)?;
            // SAFETY: the slot has room for any of its stages. The weights never change, and the backend waits for
            // this stream before it drops them.
            unsafe { card.queue_write(copies, slot, &weights[bytes.clone()])? };
            copies.record(filled)?;
            card.stream.wait(filled)?;
            let lowering = Lowering { tower, kernels: *kernels, buffers: &buffers, grid, slot, launches: Vec::new() };
            let mut commands: Vec<_> = lowering.lower(*stage).into_iter().map(Command::Launch).collect();
            if let Some(profile) = profile {
                commands = profile.with_stamps(commands);
            }
            for command in &commands {
                if let Command::Launch(launch) = command {
                    card.launch(launch)?;
                }
            }
            card.stream.record(drained)?;
            if let Some(profile) = profile {
                card.finish()?;
                profile.collect(&commands);
            }
            // The host stays just ahead of the card, so that no wait is for more than a few stages.
            self.slots[(index + 1) % 2].filled.finish(DEADLINE)?;
        }

        let (width, stride) = (tower.output_width(), pad(tower.output_width()));
        let mut rows = vec![0.0; grid.tokens() * stride];
        card.read(bytemuck::cast_slice_mut(&mut rows), buffers.heads)?;
        Ok(if width == stride { rows } else { rows.chunks(stride).flat_map(|row| &row[..width]).copied().collect() })
    }
}
