//! The time of a chain of drafts, between steps that verify as many.

use std::time::{Duration, Instant};

use anyhow::ensure;
use cuesta_engine::DraftLayer;
use cuesta_model::{Backend, Span};
use serde::Serialize;

use super::profile::Profile;
use super::workload::{TokenSource, Workload};

const CHAIN: usize = 3;
const UNTIMED_CHAINS: usize = 8;
const TIMED_CHAINS: usize = 32;
const PROFILED_CHAINS: usize = 16;

#[derive(Serialize)]
pub struct Drafts {
    /// Drafts in a chain.
    pub count: usize,
    /// Tokens that each draft scores.
    pub vocabulary: usize,
    /// The median time of a chain, the choice of each token included.
    pub us: f64,
}

impl Drafts {
    /// With `profiles`, adds one for the chain.
    pub fn measure(
        backend: &mut dyn Backend,
        workload: &Workload,
        special: &[u32],
        profiles: Option<&mut Vec<Profile>>,
    ) -> anyhow::Result<Drafts> {
        let limits = backend.limits();
        let needed = workload.depth + (UNTIMED_CHAINS + TIMED_CHAINS + 1) * (CHAIN + 1);
        ensure!(needed <= limits.context, "timing drafts needs a context of {needed} tokens; raise --max-context");
        let mut source = TokenSource::new(!workload.seed, limits.vocabulary);
        for tokens in source.take(workload.depth).chunks(limits.rows) {
            backend.step(&[Span { sequence: 0, tokens, outputs: 1 }])?;
        }
        let mut layer = DraftLayer::new(limits.vocabulary, special);
        let mut chain = |backend: &mut dyn Backend, mut pending: Vec<u32>| {
            let began = Instant::now();
            for _ in 0..CHAIN {
                pending.push(layer.guess(backend, 0, &pending)?.token);
            }
            anyhow::Ok(began.elapsed())
        };
        let mut times = Vec::<Duration>::new();
        for _ in 0..UNTIMED_CHAINS + TIMED_CHAINS {
            backend.step(&[Span { sequence: 0, tokens: &source.take(CHAIN + 1), outputs: CHAIN + 1 }])?;
            times.push(chain(backend, source.take(1))?);
        }
        let us = times[UNTIMED_CHAINS..].select_nth_unstable(TIMED_CHAINS / 2).1.as_secs_f64() * 1e6;
        if let Some(profiles) = profiles {
            backend.profile(true)?;
            for _ in 0..PROFILED_CHAINS {
                backend.truncate(0, backend.tokens(0).len());
                chain(backend, source.take(1))?;
            }
            profiles.push(Profile::new(CHAIN, us, PROFILED_CHAINS, backend.profile(false)?).of_drafts());
        }
        backend.truncate(0, 0);
        Ok(Drafts { count: CHAIN, vocabulary: layer.tokens().len(), us })
    }
}
