//! Keys and values stored as integers, against the CPU's rounding of them.
//!
//! The card is the emulator, unless `CUESTA_TEST_CARD` is set.

use std::path::Path;
use std::sync::Arc;

use cuesta_cpu::{CpuBackend, CpuOptions, Precision};
use cuesta_formats::Gguf;
use cuesta_gpu::{Card, GpuBackend, GpuOptions, Vendor};
use cuesta_model::{Backend, KvType, ModelError, ModelOptions, Program, Span};

const CONTEXT: usize = 256;

fn open(fixture: &str, kv: KvType) -> (Arc<Gguf>, Result<Program, ModelError>) {
    let file = Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture)).unwrap();
    let program = cuesta_model::build(file.header(), &ModelOptions { kv, ..ModelOptions::default() });
    (Arc::new(file), program)
}

/// Of a prompt that fills more than a tile of cells, then of a window and of a single token.
fn logits(mut backend: impl Backend) -> Vec<f32> {
    let tokens: Vec<u32> = (0..44).map(|index| index * 37 % 251).collect();
    let mut step =
        |tokens: &[u32]| backend.step(&[Span { sequence: 0, tokens, outputs: tokens.len() }]).unwrap().to_vec();
    [step(&tokens[..38]), step(&tokens[38..43]), step(&tokens[43..])].concat()
}

fn on_cpu(fixture: &str, kv: KvType) -> Vec<f32> {
    let (file, program) = open(fixture, kv);
    let options = CpuOptions { threads: 1, precision: Precision::Tuned, sequences: 1, context: CONTEXT, rows: CONTEXT };
    logits(CpuBackend::new(file, program.unwrap(), options).unwrap())
}

fn on_card(fixture: &str, kv: KvType) -> Vec<f32> {
    let (file, program) = open(fixture, kv);
    let library = std::env::var_os("CUESTA_TEST_CARD").is_none().then(cuesta_emulator::library_path);
    let options = GpuOptions { threads: 1, context: Some(CONTEXT), ..GpuOptions::default() };
    logits(
        GpuBackend::new(Card::open(Vendor::Nvidia, library, None).unwrap(), file, program.unwrap(), options).unwrap(),
    )
}

/// The median difference, which the rows with a flipped choice of expert do not move.
fn distance(x: &[f32], y: &[f32]) -> f32 {
    let mut differences: Vec<_> = x.iter().zip(y).map(|(x, y)| (x - y).abs()).collect();
    *differences.select_nth_unstable_by(x.len() / 2, f32::total_cmp).1
}

#[test]
fn the_card_rounds_as_the_processor_does() {
    let fixture = "granite.gguf";
    let unrounded = on_cpu(fixture, KvType::Fp16);
    let noise = distance(&on_card(fixture, KvType::Fp16), &unrounded);
    let mut last_cost = 0.0;
    for kv in [KvType::Int8, KvType::K8V4, KvType::Q4_0] {
        let expected = on_cpu(fixture, kv);
        let (error, cost) = (distance(&on_card(fixture, kv), &expected), distance(&expected, &unrounded));
        println!("{kv:?}: {error} from the CPU, which is {cost} from fp16; the devices differ by {noise} at fp16");
        // Eight bits cost about as much as the devices' other rounding.
        assert!(cost > last_cost && error <= if kv == KvType::Int8 { 2.0 * noise } else { 0.7 * cost }, "{kv:?}");
        last_cost = cost;
    }
}

#[test]
fn heads_that_are_no_whole_groups_are_refused() {
    assert!(matches!(open("qwen-odd.gguf", KvType::Int8).1, Err(ModelError::KvGroups(40))));
}
