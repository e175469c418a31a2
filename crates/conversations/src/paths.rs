//! The kernel paths that stored state may have been computed on.

use std::time::SystemTime;

/// Only paths that compute or order a step belong here. Their names are stored, so they must never change.
#[derive(Clone, Debug, Default)]
pub struct KernelPaths {
    /// Those that this engine does not use, by the user's switch or by a fallback.
    pub off: Vec<String>,
    /// Those that have failed, each with the time of its latest failure, even if it is on again.
    pub failed: Vec<(String, SystemTime)>,
}
