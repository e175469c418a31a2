//! A fast path that is off because it failed, and when it is tried again.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Remedy;

const HOUR: u64 = 3600;
/// The wait after the first, second and later times that a path was turned off.
const BACK_OFF: [u64; 5] = [HOUR, 8 * HOUR, 3 * 24 * HOUR, 14 * 24 * HOUR, 30 * 24 * HOUR];

/// The field names are stored in the record of fallbacks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub(crate) remedy: Remedy,
    pub(crate) cause: String,
    /// How often the path has been turned off.
    pub(crate) times: u32,
    /// In seconds since 1970.
    pub(crate) failed_at: u64,
}

pub(crate) fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).as_ref().map_or(0, Duration::as_secs)
}

impl Fallback {
    fn wait(&self) -> u64 {
        BACK_OFF[(self.times as usize).clamp(1, BACK_OFF.len()) - 1]
    }

    fn retry_at(&self) -> u64 {
        self.failed_at.saturating_add(self.wait())
    }

    /// What `/status` and the web page show. Times are in seconds since 1970.
    pub fn report(&self) -> Value {
        json!({
            "path": self.remedy.path(),
            "switch": self.remedy.switch(),
            "cost": self.remedy.cost(),
            "cause": self.cause,
            "times": self.times,
            "failed_at": self.failed_at,
            "retry_at": self.retry_at(),
        })
    }
}
