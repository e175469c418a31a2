//! Runs a step of many rows in buffers borrowed from the expert cache. Its micro-batches all go through one layer
//! before the next, so each expert that the card lacks comes once.

mod experts;
mod host_share;
mod ring;

use cuesta_model::Input;
use cuesta_plan::PromptNeeds;
use tracing::warn;

use self::experts::{ExpertRunner, Supply};
use crate::carve::Carver;
use crate::command::{Command, Launch};
use crate::error::Result;
use crate::inputs::{Piece, rows_of, shape_of, split_first};
use crate::lower::lower;
use crate::machine::Machine;
use crate::pages::Stage;
use crate::scratch::{Chunk, Scratch};
use crate::sharing::is_kept;

/// Rows of pinned memory that the CPU's share takes.
pub const HOST_SHARE_ROWS: usize = host_share::MOST_ROWS + host_share::MOST_USES;
/// A chunk of about this many tokens computes for as long as its experts take to cross the link, so none is cut shorter
/// by choice.
const LEAST_CUT_ROWS: usize = 6144;

pub struct Prompts {
    experts: ExpertRunner,
    launcher: Launcher,
    /// Whether a step has had no room for its stage, which is logged once.
    lacked_stage: bool,
    /// Twice the longest chunk that has mostly waited for its experts.
    link_bound_rows: usize,
}

/// Launches a step's kernels, and keeps them while it is profiled.
#[derive(Default)]
struct Launcher {
    stamped: Vec<Command>,
}

impl Launcher {
    fn launch(&mut self, machine: &Machine, mut launch: Launch) -> Result<()> {
        let Some(profile) = &machine.gpu.profile else { return machine.gpu.card.launch(&launch) };
        launch.link.stamps = profile.place(self.stamped.len());
        machine.gpu.card.launch(&launch)?;
        self.stamped.push(Command::Launch(launch));
        Ok(())
    }

    /// In a profile, counts the time until the next launch under this label.
    fn mark(&mut self, machine: &Machine, label: &'static str) -> Result<()> {
        if machine.gpu.profile.is_some() { self.launch(machine, crate::profile::mark(label)) } else { Ok(()) }
    }
}

struct MicroBatch<'a> {
    pieces: &'a [Piece<'a>],
    scratch: Scratch,
    commands: std::vec::IntoIter<Command>,
}

impl Machine {
    /// What a prompt needs, and the room that it may borrow. While the card holds every expert, it keeps to the room
    /// beside them if `rows` fit there, and needs no ring.
    fn prompt_room(&self, rows: usize) -> (PromptNeeds, u64) {
        let (gpu, needs) = (&self.gpu, self.gpu.layout.needs.prompt);
        let (slots, pages_end) = (gpu.residence.slots(), gpu.pages.end());
        let beside = gpu.arena.end.saturating_sub(slots.end);
        let all_cached = !self.plan.ring && pages_end <= slots.start && self.host.holds_all_on_gpu();
        match all_cached && needs.without_ring().bytes_within(rows, beside) <= beside {
            true => (needs.without_ring(), beside),
            false => (needs, gpu.arena.end - pages_end),
        }
    }
}

impl Prompts {
    /// The most rows of these that one chunk should take. It leaves room for a stage if it then still has `least`.
    pub fn chunk_rows(&self, machine: &Machine, pieces: &[Piece<'_>], least: usize) -> usize {
        let ((needs, room), gpu) = (machine.prompt_room(rows_of(pieces)), &machine.gpu);
        let beside_stage = room.saturating_sub(gpu.pages.stage_bytes(pieces).unwrap_or(0));
        let room = if needs.rows_within(beside_stage) >= least { beside_stage } else { room };
        let cached = gpu.residence.bytes_from(gpu.pages.end()).saturating_sub(needs.bytes(LEAST_CUT_ROWS));
        if cached + (machine.host.directory.ram().bytes() as u64) < machine.host.layers.total_bytes() as u64 {
            // Each chunk would read experts from the disk again.
            return needs.rows_within(room);
        }
        // A single micro-batch is the largest, and so the most efficient, for as long as the link keeps up with it.
        let efficient = needs.unsplit_rows(room).max(self.link_bound_rows);
        // The disk reads the next chunk's n-gram rows during this one.
        let ready = |input: &Input| input.tokens_ready(&machine.file, pieces[0].sequence, pieces[0].start);
        let ready = machine.program.inputs.iter().map(ready).min().unwrap_or(usize::MAX);
        needs.rows_within(room).min(even_cut(rows_of(pieces), efficient.min(ready)))
    }

    pub fn new(machine: &Machine, most_rows: usize) -> Result<Prompts> {
        Ok(Prompts {
            experts: ExpertRunner::new(machine, most_rows)?,
            launcher: Launcher::default(),
            lacked_stage: false,
            link_bound_rows: 0,
        })
    }

    /// Leaves the logits in `machine.gpu.logits`, from row `first_output` on.
    pub fn run(&mut self, machine: &mut Machine, pieces: &[Piece<'_>], mut first_output: usize) -> Result<()> {
        let (scratch, chunk, supply) = self.borrow(machine, pieces)?;
        machine.push_tables()?;
        self.experts.begin(machine, supply)?;
        let (mut parts, mut rest) = (Vec::new(), pieces.to_vec());
        while !rest.is_empty() {
            let first;
            (first, rest) = split_first(&rest, chunk.batch_rows);
            parts.push(first);
        }
        let parts: Vec<_> = parts.iter().map(Vec::as_slice).collect();
        self.launcher.stamped.clear();
        machine.describe(&parts);
        let description = machine.gpu.inputs.description_copies(&scratch, parts.len(), chunk.rows);
        machine.gpu.card.copy(&description)?;
        for index in 0..machine.program.inputs.len() {
            if is_kept(&machine.program.inputs[index].source) {
                self.send_input(machine, index, &scratch, pieces)?;
            }
        }

        let (mut batches, mut first_row) = (Vec::new(), 0);
        for (index, &own) in parts.iter().enumerate() {
            let stage = scratch.stage.as_ref().map(|stage| stage.for_batch(own, pieces));
            let mut scratch = scratch.for_batch(&machine.program, &machine.gpu.layout.widths, index, first_row);
            scratch.stage = stage;
            let commands = lower(machine.target(), &scratch, shape_of(own, &machine.gpu.pages)).into_iter();
            batches.push(MicroBatch { pieces: own, scratch, commands });
            first_row += rows_of(own);
            machine.count_pass(own, machine.gpu.layout.needs.dense);
        }
        while batches[0].commands.len() > 0 {
            for (index, batch) in batches.iter_mut().enumerate() {
                self.run_layer(machine, batch, index + 1 == parts.len())?;
                if batch.commands.len() == 0 {
                    first_output += queue_logits(machine, batch, first_output)?;
                }
            }
        }
        self.launcher.mark(machine, "logits, and refilling the cache")?;
        machine.gpu.card.finish()?;
        machine.gpu.residence.transfers.finish()?;
        machine.host.directory.cache.advance(chunk.rows);
        if chunk.rows > LEAST_CUT_ROWS && 2 * self.experts.late_layers > machine.host.layers.0.len() {
            self.link_bound_rows = self.link_bound_rows.max(2 * chunk.rows);
        }
        if pieces.iter().any(|piece| piece.outputs > 0) {
            machine.take_back()?;
        }
        self.launcher.mark(machine, "end")?;
        if let Some(profile) = &mut machine.gpu.profile {
            profile.fetch(&machine.gpu.card, &self.launcher.stamped)?;
        }
        machine.counters.peak_vram_bytes = machine.counters.peak_vram_bytes.max(machine.gpu.card.used_bytes()?);
        Ok(())
    }

    /// Takes a micro-batch through its next layer or, if the chunk has no others, through all.
    fn run_layer(&mut self, machine: &mut Machine, batch: &mut MicroBatch<'_>, is_last: bool) -> Result<()> {
        for command in batch.commands.by_ref() {
            match command {
                Command::Launch(launch) => self.launcher.launch(machine, launch)?,
                Command::SendInput(index) => self.send_input(machine, index, &batch.scratch, batch.pieces)?,
                Command::PromptExperts(experts) => {
                    let batch = (&batch.scratch, rows_of(batch.pieces));
                    self.experts.run(machine, &mut self.launcher, &experts, batch, is_last)?;
                }
                Command::EndLayer => break,
                Command::AwaitHost { .. } => unreachable!("only a window waits for the host"),
            }
        }
        Ok(())
    }

    fn send_input(
        &mut self,
        machine: &mut Machine,
        index: usize,
        scratch: &Scratch,
        pieces: &[Piece<'_>],
    ) -> Result<()> {
        self.launcher.mark(machine, "inputs")?;
        let Machine { gpu, program, file, pool, .. } = machine;
        gpu.inputs.send((index, scratch.buffers[program.inputs[index].out.index]), pieces, file, &gpu.card, pool)
    }

    /// Takes the top of the arena for buffers, the ring and a stage.
    fn borrow(&mut self, machine: &mut Machine, pieces: &[Piece<'_>]) -> Result<(Scratch, Chunk, Supply)> {
        let (layout, shape) = (&machine.gpu.layout, shape_of(pieces, &machine.gpu.pages));
        let (rows, (needs, room)) = (shape.rows, machine.prompt_room(shape.rows));
        let wanted = machine.gpu.pages.stage_bytes(pieces).filter(|_| Stage::pays(&machine.program, rows, shape.depth));
        let stage = wanted.filter(|&bytes| needs.bytes_within(rows, room.saturating_sub(bytes)) + bytes <= room);
        if stage != wanted && !std::mem::replace(&mut self.lacked_stage, true) {
            warn!("a prompt reads its keys and values in RAM, which is slow, as the card has no room to stage them");
        }
        let batches = rows.div_ceil(needs.batch_rows(rows, room - stage.unwrap_or(0)));
        let chunk = Chunk { rows, batch_rows: rows.div_ceil(batches) };
        let bank_slots = if needs.ring_most == 0 { 0 } else { layout.bank_slots(rows) };
        let mut lay_out = |start| {
            let mut carver = Carver::new(start);
            let scratch = Scratch::lay_out(&machine.program, &layout.widths, Some(chunk), layout.context, &mut carver);
            self.experts.ring.lay_out(bank_slots * layout.layers.largest_bytes(), &mut carver);
            (scratch, carver.end())
        };
        let start = machine.gpu.arena.end - lay_out(0).1;
        let (mut scratch, start) = (lay_out(start).0, start - stage.unwrap_or(0));
        let supply = Supply::of(rows, bank_slots, &layout.widths);
        scratch.stage = stage.map(|_| machine.gpu.pages.stage(pieces, start));
        machine.lend(start)?;
        Ok((scratch, chunk, supply))
    }
}

/// The length of equal chunks that have at most `wanted` rows, or as few more as keeps them from being too short.
fn even_cut(rows: usize, wanted: usize) -> usize {
    rows.div_ceil(rows.div_ceil(wanted.max(1)).min(rows / LEAST_CUT_ROWS).max(1))
}

/// Returns the number of rows.
fn queue_logits(machine: &mut Machine, batch: &MicroBatch<'_>, first_output: usize) -> Result<usize> {
    let (logits, outputs) = (machine.program.logits, batch.pieces.iter().map(|piece| piece.outputs).sum::<usize>());
    let to = &mut machine.gpu.logits.items_mut()[first_output * logits.width..][..outputs * logits.width];
    let from = batch.scratch.buffers[logits.index].values;
    // SAFETY: the memory is pinned and outlives the stream, and nothing reads it before the step has ended.
    unsafe { machine.gpu.card.stream.download(to.as_mut_ptr().cast(), from, size_of_val(to))? };
    Ok(outputs)
}

#[test]
fn no_prompt_is_cut_into_chunks_that_would_wait_for_the_link() {
    for (rows, wanted) in (1..40_000).step_by(7).flat_map(|rows| [0, 3000, 7500, 20_000].map(|wanted| (rows, wanted))) {
        let cut = even_cut(rows, wanted);
        assert!(cut >= LEAST_CUT_ROWS.min(rows) && cut <= wanted.max(2 * LEAST_CUT_ROWS), "{rows} {wanted}");
    }
    assert_eq!([8000, 15_000, 21_000].map(|rows| even_cut(rows, 7500)), [8000, 7500, 7000]);
}
