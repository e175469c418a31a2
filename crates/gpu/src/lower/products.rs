//! Launches for dense matrices.

use cuesta_kernels::abi;
use cuesta_model::{Buffer, MAX_WINDOW, Product};

use super::Lowering;
use super::blocks::{lanes_for, staged_bytes, sums_bytes};
use super::tiles::tile_product;
use crate::command::Launch;
use crate::profile::role;

impl Lowering<'_> {
    pub(super) fn project(&mut self, input: Buffer, products: &[Product]) {
        let input = self.consume(input);
        for products in products.chunks(abi::MAX_PRODUCTS as usize) {
            self.multiply(input, self.rows, products, None);
        }
    }

    /// `listed` is the address and length of a list of the only rows to compute.
    pub(super) fn multiply(
        &mut self,
        input: abi::Activations,
        tokens: usize,
        products: &[Product],
        listed: Option<(u64, usize)>,
    ) {
        let layout = self.target.layout;
        if !self.window && tokens > 2 * MAX_WINDOW {
            let mut part = |product: &Product| {
                tile_product(layout.dense.matrix(&product.weights), self.overwrite(product.out), product.scale)
            };
            let parts: Vec<_> = products.iter().map(&mut part).collect();
            return self.push_all(self.tiles(input).dense(tokens, &parts), role(&products[0].weights.name));
        }
        let all_rows = products.iter().map(|product| product.weights.rows as u32).sum();
        let mut parts: Vec<_> =
            products.iter().map(|product| (&product.weights, self.overwrite(product.out), product.scale)).collect();
        if self.window && self.target.hints && products.len() < abi::MAX_PRODUCTS as usize {
            let next =
                products.iter().find_map(|product| layout.layers.next_router(self.expert_layer, &product.weights));
            parts.extend(next.map(|router| (router, self.scratch.next_router, 1.0)));
            self.foresaw |= next.is_some();
        }
        // Small matrices first: at the end, the card would wait for them alone.
        parts.sort_by_key(|(weights, ..)| weights.rows);

        let mut args = abi::ProjectArgs { input, tokens: tokens as u32, ..Default::default() };
        let (mut blocks, mut bytes, mut sums) = (0, 0, 0);
        for (slot, (weights, out, scale)) in args.products.iter_mut().zip(parts) {
            let (row_ids, rows) = listed.unwrap_or((0, weights.rows));
            let matrix = layout.dense.matrix(weights);
            let lanes = lanes_for(&matrix, all_rows, abi::PRODUCT_THREADS, 0);
            let block_rows = 2 * abi::PRODUCT_THREADS / lanes;
            blocks += rows.div_ceil(block_rows as usize);
            bytes += rows * weights.row_bytes();
            args.sums_offset = args.sums_offset.max(staged_bytes(&matrix, block_rows, listed.is_some()));
            sums = sums.max(sums_bytes(lanes, tokens));
            let weights = abi::Matrix { rows: rows as u32, ..matrix };
            *slot = abi::Product { weights, row_ids, out, scale, lanes, block_end: blocks as u32 };
        }
        let kernel = if tokens == 1 { abi::PROJECT_ONE } else { abi::PROJECT_WINDOW };
        let launch =
            Launch::new(kernel, [blocks, tokens.div_ceil(MAX_WINDOW), 1], args).with_shared(args.sums_offset + sums);
        self.push(launch.labelled(role(&products[0].weights.name), bytes));
    }
}
