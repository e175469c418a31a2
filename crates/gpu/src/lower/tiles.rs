//! Launches of the tile kernel, which applies matrices to a prompt's rows.

use std::ops::Range;

use cuesta_kernels::abi::{self, Activations, ExpertLayout, Matrix, TileArgs, TileJob, TileProduct};

use super::blocks::is_float;
use crate::command::Launch;

pub fn tile_product(weights: Matrix, out: u64, scale: f32) -> TileProduct {
    TileProduct { weights, out, out_stride: weights.rows, scale, block_end: 0 }
}

fn tiles(mut args: TileArgs, products: &[TileProduct], jobs: usize) -> Launch {
    let mut block_end = 0;
    for (slot, product) in args.products.iter_mut().zip(products) {
        block_end += product.weights.rows.div_ceil(abi::TILE_ROWS);
        *slot = TileProduct { block_end, ..*product };
    }
    Launch::new(abi::MULTIPLY_TILES, [block_end as usize, jobs, 1], args)
}

pub fn dense_tiles(input: Activations, tokens: usize, products: &[TileProduct], as_floats: bool) -> Launch {
    let args =
        TileArgs { input, uses_per_input: 1, tokens: tokens as u32, as_floats: as_floats.into(), ..Default::default() };
    tiles(args, products, tokens.div_ceil(abi::TILE_TOKENS as usize))
}

/// A layer's experts in a prompt, whose jobs the host lists. A use is `token * (used + 1) + rank`.
pub struct PromptExperts {
    pub layer: usize,
    pub used: u32,
    /// The shared expert's layout and address.
    pub shared: Option<(ExpertLayout, u64)>,
    pub input: Activations,
    /// These three have a row for each use.
    pub gate: Activations,
    pub up: u64,
    pub outputs: u64,
    /// The addresses of the two lists.
    pub jobs: u64,
    pub uses: u64,
}

impl PromptExperts {
    /// Runs some of the listed jobs, which between them have that range of the listed uses.
    pub fn launches(&self, layout: &ExpertLayout, jobs: Range<usize>, uses: Range<usize>) -> [Launch; 3] {
        let first_job = self.jobs + (jobs.start * size_of::<TileJob>()) as u64;
        let args = |input, uses_per_input| TileArgs {
            input,
            jobs: first_job,
            uses: self.uses,
            uses_per_input,
            ..Default::default()
        };
        let hidden = |weights, out| TileProduct { out_stride: self.gate.width, ..tile_product(weights, out, 1.0) };
        let activate = abi::ActivateArgs {
            link: Default::default(),
            uses: self.uses + (uses.start * size_of::<u32>()) as u64,
            gate: if is_float(&layout.down) { Activations { codes: 0, ..self.gate } } else { self.gate },
            up: self.up,
            columns: layout.gate.rows,
        };
        [
            tiles(
                args(self.input, self.used + 1),
                &[hidden(layout.gate, self.gate.values), hidden(layout.up, self.up)],
                jobs.len(),
            ),
            Launch::new(abi::ACTIVATE_EXPERTS, [uses.len(), 1, 1], activate),
            tiles(args(self.gate, 1), &[tile_product(layout.down, self.outputs, 1.0)], jobs.len()),
        ]
    }
}
