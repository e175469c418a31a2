//! A model comes with its sidecars, and `rm` takes it away again.

use crate::checkpoint::Checkpoint;
use crate::common::{Scratch, finish};
use crate::mock_hub::MockHub;
use crate::{Served, bytes_of, cuesta, named};

const DRAFT: &str = "flash-next:mtp-shared-q4_k_m";

/// A small model under the names of a release whose hashes are not pinned. Its later shards are never opened.
fn hub_with_a_release() -> MockHub {
    let shard = |number: u8| {
        let bytes = if number == 1 { bytes_of("qwen-fused.gguf") } else { vec![number] };
        (format!("UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-0000{number}-of-00004.gguf"), bytes)
    };
    let sidecars = [
        ("MTP/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf".into(), bytes_of("drafts/mtp-qwen-fused.gguf")),
        ("mmproj-Qwen3.8-Flash-Next-BF16.gguf".into(), bytes_of("pictures/mmproj-qwen-seeing.gguf")),
    ];
    MockHub::start((1..=4).map(shard).chain(sidecars))
}

#[test]
fn a_short_name_brings_its_sidecars_unless_told_otherwise() {
    let (scratch, hub) = (Scratch::new(), hub_with_a_release());
    let pull = |flags: &str| {
        let report = finish(
            scratch.online(&hub.address).args(["pull", "ud-q4_k_xl", "--json"]).args(flags.split_whitespace()),
            "",
        )
        .json();
        let listed = cuesta(&scratch, "list --json").json()["models"].as_array().unwrap().len();
        (report["draft"].is_string(), report["vision"].is_string(), listed)
    };
    assert_eq!(
        ["--mtp none --no-mmproj", "--no-mmproj", ""].map(pull),
        [(false, false, 1), (true, false, 2), (true, true, 3)]
    );

    let removed = cuesta(&scratch, "rm ud-q4_k_xl");
    assert!(removed.success().ends_with(&format!("cuesta rm {DRAFT} flash-next:mmproj\n")), "{removed:?}");
    cuesta(&scratch, &format!("rm {DRAFT} starter")).fails_with(&["has not downloaded starter"]);
    assert_eq!(named(&cuesta(&scratch, "list --json").json(), DRAFT)["role"], "draft");
    cuesta(&scratch, &format!("rm {DRAFT} mmproj")).success();
    assert_eq!(scratch.path().join("home/models").read_dir().unwrap().count(), 0);
}

#[test]
fn serve_alone_gets_a_repositorys_model_draft_layer_and_vision_encoder() {
    let hub = MockHub::start([
        ("Q8/m-Q8.gguf", bytes_of("qwen35-odd.gguf")),
        ("MTP/mtp-m.gguf", bytes_of("drafts/mtp-qwen35-odd.gguf")),
        ("mmproj-BF16.gguf", bytes_of("pictures/mmproj-qwen35-odd.gguf")),
        ("mmproj-Q8_0.gguf", vec![0]),
    ]);
    let scratch = Scratch::new();
    let served = Served::start(scratch.online(&hub.address), "owner/repo");
    assert!(served.log.contains("drafting with") && served.log.contains("encoding images with"), "{}", served.log);
    cuesta(&scratch, "rm owner/repo").fails_with(&[&served.url, "`cuesta stop`"]);
    cuesta(&scratch, "stop").success();
    cuesta(&scratch, "rm owner/repo").success();
}

#[test]
fn a_missing_sidecar_leaves_the_model_usable() {
    let (scratch, hub) = (Scratch::new(), hub_with_a_release());
    hub.state().files.retain(|path, _| !path.starts_with("MTP"));
    let pulled = finish(scratch.online(&hub.address).args(["pull", "ud-q4_k_xl", "--json"]), "");
    assert!(pulled.json()["vision"].is_string() && pulled.stderr.contains("without its draft file"), "{pulled:?}");
}

#[test]
fn the_totals_count_a_checkpoint_and_its_import_and_rm_deletes_both() {
    let (scratch, files) = (Scratch::new(), Checkpoint::new().files());
    let downloaded: usize = files.iter().map(|file| file.1.len()).sum();
    files.iter().for_each(|(name, bytes)| drop(scratch.write(&format!("mine/{name}"), bytes)));
    let hub = MockHub::start(files);
    let import = finish(scratch.online(&hub.address).args(["pull", "starter"]), "").success().trim_end().to_owned();
    let imported = std::fs::metadata(&import).unwrap().len();
    let bytes = cuesta(&scratch, "list --json").json()["bytes"].take();
    assert!(
        bytes["downloads"] == downloaded
            && bytes["imports"] == imported
            && bytes["total"] == downloaded as u64 + imported
    );

    assert!(cuesta(&scratch, "rm starter --dry-run").success().contains(&import));
    assert_eq!(cuesta(&scratch, "list --json").json()["bytes"], bytes);
    cuesta(&scratch, "pull mine").success();
    cuesta(&scratch, "rm starter mine").success();
    assert_eq!(cuesta(&scratch, "list --json").json()["bytes"]["total"], 0);
    cuesta(&scratch, "rm mine").fails_with(&["only its own files"]);
    assert_eq!(scratch.path().join("mine").read_dir().unwrap().count(), 4);
}
