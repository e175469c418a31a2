//! Statistics of routing, by which a synthetic model is compared with the real one.

use std::collections::VecDeque;

/// The experts that some tokens were routed to.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Experts in a layer.
    pub experts: usize,
    /// Experts that a token takes in a layer.
    pub used: usize,
    /// For each layer, `used` expert ids for one token after another.
    pub layers: Vec<Vec<u32>>,
}

impl Choices {
    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.len() / self.used)
    }

    /// The share of all routings that go to the most used `fraction` of each layer's experts.
    pub fn top_share(&self, fraction: f64) -> f64 {
        let top = |layer: &Vec<u32>| {
            let mut counts = vec![0usize; self.experts];
            layer.iter().for_each(|&expert| counts[expert as usize] += 1);
            counts.sort_unstable();
            counts.iter().rev().take((fraction * self.experts as f64).round() as usize).sum::<usize>()
        };
        self.layers.iter().map(top).sum::<usize>() as f64 / (self.layers.len() * self.tokens() * self.used) as f64
    }

    /// The mean number of distinct experts of a layer in `window` consecutive tokens, if there are that many.
    pub fn distinct(&self, window: usize) -> Option<f64> {
        let windows = self.layers.iter().flat_map(|layer| layer.chunks_exact(window * self.used));
        let (mut last_seen, mut count, mut distinct) = (vec![0; self.experts], 0, 0);
        for choices in windows {
            count += 1;
            for &expert in choices {
                distinct += usize::from(std::mem::replace(&mut last_seen[expert as usize], count) != count);
            }
        }
        (count > 0).then(|| distinct as f64 / count as f64)
    }

    /// Passes the choices through `cache`, and returns the misses as token, layer and expert.
    pub fn misses(&self, cache: &mut Lru) -> Vec<(usize, usize, u32)> {
        let mut misses = Vec::new();
        for token in 0..self.tokens() {
            for (layer, choices) in self.layers.iter().enumerate() {
                for &expert in &choices[token * self.used..][..self.used] {
                    if !cache.touch(layer * self.experts + expert as usize) {
                        misses.push((token, layer, expert));
                    }
                }
            }
        }
        misses
    }

    /// The hit rate of an LRU cache that has seen `earlier`. The first quarter of the tokens only warms it further.
    pub fn hit_rate(&self, earlier: &Choices, slots: usize) -> f64 {
        let (mut cache, warmup) = (Lru::new(slots, self.layers.len() * self.experts), self.tokens() / 4);
        earlier.misses(&mut cache);
        let misses = self.misses(&mut cache).iter().filter(|(token, ..)| *token >= warmup).count();
        1.0 - misses as f64 / ((self.tokens() - warmup) * self.layers.len() * self.used) as f64
    }
}

/// A simulated cache that evicts the least recently used key.
pub struct Lru {
    free_slots: usize,
    /// For each key, its entries in `uses`. It is cached while it has any.
    entries: Vec<u32>,
    uses: VecDeque<usize>,
}

impl Lru {
    /// An empty cache for keys below `keys`.
    pub fn new(slots: usize, keys: usize) -> Self {
        Self { free_slots: slots, entries: vec![0; keys], uses: VecDeque::new() }
    }

    /// Whether the key was cached.
    fn touch(&mut self, key: usize) -> bool {
        let hit = self.entries[key] > 0;
        self.entries[key] += 1;
        self.uses.push_back(key);
        if !hit {
            while self.free_slots == 0
                && let Some(oldest) = self.uses.pop_front()
            {
                self.entries[oldest] -= 1;
                self.free_slots += usize::from(self.entries[oldest] == 0);
            }
            self.free_slots -= 1;
        }
        hit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_trace_gives_the_figures_worked_out_by_hand() {
        let choices = Choices { experts: 4, used: 1, layers: vec![vec![0, 1, 0, 2, 0, 1, 1, 1]] };
        assert_eq!([0.25, 0.5].map(|fraction| choices.top_share(fraction)), [0.5, 0.875]);
        assert_eq!([2, 4, 9].map(|window| choices.distinct(window)), [Some(1.75), Some(2.5), None]);
        assert_eq!(choices.misses(&mut Lru::new(2, 4)), [(0, 0, 0), (1, 0, 1), (3, 0, 2), (5, 0, 1)]);
        assert_eq!([0, 3].map(|slots| choices.hit_rate(&choices, slots)), [0.0, 1.0]);
    }
}
