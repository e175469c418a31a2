//! Runs a step of many rows in buffers borrowed from the expert cache. The host lists each layer's jobs, and the
//! experts that the card lacks stream through a ring of two banks: one fills while kernels read the other.

use cuesta_driver::Event;
use cuesta_kernels::abi::{ExpertLayout, TILE_TOKENS, TileJob};

use crate::backend::Machine;
use crate::carve::Carver;
use crate::command::{Command, Launch};
use crate::error::Result;
use crate::inputs::{Piece, STAGED_ROWS, shape_of};
use crate::lower::{PromptExperts, lower};
use crate::pinned::Pinned;
use crate::scratch::Scratch;

/// From this many choices for each expert nearly all are chosen, so a layer's experts are sent ahead of its routing.
const CHOICES_TO_SEND_AHEAD: usize = 16;

struct Bank {
    address: u64,
    filled: Event,
    /// Recorded after the last kernel that reads the bank.
    drained: Event,
    /// The experts in its slots.
    experts: Vec<usize>,
}

pub struct Prompts {
    banks: [Bank; 2],
    /// The bank that is read next.
    turn: usize,
    choices: Pinned<u32>,
    /// What has been launched of the present layer, and how much of each.
    listed_jobs: (Pinned<TileJob>, usize),
    listed_uses: (Pinned<u32>, usize),
    /// For each expert of the present layer and then for the shared one, its uses.
    uses: Vec<Vec<u32>>,
}

impl Prompts {
    pub fn new(machine: &Machine, most_rows: usize) -> Result<Prompts> {
        let (device, widths) = (&machine.card.device, &machine.layout.widths);
        let bank = || -> Result<Bank> {
            Ok(Bank { address: 0, filled: device.untimed_event()?, drained: device.untimed_event()?, experts: vec![] })
        };
        Ok(Prompts {
            banks: [bank()?, bank()?],
            turn: 0,
            choices: Pinned::new(device, most_rows * widths.used)?,
            listed_jobs: (Pinned::new(device, widths.prompt_jobs(most_rows))?, 0),
            listed_uses: (Pinned::new(device, widths.prompt_uses(most_rows))?, 0),
            uses: vec![Vec::new(); widths.experts + 1],
        })
    }

    /// Leaves the logits in `machine.logits`, from row `first_output` on.
    pub fn run(&mut self, machine: &mut Machine, pieces: &[Piece<'_>], first_output: usize) -> Result<()> {
        let shape = shape_of(pieces);
        let (scratch, slots) = self.borrow(machine, shape.rows)?;
        machine.push_tables()?;
        let widths = &machine.layout.widths;
        let ahead = slots == widths.experts && shape.rows * widths.used >= CHOICES_TO_SEND_AHEAD * widths.experts;
        if ahead {
            self.send_layer(machine, 0, self.turn)?;
            self.send_layer(machine, 1, self.turn ^ 1)?;
        }
        upload_inputs(machine, &scratch, pieces)?;

        let mut commands = lower(machine.target(), &scratch, shape);
        if let Some(profile) = &machine.profile {
            commands = profile.with_stamps(commands);
        }
        for command in &commands {
            match command {
                Command::Launch(launch) => machine.card.launch(launch)?,
                Command::PromptExperts(experts) => {
                    self.read_choices(machine, &scratch, experts.layer, shape.rows)?;
                    self.run_experts(machine, experts, (!ahead).then_some(slots))?;
                }
                Command::AwaitHost => unreachable!("only a window waits for the host"),
            }
        }
        let logits = machine.program.logits;
        let to = &mut machine.logits.items_mut()[first_output * logits.width..][..shape.outputs * logits.width];
        if !to.is_empty() {
            machine.card.read(bytemuck::cast_slice_mut(to), scratch.buffers[logits.index].values)?;
        }
        machine.card.finish()?;
        if let Some(profile) = &mut machine.profile {
            profile.collect(&commands);
        }
        machine.residence.cache.advance(shape.rows);
        if shape.outputs > 0 {
            machine.residence.take_back(machine.pages.end(), &machine.store)?;
        }
        machine.counters.peak_vram_bytes = machine.counters.peak_vram_bytes.max(machine.card.used_bytes()?);
        Ok(())
    }

    /// Takes the top of the arena for buffers and the ring, and returns the former and the slots in a bank.
    fn borrow(&mut self, machine: &mut Machine, rows: usize) -> Result<(Scratch, usize)> {
        let layout = &machine.layout;
        let slots = layout.bank_slots(rows);
        let mut lay_out = |start| {
            let mut carver = Carver::new(start);
            let scratch = Scratch::lay_out(&machine.program, &layout.widths, Some(rows), layout.context, &mut carver);
            self.banks.iter_mut().for_each(|bank| bank.address = carver.bytes(slots * layout.layers.largest_bytes()));
            (scratch, carver.end())
        };
        let start = machine.arena.end - lay_out(0).1;
        let scratch = lay_out(start).0;
        assert!(start >= machine.pages.end(), "the plan leaves room for a prompt's buffers");
        machine.residence.restrict(machine.pages.end()..start)?;
        Ok((scratch, slots))
    }

    fn read_choices(&mut self, machine: &mut Machine, scratch: &Scratch, layer: usize, rows: usize) -> Result<()> {
        let shape = &machine.layout.layers.0[layer];
        let choices = &mut self.choices.items_mut()[..rows * shape.used];
        machine.card.read(bytemuck::cast_slice_mut(choices), scratch.choices)?;
        self.uses.iter_mut().for_each(Vec::clear);
        for (token, choices) in choices.chunks(shape.used).enumerate() {
            for (rank, &expert) in choices.iter().enumerate() {
                self.uses[expert as usize].push((token * (shape.used + 1) + rank) as u32);
            }
        }
        for (expert, uses) in self.uses.iter().enumerate().filter(|(_, uses)| !uses.is_empty()) {
            machine.residence.cache.record((shape.first_id + expert) as u32, uses.len() as u32);
        }
        self.uses[shape.experts].extend((0..rows).map(|token| (token * (shape.used + 1) + shape.used) as u32));
        (self.listed_jobs.1, self.listed_uses.1) = (0, 0);
        Ok(())
    }

    /// Runs the shared and cached experts, then the others: `slots` at a time, or all from the bank sent ahead.
    fn run_experts(&mut self, machine: &mut Machine, experts: &PromptExperts, slots: Option<usize>) -> Result<()> {
        let layer = experts.layer;
        let shape = &machine.layout.layers.0[layer];
        let address = |expert: usize| machine.residence.table.get(shape.first_id + expert);
        let chosen = (0..shape.experts).filter(|&expert| !self.uses[expert].is_empty());
        let (cached, missed): (Vec<_>, Vec<_>) = chosen.partition(|&expert| address(expert) != 0);
        let cached: Vec<_> = cached.into_iter().map(|expert| (expert, address(expert))).collect();
        if let Some((layout, address)) = &experts.shared {
            self.launch_jobs(machine, experts, layout, &[(shape.experts, *address)])?;
        }
        self.launch_jobs(machine, experts, &shape.slab.layout, &cached)?;

        let rounds: Vec<_> = slots.map_or(vec![None], |slots| missed.chunks(slots).map(Some).collect());
        for round in rounds {
            let turn = self.turn;
            self.turn ^= 1;
            if let Some(round) = round {
                self.send(machine, layer, round.to_vec(), turn)?;
            }
            let bank = &self.banks[turn];
            let placed = bank.experts.iter().enumerate();
            let placed: Vec<_> =
                placed.map(|(slot, &id)| (id, bank.address + (slot * shape.slab.bytes) as u64)).collect();
            machine.card.stream.wait(&bank.filled)?;
            self.launch_jobs(machine, experts, &shape.slab.layout, &placed)?;
            machine.card.stream.record(&self.banks[turn].drained)?;
            if round.is_none() {
                self.send_layer(machine, layer + 2, turn)?;
            }
        }
        Ok(())
    }

    /// Lists and launches the jobs of each `(expert, address)`.
    fn launch_jobs(
        &mut self,
        machine: &Machine,
        experts: &PromptExperts,
        layout: &ExpertLayout,
        placed: &[(usize, u64)],
    ) -> Result<()> {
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
        let copies = Launch::copies(&[
            jobs.copy_to(experts.jobs, first_job..*job_end),
            uses.copy_to(experts.uses, first_use..*use_end),
        ]);
        let launches = experts.launches(layout, first_job..*job_end, first_use..*use_end);
        copies.iter().chain(&launches).try_for_each(|launch| machine.card.launch(launch))
    }

    /// Sends all of a layer's experts that are not cached, if there is such a layer.
    fn send_layer(&mut self, machine: &Machine, layer: usize, bank: usize) -> Result<()> {
        let Some(shape) = machine.layout.layers.0.get(layer).filter(|shape| !shape.draft) else { return Ok(()) };
        let missing = (0..shape.experts).filter(|expert| machine.residence.table.get(shape.first_id + expert) == 0);
        self.send(machine, layer, missing.collect(), bank)
    }

    fn send(&mut self, machine: &Machine, layer: usize, experts: Vec<usize>, bank: usize) -> Result<()> {
        let (bank, copies) = (&mut self.banks[bank], &machine.residence.copies);
        copies.wait(&bank.drained)?;
        let addresses = (bank.address..).step_by(machine.layout.layers.0[layer].slab.bytes);
        let placed: Vec<_> = experts.iter().zip(addresses).map(|(&expert, to)| (layer, expert, to)).collect();
        machine.store.upload(copies, &placed)?;
        bank.experts = experts;
        Ok(copies.record(&bank.filled)?)
    }
}

fn upload_inputs(machine: &mut Machine, scratch: &Scratch, pieces: &[Piece<'_>]) -> Result<()> {
    machine.describe(pieces);
    let description = machine.inputs.description_copies(scratch, shape_of(pieces).rows);
    Launch::copies(&description).iter().try_for_each(|launch| machine.card.launch(launch))?;
    let mut row = 0;
    for piece in pieces {
        for first in (piece.start..piece.tokens.len()).step_by(STAGED_ROWS) {
            let tokens = &piece.tokens[..piece.tokens.len().min(first + STAGED_ROWS)];
            machine.inputs.fill_many(
                &machine.program,
                &machine.file,
                tokens,
                piece.pictures,
                first,
                &mut machine.pool,
            )?;
            for (values, to, row_bytes) in machine.inputs.staged(&machine.program, scratch) {
                let bytes = &bytemuck::cast_slice(values.items())[..(tokens.len() - first) * row_bytes];
                machine.card.write(to + (row * row_bytes) as u64, bytes)?;
            }
            row += tokens.len() - first;
        }
    }
    Ok(())
}
