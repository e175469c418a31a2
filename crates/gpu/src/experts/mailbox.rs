//! The host's side of a decode batch's hand-off. The GPU posts a layer's choices and inputs and then a ticket; the host
//! computes the experts marked as its own, and answers with the same ticket.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use cuesta_driver::Device;
use cuesta_kernels::abi;
use cuesta_model::MAX_DECODE_ROWS;
use cuesta_simd::{Multiplier, Pool, Precision, Use};

use super::host::ROUND;
use super::layers::ExpertLayer;
use super::{HostExperts, Layers, MissSplitter};
use crate::error::{Error, Result};
use crate::pinned::Pinned;
use crate::scratch::Widths;

/// A ticket is the step's serial above this many bits of the layer.
const LAYER_BITS: u32 = 10;
const HINTS: usize = abi::MAX_HINTS as usize;

pub struct Mailbox {
    flags: Pinned<abi::Mailbox>,
    input: Pinned<f32>,
    outputs: Pinned<f32>,
    multiplier: Multiplier,
    answered: u32,
    /// The last layer that this step has answered for.
    passed: u32,
    chosen: Vec<(u32, Use)>,
    uses: Vec<Use>,
    experts: Vec<usize>,
    /// Why an expert of this step could not be read. The GPU was still answered, so its results are invalid.
    pub fault: Option<Error>,
    /// The hints that the pool is reading ahead.
    hinted: Vec<u32>,
    hints: Vec<u32>,
}

/// A point in a step that the GPU signals.
#[derive(Clone, Copy)]
pub enum Milestone {
    /// No later kernel reads an expert, and the host has the choices.
    Routed,
    Finished,
}

impl Milestone {
    pub fn offset(self) -> usize {
        match self {
            Milestone::Routed => std::mem::offset_of!(abi::Mailbox, routed),
            Milestone::Finished => std::mem::offset_of!(abi::Mailbox, finished),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Addresses {
    pub flags: u64,
    pub passed: u64,
    pub input: u64,
    pub outputs: u64,
}

impl Mailbox {
    pub fn new(device: &Device, widths: &Widths) -> Result<Mailbox> {
        Ok(Mailbox {
            flags: Pinned::new(device, 1)?,
            input: Pinned::new(device, MAX_DECODE_ROWS * widths.expert_width)?,
            outputs: Pinned::new(device, MAX_DECODE_ROWS * widths.used * widths.expert_width)?,
            multiplier: Multiplier::new(Precision::Tuned),
            answered: 0,
            passed: 0,
            chosen: Vec::new(),
            uses: Vec::new(),
            experts: Vec::new(),
            fault: None,
            hinted: Vec::new(),
            hints: Vec::new(),
        })
    }

    pub fn addresses(&self) -> Addresses {
        let flags = self.flags.address(0);
        let passed = flags + std::mem::offset_of!(abi::Mailbox, passed) as u64;
        Addresses { flags, passed, input: self.input.address(0), outputs: self.outputs.address(0) }
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers pass the offset of a u32 in the mailbox, which lives as long as `self`, and the host only
        // ever touches it through atomics.
        unsafe { AtomicU32::from_ptr(self.flags.pointer().byte_add(offset).cast()) }
    }

    /// The layers whose experts step `serial` has done with. It only paces uploads, so it orders nothing.
    pub fn layers_passed(&self, serial: u32) -> usize {
        let ticket = self.word(std::mem::offset_of!(abi::Mailbox, passed)).load(Ordering::Relaxed);
        if ticket >> LAYER_BITS == serial { (ticket % (1 << LAYER_BITS)) as usize + 1 } else { 0 }
    }

    /// If step `serial` has come so far, whether one of its waits timed out.
    pub fn reached(&self, milestone: Milestone, serial: u32) -> Option<bool> {
        let at = milestone.offset();
        (self.word(at).load(Ordering::Acquire) == serial).then(|| self.word(at + 4).load(Ordering::Relaxed) != 0)
    }

    /// Forgets a request that the GPU stopped waiting for.
    pub fn discard_request(&mut self) {
        self.answered = self.word(std::mem::offset_of!(abi::Mailbox, request)).load(Ordering::Acquire);
    }

    /// Forgets the hints of the last step.
    pub fn clear_hints(&mut self) {
        (0..MAX_DECODE_ROWS * HINTS).for_each(|index| self.hint(index).store(0, Ordering::Relaxed));
        self.hinted.clear();
        self.passed = 0;
    }

    fn hint(&self, index: usize) -> &AtomicU32 {
        self.word(std::mem::offset_of!(abi::Mailbox, hints) + 4 * index)
    }

    /// Has the pool read the latest layer's hinted experts, if they are new or a job has interrupted it.
    pub fn follow_hints(&mut self, host: &HostExperts, pool: &mut Pool, tokens: usize) {
        let layer = (0..tokens).map(|token| self.hint(token * HINTS).load(Ordering::Relaxed) >> 16).max().unwrap_or(0);
        self.hints.clear();
        for index in (0..HINTS).flat_map(|rank| (0..tokens).map(move |token| token * HINTS + rank)) {
            let hint = self.hint(index).load(Ordering::Relaxed);
            if layer > self.passed && hint >> 16 == layer && !self.hints.contains(&hint) {
                self.hints.push(hint);
            }
        }
        if self.hints != self.hinted && !self.hints.is_empty() {
            std::mem::swap(&mut self.hints, &mut self.hinted);
            let held = self.hinted.iter().filter_map(|hint| host.matrices(layer as usize, *hint as usize & 0xffff));
            pool.read_ahead(held.flatten());
        }
    }

    /// The ticket and the layer of the GPU's request, if there is a new one. It lists the experts and their uses.
    fn read_request(&mut self, layers: &Layers, tokens: usize) -> Option<(u32, usize)> {
        let ticket = self.word(std::mem::offset_of!(abi::Mailbox, request)).load(Ordering::Acquire);
        if ticket == self.answered {
            return None;
        }
        let layer = (ticket % (1 << LAYER_BITS)) as usize;
        let used = layers.0[layer].used;
        self.chosen.clear();
        for index in 0..tokens * used {
            let choice = self.word(std::mem::offset_of!(abi::Mailbox, choices) + 4 * index).load(Ordering::Relaxed);
            if choice >> 16 == abi::PLACE_HOST {
                self.chosen.push((choice & 0xffff, Use { input_row: (index / used) as u32, output_row: index as u32 }));
            }
        }
        self.chosen.sort_unstable_by_key(|(expert, _)| *expert);
        self.uses.clear();
        self.uses.extend(self.chosen.iter().map(|(_, one)| *one));
        self.experts.clear();
        self.experts.extend(self.chosen.chunk_by(|x, y| x.0 == y.0).map(|run| run[0].0 as usize));
        self.answered = ticket;
        Some((ticket, layer))
    }

    /// The layer and the experts of a new request, which is left without an answer.
    pub fn take_request(&mut self, layers: &Layers, tokens: usize) -> Option<(usize, &[usize])> {
        self.read_request(layers, tokens).map(|(_, layer)| (layer, &self.experts[..]))
    }

    /// Answers the GPU's request, and says whether there was a new one.
    pub fn serve(
        &mut self,
        host: &mut HostExperts,
        pool: &mut Pool,
        splitter: &mut MissSplitter,
        tokens: usize,
    ) -> bool {
        let Some((ticket, layer)) = self.read_request(&host.layers, tokens) else { return false };
        let ExpertLayer { used, width, first_id, .. } = host.layers.0[layer];
        let (began, mut runs) = (Instant::now(), self.chosen.chunk_by(|x, y| x.0 == y.0));
        let mut uses = &self.uses[..];
        let all_in_ram = self.experts.iter().all(|&expert| host.directory.in_ram((first_id + expert) as u32).is_some());
        for round in self.experts.chunks(if all_in_ram { usize::MAX } else { ROUND }) {
            self.fault = self.fault.take().or_else(|| host.bring(layer, round).err());
            if self.fault.is_some() {
                break;
            }
            let jobs = round.iter().zip(&mut runs).map(|(&expert, run)| {
                let own;
                (own, uses) = uses.split_at(run.len());
                host.job(layer, expert, own).expect("the expert was brought")
            });
            let jobs: Vec<_> = jobs.collect();
            let outputs = &mut self.outputs.items_mut()[..tokens * used * width];
            self.multiplier.experts(pool, &self.input.items()[..tokens * width], &jobs, outputs);
        }
        self.word(std::mem::offset_of!(abi::Mailbox, reply)).store(ticket, Ordering::Release);
        self.passed = layer as u32;
        self.hinted.clear();
        // The disk's time says nothing of the CPU's.
        if all_in_ram {
            splitter.observe_cpu(layer, self.experts.len(), began.elapsed().as_nanos() as u64);
        }
        true
    }
}
