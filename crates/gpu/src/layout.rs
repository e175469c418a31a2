//! Where a program's parts lie in the card's fixed memory, and what it asks of the plan.

use cuesta_kernels::abi::{MAX_OUTPUTS, PAGE_TOKENS};
use cuesta_model::{Experts, MAX_DRAFT_VOCABULARY, Op, Program, Source};
use cuesta_plan::{ColdPages, Needs, RamNeeds};

use crate::carve::{ALIGNMENT, Carver};
use crate::dense::Dense;
use crate::experts::{Layers, Partial};
use crate::inputs::STAGED_ROWS;
use crate::options::GpuOptions;
use crate::pages::Pages;
use crate::prompt::HOST_SHARE_ROWS;
use crate::scratch::{Scratch, Widths};
use crate::state::State;

/// Each of the ring's two banks has two slots, and one more for this many tokens of a prompt.
const ROWS_PER_BANK_SLOT: usize = 4;

pub struct Layout {
    pub dense: Dense,
    pub state: State,
    pub widths: Widths,
    pub layers: Layers,
    pub window: Scratch,
    /// The ids of the tokens that a draft scores, and room for how many.
    pub draft_vocabulary: u64,
    pub draft_capacity: usize,
    pub residence: u64,
    pub page_table: u64,
    pub sequence_pages: usize,
    pub context: usize,
    pub needs: Needs,
}

pub fn expert_ops(program: &Program) -> impl Iterator<Item = &Experts> {
    program.all_ops().filter_map(|op| if let Op::Experts(experts) = op { Some(&**experts) } else { None })
}

fn indexer_page_bytes(program: &Program) -> u64 {
    let indexers =
        program.all_ops().filter_map(|op| if let Op::Attention(op) = op { op.indexer.as_ref() } else { None });
    let keys = indexers.map(|indexer| (PAGE_TOKENS as usize).div_ceil(indexer.block_tokens) * indexer.key.width);
    (keys.sum::<usize>() * size_of::<u16>()) as u64
}

/// `None` if sequences of `pages` pages stay whole on the card.
fn cold_pages(state: &State, options: &GpuOptions, pages: usize) -> Option<ColdPages> {
    let hot = options.kv_resident?.div_ceil(PAGE_TOKENS as usize).max(1);
    (hot < pages && state.cells_bytes > 0).then(|| ColdPages {
        hot,
        keys_per_slot: state.page_bytes.checked_div(state.page_bytes - state.cells_bytes).map(|keys| keys as usize),
        cells: state.cells_bytes * options.sequences as u64,
        staged: state.layer_bytes * options.sequences as u64,
    })
}

fn ram_needs(program: &Program, layers: &Layers) -> RamNeeds {
    let mut needs = RamNeeds { read_buffers: Partial::buffer_bytes(layers), ..RamNeeds::default() };
    let widest = layers.0.iter().map(|layer| layer.width).max().unwrap_or(0);
    let mut floats = MAX_OUTPUTS as usize * program.logits.width + HOST_SHARE_ROWS * widest;
    for input in &program.inputs {
        floats += STAGED_ROWS * input.out.width;
        match &input.source {
            // Several inputs may read the one table.
            Source::Embedding { table, .. } => needs.embedding = needs.embedding.max(table.byte_len() as u64),
            Source::Ngrams(ngrams) => needs.ngram_table = ngrams.table.iter().map(|part| part.byte_len() as u64).sum(),
            Source::Rotation { .. } => {}
        }
    }
    RamNeeds { buffers: (floats * size_of::<f32>()) as u64, ..needs }
}

impl Layout {
    /// Lays out `needs.fixed()` bytes from `start`, for a context of at most `context`.
    pub fn new(program: &Program, options: &GpuOptions, context: usize, start: u64) -> Layout {
        let (mut carver, sequences) = (Carver::new(start), options.sequences);
        let dense = Dense::lay_out(program, options.hyper_q8, &mut carver);
        let dense_end = carver.end();
        let state = State::lay_out(program, sequences, &mut carver);
        let sequence_pages = context.div_ceil(PAGE_TOKENS as usize);
        let cold = cold_pages(&state, options, sequence_pages);
        let page_table = carver.array::<u64>(Pages::table_entries(sequences, sequence_pages, cold));
        let state_end = carver.end();
        let (widths, layers) = (Widths::of(program), Layers::new(program));
        let window = Scratch::lay_out(program, &widths, None, context, &mut carver);
        let draft_capacity = program.draft.as_ref().map_or(0, |_| MAX_DRAFT_VOCABULARY.min(program.logits.width));
        let draft_vocabulary = carver.array::<u64>(draft_capacity);
        let residence = carver.array::<u64>(layers.expert_count());

        let prompt = |rows| {
            let mut carver = Carver::new(0);
            Scratch::lay_out(program, &widths, Some(rows), context, &mut carver);
            carver.end()
        };
        let prompt_row = (prompt(2048) - prompt(1024)).div_ceil(1024);
        let padding = ALIGNMENT * (3 * program.buffers.len() as u64 + 32);
        let slot = layers.largest_bytes() as u64;
        let needs = Needs {
            dense: dense_end - start,
            state: state_end - dense_end,
            scratch: carver.end() - state_end,
            page: state.page_bytes * sequences as u64,
            indexer_page: indexer_page_bytes(program) * sequences as u64,
            page_tokens: PAGE_TOKENS as usize,
            cold,
            prompt_base: prompt(1024).saturating_sub(1024 * prompt_row) + 1024 + padding + 4 * slot,
            prompt_row,
            ring_row: (2 * slot).div_ceil(ROWS_PER_BANK_SLOT as u64),
            ring_most: 2 * slot * widths.experts as u64,
            tower: 0,
            experts: layers.total_bytes() as u64,
            trained_context: program.context,
            ram: ram_needs(program, &layers),
        };
        Layout {
            dense,
            state,
            widths,
            layers,
            window,
            draft_vocabulary,
            draft_capacity,
            residence,
            page_table,
            sequence_pages,
            context,
            needs,
        }
    }

    /// Slots in each bank of the ring, for a prompt of `rows`.
    pub fn bank_slots(&self, rows: usize) -> usize {
        (2 + rows / ROWS_PER_BANK_SLOT).min(self.widths.experts)
    }
}
