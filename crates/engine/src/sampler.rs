//! Draws one request's tokens. With top-k or at temperature zero, a draw is a single pass over the logits.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use crate::Sampling;
use crate::logits::{self, Candidate, NotFinite};

/// Weights summed at once, when a draw is from the whole vocabulary.
const STRETCH: usize = 1024;
/// Tokens under this weight hold less than 1e-6 of the probability, in a vocabulary of a million.
const LEAST_WEIGHT: f32 = 1e-12;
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
    /// Without top-k: every token's weight.
    weights: Vec<f32>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let random = SplitMix(settings.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
        let (recent, counts, replaced, candidates, weights) = Default::default();
        Self { settings, random, recent, counts, replaced, candidates, weights }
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
        // From here a candidate's value is its weight: its probability relative to the best one's.
        let weight = |logit: f32| logits::exp((logit - best.value) / temperature);
        let total = if sorted {
            self.candidates.iter_mut().for_each(|candidate| candidate.value = weight(candidate.value));
            mass(&self.candidates)
        } else {
            self.weights.clear();
            self.weights.extend(logits.iter().map(|&logit| weight(logit)));
            self.replaced.iter().for_each(|candidate| self.weights[candidate.id as usize] = weight(candidate.value));
            if top_p >= 1.0 && min_p <= 0.0 {
                return Ok(self.draw_from_all().unwrap_or(best.id));
            }
            self.gather_likeliest()?
        };
        if let Some(last) = reach(&self.candidates, f64::from(top_p) * total) {
            self.candidates.truncate(last + 1);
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

    /// Draws a stretch of the weights, then a token in it.
    fn draw_from_all(&mut self) -> Option<u32> {
        let stretch = |(id, weights)| Candidate { id, value: logits::sum_by(weights, |weight| weight) };
        self.candidates.clear();
        self.candidates.extend((0..).step_by(STRETCH).zip(self.weights.chunks(STRETCH)).map(stretch));
        let target = self.random.fraction() * mass(&self.candidates);
        let index = reach(&self.candidates, target)?;
        let (first, rest) = (self.candidates[index].id, target - mass(&self.candidates[..index]));
        let tokens = (first..).zip(&self.weights[first as usize..]).take(STRETCH);
        self.candidates.clear();
        self.candidates.extend(tokens.map(|(id, &value)| Candidate { id, value }));
        reach(&self.candidates, rest).map(|index| self.candidates[index].id)
    }

    /// Lowers a floor until all that top-p and min-p may keep is above it, and sorts only that. Returns the total weight.
    fn gather_likeliest(&mut self) -> Result<f64, NotFinite> {
        let total = logits::total_by(&self.weights, |weight| weight);
        let mut floor = 1.0;
        loop {
            floor /= 16.0;
            self.candidates.clear();
            logits::scan(&self.weights, floor, |candidate| {
                self.candidates.push(candidate);
                floor
            })?;
            let enough = mass(&self.candidates) >= f64::from(self.settings.top_p) * total;
            if enough || floor < self.settings.min_p.max(LEAST_WEIGHT) {
                self.candidates.sort_unstable_by(logits::best_first);
                return Ok(total);
            }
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

    #[test]
    fn a_large_vocabulary_is_drawn_from_evenly() {
        // Weights of 1 for the first token and 1/1000 for 3000 more: it has a quarter, and each thousand another.
        let mut logits = vec![0.001f32.ln(); 3001];
        logits[0] = 0.0;
        for (top_p, expected) in [(1.0, [0.25; 4]), (0.4999, [0.5, 0.5, 0.0, 0.0])] {
            let mut shares = [0.0f64; 4];
            for token in answer(Sampling { top_p, ..plain() }, &logits, 2000) {
                shares[token.div_ceil(1000) as usize] += 1.0 / 2000.0;
            }
            assert!(shares.iter().zip(expected).all(|(share, expected)| (share - expected).abs() < 0.04), "{shares:?}");
        }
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
