//! `cuesta plan` as advice.

use crate::common::{Scratch, finish};
use crate::mock_hub::MockHub;
use crate::{bytes_of, cuesta, named, unsupported};

#[test]
fn the_recommendation_grows_with_the_pc() {
    let scratch = Scratch::new();
    for (vram_gib, ram_gib, expected) in [
        (2, 4, "starter"),
        // The next larger one would fit with little to spare.
        (8, 13, "qwen3.6:ud-iq3_xxs"),
        (12, 28, "flash-next:coder"),
        (12, 58, "flash-next:iq3_s"),
        (24, 120, "flash-next:ud-q4_k_xl"),
    ] {
        let limits = format!("--vram-limit-mib {} --ram-limit-mib {}", vram_gib << 10, ram_gib << 10);
        let ranking = cuesta(&scratch, &format!("plan --json {limits}")).json();
        assert_eq!(
            (&ranking["recommended"], &ranking["models"][0]["name"]),
            (&expected.into(), &expected.into()),
            "{limits}"
        );
        assert_eq!(
            (ranking["models"].as_array().unwrap().len(), &ranking["models"][0]["verdict"]),
            (15, &"runs_well".into())
        );
        let alone = cuesta(&scratch, &format!("plan {expected} --json {limits}")).json();
        assert_eq!(alone["decode_tokens_per_second"], named(&ranking, expected)["decode_tokens_per_second"]);
    }
}

#[test]
fn a_model_that_only_starts_is_said_to_read_from_disk_and_to_be_far_slower() {
    let (scratch, words) = (Scratch::new(), "plan q2_0 --vram-limit-mib 12288 --ram-limit-mib");
    let [short, ample] = ["4096", "60000"].map(|ram| cuesta(&scratch, &format!("{words} {ram} --json")).json());
    assert!(short["fits"] == true && short["verdict"] == "reads_from_disk" && ample["verdict"] == "runs_well");
    let [low, short_low] = [&ample, &short].map(|plan| plan["decode_tokens_per_second"][0].as_f64().unwrap());
    assert!(short_low < low / 4.0, "{short_low} {low}");
    let text = cuesta(&scratch, &format!("{words} 4096"));
    assert!(
        text.success().contains("It starts, but reads from disk") && text.stdout.contains("Estimated speed"),
        "{text:?}"
    );
}

#[test]
fn pull_has_the_verdicts_of_plan() {
    let scratch = Scratch::new();
    let verdicts = |command| {
        let report = cuesta(&scratch, command).json();
        ["starter", "qwen3.6:ud-iq3_xxs", "flash-next:q2_0"].map(|name| named(&report, name)["verdict"].clone())
    };
    // The free RAM may cross a limit between two commands.
    let agreed = (0..3).map(|_| ["plan --json", "pull --json"].map(verdicts)).find(|[plan, pull]| plan == pull);
    assert!(agreed.unwrap()[0].iter().all(|verdict| verdict.is_string()));
}

/// `plan` opens the GPU itself, and `pull` asks a child.
#[cfg(target_os = "linux")]
#[test]
fn both_judge_by_this_pcs_gpu() {
    let scratch = Scratch::new();
    for command in ["plan", "pull"] {
        let mut emulated = scratch.command();
        emulated.env("CUESTA_DRIVER_LIBRARY", cuesta_emulator::library_path()).args([command, "--json"]);
        let report = finish(&mut emulated, "").json();
        let basis = named(&report, "starter")["estimate_basis"].as_str().unwrap();
        assert!(basis.contains("GPU of 4.0 GiB"), "{basis}");
        assert_eq!(named(&report, "flash-next:ud-q4_k_xl")["verdict"], "does_not_fit");
    }
}

#[test]
fn a_hub_name_is_planned_from_its_header_and_an_unsupported_one_is_never_downloaded() {
    let (scratch, model) = (Scratch::new(), bytes_of("qwen35-wide.gguf"));
    let hub =
        MockHub::start([("m-Q4.gguf", model.clone()), ("dense.gguf", unsupported()), ("page.gguf", b"<html>".into())]);
    let online = |words: &str| finish(scratch.online(&hub.address).args(words.split(' ')), "");
    scratch.write("own.gguf", &model);
    let [remote, own] = ["owner/repo:q4", "own.gguf"]
        .map(|name| online(&format!("plan {name} --json --vram-limit-mib 8192 --ram-limit-mib 8192")).json());
    assert!(remote == own && own["estimate_counts_drafts"] == true, "{remote} {own}");
    for command in ["plan", "pull", "serve --port 0"] {
        online(&format!("{command} owner/repo:dense")).fails_with(&["\"dense-toy1\" is not supported"]);
    }
    online("pull owner/repo:page").fails_with(&["page.gguf", "not a GGUF file"]);
    assert!(hub.state().requests.iter().all(|request| request.last.is_some_and(|last| last < model.len() / 2)));
    assert!(!scratch.path().join("home/models").exists());
}
