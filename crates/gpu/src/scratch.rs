//! The buffers of one step. None of them grows with the depth of the conversation.

use cuesta_kernels::abi::{self, Activations, ExpertJob, GroupScale, RowInfo, StepInfo, TileJob};
use cuesta_model::{HyperRead, MAX_WINDOW, Op, Program};

use crate::carve::{ALIGNMENT, Carver};

/// Blocks of the attention kernel for one row of a window: a tile each for the 2,051 cells of sparse attention.
pub const WINDOW_SPLITS: usize = 66;
/// Room for indexer scores: a window of rows at a million tokens. A prompt's rows take turns in it.
const LEAST_SCORES: usize = MAX_WINDOW << 18;

/// Room to align the parts of the work area.
const WORK_PADDING: usize = 8 * 2 * ALIGNMENT as usize;

/// The largest that any operation of a program needs of each buffer, for one row.
#[derive(Default)]
pub struct Widths {
    /// Whether some product needs each buffer's 8-bit twin.
    coded: Vec<bool>,
    attention_partials: usize,
    selected: usize,
    /// Zero if there is no indexer.
    block_tokens: usize,
    pub used: usize,
    pub experts: usize,
    pub expert_width: usize,
    pub hidden: usize,
    pub expert_layers: usize,
    /// Bytes of the `work` area.
    work: usize,
}

/// The parts that each stream of a read is cut into, and the floats that each part gives.
pub fn hyper_partials(read: &HyperRead) -> (usize, usize) {
    let inject = read.inject.as_ref().map_or(0, |inject| inject.0.rows);
    let floats = abi::HYPER_PRODUCTS as usize + read.down.rows + inject.next_multiple_of(abi::HYPER_DOWN_ROWS as usize);
    (read.out.width.div_ceil(abi::HYPER_DOWN_COLUMNS as usize), floats)
}

impl Widths {
    pub fn of(program: &Program) -> Widths {
        let mut widths = Widths { coded: vec![false; program.buffers.len()], ..Widths::default() };
        let raise = |most: &mut usize, value: usize| *most = value.max(*most);
        if let Some(draft) = &program.draft {
            widths.coded[draft.joined.index] = !draft.projection.format.is_float();
            widths.coded[draft.head_input.index] = program.head().is_some_and(|head| !head.weights.format.is_float());
        }
        for op in program.all_ops() {
            match op {
                Op::Project { input, products } => {
                    widths.coded[input.index] |= products.iter().any(|product| !product.weights.format.is_float());
                }
                Op::HyperRead(read) => {
                    let (parts, floats) = hyper_partials(read);
                    raise(&mut widths.work, (2 * read.streams.width + read.up.columns) * size_of::<f32>());
                    raise(&mut widths.work, read.streams.width / read.out.width * parts * floats * size_of::<f32>());
                }
                Op::DeltaNet(net) => {
                    let floats = (2 * net.key_heads + net.value_heads) * abi::DELTA_HEAD as usize + 4 * net.value_heads;
                    raise(&mut widths.work, floats * size_of::<f32>());
                }
                Op::Attention(attention) => {
                    raise(&mut widths.attention_partials, attention.heads * (attention.head_size + 2));
                    if let Some(indexer) = &attention.indexer {
                        raise(&mut widths.selected, indexer.budget_blocks);
                        widths.block_tokens = match widths.block_tokens {
                            0 => indexer.block_tokens,
                            least => least.min(indexer.block_tokens),
                        };
                    }
                }
                Op::Experts(experts) => {
                    let shared = experts.shared.iter().flat_map(|shared| [&shared.gate, &shared.up]);
                    for matrix in [&experts.gate.first, &experts.up.first].into_iter().chain(shared) {
                        widths.coded[experts.input.index] |= !matrix.format.is_float();
                        raise(&mut widths.hidden, matrix.rows.next_multiple_of(32));
                    }
                    raise(&mut widths.used, experts.used);
                    raise(&mut widths.experts, experts.router.width);
                    raise(&mut widths.expert_width, experts.out.width);
                    widths.expert_layers += 1;
                }
                _ => {}
            }
        }
        // A use has its gate, which becomes its hidden values, with their codes; its up; and its output.
        let each_use = (2 * widths.hidden + widths.expert_width) * size_of::<f32>() + widths.hidden * 5 / 4;
        widths.work = widths.work.max((widths.used + 1) * each_use);
        widths
    }

    /// The length of a layer's list of uses, in which each launch's part is aligned.
    pub fn prompt_uses(&self, rows: usize) -> usize {
        rows * (self.used + 1) + 4 * (self.experts + 2)
    }

    /// The most jobs that a layer of a prompt can have.
    pub fn prompt_jobs(&self, rows: usize) -> usize {
        1 + self.experts + (rows * (self.used + 1)).div_ceil(abi::TILE_TOKENS as usize)
    }
}

pub struct Scratch {
    /// Whether it serves windows rather than prompts.
    pub window: bool,
    pub step: u64,
    pub rows: u64,
    pub buffers: Vec<Activations>,
    pub attention_partials: u64,
    pub scores: u64,
    pub score_count: usize,
    pub selected: u64,
    /// A window keeps every layer's choices, for the cache's policy.
    pub choices: u64,
    pub shares: u64,
    pub next_router: u64,
    pub jobs: u64,
    /// For each layer of a window, when its routing ended and when the card had computed its experts.
    pub expert_times: u64,
    /// A prompt's list of each expert's uses.
    pub uses: u64,
    /// What one operation needs between its launches; each carves it anew.
    pub work: u64,
}

impl Scratch {
    pub fn lay_out(
        program: &Program,
        widths: &Widths,
        prompt_rows: Option<usize>,
        context: usize,
        carver: &mut Carver,
    ) -> Scratch {
        let (window, rows) = (prompt_rows.is_none(), prompt_rows.unwrap_or(MAX_WINDOW));
        let outputs = if window { MAX_WINDOW } else { abi::MAX_OUTPUTS as usize };
        let mut activations = |rows: usize, width: usize, coded: bool| Activations {
            values: carver.array::<f32>(rows * width),
            codes: if coded { carver.bytes(rows * width) } else { 0 },
            scales: if coded { carver.array::<GroupScale>(rows * width / 32) } else { 0 },
            width: width as u32,
        };
        let buffers = program.buffers.iter().map(|buffer| {
            let rows = if *buffer == program.logits { outputs } else { rows };
            activations(rows, buffer.width, widths.coded[buffer.index])
        });
        let buffers = buffers.collect();
        let score_count = context.checked_div(widths.block_tokens).map_or(0, |blocks| match blocks < 1 << 12 {
            true => blocks << 9,
            false => LEAST_SCORES.max(blocks * MAX_WINDOW),
        });
        Scratch {
            window,
            buffers,
            expert_times: carver.array::<u64>(2 * widths.expert_layers),
            step: carver.array::<StepInfo>(1),
            rows: carver.array::<RowInfo>(rows),
            attention_partials: carver.array::<f32>(MAX_WINDOW * WINDOW_SPLITS * widths.attention_partials),
            scores: carver.array::<f32>(score_count),
            score_count,
            selected: carver.array::<u32>(rows * widths.selected),
            choices: carver.array::<u32>(rows * widths.used * if window { widths.expert_layers } else { 1 }),
            next_router: carver.array::<f32>(MAX_WINDOW * widths.experts),
            shares: carver.array::<f32>(rows * widths.used),
            jobs: if window {
                carver.array::<ExpertJob>(rows * widths.used)
            } else {
                carver.array::<TileJob>(widths.prompt_jobs(rows))
            },
            uses: carver.array::<u32>(widths.prompt_uses(rows)),
            work: carver.bytes(rows * widths.work + WORK_PADDING),
        }
    }
}
