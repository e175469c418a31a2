//! Runs a step of many rows in buffers borrowed from the expert cache. The host lists each layer's jobs. The experts
//! that the card lacks stream through a ring or, in a short step, go to the CPU if they have few tokens.

mod host_share;
mod ring;

use cuesta_driver::Event;
use cuesta_kernels::abi::{TILE_TOKENS, TileJob};
use tracing::warn;

use self::host_share::HostShare;
use self::ring::Ring;
use crate::backend::Machine;
use crate::carve::Carver;
use crate::command::{Command, Launch};
use crate::error::Result;
use crate::inputs::{Piece, shape_of};
use crate::lower::{MOST_JOBS, PromptExperts, Shape, lower};
use crate::options::DEADLINE;
use crate::pages::Stage;
use crate::pinned::Pinned;
use crate::scratch::Scratch;

/// From this many choices for each expert nearly all are chosen, so a layer's experts are sent ahead of its routing.
const CHOICES_TO_SEND_AHEAD: usize = 16;
/// Rows of pinned memory that the CPU's share takes.
pub const HOST_SHARE_ROWS: usize = host_share::MOST_ROWS + host_share::MOST_USES;

pub struct Prompts {
    ring: Ring,
    host: HostShare,
    choices: Pinned<u32>,
    /// Recorded once the host has a layer's choices.
    routed: Event,
    /// What has been launched of the present layer, and how much of each.
    listed_jobs: (Pinned<TileJob>, usize),
    listed_uses: (Pinned<u32>, usize),
    /// For each expert of the present layer, its uses.
    uses: Vec<Vec<u32>>,
    /// The step's launches, while it is profiled.
    stamped: Vec<Command>,
    /// Whether a step has had no room for its stage, which is logged once.
    lacked_stage: bool,
}

impl Prompts {
    pub fn new(machine: &Machine, most_rows: usize) -> Result<Prompts> {
        let (device, widths) = (&machine.card.device, &machine.layout.widths);
        Ok(Prompts {
            ring: Ring::new(device)?,
            host: HostShare::new(device, widths.expert_width, most_rows)?,
            choices: Pinned::new(device, most_rows * widths.used)?,
            routed: device.untimed_event()?,
            listed_jobs: (Pinned::new(device, widths.prompt_jobs(most_rows))?, 0),
            listed_uses: (Pinned::new(device, widths.prompt_uses(most_rows))?, 0),
            uses: vec![Vec::new(); widths.experts],
            stamped: Vec::new(),
            lacked_stage: false,
        })
    }

    /// Leaves the logits in `machine.logits`, from row `first_output` on.
    pub fn run(&mut self, machine: &mut Machine, pieces: &[Piece<'_>], first_output: usize) -> Result<()> {
        let shape = shape_of(pieces);
        let (scratch, slots) = self.borrow(machine, pieces)?;
        machine.push_tables()?;
        let widths = &machine.layout.widths;
        let ahead = slots == widths.experts && shape.rows * widths.used >= CHOICES_TO_SEND_AHEAD * widths.experts;
        if ahead {
            self.send_layer(machine, 0)?;
            self.send_layer(machine, 1)?;
        }
        self.stamped.clear();
        self.mark(machine, "inputs")?;
        upload_inputs(machine, &scratch, pieces)?;
        for command in lower(machine.target(), &scratch, shape) {
            match command {
                Command::Launch(launch) => self.launch(machine, launch)?,
                Command::PromptExperts(experts) => {
                    self.run_experts(machine, &experts, &scratch, shape.rows, (!ahead).then_some(slots))?;
                }
                Command::AwaitHost => unreachable!("only a window waits for the host"),
            }
        }
        self.mark(machine, "logits, and refilling the cache")?;
        let logits = machine.program.logits;
        let to = &mut machine.logits.items_mut()[first_output * logits.width..][..shape.outputs * logits.width];
        if !to.is_empty() {
            machine.card.read(bytemuck::cast_slice_mut(to), scratch.buffers[logits.index].values)?;
        }
        machine.card.finish()?;
        machine.residence.cache.advance(shape.rows);
        if shape.outputs > 0 {
            machine.residence.take_back(machine.pages.end(), &machine.store)?;
        }
        self.mark(machine, "end")?;
        if let Some(profile) = &mut machine.profile {
            profile.fetch(&machine.card, &self.stamped)?;
        }
        machine.counters.peak_vram_bytes = machine.counters.peak_vram_bytes.max(machine.card.used_bytes()?);
        Ok(())
    }

    fn launch(&mut self, machine: &Machine, mut launch: Launch) -> Result<()> {
        let Some(profile) = &machine.profile else { return machine.card.launch(&launch) };
        launch.link.stamps = profile.place(self.stamped.len());
        machine.card.launch(&launch)?;
        self.stamped.push(Command::Launch(launch));
        Ok(())
    }

    /// In a profile, counts the time until the next launch under this label.
    fn mark(&mut self, machine: &Machine, label: &'static str) -> Result<()> {
        if machine.profile.is_some() { self.launch(machine, crate::profile::mark(label)) } else { Ok(()) }
    }

    /// Takes the top of the arena for buffers, the ring and a stage, and returns the buffers and the slots in a bank.
    fn borrow(&mut self, machine: &mut Machine, pieces: &[Piece<'_>]) -> Result<(Scratch, usize)> {
        let (layout, Shape { rows, depth, .. }) = (&machine.layout, shape_of(pieces));
        let slots = layout.bank_slots(rows);
        let mut lay_out = |start| {
            let mut carver = Carver::new(start);
            let scratch = Scratch::lay_out(&machine.program, &layout.widths, Some(rows), layout.context, &mut carver);
            self.ring.lay_out(slots * layout.layers.largest_bytes(), &mut carver);
            (scratch, carver.end())
        };
        let mut start = machine.arena.end - lay_out(0).1;
        let mut scratch = lay_out(start).0;
        assert!(start >= machine.pages.end(), "the plan leaves room for a prompt's buffers");
        let ends: Vec<_> = pieces.iter().map(|piece| (piece.sequence, piece.tokens.len())).collect();
        if let Some(bytes) = machine.pages.stage_bytes(&ends).filter(|_| Stage::pays(&machine.program, rows, depth)) {
            if bytes <= start - machine.pages.end() {
                start -= bytes;
                scratch.stage = Some(machine.pages.stage(&ends, start));
            } else if !std::mem::replace(&mut self.lacked_stage, true) {
                warn!("a prompt reads its keys and values in RAM, which is slow, as other programs hold the VRAM");
            }
        }
        machine.residence.restrict(machine.pages.end()..start)?;
        Ok((scratch, slots))
    }

    /// Lists each expert's uses. The card runs the shared expert meanwhile.
    fn read_choices(
        &mut self,
        machine: &mut Machine,
        experts: &PromptExperts,
        scratch: &Scratch,
        rows: usize,
        with_input: bool,
    ) -> Result<()> {
        let (shape, stream) = (&machine.layout.layers.0[experts.layer], &machine.card.stream);
        let choices = &mut self.choices.items_mut()[..rows * shape.used];
        let input = &mut self.host.input.items_mut()[..if with_input { rows * shape.width } else { 0 }];
        // SAFETY: both are pinned memory of `self`, which is not read before the event below and outlives the stream.
        unsafe {
            stream.download(choices.as_mut_ptr().cast(), scratch.choices, size_of_val(choices))?;
            if with_input {
                stream.download(input.as_mut_ptr().cast(), experts.input.values, size_of_val(input))?;
            }
        }
        stream.record(&self.routed)?;
        experts.shared(rows).into_iter().try_for_each(|launch| self.launch(machine, launch))?;
        self.mark(machine, "waiting for the host")?;
        self.routed.finish(DEADLINE)?;

        self.uses.iter_mut().for_each(Vec::clear);
        for (token, choices) in self.choices.items()[..rows * shape.used].chunks(shape.used).enumerate() {
            for (rank, &expert) in choices.iter().enumerate() {
                self.uses[expert as usize].push((token * (shape.used + 1) + rank) as u32);
            }
        }
        for (expert, uses) in self.uses.iter().enumerate().filter(|(_, uses)| !uses.is_empty()) {
            machine.residence.cache.record((shape.first_id + expert) as u32, uses.len() as u32);
        }
        (self.listed_jobs.1, self.listed_uses.1) = (0, 0);
        Ok(())
    }

    /// Runs the cached experts, then the others: `slots` at a time, or all from the bank sent ahead.
    fn run_experts(
        &mut self,
        machine: &mut Machine,
        experts: &PromptExperts,
        scratch: &Scratch,
        rows: usize,
        slots: Option<usize>,
    ) -> Result<()> {
        let layer = experts.layer;
        let (first_id, count) = (machine.layout.layers.0[layer].first_id, machine.layout.layers.0[layer].experts);
        let addresses: Vec<_> = (0..count).map(|expert| machine.residence.table.get(first_id + expert)).collect();
        let helped = slots.is_some() && rows <= host_share::MOST_ROWS && addresses.contains(&0);
        if helped {
            machine.pool.wake();
        }
        self.read_choices(machine, experts, scratch, rows, helped)?;
        let chosen = (0..count).filter(|&expert| !self.uses[expert].is_empty());
        let (cached, mut missed): (Vec<_>, Vec<_>) = chosen.partition(|&expert| addresses[expert] != 0);
        let cached: Vec<_> = cached.into_iter().map(|expert| (expert, addresses[expert])).collect();
        self.launch_jobs(machine, experts, &cached)?;
        let Some(slots) = slots else {
            self.run_bank(machine, experts)?;
            return self.send_layer(machine, layer + 2);
        };

        let mut on_host: Vec<_> = missed.iter().copied().filter(|_| helped).collect();
        on_host.retain(|expert| machine.store.is_in_ram(first_id + expert));
        on_host.sort_by_key(|&expert| self.uses[expert].len());
        let (offered, tokens) = (on_host.len(), on_host.iter().map(|&expert| self.uses[expert].len()));
        on_host.truncate(self.host.balance.count(tokens, missed.len(), machine.options.fetch_share));
        missed.retain(|expert| !on_host.contains(expert));
        for round in missed.chunks(slots) {
            self.ring.send(machine, layer, round)?;
            self.run_bank(machine, experts)?;
        }
        if !on_host.is_empty() {
            self.mark(machine, "waiting for the CPU")?;
            let launch = self.host.compute(machine, experts, &on_host, &self.uses);
            self.launch(machine, launch)?;
        }
        if offered > 1 {
            self.host.balance.observe(self.ring.is_idle()?);
        }
        Ok(())
    }

    fn run_bank(&mut self, machine: &Machine, experts: &PromptExperts) -> Result<()> {
        self.mark(machine, "waiting for PCIe")?;
        let placed = self.ring.take(machine)?;
        self.launch_jobs(machine, experts, &placed)?;
        self.ring.release(machine)
    }

    /// Lists and launches the jobs of each `(expert, address)`.
    fn launch_jobs(&mut self, machine: &Machine, experts: &PromptExperts, placed: &[(usize, u64)]) -> Result<()> {
        let ((jobs, job_end), (uses, use_end)) = (&mut self.listed_jobs, &mut self.listed_uses);
        // Copies start on a multiple of 16 bytes.
        *use_end = use_end.next_multiple_of(4);
        let (first_job, first_use) = (*job_end, *use_end);
        for &(expert, weights) in placed {
            for own in self.uses[expert].chunks(TILE_TOKENS as usize) {
                jobs.items_mut()[*job_end] = TileJob { weights, first: *use_end as u32, count: own.len() as u32 };
                uses.items_mut()[*use_end..][..own.len()].copy_from_slice(own);
                (*job_end, *use_end) = (*job_end + 1, *use_end + own.len());
            }
        }
        if *job_end == first_job {
            return Ok(());
        }
        let mut launches = Launch::copies(&[
            jobs.copy_to(experts.jobs, first_job..*job_end),
            uses.copy_to(experts.uses, first_use..*use_end),
        ]);
        let layout = &machine.layout.layers.0[experts.layer].slab.layout;
        let (listed, mut first) = (&jobs.items()[first_job..*job_end], first_job);
        for own in listed.chunks(listed.len().div_ceil(listed.len().div_ceil(MOST_JOBS))) {
            let last = own[own.len() - 1];
            let uses = own[0].first as usize..(last.first + last.count) as usize;
            launches.extend(experts.routed(layout, first..first + own.len(), uses));
            first += own.len();
        }
        launches.into_iter().try_for_each(|launch| self.launch(machine, launch))
    }

    /// Sends all of a layer's experts that are not cached, if there is such a layer.
    fn send_layer(&mut self, machine: &Machine, layer: usize) -> Result<()> {
        let Some(shape) = machine.layout.layers.0.get(layer).filter(|shape| !shape.draft) else { return Ok(()) };
        let missing = (0..shape.experts).filter(|expert| machine.residence.table.get(shape.first_id + expert) == 0);
        self.ring.send(machine, layer, &missing.collect::<Vec<_>>())
    }
}

fn upload_inputs(machine: &mut Machine, scratch: &Scratch, pieces: &[Piece<'_>]) -> Result<()> {
    machine.describe(pieces);
    let description = machine.inputs.description_copies(scratch, shape_of(pieces).rows);
    Launch::copies(&description).iter().try_for_each(|launch| machine.card.launch(launch))?;
    machine.inputs.send((&machine.program, &machine.file), pieces, scratch, &machine.card, &mut machine.pool)
}
