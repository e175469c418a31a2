//! Which sequence a prompt takes, and where checkpoints go. Plain data in, a decision out.
//!
//! A recurrent state cannot be rewound, so a prompt that parts from what a sequence holds restarts at a checkpoint.

use cuesta_model::MAX_WINDOW;

/// Checkpoints kept for each sequence.
pub(crate) const MOST_CHECKPOINTS: usize = 4;
/// A checkpoint goes this far before the prompt's end. That is before the template's opening of the answer, which the
/// next turn may spell otherwise, and it leaves a retry one step on the fast path.
const TAIL: usize = MAX_WINDOW;
/// Tokens that a checkpoint must save, to be worth its copy.
const LEAST_GAIN: usize = 2 * MAX_WINDOW;
/// Tokens between checkpoints in a long read.
const INTERVAL: usize = 16_384;

/// A sequence that no request is using.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub sequence: usize,
    pub held: usize,
    /// Leading tokens that it shares with the prompt.
    pub shared: usize,
    pub last_used: u64,
}

pub(crate) fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The sequence that the prompt continues or repeats. Failing that an empty one, or the one unused the longest.
pub(crate) fn choose_sequence(idle: &[Idle], prompt_tokens: usize) -> Option<Idle> {
    let related =
        idle.iter().filter(|idle| idle.shared > 0 && (2 * idle.shared >= idle.held || idle.shared == prompt_tokens));
    let fallback = || idle.iter().min_by_key(|idle| (idle.held > 0, idle.last_used));
    related.max_by_key(|idle| idle.shared).or_else(fallback).copied()
}

/// Where a read from `position` must end a step: at the place for a checkpoint, or at the prompt's end.
pub(crate) fn next_pause(position: usize, prompt_tokens: usize, newest_checkpoint: usize) -> usize {
    let mark = prompt_tokens.saturating_sub(TAIL);
    if position < mark && mark >= newest_checkpoint + LEAST_GAIN { mark } else { prompt_tokens }
}

/// Whether to take a checkpoint before reading on from `position`.
pub(crate) fn checkpoint_is_due(position: usize, prompt_tokens: usize, newest_checkpoint: usize) -> bool {
    position >= newest_checkpoint + if position + TAIL >= prompt_tokens { LEAST_GAIN } else { INTERVAL }
}

/// The index of the checkpoint to give up, from ascending lengths: the one that saves least for its age.
pub(crate) fn least_useful(lengths: &[usize]) -> usize {
    let newest = lengths.len() - 1;
    let worth = |index: usize| {
        let saved = lengths[index] - index.checked_sub(1).map_or(0, |before| lengths[before]);
        saved as f64 / (lengths[newest] - lengths[index]) as f64
    };
    (0..newest).min_by(|&a, &b| worth(a).total_cmp(&worth(b))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(sequences: &[(usize, usize, u64)], prompt_tokens: usize) -> Option<usize> {
        let describe = |(sequence, &(held, shared, last_used))| Idle { sequence, held, shared, last_used };
        let idle: Vec<_> = sequences.iter().enumerate().map(describe).collect();
        choose_sequence(&idle, prompt_tokens).map(|idle| idle.sequence)
    }

    #[test]
    fn a_prompt_takes_its_own_conversation_and_spares_others() {
        assert_eq!(choose(&[], 10), None);
        assert_eq!(choose(&[(0, 0, 0), (900, 800, 5), (50, 40, 1)], 1000), Some(1), "a follow-up");
        assert_eq!(choose(&[(0, 0, 0), (9000, 100, 5)], 100), Some(1), "a retry after a long answer");
        assert_eq!(choose(&[(900, 3, 1), (0, 0, 7)], 50), Some(1), "a stranger takes an empty sequence");
        assert_eq!(choose(&[(900, 3, 8), (500, 3, 7)], 50), Some(1), "or else the stalest");
    }

    #[test]
    fn checkpoints_are_taken_only_where_they_pay() {
        assert_eq!(next_pause(0, 1000, 0), 992);
        assert_eq!(next_pause(992, 1000, 992), 1000);
        assert_eq!(next_pause(0, 20, 0), 20);
        assert!(checkpoint_is_due(992, 1000, 0) && checkpoint_is_due(16_384, 50_000, 0));
        assert!(!checkpoint_is_due(512, 1000, 0) && !checkpoint_is_due(992, 1000, 992));
    }

    #[test]
    fn kept_checkpoints_are_dense_near_the_end() {
        let mut lengths = Vec::new();
        for turn in 0..100 {
            lengths.push(10_000 + 500 * turn);
            if lengths.len() > MOST_CHECKPOINTS {
                lengths.remove(least_useful(&lengths));
            }
        }
        assert_eq!(lengths[3], 59_500);
        assert!(lengths[3] - lengths[2] < lengths[1] - lengths[0], "{lengths:?}");
    }
}
