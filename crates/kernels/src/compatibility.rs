//! Which compiled target runs on which GPU.

/// The place in `targets` of the `wanted` one, or else of the best, if it runs on the GPU.
pub fn chosen_target(targets: &[&str], architecture: &str, wanted: Option<&str>) -> Option<usize> {
    let Some(wanted) = wanted else { return best_target(targets, architecture) };
    targets.iter().position(|&target| target == wanted && rank(target, architecture).is_some())
}

/// The place in `targets` of the best one for a GPU.
pub fn best_target(targets: &[&str], architecture: &str) -> Option<usize> {
    let ranked = targets.iter().enumerate().filter_map(|(index, target)| Some((rank(target, architecture)?, index)));
    ranked.max().map(|(_, index)| index)
}

/// What to do about a GPU that no target of this build runs on.
pub fn advice(architecture: &str) -> String {
    let number = |prefix| architecture.strip_prefix(prefix).map(|number| number.parse::<u32>().unwrap_or(0));
    match (number("sm_"), number("gfx")) {
        (Some(..75), _) => "use a GPU from the RTX 20 series on".into(),
        (_, Some(..1030)) => "use a Radeon GPU from the RX 6000 series (RDNA 2) on".into(),
        _ => format!("build again with CUESTA_GPU_TARGETS={architecture}, as docs/dev/building.md describes"),
    }
}

/// Machine code ranks above PTX, and newer above older.
fn rank(target: &str, architecture: &str) -> Option<(bool, u32)> {
    let number = |name: &str, prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
    let Some(gpu) = number(architecture, "sm_") else {
        // AMD code runs on one architecture only. A GPU's name may go on to list features.
        return (architecture.split(':').next() == Some(target)).then_some((true, 0));
    };
    match number(target, "sm_") {
        Some(code) => (code / 10 == gpu / 10 && code <= gpu).then_some((true, code)),
        None => number(target, "compute_").filter(|&code| code <= gpu).map(|code| (false, code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_that_can_be_built_for_is_told_to_build_again() {
        let gpus = ["sm_61", "gfx90c", "gfx1010", "sm_75", "gfx1036"];
        assert_eq!(gpus.map(|gpu| advice(gpu).contains("build again")), [false, false, false, true, true]);
    }

    #[test]
    fn an_older_target_can_be_asked_for_if_it_is_there_and_runs() {
        let chosen = |wanted| chosen_target(&["compute_75", "sm_86", "sm_90"], "sm_90", Some(wanted));
        assert_eq!(["compute_75", "sm_86", "compute_86"].map(chosen), [Some(0), None, None]);
    }

    #[test]
    fn a_gpu_gets_the_newest_code_that_it_can_run() {
        let targets = ["compute_75", "sm_86", "sm_80", "compute_89", "sm_120", "gfx1100"];
        for (gpu, expected) in [
            ("sm_70", None),
            ("sm_75", Some("compute_75")),
            ("sm_80", Some("sm_80")),
            ("sm_89", Some("sm_86")),
            ("sm_90", Some("compute_89")),
            ("sm_121", Some("sm_120")),
            ("gfx1100:xnack-", Some("gfx1100")),
            ("gfx1101", None),
        ] {
            assert_eq!(best_target(&targets, gpu).map(|index| targets[index]), expected, "{gpu}");
        }
    }
}
