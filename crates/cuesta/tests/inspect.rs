//! `cuesta inspect` on sound files, sidecars and files that cannot be run.

#[path = "../../hub/tests/common/checkpoint.rs"]
mod checkpoint;
mod common;

use checkpoint::Checkpoint;
use common::Scratch;
use cuesta_formats::{Format, Metadata, Writer};
use serde_json::json;

fn write_gguf(scratch: &Scratch, name: &str, architecture: &str) {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.name", "a\x1b[2Jb");
    Writer::create(&scratch.path().join(name), &metadata, [("x".into(), vec![4], Format::F32)])
        .unwrap()
        .finish()
        .unwrap();
}

#[test]
fn a_checkpoint_is_described_in_text_and_in_json() {
    let scratch = Scratch::new();
    Checkpoint::new().write(&scratch.path().join("tiny"));
    let report = scratch.run(["inspect", "tiny", "--json", "--quant", "f16"]).json();
    assert_eq!(report["architecture"], "granitemoe");
    assert_eq!((&report["loads"], &report["experts"], &report["vocabulary"]), (&json!(true), &json!(3), &json!(8)));
    assert_eq!(report["parts"]["experts"], json!({ "tensors": 3, "parameters": 2304, "bytes": 4608 }));
    assert_eq!(report["metadata"]["granitemoe.attention.layer_norm_rms_epsilon"], 1e-6);
    assert_eq!(report["tensors"][0]["shape"], json!([32, 8]));

    let text = scratch.run(["inspect", report["files"][0]["path"].as_str().unwrap(), "--tensors", "--metadata"]);
    for words in ["3 a layer, 2 used", "loads          yes", "blk.0.ffn_up_exps.weight", "tokenizer.ggml.merges"] {
        assert!(text.success().contains(words), "no {words:?} in {text:#?}");
    }
}

#[test]
fn an_unknown_architecture_is_described_and_then_refused() {
    let scratch = Scratch::new();
    write_gguf(&scratch, "other.gguf", "mamba");
    let outcome = scratch.run(["inspect", "other.gguf", "--metadata"]);
    outcome.fails_with(&["other.gguf", "mamba", "qwen4exp"]);
    assert!(outcome.stdout.contains("mamba") && !outcome.stdout.contains('\x1b'), "{outcome:#?}");
}

#[test]
fn a_sidecar_is_sound_though_it_does_not_load() {
    let scratch = Scratch::new();
    write_gguf(&scratch, "mmproj.gguf", "clip");
    let report = scratch.run(["inspect", "mmproj.gguf", "--json"]).json();
    assert_eq!(report["loads"], false);
    assert!(report["problem"].as_str().unwrap().contains("vision"));
}

#[test]
fn bad_files_are_named_with_their_cause() {
    let scratch = Scratch::new();
    let absurd = [&b"GGUF\x03\0\0\0"[..], &[0xff; 16]].concat();
    for (bytes, cause) in [(&b""[..], "empty"), (b"<html>", "HTML"), (b"GGUF\x03", "cut short"), (&absurd, "tensors")] {
        scratch.write("bad.gguf", bytes);
        scratch.run(["inspect", "bad.gguf"]).fails_with(&["bad.gguf", cause]);
    }
}
