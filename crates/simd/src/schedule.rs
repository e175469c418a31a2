//! Hands numbered tasks to threads.
//!
//! Each thread owns a contiguous share, so it reads memory in one stream and its counter stays in its own cache.
//! A thread that runs out takes tasks from the others, so a slow, late or absent thread holds nobody up for longer
//! than one task.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::backoff::Backoff;

/// Lists of tasks in one schedule.
const PHASES: usize = 2;

/// One thread's counters, clear of the lines that the CPU fetches along with its neighbours'.
#[derive(Default)]
#[repr(align(128))]
struct Counters {
    /// Tasks taken from this thread's share, by anyone.
    taken: [AtomicUsize; PHASES],
    /// Tasks that this thread finished, from any share.
    finished: [AtomicUsize; PHASES],
}

pub(crate) struct Schedule {
    counters: Box<[Counters]>,
    tasks: [usize; PHASES],
    patience: Duration,
    failed: AtomicBool,
}

impl Schedule {
    pub fn new(threads: usize, patience: Duration) -> Self {
        let counters = (0..threads).map(|_| Counters::default()).collect();
        Self { counters, tasks: [0; PHASES], patience, failed: AtomicBool::new(false) }
    }

    pub fn reset(&mut self, tasks: [usize; PHASES]) {
        self.counters.fill_with(Counters::default);
        self.tasks = tasks;
        *self.failed.get_mut() = false;
    }

    /// The tasks that `thread` runs unless others get to them first.
    pub fn share(&self, phase: usize, thread: usize) -> Range<usize> {
        let boundary = |thread: usize| (self.tasks[phase] * thread).div_ceil(self.counters.len());
        boundary(thread)..boundary(thread + 1)
    }

    /// Runs tasks until none is left to start. `run` gets the task and the end of the share it came from.
    /// `then` is called between the thread's own share and the others'.
    pub fn work(&self, phase: usize, thread: usize, mut run: impl FnMut(usize, usize), then: impl FnOnce()) {
        let unwinding = FailOnDrop(&self.failed);
        let mut finished = 0;
        let mut drain = |owner: usize| {
            let share = self.share(phase, owner);
            let taken = &self.counters[owner].taken[phase];
            let before = finished;
            while taken.load(Ordering::Relaxed) < share.len() {
                let task = share.start + taken.fetch_add(1, Ordering::Relaxed);
                if task < share.end {
                    run(task, share.end);
                    finished += 1;
                }
            }
            if finished > before {
                self.counters[thread].finished[phase].store(finished, Ordering::Release);
            }
        };
        drain(thread);
        then();
        (thread + 1..self.counters.len()).chain(0..thread).for_each(drain);
        std::mem::forget(unwinding);
    }

    /// Waits until every task of `phase` is finished, and its writes visible, calling `meanwhile` between looks.
    /// False if a task panicked.
    #[must_use]
    pub fn wait(&self, phase: usize, mut meanwhile: impl FnMut()) -> bool {
        let mut backoff = Backoff::new(self.patience);
        let finished = |counters: &Counters| counters.finished[phase].load(Ordering::Acquire);
        while self.counters.iter().map(finished).sum::<usize>() < self.tasks[phase] {
            if self.failed.load(Ordering::Relaxed) {
                return false;
            }
            meanwhile();
            backoff.pause();
        }
        true
    }
}

struct FailOnDrop<'a>(&'a AtomicBool);

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn one_thread_finishes_for_absent_ones() {
        let mut schedule = Schedule::new(4, Duration::ZERO);
        schedule.reset([7, 0]);
        let mut tasks = Vec::new();
        schedule.work(0, 2, |task, _| tasks.push(task), || ());
        assert_eq!(tasks, [4, 5, 6, 0, 1, 2, 3]);
        assert!(schedule.wait(0, || panic!("nothing is left to wait for")));
    }

    #[test]
    fn a_panic_ends_the_wait() {
        let mut schedule = Schedule::new(2, Duration::ZERO);
        schedule.reset([2, 0]);
        assert!(catch_unwind(AssertUnwindSafe(|| schedule.work(0, 0, |_, _| panic!("broken"), || ()))).is_err());
        assert!(!schedule.wait(0, || ()));
    }
}
