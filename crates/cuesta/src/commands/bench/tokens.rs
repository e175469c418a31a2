//! The token ids that a benchmark feeds. `bench/workload.py` makes the same ones for other engines.

/// One id in this many is left out at each end of the vocabulary, where control tokens are.
const MARGIN: usize = 512;
/// A prime, so that every seed up to the stream's period starts somewhere else.
const SEED_STRIDE: u128 = 1_000_003;

/// One stream of consecutive ids for all runs, which a synthetic model routes like real text.
///
/// It climbs through the vocabulary and then comes down again. Routing has the same statistics in both directions but
/// the n-grams differ, so none comes twice within two vocabularies' worth of tokens.
pub struct TokenSource {
    first: usize,
    ids: usize,
    position: usize,
    /// Of every token so far, in order: equal sums mean equal work.
    pub checksum: u32,
}

impl TokenSource {
    pub fn new(seed: u64, vocabulary: usize) -> Self {
        let first = vocabulary / MARGIN;
        let ids = vocabulary - 2 * first;
        Self { first, ids, position: (u128::from(seed) * SEED_STRIDE % (2 * ids) as u128) as usize, checksum: 0 }
    }

    /// Moves on by quarters of the period, so that a side measurement leaves the timed runs' n-grams cold.
    pub fn skip_quarters(mut self, quarters: usize) -> Self {
        self.skip(quarters * self.ids / 2);
        self
    }

    pub fn skip(&mut self, count: usize) {
        self.position = (self.position + count) % (2 * self.ids);
    }

    pub fn take(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.draw()).collect()
    }

    fn draw(&mut self) -> u32 {
        let token = (self.first + self.position.min(2 * self.ids - 1 - self.position)) as u32;
        self.skip(1);
        self.checksum = self.checksum.wrapping_mul(31).wrapping_add(token);
        token
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_are_consecutive_and_ordinary_and_no_bigram_comes_twice() {
        let mut source = TokenSource::new(7, 248_320);
        let tokens = [source.take(200_000), source.take(290_000)].concat();
        assert!(tokens.iter().all(|id| (257..248_044).contains(id)));
        assert!(tokens.windows(2).all(|pair| pair[0].abs_diff(pair[1]) <= 1));
        assert_eq!(tokens.windows(2).collect::<HashSet<_>>().len(), tokens.len() - 1);
    }
}
