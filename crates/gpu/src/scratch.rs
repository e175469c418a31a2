//! The buffers of one step. None of them grows with the depth of the conversation.

use cuesta_kernels::abi::{self, Activations, ExpertJob, GroupScale, RowInfo, StepInfo};
use cuesta_model::{HyperRead, MAX_WINDOW, Op, Program};

use crate::carve::Carver;

/// Blocks of the attention kernel for one row of a window: a tile each for the 2,051 cells of sparse attention.
pub const WINDOW_SPLITS: usize = 66;
/// Room for indexer scores: a window of rows at a million tokens. A prompt's rows take turns in it.
const LEAST_SCORES: usize = MAX_WINDOW << 18;

/// The largest that any operation of a program needs of each buffer, for one row.
#[derive(Default)]
pub struct Widths {
    /// Whether some product needs each buffer's 8-bit twin.
    coded: Vec<bool>,
    hyper_partials: usize,
    attention_partials: usize,
    selected: usize,
    /// Zero if there is no indexer.
    block_tokens: usize,
    pub used: usize,
    pub experts: usize,
    pub expert_width: usize,
    hidden: usize,
    pub expert_layers: usize,
}

/// The parts that each stream of a read is cut into, and the floats that each part gives.
pub fn hyper_partials(read: &HyperRead) -> (usize, usize) {
    let inject = read.inject.as_ref().map_or(0, |inject| inject.0.rows);
    let floats = 2 + read.down.rows + inject.next_multiple_of(abi::HYPER_DOWN_ROWS as usize);
    (read.out.width.div_ceil(abi::HYPER_DOWN_COLUMNS as usize), floats)
}

impl Widths {
    pub fn of(program: &Program) -> Widths {
        let mut widths = Widths { coded: vec![false; program.buffers.len()], ..Widths::default() };
        let raise = |most: &mut usize, value: usize| *most = value.max(*most);
        for op in &program.ops {
            match op {
                Op::Project { input, products } => {
                    widths.coded[input.index] |= products.iter().any(|product| !product.weights.format.is_float());
                }
                Op::HyperRead(read) => {
                    let (parts, floats) = hyper_partials(read);
                    raise(&mut widths.hyper_partials, read.streams.width / read.out.width * parts * floats);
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
        widths
    }

    /// The most jobs that a layer of a prompt can have.
    pub fn prompt_jobs(&self, rows: usize) -> usize {
        self.experts + (rows * self.used).div_ceil(MAX_WINDOW)
    }
}

pub struct Scratch {
    /// Whether it serves windows rather than prompts.
    pub window: bool,
    pub step: u64,
    pub rows: u64,
    pub buffers: Vec<Activations>,
    pub hyper_partials: u64,
    pub attention_partials: u64,
    pub scores: u64,
    pub score_count: usize,
    pub selected: u64,
    /// A window keeps every layer's choices, for the cache's policy.
    pub choices: u64,
    pub shares: u64,
    pub jobs: u64,
    pub hidden: Activations,
    pub expert_outputs: u64,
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
        let uses = rows * (widths.used + 1);
        let hidden = activations(uses, widths.hidden, true);
        let score_count = context.checked_div(widths.block_tokens).map_or(0, |blocks| match blocks < 1 << 12 {
            true => blocks << 9,
            false => LEAST_SCORES.max(blocks * MAX_WINDOW),
        });
        Scratch {
            window,
            buffers,
            hidden,
            step: carver.array::<StepInfo>(1),
            rows: carver.array::<RowInfo>(rows),
            hyper_partials: carver.array::<f32>(rows * widths.hyper_partials),
            attention_partials: carver.array::<f32>(MAX_WINDOW * WINDOW_SPLITS * widths.attention_partials),
            scores: carver.array::<f32>(score_count),
            score_count,
            selected: carver.array::<u32>(rows * widths.selected),
            choices: carver.array::<u32>(rows * widths.used * if window { widths.expert_layers } else { 1 }),
            shares: carver.array::<f32>(rows * widths.used),
            jobs: carver.array::<ExpertJob>(if window { rows * widths.used } else { widths.prompt_jobs(rows) }),
            expert_outputs: carver.array::<f32>(uses * widths.expert_width),
        }
    }
}
