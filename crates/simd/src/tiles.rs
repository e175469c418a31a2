//! Cuts the rows of several matrices into one numbered list of tasks.

use std::ops::Range;

use crate::kernel::MAX_TOKENS;

/// Weights in a task that is bound by memory: about a microsecond, the longest that threads then wait for the last.
const STREAMED_BYTES: usize = 16 * 1024;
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
}

impl Tiles {
    pub fn clear(&mut self) {
        self.cuts.clear();
        self.tasks = 0;
    }

    /// Adds a matrix that `tokens` tokens are to be multiplied by.
    pub fn push(&mut self, rows: usize, row_bytes: usize, tokens: usize) {
        let bytes = if tokens <= MAX_TOKENS { STREAMED_BYTES } else { REUSED_BYTES };
        let task_rows = 1 << (bytes / row_bytes).clamp(4, 128).ilog2();
        self.cuts.push(Cut { first_task: self.tasks, rows, task_rows });
        if tokens > 0 {
            self.tasks += rows.div_ceil(task_rows);
        }
    }

    pub fn tasks(&self) -> usize {
        self.tasks
    }

    /// The rows of `task`, which is in a share that ends before task `share_end`.
    pub fn get(&self, task: usize, share_end: usize) -> Tile {
        let matrix = self.cuts.partition_point(|cut| cut.first_task <= task) - 1;
        let cut = &self.cuts[matrix];
        let row = |task: usize| ((task - cut.first_task) * cut.task_rows).min(cut.rows);
        Tile { matrix, rows: row(task)..row(task + 1), stream_end: row(share_end) }
    }
}
