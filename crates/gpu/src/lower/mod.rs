//! Turns a program's operations into the commands of one step of a given shape.

mod attention;
mod experts;
mod mixers;
mod products;

use cuesta_kernels::Kernel;
use cuesta_kernels::abi::{self, Activations};
use cuesta_model::{Buffer, Op, Program};

pub use self::experts::expert_launches;
use crate::command::{Command, Launch};
use crate::experts::{Addresses, Store};
use crate::layout::Layout;
use crate::scratch::Scratch;

/// All that a step's launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: usize,
    pub spans: usize,
    pub outputs: usize,
    /// No row is at or past this position.
    pub depth: usize,
}

/// What stays the same from step to step.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub program: &'a Program,
    pub layout: &'a Layout,
    pub store: &'a Store,
    pub mailbox: Addresses,
    pub patience_us: u32,
}

struct Lowering<'a> {
    target: Target<'a>,
    scratch: &'a Scratch,
    shape: Shape,
    window: bool,
    /// Rows that the next operation runs on.
    rows: usize,
    /// Whether each buffer's 8-bit twin matches its values.
    coded: Vec<bool>,
    expert_layer: usize,
    commands: Vec<Command>,
}

pub fn lower(target: Target<'_>, scratch: &Scratch, shape: Shape) -> Vec<Command> {
    let (program, rows) = (target.program, shape.rows);
    let coded = vec![false; program.buffers.len()];
    let window = scratch.window;
    let mut step = Lowering { target, scratch, shape, window, rows, coded, expert_layer: 0, commands: Vec::new() };
    let mut ops = program.ops.iter().zip(&target.layout.state.ops).peekable();
    while let Some((op, state)) = ops.next() {
        match op {
            Op::Copy { from, to } => step.copy(*from, *to),
            Op::Add { residual, update, scale } => step.add(*residual, *update, None, *scale),
            Op::Norm { input, weight, out } => {
                let (input, weight) = (step.values(*input), target.layout.dense.address(weight));
                let args = abi::NormArgs { input, weight, out: step.produce(*out, true), epsilon: program.epsilon };
                step.launch(abi::RMS_NORM, [1, step.rows, 1], args);
            }
            Op::Project { input, products } => step.project(*input, products),
            Op::HyperRead(read) => step.hyper_read(read, None),
            Op::HyperWrite { streams, update, gains } => match ops.peek() {
                Some((Op::HyperRead(read), _)) if read.streams == *streams && read.out != *update => {
                    step.hyper_read(read, Some((*update, *gains)));
                    ops.next();
                }
                _ => step.add(*streams, *update, Some(*gains), 0.0),
            },
            Op::NgramMix(mix) => step.ngram_mix(mix, state),
            Op::DeltaNet(net) => step.delta_net(net, state),
            Op::Attention(attention) => step.attention(attention, state),
            Op::Experts(experts) => step.experts(experts),
            Op::SelectOutputs { .. } if shape.outputs == 0 => break,
            Op::SelectOutputs { from, to } => {
                step.rows = shape.outputs;
                let (width, from, to) = (from.width, step.values(*from), step.overwrite(*to));
                let args = abi::GatherArgs { step: scratch.step, from, to, width: width as u32 };
                step.launch(abi::GATHER_OUTPUTS, step.row_grid(width), args);
            }
        }
    }
    step.commands
}

impl Lowering<'_> {
    fn push(&mut self, launch: Launch) {
        self.commands.push(Command::Launch(launch));
    }

    fn launch<A: Send + 'static>(&mut self, kernel: Kernel<A>, grid: [usize; 3], args: A) {
        self.push(Launch::new(kernel, grid, args));
    }

    /// A thread for each value of each row.
    fn row_grid(&self, width: usize) -> [usize; 3] {
        [width.div_ceil(256), self.rows, 1]
    }

    fn values(&self, buffer: Buffer) -> u64 {
        self.scratch.buffers[buffer.index].values
    }

    /// A buffer for a kernel that writes only its values.
    fn overwrite(&mut self, buffer: Buffer) -> u64 {
        self.produce(buffer, false).values
    }

    /// A buffer for a kernel that also writes its 8-bit twin, provided that its waves hold `whole_groups`.
    fn produce(&mut self, buffer: Buffer, whole_groups: bool) -> Activations {
        let activations = self.scratch.buffers[buffer.index];
        self.coded[buffer.index] = whole_groups;
        if whole_groups { activations } else { Activations { codes: 0, ..activations } }
    }

    /// A buffer for a product to read.
    fn consume(&mut self, buffer: Buffer) -> Activations {
        let activations = self.scratch.buffers[buffer.index];
        if activations.codes != 0 && !std::mem::replace(&mut self.coded[buffer.index], true) {
            self.launch(abi::QUANTIZE_ROWS, self.row_grid(buffer.width), abi::QuantizeArgs { buffer: activations });
        }
        activations
    }

    fn copy(&mut self, from: Buffer, to: Buffer) {
        let part = (self.values(from), self.overwrite(to), self.rows * to.width * size_of::<f32>());
        Launch::copies(&[part]).into_iter().for_each(|launch| self.push(launch));
    }

    fn add(&mut self, residual: Buffer, update: Buffer, gains: Option<Buffer>, scale: f32) {
        let args = abi::AddArgs {
            residual: self.overwrite(residual),
            update: self.values(update),
            gains: gains.map_or(0, |gains| self.values(gains)),
            scale,
            width: residual.width as u32,
            update_width: update.width as u32,
        };
        self.launch(abi::ADD_UPDATE, self.row_grid(residual.width), args);
    }
}
