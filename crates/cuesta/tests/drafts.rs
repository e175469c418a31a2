//! The draft layer's flags, and how its sidecar is found.

mod common;

use std::path::PathBuf;

use common::{Outcome, Scratch, finish, fixture};
use cuesta_formats::{Gguf, Writer};
use serde_json::Value;

fn sidecar() -> PathBuf {
    fixture("drafts/mtp-qwen-fused.gguf")
}

/// With the model at `release/q4/model.gguf`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    place(&scratch, fixture("qwen-fused.gguf"), "release/q4/model.gguf");
    scratch
}

fn place(scratch: &Scratch, from: PathBuf, to: &str) {
    let to = scratch.path().join(to);
    std::fs::create_dir_all(to.parent().unwrap()).unwrap();
    std::fs::copy(from, to).unwrap();
}

fn cuesta(scratch: &Scratch, command: &str, flags: &str) -> Outcome {
    let common = [command, "release/q4/model.gguf", "--device", "cpu", "--pool-workers", "1"];
    finish(scratch.command().args(common).args(flags.split_whitespace()), "")
}

fn answer(scratch: &Scratch, flags: &str) -> Outcome {
    cuesta(scratch, "run", &format!("--raw -p river -n 12 --seed 1 --spec-fixed --suffix-draft 0 {flags}"))
}

#[test]
fn a_sidecar_is_found_and_changes_no_answer() {
    for path in ["release/q4/mtp-a.gguf", "release/q4/mtp/mtp-a.gguf", "release/MTP/MTP-A.GGUF"] {
        let scratch = scratch();
        place(&scratch, sidecar(), path);
        place(&scratch, fixture("drafts/mtp-qwen-odd.gguf"), "release/q4/mtp-other.gguf");
        let drafted = answer(&scratch, "");
        for words in ["passing over", "drafting with", " accepted of "] {
            assert!(drafted.stderr.contains(words), "no {words:?} in {drafted:#?}");
        }
        for flags in ["--spec 0", "--mtp none", "--spec-min-p 1"] {
            let plain = answer(&scratch, flags);
            assert_eq!(plain.success(), drafted.success());
            assert!(!plain.stderr.contains(" accepted of "), "{plain:#?}");
        }
    }
}

#[test]
fn a_layer_inside_the_model_drafts_as_its_sidecar_does() {
    let scratch = scratch();
    place(&scratch, sidecar(), "layer.gguf");
    scratch.write("cases.json", r#"{"cases":[{"tokens":[1,2,3],"continuation":[4,5]}]}"#);
    let expected = cuesta(&scratch, "score", "--cases cases.json --drafts 3 --mtp layer.gguf").json();

    let files = [fixture("qwen-fused.gguf"), sidecar()].map(|path| Gguf::open(&path).unwrap());
    let mut metadata = files[0].header().metadata().clone();
    for key in ["block_count", "nextn_predict_layers", "attention.compress_ratios"].map(|key| format!("qwen4exp.{key}"))
    {
        metadata.insert(&key, files[1].header().metadata().get(&key).unwrap().clone());
    }
    let tensors = || files.iter().flat_map(|file| file.header().tensors().iter().map(move |tensor| (file, tensor)));
    let shapes = tensors().map(|(_, tensor)| (tensor.name.clone(), tensor.shape.clone(), tensor.format));
    let path = scratch.path().join("release/q4/model.gguf");
    let writer = Writer::create(&path, &metadata, shapes.collect::<Vec<_>>()).unwrap();
    for (index, (file, tensor)) in tensors().enumerate() {
        writer.write(index, 0, file.tensor_bytes(tensor)).unwrap();
    }
    writer.finish().unwrap();
    assert_eq!(cuesta(&scratch, "score", "--cases cases.json --drafts 3").json(), expected);
    assert_eq!(answer(&scratch, "").success(), answer(&scratch, "--spec 0").success());
}

#[test]
fn a_wrong_sidecar_or_flag_is_explained() {
    let scratch = scratch();
    place(&scratch, fixture("drafts/mtp-qwen-odd.gguf"), "other.gguf");
    answer(&scratch, "--mtp other.gguf").fails_with(&["other.gguf", "embedding_length"]);
    answer(&scratch, "--mtp release/q4/model.gguf").fails_with(&["no draft layer"]);
    answer(&scratch, "--mtp absent.gguf").fails_with(&["absent.gguf"]);
    answer(&scratch, "--mtp release").fails_with(&["folder", "cuesta pull"]);
    answer(&scratch, "--spec 9").fails_with(&["--spec"]);
    answer(&scratch, "--spec-min-p 1.5").fails_with(&["from 0 to 1"]);
    scratch.write("cases.json", r#"{"cases":[]}"#);
    cuesta(&scratch, "score", "--cases cases.json --drafts 3").fails_with(&["--mtp"]);
}

#[test]
fn score_prints_the_drafts_of_transformers() {
    let scratch = scratch();
    place(&scratch, sidecar(), "layer.gguf");
    place(&scratch, fixture("drafts/qwen-fused.json"), "cases.json");
    let found = cuesta(&scratch, "score", "--cases cases.json --drafts 3 --mtp layer.gguf --precision f32").json();
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("drafts/qwen-fused.json")).unwrap()).unwrap();
    let best = |chain: &Value| chain.as_array().unwrap().iter().map(|top| top[0][0].clone()).collect::<Value>();
    let chains: Value = expected["cases"][1]["chains"].as_array().unwrap().iter().map(best).collect();
    assert_eq!(found["cases"][1]["drafts"], chains);
    assert_eq!(found["cases"][1]["draft_top"][0][0][0], chains[0][0]);
}

#[test]
fn bench_times_drafting_and_sampling() {
    let scratch = scratch();
    place(&scratch, sidecar(), "layer.gguf");
    let flags = "--mtp layer.gguf --depth 20 --warmup 0 --tokens 8 --repeats 1 --window 1,4 --profile --json";
    let report = cuesta(&scratch, "bench", flags).json();
    assert!(report["decode"][0]["draft_share"].is_null());
    assert!(report["decode"][1]["draft_share"].as_f64().unwrap() > 0.0);
    for figure in ["greedy_us", "sampled_us", "draft_us"] {
        assert!(report["profiles"][2]["host"][figure].as_f64().unwrap() > 0.0, "{report}");
    }
}
