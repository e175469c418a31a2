//! Replays routing through the cache's policy and its rivals, and prints hit rates and uploads a token.
//!
//! `simulate TRACE...` reads files from `--dump-routing`. With no file it generates routing of full size.

mod baselines;
mod replay;
#[cfg(test)]
mod tests;
mod trace;

use cuesta_experts::{Adaptation, Cache};
use replay::{Replay, Tally};
use trace::{Generator, Trace};

const HEADER: &str = "| Routing | Capacity | cuesta | cuesta, 4 tokens a step | LRU by layer | Global LRU | \
                      Best fixed set | Offline optimum |\n|---|---|---|---|---|---|---|---|";
const FULL_SIZE_PERCENT: usize = 22;
/// More than a core's own caches hold.
const BALLAST_BYTES: usize = 8 << 20;

fn main() -> Result<(), String> {
    let paths: Vec<_> = std::env::args_os().skip(1).map(std::path::PathBuf::from).collect();
    println!("Hit rate / uploads a token\n\n{HEADER}");
    for path in &paths {
        let trace = std::fs::read(path).map_err(|error| error.to_string()).and_then(|bytes| Trace::parse(&bytes));
        let trace = trace.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        [25, 40, 60].into_iter().for_each(|percent| compare(&name, &trace, percent));
    }
    if paths.is_empty() {
        full_size();
    }
    Ok(())
}

fn cell(tally: Tally) -> String {
    format!("{:.1}% / {:.1}", tally.hit_percent(), tally.uploads_a_token())
}

fn compare(name: &str, trace: &Trace, percent: usize) {
    let slots = trace.experts() * percent / 100;
    let ours = |window| Replay::new(&trace.layers, slots).decode(&trace.tokens, window);
    let [by_layer, global] = [true, false].map(|by_layer| baselines::lru(trace, slots, by_layer));
    let row =
        [ours(1), ours(4), by_layer, global, baselines::best_fixed(trace, slots), baselines::optimum(trace, slots)];
    println!("| {name} | {percent}% | {} |", row.map(cell).join(" | "));
}

fn full_size() {
    let mut generator = Generator::new(48, 512, 10, 7);
    let steady = generator.steady(8192);
    generator.change_subject(0.5);
    let other = generator.steady(32_768 + 256);
    let drifting = generator.drifting(8, 1000);
    compare("stationary", &steady, FULL_SIZE_PERCENT);
    compare("drifting", &drifting, FULL_SIZE_PERCENT);

    println!("\n| Stationary routing | Hit rate / uploads a token |\n|---|---|");
    let slots = steady.experts() * FULL_SIZE_PERCENT / 100;
    let mut replay = Replay::new(&steady.layers, slots);
    for [from, to] in [[0, 64], [64, 256], [256, 512], [512, 1024], [1024, 8192]] {
        println!("| Cold start, tokens {from} to {to} | {} |", cell(replay.decode(&steady.tokens[from..to], 1)));
    }
    let (past, same) = steady.tokens.split_at(8192 - 256);
    let (prompt, answer) = other.tokens.split_at(32_768);
    let after = |past, prompt: &[_]| {
        let mut replay = Replay::new(&steady.layers, slots);
        replay.decode(past, 1);
        if !prompt.is_empty() {
            replay.prompt(prompt);
        }
        replay
    };
    let mut cache = Cache::new(&steady.layers, 0..slots as u64, Adaptation::default());
    after(past, &[]).cache.ranking().iter().for_each(|ranking| cache.start_from(ranking));
    for (case, mut replay, tokens) in [
        ("a start from a saved ranking", Replay::of(cache, &steady.layers, slots), same),
        ("a cold start and a 4K prompt", after(&[], &past[..4096]), same),
        ("a 32K prompt on a new subject, answered on the new one", after(past, prompt), answer),
        ("a 32K prompt on a new subject, answered on the old one", after(past, prompt), same),
        ("a new subject with no prompt", after(past, &[]), answer),
    ] {
        println!("| 256 tokens after {case} | {} |", cell(replay.decode(tokens, 1)));
    }

    println!("\n| Routing | Capacity | µs a step, 1 token | 4 tokens |\n|---|---|---|---|");
    for (name, trace) in [("stationary", &steady), ("drifting", &drifting)] {
        for percent in [FULL_SIZE_PERCENT, 60] {
            let [one, four] = [1, 4].map(|window| microseconds_a_step(trace, percent, window));
            println!("| {name} | {percent}% | {one:.1} | {four:.1} |");
        }
    }
}

/// The mean over the steps of each one's best time in three replays, so that other programs do not count.
fn microseconds_a_step(trace: &Trace, percent: usize, window: usize) -> f64 {
    let steps = trace.tokens[..4096].chunks(window);
    let mut best = vec![f64::INFINITY; steps.len()];
    for _ in 0..3 {
        let mut replay = Replay::new(&trace.layers, trace.experts() * percent / 100);
        replay.ballast = vec![0; BALLAST_BYTES];
        for (step, best) in steps.clone().zip(&mut best) {
            replay.decode(step, window);
            *best = best.min(std::mem::take(&mut replay.spent).as_secs_f64() * 1e6);
        }
    }
    best.iter().sum::<f64>() / best.len() as f64
}
