//! Launches for dense matrices: plain products and hyper-connections.

use cuesta_kernels::abi;
use cuesta_model::{Buffer, HyperRead, MAX_WINDOW, Product, Weights};

use super::Lowering;
use crate::command::Launch;
use crate::scratch::hyper_partials;

/// Threads that keep a large card busy. It is a constant so that sums are taken in the same order on every card.
const BUSY_THREADS: usize = 64 << 10;

/// How many threads share a pair of rows: enough for a turn or five each, and more while the card would be idle.
pub fn lanes_for(weights: &Weights, matrices: usize, most: usize) -> usize {
    let loads = weights.columns / if weights.format.is_float() { 8 } else { 32 };
    let pairs = matrices * weights.rows.div_ceil(2);
    let mut lanes = 1;
    while lanes < most && (loads > 6 * lanes || (pairs * lanes < BUSY_THREADS / 2 && loads > 2 * lanes)) {
        lanes *= 2;
    }
    lanes
}

impl Lowering<'_> {
    pub(super) fn project(&mut self, input: Buffer, products: &[Product]) {
        let input = self.consume(input);
        for products in products.chunks(abi::MAX_PRODUCTS as usize) {
            let mut args = abi::ProjectArgs { input, tokens: self.rows as u32, ..Default::default() };
            let (threads, mut blocks) = (abi::PRODUCT_THREADS as usize, 0);
            for (slot, product) in args.products.iter_mut().zip(products) {
                let lanes = lanes_for(&product.weights, 1, threads);
                blocks += (product.weights.rows.div_ceil(2) * lanes).div_ceil(threads);
                *slot = abi::Product {
                    weights: self.target.layout.dense.matrix(&product.weights),
                    out: self.overwrite(product.out),
                    scale: product.scale,
                    lanes: lanes as u32,
                    block_end: blocks as u32,
                };
            }
            let kernel = if self.rows == 1 { abi::PROJECT_ONE } else { abi::PROJECT_WINDOW };
            let bytes = products.iter().map(|product| product.weights.byte_len()).sum();
            let launch = Launch::new(kernel, [blocks, self.rows.div_ceil(MAX_WINDOW), 1], args);
            self.push(launch.labelled(crate::profile::role(&products[0].weights.name), bytes));
        }
    }

    /// `write` is the update and gains of the write just before, which the same launches apply.
    pub(super) fn hyper_read(&mut self, read: &HyperRead, write: Option<(Buffer, Buffer)>) {
        let dense = &self.target.layout.dense;
        let (parts, partial_floats) = hyper_partials(read);
        let streams = read.streams.width / read.out.width;
        let args = abi::HyperArgs {
            streams: self.overwrite(read.streams),
            update: write.map_or(0, |write| self.values(write.0)),
            update_gains: write.map_or(0, |write| self.values(write.1)),
            norm: dense.address(&read.norm),
            down: dense.matrix(&read.down),
            inject: read.inject.as_ref().map(|inject| dense.matrix(&inject.0)).unwrap_or_default(),
            up: dense.matrix(&read.up),
            partials: self.scratch.hyper_partials,
            gains: read.inject.as_ref().map_or(0, |inject| self.overwrite(inject.1)),
            out: self.produce(read.out, true),
            stream_count: streams as u32,
            parts: parts as u32,
            partial_floats: partial_floats as u32,
            tokens: self.rows as u32,
            epsilon: self.target.program.epsilon,
        };
        let windows = self.rows.div_ceil(MAX_WINDOW);
        let bytes = |matrix: abi::Matrix| (matrix.rows * matrix.row_bytes) as usize;
        let grid = [partial_floats / abi::HYPER_DOWN_ROWS as usize, streams * parts, windows];
        self.push(
            Launch::new(abi::HYPER_DOWN, grid, args).labelled("hyper_down", bytes(args.down) + bytes(args.inject)),
        );
        let kernel = if self.rows == 1 { abi::HYPER_UP_ONE } else { abi::HYPER_UP_WINDOW };
        self.push(
            Launch::new(kernel, [read.out.width.div_ceil(32), windows, 1], args).labelled("hyper_up", bytes(args.up)),
        );
    }
}
