//! Passes over a row of logits, shaped so that the compiler vectorises them.

use std::cmp::Ordering;

use crate::Logprobs;

/// Logits tested at once. Nearly every block has none above the floor, and costs only its comparisons.
const BLOCK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Candidate {
    pub id: u32,
    pub value: f32,
}

/// The row cannot be sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the model's logits are not finite numbers; the file may be damaged, or try --precision f32 or --device cpu")]
pub struct NotFinite;

/// Highest first, and the lower id among equals.
pub(crate) fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.value.partial_cmp(&a.value).unwrap_or(Ordering::Equal).then(a.id.cmp(&b.id))
}

/// Calls `visit` in id order for each logit above a floor, which each call sets anew.
pub(crate) fn scan(logits: &[f32], mut floor: f32, mut visit: impl FnMut(Candidate) -> f32) -> Result<(), NotFinite> {
    #[allow(clippy::neg_cmp_op_on_partial_ord, reason = "NaN must count as above the floor, to be noticed")]
    let above = |value: f32, floor: f32| !(value <= floor);
    let mut inspect = |first: usize, block: &[f32], floor: &mut f32| {
        for (offset, &value) in block.iter().enumerate() {
            if above(value, *floor) {
                if !value.is_finite() {
                    return Err(NotFinite);
                }
                *floor = visit(Candidate { id: (first + offset) as u32, value });
            }
        }
        Ok(())
    };
    let (blocks, rest) = logits.as_chunks::<BLOCK>();
    for (index, block) in blocks.iter().enumerate() {
        if block.iter().fold(false, |any, &value| any | above(value, floor)) {
            inspect(index * BLOCK, block, &mut floor)?;
        }
    }
    inspect(blocks.len() * BLOCK, rest, &mut floor)
}

/// Puts the `count` best logits in `best`, sorted. `replaced`, sorted by id, overrides the row's values.
pub(crate) fn top(
    logits: &[f32],
    replaced: &[Candidate],
    count: usize,
    best: &mut Vec<Candidate>,
) -> Result<(), NotFinite> {
    let count = count.clamp(1, logits.len().max(1));
    let mut floor = f32::NEG_INFINITY;
    best.clear();
    scan(logits, floor, |candidate| {
        if !is_replaced(replaced, candidate.id) {
            best.push(candidate);
        }
        if best.len() == 2 * count {
            floor = best.select_nth_unstable_by(count - 1, best_first).1.value;
            best.truncate(count);
        }
        floor
    })?;
    best.extend(replaced.iter().filter(|candidate| candidate.value >= floor && candidate.value.is_finite()));
    best.sort_unstable_by(best_first);
    best.truncate(count);
    if best.is_empty() { Err(NotFinite) } else { Ok(()) }
}

fn is_replaced(replaced: &[Candidate], id: u32) -> bool {
    replaced.binary_search_by_key(&id, |candidate| candidate.id).is_ok()
}

/// `e^x` for `x <= 0`, within a few parts in ten million and never under `e^-80`. Unlike the system's, it is
/// vectorised and gives the same bits everywhere, which a seed depends on.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let x = if x > -80.0 { x } else { -80.0 };
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = x - power * LN_2_HIGH - power * LN_2_LOW;
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r / 720.0)))));
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

pub(crate) fn logprobs(logits: &[f32], chosen: u32, count: usize) -> Result<Logprobs, NotFinite> {
    let mut best = Vec::new();
    top(logits, &[], count, &mut best)?;
    let peak = best[0].value;
    let total = total_by(logits, |value| exp(value - peak));
    let logprob = |value: f32| (f64::from(value - peak) - total.ln()) as f32;
    let top = best.iter().take(count).map(|candidate| (candidate.id, logprob(candidate.value))).collect();
    Ok(Logprobs { chosen: logprob(logits[chosen as usize]), top })
}

/// As [`sum_by`], for a row too long to sum in single precision.
pub(crate) fn total_by(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    values.chunks(1024).map(|part| f64::from(sum_by(part, &term))).sum()
}

pub(crate) fn sum_by(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (groups, rest) = values.as_chunks::<16>();
    let mut lanes = [0.0f32; 16];
    for group in groups {
        for (lane, &value) in lanes.iter_mut().zip(group) {
            *lane += term(value);
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_matches_a_full_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            // Few distinct values, so that ties are common.
            let logits: Vec<f32> = (0..random.usize(1..700)).map(|_| random.i32(-40..40) as f32).collect();
            let mut all: Vec<_> = (0..).zip(&logits).map(|(id, &value)| Candidate { id, value }).collect();
            let mut replaced = Vec::new();
            for candidate in &mut all {
                if random.u8(..20) == 0 {
                    candidate.value = random.i32(-50..50) as f32;
                    replaced.push(*candidate);
                }
            }
            let count = random.usize(1..50);
            all.sort_by(best_first);
            all.truncate(count);
            let mut best = Vec::new();
            top(&logits, &replaced, count, &mut best).unwrap();
            assert_eq!(best, all);
        }
    }

    #[test]
    fn a_bad_logit_is_noticed_anywhere() {
        for bad in [f32::NAN, f32::INFINITY] {
            for position in 0..200 {
                let mut logits: Vec<f32> = (0..200).map(|id| -(id as f32)).collect();
                logits[position] = bad;
                assert_eq!(top(&logits, &[], 1, &mut Vec::new()), Err(NotFinite));
            }
        }
        assert_eq!(top(&[f32::NEG_INFINITY; 9], &[], 1, &mut Vec::new()), Err(NotFinite));
    }

    #[test]
    fn exp_is_accurate() {
        for step in 0..80_000 {
            let x = step as f32 * -0.001;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 5e-7, "{x}");
        }
    }

    #[test]
    fn logprobs_match_the_definition() {
        let mut random = fastrand::Rng::with_seed(2);
        let logits: Vec<f32> = (0..5003).map(|_| random.f32() * 30.0 + 100.0).collect();
        let log_total = logits.iter().map(|&value| f64::from(value).exp()).sum::<f64>().ln();
        let found = logprobs(&logits, 17, 3).unwrap();
        assert_eq!(found.top.len(), 3);
        for (id, logprob) in found.top.into_iter().chain([(17, found.chosen)]) {
            assert!((f64::from(logprob) - (f64::from(logits[id as usize]) - log_total)).abs() < 1e-5);
        }
    }
}
