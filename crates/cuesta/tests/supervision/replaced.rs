//! A file that is replaced under a running server gives the new model whole, or a refusal.

use std::fs;
use std::path::PathBuf;

use cuesta_formats::{Gguf, Writer};
use serde_json::{Value, json};

use crate::common::{Scratch, fixture};
use crate::served::{Served, question};

const REFUSAL: &str = "has changed since the server started; restart the server";

fn copy(scratch: &Scratch, from: &str, to: &str) -> PathBuf {
    let path = scratch.path().join(to);
    fs::rename(scratch.write("next", fs::read(fixture(from)).unwrap()), &path).unwrap();
    path
}

/// The same header with other weights, and another time of writing.
fn retrain(scratch: &Scratch, path: &std::path::Path) {
    let mut bytes = fs::read(path).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].fill(0);
    let next = scratch.write("next", bytes);
    fs::File::options().write(true).open(&next).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::rename(next, path).unwrap();
}

fn serve(scratch: &Scratch, words: &str) -> Served {
    Served::start_with(scratch, words.split(' '), "--device cpu")
}

fn ask_after_unload(served: &Served) -> (u16, Value) {
    assert_eq!(served.post("/unload", json!({})).0, 200);
    served.post("/v1/completions", question())
}

#[track_caller]
fn assert_refused(served: &Served, file: &str) {
    let (status, reply) = ask_after_unload(served);
    let message = reply["error"]["message"].as_str().unwrap_or_default();
    assert!(status == 503 && message.contains(&format!("{file} {REFUSAL}")), "{reply}");
}

#[test]
fn another_model_is_refused_after_an_unload_a_kill_or_before_a_lazy_load() {
    let scratch = Scratch::new();
    copy(&scratch, "granite.gguf", "m.gguf");
    let [mut served, lazy] = ["m.gguf", "m.gguf --lazy"].map(|words| serve(&scratch, words).ready());
    let before = served.answer();
    copy(&scratch, "qwen-fused.gguf", "m.gguf");
    assert_refused(&served, "m.gguf");
    assert_refused(&lazy, "m.gguf");
    copy(&scratch, "granite.gguf", "m.gguf");
    assert_eq!(served.answer(), before);
    copy(&scratch, "qwen-fused.gguf", "m.gguf");
    served.kill_engine();
    served.gives_up_with(&["m.gguf", REFUSAL]);
}

#[test]
fn new_weights_under_the_same_header_are_loaded_but_not_one_new_shard() {
    let scratch = Scratch::new();
    let model = copy(&scratch, "granite.gguf", "m.gguf");
    let served = serve(&scratch, "m.gguf").ready();
    let scores = |reply: (u16, Value)| reply.1["choices"][0]["logprobs"].clone();
    let before = scores(served.post("/v1/completions", question()));
    retrain(&scratch, &model);
    let after = scores(ask_after_unload(&served));
    assert!(after.is_object() && after != before, "{after}");
    assert_eq!(after, scores(serve(&scratch, "m.gguf").ready().post("/v1/completions", question())));

    let names = [1, 2, 3].map(|number| format!("qwen-sharded-0000{number}-of-00003.gguf"));
    let shards = names.each_ref().map(|name| copy(&scratch, name, name));
    let served = serve(&scratch, &names[0]).ready();
    assert_eq!(ask_after_unload(&served).0, 200);
    retrain(&scratch, &shards[2]);
    assert_refused(&served, &names[0]);
}

#[test]
fn a_new_draft_layer_is_checked_against_the_model_and_changes_no_answer() {
    let scratch = Scratch::new();
    copy(&scratch, "qwen-fused.gguf", "m.gguf");
    let layer = copy(&scratch, "drafts/mtp-qwen-fused.gguf", "layer.gguf");
    let served = serve(&scratch, "m.gguf --mtp layer.gguf --spec-fixed").ready();
    let before = served.answer();
    retrain(&scratch, &layer);
    assert_eq!((ask_after_unload(&served).0, served.answer()), (200, before));
    copy(&scratch, "drafts/mtp-qwen35-odd.gguf", "layer.gguf");
    let (status, reply) = ask_after_unload(&served);
    assert!(status == 503 && reply.to_string().contains("--mtp layer.gguf"), "{reply}");
}

#[test]
fn a_vision_file_that_cuts_images_otherwise_is_refused() {
    let scratch = Scratch::new();
    copy(&scratch, "qwen35-odd.gguf", "m.gguf");
    let path = copy(&scratch, "pictures/mmproj-qwen35-odd.gguf", "mmproj.gguf");
    let served = serve(&scratch, "m.gguf").ready();
    retrain(&scratch, &path);
    assert_eq!(ask_after_unload(&served).0, 200);

    // Patches of 8 pixels in place of 7.
    let old = Gguf::open(&path).unwrap();
    let mut metadata = old.header().metadata().clone();
    metadata.insert("clip.vision.patch_size", 8u32);
    let tensors = old.header().tensors().iter().map(|tensor| match tensor.shape[..] {
        [7, 7, 3, width] => (tensor.name.clone(), vec![8, 8, 3, width], tensor.format),
        _ => (tensor.name.clone(), tensor.shape.clone(), tensor.format),
    });
    Writer::create(&path, &metadata, tensors).unwrap().finish().unwrap();
    assert_refused(&served, "mmproj.gguf");
}
