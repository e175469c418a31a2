//! `cuesta bench`, on the CPU. Speeds are checked for sense, never for size.

mod common;

use common::{Outcome, Scratch, finish, fixture};
use serde_json::json;

const SHORT: &str = "--device cpu --pool-workers 1 --depth 20 --warmup 3 --tokens 6 --repeats 2";

fn bench(flags: &str) -> Outcome {
    finish(Scratch::new().command().arg("bench").arg(fixture("qwen-fused.gguf")).args(flags.split(' ')), "")
}

#[test]
fn one_load_serves_every_window() {
    let report = bench(&format!("{SHORT} --window 1,4 --json")).json();
    assert_eq!(
        [&report["synthetic"], &report["depth"], &report["peak_vram_mib"]],
        [&json!(false), &json!(20), &json!(null)]
    );
    assert_eq!(report["prompt"]["runs"].as_array().unwrap().len(), 4);
    let decode = report["decode"].as_array().unwrap();
    assert_eq!(decode.iter().map(|entry| &entry["window"]).collect::<Vec<_>>(), [1, 4]);
    for entry in decode {
        assert_eq!(entry["runs"].as_array().unwrap().len(), 2);
        assert!(entry["median"].as_f64().unwrap() > 0.0);
        assert_eq!(entry["experts"]["cpu_share"], 1.0);
    }
}

#[test]
fn parallel_requests_are_measured_against_one() {
    assert_eq!(bench(&format!("{SHORT} --json")).json()["parallel"], json!(null));
    let parallel = &bench(&format!("{SHORT} --parallel 3 --json")).json()["parallel"];
    assert_eq!([&parallel["one"], &parallel["together"]].map(|speed| speed["runs"].as_array().unwrap().len()), [2, 2]);
    assert!(parallel["requests"] == 3 && parallel["gain"].as_f64().unwrap() > 0.0);
}

#[test]
fn turns_follow_each_run_and_must_fit_the_context() {
    assert_eq!(bench(&format!("{SHORT} --json")).json()["turn_ms"], json!(null));
    let turns = format!("{SHORT} --turn 10 --turns 3 --turn-answer 2 --json --max-context");
    let times = &bench(&format!("{turns} 63")).json()["turn_ms"];
    assert!(times["runs"].as_array().unwrap().len() == 6 && times["median"].as_f64().unwrap() > 0.0);
    bench(&format!("{turns} 62")).fails_with(&["63 tokens"]);
}

#[test]
fn steps_grow_one_conversation_and_each_has_its_line() {
    let flags = "--device cpu --pool-workers 1 --warmup 0 --tokens 4 --json --steps";
    let outcome = bench(&format!("{flags} 10,15,40 --max-context 45"));
    let lines: Vec<serde_json::Value> = outcome.success().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines.iter().map(|line| &line["depth"]).collect::<Vec<_>>(), [10, 15, 40, 40]);
    assert_eq!(lines[3]["steps"], json!(lines[..3]));
    let one_run = bench("--device cpu --pool-workers 1 --warmup 0 --tokens 4 --json --depth 40 --repeats 1").json();
    assert_eq!(lines[3]["token_checksum"], one_run["token_checksum"]);
    bench(&format!("{flags} 10,14")).fails_with(&["--steps", "4 tokens"]);
    bench(&format!("{flags} 10 --window 1,4")).fails_with(&["one --window"]);
}

#[test]
fn the_seed_alone_chooses_the_tokens() {
    let checksum = |flags| bench(&format!("{SHORT} --json {flags}")).json()["token_checksum"].as_u64().unwrap();
    assert_eq!(checksum("--seed 1"), checksum("--seed 1 --window 4"));
    assert_ne!(checksum("--seed 1"), checksum("--seed 2"));
}

#[test]
fn simulated_drafts_cost_steps_but_change_no_token() {
    let flags =
        "--device cpu --pool-workers 1 --depth 9 --warmup 0 --tokens 120 --repeats 1 --turn 5 --turns 1 --window 4";
    let plain = bench(&format!("{flags} --json")).json();
    assert_eq!([&plain["drafts_simulated"], &plain["decode"][0]["tokens_per_step"]], [&json!(false), &json!(4.0)]);
    for (chance, expected) in [(0.0, 1.0..=1.0), (0.63, 1.8..=2.8), (1.0, 4.0..=4.0)] {
        // The turn fails unless the rejected drafts have left the conversation.
        let report = bench(&format!("{flags} --json --draft-acceptance {chance}")).json();
        assert!(expected.contains(&report["decode"][0]["tokens_per_step"].as_f64().unwrap()), "{report}");
        assert!(report["drafts_simulated"] == true && report["simulated_draft_acceptance"] == chance);
        assert_eq!(report["token_checksum"], plain["token_checksum"]);
    }
    let text = bench(&format!("{flags} --draft-acceptance 0.5"));
    assert!(text.success().contains("simulated drafts") && text.stdout.contains("no draft layer"));
    bench("--draft-acceptance 0.5").fails_with(&["--window"]);
    bench("--draft-acceptance 1.5 --window 2").fails_with(&["--draft-acceptance"]);
}

#[test]
fn routing_is_measured_on_request_in_any_context() {
    assert_eq!(bench(&format!("{SHORT} --json")).json()["routing"], json!(null));
    let routing = &bench(&format!("{SHORT} --json --max-context 27 --routing-seconds 60")).json()["routing"];
    assert_eq!([&routing["scattered_tokens"], &routing["run_tokens"]], [512, 1024]);
    for (name, count) in [("top_shares", 3), ("distinct_experts", 6), ("lru_hit_rates", 4)] {
        let figures: Vec<f64> =
            routing[name].as_array().unwrap().iter().map(|pair| pair[1].as_f64().unwrap()).collect();
        assert!(figures.len() == count && figures.is_sorted() && figures[0] < figures[count - 1], "{routing}");
    }
}

#[test]
fn the_table_names_each_figure() {
    let outcome = bench(SHORT);
    for label in ["load", "prompt", "decode, window 1", "over 2 runs", "100.0% on the CPU"] {
        assert!(outcome.success().contains(label), "no {label:?} in {outcome:#?}");
    }
    assert!(!outcome.stdout.contains("synthetic:"));
}

#[test]
fn the_runs_must_fit_the_context() {
    bench(&format!("{SHORT} --max-context 27")).success();
    bench(&format!("{SHORT} --max-context 26")).fails_with(&["27 tokens", "--max-context"]);
    bench("--device cpu --depth 16000000").fails_with(&["16000513 tokens", "--depth"]);
}

#[test]
fn senseless_flags_are_refused() {
    for flags in
        ["--window 9", "--window 1,", "--repeats 0", "--tokens 0", "--synthetic q2_0", "--layers 4", "--write-only"]
    {
        bench(flags).fails_with(&[flags.split(' ').next().unwrap()]);
    }
}

#[test]
fn a_synthetic_model_is_checked_before_it_is_written() {
    let scratch = Scratch::new();
    let run = |flags: &str| scratch.run(["bench", "--synthetic"].into_iter().chain(flags.split(' ')));
    run("q4").fails_with(&["q2_0, iq3_s, ud-iq4_xs, ud-q4_k_xl and qwen3.6"]);
    run("q2_0 --layers 3").fails_with(&["4 to 48 layers"]);
    run("IQ3_S --ngram-rows 0").fails_with(&["n-gram head"]);
    run("q2_0 --expert-format f16").fails_with(&["the block formats are", "NVFP4"]);
    let mine = scratch.write("mine.gguf", "precious");
    run("q2_0 --synthetic-file mine.gguf").fails_with(&["mine.gguf", "not a synthetic model"]);
    assert_eq!(std::fs::read(mine).unwrap(), b"precious");
}
