//! `cuesta pull`, and the choice of a model when none is named, against a hub on loopback.

#[path = "../../hub/tests/common/checkpoint.rs"]
#[allow(dead_code, reason = "it is served here, not written")]
mod checkpoint;
mod common;
#[allow(dead_code, reason = "the hub's own tests use the other faults")]
#[path = "../../hub/tests/common/mock_hub.rs"]
mod mock_hub;

use std::process::Stdio;
use std::time::{Duration, Instant};

use checkpoint::Checkpoint;
use common::{DEADLINE, Scratch, finish};
use mock_hub::{Fault, MockHub, sha256};

#[test]
fn with_no_model_the_starter_is_fetched_once_and_then_listed() {
    let (scratch, hub) = (Scratch::new(), MockHub::start(Checkpoint::new().files()));
    let starter = || {
        let list = scratch.run(["pull", "--json"]).json();
        list["models"].as_array().unwrap().iter().find(|model| model["name"] == "starter").unwrap().clone()
    };
    assert!(starter()["path"].is_null());
    scratch.run(["inspect"]).fails_with(&["starter", "HF_HUB_OFFLINE"]);

    let fetched = finish(scratch.online(&hub.address).args(["inspect", "--json"]), "").json();
    assert_eq!((&fetched["name"], &fetched["loads"]), (&"granite-3.1-1b-a400m-instruct".into(), &true.into()));
    assert_eq!(scratch.run(["inspect", "--json"]).json(), fetched);
    assert!(starter()["path"].is_string());
    assert!(scratch.run(["pull"]).success().lines().any(|x| x.starts_with("starter") && x.contains("downloaded")));
}

#[test]
fn every_download_is_served_by_its_name_and_none_is_imported_again() {
    let (scratch, hub) = (Scratch::new(), MockHub::start(Checkpoint::new().files()));
    for name in ["starter", "owner/tiny"] {
        finish(scratch.online(&hub.address).args(["pull", name]), "").success();
    }
    let arguments = "serve --all-models --port 0 --device cpu --log-file log".split(' ');
    let mut server = scratch.command().args(arguments).stderr(Stdio::null()).spawn().unwrap();
    let (log, start) = (|| std::fs::read_to_string(scratch.path().join("log")).unwrap_or_default(), Instant::now());
    while !log().contains("on request") && server.try_wait().unwrap().is_none() && start.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(5));
    }
    server.kill().unwrap();
    server.wait().unwrap();
    assert!(log().contains(r#""owner/tiny", "starter", loaded on request"#), "{}", log());
    assert_eq!(scratch.path().join("home/imports").read_dir().unwrap().count(), 2);
}

#[test]
fn a_killed_pull_resumes() {
    let (scratch, files) = (Scratch::new(), Checkpoint::new().files());
    let weights = sha256(&files.last().unwrap().1);
    let hub = MockHub::start(files);
    // The three small files come first; a fault that cuts nothing lets each pass.
    hub.state().faults.extend(vec![Fault::CloseAfter(usize::MAX); 3].into_iter().chain([Fault::StallAfter(5000)]));
    let mut child = scratch.online(&hub.address).args(["pull", "owner/tiny"]).stderr(Stdio::null()).spawn().unwrap();
    let (partial, start) = (scratch.path().join(format!("home/downloads/{weights}.partial")), Instant::now());
    while !partial.metadata().is_ok_and(|file| file.len() == 5000) && start.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    scratch.run(["inspect", "owner/tiny"]).fails_with(&["HF_HUB_OFFLINE"]);

    hub.take_offsets();
    let pulled = finish(scratch.online(&hub.address).args(["pull", "owner/tiny", "--quant", "BF16"]), "");
    assert!(pulled.success().trim_end().ends_with("tiny-BF16.gguf"), "{pulled:?}");
    assert_eq!(hub.take_offsets(), [5000]);
}

#[test]
fn the_proxy_and_the_token_come_from_the_environment() {
    let (scratch, hub) = (Scratch::new(), MockHub::start([("README.md", vec![0])]));
    let proxy = MockHub::start(Checkpoint::new().files());
    let mut command = scratch.online(&hub.address);
    command.args(["pull", "owner/tiny", "--json"]).env("HTTPS_PROXY", &proxy.address).env("HF_TOKEN", "secret");
    let outcome = finish(&mut command, "");
    assert!(std::path::Path::new(outcome.json()["path"].as_str().unwrap()).is_file());
    assert!(!outcome.stderr.contains("secret"));
    assert_eq!(proxy.state().requests[0].authorization.as_deref(), Some("Bearer secret"));
    assert_eq!(hub.state().listings, 0);
    finish(command.env("NO_PROXY", "127.0.0.1"), "").fails_with(&["holds no GGUF"]);
}

#[test]
fn wrong_names_say_what_would_be_right() {
    let scratch = Scratch::new();
    scratch.run(["pull", "q2"]).fails_with(&["\"q2\"", "`cuesta pull` lists"]);
    scratch.run(["pull", "models/x.gguf"]).fails_with(&["models/x.gguf", "no such file"]);
    scratch.run(["pull", "."]).fails_with(&["holds no GGUF"]);
    scratch.run(["pull", "starter", "--quant", "q4_k"]).fails_with(&["f32, f16, bf16 or q8_0"]);
}
