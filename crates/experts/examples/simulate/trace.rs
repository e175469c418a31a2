//! Routing traces: read from `--dump-routing` files, or generated.

use cuesta_experts::{ExpertId, LayerShape};
use fastrand::Rng;

/// Shares of the experts, busiest first, and of the uses that they take.
const SKEW: [(f64, f64); 6] = [(0.0, 0.0), (0.10, 0.66), (0.20, 0.83), (0.25, 0.88), (0.37, 0.94), (1.0, 1.0)];

pub struct Trace {
    pub layers: Vec<LayerShape>,
    /// The experts that each token uses, over all layers.
    pub tokens: Vec<Vec<ExpertId>>,
}

impl Trace {
    /// A layer is taken to have as many experts as the highest id in the file implies.
    pub fn parse(bytes: &[u8]) -> Result<Trace, String> {
        let (words, odd) = bytes.as_chunks();
        let words: Vec<u32> = words.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let (mut rest, mut records) = (&words[..], Vec::new());
        while let [layer @ 0..1024, used @ 1..1024, tail @ ..] = rest
            && let Some((record, tail)) = tail.split_at_checked(2 * *used as usize)
            && record[..*used as usize].iter().all(|&expert| expert < 1 << 16)
        {
            records.push((*layer as usize, &record[..*used as usize]));
            rest = tail;
        }
        if !rest.is_empty() || !odd.is_empty() || records.is_empty() {
            return Err(format!("record {} is not as --dump-routing writes it", records.len() + 1));
        }
        let experts = records.iter().flat_map(|record| record.1).max().map_or(0, |&most| most as usize + 1);
        let (mut layers, mut tokens, mut seen) = (Vec::new(), Vec::<Vec<_>>::new(), [0; 1024]);
        for (layer, chosen) in records {
            layers.resize(layers.len().max(layer + 1), LayerShape { experts, used: chosen.len(), expert_bytes: 1 });
            tokens.resize(tokens.len().max(seen[layer] + 1), Vec::new());
            tokens[seen[layer]].extend(chosen.iter().map(|expert| (layer * experts) as ExpertId + expert));
            seen[layer] += 1;
        }
        Ok(Trace { layers, tokens })
    }

    pub fn experts(&self) -> usize {
        self.layers.iter().map(|layer| layer.experts).sum()
    }
}

/// Draws routing with a fixed skew over an order of experts that can be changed.
pub struct Generator {
    layers: Vec<LayerShape>,
    /// For each layer, its experts from the busiest down.
    orders: Vec<Vec<ExpertId>>,
    random: Rng,
}

impl Generator {
    pub fn new(layers: usize, experts: usize, used: usize, seed: u64) -> Generator {
        let order = |layer: usize| (layer * experts..(layer + 1) * experts).map(|id| id as ExpertId).collect();
        let mut generator = Generator {
            layers: vec![LayerShape { experts, used, expert_bytes: 1 }; layers],
            orders: (0..layers).map(order).collect(),
            random: Rng::with_seed(seed),
        };
        generator.change_subject(1.0);
        generator
    }

    /// Shuffles the ranks of about `share` of the experts.
    pub fn change_subject(&mut self, share: f64) {
        for order in &mut self.orders {
            let moved: Vec<usize> = (0..order.len()).filter(|_| self.random.f64() < share).collect();
            (1..moved.len()).for_each(|last| order.swap(moved[last], moved[self.random.usize(..=last)]));
        }
    }

    /// With the chance `echo`, a choice repeats one of an earlier token's, most often a recent one's.
    fn tokens(&mut self, count: usize, echo: f64) -> Vec<Vec<ExpertId>> {
        let mut tokens: Vec<Vec<ExpertId>> = Vec::with_capacity(count);
        for _ in 0..count {
            let mut token = Vec::new();
            for (order, shape) in self.orders.iter().zip(&self.layers) {
                let first = token.len();
                while token.len() < first + shape.used {
                    let echoed = self.random.f64() < echo && !tokens.is_empty();
                    // Only the expert is drawn again after a repeat, or the busiest would lose some of their share.
                    let ranks = band(self.random.f64(), order.len());
                    let mut draw = || match echoed {
                        true => {
                            let back = (tokens.len().min(256) as f64).powf(self.random.f64()) as usize;
                            tokens[tokens.len() - back][first + self.random.usize(..shape.used)]
                        }
                        false => order[self.random.usize(ranks.clone())],
                    };
                    let expert = (0..16).map(|_| draw()).find(|expert| !token[first..].contains(expert));
                    token.extend(expert);
                }
            }
            tokens.push(token);
        }
        tokens
    }

    pub fn steady(&mut self, tokens: usize) -> Trace {
        Trace { tokens: self.tokens(tokens, 0.0), layers: self.layers.clone() }
    }

    /// Each subject gives half the experts new ranks, and most choices echo an earlier token's.
    pub fn drifting(&mut self, subjects: usize, tokens_each: usize) -> Trace {
        let subject = |_| {
            self.change_subject(0.5);
            self.tokens(tokens_each, 0.6)
        };
        Trace { tokens: (0..subjects).flat_map(subject).collect(), layers: self.layers.clone() }
    }
}

/// The ranks between the two points of [`SKEW`] that a share of the uses falls between.
fn band(share: f64, experts: usize) -> std::ops::Range<usize> {
    let upper = SKEW.partition_point(|point| point.1 <= share);
    let rank = |point: usize| (SKEW[point].0 * experts as f64).round() as usize;
    rank(upper - 1)..rank(upper)
}
