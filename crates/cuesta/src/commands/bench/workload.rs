//! What a benchmark feeds the engine. `bench/workload.py` does the same for llama.cpp.

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use cuesta_engine::{Engine, Request, Summary};
use cuesta_model::MAX_WINDOW;

const MAX_TOKENS: u64 = 1 << 24;

#[derive(Clone, Debug, clap::Args, serde::Serialize)]
#[command(next_help_heading = "Workload")]
pub struct Workload {
    /// Tokens in each run's prompt
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS), default_value_t = 4096)]
    pub depth: usize,
    /// Tokens decoded in an untimed run before each window's timed ones, to fill the expert cache
    #[arg(long, value_name = "TOKENS", value_parser = count(0, MAX_TOKENS), default_value_t = 512)]
    pub warmup: usize,
    /// Tokens decoded in each timed run
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS), default_value_t = 256)]
    pub tokens: usize,
    /// Timed runs for each window
    #[arg(long, value_name = "N", value_parser = count(1, 1000), default_value_t = 3)]
    pub repeats: usize,
    /// Tokens in one decoding step, as when every draft is accepted
    #[arg(long = "window", value_name = "N[,N]", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = count(1, MAX_WINDOW as u64))]
    #[serde(skip)]
    pub windows: Vec<usize>,
    /// Chooses the tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

impl Workload {
    pub fn check_context(&self, context: usize) -> anyhow::Result<()> {
        let needed = self.depth + self.tokens.max(self.warmup) + 1;
        ensure!(
            needed <= context,
            "the runs need a context of {needed} tokens, but it is {context}; raise --max-context, or lower --depth, \
             --warmup or --tokens"
        );
        Ok(())
    }

    /// The timed runs of one window.
    pub fn measure(&self, engine: &Engine, window: usize, source: &mut TokenSource) -> anyhow::Result<Vec<Summary>> {
        let mut run = |label: &str, tokens: usize| {
            // The prompt's last step yields one token, so `tokens` more are fed.
            let request = Request::new(source.take(self.depth), tokens + 1);
            let (_, summary) = engine.submit(Request { forced: source.take(tokens), window, ..request })?.finish()?;
            let (prompt, decode) = (summary.prompt_rate(), summary.decode_rate());
            tracing::info!("window {window}, {label}: prompt {prompt:.0} tok/s, decode {decode:.1} tok/s");
            anyhow::Ok(summary)
        };
        if self.warmup > 0 {
            run("warm-up", self.warmup)?;
        }
        (1..=self.repeats).map(|repeat| run(&format!("run {repeat}"), self.tokens)).collect()
    }
}

/// One stream of token ids for all runs, so that no run finds its experts cached by a twin. It is SplitMix64, which
/// other languages can repeat exactly.
pub struct TokenSource {
    state: u64,
    vocabulary: u64,
    /// Of every token so far, in order: equal sums mean equal work.
    pub checksum: u32,
}

impl TokenSource {
    pub fn new(seed: u64, vocabulary: usize) -> Self {
        Self { state: seed, vocabulary: vocabulary as u64, checksum: 0 }
    }

    pub fn take(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.draw()).collect()
    }

    fn draw(&mut self) -> u32 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let bits = (self.state ^ (self.state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        let token = ((bits ^ (bits >> 31)) % self.vocabulary) as u32;
        self.checksum = self.checksum.wrapping_mul(31).wrapping_add(token);
        token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_splitmix64_and_go_on_between_runs() {
        let published = [6457827717110365317u64, 3203168211198807973, 9817491932198370423];
        let mut source = TokenSource::new(1234567, 248_320);
        assert_eq!([source.take(2), source.take(1)].concat(), published.map(|bits| (bits % 248_320) as u32));
    }
}
