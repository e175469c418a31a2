//! Gated feed-forward experts, in one dispatch.
//!
//! All threads share the gate and up rows of all the experts, wait until the hidden rows are whole, and then share
//! the down rows. Each thread packs the hidden rows that it needs for itself, which costs less than a second wait.

use crate::activations::Inputs;
use crate::kernel::{Kernel, Token};
use crate::multiplier::{Step, ThreadScratch, whole_rows};
use crate::schedule::Schedule;
use crate::shared::SharedSlice;
use crate::tiles::{Tile, Tiles};
use crate::{Matrix, Multiplier, Pool, prefetch};

const GATE_AND_UP: usize = 0;
const DOWN: usize = 1;

/// One expert, `down · (silu(gate · input) ⊙ (up · input))`, and the tokens routed to it.
#[derive(Clone, Copy)]
pub struct ExpertJob<'a> {
    /// Hidden x width.
    pub gate: Matrix<'a>,
    /// Hidden x width.
    pub up: Matrix<'a>,
    /// Width x hidden.
    pub down: Matrix<'a>,
    /// The tokens to compute.
    pub uses: &'a [Use],
}

/// One token's visit to an expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Use {
    /// The row of the input to read.
    pub input_row: u32,
    /// The row of the output to overwrite; no two uses in a call may have the same.
    pub output_row: u32,
}

struct JobPlan {
    gate: Step,
    up: Step,
    down: Kernel,
    /// Where the job's hidden rows begin.
    first_hidden: usize,
}

/// The buffers of [`Multiplier::experts`].
#[derive(Default)]
pub(crate) struct ExpertPlan {
    jobs: Vec<JobPlan>,
    tiles: [Tiles; 2],
    hidden: Vec<f32>,
    rows_read: Vec<bool>,
    rows_written: Vec<bool>,
}

impl Multiplier {
    /// Computes every use of every job. `input` is tokens x width; each result replaces a row of `out`, unweighted,
    /// and the other rows are left alone.
    ///
    /// # Panics
    /// If the shapes disagree, a row is out of range, or two uses have the same output row.
    pub fn experts(&mut self, pool: &mut Pool, input: &[f32], jobs: &[ExpertJob<'_>], out: &mut [f32]) {
        let Some(width) = jobs.first().map(|job| job.gate.columns) else { return };
        self.begin(pool);
        self.plan_experts(jobs, width, whole_rows(input, width), out.len() / width);
        let plan = &mut self.expert_plan;
        self.inputs.fill(pool, input, width, |row| plan.rows_read[row]);

        let call = Call {
            jobs,
            plans: &plan.jobs,
            tiles: &plan.tiles,
            inputs: &self.inputs,
            hidden: SharedSlice::new(&mut plan.hidden),
            out: SharedSlice::new(out),
            scratch: SharedSlice::new(&mut self.scratch),
        };
        pool.share(call.tiles.each_ref().map(Tiles::tasks), &|schedule, thread| call.work(schedule, thread));
    }

    /// Checks the jobs, chooses their kernels and cuts them into tasks.
    fn plan_experts(&mut self, jobs: &[ExpertJob<'_>], width: usize, input_rows: usize, output_rows: usize) {
        let plan = &mut self.expert_plan;
        plan.jobs.clear();
        plan.tiles.iter_mut().for_each(Tiles::clear);
        for (marks, rows) in [(&mut plan.rows_read, input_rows), (&mut plan.rows_written, output_rows)] {
            marks.clear();
            marks.resize(rows, false);
        }
        let mut first_hidden = 0;
        for ExpertJob { gate, up, down, uses } in jobs {
            [gate, up, down].into_iter().for_each(Matrix::check);
            assert_eq!([gate.columns, up.columns, down.rows], [width; 3], "an expert's widths disagree");
            assert_eq!([up.rows, down.columns], [gate.rows; 2], "an expert's hidden widths disagree");
            let (gate_step, up_step) = (self.step(gate.format), self.step(up.format));
            let job = JobPlan { gate: gate_step, up: up_step, down: self.kernel(down.format), first_hidden };
            first_hidden += uses.len() * gate.rows;

            let plan = &mut self.expert_plan;
            plan.jobs.push(job);
            plan.tiles[GATE_AND_UP].push(gate.rows, gate.row_bytes() + up.row_bytes(), uses.len());
            plan.tiles[DOWN].push(down.rows, down.row_bytes(), uses.len());
            for &Use { input_row, output_row } in *uses {
                plan.rows_read[input_row as usize] = true;
                let taken = std::mem::replace(&mut plan.rows_written[output_row as usize], true);
                assert!(!taken, "two uses write output row {output_row}");
            }
        }
        if self.expert_plan.hidden.len() < first_hidden {
            self.expert_plan.hidden.resize(first_hidden, 0.0);
        }
    }
}

/// What the threads of one call share.
struct Call<'a> {
    jobs: &'a [ExpertJob<'a>],
    plans: &'a [JobPlan],
    tiles: &'a [Tiles; 2],
    inputs: &'a Inputs,
    hidden: SharedSlice<'a, f32>,
    out: SharedSlice<'a, f32>,
    scratch: SharedSlice<'a, ThreadScratch>,
}

impl Call<'_> {
    fn work(&self, schedule: &Schedule, thread: usize) {
        // SAFETY: each thread has its own element.
        let scratch = unsafe { &mut self.scratch.part(thread, 1)[0] };
        let prefetch_share = |phase: usize| {
            let share = schedule.share(phase, thread);
            if !share.is_empty() {
                self.prefetch(phase, &self.tiles[phase].get(share.start, share.end));
            }
        };

        prefetch_share(GATE_AND_UP);
        let gate_and_up = |task, share_end| self.gate_and_up(self.tiles[GATE_AND_UP].get(task, share_end), scratch);
        schedule.work(GATE_AND_UP, thread, gate_and_up, || prefetch_share(DOWN));
        if !schedule.wait(GATE_AND_UP) {
            return;
        }

        let mut packed_job = None;
        let down = |task, share_end| {
            let tile = self.tiles[DOWN].get(task, share_end);
            if packed_job.replace(tile.matrix) != Some(tile.matrix) {
                self.pack_hidden(tile.matrix, scratch);
            }
            self.down(tile, scratch);
        };
        schedule.work(DOWN, thread, down, || ());
    }

    fn prefetch(&self, phase: usize, tile: &Tile) {
        let job = &self.jobs[tile.matrix];
        let matrices: &[&Matrix<'_>] = if phase == DOWN { &[&job.down] } else { &[&job.gate, &job.up] };
        matrices.iter().for_each(|matrix| prefetch::first_rows(matrix, tile));
    }

    fn gate_and_up(&self, tile: Tile, scratch: &mut ThreadScratch) {
        let (job, plan) = (&self.jobs[tile.matrix], &self.plans[tile.matrix]);
        let (rows, uses) = (tile.rows.len(), job.uses.len());
        if scratch.gate_and_up.len() < 2 * uses * rows {
            scratch.gate_and_up.resize(2 * uses * rows, 0.0);
        }
        let (gates, ups) = scratch.gate_and_up[..2 * uses * rows].split_at_mut(uses * rows);
        for (matrix, step, out) in [(&job.gate, &plan.gate, gates.as_mut_ptr()), (&job.up, &plan.up, ups.as_mut_ptr())]
        {
            let packed = self.inputs.get(step.input);
            let token = |index: usize| Token {
                input: packed.row(job.uses[index].input_row as usize).as_ptr(),
                out: out.wrapping_add(index * rows),
            };
            // SAFETY: the plan checked the shapes, and the output is this thread's own, `rows` places a use.
            unsafe {
                step.kernel.multiply(matrix, tile.rows.clone(), tile.stream_end, uses, token, &mut scratch.staging)
            };
        }
        for (index, (gates, ups)) in gates.chunks_exact(rows).zip(ups.chunks_exact(rows)).enumerate() {
            // SAFETY: no other task has these rows of this job.
            let hidden = unsafe { self.hidden.part(plan.first_hidden + index * job.gate.rows + tile.rows.start, rows) };
            for (hidden, (gate, up)) in hidden.iter_mut().zip(gates.iter().zip(ups)) {
                *hidden = gate / (1.0 + (-gate).exp()) * up;
            }
        }
    }

    fn pack_hidden(&self, job: usize, scratch: &mut ThreadScratch) {
        let (job, plan) = (&self.jobs[job], &self.plans[job]);
        // SAFETY: every task that writes hidden rows has finished.
        let hidden = unsafe { self.hidden.read(plan.first_hidden, job.uses.len() * job.down.columns) };
        scratch.hidden.fill(plan.down.packing, hidden, job.down.columns);
    }

    fn down(&self, tile: Tile, scratch: &mut ThreadScratch) {
        let (job, plan) = (&self.jobs[tile.matrix], &self.plans[tile.matrix]);
        let ThreadScratch { hidden, staging, .. } = scratch;
        let (first_row, rows) = (tile.rows.start, tile.rows.len());
        let token = |index: usize| Token {
            input: hidden.row(index).as_ptr(),
            out: self.out.pointer(job.uses[index].output_row as usize * job.down.rows + first_row, rows),
        };
        // SAFETY: the plan checked the shapes and that output rows differ, and no other task has these rows.
        unsafe { plan.down.multiply(&job.down, tile.rows, tile.stream_end, job.uses.len(), token, staging) };
    }
}
