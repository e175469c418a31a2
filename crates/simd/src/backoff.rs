//! Waiting for another thread without starving it.

use std::time::{Duration, Instant};

/// Spins between two readings of the clock.
const SPINS_PER_CHECK: u32 = 32;

/// One wait: it spins while its patience lasts, and from then on gives the core to whoever wants it.
pub(crate) struct Backoff {
    patience: Duration,
    spins: u32,
    since: Option<Instant>,
    waited: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { patience, spins: 0, since: None, waited: Duration::ZERO }
    }

    /// Lets a moment pass and returns about how long the wait has lasted.
    #[inline]
    pub fn pause(&mut self) -> Duration {
        std::hint::spin_loop();
        self.spins = self.spins.wrapping_add(1);
        if self.spins.is_multiple_of(SPINS_PER_CHECK) {
            self.waited = self.since.get_or_insert_with(Instant::now).elapsed();
            if self.waited >= self.patience {
                std::thread::yield_now();
            }
        }
        self.waited
    }
}
