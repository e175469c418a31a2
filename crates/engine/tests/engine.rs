//! The engine over a toy recurrent model that enforces the backend's contract.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuesta_engine::{Engine, EngineError, Event, FinishReason, QUEUE_LIMIT, Request, Summary};
use cuesta_model::{Backend, Checkpoint, Counters, Limits, MAX_WINDOW, Span, StepError};

const VOCABULARY: usize = 100;
const GIVES_NAN: u32 = 97;
const FAILS: u32 = 98;
const PANICS: u32 = 99;

/// The rows of each span of each step.
type Steps = Arc<Mutex<Vec<Vec<usize>>>>;

/// The likeliest token is a hash of the whole sequence, so any wrong reuse changes the answer.
struct Toy {
    limits: Limits,
    tokens: Vec<Vec<u32>>,
    logits: Vec<f32>,
    steps: Steps,
    /// The first step waits for this to close.
    gate: Option<Receiver<()>>,
}

fn next_token(tokens: &[u32]) -> u32 {
    tokens.iter().fold(7, |hash, &token| (hash * 31 + token) % 1_000_003) % 90
}

fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

fn fingerprint(tokens: &[u32]) -> Vec<u8> {
    tokens.iter().map(|&token| token as u8).collect()
}

impl Backend for Toy {
    fn device_name(&self) -> String {
        "toy".into()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn tokens(&self, sequence: usize) -> &[u32] {
        &self.tokens[sequence]
    }

    fn step(&mut self, spans: &[Span<'_>]) -> Result<&[f32], StepError> {
        if let Some(gate) = self.gate.take() {
            let _ = gate.recv_timeout(Duration::from_secs(60));
        }
        assert!(spans.iter().map(|span| span.tokens.len()).sum::<usize>() <= self.limits.rows);
        assert!(spans.iter().map(|span| span.outputs).sum::<usize>() <= self.limits.outputs);
        self.steps.lock().unwrap().push(spans.iter().map(|span| span.tokens.len()).collect());
        self.logits.clear();
        for span in spans {
            assert!(!span.tokens.is_empty() && !span.tokens.contains(&PANICS));
            if span.tokens.contains(&FAILS) {
                return Err(StepError::Failed("the card fell off".into()));
            }
            let tokens = &mut self.tokens[span.sequence];
            tokens.extend(span.tokens);
            assert!(tokens.len() <= self.limits.context);
            for end in tokens.len() + 1 - span.outputs..=tokens.len() {
                let mut row = [0.0; VOCABULARY];
                row[next_token(&tokens[..end]) as usize] = if tokens.contains(&GIVES_NAN) { f32::NAN } else { 5.0 };
                self.logits.extend(row);
            }
        }
        Ok(&self.logits)
    }

    fn truncate(&mut self, sequence: usize, length: usize) -> bool {
        let possible = length == 0 || length == self.tokens[sequence].len();
        if possible {
            self.tokens[sequence].truncate(length);
        }
        possible
    }

    fn checkpoint(&mut self, sequence: usize) -> Result<Checkpoint, StepError> {
        Ok(Checkpoint { length: self.tokens[sequence].len(), bytes: fingerprint(&self.tokens[sequence]) })
    }

    fn restore(&mut self, sequence: usize, checkpoint: &Checkpoint) -> Result<(), StepError> {
        self.tokens[sequence].truncate(checkpoint.length);
        assert_eq!(fingerprint(&self.tokens[sequence]), checkpoint.bytes, "a stale checkpoint");
        Ok(())
    }

    fn counters(&self) -> Counters {
        Counters { experts_cached: self.steps.lock().unwrap().len() as u64, ..Counters::default() }
    }
}

/// An engine that makes no step until the sender is dropped.
fn start_held(sequences: usize, context: usize) -> (Engine, Steps, Sender<()>) {
    let limits = Limits { sequences, context, rows: 32, outputs: MAX_WINDOW, vocabulary: VOCABULARY };
    let (hold, gate) = channel();
    let steps = Steps::default();
    let toy = Toy { limits, tokens: vec![vec![]; sequences], logits: vec![], steps: steps.clone(), gate: Some(gate) };
    (Engine::start(Box::new(toy)), steps, hold)
}

fn start(sequences: usize) -> (Engine, Steps) {
    let (engine, steps, _) = start_held(sequences, 1000);
    (engine, steps)
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..90)).collect()
}

/// Runs a greedy request and checks its answer.
fn answer(engine: &Engine, prompt: &[u32], count: usize) -> Summary {
    let (tokens, summary) = engine.submit(Request::new(prompt.to_vec(), count)).unwrap().finish().unwrap();
    assert_eq!(tokens.iter().map(|token| token.id).collect::<Vec<_>>(), expected(prompt, summary.generated_tokens));
    assert_eq!(summary.cached_tokens + summary.read_tokens, prompt.len());
    summary
}

#[test]
fn a_prompt_is_read_in_chunks_and_decoded_until_a_limit() {
    let (engine, steps) = start(1);
    let summary = answer(&engine, &text(1, 80), 3);
    assert_eq!(steps.lock().unwrap().concat(), [32, 32, 8, 8, 1, 1]);
    assert_eq!((summary.reason, summary.experts.experts_cached), (FinishReason::Length, 2));
    assert_eq!(engine.counters().experts_cached, 6);
    assert_eq!(answer(&engine, &text(2, 995), usize::MAX).generated_tokens, 5);

    let request = Request { stop_tokens: vec![expected(&[1], 2)[1]], ..Request::new(vec![1], 50) };
    let (_, summary) = engine.submit(request).unwrap().finish().unwrap();
    assert_eq!((summary.reason, summary.generated_tokens), (FinishReason::Stop, 2));
}

#[test]
fn retries_follow_ups_and_edits_do_not_read_the_conversation_again() {
    let (engine, _) = start(1);
    let first = text(1, 300);
    answer(&engine, &first, 20);
    assert_eq!(answer(&engine, &first, 20).read_tokens, 8, "a retry");
    let second = [&first[..297], &text(2, 103)].concat();
    assert_eq!(answer(&engine, &second, 20).cached_tokens, 292, "a follow-up that spells the answer otherwise");
    let edited = [&second[..350], &text(3, 50)].concat();
    assert_eq!(answer(&engine, &edited, 20).cached_tokens, 292, "an edit of the last turn");
    let third = [edited.clone(), expected(&edited, 20), text(4, 30)].concat();
    assert_eq!(answer(&engine, &third, 20).cached_tokens, 419, "a follow-up that quotes the answer");

    let uncached = Request { cache_prompt: false, ..Request::new(third, 1) };
    assert_eq!(engine.submit(uncached).unwrap().finish().unwrap().1.cached_tokens, 0);
}

#[test]
fn reuse_batching_and_cancelling_never_change_an_answer() {
    let (engine, _) = start(3);
    let mut random = fastrand::Rng::with_seed(5);
    let mut prompts = vec![text(0, 100)];
    for _ in 0..60 {
        let mut running = Vec::new();
        for _ in 0..random.usize(1..6) {
            let base = &prompts[random.usize(prompts.len().saturating_sub(4)..prompts.len())];
            let kept = base.len().saturating_sub(random.usize(..60)).clamp(1, 800);
            let prompt = [&base[..kept], &text(random.u64(..), random.usize(..90))].concat();
            let generation = engine.submit(Request::new(prompt.clone(), 12)).unwrap();
            if random.u8(..4) > 0 {
                running.push((expected(&prompt, 12), generation));
            }
            prompts.push(prompt);
        }
        for (expected, generation) in running {
            assert_eq!(generation.finish().unwrap().0.iter().map(|token| token.id).collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn requests_are_decoded_together() {
    let (engine, steps, hold) = start_held(4, usize::MAX);
    let endless: Vec<_> = (0..3).map(|seed| engine.submit(Request::new(text(seed, 5), usize::MAX)).unwrap()).collect();
    drop(hold);
    answer(&engine, &text(9, 5), 10);
    drop(endless);
    assert!(steps.lock().unwrap().contains(&vec![1; 4]));
}

#[test]
fn forced_tokens_are_fed_in_windows() {
    let (engine, steps) = start(1);
    let forced = text(2, 10);
    let request = Request { forced: forced.clone(), window: 4, logprobs: Some(1), ..Request::new(vec![1, 2], 12) };
    let (tokens, _) = engine.submit(request).unwrap().finish().unwrap();
    assert_eq!(steps.lock().unwrap().concat(), [2, 4, 4, 2, 1]);
    let mut sequence = vec![1, 2];
    for (index, token) in tokens.iter().enumerate() {
        assert_eq!(token.sampled, next_token(&sequence));
        assert_eq!(token.id, forced.get(index).copied().unwrap_or(token.sampled));
        assert_eq!(token.logprobs.as_ref().unwrap().top[0].0, token.sampled);
        sequence.push(token.id);
    }
    assert_eq!(tokens.len(), 12);
}

#[test]
fn cancelling_or_dropping_frees_the_sequence() {
    let (engine, _, _) = start_held(1, usize::MAX);
    let mut generation = engine.submit(Request::new(vec![1], usize::MAX)).unwrap();
    assert!(generation.any(|event| matches!(event, Event::Token(_))));
    generation.cancel();
    assert_eq!(generation.finish().unwrap().1.reason, FinishReason::Cancelled);
    engine.submit(Request::new(vec![2], usize::MAX)).unwrap().next();
    answer(&engine, &[3], 2);
}

#[test]
fn the_queue_is_bounded_and_forgets_who_left() {
    let (engine, _, hold) = start_held(1, 1000);
    let submit = || engine.submit(Request::new(vec![1], 1));
    let mut running = submit().unwrap();
    running.next();
    let mut waiting: Vec<_> = (0..QUEUE_LIMIT).map(|_| submit().unwrap()).collect();
    assert_eq!(submit().err(), Some(EngineError::QueueFull(QUEUE_LIMIT)));
    waiting.pop();
    let last = submit().unwrap();
    drop(hold);
    assert_eq!(last.finish().unwrap().0.len(), 1);
}

#[test]
fn bad_requests_are_refused_at_once() {
    let (engine, _) = start(1);
    let refusal = |request| engine.submit(request).err().unwrap().to_string();
    assert!(refusal(Request::new(vec![], 1)).contains("`prompt`"));
    assert!(refusal(Request::new(vec![100], 1)).contains("token 100"));
    assert!(refusal(Request::new(vec![1], 0)).contains("`max_tokens`"));
    assert!(refusal(Request::new(vec![1; 1000], 1)).contains("exceeds the context window"));
    assert!(refusal(Request { window: 9, ..Request::new(vec![1], 1) }).contains("`window`"));
}

#[test]
fn nan_fails_the_request_but_a_failed_backend_stops_the_engine() {
    for (token, reason) in [(FAILS, "the card fell off"), (PANICS, "panicked")] {
        let (engine, _) = start(1);
        let error = |token| engine.submit(Request::new(vec![token], 1)).and_then(|run| run.finish()).unwrap_err();
        assert!(error(GIVES_NAN).to_string().contains("not finite"));
        answer(&engine, &[1], 2);
        assert!(error(token).to_string().contains(reason));
        assert_eq!(engine.health(), Err(error(1)));
    }
}
