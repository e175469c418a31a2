//! `--profile`: where the time of a prompt and of a decoding step goes on the card.

use std::fmt;
use std::time::Instant;

use anyhow::ensure;
use cuesta_model::{Backend, ProfileEntry, Span};
use serde::Serialize;

use super::workload::{TokenSource, Workload};

const PROFILED_STEPS: usize = 64;

#[derive(Serialize)]
pub struct Profile {
    /// Tokens in a step.
    rows: usize,
    /// Whether it is a chain of that many drafts instead.
    drafts: bool,
    /// A step's time without the clock readings between launches, which the parts leave out too.
    step_us: f64,
    parts: Vec<Part>,
}

#[derive(Serialize)]
struct Part {
    name: &'static str,
    launches: f64,
    us: f64,
    gb_s: Option<f64>,
}

/// Feeds `steps` steps of `rows` tokens, and returns the mean time of one in µs.
fn feed(
    backend: &mut dyn Backend,
    source: &mut TokenSource,
    rows: usize,
    steps: usize,
    outputs: usize,
) -> anyhow::Result<f64> {
    let began = Instant::now();
    for _ in 0..steps {
        backend.step(&[Span { sequence: 0, tokens: &source.take(rows), outputs }])?;
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 / steps.max(1) as f64)
}

impl Profile {
    pub fn new(rows: usize, step_us: f64, steps: usize, mut entries: Vec<ProfileEntry>) -> Profile {
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.nanoseconds));
        let part = |entry: &ProfileEntry| Part {
            name: entry.name,
            launches: entry.calls as f64 / steps as f64,
            us: entry.nanoseconds as f64 / 1e3 / steps as f64,
            gb_s: (entry.weight_bytes > 0).then(|| entry.weight_bytes as f64 / entry.nanoseconds.max(1) as f64),
        };
        Profile { rows, drafts: false, step_us, parts: entries.iter().map(part).collect() }
    }

    pub fn of_drafts(self) -> Profile {
        Profile { drafts: true, ..self }
    }

    /// One profile for a chunk of the prompt, and one for each window at the prompt's depth.
    pub fn measure(backend: &mut dyn Backend, workload: &Workload) -> anyhow::Result<Vec<Profile>> {
        let limits = backend.limits();
        let decoded = workload.windows.iter().map(|window| workload.warmup + 2 * PROFILED_STEPS * window + 8);
        let needed = workload.depth + decoded.sum::<usize>();
        ensure!(needed <= limits.context, "--profile needs a context of {needed} tokens; raise --max-context");
        let mut source = TokenSource::new(!workload.seed, limits.vocabulary);
        let chunks = workload.depth.div_ceil(limits.rows);
        let rows = workload.depth / chunks;
        let step_us = feed(backend, &mut source, rows, chunks, 1)?;
        backend.truncate(0, 0);
        backend.profile(true)?;
        feed(backend, &mut source, rows, chunks, 1)?;
        let mut profiles = vec![Profile::new(rows, step_us, chunks, backend.profile(false)?)];
        for &window in &workload.windows {
            feed(backend, &mut source, window, workload.warmup.div_ceil(window), window)?;
            let step_us = feed(backend, &mut source, window, PROFILED_STEPS, window)?;
            backend.profile(true)?;
            feed(backend, &mut source, window, PROFILED_STEPS, window)?;
            profiles.push(Profile::new(window, step_us, PROFILED_STEPS, backend.profile(false)?));
        }
        backend.truncate(0, 0);
        Ok(profiles)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.parts.iter().map(|part| part.us).sum();
        let Profile { rows, step_us, .. } = self;
        let what = if self.drafts { format!("a chain of {rows} drafts") } else { format!("a step of {rows} tokens") };
        writeln!(f, "\n{what}: {step_us:.0} µs; on the card, timed launch by launch, {total:.0} µs")?;
        writeln!(f, "  {:<34}{:>9}{:>10}{:>10}{:>7}", "part", "launches", "µs", "µs each", "GB/s")?;
        for Part { name, launches, us, gb_s } in &self.parts {
            let speed = gb_s.map_or(String::new(), |speed| format!("{speed:.0}"));
            writeln!(f, "  {name:<34}{launches:>9.0}{us:>10.0}{:>10.1}{speed:>7}", us / launches)?;
        }
        Ok(())
    }
}
