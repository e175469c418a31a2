//! Splits an output between threads.

use cuesta_simd::Pool;

/// Work of fewer values than this is done faster than it can be handed to another thread.
const TASK_VALUES: usize = 8192;

pub(crate) struct Workers {
    pub pool: Pool,
}

/// The start of a slice whose chunks go to different threads.
struct Chunks<T>(*mut T);

// SAFETY: each chunk is handed to one task, as if it had been sent.
unsafe impl<T: Send> Sync for Chunks<T> {}

impl<T> Chunks<T> {
    fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

impl Workers {
    /// Calls `work(index, chunk)` for each chunk of `size` values of `out`, for work that is about one pass over it.
    pub fn light<T: Send>(&mut self, out: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let group = TASK_VALUES.div_ceil(size);
        self.heavy(out, group * size, |task, chunks| {
            chunks.chunks_mut(size).enumerate().for_each(|(index, chunk)| work(task * group + index, chunk));
        });
    }

    /// The same, for work that deserves a task for each chunk. The last chunk may be short.
    pub fn heavy<T: Send>(&mut self, out: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        self.paired((out, size), (&mut [(); 0], 0), |index, chunk, _| work(index, chunk));
    }

    /// Calls `work` with each chunk of the first slice, and the chunk of the second that has the same index.
    pub fn paired<A: Send, B: Send>(
        &mut self,
        (first, first_size): (&mut [A], usize),
        (second, second_size): (&mut [B], usize),
        work: impl Fn(usize, &mut [A], &mut [B]) + Sync,
    ) {
        let (length, tasks) = (first.len(), first.len().div_ceil(first_size));
        assert!(second.len() >= tasks * second_size);
        let (first, second) = (Chunks(first.as_mut_ptr()), Chunks(second.as_mut_ptr()));
        self.pool.for_each(tasks, &|task| {
            let start = task * first_size;
            // SAFETY: the pool runs each task once, and chunks lie inside their slice and do not overlap.
            let first = unsafe { std::slice::from_raw_parts_mut(first.at(start), first_size.min(length - start)) };
            // SAFETY: as above.
            let second = unsafe { std::slice::from_raw_parts_mut(second.at(task * second_size), second_size) };
            work(task, first, second);
        });
    }
}
