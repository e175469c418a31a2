//! Which requests take part in the next step. Plain data in, a decision out.
//!
//! Decoding and reading never share a step, as only steps of at most [`MAX_WINDOW`] rows take a card's fast path.

use std::time::Duration;

use cuesta_model::{Limits, MAX_WINDOW};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Read,
    Decode,
}

/// The tokens that a running request could feed now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub phase: Phase,
    pub rows: usize,
    /// The number of the last step that it took part in.
    pub served: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub phase: Phase,
    /// An index into the needs, and the rows that it gets.
    pub grants: Vec<(usize, usize)>,
}

/// Splits time evenly between reading and decoding while both are wanted.
#[derive(Default)]
pub(crate) struct Scheduler {
    owed_to_decoding: Duration,
}

impl Scheduler {
    pub fn plan(&self, needs: &[Need], limits: &Limits) -> Option<Step> {
        let wanted = |phase| needs.iter().any(|need| need.phase == phase);
        let decode = wanted(Phase::Decode) && !(wanted(Phase::Read) && self.owed_to_decoding.is_zero());
        let phase = if decode { Phase::Decode } else { Phase::Read };
        let mut grants: Vec<_> =
            (0..needs.len()).filter(|&i| needs[i].phase == phase).map(|i| (i, needs[i].rows)).collect();
        grants.sort_by_key(|&(index, _)| needs[index].served);
        if decode {
            let mut room = MAX_WINDOW.min(limits.rows);
            grants.retain(|&(_, rows)| room.checked_sub(rows).inspect(|&left| room = left).is_some());
        } else {
            grants.truncate(1);
            grants.iter_mut().for_each(|(_, rows)| *rows = limits.rows.min(*rows));
        }
        (!grants.is_empty()).then_some(Step { phase, grants })
    }

    pub fn record(&mut self, phase: Phase, took: Duration) {
        self.owed_to_decoding = match phase {
            Phase::Read => took,
            Phase::Decode => self.owed_to_decoding.saturating_sub(took),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { sequences: 16, context: 4096, rows: 512, outputs: 8, vocabulary: 10 };

    fn need(phase: Phase, rows: usize, served: u64) -> Need {
        Need { phase, rows, served }
    }

    fn grants(needs: &[Need]) -> Vec<(usize, usize)> {
        Scheduler::default().plan(needs, &LIMITS).unwrap().grants
    }

    #[test]
    fn prompts_are_read_in_chunks_and_in_turn() {
        assert_eq!(Scheduler::default().plan(&[], &LIMITS), None);
        assert_eq!(grants(&[need(Phase::Read, 2000, 1), need(Phase::Read, 30, 2)]), [(0, 512)]);
        assert_eq!(grants(&[need(Phase::Read, 1488, 3), need(Phase::Read, 30, 2)]), [(1, 30)]);
    }

    #[test]
    fn decoders_share_a_window_and_the_longest_waiting_goes_first() {
        let needs: Vec<_> = (0..10).map(|index| need(Phase::Decode, 1, 10 - index)).collect();
        assert_eq!(grants(&needs), (2..10).rev().map(|index| (index, 1)).collect::<Vec<_>>());
        let windows = [need(Phase::Decode, 6, 1), need(Phase::Decode, 4, 2), need(Phase::Decode, 2, 3)];
        assert_eq!(grants(&windows), [(0, 6), (2, 2)]);
    }

    #[test]
    fn a_long_read_leaves_half_the_time_to_decoding() {
        let needs = [need(Phase::Read, 100_000, 0), need(Phase::Decode, 1, 0)];
        let mut scheduler = Scheduler::default();
        let mut phases = String::new();
        for _ in 0..8 {
            let phase = scheduler.plan(&needs, &LIMITS).unwrap().phase;
            scheduler.record(phase, Duration::from_millis(if phase == Phase::Read { 9 } else { 3 }));
            phases.push(if phase == Phase::Read { 'r' } else { 'd' });
        }
        assert_eq!(phases, "rdddrddd");
    }
}
