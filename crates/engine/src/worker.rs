//! The engine's thread: admits requests, runs the steps that the scheduler plans, and retires what has ended.

use std::sync::PoisonError;
use std::time::Instant;

use cuesta_model::{Backend, Limits, Span, StepError};

use crate::drafts::Drafter;
use crate::handle::{Shared, Slot};
use crate::job::{Job, Waiting};
use crate::schedule::{Need, Phase, Scheduler, Step};
use crate::sequences::Sequences;
use crate::{Drafting, EngineError, Event, FinishReason, reuse};

pub(crate) struct Worker<'a> {
    /// Before the backend, so that readers hear of a failure without waiting for its release.
    jobs: Vec<Job>,
    backend: Box<dyn Backend>,
    shared: &'a Shared,
    limits: Limits,
    sequences: Sequences,
    scheduler: Scheduler,
    drafter: Drafter,
    steps: u64,
}

impl<'a> Worker<'a> {
    pub fn new(backend: Box<dyn Backend>, shared: &'a Shared, drafting: Drafting) -> Self {
        let drafter = Drafter::new(drafting, &*backend);
        let limits = backend.limits();
        let sequences = Sequences::new(limits.sequences);
        Self {
            jobs: Vec::new(),
            backend,
            shared,
            limits,
            sequences,
            scheduler: Scheduler::default(),
            drafter,
            steps: 0,
        }
    }

    /// Serves until the engine is stopped, or returns the backend's failure.
    pub fn run(&mut self) -> Result<(), String> {
        loop {
            let mut state = self.shared.lock();
            state.step_began = None;
            state.slots.clear();
            state.slots.extend((0..self.limits.sequences).map(|sequence| self.slot(sequence)));
            while state.stopped.is_none() && state.queue.is_empty() && self.jobs.is_empty() {
                state = self.shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            if state.stopped.is_some() {
                return Ok(());
            }
            state.step_began = Some(Instant::now());
            let next = if self.sequences.any_idle() { state.queue.pop_front() } else { None };
            drop(state);
            match next {
                Some(waiting) => self.admit(waiting)?,
                None => self.step()?,
            }
            self.retire();
        }
    }

    fn slot(&self, sequence: usize) -> Slot {
        let job = self.jobs.iter().find(|job| job.sequence == sequence);
        let tokens = self.backend.tokens(sequence).len();
        Slot { busy: job.is_some(), reading: job.is_some_and(Job::is_reading), tokens }
    }

    fn admit(&mut self, waiting: Waiting) -> Result<(), String> {
        if waiting.outlet.is_abandoned() {
            return Ok(());
        }
        let started = Instant::now();
        match self.sequences.claim(&mut *self.backend, &waiting.request.prompt, waiting.request.cache_prompt) {
            Ok(sequence) => {
                let job = Job::new(waiting, started, sequence, self.backend.tokens(sequence).len());
                job.report_progress();
                self.jobs.push(job);
            }
            Err(StepError::Refused(reason)) => waiting.outlet.send(Event::Failed(EngineError::Step(reason))),
            Err(StepError::Failed(reason)) => {
                // Recorded while the stream is still open, so that its reader gets the reason.
                self.shared.lock().stopped.get_or_insert_with(|| reason.clone());
                return Err(reason);
            }
        }
        Ok(())
    }

    fn need(&self, job: &Job) -> Need {
        if !job.is_reading() {
            return Need { phase: Phase::Decode, rows: job.window(), served: job.served };
        }
        let mut pause = job.request.prompt.len();
        if job.request.cache_prompt {
            pause = reuse::next_pause(job.position, pause, self.sequences.newest_checkpoint(job.sequence));
        }
        Need { phase: Phase::Read, rows: pause - job.position, served: job.served }
    }

    fn step(&mut self) -> Result<(), String> {
        let needs: Vec<_> = self.jobs.iter().map(|job| self.need(job)).collect();
        let Some(step) = self.scheduler.plan(&needs, &self.limits) else { return Ok(()) };
        let began = Instant::now();
        match self.execute(&step) {
            Ok(()) => {}
            Err(StepError::Failed(reason)) => return Err(reason),
            Err(StepError::Refused(reason)) => {
                step.grants.iter().for_each(|&(index, _)| self.jobs[index].outcome = Some(Err(reason.clone())));
            }
        }
        self.scheduler.record(step.phase, began.elapsed());
        Ok(())
    }

    fn execute(&mut self, step: &Step) -> Result<(), StepError> {
        self.steps += 1;
        for &(index, rows) in &step.grants {
            let job = &mut self.jobs[index];
            if job.is_reading() && job.request.cache_prompt {
                self.sequences.checkpoint_if_due(&mut *self.backend, job.sequence, job.request.prompt.len())?;
            }
            if !job.is_reading() && job.counters_before.is_none() {
                job.counters_before = Some(self.backend.counters());
            }
            job.served = self.steps;
            job.prepare(rows);
        }
        if step.phase == Phase::Decode {
            let granted: Vec<usize> = step.grants.iter().map(|&(index, _)| index).collect();
            self.drafter.propose(&mut *self.backend, &mut self.jobs, &granted)?;
        }
        let jobs = step.grants.iter().map(|&(index, _)| &self.jobs[index]);
        let spans: Vec<_> =
            jobs.map(|job| Span { sequence: job.sequence, tokens: &job.feed, outputs: job.outputs() }).collect();
        let expected = spans.iter().map(|span| span.outputs).sum::<usize>() * self.limits.vocabulary;
        let began = Instant::now();
        let logits = self.backend.step(&spans)?;
        if step.phase == Phase::Decode {
            self.drafter.record_step(spans.iter().map(|span| span.tokens.len()).sum(), began.elapsed());
        }
        if logits.len() != expected {
            return Err(StepError::Failed(format!("the backend gave {} logits instead of {expected}", logits.len())));
        }
        let mut rows = logits.chunks_exact(self.limits.vocabulary);
        for &(index, _) in &step.grants {
            let job = &mut self.jobs[index];
            job.advance(rows.by_ref().take(job.outputs()));
        }
        for &(index, _) in &step.grants {
            self.drafter.settle(&mut *self.backend, &self.jobs[index])?;
        }
        Ok(())
    }

    fn retire(&mut self) {
        for mut job in self.jobs.extract_if(.., |job| job.outcome.is_some() || job.outlet.is_cancelled()) {
            let counters = self.backend.counters();
            self.shared.lock().counters = counters;
            self.sequences.release(job.sequence);
            let event = match job.outcome.take().unwrap_or(Ok(FinishReason::Cancelled)) {
                Ok(reason) => Event::Finished(job.summary(reason, counters)),
                Err(reason) => {
                    self.sequences.clear(&mut *self.backend, job.sequence);
                    Event::Failed(EngineError::Step(reason))
                }
            };
            job.outlet.send(event);
        }
    }
}
