//! The manual's tables say what the table of fast paths does.

use cuesta_model::{FastPath, Symptom};

fn quoted(paths: &[FastPath]) -> String {
    Vec::from_iter(paths.iter().map(|path| format!("`{}`", path.row().switch))).join(", ")
}

#[test]
fn the_manual_has_a_row_for_each_switch_and_no_other() {
    let section = include_str!("../../../../docs/dev/gpu.md").split("\n## ").find(|text| text.starts_with("Switches"));
    let lines = Vec::from_iter(section.unwrap().lines().filter(|line| line.starts_with("| `")));
    assert_eq!(lines.len(), FastPath::ALL.len());
    for (line, &path) in lines.iter().zip(FastPath::ALL) {
        let (cells, row) = (Vec::from_iter(line.split('|').skip(1).map(str::trim)), path.row());
        let cost = row.cost[..1].to_uppercase() + &row.cost[1..];
        let name = if row.name.is_empty() { String::new() } else { format!("`{}`", row.name) };
        assert_eq!(cells, [&quoted(&[path]), row.help.unwrap_or(cells[1]), &cost, &quoted(row.implies), &name, ""]);
    }
}

#[test]
fn the_manual_lists_each_failures_fallbacks_in_their_order() {
    use Symptom::*;
    for (symptom, failure) in [
        (IllegalInstruction, "An illegal instruction"),
        (OutOfPinnedMemory, "A call for pinned memory fails"),
        (OutOfVram, "The GPU is out of memory"),
        (OutOfVramInGraphs, "in a call for graphs"),
        (OverlappedLaunch, "`cuLaunchKernelEx` fails"),
        (InLoad, "Any other, while loading"),
        (InDecode, "of graphs or the first token"),
        (InPrefillMatmuls, "of prefill's matmuls"),
        (InPrefillAttention, "of prefill's attention"),
        (InServing, "Any other, while serving"),
    ] {
        let ending = format!("| {} |", quoted(&symptom.suspects()));
        let mut lines = include_str!("../../../../docs/dev/supervision.md").lines();
        assert!(lines.any(|line| line.contains(failure) && line.ends_with(&ending)), "{failure} {ending}");
    }
}

#[test]
fn stored_fallbacks_keep_their_names() {
    let stored = r#"["no-graphs", "no-overlap", "no-matrix-instructions", "no-tiled-attention", "no-fetch",
        "no-pinning", "more-reserve", "no-prompt-kernels", "plain-cpu"]"#;
    let switches = "--no-graphs --no-overlap --no-matrix-instructions --no-tiled-attention --pcie-frac 0 --no-pinning \
                    --vram-reserve-mib 2560 --no-prompt-kernels CUESTA_CPU=plain";
    assert_eq!(FastPath::switches(&serde_json::from_str::<Vec<_>>(stored).unwrap()), switches);
}
