//! The policies to compare with. Their uploads take no time, and a token's hits are counted before any eviction.

use std::collections::BTreeSet;

use crate::replay::Tally;
use crate::trace::Trace;

/// After each token, each group keeps the experts with the highest `worth(token, place in the token)`, among those it
/// held and those just used. A group is a layer, or the whole cache.
fn keep_best(trace: &Trace, slots: usize, by_layer: bool, worth: impl Fn(usize, usize) -> usize) -> Tally {
    let (layers, experts) = (trace.layers.len(), trace.layers[0].experts);
    let group_of = |expert: usize| if by_layer { expert / experts } else { 0 };
    let mut groups = vec![BTreeSet::new(); layers];
    let mut held = vec![None; trace.experts()];
    for expert in (0..slots).map(|slot| slot % layers * experts + slot / layers) {
        held[expert] = Some(0);
        groups[group_of(expert)].insert((0, expert));
    }
    let mut tally = Tally::default();
    for (time, token) in trace.tokens.iter().enumerate() {
        let mut missed = Vec::new();
        for (place, expert) in token.iter().map(|&expert| expert as usize).enumerate() {
            let group = &mut groups[group_of(expert)];
            match held[expert].replace(worth(time, place)) {
                Some(before) => drop(group.remove(&(before, expert))),
                None => missed.push(expert),
            }
            group.insert((worth(time, place), expert));
        }
        for &expert in &missed {
            groups[group_of(expert)].pop_first().into_iter().for_each(|(_, evicted)| held[evicted] = None);
        }
        let uploads = missed.iter().filter(|&&expert| held[expert].is_some()).count();
        tally.add(1, token.len(), token.len() - missed.len(), uploads);
    }
    tally
}

pub fn lru(trace: &Trace, slots: usize, by_layer: bool) -> Tally {
    // Of one token's experts, those with the most weight stay longest.
    let used = trace.layers[0].used;
    keep_best(trace, slots, by_layer, |time, place| (time + 1) * used - place % used)
}

/// Belady's rule: the best that a cache can do if it admits only what it has just missed.
pub fn optimum(trace: &Trace, slots: usize) -> Tally {
    let end = trace.tokens.len();
    let (mut next_use, mut nearness) = (vec![end; trace.experts()], vec![Vec::new(); end]);
    for (time, token) in trace.tokens.iter().enumerate().rev() {
        nearness[time]
            .extend(token.iter().map(|&expert| end - std::mem::replace(&mut next_use[expert as usize], time)));
    }
    keep_best(trace, slots, false, |time, place| nearness[time][place])
}

/// The experts that the whole trace uses most, held from the start.
pub fn best_fixed(trace: &Trace, slots: usize) -> Tally {
    let mut uses = vec![0; trace.experts()];
    trace.tokens.iter().flatten().for_each(|&expert| uses[expert as usize] += 1);
    uses.sort_unstable_by(|x, y| y.cmp(x));
    let mut tally = Tally::default();
    tally.add(trace.tokens.len(), uses.iter().sum(), uses[..slots].iter().sum(), 0);
    tally
}
