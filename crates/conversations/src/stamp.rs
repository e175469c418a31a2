//! How a stored state came about, and whether this engine may use it.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::owner::Tag;
use crate::record::damaged;

/// Only paths that compute or order a step belong here. Their names are stored, so they must never change.
#[derive(Clone, Debug, Default)]
pub struct KernelPaths {
    /// Those that this engine does not use, by the user's switch or by a fallback.
    pub off: Vec<String>,
    /// Those that have failed, each with the time of its latest failure, even if it is on again.
    pub failed: Vec<(String, SystemTime)>,
}

/// Opens each checkpoint's and slot's file. The default stands for the files of 0.1.0, which have none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub owner: Tag,
    /// [`Fingerprint::of_weights`](crate::Fingerprint::of_weights), or zero if that is unknown.
    weights: u128,
    /// When the engine started, in nanoseconds since 1970. It used no state that had an earlier failure in it.
    started: u128,
    paths_off: Vec<String>,
}

impl Stamp {
    pub fn to_bytes(&self) -> Vec<u8> {
        let numbers = [self.owner.0, self.weights, self.started].map(u128::to_le_bytes);
        [numbers.as_flattened(), self.paths_off.join("\n").as_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> io::Result<Stamp> {
        let (numbers, names) =
            bytes.split_at_checked(3 * size_of::<u128>()).ok_or_else(|| damaged("it is cut short"))?;
        let [owner, weights, started] = std::array::from_fn(|index| u128::from_le_bytes(numbers.as_chunks().0[index]));
        let paths_off = String::from_utf8_lossy(names).lines().map(Into::into).collect();
        Ok(Stamp { owner: Tag(owner), weights, started, paths_off })
    }
}

/// What this engine makes its state with.
#[derive(Clone)]
pub(crate) struct Maker {
    pub weights: u128,
    paths: KernelPaths,
    started: SystemTime,
}

fn nanoseconds(time: SystemTime) -> u128 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()
}

impl Maker {
    pub fn new(weights: u128, paths: KernelPaths) -> Maker {
        Maker { weights, paths, started: SystemTime::now() }
    }

    pub fn stamp(&self, owner: Tag) -> Stamp {
        Stamp { owner, weights: self.weights, started: nanoseconds(self.started), paths_off: self.paths.off.clone() }
    }

    /// Refuses state from other weights, or from a path that is now off or has failed since.
    pub fn check(&self, stamp: &Stamp) -> io::Result<()> {
        if stamp.weights != 0 && stamp.weights != self.weights {
            return Err(damaged("it was written for another model, whose weights differ"));
        }
        // A file of 0.1.0 may well have been made with the very paths that are off now.
        if *stamp == Stamp::default() {
            return Ok(());
        }
        let off = self.paths.off.iter().map(|path| (path, "is now off"));
        let failed = self.paths.failed.iter().filter(|(_, time)| nanoseconds(*time) >= stamp.started);
        let mut suspects = failed.map(|(path, _)| (path, "has failed since")).chain(off);
        match suspects.find(|(path, _)| !stamp.paths_off.contains(path)) {
            Some((path, why)) => Err(damaged(&format!("it was computed on the kernel path `{path}`, which {why}"))),
            None => Ok(()),
        }
    }
}
