//! The terminal closes.

use serde_json::json;

use crate::common::Scratch;
use crate::served::{Served, signal};

#[test]
fn conversations_are_saved_when_the_terminal_closes() {
    // SAFETY: takes no pointer. The server would inherit an ignored signal from a test run under `nohup`.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
    let scratch = Scratch::new();
    let reused = |served: &Served, tokens: u32| {
        let question = json!({"prompt": Vec::from_iter(1..tokens), "max_tokens": 1});
        served.post("/v1/completions", question).1["timings"]["cache_n"].as_u64().unwrap()
    };
    let mut served = Served::start(&scratch, "--device cpu").ready();
    assert!(reused(&served, 160) == 0 && reused(&served, 200) > 0);
    signal(-served.id(), libc::SIGHUP);
    assert_eq!(served.exit_code(), Some(0), "{}", served.log());
    assert!(reused(&Served::start(&scratch, "--device cpu").ready(), 220) >= 128);
}
