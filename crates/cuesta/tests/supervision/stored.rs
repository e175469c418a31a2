//! What users stored with an earlier release opens in this one. `tests/fixtures/stored` holds such files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::common::{Scratch, finish, fixture};
use crate::served::{Served, signal};

const DEVICES: [&str; 2] = ["cpu", "cuda"];
const FLAGS: &str = "--max-context 512 --prefill 64 --expert-cache auto --slot-save-path home/slots";
const STORED_TOKENS: usize = 48;
/// Between log-probabilities, on average. Rounding stays below it, and another prompt does not.
const TOLERANCE: f64 = 0.1;
const FIRST_WRITTEN: Duration = Duration::from_secs(1_700_000_000);

/// Serves a copy of a model with every kind of state, which was last changed at `written`.
fn serve(scratch: &Scratch, written: Duration, flags: &str) -> Served {
    serve_weights(scratch, fs::read(fixture("qwen-odd.gguf")).unwrap(), written, flags)
}

fn serve_weights(scratch: &Scratch, weights: Vec<u8>, written: Duration, flags: &str) -> Served {
    let model = scratch.write("model.gguf", weights);
    File::options().write(true).open(&model).unwrap().set_modified(UNIX_EPOCH + written).unwrap();
    let words = [model, "--mtp".into(), fixture("drafts/mtp-qwen-odd.gguf")];
    Served::start_with(scratch, words, &format!("{FLAGS} {flags}")).ready()
}

fn prompt(tokens: usize) -> Vec<usize> {
    (0..tokens).map(|index| 5 + index * index % 89).collect()
}

/// The tokens reused, and the best log-probabilities.
fn ask(served: &Served, prompt: &[usize], reuse: bool) -> (u64, Vec<f64>) {
    let request = json!({"prompt": prompt, "max_tokens": 1, "logprobs": 8, "cache_prompt": reuse});
    let (status, reply) = served.post("/v1/completions", request);
    assert_eq!(status, 200, "{reply}");
    let best = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap();
    let scores = best.iter().map(|token| token["logprob"].as_f64().unwrap()).collect();
    (reply["timings"]["cache_n"].as_u64().unwrap(), scores)
}

fn act_on_slot(served: &Served, action: &str) -> (u16, Value) {
    served.post(&format!("/slots/0?action={action}"), json!({"filename": "saved"}))
}

/// Leaves a conversation and a saved slot in the home.
fn store(scratch: &Scratch, flags: &str) {
    let mut served = serve(scratch, FIRST_WRITTEN, flags);
    ask(&served, &prompt(STORED_TOKENS), true);
    assert_eq!(act_on_slot(&served, "save").0, 200);
    signal(served.id(), libc::SIGTERM);
    assert_eq!(served.exit_code(), Some(0));
}

fn assert_continues(served: &Served) {
    let longer = prompt(STORED_TOKENS + 1);
    let (reused, scores) = ask(served, &longer, true);
    assert!(reused > STORED_TOKENS as u64 / 2, "{reused} tokens were reused:\n{}", served.log());
    let distance = |prompt: &[usize]| {
        let read_anew = ask(served, prompt, false).1;
        scores.iter().zip(read_anew).map(|(ours, theirs)| (ours - theirs).abs()).sum::<f64>() / scores.len() as f64
    };
    let distances = [distance(&longer), distance(&longer[reused as usize..])];
    assert!(distances[0] < TOLERANCE && distances[1] > TOLERANCE, "{distances:?}");
}

fn tar(scratch: &Scratch, mode: &str, archive: &Path) {
    let mut tar = Command::new("tar");
    tar.current_dir(scratch.path()).args([mode, "--gzip", "--numeric-owner", "--file"]).arg(archive).arg("home");
    finish(&mut tar, "").success();
}

/// `archive` holds what a server left in `CUESTA_HOME`.
fn assert_opens(archive: &Path, device: &str) {
    let (scratch, flags) = (Scratch::new(), format!("--device {device}"));
    tar(&scratch, "--extract", archive);
    let served = serve(&scratch, FIRST_WRITTEN, &flags);
    assert_continues(&served);
    assert!(!served.log().contains("WARN"), "{}", served.log());
    assert_eq!(served.log().contains("starts from the profile"), device == "cuda", "{}", served.log());
    drop(served);

    // Only the slot follows the model to another disk.
    let served = serve(&scratch, 2 * FIRST_WRITTEN, &flags);
    assert!(served.log().contains("; 0 checkpoints found"), "{}", served.log());
    assert_eq!(act_on_slot(&served, "restore").1["n_restored"], STORED_TOKENS, "{}", served.log());
    assert_continues(&served);
}

#[test]
fn what_earlier_releases_stored_opens() {
    let files = fs::read_dir(fixture("stored")).unwrap().map(|entry| entry.unwrap().path());
    let archives = Vec::from_iter(files.filter(|path| path.extension() == Some("gz".as_ref())));
    assert!(archives.len() >= DEVICES.len());
    for archive in archives {
        assert_opens(&archive, archive.file_name().unwrap().to_str().unwrap().split('-').next().unwrap());
    }
}

/// With `CUESTA_TEST_KEEP=FOLDER`, this leaves there the files for a new release's fixture.
#[test]
fn what_this_release_stores_opens() {
    for device in DEVICES {
        let scratch = Scratch::new();
        store(&scratch, &format!("--device {device}"));
        let folder = std::env::var_os("CUESTA_TEST_KEEP").map_or(scratch.path().into(), PathBuf::from);
        let archive = folder.join(format!("{device}-{}.tar.gz", env!("CARGO_PKG_VERSION")));
        tar(&scratch, "--create", &archive);
        assert_opens(&archive, device);
    }
}

#[test]
fn a_slot_opens_with_any_settings_that_leave_its_state_as_it_is() {
    let restores_with = |flags: &str| {
        let scratch = Scratch::new();
        tar(&scratch, "--extract", &fixture("stored/cuda-0.1.0.tar.gz"));
        let (status, reply) = act_on_slot(&serve(&scratch, FIRST_WRITTEN, flags), "restore");
        assert!(status == 200 || reply.to_string().contains("another model, device or setting"), "{flags}: {reply}");
        status == 200
    };
    for flags in ["--parallel 2 --max-context 1024 --kv-resident 256", "--no-graphs --no-prompt-kernels --spec 2"] {
        assert!(restores_with(flags), "{flags}");
    }
    for flags in ["--rope-scale 3", "--yarn-attn-factor 2", "--mtp none", "--hyper-q8", "--device cpu"] {
        assert!(!restores_with(flags), "{flags}");
    }
}

#[test]
fn a_switch_for_a_kernel_path_leaves_what_that_path_computed_unused() {
    let scratch = Scratch::new();
    store(&scratch, "");
    let served = serve(&scratch, FIRST_WRITTEN, "--no-pinning --no-vram-yield");
    assert!(ask(&served, &prompt(STORED_TOKENS + 1), true).0 > 0, "{}", served.log());
    drop(served);
    let served = serve(&scratch, FIRST_WRITTEN, "--no-prompt-kernels");
    let (status, reply) = act_on_slot(&served, "restore");
    assert!(status == 400 && reply.to_string().contains("which is now off"), "{reply}");
    assert_eq!(ask(&served, &prompt(STORED_TOKENS + 1), true).0, 0);
}

#[test]
fn a_model_with_one_other_expert_gets_neither_the_slot_nor_the_conversation() {
    let scratch = Scratch::new();
    store(&scratch, "--device cpu");

    let file = cuesta_formats::Gguf::open(&fixture("qwen-odd.gguf")).unwrap();
    let experts = file.header().tensors().iter().find(|tensor| tensor.name.contains("_exps.")).unwrap();
    let mut weights = fs::read(&file.paths()[0]).unwrap();
    weights[..(experts.offset + experts.bytes) as usize].last_chunk_mut::<32>().unwrap().fill(0);
    let served = serve_weights(&scratch, weights, FIRST_WRITTEN, "--device cpu");
    let (status, reply) = act_on_slot(&served, "restore");
    assert!(status == 400 && reply.to_string().contains("weights differ"), "{reply}");
    assert_eq!(ask(&served, &prompt(STORED_TOKENS + 1), true).0, 0);
}

#[test]
fn one_command_lists_and_clears_what_is_stored() {
    let scratch = Scratch::new();
    let models = |flags: &[&str]| scratch.run([&["conversations", "--json"], flags].concat()).json()["models"].clone();
    assert_eq!(models(&[]), json!([]));
    for device in DEVICES {
        tar(&scratch, "--extract", &fixture(&format!("stored/{device}-0.1.0.tar.gz")));
    }
    let mut served = serve(&scratch, FIRST_WRITTEN, "--device cpu");
    ask(&served, &prompt(2 * STORED_TOKENS), true);
    let listed = models(&[]);
    let in_use = Vec::from_iter(listed.as_array().unwrap().iter().filter(|model| model["in_use"] == true));
    assert!(listed[1]["checkpoints"] == 1 && in_use.len() == 1, "{listed}");
    scratch.run(["conversations", "--clear"]).fails_with(&["stop that server"]);
    signal(served.id(), libc::SIGTERM);
    assert_eq!(served.exit_code(), Some(0));

    let folder = scratch.path().join("moved");
    fs::rename(scratch.path().join("home/conversations"), &folder).unwrap();
    let flags = ["--conversation-dir", folder.to_str().unwrap()];
    let listed = models(&flags);
    assert!(listed[0]["model"] == "model.gguf" && listed[1].is_null(), "{listed}");
    scratch.write("home/config.toml", format!("conversation-dir = '{}'", flags[1]));
    scratch.run(["conversations", "--clear"]).success();
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}
