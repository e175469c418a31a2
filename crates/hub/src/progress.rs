//! Progress on standard error: a bar on a terminal, otherwise a log line now and then.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const SECONDS_BETWEEN_LINES: u64 = 10;

/// A number of bytes, printed in decimal units as the hub does.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
        match units.into_iter().find(|(bytes, _)| self.0 as f64 >= *bytes) {
            Some((bytes, unit)) => f.pad(&format!("{:.1} {unit}", self.0 as f64 / bytes)),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}

pub(crate) struct Progress {
    bar: ProgressBar,
    lines_logged: AtomicU64,
}

impl Progress {
    pub fn new(label: String, done: u64, total: u64) -> Progress {
        let template = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
        let bar = ProgressBar::new(total)
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_message(label)
            .with_position(done)
            .with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        Progress { bar, lines_logged: AtomicU64::new(0) }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let due = self.bar.elapsed().as_secs() / SECONDS_BETWEEN_LINES;
        if self.bar.is_hidden() && self.lines_logged.fetch_max(due, Relaxed) < due {
            let (done, total) = (Size(self.bar.position()), Size(self.bar.length().unwrap_or(0)));
            tracing::info!("{}: {done} of {total}", self.bar.message());
        }
    }
}
