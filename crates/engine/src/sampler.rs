//! Draws one request's tokens. With top-k or at temperature zero, a draw is a single pass over the logits.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use crate::Sampling;
use crate::logits::{self, Candidate, NotFinite};

/// Tokens this far under the best, in nats, hold under 1e-6 of the probability in a vocabulary of a million.
const NEGLIGIBLE: f32 = 28.0;
/// A lower temperature is taken as zero.
const LEAST_TEMPERATURE: f32 = 1e-5;

pub struct Sampler {
    settings: Sampling,
    random: SplitMix,
    recent: VecDeque<u32>,
    counts: BTreeMap<u32, u32>,
    /// The logits that bias and penalties change, by id.
    replaced: Vec<Candidate>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let random = SplitMix(settings.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
        let (recent, counts, replaced, candidates) = Default::default();
        Self { settings, random, recent, counts, replaced, candidates }
    }

    /// Notes a token of the answer, for the penalties.
    pub fn accept(&mut self, token: u32) {
        let Sampling { presence_penalty, frequency_penalty, repeat_penalty, penalty_last_n, .. } = self.settings;
        if presence_penalty == 0.0 && frequency_penalty == 0.0 && repeat_penalty == 1.0 {
            return;
        }
        self.recent.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        if self.recent.len() > penalty_last_n
            && let Some(oldest) = self.recent.pop_front()
            && let Some(count) = self.counts.remove(&oldest).filter(|&count| count > 1)
        {
            self.counts.insert(oldest, count - 1);
        }
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32, NotFinite> {
        self.apply_bias_and_penalties(logits);
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let greedy = temperature < LEAST_TEMPERATURE;
        let sorted = (1..logits.len()).contains(&top_k);
        logits::top(logits, &self.replaced, if sorted && !greedy { top_k } else { 1 }, &mut self.candidates)?;
        let best = self.candidates[0];
        if greedy {
            return Ok(best.id);
        }
        if !sorted {
            self.gather(logits, (best.value - NEGLIGIBLE * temperature).next_down())?;
        }
        // From here a candidate's value is its probability relative to the best one's.
        for candidate in &mut self.candidates {
            candidate.value = logits::exp((candidate.value - best.value) / temperature);
        }
        if top_p < 1.0 {
            self.keep_nucleus(f64::from(top_p));
        }
        self.candidates.retain(|candidate| candidate.value >= min_p);
        let target = self.random.fraction() * mass(&self.candidates);
        Ok(reach(&self.candidates, target).map_or(best.id, |index| self.candidates[index].id))
    }

    fn apply_bias_and_penalties(&mut self, logits: &[f32]) {
        let settings = &self.settings;
        let only_biased = settings.logit_bias.keys().filter(|id| !self.counts.contains_key(id)).map(|id| (id, &0));
        self.replaced.clear();
        for (&id, &count) in self.counts.iter().chain(only_biased) {
            let Some(logit) = logits.get(id as usize) else { continue };
            let mut value = logit + settings.logit_bias.get(&id).unwrap_or(&0.0);
            if count > 0 {
                value = if value > 0.0 { value / settings.repeat_penalty } else { value * settings.repeat_penalty };
                value -= settings.presence_penalty + settings.frequency_penalty * count as f32;
            }
            self.replaced.push(Candidate { id, value });
        }
        self.replaced.sort_unstable_by_key(|candidate| candidate.id);
    }

    fn gather(&mut self, logits: &[f32], floor: f32) -> Result<(), NotFinite> {
        self.candidates.clear();
        self.candidates.extend(self.replaced.iter().filter(|candidate| candidate.value > floor));
        logits::scan(logits, floor, |candidate| {
            if !logits::is_replaced(&self.replaced, candidate.id) {
                self.candidates.push(candidate);
            }
            floor
        })
    }

    /// Keeps the fewest candidates that hold `share` of the probability.
    fn keep_nucleus(&mut self, share: f64) {
        let total = mass(&self.candidates);
        // Those under this bound hold less than the rest of the mass together, so they need no sorting.
        let bound = ((1.0 - share) * total / self.candidates.len() as f64) as f32;
        self.candidates.retain(|candidate| candidate.value >= bound.min(1.0));
        self.candidates.sort_unstable_by(logits::best_first);
        if let Some(last) = reach(&self.candidates, share * total) {
            self.candidates.truncate(last + 1);
        }
    }
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.value)).sum()
}

/// The first candidate at which the running sum reaches `target`.
fn reach(candidates: &[Candidate], target: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|candidate| {
        sum += f64::from(candidate.value);
        sum >= target
    })
}

/// SplitMix64, spelled out so that no update of a library changes what a seed gives.
struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain() -> Sampling {
        Sampling { temperature: 1.0, seed: Some(0), ..Sampling::greedy() }
    }

    #[track_caller]
    fn assert_shares(settings: Sampling, weights: [f64; 4]) {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut sampler = Sampler::new(settings);
        let mut draws = [0.0; 4];
        for _ in 0..20_000 {
            draws[sampler.sample(&logits).unwrap() as usize] += 1.0 / 20_000.0;
        }
        let total: f64 = weights.iter().sum();
        for (share, weight) in draws.into_iter().zip(weights) {
            assert!((share - weight / total).abs() < 0.015 && (share == 0.0) == (weight == 0.0), "{draws:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_shares(plain(), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_k: usize::MAX, ..plain() }, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { temperature: 0.5, ..plain() }, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { top_k: 3, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, top_k: 3, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        let logit_bias = BTreeMap::from([(0, 5f32.ln()), (1, f32::NEG_INFINITY)]);
        assert_shares(Sampling { logit_bias: logit_bias.clone(), ..plain() }, [5.0, 0.0, 2.0, 3.0]);
        assert_shares(Sampling { logit_bias, top_k: 2, ..plain() }, [5.0, 0.0, 0.0, 3.0]);
    }

    fn answer(settings: Sampling, logits: &[f32], length: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(settings);
        let draw = |_| {
            let token = sampler.sample(logits).unwrap();
            sampler.accept(token);
            token
        };
        (0..length).map(draw).collect()
    }

    #[test]
    fn penalties_count_the_recent_answer() {
        let greedy = Sampling::greedy;
        assert_eq!(answer(Sampling { presence_penalty: 1.5, ..greedy() }, &[3.0, 2.0, 0.0], 4), [0, 1, 0, 0]);
        assert_eq!(answer(Sampling { frequency_penalty: 0.6, ..greedy() }, &[3.0, 2.0, 0.0], 4), [0, 0, 1, 0]);
        assert_eq!(answer(Sampling { repeat_penalty: 2.0, ..greedy() }, &[3.0, 2.0, 0.0], 3), [0, 1, 0]);
        assert_eq!(answer(Sampling { repeat_penalty: 2.0, ..greedy() }, &[-2.0, -3.0, -9.0], 3), [0, 1, 0]);
        let forgetful = Sampling { presence_penalty: 1.5, penalty_last_n: 1, ..greedy() };
        assert_eq!(answer(forgetful, &[3.0, 2.0, 0.0], 4), [0, 1, 0, 1]);
    }

    #[test]
    fn a_seed_always_gives_the_same_tokens() {
        // SplitMix64 from zero begins e220a839..., 6e789e6a..., 06c45d18..., f88bb8a8...
        assert_eq!(answer(plain(), &[0.0; 256], 4), [0xe2, 0x6e, 0x06, 0xf8]);
        assert_ne!(answer(Sampling { seed: None, ..plain() }, &[0.0; 256], 8), answer(plain(), &[0.0; 256], 8));
    }
}
