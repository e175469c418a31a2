//! Keys and values stored as integers, against the CPU's rounding of them; and kept in RAM, against the card's own.
//!
//! The card is the emulator, unless `CUESTA_TEST_CARD` is set.

use std::path::Path;
use std::sync::Arc;

use cuesta_cpu::{CpuBackend, CpuOptions, Precision};
use cuesta_formats::Gguf;
use cuesta_gpu::{Card, GpuBackend, GpuOptions, Vendor};
use cuesta_model::{Backend, Checkpoint, KvType, ModelError, ModelOptions, PAGE_TOKENS, Program, Span};
use half::f16;

const CONTEXT: usize = 256;
const WITH_DRAFTS: &str = "qwen-odd.gguf";

fn open(fixture: &str, kv: KvType) -> (Arc<Gguf>, Result<Program, ModelError>) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let read = |name: &str| Gguf::open(&fixtures.join(name)).unwrap();
    let sidecar = (fixture == WITH_DRAFTS).then(|| read(&format!("drafts/mtp-{fixture}")));
    let file = sidecar.map_or_else(|| read(fixture), |sidecar| read(fixture).with_sidecar(&sidecar));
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

fn card() -> Card {
    let library = std::env::var_os("CUESTA_TEST_CARD").is_none().then(cuesta_emulator::library_path);
    Card::open(Vendor::Nvidia, library, None).unwrap()
}

/// The emulator's HIP cards also see pinned memory at other addresses than the host does.
fn card_whose_arena_moves() -> Card {
    let (library, ordinal) = (cuesta_emulator::hip_library_path(), cuesta_emulator::HIP_DISCRETE);
    let emulated = || Card::open(Vendor::Amd, Some(library), Some(ordinal)).unwrap();
    if std::env::var_os("CUESTA_TEST_CARD").is_some() { card() } else { emulated() }
}

fn load(card: Card, fixture: &str, kv: KvType, options: GpuOptions) -> GpuBackend {
    let (file, program) = open(fixture, kv);
    GpuBackend::new(card, file, program.unwrap(), GpuOptions { threads: 1, ..options }).unwrap()
}

fn on_card(fixture: &str, kv: KvType) -> Vec<f32> {
    logits(load(card(), fixture, kv, GpuOptions { context: Some(CONTEXT), ..GpuOptions::default() }))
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

fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// The bits of the last logits of a step that gives each `(sequence, length)` more tokens.
fn advance(backend: &mut GpuBackend, lengths: &[(usize, usize)]) -> Vec<u32> {
    let tokens = |&(sequence, length): &(usize, usize)| -> Vec<u32> {
        (backend.tokens(sequence).len()..).take(length).map(|at| (at * at / 7 + sequence) as u32 % 251).collect()
    };
    let tokens: Vec<_> = lengths.iter().map(tokens).collect();
    let spans = lengths.iter().zip(&tokens).map(|(&(sequence, _), tokens)| Span { sequence, tokens, outputs: 1 });
    bits(backend.step(&spans.collect::<Vec<_>>()).unwrap())
}

/// Starts a conversation with random pages and a blank state, far sooner than the emulator would read it.
fn invent(backend: &mut GpuBackend, sequence: usize, length: usize) {
    let (layout, mut random) = (backend.state_layout().unwrap(), fastrand::Rng::with_seed(length as u64));
    for start in (0..length).step_by(PAGE_TOKENS) {
        let page = (0..layout.page_bytes / 2).flat_map(|_| f16::from_f32(random.f32() - 0.5).to_le_bytes());
        backend.import(sequence, start, &vec![5; PAGE_TOKENS.min(length - start)], &page.collect::<Vec<_>>()).unwrap();
    }
    let mut bytes = (length as u64).to_le_bytes().to_vec();
    bytes.resize(layout.checkpoint_bytes, 0);
    backend.restore(sequence, &Checkpoint { length, bytes }).unwrap();
}

/// Two conversations that meet cold pages in every way, and the share of their keys and values that the card held.
fn long_conversations(kv_resident: Option<usize>) -> (Vec<Vec<u32>>, f64) {
    let options = GpuOptions { sequences: 2, context: Some(1024), kv_resident, ..Default::default() };
    let backend = &mut load(card_whose_arena_moves(), WITH_DRAFTS, KvType::Fp16, options);
    backend.set_draft_vocabulary(&Vec::from_iter(0..64)).unwrap();
    invent(backend, 0, 510);
    let early = backend.checkpoint(0).unwrap();
    // Drafts begin the third page, and a window moves the second to RAM.
    let mut rows: Vec<_> = (1..4).map(|count| bits(backend.draft(0, &[7, 8, 9][..count]).unwrap())).collect();
    rows.push(advance(backend, &[(0, 4)]));
    let (late, tokens) = (backend.checkpoint(0).unwrap(), backend.tokens(0).to_vec());
    for (start, tokens) in (0..).step_by(PAGE_TOKENS).zip(tokens.chunks(PAGE_TOKENS)) {
        let page = backend.export(0, start..start + tokens.len()).unwrap();
        backend.import(1, start, tokens, &page).unwrap();
    }
    backend.restore(1, &late).unwrap();
    // One goes back into a cold page, and both then share a prompt and a window.
    backend.restore(0, &early).unwrap();
    rows.push(advance(backend, &[(0, 30), (1, 9)]));
    rows.push(advance(backend, &[(0, 1), (1, 2)]));
    // An import overwrites a cold page, and a prompt longer than the hot part begins one.
    invent(backend, 1, 255);
    rows.push(advance(backend, &[(1, 258)]));
    backend.set_reserve(1 << 40).unwrap();
    assert!(backend.vram().unwrap().yielded_bytes > 0);
    backend.set_reserve(0).unwrap();
    rows.push(advance(backend, &[(0, 1), (1, 1)]));
    (rows, backend.counters().kv_share_on_card())
}

#[test]
fn pages_in_ram_give_the_same_bits() {
    let [(expected, all), (found, some)] = [None, Some(1)].map(long_conversations);
    assert!(all == 1.0 && some < 0.2, "{all} {some}");
    assert!(expected.iter().flatten().all(|&bits| f32::from_bits(bits).is_finite()));
    assert_eq!(found.iter().zip(&expected).position(|(found, expected)| found != expected), None);
}

#[test]
fn heads_that_are_no_whole_groups_are_refused() {
    assert!(matches!(open("qwen-odd.gguf", KvType::Int8).1, Err(ModelError::KvGroups(40))));
}
