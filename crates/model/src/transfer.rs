//! How a sequence's state looks when it leaves its backend.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::{Limits, Program, StepError, is_picture_token};

/// Per-token state moves in ranges that start at a multiple of this, and are at most this long.
pub const PAGE_TOKENS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateLayout {
    /// Equal only if two backends, given the same weights, can use each other's pages and checkpoints.
    pub identity: u64,
    /// Whether a sequence has state that cannot be cut to any length.
    pub recurrent: bool,
    /// The most that one exported page takes.
    pub page_bytes: usize,
    pub checkpoint_bytes: usize,
}

impl Program {
    /// A hash of every shape, constant and setting in the program, and of how a device stores its state.
    pub fn identity(&self, storage: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), format!("{self:?}"), storage).hash(&mut hasher);
        hasher.finish()
    }
}

impl Limits {
    /// Refuses a range that is not the start of a page, or that ends past `most` tokens.
    pub fn check_page(&self, range: &Range<usize>, most: usize) -> Result<(), StepError> {
        let whole = range.start.is_multiple_of(PAGE_TOKENS) && (1..=PAGE_TOKENS).contains(&range.len());
        match whole && range.end <= most.min(self.context) {
            true => Ok(()),
            false => Err(StepError::Refused(format!("tokens {range:?} are not a page that the sequence can hold"))),
        }
    }

    /// Checks the arguments of [`Backend::import`](crate::Backend::import) for a sequence of `held` tokens.
    pub fn check_import(&self, held: usize, start: usize, tokens: &[u32]) -> Result<(), StepError> {
        self.check_page(&(start..start.saturating_add(tokens.len())), held + tokens.len())?;
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary && !is_picture_token(token)) {
            Some(token) => Err(StepError::Refused(format!("token {token} is not in the vocabulary"))),
            None => Ok(()),
        }
    }
}
