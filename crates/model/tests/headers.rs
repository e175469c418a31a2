//! Headers that must build, and headers that must be refused by name.

use std::path::Path;

use cuesta_formats::{Format, Gguf, Header, Metadata, TensorInfo, Value};
use cuesta_model::{ModelOptions, Op, Program, RopeScaling, Source, build};
use cuesta_synthetic::Release;

/// A header that can be edited.
#[derive(Clone)]
struct Draft {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
}

impl Draft {
    fn of(header: &Header) -> Draft {
        Draft { metadata: header.metadata().clone(), tensors: header.tensors().to_vec() }
    }

    fn fixture(name: &str) -> Draft {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name);
        Draft::of(Gguf::open(&path).unwrap().header())
    }

    fn published() -> Draft {
        Draft::of(&Release::Q2_0.header())
    }

    /// Sets a key, which is the architecture's unless it starts with `general.`.
    fn key(mut self, key: &str, value: impl Into<Value>) -> Draft {
        let architecture: String = self.metadata.require("general.architecture").unwrap();
        let key = if key.starts_with("general.") { key.into() } else { format!("{architecture}.{key}") };
        self.metadata.insert(key, value);
        self
    }

    fn edit(mut self, name: &str, change: impl FnOnce(&mut TensorInfo)) -> Draft {
        change(self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap());
        self
    }

    fn with(mut self, name: &str) -> Draft {
        self.tensors.push(TensorInfo { name: name.into(), ..self.tensors[0].clone() });
        self
    }

    fn with_scale(self, name: &str, values: u64) -> Draft {
        self.with(name).edit(name, |tensor| (tensor.shape, tensor.format) = (vec![values], Format::F32))
    }

    fn without(mut self, prefix: &str) -> Draft {
        self.tensors.retain(|tensor| !tensor.name.starts_with(prefix));
        self
    }

    fn build_with(self, options: &ModelOptions) -> Result<Program, String> {
        build(&Header::new(self.metadata, self.tensors), options).map_err(|error| error.to_string())
    }

    fn build(self) -> Result<Program, String> {
        self.build_with(&ModelOptions::default())
    }
}

fn count(program: &Program, test: impl Fn(&Op) -> bool) -> usize {
    program.ops.iter().filter(|op| test(op)).count()
}

fn is_sparse(op: &Op) -> bool {
    matches!(op, Op::Attention(attention) if attention.indexer.as_ref().is_some_and(|i| i.budget_blocks == 512))
}

#[test]
fn the_published_releases_build() {
    for release in [Release::Q2_0, Release::Iq3S] {
        let program = Draft::of(&release.header()).build().unwrap();
        assert_eq!(count(&program, |op| matches!(op, Op::DeltaNet(_))), 36);
        assert_eq!(count(&program, is_sparse), 12);
        assert_eq!(count(&program, |op| matches!(op, Op::Experts(experts) if experts.router.width == 512)), 48);
        assert_eq!((program.logits.width, program.context), (248_320, 262_144));
        assert!(program.buffers.len() < 30, "layers should share buffers");
        assert!(program.buffers.iter().enumerate().all(|(index, buffer)| buffer.index == index));
    }
}

fn drafting() -> ModelOptions {
    ModelOptions { own_draft_layer: true, ..ModelOptions::default() }
}

#[test]
fn the_published_qwen36_builds_with_or_without_its_draft_layer() {
    let published = || Draft::of(&Release::Qwen36.header());
    let (plain, drafted) = (published().build().unwrap(), published().build_with(&drafting()).unwrap());
    assert_eq!((plain.draft.is_some(), drafted.draft.is_some()), (false, true));
    for program in [plain, drafted] {
        assert_eq!(count(&program, |op| matches!(op, Op::DeltaNet(_))), 30);
        assert_eq!(count(&program, |op| matches!(op, Op::Attention(attention) if attention.indexer.is_none())), 10);
        assert_eq!(count(&program, |op| matches!(op, Op::Experts(experts) if experts.shared.is_some())), 40);
    }
    let broken = published().without("blk.40.nextn.hnorm");
    assert!(broken.clone().build().is_ok());
    assert!(broken.build_with(&drafting()).unwrap_err().contains("\"blk.40.nextn.hnorm.weight\" is missing"));
}

#[test]
fn the_published_hash_reaches_the_known_rows() {
    let program = Draft::published().build().unwrap();
    let Source::Ngrams(ngrams) = &program.inputs[1].source else { panic!("{:?}", program.inputs[1]) };
    let rows = |tokens: &[u32]| {
        let rows: Vec<u64> = ngrams.rows(tokens).collect();
        [0, 7, 8, 15].map(|head| rows[head])
    };
    assert_eq!(rows(&[760]), [19_535_898, 159_481_876, 169_296_599, 315_261_947]);
    assert_eq!(rows(&[760, 6511]), [17_430_990, 141_356_716, 166_290_545, 306_842_449]);
    assert_eq!(rows(&[5, 760, 6511, 314]), [7_226_134, 158_087_381, 179_495_640, 310_036_090]);
    assert_eq!(rows(&[248_319; 3]), [3_035_822, 157_254_389, 171_350_132, 303_365_432]);
    assert_eq!(rows(&[9, 248_044, 760]), rows(&[760]));
    assert_ne!(rows(&[9, 248_044]), rows(&[248_044]));
}

#[test]
fn variations_between_converters_are_accepted() {
    let expected = format!("{:?}", Draft::published().build().unwrap());
    let with_draft = Draft::published().key("block_count", 49u32).key("nextn_predict_layers", 1u32);
    for draft in [
        with_draft.with("blk.48.nextn.eh_proj.weight").with("blk.48.attn_q.weight"),
        Draft::published().key("block_count", 48i64).key("ssm.conv_kernel", 4u8).key("unheard_of", "anything"),
        Draft::published().key("expert_feed_forward_length", vec![640u32; 48]),
        Draft::published().edit("blk.7.hc_attn_norm.weight", |tensor| tensor.shape = vec![2560, 4]),
        Draft::published().edit("blk.7.ffn_gate_inp_shexp.weight", |tensor| tensor.shape = vec![2560, 1, 1]),
    ] {
        assert!(format!("{:?}", draft.build().unwrap()) == expected);
    }
    let dense = Draft::published().key("attention.compress_ratios", vec![0; 48]).build().unwrap();
    assert_eq!((count(&dense, is_sparse), count(&dense, |op| matches!(op, Op::Attention(_)))), (0, 12));
}

#[test]
fn ollamas_layout_gives_the_same_program() {
    let plain = || Draft::of(&Release::Qwen36.header()).without("blk.40.").key("block_count", 40u32);
    let plain = || plain().key("nextn_predict_layers", 0u32);
    let kv_heads: Vec<u32> = (0..40).map(|layer| if layer % 4 == 3 { 2 } else { 0 }).collect();
    let mut ollama = plain()
        .key("attention.head_count_kv", kv_heads)
        .key("rope.dimension_sections", vec![11, 11, 10])
        .key("feed_forward_length", 0u32);
    ollama.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("ssm_dt.bias", "ssm_dt"));
    let bundled = [
        "v.blk.0.attn_q.weight",
        "v.merger.norm.bias",
        "mm.0.weight",
        "mtp.fc.weight",
        "mtp.layers.0.ffn_gate_inp.weight",
    ];
    let ollama = bundled.into_iter().fold(ollama, Draft::with);
    assert_eq!(cuesta_model::unused_parts(&Header::new(Metadata::new(), ollama.tensors.clone())).len(), 2);
    let program = ollama.build_with(&drafting()).unwrap();
    assert!(format!("{program:?}") == format!("{:?}", plain().build().unwrap()).replace("ssm_dt.bias", "ssm_dt"));

    let mut listed = Draft::fixture("qwen35-nvfp4.gguf").key("attention.head_count_kv", vec![0u32, 1, 1]);
    listed.metadata.remove("qwen35moe.full_attention_interval").unwrap();
    assert_eq!(count(&listed.build().unwrap(), |op| matches!(op, Op::Attention(_))), 1);

    // Its import of Qwen3-Next has the other architecture's name.
    let next = Draft::fixture("qwen3next.gguf");
    let mut renamed = next.clone().key("general.architecture", "qwen35moe");
    for (key, value) in next.metadata.iter() {
        key.strip_prefix("qwen3next.").map(|key| renamed.metadata.insert(format!("qwen35moe.{key}"), value.clone()));
    }
    assert!(format!("{:?}", renamed.build().unwrap()) == format!("{:?}", next.build().unwrap()));
}

#[test]
fn a_pruned_release_has_any_number_of_experts() {
    for count in [256u64, 205, 10] {
        let mut pruned = Draft::published().key("expert_count", count);
        let by_expert = |name: &str| cuesta_model::is_expert_tensor(name) || name.ends_with("ffn_gate_inp.weight");
        for tensor in pruned.tensors.iter_mut().filter(|tensor| by_expert(&tensor.name)) {
            *tensor.shape.last_mut().unwrap() = count;
        }
        let is_pruned = |op: &Op| matches!(op, Op::Experts(experts) if experts.router.width as u64 == count);
        assert_eq!(self::count(&pruned.build().unwrap(), is_pruned), 48);
    }
}

#[test]
fn a_bad_header_is_refused_by_name() {
    let good = Draft::published;
    let sidecar = good().without("blk.").with("blk.48.nextn.eh_proj.weight");
    let cases = [
        (good().key("general.architecture", "llama"), "\"llama\" is not supported"),
        (good().key("general.architecture", "clip"), "vision projector"),
        (sidecar, "draft (MTP) sidecar"),
        (good().with("blk.3.attn_q.bias"), "\"blk.3.attn_q.bias\" is no part"),
        (good().with("blk.48.attn_q.weight"), "\"blk.48.attn_q.weight\" is no part"),
        (good().without("blk.47.ffn_up_exps"), "\"blk.47.ffn_up_exps.weight\" is missing"),
        (good().edit("blk.0.ssm_out.weight", |t| t.shape.reverse()), "[2560, 6144], but the metadata implies [6144,"),
        (good().edit("blk.0.ssm_norm.weight", |t| t.format = Format::Q8_0), "ssm_norm.weight\" is Q8_0"),
        (good().edit("blk.0.ssm_out.weight", |t| t.format = Format::Fp8), "ssm_out.weight\" is FP8"),
        (good().edit("blk.0.ffn_down_exps.weight", |t| t.format = Format::Q4K), "blocks hold 256"),
        (good().edit("per_layer_token_embd.weight", |t| t.shape[1] = 1000), "heads need 320001446"),
        (good().edit("token_embd.weight", |t| t.shape[1] = 1000), "the tokenizer 248320 tokens"),
        (Draft::fixture("qwen-fused.gguf").with("blk.0.ssm_beta.weight"), "stored twice"),
        (Draft::fixture("qwen3next.gguf").with("blk.0.ssm_in.weight"), "early converter"),
        (good().with("token_embd.scale"), "\"token_embd.scale\" is no part"),
        (good().with("blk.0.ssm_out.scale"), "ssm_out.scale\" has shape"),
        (good().with_scale("blk.0.hc_ffn_up.scale", 1), "scales a hyper-connection"),
        (good().with_scale("blk.0.ffn_up_exps.scale", 1), "[1], but the metadata implies [512,"),
        (good().key("block_count", u64::MAX), "qwen4exp.block_count is 18446744073709551615"),
        (good().key("block_count", "48"), "qwen4exp.block_count is \"48\""),
        (good().key("expert_used_count", 513u32), "expert_used_count is 513"),
        (good().key("attention.head_count_kv", 5u32), "head_count_kv is 5"),
        (good().key("attention.compress_ratios", vec![0, 0, 0, 4]), "no entry for layer 7"),
        (good().key("attention.indexer.top_k", 2047u32), "top_k is 2047"),
        (good().key("attention.layer_norm_rms_epsilon", f32::NAN), "epsilon is NaN"),
        (good().key("rope.dimension_count", 63u32), "dimension_count is 63"),
        (good().key("rope.scaling.type", "longrope"), "rope.scaling.type"),
        (good().key("ple.layers", vec![48]), "ple.layers"),
        (good().key("ple.head_vocab_sizes", vec![0u64; 16]), "size of 0"),
        (good().key("ple.layer_multipliers", vec![1u64]), "has 1 entries"),
    ];
    for (draft, reason) in cases {
        let message = draft.build().map(drop).expect_err(reason);
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn no_damaged_key_or_shape_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let extremes = [0, 1, 2, 3, 31, 64, 4096, 1 << 20, u64::from(u32::MAX), u64::MAX];
    let (mut built, mut refused) = (0, 0);
    for name in
        ["qwen-fused.gguf", "qwen-odd.gguf", "qwen35-wide.gguf", "granite.gguf", "qwen3next.gguf", "qwen35-nvfp4.gguf"]
    {
        let original = Draft::fixture(name);
        let keys: Vec<&str> = original.metadata.iter().map(|(key, _)| key).collect();
        for _ in 0..700 {
            let (mut draft, key) = (original.clone(), *random.choice(&keys).unwrap());
            let number = random.choice(extremes).unwrap();
            let tensor = random.usize(..draft.tensors.len());
            match random.u8(..6) {
                0 => drop(draft.metadata.remove(key)),
                1 => drop(draft.metadata.insert(key, vec![number; random.usize(..8)])),
                2 => drop(draft.metadata.insert(key, random.choice([f32::NAN, -1.0, f32::INFINITY, 0.0]).unwrap())),
                3 => draft.tensors[tensor].shape = vec![number.min(1 << 20); random.usize(..4)],
                _ => drop(draft.metadata.insert(key, number)),
            }
            *(if draft.build_with(&drafting()).is_ok() { &mut built } else { &mut refused }) += 1;
        }
    }
    assert!(built > 100 && refused > 1000, "{built} built, {refused} refused");
}

/// The frequencies, the magnitude and the context.
fn rope(draft: Draft, options: ModelOptions) -> (Vec<f32>, f32, usize) {
    let program = draft.build_with(&options).unwrap();
    let Source::RopeTable { frequencies, magnitude, .. } = &program.inputs[2].source else { panic!("no rotation") };
    (frequencies.clone(), *magnitude, program.context)
}

#[test]
fn flags_and_keys_scale_the_rotation() {
    let none = ModelOptions::default;
    let yarn = ModelOptions { rope_scaling: Some(RopeScaling::Yarn), rope_scale: Some(4.0), ..none() };
    let keyed = || Draft::published().key("rope.scaling.type", "yarn").key("rope.scaling.factor", 4f32);
    let plain = rope(Draft::published(), none());
    let (frequencies, magnitude, context) = rope(Draft::published(), yarn.clone());
    assert!((magnitude - 1.138_629).abs() <= 1e-6 && context == 1_048_576);
    for (index, ratio) in [(0, 1.0), (14, 1.0), (18, 0.625), (22, 0.25), (31, 0.25)] {
        assert!((frequencies[index] / plain.0[index] - ratio).abs() <= 1e-6, "frequency {index}");
    }
    assert_eq!(rope(keyed(), none()), (frequencies, magnitude, context));
    assert_eq!(rope(keyed(), ModelOptions { rope_scaling: Some(RopeScaling::None), ..none() }), plain);

    let linear = (plain.0.iter().map(|frequency| frequency / 4.0).collect(), 1.0, 1_048_576);
    assert_eq!(rope(Draft::published(), ModelOptions { rope_freq_scale: Some(0.25), ..none() }), linear);
    assert_eq!(rope(Draft::published(), ModelOptions { yarn_ext_factor: Some(0.0), ..yarn.clone() }), linear);

    for (options, flag) in [
        (ModelOptions { rope_scale: Some(f32::NAN), ..none() }, "--rope-scale"),
        (ModelOptions { rope_freq_scale: Some(0.5), ..yarn }, "--rope-freq-scale"),
    ] {
        assert!(Draft::published().build_with(&options).map(drop).unwrap_err().starts_with(flag));
    }
}
