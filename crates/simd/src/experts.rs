//! Gated feed-forward experts, in one dispatch.
//!
//! All threads share the gate and up rows of all the experts, wait until the hidden rows are whole, and then share
//! the down rows. Each thread packs the hidden rows that it needs for itself, which costs less than a second wait.

use crate::activations::{Inputs, Line};
use crate::kernel::{Kernel, Token};
use crate::multiplier::{Step, ThreadScratch, whole_rows};
use crate::prefetch::{self, Upcoming};
use crate::schedule::Schedule;
use crate::shared::SharedSlice;
use crate::tiles::{Tile, Tiles};
use crate::{Matrix, Multiplier, Pool};

const GATE_AND_UP: usize = 0;
const DOWN: usize = 1;
/// Bytes of its down rows that a waiting thread prefetches between two looks at the others.
const IDLE_FETCH_BYTES: usize = 1024;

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
        check_shapes(jobs, width);
        self.expert_plan.mark_rows(jobs, whole_rows(input, width), out.len() / width);
        self.choose_expert_kernels(jobs);
        self.expert_plan.cut(jobs, pool.threads());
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

    fn choose_expert_kernels(&mut self, jobs: &[ExpertJob<'_>]) {
        self.expert_plan.jobs.clear();
        let mut first_hidden = 0;
        for job in jobs {
            let (gate, up, down) = (self.step(job.gate.format), self.step(job.up.format), self.kernel(job.down.format));
            self.expert_plan.jobs.push(JobPlan { gate, up, down, first_hidden });
            first_hidden += job.uses.len() * job.gate.rows;
        }
        if self.expert_plan.hidden.len() < first_hidden {
            self.expert_plan.hidden.resize(first_hidden, 0.0);
        }
    }
}

fn check_shapes(jobs: &[ExpertJob<'_>], width: usize) {
    for ExpertJob { gate, up, down, .. } in jobs {
        [gate, up, down].into_iter().for_each(Matrix::check);
        assert_eq!([gate.columns, up.columns, down.rows], [width; 3], "an expert's widths disagree");
        assert_eq!([up.rows, down.columns], [gate.rows; 2], "an expert's hidden widths disagree");
    }
}

impl ExpertPlan {
    /// Notes the input rows to pack, and checks that no two tasks will write the same output.
    fn mark_rows(&mut self, jobs: &[ExpertJob<'_>], input_rows: usize, output_rows: usize) {
        for (marks, rows) in [(&mut self.rows_read, input_rows), (&mut self.rows_written, output_rows)] {
            marks.clear();
            marks.resize(rows, false);
        }
        for &Use { input_row, output_row } in jobs.iter().flat_map(|job| job.uses) {
            self.rows_read[input_row as usize] = true;
            let taken = std::mem::replace(&mut self.rows_written[output_row as usize], true);
            assert!(!taken, "two uses write output row {output_row}");
        }
    }

    fn cut(&mut self, jobs: &[ExpertJob<'_>], threads: usize) {
        self.tiles[GATE_AND_UP].reset(jobs.iter().map(|job| job.gate.size() + job.up.size()).sum(), threads);
        self.tiles[DOWN].reset(jobs.iter().map(|job| job.down.size()).sum(), threads);
        for ExpertJob { gate, up, down, uses } in jobs {
            self.tiles[GATE_AND_UP].push(gate.rows, gate.row_bytes() + up.row_bytes(), uses.len());
            self.tiles[DOWN].push(down.rows, down.row_bytes(), uses.len());
        }
    }
}

/// What the threads of one call share, clear of the cache lines that the caller's stack keeps changing.
#[repr(align(128))]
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
        let first_tile = |phase: usize| self.tiles[phase].first_of(schedule.share(phase, thread));

        if let Some(tile) = first_tile(GATE_AND_UP) {
            let job = &self.jobs[tile.matrix];
            Upcoming::new(&job.gate, &tile).fetch(prefetch::DISTANCE);
            Upcoming::new(&job.up, &tile).fetch(prefetch::DISTANCE);
        }
        let mut down_rows =
            first_tile(DOWN).map(|tile| Upcoming::new(&self.jobs[tile.matrix].down, &tile)).unwrap_or_default();
        let gate_and_up = |task, share_end| self.gate_and_up(self.tiles[GATE_AND_UP].get(task, share_end), scratch);
        schedule.work(GATE_AND_UP, thread, gate_and_up, || down_rows.fetch(prefetch::DISTANCE));
        if !schedule.wait(GATE_AND_UP, || down_rows.fetch(IDLE_FETCH_BYTES)) {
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

    fn gate_and_up(&self, tile: Tile, scratch: &mut ThreadScratch) {
        let (job, plan) = (&self.jobs[tile.matrix], &self.plans[tile.matrix]);
        let (rows, uses) = (tile.rows.len(), job.uses.len());
        let lines = (uses * rows).div_ceil(Line::FLOATS);
        if scratch.ups.len() < lines {
            scratch.ups.resize(lines, Line::default());
        }
        let ups: &mut [f32] = bytemuck::cast_slice_mut(&mut scratch.ups);

        // The gate goes straight to the hidden rows, whose cache lines then have time to arrive from other cores.
        let first_hidden = plan.first_hidden + tile.rows.start;
        let gates = self.hidden.pointer(first_hidden, (uses - 1) * job.gate.rows + rows);
        for (matrix, step, out, out_stride) in
            [(&job.gate, &plan.gate, gates, job.gate.rows), (&job.up, &plan.up, ups.as_mut_ptr(), rows)]
        {
            let packed = self.inputs.get(step.input);
            let token = |index: usize| Token {
                input: packed.row(job.uses[index].input_row as usize).as_ptr(),
                out: out.wrapping_add(index * out_stride),
            };
            // SAFETY: the shapes were checked, and no other task has these rows of this job.
            unsafe {
                step.kernel.multiply(matrix, tile.rows.clone(), tile.stream_end, uses, token, &mut scratch.staging)
            };
        }
        for (index, ups) in ups.chunks_exact(rows).take(uses).enumerate() {
            // SAFETY: as above.
            let hidden = unsafe { self.hidden.part(first_hidden + index * job.gate.rows, rows) };
            for (gate, up) in hidden.iter_mut().zip(ups) {
                *gate = *gate / (1.0 + (-*gate).exp()) * up;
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
        // SAFETY: the shapes were checked, output rows differ, and no other task has these rows.
        unsafe { plan.down.multiply(&job.down, tile.rows, tile.stream_end, job.uses.len(), token, staging) };
    }
}
