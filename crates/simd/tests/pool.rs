//! The pool runs everything exactly once, and survives sleep and panics.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cuesta_simd::Pool;

fn assert_each_once(count: usize, run: impl FnOnce(&(dyn Fn(usize) + Sync))) {
    let calls: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    run(&|index| {
        calls[index].fetch_add(1, Ordering::Relaxed);
    });
    assert_eq!(calls.into_iter().map(AtomicUsize::into_inner).collect::<Vec<_>>(), vec![1; count]);
}

#[test]
fn every_task_runs_once() {
    for threads in [0, 1, 2, 5] {
        let mut pool = Pool::new(threads);
        assert_eq!(pool.threads(), threads.max(1));
        for tasks in (0..300).chain([10_000]) {
            assert_each_once(tasks, |job| pool.for_each(tasks, job));
        }
    }
}

#[test]
fn run_uses_every_thread_even_after_they_slept() {
    let mut pool = Pool::new(4);
    for pause in [0, 0, 3, 4, 5, 30] {
        std::thread::sleep(Duration::from_millis(pause));
        let threads = Mutex::new(HashSet::new());
        assert_each_once(4, |count| {
            pool.run(&|thread| {
                count(thread);
                threads.lock().unwrap().insert(std::thread::current().id());
            });
        });
        assert_eq!(threads.into_inner().unwrap().len(), 4);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let mut pool = Pool::new(3);
    for culprit in 0..3 {
        let job = |index: usize| assert!(index != culprit, "broken");
        let from_run = catch_unwind(AssertUnwindSafe(|| pool.run(&job)));
        let from_tasks = catch_unwind(AssertUnwindSafe(|| pool.for_each(3, &job)));
        for result in [from_run, from_tasks] {
            assert_eq!(result.unwrap_err().downcast_ref::<&str>(), Some(&"broken"));
        }
        assert_each_once(3, |job| pool.run(job));
    }
}

/// A spinning thread is always runnable, however busy the machine, so only parking passes.
#[cfg(target_os = "linux")]
#[test]
fn idle_workers_sleep() {
    let (mut pool, stats) = (Pool::new(3), Mutex::new(Vec::new()));
    pool.run(&|thread| {
        if thread > 0 {
            stats.lock().unwrap().push(std::fs::canonicalize("/proc/thread-self/stat").unwrap());
        }
    });
    let bytes = [0; 4096];
    pool.read_ahead([cuesta_simd::Matrix {
        format: cuesta_formats::Format::F32,
        columns: 16,
        rows: 64,
        bytes: &bytes,
    }]);
    let stats = stats.into_inner().unwrap();
    let asleep = || stats.iter().all(|stat| std::fs::read_to_string(stat).unwrap().contains(") S "));
    let after_a_pause = |_| {
        std::thread::sleep(Duration::from_millis(10));
        asleep()
    };
    assert!(stats.len() == 2 && (0..3000).any(after_a_pause));
    assert!((0..5).all(after_a_pause));
}

#[test]
fn the_default_fits_the_machine() {
    assert!((1..=std::thread::available_parallelism().unwrap().get()).contains(&Pool::default_threads()));
}

#[cfg(target_os = "linux")]
#[test]
fn the_default_fits_the_affinity_mask() {
    let confined = std::thread::spawn(|| {
        // SAFETY: zeros are an empty set, and the call changes only this thread.
        unsafe {
            let mut one = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        Pool::default_threads()
    });
    assert_eq!(confined.join().unwrap(), 1);
}
