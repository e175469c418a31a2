//! Gated feed-forward experts, in one dispatch.
//!
//! A GPU waits for this call, so it is built for latency. The workers are started first, and fetch their
//! weights while the input is packed. All threads then share the gate and up rows of all the experts, fetch their down
//! rows until the hidden rows are whole, and share those. Each thread packs the hidden rows that it needs for itself,
//! which costs less than another wait.

use crate::activations::{InputLine, Packer, grow};
use crate::kernel::{MAX_TOKENS, RowKernel, TokenActivations};
use crate::multiplier::{MatmulPlan, ThreadScratch, whole_rows};
use crate::prefetch::{self, Upcoming};
use crate::schedule::{Schedule, TileTask};
use crate::shared::SharedSlice;
use crate::tiles::{Tile, Tiles};
use crate::{Matrix, Multiplier, Pool};

const PACK: usize = 0;
const GATE_AND_UP: usize = 1;
const DOWN: usize = 2;
/// Bytes of a matrix that a waiting thread prefetches between two looks at the others.
const IDLE_FETCH_BYTES: usize = 1024;
/// Up to this many uses, every thread has a part of every expert, as [`Pool::read_ahead`] expects. With more, packing
/// every hidden row on every thread would cost more than reading ahead can save.
const STRIPED_USES: usize = 24;

/// One expert, `down · (silu(gate · input) ⊙ (up · input))`, and the tokens routed to it.
#[derive(Clone, Copy)]
pub struct ExpertJob<'a> {
    /// Hidden x width.
    pub gate: Matrix<'a>,
    /// Hidden x width.
    pub up: Matrix<'a>,
    /// Width x hidden.
    pub down: Matrix<'a>,
    /// Factors on the gate, up and down matrices.
    pub scales: [f32; 3],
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
    gate: MatmulPlan,
    up: MatmulPlan,
    down: RowKernel,
    /// Where the job's hidden rows begin.
    first_hidden: usize,
}

/// The buffers of [`Multiplier::experts`].
#[derive(Default)]
pub(crate) struct ExpertPlan {
    jobs: Vec<JobPlan>,
    gate_tiles: Tiles,
    down_tiles: Tiles,
    hidden: Vec<InputLine>,
    /// Each input row in use, once.
    rows_to_pack: Vec<u32>,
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
        let call = ExpertCall {
            jobs,
            plans: &plan.jobs,
            rows_to_pack: &plan.rows_to_pack,
            gate_tiles: &plan.gate_tiles,
            down_tiles: &plan.down_tiles,
            inputs: self.inputs.packer(input, width),
            hidden: SharedSlice::new(bytemuck::cast_slice_mut(&mut plan.hidden)),
            out: SharedSlice::new(out),
            scratch: SharedSlice::new(&mut self.scratch),
        };
        let tasks = [call.rows_to_pack.len(), call.gate_tiles.tasks(), call.down_tiles.tasks()];
        pool.share(tasks, move |schedule, thread| call.work(schedule, thread));
    }

    fn choose_expert_kernels(&mut self, jobs: &[ExpertJob<'_>]) {
        self.expert_plan.jobs.clear();
        let mut first_hidden = 0;
        for job in jobs {
            let (gate, up, down) = (self.step(job.gate.format), self.step(job.up.format), self.kernel(job.down.format));
            self.expert_plan.jobs.push(JobPlan { gate, up, down, first_hidden });
            first_hidden += job.uses.len() * job.gate.rows;
        }
        grow(&mut self.expert_plan.hidden, first_hidden.div_ceil(InputLine::FLOATS));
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
        self.rows_to_pack.clear();
        for &Use { input_row, output_row } in jobs.iter().flat_map(|job| job.uses) {
            if !std::mem::replace(&mut self.rows_read[input_row as usize], true) {
                self.rows_to_pack.push(input_row);
            }
            let taken = std::mem::replace(&mut self.rows_written[output_row as usize], true);
            assert!(!taken, "two uses write output row {output_row}");
        }
    }

    fn cut(&mut self, jobs: &[ExpertJob<'_>], threads: usize) {
        let stripes = if jobs.iter().map(|job| job.uses.len()).sum::<usize>() <= STRIPED_USES { threads } else { 1 };
        self.gate_tiles.reset(jobs.iter().map(|job| job.gate.size() + job.up.size()).sum(), threads, stripes);
        self.down_tiles.reset(jobs.iter().map(|job| job.down.size()).sum(), threads, stripes);
        for ExpertJob { gate, up, down, uses, .. } in jobs {
            self.gate_tiles.push(gate.rows, gate.row_bytes() + up.row_bytes(), uses.len());
            self.down_tiles.push(down.rows, down.row_bytes(), uses.len());
        }
    }
}

/// What the threads of one call share, clear of the cache lines that the caller's stack keeps changing.
#[repr(align(128))]
struct ExpertCall<'a> {
    jobs: &'a [ExpertJob<'a>],
    plans: &'a [JobPlan],
    rows_to_pack: &'a [u32],
    gate_tiles: &'a Tiles,
    down_tiles: &'a Tiles,
    inputs: Packer<'a>,
    hidden: SharedSlice<'a, f32>,
    out: SharedSlice<'a, f32>,
    scratch: SharedSlice<'a, ThreadScratch>,
}

impl ExpertCall<'_> {
    fn work(&self, schedule: &Schedule, thread: usize) {
        // SAFETY: each thread has its own element.
        let scratch = unsafe { &mut self.scratch.part(thread, 1)[0] };
        if self.pack_inputs(schedule, thread) && self.make_hidden_rows(schedule, thread, scratch) {
            let mut packed_job = None;
            schedule.work(DOWN, thread, |task| {
                let tile = self.down_tiles.get(task);
                self.start_down(&tile);
                self.down_tiles.next_stream(task, &tile).inspect(|next| self.start_down(next));
                if tile.rows.is_empty() {
                    return;
                }
                if packed_job.replace(tile.matrix) != Some(tile.matrix) {
                    self.pack_hidden(tile.matrix, scratch);
                }
                self.down(tile, scratch);
            });
        }
    }

    /// False if a task panicked.
    fn pack_inputs(&self, schedule: &Schedule, thread: usize) -> bool {
        // SAFETY: each row is listed once, and none is read before the wait below.
        let pack = |task: TileTask| unsafe { self.inputs.pack(self.rows_to_pack[task.number] as usize) };
        schedule.own(PACK, thread, pack);
        // A few rows are not worth every thread's look at every other's share.
        if thread == 0 || schedule.share(PACK, thread).len() > 1 {
            schedule.help(PACK, thread, pack);
        }
        let mut upcoming =
            self.gate_tiles.first_of(schedule.share(GATE_AND_UP, thread)).map_or_else(Default::default, |tile| {
                let job = &self.jobs[tile.matrix];
                [Upcoming::new(&job.gate, &tile), Upcoming::new(&job.up, &tile)]
            });
        schedule.wait(PACK, || upcoming.iter_mut().for_each(|rows| rows.fetch(IDLE_FETCH_BYTES)))
    }

    /// False if a task panicked.
    fn make_hidden_rows(&self, schedule: &Schedule, thread: usize, scratch: &mut ThreadScratch) -> bool {
        let first_down = self.down_tiles.first_of(schedule.share(DOWN, thread));
        let mut down_rows =
            first_down.map(|tile| Upcoming::new(&self.jobs[tile.matrix].down, &tile)).unwrap_or_default();
        schedule.work(GATE_AND_UP, thread, |task| {
            let tile = self.gate_tiles.get(task);
            self.start_gate_and_up(&tile);
            // The kernels of a stream's last task have nothing left to prefetch.
            self.gate_tiles.next_stream(task, &tile).inspect(|next| self.start_gate_and_up(next));
            if task.number + 1 == task.run_end {
                down_rows.fetch(prefetch::DISTANCE);
            }
            if !tile.rows.is_empty() {
                self.gate_and_up(tile, scratch);
            }
        });
        schedule.wait(GATE_AND_UP, || down_rows.fetch(IDLE_FETCH_BYTES))
    }

    /// Prefetches the inputs and the first weights, unless the task before has.
    fn start_gate_and_up(&self, tile: &Tile) {
        if tile.begins_stream {
            let job = &self.jobs[tile.matrix];
            for visit in job.uses.iter().take(MAX_TOKENS) {
                let input = self.inputs.row(self.plans[tile.matrix].gate.input, visit.input_row as usize);
                prefetch::span(input.cast(), input.len() * size_of::<InputLine>());
            }
            [&job.gate, &job.up].into_iter().for_each(|matrix| prefetch::start_of(matrix, tile));
        }
    }

    fn start_down(&self, tile: &Tile) {
        if tile.begins_stream {
            let job = &self.jobs[tile.matrix];
            let values = job.uses.len().min(MAX_TOKENS) * job.down.columns;
            prefetch::span(self.hidden.pointer(self.plans[tile.matrix].first_hidden, values).cast(), 4 * values);
            prefetch::start_of(&job.down, tile);
        }
    }

    fn gate_and_up(&self, tile: Tile, scratch: &mut ThreadScratch) {
        let (job, plan) = (&self.jobs[tile.matrix], &self.plans[tile.matrix]);
        let (rows, uses) = (tile.rows.len(), job.uses.len());
        grow(&mut scratch.ups, (uses * rows).div_ceil(InputLine::FLOATS));
        let ups: &mut [f32] = bytemuck::cast_slice_mut(&mut scratch.ups);

        // The gate goes straight to the hidden rows, whose cache lines then have time to arrive from other cores.
        let first_hidden = plan.first_hidden + tile.rows.start;
        let gates = self.hidden.pointer(first_hidden, (uses - 1) * job.gate.rows + rows);
        for (matrix, step, out, out_stride) in
            [(&job.gate, &plan.gate, gates, job.gate.rows), (&job.up, &plan.up, ups.as_mut_ptr(), rows)]
        {
            let token = |index: usize| TokenActivations {
                input: self.inputs.row(step.input, job.uses[index].input_row as usize).cast(),
                out: out.wrapping_add(index * out_stride),
            };
            // SAFETY: the shapes were checked, and no other task has these rows of this job.
            unsafe {
                step.kernel.multiply(matrix, tile.rows.clone(), tile.stream_end, uses, token, &mut scratch.staging)
            };
        }
        // The down matrix is linear, so its factor may go on its input.
        let (gate_scale, up_scale) = (job.scales[0], job.scales[1] * job.scales[2]);
        for (index, ups) in ups.chunks_exact(rows).take(uses).enumerate() {
            // SAFETY: as above.
            let hidden = unsafe { self.hidden.part(first_hidden + index * job.gate.rows, rows) };
            for (gate, up) in hidden.iter_mut().zip(ups) {
                let scaled = *gate * gate_scale;
                *gate = scaled / (1.0 + (-scaled).exp()) * (up * up_scale);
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
        let token = |index: usize| TokenActivations {
            input: hidden.row(index).as_ptr(),
            out: self.out.pointer(job.uses[index].output_row as usize * job.down.rows + first_row, rows),
        };
        // This task's results, and the next one's.
        let written = (2 * rows).min(tile.stream_end - first_row);
        (0..job.uses.len().min(MAX_TOKENS)).for_each(|index| prefetch::for_writing(token(index).out, written));
        // SAFETY: the shapes were checked, output rows differ, and no other task has these rows.
        unsafe { plan.down.multiply(&job.down, tile.rows, tile.stream_end, job.uses.len(), token, staging) };
    }
}
