//! Loads a program onto a card, and keeps its sequences.

mod insight;
mod kv;
mod transfer;
mod tuning;
mod yielding;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cuesta_formats::Gguf;
use cuesta_kernels::abi;
use cuesta_model::{
    Backend, Checkpoint, Counters, Limits, Logits, MAX_WINDOW, PAGE_TOKENS, PEAK_RUN, Pictures, ProfileEntry, Program,
    ResizedPicture, Span, StepError, Tower, Tuning, VramUse,
};
use cuesta_plan::Size;
use tracing::{info, warn};

use self::tuning::Tuner;
use self::yielding::Yielding;
use crate::arena::Arena;
use crate::card::Card;
use crate::carve::ALIGNMENT;
use crate::error::Result;
use crate::experts::Transfers;
use crate::inputs::{Piece, rows_of, split_first};
use crate::machine::{CardState, Machine};
use crate::options::GpuOptions;
use crate::profile::Profile;
use crate::prompt::Prompts;
use crate::sizing::Sizing;
use crate::tower::Encoder;
use crate::window::Windows;

/// Up to here a step runs as windows, which borrow nothing from the cache and share missed experts with the CPU.
const MOST_ROWS_IN_WINDOWS: usize = 3 * MAX_WINDOW;

const _: () = assert!(PEAK_RUN == abi::PEAK_RUN as usize);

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
    /// Whether the driver has refused RAM for cold pages, which is logged once.
    lacked_pinned_ram: bool,
}

impl GpuBackend {
    pub fn new(card: Card, file: Arc<Gguf>, program: Program, mut options: GpuOptions) -> Result<GpuBackend> {
        if options.prompt_kernels && !crate::support::has_prompt_kernels(&program) {
            warn!("prompts are read as windows, which is slow: the delta net's head size is no multiple of 8");
            options.prompt_kernels = false;
        }
        let sizing = Sizing::new(&program, &options, card.vram()?)?;
        let (plan, sequences) = (sizing.plan()?, options.sequences);
        options.unified_memory = sizing.room.own_vram.is_some();
        if options.unified_memory && options.kv_resident.take().is_some() {
            warn!("--kv-resident has no effect, as the card shares the RAM");
        }
        if options.context.is_none() && plan.context < program.context {
            warn!("the card has room for a context of {} tokens, of the model's {}", plan.context, program.context);
        }

        let fixed = card.device.allocate(sizing.needs.fixed() as usize)?;
        let arena = Arena::new(&card, plan.arena_bytes.next_multiple_of(ALIGNMENT), options.yields)?;
        let limits = Limits {
            sequences,
            context: plan.context,
            pool: plan.pool_pages * PAGE_TOKENS,
            rows: plan.rows.max(MAX_WINDOW),
            outputs: abi::MAX_OUTPUTS as usize,
            vocabulary: program.logits.width,
        };
        let mut machine = Machine::new((card, fixed, arena.range()), (file, program), options, plan)?;
        if !machine.options.testing {
            let Machine { gpu, host, plan, .. } = &machine;
            info!(
                "{}: dense weights {}, state {}, buffers {}, expert cache {} ({} of {} experts); \
                 context {}, chunks of {}",
                gpu.card.name(),
                Size(gpu.layout.needs.dense),
                Size(gpu.layout.needs.state),
                Size(gpu.layout.needs.scratch),
                Size(plan.cache_bytes),
                host.directory.cache.slots(),
                host.layers.expert_count(),
                plan.context,
                plan.rows,
            );
        }
        let mut backend = GpuBackend {
            windows: Windows::new(&machine)?,
            prompts: Prompts::new(&machine, limits.rows)?,
            encoder: Encoder::new(&mut machine)?,
            yielding: Yielding::new(arena, &machine.options),
            tuner: Tuner::new(&machine.options),
            machine,
            sequences: vec![Sequence::default(); sequences],
            limits,
            draft_tokens: 0,
            lacked_pinned_ram: false,
        };
        backend.machine.load()?;
        Ok(backend)
    }

    /// Runs the spans, whose tokens the sequences already hold, in as few steps as the arena has room for.
    fn run(&mut self, spans: &[Span<'_>]) -> Result<()> {
        let GpuBackend { windows, prompts, machine, sequences, .. } = self;
        let piece = |&Span { sequence, tokens, outputs }: &Span<'_>| {
            let Sequence { tokens: all, pictures, settled, .. } = &sequences[sequence];
            let start = all.len() - tokens.len();
            Piece { sequence, tokens: all, pictures, start, outputs, replay: start - settled }
        };
        let mut rest: Vec<_> = spans.iter().map(piece).collect();
        let in_windows = rows_of(&rest) <= MOST_ROWS_IN_WINDOWS || !machine.options.uses_prompt_kernels();
        let (mut logits, mut first_output, mut settled) = (Vec::new(), 0, Vec::new());
        while !rest.is_empty() {
            let most =
                if in_windows { MAX_WINDOW } else { prompts.chunk_rows(machine, &rest, MOST_ROWS_IN_WINDOWS + 1) };
            let mut pieces;
            (pieces, rest) = split_first(&rest, most);
            let outputs: usize = pieces.iter().map(|piece| piece.outputs).sum();
            if in_windows {
                windows.run(machine, &mut pieces, 0)?;
                // A window leaves its tokens in the log, for the next to replay.
                if let (Some(last), Some(next)) = (pieces.last(), rest.first_mut())
                    && last.sequence == next.sequence
                {
                    next.replay = last.rows();
                }
                if first_output > 0 || !rest.is_empty() {
                    logits.extend_from_slice(&machine.gpu.logits.items()[..outputs * machine.program.logits.width]);
                }
            } else {
                prompts.run(machine, &pieces, first_output)?;
            }
            first_output += outputs;
            let end = |piece: &Piece<'_>| if in_windows { piece.start } else { piece.tokens.len() };
            settled.extend(pieces.iter().map(|piece| (piece.sequence, end(piece))));
        }
        settled.into_iter().for_each(|(sequence, settled)| sequences[sequence].settled = settled);
        machine.gpu.logits.items_mut()[..logits.len()].copy_from_slice(&logits);
        Ok(())
    }

    fn cut(&mut self, sequence: usize, length: usize, settled: usize) {
        self.sequences[sequence].tokens.truncate(length);
        self.sequences[sequence].settled = settled;
        self.machine.gpu.pages.resize(sequence, length);
    }
}

impl Backend for GpuBackend {
    fn device_name(&self) -> String {
        self.machine.gpu.card.name()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn tokens(&self, sequence: usize) -> &[u32] {
        &self.sequences[sequence].tokens
    }

    fn expect(&mut self, sequence: usize, prompt: &[u32]) {
        let (Machine { program, file, .. }, held) = (&self.machine, self.tokens(sequence).len());
        program.inputs.iter().for_each(|input| input.read_ahead(file, sequence, prompt, held));
    }

    fn step(&mut self, spans: &[Span<'_>]) -> std::result::Result<&[f32], StepError> {
        self.limits.check_with_pictures(spans, |at| (self.sequences[at].tokens.len(), &self.sequences[at].pictures))?;
        let end = |span: &Span<'_>| (span.sequence, self.sequences[span.sequence].tokens.len() + span.tokens.len());
        self.grow(&spans.iter().map(end).collect::<Vec<_>>())?;
        for span in spans {
            let own = &mut self.sequences[span.sequence];
            own.append(span.tokens);
            let in_ram = self.machine.gpu.pages.cold_tokens(span.sequence).min(own.tokens.len());
            self.machine.counters.kv_on_card += (own.tokens.len() - in_ram) as u64;
            self.machine.counters.kv_in_ram += in_ram as u64;
            own.drafted = false;
        }
        let ran = self.run(spans);
        self.machine.conclude(ran)?;
        let outputs: usize = spans.iter().map(|span| span.outputs).sum();
        Ok(&self.machine.gpu.logits.items()[..outputs * self.limits.vocabulary])
    }

    fn step_with_peaks(&mut self, spans: &[Span<'_>]) -> std::result::Result<Logits<'_>, StepError> {
        let length = self.step(spans)?.len();
        let window = spans.iter().map(|span| span.tokens.len()).sum::<usize>() <= MAX_WINDOW;
        let runs = if window { length / self.limits.vocabulary * self.limits.vocabulary.div_ceil(PEAK_RUN) } else { 0 };
        Ok(Logits {
            values: &self.machine.gpu.logits.items()[..length],
            peaks: &self.machine.gpu.peaks.items()[..runs],
        })
    }

    fn truncate(&mut self, sequence: usize, length: usize) -> bool {
        let Some(own) = self.sequences.get(sequence).filter(|own| length <= own.tokens.len()) else { return false };
        let least = if own.drafted { own.tokens.len() } else { own.settled };
        let possible = length == 0 || length >= least || !self.machine.gpu.layout.state.is_recurrent();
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
        let (own, state) = (&self.sequences[sequence], &self.machine.gpu.layout.state);
        bytes.resize(8 + state.bytes(), 0);
        let (settled, mut rest) = bytes.split_at_mut(8);
        settled.copy_from_slice(&(own.settled as u64).to_le_bytes());
        for (address, size) in state.parts(sequence) {
            let part;
            (part, rest) = rest.split_at_mut(size);
            self.machine.gpu.card.read(part, address)?;
        }
        Ok(Checkpoint { length: own.tokens.len(), bytes })
    }

    fn restore(&mut self, sequence: usize, checkpoint: &Checkpoint) -> std::result::Result<(), StepError> {
        let state = &self.machine.gpu.layout.state;
        let held = self.sequences.get(sequence).is_some_and(|own| own.tokens.len() >= checkpoint.length);
        let Some((settled, mut rest)) =
            checkpoint.bytes.split_first_chunk().filter(|split| held && split.1.len() == state.bytes())
        else {
            return Err(StepError::Refused(format!("the checkpoint does not belong to sequence {sequence}")));
        };
        for (address, size) in state.parts(sequence) {
            let part;
            (part, rest) = rest.split_at(size);
            self.machine.gpu.card.write(address, part)?;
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
        let Machine { counters, gpu, host, .. } = &self.machine;
        let (uploads, Transfers { link_bytes, ram_bytes, .. }) = (gpu.residence.uploads, &gpu.residence.transfers);
        let (file_reads, disk_bytes, link_bytes, ram_bytes) =
            (host.file_reads, host.disk_bytes, *link_bytes, *ram_bytes);
        counters.plus(Counters { uploads, file_reads, disk_bytes, link_bytes, ram_bytes, ..Counters::default() })
    }

    fn last_choices(&self) -> Vec<Vec<u32>> {
        self.windows.last_choices(&self.machine.gpu.layout)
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
        let tidying = self.machine.gpu.residence.is_untidy(&self.machine.host).then_some(Duration::from_millis(1));
        tidying.or(self.yielding.interval())
    }

    fn tend(&mut self, idle: bool) -> std::result::Result<(), StepError> {
        self.follow_free_vram(idle)?;
        if idle {
            self.machine.gpu.residence.tidy(&mut self.machine.host)?;
        }
        Ok(())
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
        self.secure(self.page_bytes(), layout.borrowed_bytes(picture.ids.len()))?;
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
        let (most, vocabulary) = (self.machine.gpu.layout.draft_capacity, self.limits.vocabulary);
        if tokens.len() > most || tokens.iter().any(|&token| token as usize >= vocabulary) {
            return Err(StepError::Refused(format!(
                "a draft scores at most {most} tokens, with ids under {vocabulary}"
            )));
        }
        tokens
            .iter()
            .enumerate()
            .for_each(|(index, &token)| self.machine.gpu.draft_vocabulary.set(index, token.into()));
        self.draft_tokens = tokens.len();
        Ok(())
    }

    fn draft(&mut self, sequence: usize, pending: &[u32]) -> std::result::Result<&[f32], StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_draft(sequence, self.tokens(sequence).len(), pending)?;
        self.secure_pages()?;
        let GpuBackend { windows, machine, sequences, draft_tokens, .. } = self;
        let own = &mut sequences[sequence];
        let length = own.tokens.len();
        if *draft_tokens == 0 {
            return Err(StepError::Refused("a draft needs a draft layer and a vocabulary".into()));
        }
        own.drafted = true;
        own.append(pending);
        machine.gpu.pages.resize(sequence, own.tokens.len());
        let Sequence { tokens, pictures, .. } = &*own;
        let piece = Piece { sequence, tokens, pictures, start: tokens.len() - 1, outputs: 1, replay: 0 };
        // Rounded up, so that a growing vocabulary seldom needs a new graph. The rest of the list holds old ids.
        let scored = draft_tokens.next_multiple_of(4096).min(machine.gpu.layout.draft_capacity);
        let ran = windows.run(machine, &mut [piece], scored);
        own.tokens.truncate(length);
        machine.conclude(ran)?;
        Ok(&machine.gpu.logits.items()[..*draft_tokens])
    }

    fn draft_with_peaks(&mut self, sequence: usize, pending: &[u32]) -> std::result::Result<Logits<'_>, StepError> {
        let length = self.draft(sequence, pending)?.len();
        let CardState { logits, peaks, .. } = &self.machine.gpu;
        Ok(Logits { values: &logits.items()[..length], peaks: &peaks.items()[..length.div_ceil(PEAK_RUN)] })
    }

    fn profile(&mut self, on: bool) -> std::result::Result<Vec<ProfileEntry>, StepError> {
        self.machine.gpu.card.finish()?;
        self.windows.forget();
        let next = on.then(|| Profile::new(&self.machine.gpu.card)).transpose()?;
        Ok(std::mem::replace(&mut self.machine.gpu.profile, next).map(|profile| profile.entries).unwrap_or_default())
    }
}

impl Drop for GpuBackend {
    /// Queued work may still be using the host's memory.
    fn drop(&mut self) {
        if let Err(error) = self.machine.gpu.card.finish().and(self.machine.gpu.residence.transfers.finish()) {
            warn!("unloading while the card is busy: {error}");
        }
    }
}
