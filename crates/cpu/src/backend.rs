//! Runs a program's operations in order.

use std::io::Write;
use std::sync::Arc;

use cuesta_formats::Gguf;
use cuesta_model::{
    Backend, Buffer, Checkpoint, Counters, DraftBackend, GpuControl, Images, Input, Limits, Logits, MAX_DECODE_ROWS,
    Op, Program, ResizedImage, Span, StepError, TunableBackend, VisionBackend, VisionEncoder,
};
use cuesta_simd::{InstructionSet, Multiplier, Pool, Precision};

use crate::lanes::Isa;
use crate::memory::StepBuffers;
use crate::ops::{self, CpuDraftLayer, Operation};
use crate::sequence::{CpuSequence, StateOffsets};
use crate::step::{CpuStep, RowPlace, StepRow};
use crate::trace::Trace;
use crate::vision::{EncoderRun, Encoding};
use crate::workers::Workers;

const MAX_SEQUENCES: usize = 4096;
const MAX_ROWS: usize = 65_536;
/// The most logits that one step gives, unless [`MAX_DECODE_ROWS`] rows hold more.
const MAX_LOGITS: usize = 32 << 20;

/// What to size a [`CpuBackend`] for. Memory is taken as it is used.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// The calling thread counts as one.
    pub threads: usize,
    pub precision: Precision,
    pub sequences: usize,
    /// Tokens in one sequence.
    pub context: usize,
    /// Tokens in one step; raised to [`MAX_DECODE_ROWS`].
    pub rows: usize,
}

/// A model on the CPU. A row's logits are the same, bit for bit, in any batch and on any number of threads.
pub struct CpuBackend {
    inputs: Vec<Input>,
    operations: Vec<Box<dyn Operation>>,
    /// How many of the operations run on every row.
    body: usize,
    draft: Option<CpuDraftLayer>,
    vision: Option<Arc<VisionEncoder>>,
    /// For each sequence, the image that is in the vision encoder.
    encodings: Vec<Option<Encoding>>,
    logits: Buffer,
    limits: Limits,
    /// Of the program and of how its state is stored.
    identity: u64,
    /// Routed experts that one row uses, over all layers.
    experts_per_row: u64,
    counters: Counters,
    last_choices: Vec<Vec<u32>>,
    step: CpuStep,
}

impl CpuBackend {
    /// `program` must have been built from the header of `file`.
    pub fn new(file: Arc<Gguf>, program: Program, options: CpuOptions) -> Result<CpuBackend, StepError> {
        Self::with_instructions(file, program, options, InstructionSet::chosen())
    }

    /// The same with the kernels of one instruction set, which this CPU must run.
    pub fn with_instructions(
        file: Arc<Gguf>,
        mut program: Program,
        options: CpuOptions,
        instructions: InstructionSet,
    ) -> Result<CpuBackend, StepError> {
        let limits = limits(&options, program.logits.width)?;
        let (isa, multiplier) = Isa::new(instructions)
            .zip(Multiplier::with_instructions(options.precision, instructions))
            .ok_or_else(|| StepError::Refused(format!("this CPU does not run {}", instructions.name())))?;
        program.read_scales(&file).map_err(|error| StepError::Unreadable(error.to_string()))?;
        let used = |op: &Op| if let Op::Experts(experts) = op { experts.used as u64 } else { 0 };
        let experts_per_row = program.ops.iter().map(used).sum();
        let identity = program.identity(crate::transfer::STORAGE, [u64::from(options.precision == Precision::F32)]);
        let mut layout = StateOffsets::default();
        let body = program.ops.iter().take_while(|op| !matches!(op, Op::SelectOutputs { .. })).count();
        let head = program.head().cloned();
        let operations =
            program.ops.into_iter().map(|op| ops::prepare(op, &file, options.precision, &mut layout)).collect();
        let draft = program.draft.zip(head);
        let draft =
            draft.and_then(|(draft, head)| CpuDraftLayer::new(draft, head, &file, options.precision, &mut layout));
        let step = CpuStep {
            file,
            epsilon: program.epsilon,
            isa,
            workers: Workers { pool: Pool::new(options.threads) },
            multiplier,
            sequences: (0..limits.sequences).map(|_| CpuSequence::new(&layout)).collect(),
            places: Vec::new(),
            rows: Vec::new(),
            buffers: StepBuffers::new(program.buffers.len()),
            temporaries: Default::default(),
            routing: Default::default(),
            trace: None,
        };
        let (inputs, logits) = (program.inputs, program.logits);
        Ok(CpuBackend {
            inputs,
            operations,
            body,
            draft,
            vision: None,
            encodings: (0..limits.sequences).map(|_| None).collect(),
            logits,
            limits,
            identity,
            experts_per_row,
            counters: Counters::default(),
            last_choices: Vec::new(),
            step,
        })
    }

    /// `vision` must have been checked against this model's header.
    pub fn set_vision_encoder(&mut self, vision: Option<Arc<VisionEncoder>>) {
        self.vision = vision;
    }

    /// Writes every later step's routing to `out`: for each token and layer, the experts and their weights.
    pub fn dump_routing(&mut self, out: Box<dyn Write + Send>) {
        self.step.trace = Some(Trace::new(out));
    }

    /// Places the spans in the batch, appends their tokens and fills the inputs.
    fn begin(&mut self, spans: &[Span<'_>]) -> Result<(), StepError> {
        let CpuStep { file, sequences, places, rows, buffers, .. } = &mut self.step;
        for span in spans {
            let sequence = &mut sequences[span.sequence];
            let length = sequence.tokens.len() + span.tokens.len();
            let refuse =
                |_| StepError::Refused(format!("there is not enough memory for a sequence of {length} tokens"));
            sequence.reserve(span.tokens.len()).map_err(refuse)?;
        }
        places.clear();
        rows.clear();
        for &Span { sequence, tokens, outputs } in spans {
            let start = sequences[sequence].tokens.len();
            let place = RowPlace { sequence, start, first_row: rows.len(), count: tokens.len(), outputs };
            places.push(place);
            rows.extend((start..start + tokens.len()).map(|position| StepRow { place, position }));
            let own = &mut sequences[sequence];
            own.tokens.extend_from_slice(tokens);
            own.images.follow(&own.tokens, start);
            // A request that was cancelled may have left one.
            self.encodings[sequence] = None;
        }
        buffers.rows = rows.len();
        for input in &self.inputs {
            for place in places.iter() {
                let out = &mut buffers.get_mut(input.out)[place.first_row * input.out.width..];
                let own = &sequences[place.sequence];
                input.fill(file, &own.tokens, &own.images, place.start, out)?;
            }
        }
        Ok(())
    }
}

fn limits(options: &CpuOptions, vocabulary: usize) -> Result<Limits, StepError> {
    let CpuOptions { sequences, context, rows, .. } = *options;
    for (what, value, most) in [
        ("sequences", sequences, MAX_SEQUENCES),
        ("tokens in a step", rows, MAX_ROWS),
        ("tokens in a sequence", context, u32::MAX as usize),
    ] {
        if !(1..=most).contains(&value) {
            return Err(StepError::Refused(format!("the number of {what} must be from 1 to {most}, not {value}")));
        }
    }
    let rows = rows.max(MAX_DECODE_ROWS);
    Ok(Limits {
        sequences,
        context,
        pool: usize::MAX,
        rows,
        outputs: (MAX_LOGITS / vocabulary).clamp(MAX_DECODE_ROWS, rows),
        vocabulary,
    })
}

impl Backend for CpuBackend {
    fn device_name(&self) -> String {
        let threads = self.step.workers.pool.threads();
        format!("CPU ({}, {threads} thread{})", self.step.multiplier.name(), if threads == 1 { "" } else { "s" })
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn tokens(&self, sequence: usize) -> &[u32] {
        self.step.sequences.get(sequence).map_or(&[], |sequence| &sequence.tokens)
    }

    fn prefetch(&mut self, sequence: usize, prompt: &[u32]) {
        let held = self.tokens(sequence).len();
        self.inputs.iter().for_each(|input| input.read_ahead(&self.step.file, sequence, prompt, held));
    }

    fn step(&mut self, spans: &[Span<'_>]) -> Result<Logits<'_>, StepError> {
        let held = |sequence: usize| (self.tokens(sequence).len(), &self.step.sequences[sequence].images);
        self.limits.check_with_images(spans, held)?;
        self.step.workers.pool.wake();
        self.begin(spans)?;
        self.step.routing.record = (self.step.rows.len() <= MAX_DECODE_ROWS).then(Vec::new);
        for (index, operation) in self.operations.iter().enumerate() {
            if let Some(draft) = self.draft.as_mut().filter(|_| index == self.body) {
                draft.follow(&mut self.step);
            }
            if self.step.buffers.rows > 0 {
                operation.run(&mut self.step);
            }
        }
        for place in &self.step.places {
            self.step.sequences[place.sequence].pending = if place.count <= MAX_DECODE_ROWS { place.count } else { 1 };
        }
        if let Some(choices) = self.step.routing.record.take() {
            self.last_choices = choices;
            self.counters.experts_on_cpu += self.step.rows.len() as u64 * self.experts_per_row;
        }
        if let Some(Err(error)) = self.step.trace.as_mut().map(|trace| trace.finish_step(self.step.rows.len())) {
            tracing::warn!("the routing trace ends here, as it cannot be written: {error}");
            self.step.trace = None;
        }
        self.step.file.check_intact().map_err(|error| StepError::Unreadable(error.to_string()))?;
        Ok(self.step.buffers.get(self.logits).into())
    }

    fn truncate(&mut self, sequence: usize, length: usize) -> bool {
        self.step.sequences.get_mut(sequence).is_some_and(|sequence| sequence.truncate(length))
    }

    fn checkpoint(&mut self, sequence: usize, buffer: Vec<u8>) -> Result<Checkpoint, StepError> {
        self.limits.check_sequence(sequence)?;
        Ok(self.step.sequences[sequence].checkpoint(buffer))
    }

    fn restore(&mut self, sequence: usize, checkpoint: &Checkpoint) -> Result<(), StepError> {
        self.limits.check_sequence(sequence)?;
        self.step.sequences[sequence].restore(checkpoint)
    }

    fn state_layout(&self) -> Option<cuesta_model::StateLayout> {
        Some(self.step.sequences[0].describe(self.identity))
    }

    fn export(&mut self, sequence: usize, tokens: std::ops::Range<usize>) -> Result<Vec<u8>, StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_page(&tokens, self.tokens(sequence).len())?;
        Ok(self.step.sequences[sequence].export(tokens))
    }

    fn import(&mut self, sequence: usize, start: usize, tokens: &[u32], bytes: &[u8]) -> Result<(), StepError> {
        self.limits.check_sequence(sequence)?;
        self.limits.check_import(self.tokens(sequence).len(), start, tokens)?;
        self.step.sequences[sequence].import(start, tokens, bytes)
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn last_routing(&self) -> Vec<Vec<u32>> {
        self.last_choices.clone()
    }

    fn drafting(&mut self) -> Option<&mut dyn DraftBackend> {
        self.draft.is_some().then_some(self)
    }

    fn vision(&mut self) -> Option<&mut dyn VisionBackend> {
        self.vision.is_some().then_some(self)
    }

    fn tunable(&mut self) -> Option<&mut dyn TunableBackend> {
        Some(self)
    }

    fn gpu(&mut self) -> Option<&mut dyn GpuControl> {
        None
    }
}

impl DraftBackend for CpuBackend {
    fn set_draft_vocabulary(&mut self, tokens: &[u32]) -> Result<(), StepError> {
        self.limits.check_draft_vocabulary(tokens)?;
        self.draft.as_mut().ok_or_else(StepError::no_draft_layer)?.set_vocabulary(&self.step.file, tokens);
        Ok(())
    }

    fn draft(&mut self, sequence: usize, pending: &[u32]) -> Result<Logits<'_>, StepError> {
        let length = self.tokens(sequence).len();
        let draft = self.draft.as_mut().ok_or_else(StepError::no_draft_layer)?;
        self.limits.check_draft(sequence, length, pending)?;
        let refuse = |why: &str| StepError::Refused(why.into());
        if draft.vocabulary.is_empty() {
            return Err(refuse("the draft vocabulary has not been chosen"));
        }
        if !draft.accepts(sequence, length, pending) {
            return Err(refuse("each draft adds one token to the one before"));
        }
        let CpuStep { file, workers, sequences, places, rows, buffers, .. } = &mut self.step;
        workers.pool.wake();
        let state = &mut sequences[sequence];
        state.reserve(pending.len()).map_err(|_| refuse("there is not enough memory for a draft"))?;
        let place = RowPlace { sequence, start: length + pending.len() - 1, first_row: 0, count: 1, outputs: 1 };
        (*places, *rows, buffers.rows) = (vec![place], vec![StepRow { place, position: place.start }], 1);
        state.tokens.extend_from_slice(pending);
        state.images.follow(&state.tokens, length);
        let mut inputs = draft.inputs.iter().map(|&index| &self.inputs[index]);
        let filled = inputs.try_for_each(|input| {
            input.fill(file, &state.tokens, &state.images, place.start, buffers.get_mut(input.out))
        });
        state.tokens.truncate(length);
        filled?;
        let file = self.step.file.clone();
        let logits = draft.draft(&mut self.step, pending);
        file.check_intact().map_err(|error| StepError::Unreadable(error.to_string()))?;
        Ok(logits.into())
    }
}

impl VisionBackend for CpuBackend {
    fn encoder(&self) -> &Arc<VisionEncoder> {
        self.vision.as_ref().expect("`Backend::vision` hands out only a backend that has one")
    }

    fn encode(&mut self, sequence: usize, image: &ResizedImage) -> Result<bool, StepError> {
        let vision = self.vision.as_deref().ok_or_else(StepError::no_vision_encoder)?;
        self.limits.check_sequence(sequence)?;
        vision.check(image)?;
        let begun = self.encodings[sequence].take().filter(|encoding| encoding.is_of(image));
        let mut encoding = begun.map_or_else(|| Encoding::new(vision, image), Ok)?;
        let embeddings = encoding.advance(EncoderRun { vision, image, isa: self.step.isa }, &mut self.step.workers);
        vision.file.check_intact().map_err(|error| StepError::Unreadable(error.to_string()))?;
        match embeddings {
            Some(rows) => self.step.sequences[sequence].images.add(image, rows),
            None => self.encodings[sequence] = Some(encoding),
        }
        Ok(self.encodings[sequence].is_none())
    }

    fn images(&self, sequence: usize) -> Option<&Images> {
        self.step.sequences.get(sequence).map(|own| &own.images)
    }
}

impl TunableBackend for CpuBackend {
    fn tuning(&self) -> cuesta_model::Tuning {
        cuesta_model::Tuning { pool_workers: Some(self.step.workers.pool.threads()), ..Default::default() }
    }

    fn tune(&mut self, tuning: cuesta_model::Tuning) -> Result<(), StepError> {
        let threads = tuning.pool_workers.unwrap_or_else(Pool::default_threads);
        if threads != self.step.workers.pool.threads() {
            self.step.workers.pool = Pool::new(threads);
        }
        Ok(())
    }
}
