//! What the conversation cache adds to a turn of a conversation of 100,000 tokens.
//!
//! The model is the tests' toy, whose steps and copies cost next to nothing, so the rest is the engine's own time.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/engine/toy.rs"]
mod toy;

use std::time::{Duration, Instant};

use cuesta_engine::{CacheOptions, Drafting, Engine, Event, Request};

use self::toy::{Shape, Toy, text};

const TOKENS: usize = 100_000;
const TURN_TOKENS: usize = 250;
const TIMED_TURNS: usize = 40;

fn main() {
    let cache = CacheOptions { ram_bytes: 1 << 30, ..CacheOptions::default() };
    let engine = Engine::start_with_cache(Toy::new(Shape::FULL).0, Drafting::off(), &cache);
    let conversation = text(0, TOKENS + TIMED_TURNS * TURN_TOKENS);
    let (mut to_lookup, mut to_token) = (Vec::new(), Vec::new());
    // Each turn leaves a checkpoint, and none is dropped, which is the worst case.
    for length in (TURN_TOKENS..=conversation.len()).step_by(TURN_TOKENS) {
        let request = Request::new(conversation[..length].to_vec(), 2);
        let began = Instant::now();
        let mut generation = engine.submit(request).unwrap();
        let Some(Event::Progress(progress)) = generation.next() else { panic!("a request begins with its progress") };
        let looked_up = began.elapsed();
        generation.find(|event| matches!(event, Event::Token(_))).unwrap();
        if length > TOKENS {
            assert!(progress.cached + TURN_TOKENS + 8 >= length);
            to_lookup.push(looked_up);
            to_token.push(began.elapsed());
        }
        generation.finish().unwrap();
        // A client takes at least this long to answer.
        std::thread::sleep(Duration::from_millis(5));
    }
    println!("{TIMED_TURNS} turns past {TOKENS} tokens, with {} checkpoints", engine.load().cache.checkpoints);
    for (name, mut times) in [("until the prefix is found", to_lookup), ("until the first token", to_token)] {
        times.sort();
        println!("{name:<26} median {:.2?}, slowest {:.2?}", times[TIMED_TURNS / 2], times[TIMED_TURNS - 1]);
    }
}
