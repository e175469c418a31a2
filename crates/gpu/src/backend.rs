//! Loads a program onto a card, and keeps its sequences.

mod insight;
mod transfer;
mod tuning;
mod yielding;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cuesta_driver::DeviceMemory;
use cuesta_formats::Gguf;
use cuesta_kernels::abi;
use cuesta_model::{
    Backend, Checkpoint, Counters, Limits, Logits, MAX_WINDOW, PEAK_RUN, Pictures, ProfileEntry, Program,
    ResizedPicture, Span, StepError, Tower, Tuning, VramUse,
};
use cuesta_plan::{Residents, Size};
use cuesta_simd::Pool;
use tracing::{info, warn};

use self::tuning::Tuner;
use self::yielding::Yielding;
use crate::arena::Arena;
use crate::card::Card;
use crate::carve::ALIGNMENT;
use crate::command::Launch;
use crate::error::{Error, Result};
use crate::experts::{Mailbox, Residence, Splitter, Store};
use crate::inputs::{Inputs, Piece};
use crate::layout::Layout;
use crate::lower::Target;
use crate::options::{DEADLINE, GpuOptions};
use crate::pages::Pages;
use crate::pinned::{AddressTable, Pinned};
use crate::profile::Profile;
use crate::prompt::Prompts;
use crate::sizing::Sizing;
use crate::tower::Encoder;
use crate::window::Windows;

/// Up to here a step runs as windows, which borrow nothing from the cache and share missed experts with the CPU.
const MOST_ROWS_IN_WINDOWS: usize = 3 * MAX_WINDOW;

const _: () = assert!(PEAK_RUN == abi::PEAK_RUN as usize);

/// All that a step uses, whatever its size.
pub struct Machine {
    pub file: Arc<Gguf>,
    pub program: Program,
    pub options: GpuOptions,
    pub layout: Layout,
    /// It may change between two steps, as other programs want VRAM.
    pub arena: Range<u64>,
    pub pages: Pages,
    pub store: Store,
    pub residence: Residence,
    pub mailbox: Mailbox,
    pub splitter: Splitter,
    /// The ids of the tokens that a draft scores.
    pub draft_vocabulary: AddressTable,
    pub inputs: Inputs,
    pub logits: Pinned<f32>,
    /// The largest of each run of logits, after a window.
    pub peaks: Pinned<f32>,
    pub pool: Pool,
    pub counters: Counters,
    pub profile: Option<Profile>,
    pub serial: u32,
    _fixed: DeviceMemory,
    pub card: Card,
}

#[derive(Clone, Default)]
struct Sequence {
    tokens: Vec<u32>,
    pictures: Pictures,
    /// Tokens that are in the recurrent state. The others, at most a window, are in its log.
    settled: usize,
    /// Whether drafts have overwritten the history that a cut into the last span would need.
    drafted: bool,
}

impl Sequence {
    fn append(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
        self.pictures.follow(&self.tokens, self.tokens.len() - tokens.len());
    }
}

pub struct GpuBackend {
    windows: Windows,
    prompts: Prompts,
    encoder: Option<Encoder>,
    machine: Machine,
    yielding: Yielding,
    tuner: Tuner,
    sequences: Vec<Sequence>,
    limits: Limits,
    draft_tokens: usize,
}

impl GpuBackend {
    pub fn new(card: Card, file: Arc<Gguf>, program: Program, mut options: GpuOptions) -> Result<GpuBackend> {
        if options.prompt_kernels && !crate::support::has_prompt_kernels(&program) {
            warn!("prompts are read as windows, which is slow: the delta net's head size is no multiple of 8");
            options.prompt_kernels = false;
        }
        let sizing = Sizing::new(&program, &options, card.vram()?)?;
        let (plan, sequences) = (sizing.plan()?, options.sequences);
        if sizing.room.own_vram.is_some() && options.kv_resident.take().is_some() {
            warn!("--kv-resident has no effect, as the card shares the RAM");
        }
        if options.context.is_none() && plan.context < program.context {
            warn!("the card has room for a context of {} tokens, of the model's {}", plan.context, program.context);
        }

        let device = &card.device;
        let fixed = device.allocate(sizing.needs.fixed() as usize)?;
        let arena_memory = Arena::new(&card, plan.arena_bytes.next_multiple_of(ALIGNMENT), options.yields)?;
        let arena = arena_memory.range();
        let layout = Layout::new(&program, &options, plan.context, fixed.address());
        let slots_start = arena.start + plan.cache_offset / ALIGNMENT * ALIGNMENT;
        let slots = slots_start..slots_start + plan.cache_bytes;
        let mut residence = Residence::new(device, layout.residence, &layout.layers, slots, &options)?;
        if !options.testing {
            info!(
                "{}: dense weights {}, state {}, buffers {}, expert cache {} ({} of {} experts); \
                 context {}, chunks of {}",
                card.name(),
                Size(layout.needs.dense),
                Size(layout.needs.state),
                Size(layout.needs.scratch),
                Size(plan.cache_bytes),
                residence.cache.slots(),
                layout.layers.expert_count(),
                plan.context,
                plan.rows,
            );
        }

        let mut pool = Pool::new(options.threads);
        let ram_is_short = matches!(plan.residents, Residents::Hottest { .. });
        layout.dense.upload(&file, ram_is_short, &card, &mut pool, &options.observer)?;
        let mut store = Store::new(file.clone(), layout.layers.clone(), plan.residents, &options, device, &mut pool)?;
        let filled = residence.load(&store, &options.observer);
        if let Err(error) = filled.and_then(|()| store.fill(&|id| residence.worth(id), &options.observer)) {
            // Copies that are queued read the store.
            residence.copies.finish(DEADLINE)?;
            return Err(error);
        }

        let (vocabulary, outputs) = (program.logits.width, abi::MAX_OUTPUTS as usize);
        let limits = Limits { sequences, context: plan.context, rows: plan.rows.max(MAX_WINDOW), outputs, vocabulary };
        let mut machine = Machine {
            pages: Pages::new(device, &layout, sequences, arena.start)?,
            draft_vocabulary: AddressTable::new(device, layout.draft_vocabulary, layout.draft_capacity)?,
            mailbox: Mailbox::new(device, &layout.widths)?,
            inputs: Inputs::new(device, &program, limits.rows)?,
            logits: Pinned::new(device, outputs * vocabulary)?,
            peaks: Pinned::new(device, MAX_WINDOW * vocabulary.div_ceil(abi::PEAK_RUN as usize))?,
            splitter: Splitter::new(layout.layers.0.iter().map(|layer| layer.slab.bytes), options.fetch_share),
            counters: Counters::default(),
            profile: None,
            serial: 0,
            _fixed: fixed,
            file,
            program,
            options,
            layout,
            arena,
            store,
            residence,
            pool,
            card,
        };
        machine.counters.peak_vram_bytes = machine.card.used_bytes()?;
        let (windows, prompts) = (Windows::new(&machine)?, Prompts::new(&machine, limits.rows)?);
        Ok(GpuBackend {
            windows,
            prompts,
            encoder: Encoder::new(&mut machine)?,
            yielding: Yielding::new(arena_memory, &machine.options),
            tuner: Tuner::new(&machine.options),
            machine,
            sequences: vec![Sequence::default(); sequences],
            limits,
            draft_tokens: 0,
        })
    }

    /// Runs the spans, whose tokens the sequences already hold, in as few steps as the arena has room for.
    fn run(&mut self, spans: &[Span<'_>]) -> Result<()> {
        let GpuBackend { windows, prompts, machine, sequences, .. } = self;
        let total: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let room =
            machine.rows_with_room(spans.iter().map(|span| (span.sequence, sequences[span.sequence].tokens.len())));
        let in_windows = total <= MOST_ROWS_IN_WINDOWS || !machine.options.prompt_kernels;
        let steps = total.div_ceil(if in_windows { MAX_WINDOW } else { room.max(1) });
        let mut logits = Vec::new();
        let mut first_output = 0;
        for step in 0..steps {
            let (mut pieces, mut span_row) = (Vec::with_capacity(spans.len()), 0);
            for span in spans {
                let (sequence, rows) = (&sequences[span.sequence], span.tokens.len());
                let within = |row: usize| row.saturating_sub(span_row).min(rows);
                let (from, to) = (within(total * step / steps), within(total * (step + 1) / steps));
                let position = sequence.tokens.len() - rows;
                span_row += rows;
                if from < to {
                    pieces.push(Piece {
                        sequence: span.sequence,
                        tokens: &sequence.tokens[..position + to],
                        pictures: &sequence.pictures,
                        start: position + from,
                        outputs: to.saturating_sub(from.max(rows - span.outputs)),
                        replay: position + from - sequence.settled,
                    });
                }
            }
            if in_windows {
                windows.run(machine, &mut pieces, 0)?;
            } else {
                prompts.run(machine, &pieces, first_output)?;
            }
            let outputs: usize = pieces.iter().map(|piece| piece.outputs).sum();
            if in_windows && steps > 1 {
                logits.extend_from_slice(&machine.logits.items()[..outputs * machine.program.logits.width]);
            }
            first_output += outputs;
            let settled = |piece: &Piece<'_>| if in_windows { piece.start } else { piece.tokens.len() };
            let settled: Vec<_> = pieces.iter().map(|piece| (piece.sequence, settled(piece))).collect();
            settled.into_iter().for_each(|(sequence, settled)| sequences[sequence].settled = settled);
        }
        machine.logits.items_mut()[..logits.len()].copy_from_slice(&logits);
        Ok(())
    }

    /// Moves to RAM the pages that are cold once the sequence has `tokens` tokens.
    fn cool(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        if !self.machine.pages.prepare_to_cool(&self.machine.card.device, sequence, tokens)? {
            return Ok(());
        }
        self.secure(0).inspect_err(|_| self.machine.pages.release_key_slots(sequence))?;
        self.machine.residence.start_at(self.machine.pages.end())?;
        self.machine.pages.cool(&self.machine.card, sequence, tokens)
    }

    fn cut(&mut self, sequence: usize, length: usize, settled: usize) {
        self.sequences[sequence].tokens.truncate(length);
        self.sequences[sequence].settled = settled;
        self.machine.pages.resize(sequence, length);
    }
}

impl Machine {
    pub fn target(&self) -> Target<'_> {
        Target {
            program: &self.program,
            layout: &self.layout,
            store: &self.store,
            mailbox: self.mailbox.addresses(),
            hints: self.options.read_ahead && self.options.graphs && self.may_miss(),
            matrix_instructions: self.options.matrix_instructions,
            tiled_attention: self.options.tiled_attention && self.options.matrix_instructions,
            patience_us: self.options.patience.as_micros() as u32,
        }
    }

    /// The most rows of a prompt that ends with each `(sequence, tokens)`: beside a stage, if there is room for one.
    fn rows_with_room(&self, ends: impl Iterator<Item = (usize, usize)>) -> usize {
        let (needs, free) = (&self.layout.needs, self.arena.end - self.pages.end());
        let stage = needs.cold.and_then(|_| self.pages.stage_bytes(&ends.collect::<Vec<_>>())).unwrap_or(0);
        match needs.rows_within(free.saturating_sub(stage)) {
            ..=MOST_ROWS_IN_WINDOWS => needs.rows_within(free),
            rows => rows,
        }
    }

    /// Fails a step that read a cut or unreadable file, and leaves the card idle for the next.
    fn conclude(&mut self, ran: Result<()>) -> std::result::Result<(), StepError> {
        let (fault, intact) = (self.mailbox.fault.take(), self.file.check_intact());
        let outcome = ran.and(fault.map_or(Ok(()), Err)).and(intact.map_err(Error::from)).map_err(StepError::from);
        if let Err(StepError::Unreadable(_)) = outcome {
            self.card.finish()?;
            self.residence.copies.finish(DEADLINE).map_err(Error::from)?;
        }
        outcome
    }

    pub fn may_miss(&self) -> bool {
        self.residence.cache.slots() < self.layout.layers.expert_count() || self.residence.is_cut()
    }

    /// Answers the card's request for missed experts, if there is a new one.
    pub fn serve(&mut self, rows: usize) {
        self.mailbox.serve(&mut self.store, &self.residence, &mut self.pool, &mut self.splitter, rows);
    }

    /// Stages a new step's description.
    pub fn describe(&mut self, pieces: &[Piece<'_>]) {
        // A ticket keeps 22 bits of the serial, and 0 is what the mailbox starts with.
        self.serial = self.serial % ((1 << 22) - 1) + 1;
        self.inputs.describe(pieces, self.serial, self.splitter.splits());
    }

    /// Brings the card's tables of experts and pages up to date.
    pub fn push_tables(&mut self) -> Result<()> {
        let updates: Vec<_> = [&mut self.residence.table, &mut self.pages.table, &mut self.draft_vocabulary]
            .into_iter()
            .filter_map(AddressTable::take_update)
            .collect();
        Launch::copies(&updates).iter().try_for_each(|launch| self.card.launch(launch))
    }
}

impl Backend for GpuBackend {
    fn device_name(&self) -> String {
        self.machine.card.name()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn tokens(&self, sequence: usize) -> &[u32] {
        &self.sequences[sequence].tokens
    }

    fn step(&mut self, spans: &[Span<'_>]) -> std::result::Result<&[f32], StepError> {
        self.limits.check_with_pictures(spans, |at| (self.sequences[at].tokens.len(), &self.sequences[at].pictures))?;
        for span in spans {
            self.cool(span.sequence, self.sequences[span.sequence].tokens.len() + span.tokens.len())?;
        }
        for span in spans {
            let own = &mut self.sequences[span.sequence];
            own.append(span.tokens);
            self.machine.pages.resize(span.sequence, own.tokens.len());
            let in_ram = self.machine.pages.cold_tokens(span.sequence).min(own.tokens.len());
            self.machine.counters.kv_on_card += (own.tokens.len() - in_ram) as u64;
            self.machine.counters.kv_in_ram += in_ram as u64;
            own.drafted = false;
        }
        if let Err(error) = self.secure(0) {
            for span in spans {
                let own = &mut self.sequences[span.sequence];
                // Whether drafts had been made is no longer known.
                own.drafted = true;
                let (length, settled) = (own.tokens.len() - span.tokens.len(), own.settled);
                self.cut(span.sequence, length, settled);
            }
            return Err(error.into());
        }
        if !spans.is_empty() {
            let ran = self.run(spans);
            self.machine.conclude(ran)?;
        }
        let outputs: usize = spans.iter().map(|span| span.outputs).sum();
        Ok(&self.machine.logits.items()[..outputs * self.limits.vocabulary])
    }

    fn step_with_peaks(&mut self, spans: &[Span<'_>]) -> std::result::Result<Logits<'_>, StepError> {
        let length = self.step(spans)?.len();
        let window = spans.iter().map(|span| span.tokens.len()).sum::<usize>() <= MAX_WINDOW;
        let runs = if window { length / self.limits.vocabulary * self.limits.vocabulary.div_ceil(PEAK_RUN) } else { 0 };
        Ok(Logits { values: &self.machine.logits.items()[..length], peaks: &self.machine.peaks.items()[..runs] })
    }

    fn truncate(&mut self, sequence: usize, length: usize) -> bool {
        let Some(own) = self.sequences.get(sequence).filter(|own| length <= own.tokens.len()) else { return false };
        let least = if own.drafted { own.tokens.len() } else { own.settled };
        let possible = length == 0 || length >= least || !self.machine.layout.state.is_recurrent();
        if possible {
            self.cut(sequence, length, own.settled.min(length));
        }
        possible
    }

    /// The bytes are the number of settled tokens, then each part of the state.
    fn checkpoint(&mut self, sequence: usize) -> std::result::Result<Checkpoint, StepError> {
        self.checkpoint_into(sequence, Vec::new())
    }

    fn checkpoint_into(&mut self, sequence: usize, mut bytes: Vec<u8>) -> std::result::Result<Checkpoint, StepError> {
        self.limits.check_sequence(sequence)?;
        let (own, state) = (&self.sequences[sequence], &self.machine.layout.state);
        bytes.resize(8 + state.bytes(), 0);
        let (settled, mut rest) = bytes.split_at_mut(8);
        settled.copy_from_slice(&(own.settled as u64).to_le_bytes());
        for (address, size) in state.parts(sequence) {
            let part;
            (part, rest) = rest.split_at_mut(size);
            self.machine.card.read(part, address)?;
        }
        Ok(Checkpoint { length: own.tokens.len(), bytes })
    }

    fn restore(&mut self, sequence: usize, checkpoint: &Checkpoint) -> std::result::Result<(), StepError> {
        let state = &self.machine.layout.state;
        let held = self.sequences.get(sequence).is_some_and(|own| own.tokens.len() >= checkpoint.length);
        let Some((settled, mut rest)) =
            checkpoint.bytes.split_first_chunk().filter(|split| held && split.1.len() == state.bytes())
        else {
            return Err(StepError::Refused(format!("the checkpoint does not belong to sequence {sequence}")));
        };
        for (address, size) in state.parts(sequence) {
            let part;
            (part, rest) = rest.split_at(size);
            self.machine.card.write(address, part)?;
        }
        self.cut(sequence, checkpoint.length, u64::from_le_bytes(*settled) as usize);
        Ok(())
    }

    fn state_layout(&self) -> Option<cuesta_model::StateLayout> {
        Some(self.describe_state())
    }

    fn export(&mut self, sequence: usize, tokens: Range<usize>) -> std::result::Result<Vec<u8>, StepError> {
        self.export_page(sequence, tokens)
    }

    fn import(&mut self, to: usize, start: usize, tokens: &[u32], bytes: &[u8]) -> std::result::Result<(), StepError> {
        self.import_page(to, start, tokens, bytes)
    }

    fn counters(&self) -> Counters {
        let Machine { counters, residence, store, .. } = &self.machine;
        Counters { uploads: residence.uploads, file_reads: store.file_reads(), ..*counters }
    }

    fn last_choices(&self) -> Vec<Vec<u32>> {
        self.windows.last_choices(&self.machine.layout)
    }

    fn insight(&self) -> cuesta_model::Insight {
        insight::of(&self.machine)
    }

    fn tuning(&self) -> Tuning {
        tuning::of(&self.machine.options)
    }

    fn tune(&mut self, tuning: Tuning) -> std::result::Result<(), StepError> {
        Ok(self.retune(tuning)?)
    }

    fn tending_interval(&self) -> Option<Duration> {
        self.yielding.interval()
    }

    fn tend(&mut self, idle: bool) -> std::result::Result<(), StepError> {
        Ok(self.follow_free_vram(idle)?)
    }

    fn vram(&self) -> Option<VramUse> {
        self.vram_use().inspect_err(|error| warn!("cannot read the card's free memory: {error}")).ok()
    }

    fn set_reserve(&mut self, bytes: u64) -> std::result::Result<(), StepError> {
        Ok(self.change_reserve(bytes)?)
    }

    fn tower(&self) -> Option<&Arc<Tower>> {
        self.machine.options.tower.as_ref()
    }

    fn encode(&mut self, sequence: usize, picture: &ResizedPicture) -> std::result::Result<bool, StepError> {
        self.limits.check_sequence(sequence)?;
        let layout = &self.encoder.as_ref().ok_or_else(StepError::no_tower)?.layout;
        layout.tower.check(picture)?;
        self.secure(layout.borrowed_bytes(picture.ids.len()))?;
        let rows = self.encoder.as_ref().ok_or_else(StepError::no_tower)?.run(&mut self.machine, picture)?;
        self.sequences[sequence].pictures.add(picture, rows);
        Ok(true)
    }

    fn pictures(&self, sequence: usize) -> Option<&Pictures> {
        self.sequences.get(sequence).map(|own| &own.pictures)
    }

    fn can_draft(&self) -> bool {
        self.machine.program.draft.is_some()
    }

    fn set_draft_vocabulary(&mut self, tokens: &[u32]) -> std::result::Result<(), StepError> {
        let (most, vocabulary) = (self.machine.layout.draft_capacity, self.limits.vocabulary);
        if tokens.len() > most || tokens.iter().any(|&token| token as usize >= vocabulary) {
            return Err(StepError::Refused(format!(
                "a draft scores at most {most} tokens, with ids under {vocabulary}"
            )));
        }
        tokens.iter().enumerate().for_each(|(index, &token)| self.machine.draft_vocabulary.set(index, token.into()));
        self.draft_tokens = tokens.len();
        Ok(())
    }

    fn draft(&mut self, sequence: usize, pending: &[u32]) -> std::result::Result<&[f32], StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_draft(sequence, self.tokens(sequence).len(), pending)?;
        let GpuBackend { windows, machine, sequences, draft_tokens, .. } = self;
        let own = &mut sequences[sequence];
        let length = own.tokens.len();
        if *draft_tokens == 0 {
            return Err(StepError::Refused("a draft needs a draft layer and a vocabulary".into()));
        }
        own.drafted = true;
        own.append(pending);
        machine.pages.resize(sequence, own.tokens.len());
        let Sequence { tokens, pictures, .. } = &*own;
        let piece = Piece { sequence, tokens, pictures, start: tokens.len() - 1, outputs: 1, replay: 0 };
        // Rounded up, so that a growing vocabulary seldom needs a new graph. The rest of the list holds old ids.
        let scored = draft_tokens.next_multiple_of(4096).min(machine.layout.draft_capacity);
        let ran = windows.run(machine, &mut [piece], scored);
        own.tokens.truncate(length);
        machine.conclude(ran)?;
        Ok(&machine.logits.items()[..*draft_tokens])
    }

    fn draft_with_peaks(&mut self, sequence: usize, pending: &[u32]) -> std::result::Result<Logits<'_>, StepError> {
        let length = self.draft(sequence, pending)?.len();
        let Machine { logits, peaks, .. } = &self.machine;
        Ok(Logits { values: &logits.items()[..length], peaks: &peaks.items()[..length.div_ceil(PEAK_RUN)] })
    }

    fn profile(&mut self, on: bool) -> std::result::Result<Vec<ProfileEntry>, StepError> {
        self.machine.card.finish()?;
        self.windows.forget();
        let next = on.then(|| Profile::new(&self.machine.card)).transpose()?;
        Ok(std::mem::replace(&mut self.machine.profile, next).map(|profile| profile.entries).unwrap_or_default())
    }
}

impl Drop for GpuBackend {
    /// Queued work may still be using the host's memory.
    fn drop(&mut self) {
        for stream in [&self.machine.card.stream, &self.machine.residence.copies] {
            if let Err(error) = stream.finish(DEADLINE) {
                warn!("unloading while the card is busy: {error}");
            }
        }
    }
}
