//! Cuts the rows of several matrices into one numbered list of tasks.

use std::ops::{Range, RangeInclusive};

use crate::kernel::MAX_TOKENS;

/// Weights in a task that is bound by memory. Smaller tasks cost more to start than they save; larger ones keep the
/// other threads waiting for the last for more than a microsecond or two.
const STREAMED_BYTES: RangeInclusive<usize> = 6 * 1024..=16 * 1024;
/// Tasks for each thread that make the shares even enough.
const TASKS_PER_THREAD: usize = 8;
/// Weights in a task with many tokens: they stay in the L2 cache, and repay loading each batch of activations.
const REUSED_BYTES: usize = 96 * 1024;

struct Cut {
    first_task: usize,
    rows: usize,
    task_rows: usize,
}

/// The rows of one task.
pub(crate) struct Tile {
    /// The matrix, counted in the order of [`Tiles::push`].
    pub matrix: usize,
    pub rows: Range<usize>,
    /// The row of this matrix at which the thread's share ends.
    pub stream_end: usize,
}

#[derive(Default)]
pub(crate) struct Tiles {
    cuts: Vec<Cut>,
    tasks: usize,
    streamed_bytes: usize,
}

impl Tiles {
    /// Starts a list for `threads` threads and about `bytes` bytes of weights in all.
    pub fn reset(&mut self, bytes: usize, threads: usize) {
        self.streamed_bytes =
            (bytes / threads / TASKS_PER_THREAD).clamp(*STREAMED_BYTES.start(), *STREAMED_BYTES.end());
        self.cuts.clear();
        self.tasks = 0;
    }

    /// Adds a matrix that `tokens` tokens are to be multiplied by.
    pub fn push(&mut self, rows: usize, row_bytes: usize, tokens: usize) {
        let bytes = if tokens <= MAX_TOKENS { self.streamed_bytes } else { REUSED_BYTES };
        let task_rows = 1 << (bytes / row_bytes).clamp(4, 128).ilog2();
        self.cuts.push(Cut { first_task: self.tasks, rows, task_rows });
        if tokens > 0 {
            self.tasks += rows.div_ceil(task_rows);
        }
    }

    pub fn tasks(&self) -> usize {
        self.tasks
    }

    /// The first task of a share, if it has any.
    pub fn first_of(&self, share: Range<usize>) -> Option<Tile> {
        (!share.is_empty()).then(|| self.get(share.start, share.end))
    }

    /// The rows of `task`, which is in a share that ends before task `share_end`.
    pub fn get(&self, task: usize, share_end: usize) -> Tile {
        let matrix = self.cuts.partition_point(|cut| cut.first_task <= task) - 1;
        let cut = &self.cuts[matrix];
        let row = |task: usize| ((task - cut.first_task) * cut.task_rows).min(cut.rows);
        Tile { matrix, rows: row(task)..row(task + 1), stream_end: row(share_end) }
    }
}
