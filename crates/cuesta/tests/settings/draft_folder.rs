//! One layer of random weights, stored both as a sidecar and as Strata's folder, must draft alike.

use cuesta_formats::{Format, Gguf, Writer, quantize};

use crate::common::{Outcome, Scratch, fixture};

const MODEL: &str = "qwen-sharded-00001-of-00003.gguf";
const WIDTH: usize = 256;
/// Other than the model's, as a pruned model uses the full one's folder.
const EXPERTS: usize = 7;
const HIDDEN: usize = 128;

/// The folder's name, the sidecar's, the format, rows and columns.
fn dense_tensors() -> Vec<(String, String, Format, usize, usize)> {
    let mut tensors = Vec::new();
    let mut add =
        |from: &str, to: &str, format, rows, columns| tensors.push((from.into(), to.into(), format, rows, columns));
    for (from, to) in [
        ("attn_hyper_connection", "hc_attn"),
        ("mlp_hyper_connection", "hc_ffn"),
        ("hyper_connection_mixer", "nextn.hc_head"),
    ] {
        add(&format!("{from}.hc_norm"), &format!("{to}_norm"), Format::F32, 1, 512);
        add(&format!("{from}.input_mix_weight_down"), &format!("{to}_down"), Format::Bf16, 64, 512);
        add(&format!("{from}.input_mix_weight_up"), &format!("{to}_up"), Format::Bf16, 512, 64);
        if to != "nextn.hc_head" {
            add(&format!("{from}.block_inject_weight"), &format!("{to}_inject"), Format::Bf16, 2, 512);
        }
    }
    add("pre_fc_norm_embedding", "nextn.enorm", Format::F32, 1, WIDTH);
    add("pre_fc_norm_hidden", "nextn.hnorm", Format::F32, 1, 512);
    add("self_attn.q_proj", "attn_q", Format::Q8_0, 1536, WIDTH);
    add("self_attn.k_proj", "attn_k", Format::Q8_0, 256, WIDTH);
    add("self_attn.v_proj", "attn_v", Format::Q8_0, 256, WIDTH);
    add("self_attn.o_proj", "attn_output", Format::Q8_0, WIDTH, 768);
    add("self_attn.q_norm", "attn_q_norm", Format::F32, 1, 128);
    add("self_attn.k_norm", "attn_k_norm", Format::F32, 1, 128);
    add("self_attn.indexer.q_layernorm", "indexer.q_norm", Format::F32, 1, 64);
    add("mlp.gate", "ffn_gate_inp", Format::Bf16, EXPERTS, WIDTH);
    add("mlp.shared_expert_gate", "ffn_gate_inp_shexp", Format::Bf16, 1, WIDTH);
    for part in ["gate", "up", "down"] {
        add(&format!("mlp.shared_expert.{part}_proj"), &format!("ffn_{part}_shexp"), Format::Q8_0, 256, WIDTH);
    }
    tensors
}

/// Writes `layer.gguf` and the folder `rt`.
fn write_both(scratch: &Scratch) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut matrix = |format: Format, rows: usize, columns: usize| {
        let middle = if format == Format::F32 { 1.0 } else { 0.0 };
        let values = Vec::from_iter((0..rows * columns).map(|_| middle + (random.f32() - 0.5) / 4.0));
        let mut bytes = vec![0; rows * format.row_bytes(columns)];
        quantize(format, &values, &mut bytes);
        bytes
    };
    let (mut index, mut dense, mut sidecar) = (String::new(), Vec::new(), Vec::new());
    let mut store = |name: &str, format: Format, rows: usize, columns: usize, bytes: &[u8]| {
        dense.resize(dense.len().next_multiple_of(256), 0);
        let kind = format.name().to_lowercase();
        index += &format!("{name}.weight {kind} {rows} {columns} {} {}\r\n", dense.len(), bytes.len());
        dense.extend(bytes);
    };
    let joined = matrix(Format::Q8_0, WIDTH, 2 * WIDTH);
    for (half, name) in ["fc_embedding", "fc_hidden"].into_iter().enumerate() {
        let rows = joined.chunks(Format::Q8_0.row_bytes(WIDTH)).skip(half).step_by(2);
        store(name, Format::Q8_0, WIDTH, WIDTH, &Vec::from_iter(rows).concat());
    }
    sidecar.push(("nextn.eh_proj".to_owned(), vec![2 * WIDTH, WIDTH], Format::Q8_0, joined));
    for (from, to, format, rows, columns) in dense_tensors() {
        let bytes = matrix(format, rows, columns);
        store(&from, format, rows, columns, &bytes);
        sidecar.push((to, if rows == 1 { vec![columns] } else { vec![columns, rows] }, format, bytes));
    }
    // Every second byte of a scale holds its exponent.
    let mut block = || [random.u8(..), 0x28].into_iter().chain((0..16).map(|_| random.u8(..))).collect::<Vec<_>>();
    let blocks = WIDTH * HIDDEN / 64;
    let [gate, up, down] = [(); 3].map(|()| Vec::from_iter((0..EXPERTS * blocks).map(|_| block())));
    let mut planes = Vec::<u8>::new();
    for ((gate, up), down) in gate.chunks(blocks).zip(up.chunks(blocks)).zip(down.chunks(blocks)) {
        let rows = gate.chunks(WIDTH / 64).zip(up.chunks(WIDTH / 64)).flat_map(|(gate, up)| gate.iter().chain(up));
        planes.extend(rows.clone().chain(down).flat_map(|block| &block[2..]));
        planes.extend(rows.chain(down).flat_map(|block| &block[..2]));
    }
    for (name, shape, blocks) in
        [("gate", [WIDTH, HIDDEN], gate), ("up", [WIDTH, HIDDEN], up), ("down", [HIDDEN, WIDTH], down)]
    {
        sidecar.push((format!("ffn_{name}_exps"), vec![shape[0], shape[1], EXPERTS], Format::Q2_0, blocks.concat()));
    }
    std::fs::create_dir(scratch.path().join("rt")).unwrap();
    scratch.write("rt/dense.txt", index);
    scratch.write("rt/dense.bin", dense);
    scratch.write("rt/experts.bin", planes);

    let mut keys = Gguf::open(&fixture(MODEL)).unwrap().header().metadata().clone();
    for key in ["split.no", "split.count", "split.tensors.count", "qwen4exp.attention.compress_ratios"] {
        keys.remove(key);
    }
    for (key, value) in [("block_count", 4), ("expert_count", EXPERTS), ("expert_feed_forward_length", HIDDEN)] {
        keys.insert(format!("qwen4exp.{key}"), value as u32);
    }
    let layout = sidecar.iter().map(|(name, shape, format, _)| {
        (format!("blk.3.{name}.weight"), shape.iter().map(|&size| size as u64).collect(), *format)
    });
    let writer = Writer::create(&scratch.path().join("layer.gguf"), &keys, layout).unwrap();
    sidecar.iter().enumerate().for_each(|(place, (.., bytes))| writer.write(place, 0, bytes).unwrap());
    writer.finish().unwrap();
}

fn drafts(scratch: &Scratch, layer: &str) -> Outcome {
    scratch.write("cases.json", r#"{"cases":[{"tokens":[1,2,3],"continuation":[4,5,6,7]}]}"#);
    let flags = "--device cpu --pool-workers 1 --max-context 64 --cases cases.json --drafts 3 --mtp";
    scratch.run(["score", fixture(MODEL).to_str().unwrap()].into_iter().chain(flags.split(' ')).chain([layer]))
}

#[test]
fn stratas_folder_drafts_as_the_sidecar_does_and_is_rewritten_once() {
    let scratch = Scratch::new();
    write_both(&scratch);
    let (expected, first, second) = (drafts(&scratch, "layer.gguf"), drafts(&scratch, "rt"), drafts(&scratch, "rt"));
    assert_eq!([first.json(), second.json()], [expected.json(), expected.json()]);
    assert!(first.stderr.contains("rewriting") && !second.stderr.contains("rewriting"), "{first:#?} {second:#?}");
    let made = scratch.path().join("home/drafts").read_dir().unwrap().next().unwrap().unwrap().path();
    let [made, written] = [made, scratch.path().join("layer.gguf")].map(|path| Gguf::open(&path).unwrap());
    for tensor in made.header().tensors() {
        let twin = written.header().tensor(&tensor.name).unwrap();
        assert!(made.tensor_bytes(tensor) == written.tensor_bytes(twin), "{}", tensor.name);
    }
}

#[test]
fn a_damaged_folder_is_refused_with_what_is_wrong() {
    let scratch = Scratch::new();
    write_both(&scratch);
    for (name, expected) in
        [("experts.bin", "cut short"), ("dense.bin", "ends before"), ("dense.txt", "does not describe")]
    {
        let name = format!("rt/{name}");
        let whole = std::fs::read(scratch.path().join(&name)).unwrap();
        scratch.write(&name, &whole[..whole.len() - 4]);
        drafts(&scratch, "rt").fails_with(&["--mtp rt", expected]);
        scratch.write(&name, whole);
    }
}
