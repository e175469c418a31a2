//! Launches of the tile kernels, which apply matrices to a prompt's rows.

use std::ops::Range;

use cuesta_formats::Format;
use cuesta_kernels::Kernel;
use cuesta_kernels::abi::{self, Activations, ExpertLayout, Matrix, TileArgs, TileJob, TileProduct, UseList};

use super::blocks::is_float;
use crate::command::Launch;

/// Rows and jobs in one launch, so that a slow card stays far under the time at which Windows resets its driver.
const MOST_TOKENS: usize = 8192;
pub const MOST_JOBS: usize = 1024;
/// The float kernel deals rows out in parts of this many.
const FLOAT_PART: u32 = abi::TILE_ROWS / 4;

pub fn tile_product(weights: Matrix, out: u64, scale: f32) -> TileProduct {
    TileProduct { weights, out, out_stride: weights.rows, scale, part_end: 0 }
}

/// What the matrices of one launch have in common: how their codes are scaled, or their float format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    InPairs,
    OneScale,
    WithOffset,
    TwoScales,
    Floats(u32),
}

impl Kind {
    fn of(matrix: &Matrix, as_floats: bool) -> Kind {
        use Format::*;
        let among = |formats: &[Format]| formats.iter().any(|format| format.id() == matrix.format);
        match matrix.format {
            format if as_floats || is_float(matrix) => Kind::Floats(format),
            format if format == abi::ALIGNED_Q3_K || among(&[Q2_0, Q3K]) => Kind::InPairs,
            format if format == abi::ALIGNED_Q6_K || among(&[Q6K, Iq2Xs, Iq2S, Iq1M]) => Kind::TwoScales,
            _ if among(&[Q4_1, Q5_1, Q2K, Q4K, Q5K]) => Kind::WithOffset,
            _ => Kind::OneScale,
        }
    }

    fn kernel(self, plain: bool) -> Kernel<TileArgs> {
        match self {
            Kind::Floats(_) if plain => abi::MULTIPLY_FLOAT_TILES_PLAIN,
            Kind::Floats(_) => abi::MULTIPLY_FLOAT_TILES,
            _ if plain => abi::MULTIPLY_CODE_TILES_PLAIN,
            Kind::InPairs => abi::MULTIPLY_TILES_IN_PAIRS,
            Kind::OneScale => abi::MULTIPLY_TILES_ONE_SCALE,
            Kind::WithOffset => abi::MULTIPLY_TILES_WITH_OFFSET,
            Kind::TwoScales => abi::MULTIPLY_TILES_TWO_SCALES,
        }
    }
}

/// Products that have one input.
#[derive(Clone, Copy)]
pub struct Tiles {
    args: TileArgs,
    plain: bool,
}

impl Tiles {
    /// `plain` ones use no matrix instructions.
    pub fn of(input: Activations, plain: bool) -> Tiles {
        let uses = UseList { listed: 0, first: 0, step: 1 };
        Tiles {
            args: TileArgs { input, uses, uses_per_input: 1, split_columns: input.width, ..Default::default() },
            plain,
        }
    }

    /// The input's values are f16, and even Q8_0 weights meet them as floats. Each run of `columns` has outputs of its
    /// own, `stride` floats after the last.
    pub fn in_splits_of_halves(mut self, columns: usize, stride: usize) -> Tiles {
        (self.args.half_input, self.args.split_columns, self.args.split_stride) = (1, columns as u32, stride as u64);
        self
    }

    fn with_uses(mut self, uses: UseList, uses_per_input: u32) -> Tiles {
        (self.args.uses, self.args.uses_per_input) = (uses, uses_per_input);
        self
    }

    /// For the first `tokens` uses.
    pub fn dense(mut self, tokens: usize, products: &[TileProduct]) -> Vec<Launch> {
        let (each, mut launches) = (tokens.div_ceil(tokens.div_ceil(MOST_TOKENS)), Vec::new());
        for first in (0..tokens).step_by(each) {
            self.args.tokens = each.min(tokens - first) as u32;
            launches.extend(self.launches(self.args.tokens.div_ceil(abi::TILE_TOKENS) as usize, products));
            self.args.uses.first += self.args.tokens * self.args.uses.step;
        }
        launches
    }

    fn listed(mut self, jobs: u64, count: usize, products: &[TileProduct]) -> Vec<Launch> {
        self.args.jobs = jobs;
        self.launches(count, products)
    }

    /// One for each kind of matrix.
    fn launches(&self, jobs: usize, products: &[TileProduct]) -> Vec<Launch> {
        let kind = |product: &TileProduct| Kind::of(&product.weights, self.args.half_input != 0);
        let mut products = products.to_vec();
        products.sort_by_key(kind);
        let launch = |products: &[TileProduct]| {
            let floats = matches!(kind(&products[0]), Kind::Floats(_));
            let (mut args, mut part_end) = (TileArgs { product_count: products.len() as u32, ..self.args }, 0);
            let part_rows = if floats { FLOAT_PART } else { abi::TILE_ROWS };
            for (slot, product) in args.products.iter_mut().zip(products) {
                part_end += product.weights.rows.div_ceil(part_rows);
                *slot = TileProduct { part_end, ..*product };
            }
            let kernel = kind(&products[0]).kernel(self.plain);
            let splits = products[0].weights.columns.div_ceil(args.split_columns);
            Launch::new(kernel, [(part_end * part_rows).div_ceil(abi::TILE_ROWS) as usize, jobs, splits as usize], args)
        };
        products.chunk_by(|one, next| kind(one) == kind(next)).map(launch).collect()
    }
}

/// A layer's experts in a prompt, whose jobs the host lists. A use is `token * (used + 1) + rank`.
pub struct PromptExperts {
    pub layer: usize,
    pub used: u32,
    pub plain: bool,
    /// The shared expert's layout and address.
    pub shared: Option<(ExpertLayout, u64)>,
    pub input: Activations,
    /// These four have a row for each use. A gate and an up may lie in the output's row, which is written after them.
    pub gate: u64,
    pub up: u64,
    pub hidden: Activations,
    pub outputs: u64,
    pub gate_stride: u32,
    /// The addresses of the two lists.
    pub jobs: u64,
    pub uses: u64,
}

impl PromptExperts {
    /// Runs some of the listed jobs, which between them have that range of the listed uses.
    pub fn routed(&self, layout: &ExpertLayout, jobs: Range<usize>, uses: Range<usize>) -> Vec<Launch> {
        let first_job = self.jobs + (jobs.start * size_of::<TileJob>()) as u64;
        let list = |first: usize| UseList { listed: self.uses + (first * size_of::<u32>()) as u64, first: 0, step: 0 };
        let multiply = |tiles: Tiles, products: &[TileProduct]| tiles.listed(first_job, jobs.len(), products);
        self.launches(layout, list(0), (list(uses.start), uses.len()), multiply)
    }

    /// Runs the shared expert, which needs no list.
    pub fn shared(&self, tokens: usize) -> Vec<Launch> {
        let Some((layout, address)) = self.shared else { return Vec::new() };
        let [gate, up, down] =
            [layout.gate, layout.up, layout.down].map(|matrix| Matrix { data: address + matrix.data, ..matrix });
        let uses = UseList { listed: 0, first: self.used, step: self.used + 1 };
        let multiply = |tiles: Tiles, products: &[TileProduct]| tiles.dense(tokens, products);
        self.launches(&ExpertLayout { gate, up, down }, uses, (uses, tokens), multiply)
    }

    fn launches(
        &self,
        layout: &ExpertLayout,
        uses: UseList,
        (activated, count): (UseList, usize),
        multiply: impl Fn(Tiles, &[TileProduct]) -> Vec<Launch>,
    ) -> Vec<Launch> {
        let hidden = |weights, out| TileProduct { out_stride: self.gate_stride, ..tile_product(weights, out, 1.0) };
        let activate = abi::ActivateArgs {
            link: Default::default(),
            uses: activated,
            gate: self.gate,
            up: self.up,
            hidden: if is_float(&layout.down) { Activations { codes: 0, ..self.hidden } } else { self.hidden },
            stride: self.gate_stride,
            columns: layout.gate.rows,
            count: count as u32,
        };
        let threads = count * layout.gate.rows.div_ceil(32) as usize * 4;
        let labelled = |launches: Vec<Launch>, label| launches.into_iter().map(move |launch| launch.labelled(label, 0));
        let first = Tiles::of(self.input, self.plain).with_uses(uses, self.used + 1);
        let second = Tiles::of(self.hidden, self.plain).with_uses(uses, 1);
        labelled(multiply(first, &[hidden(layout.gate, self.gate), hidden(layout.up, self.up)]), "expert_gate_up")
            .chain([Launch::new(abi::ACTIVATE_EXPERTS, [threads.div_ceil(256), 1, 1], activate)])
            .chain(labelled(multiply(second, &[tile_product(layout.down, self.outputs, 1.0)]), "expert_down"))
            .collect()
    }
}
