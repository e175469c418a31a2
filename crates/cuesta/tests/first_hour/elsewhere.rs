//! Models that other programs hold, in folders laid out as theirs are.

use serde_json::json;

use crate::common::Scratch;
use crate::mock_hub::sha256;
use crate::{Served, bytes_of, cuesta, named, unsupported};

const NAMES: [(&str, &str); 6] = [
    ("owner/cached:c-Q8_0.gguf", "hugging_face"),
    ("studio-Q4_K_M", "lm_studio"),
    ("moved", "lm_studio"),
    ("tiny:latest", "ollama"),
    ("owner_repo_flat", "llama_cpp"),
    ("layered", "strata"),
];

fn machine() -> Scratch {
    let (scratch, model) = (Scratch::new(), bytes_of("granite.gguf"));
    let settings = |file, key: &str, folder| scratch.write(file, json!({key: scratch.path().join(folder)}).to_string());
    let commit = "c".repeat(40);
    scratch.write("hub/hub/models--owner--cached/refs/main", &commit);
    scratch.write(&format!("hub/hub/models--owner--cached/snapshots/{commit}/c-Q8_0.gguf"), &model);
    scratch.write("user/.lmstudio/models/owner/repo/studio-Q4_K_M.gguf", &model);
    scratch.write("user/.lmstudio/models/owner/dense/dense.gguf", unsupported());
    scratch.write("user/.lmstudio/models/owner/half/half-00001-of-00002.gguf", &model);
    settings("user/.lmstudio/settings.json", "downloadsFolder", "disk");
    scratch.write("disk/owner/repo/Q2/moved.gguf", &model);
    let cache = if cfg!(windows) {
        ""
    } else if cfg!(target_os = "macos") {
        "Library/Caches/"
    } else {
        ".cache/"
    };
    scratch.write(&format!("user/{cache}llama.cpp/owner_repo_flat.gguf"), &model);
    settings(
        if cfg!(windows) { "user/Strata/settings.json" } else { "user/.config/strata/settings.json" },
        "data_dir",
        "data",
    );
    scratch.write("data/models/Q2_0/layered.gguf", &model);
    let layer = |(kind, file)| {
        let bytes = bytes_of(file);
        scratch.write(&format!("ollama/blobs/sha256-{}", sha256(&bytes)), &bytes);
        let digest = format!("sha256:{}", sha256(&bytes));
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest, "size": bytes.len()})
    };
    let layers = [("model", "qwen35-odd.gguf"), ("projector", "pictures/mmproj-qwen35-odd.gguf")].map(layer);
    scratch.write("ollama/manifests/registry.ollama.ai/library/tiny/latest", json!({"layers": layers}).to_string());
    scratch.write("ollama/manifests/registry.ollama.ai/library/broken/latest", "{");
    scratch
}

#[test]
fn each_programs_models_are_listed_and_opened_in_place_and_never_deleted() {
    let scratch = machine();
    let list = cuesta(&scratch, "list --json").json();
    assert_eq!(list["models"].as_array().unwrap().len(), NAMES.len() + 1, "{list:#}");
    assert!(named(&list, "dense")["problem"].as_str().unwrap().contains("not supported"));
    for (name, keeper) in NAMES {
        let listed = named(&list, name);
        assert!(listed["kept_by"] == keeper && listed["problem"].is_null(), "{listed}");
        assert_eq!(cuesta(&scratch, &format!("inspect {name} --json")).json()["files"][0]["path"], listed["path"]);
        cuesta(&scratch, &format!("rm {name}")).fails_with(&["belongs to", "only cuesta's own files"]);
        scratch.run(["rm", listed["path"].as_str().unwrap()]).fails_with(&["own files"]);
    }
    let by_hub_name = cuesta(&scratch, "inspect owner/repo:Q4_K_M --json").json();
    assert_eq!(by_hub_name["files"][0]["path"], named(&list, "studio-Q4_K_M")["path"]);
    assert!(cuesta(&scratch, "list --json").json() == list && list["bytes"]["total"] == 0);
}

#[test]
fn they_are_served_by_name_by_default_and_all_together() {
    let scratch = machine();
    let log = |words| Served::start(scratch.command(), words).log.clone();
    assert!(log("tiny").contains("encoding images with"));
    let by_default = Served::start(scratch.command(), "");
    let name = by_default.log.split("using ").nth(1).unwrap().split(", the best on this PC").next().unwrap();
    assert!(cuesta(&scratch, &format!("run {name} -p Hello -n 1")).stderr.contains("using the server"));
    let all = log("--all-models");
    let offered = all.lines().find(|line| line.contains("ready at")).unwrap();
    assert!(NAMES.iter().all(|(name, _)| offered.contains(&format!("{name:?}"))) && !all.contains("dense"), "{all}");
}

#[test]
fn several_folders_come_from_flags_or_from_the_config_file() {
    let scratch = Scratch::new();
    for path in ["a,b/publisher/repo/first.gguf", "c/second.gguf"] {
        scratch.write(path, bytes_of("granite.gguf"));
    }
    scratch.write("own.toml", "models-dir = ['a,b', 'c']");
    for (words, order) in [
        ("second --models-dir a,b --models-dir c", r#""second", "first""#),
        ("--config own.toml", r#""first", "second""#),
    ] {
        let served = Served::start(scratch.command(), words);
        assert!(served.log.contains(order), "{}", served.log);
    }
    assert_eq!(named(&cuesta(&scratch, "list --json --models-dir a,b").json(), "first")["kept_by"], "folder");
}
