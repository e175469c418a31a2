//! Each call that the engine makes to the driver, with each kind of fault, at each time.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use crate::common::Scratch;
use crate::served::{FAULT_FILE, RIGHT_ANSWER, SILENCE, Served, inject, question, receive, signal, tokens};

/// Out of memory, an invalid value, and the three that `crates/emulator/cpp/fault.h` names.
const KINDS: [&str; 5] = ["2", "lose", "hang", "1", "crash"];
/// Six steps down, each after two failures, and then five.
const MOST_STARTS: usize = 17;
/// Most of them wait for a deadline.
const AT_ONCE: usize = 12;

#[derive(Clone, Debug)]
struct Place {
    call: String,
    /// Calls of the start that come before it, or none for the first in a request.
    skip: Option<usize>,
}

/// The first and the last use of each call in a start, and the first in a request.
fn places() -> Vec<Place> {
    let scratch = Scratch::new();
    let take_counts = || {
        let text = std::fs::read_to_string(scratch.path().join(FAULT_FILE)).unwrap();
        inject(&scratch, "record");
        let mut counts = BTreeMap::new();
        text.lines().skip(1).for_each(|call| *counts.entry(call.to_owned()).or_insert(0) += 1);
        counts
    };
    inject(&scratch, "record");
    let served = Served::start(&scratch, "").ready();
    let start = take_counts();
    assert_eq!(served.answer(), *RIGHT_ANSWER);
    let mut places: Vec<_> = take_counts().into_keys().map(|call| Place { call, skip: None }).collect();
    for (call, count) in start {
        // How often the engine polls depends on the machine's speed.
        let last = (count > 1 && !call.ends_with("Query")).then_some(count - 1);
        places.extend([0].into_iter().chain(last).map(|skip| Place { call: call.clone(), skip: Some(skip) }));
    }
    places
}

/// Says whether the fault struck. It must end in the right answer or in a diagnosis, and leave no process.
fn run(Place { call, skip }: &Place, kind: &str, times: &str) -> bool {
    let (scratch, order) = (Scratch::new(), format!("{call} {kind} {} {times}", skip.unwrap_or(0)));
    skip.inspect(|_| inject(&scratch, &order));
    let mut served = Served::start(&scratch, if kind == "hang" { SILENCE } else { "" });
    served.wait_until(|served| served.is_gone() || served.log().contains("ready at"));
    if skip.is_none() {
        inject(&scratch, &order);
    }
    let replies = (0..MOST_STARTS).map_while(|_| served.send("/v1/completions", Some(question())).and_then(receive));
    let reply = replies.inspect(|(status, reply)| assert!(matches!(status, 200 | 503), "{order}: {reply}"));
    if let Some((_, reply)) = { reply }.find(|(status, _)| *status == 200) {
        assert_eq!(tokens(&reply), *RIGHT_ANSWER, "{order}\n{}", served.log());
        let on_card = served.get("/models").0 == 200 && served.log().contains("on Emulated card");
        assert!(on_card || served.log().contains("running on the processor alone"), "{order}\n{}", served.log());
        signal(served.id(), libc::SIGKILL);
        served.exit_code();
    } else {
        let cause = match kind {
            "crash" => "SIGABRT",
            "lose" => "(719)",
            _ => call,
        };
        served.gives_up_with(&["the engine failed while ", cause, "docs/troubleshooting.md"]);
    }
    assert!(served.log().matches("Restarting").count() < MOST_STARTS, "{order}\n{}", served.log());
    served.log().contains("injecting")
}

fn run_all(cases: Vec<(Place, &str, &str)>) {
    let (total, left) = (cases.len(), Mutex::new(cases));
    let next = || left.lock().unwrap().pop();
    let work = || std::iter::from_fn(next).filter(|(place, kind, times)| run(place, kind, times)).count();
    let struck: usize =
        thread::scope(|scope| [(); AT_ONCE].map(|()| scope.spawn(work)).map(|worker| worker.join().unwrap()))
            .iter()
            .sum();
    println!("{total} cases, and the fault struck in {struck}");
    assert!(total > 40 && 10 * struck >= 9 * total, "the fault struck in {struck} of {total} cases");
}

/// A lasting hang costs a deadline for each step down, so here a hang comes once.
#[test]
fn a_fault_at_any_call_ends_in_the_right_answer_or_a_diagnosis() {
    let case = |(index, place)| {
        let kind = KINDS[index % KINDS.len()];
        (place, kind, if kind == "hang" || index % 2 == 0 { "once" } else { "always" })
    };
    run_all(places().into_iter().enumerate().map(case).collect());
}

#[test]
#[ignore = "takes minutes"]
fn every_fault_at_every_call() {
    let kinds = || KINDS.into_iter().flat_map(|kind| [(kind, "once"), (kind, "always")]);
    run_all(places().iter().flat_map(|place| kinds().map(|(kind, times)| (place.clone(), kind, times))).collect());
}
