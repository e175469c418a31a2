//! The shape of each layer's experts. Outside the files an expert is one slab: gate, up, down.

use cuesta_experts::ExpertId;
use cuesta_kernels::abi::{self, ExpertLayout};
use cuesta_model::{ExpertWeights, Experts, Weights};

use crate::carve::Carver;

#[derive(Clone, Copy)]
pub struct Slab {
    pub layout: ExpertLayout,
    pub bytes: usize,
}

impl Slab {
    pub fn new(parts: [&Weights; 3]) -> Slab {
        let mut carver = Carver::new(0);
        let [gate, up, down] = parts.map(|part| abi::Matrix {
            data: carver.bytes(part.byte_len()),
            format: part.format.id(),
            rows: part.rows as u32,
            columns: part.columns as u32,
            row_bytes: part.row_bytes() as u32,
        });
        Slab { layout: ExpertLayout { gate, up, down }, bytes: carver.end() as usize }
    }

    pub fn offsets(&self) -> [usize; 3] {
        [self.layout.gate, self.layout.up, self.layout.down].map(|part| part.data as usize)
    }
}

#[derive(Clone)]
pub struct Layer {
    pub parts: [ExpertWeights; 3],
    pub slab: Slab,
    pub experts: usize,
    pub used: usize,
    pub width: usize,
    /// The id of its expert 0.
    pub first_id: usize,
    /// Where its slabs start among all layers'.
    pub offset: usize,
}

#[derive(Clone)]
pub struct Layers(pub Vec<Layer>);

impl Layers {
    pub fn new<'a>(ops: impl Iterator<Item = &'a Experts>) -> Layers {
        let mut layers = Layers(Vec::new());
        for op in ops {
            layers.0.push(Layer {
                parts: [op.gate.clone(), op.up.clone(), op.down.clone()],
                slab: Slab::new([&op.gate.first, &op.up.first, &op.down.first]),
                experts: op.router.width,
                used: op.used,
                width: op.out.width,
                first_id: layers.expert_count(),
                offset: layers.total_bytes(),
            });
        }
        layers
    }

    pub fn expert_count(&self) -> usize {
        self.0.last().map_or(0, |layer| layer.first_id + layer.experts)
    }

    pub fn total_bytes(&self) -> usize {
        self.0.last().map_or(0, |layer| layer.offset + layer.experts * layer.slab.bytes)
    }

    pub fn largest_bytes(&self) -> usize {
        self.0.iter().map(|layer| layer.slab.bytes).max().unwrap_or(0)
    }

    /// An expert's layer, and its number there.
    pub fn find(&self, id: ExpertId) -> (usize, usize) {
        let layer = self.0.partition_point(|layer| layer.first_id <= id as usize) - 1;
        (layer, id as usize - self.0[layer].first_id)
    }
}
