//! Which compiled target runs on which card.

/// The place in `targets` of the best one for a card.
pub fn best_target(targets: &[&str], architecture: &str) -> Option<usize> {
    let ranked = targets.iter().enumerate().filter_map(|(index, target)| Some((rank(target, architecture)?, index)));
    ranked.max().map(|(_, index)| index)
}

/// Machine code ranks above PTX, and newer above older.
fn rank(target: &str, architecture: &str) -> Option<(bool, u32)> {
    let number = |name: &str, prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
    let Some(card) = number(architecture, "sm_") else {
        // AMD code runs on one architecture only. A card's name may go on to list features.
        return (architecture.split(':').next() == Some(target)).then_some((true, 0));
    };
    match number(target, "sm_") {
        Some(code) => (code / 10 == card / 10 && code <= card).then_some((true, code)),
        None => number(target, "compute_").filter(|&code| code <= card).map(|code| (false, code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_gets_the_newest_code_that_it_can_run() {
        let targets = ["compute_75", "sm_86", "sm_80", "compute_89", "sm_120", "gfx1100"];
        for (card, expected) in [
            ("sm_70", None),
            ("sm_75", Some("compute_75")),
            ("sm_80", Some("sm_80")),
            ("sm_89", Some("sm_86")),
            ("sm_90", Some("compute_89")),
            ("sm_121", Some("sm_120")),
            ("gfx1100:xnack-", Some("gfx1100")),
            ("gfx1101", None),
        ] {
            assert_eq!(best_target(&targets, card).map(|index| targets[index]), expected, "{card}");
        }
    }
}
