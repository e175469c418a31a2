//! The policy's targets, on generated routing with the full model's layers but fewer of them.

use cuesta_experts::LayerShape;

use crate::baselines::{best_fixed, lru, optimum};
use crate::replay::{Replay, Tally};
use crate::trace::{Generator, Trace};

const LAYERS: usize = 6;
const SLOTS: usize = LAYERS * 512 * 22 / 100;
/// Ten a token for 48 layers.
const FEW_UPLOADS: f64 = 10.0 * LAYERS as f64 / 48.0;

fn generator() -> Generator {
    Generator::new(LAYERS, 512, 10, 3)
}

#[track_caller]
fn assert_near(tally: Tally, best: Tally, points: f64, uploads: f64) {
    assert!(tally.hit_percent() >= best.hit_percent() - points, "{} against {}", crate::cell(tally), crate::cell(best));
    assert!(tally.uploads_a_token() <= uploads, "{}", crate::cell(tally));
}

#[test]
fn stationary_routing_soon_nears_the_best_fixed_set() {
    let trace = generator().steady(3072);
    let best = best_fixed(&trace, SLOTS);
    assert!((84.0..87.0).contains(&best.hit_percent()), "the generator has lost its skew");
    for window in [1, 4] {
        let mut replay = Replay::new(&trace.layers, SLOTS);
        replay.decode(&trace.tokens[..256], window);
        assert_near(replay.decode(&trace.tokens[256..512], window), best, 2.5, FEW_UPLOADS);
        assert_near(replay.decode(&trace.tokens[512..], window), best, 1.0, FEW_UPLOADS / 5.0);
    }
}

#[test]
fn drifting_routing_gets_nearly_the_hits_of_lru_for_fewer_uploads() {
    let trace = generator().drifting(4, 700);
    let lru = lru(&trace, SLOTS, false);
    assert_near(Replay::new(&trace.layers, SLOTS).decode(&trace.tokens, 1), lru, 0.5, lru.uploads_a_token() * 0.7);
}

#[test]
fn a_long_prompt_informs_the_ranking_and_does_not_erase_it() {
    let mut generator = generator();
    let old = generator.steady(4096);
    generator.change_subject(0.5);
    let new = generator.steady(16_384);
    for subject in [&old, &new] {
        let mut replay = Replay::new(&old.layers, SLOTS);
        replay.decode(&old.tokens[256..], 1);
        replay.prompt(&new.tokens[256..]);
        assert_near(replay.decode(&subject.tokens[..256], 1), best_fixed(subject, SLOTS), 5.0, 2.0 * FEW_UPLOADS);
    }
}

#[test]
fn a_draft_layer_of_large_experts_is_learned_from_some_of_the_steps() {
    let mut trace = generator().steady(3000);
    let best = best_fixed(&trace, SLOTS);
    trace.layers[LAYERS - 1].expert_bytes = 4;
    let first_draft = (LAYERS - 1) * 10;
    let drafts: Vec<_> = trace.tokens[2800..].iter().map(|token| token[first_draft..].to_vec()).collect();
    trace.tokens.iter_mut().step_by(2).for_each(|token| token.truncate(first_draft));
    let mut replay = Replay::new(&trace.layers, (LAYERS + 3) * 512 * 22 / 100);
    replay.decode(&trace.tokens[..1000], 1);
    assert_near(replay.decode(&trace.tokens[1000..2800], 1), best, 1.5, FEW_UPLOADS / 5.0);
    assert_near(replay.decode(&drafts, drafts.len()), best, 3.0, FEW_UPLOADS);
}

#[test]
fn the_rivals_give_the_textbook_counts() {
    let pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1];
    // The slots start with experts 0 to 2, which are never used.
    let tokens = pages.map(|page| vec![page + 3]).to_vec();
    let trace = Trace { layers: vec![LayerShape { experts: 11, used: 1, expert_bytes: 1 }], tokens };
    let misses = |tally: Tally| (20.0 - tally.hit_percent() / 5.0).round();
    // The optimum has one miss fewer than the usual 9, as it need not admit what it misses.
    let tallies = [lru(&trace, 3, true), lru(&trace, 3, false), optimum(&trace, 3), best_fixed(&trace, 3)];
    assert_eq!(tallies.map(misses), [12.0, 12.0, 8.0, 6.0]);
}

#[test]
fn a_trace_is_read_in_either_order_and_refused_when_cut() {
    let file = |records: [[u32; 2]; 4]| -> Vec<u8> {
        records.into_iter().flat_map(|[layer, expert]| [layer, 1, expert, 0]).flat_map(u32::to_le_bytes).collect()
    };
    for bytes in [file([[0, 3], [1, 0], [0, 1], [1, 2]]), file([[0, 3], [0, 1], [1, 0], [1, 2]])] {
        assert_eq!(Trace::parse(&bytes).unwrap().tokens, [[3, 4], [1, 6]]);
        assert!((0..bytes.len()).filter(|end| end % 16 > 0).all(|end| Trace::parse(&bytes[..end]).is_err()));
    }
}
