//! Models of a layer or two, made in memory, for checking one device against another.

use cuesta_formats::{Format, Gguf, Metadata};

use crate::release::Tensor;
use crate::weights;

/// The least that holds a block of every format.
const WIDTH: u64 = 256;
const STREAMS: u64 = 4;
const RANK: u64 = 64;
const EXPERTS: u64 = 5;
/// Flash-Next's heads, for one of its K/V heads and one of its delta net's key heads.
const HEADS: u64 = 12;
const HEAD_SIZE: u64 = 256;
const INDEXER_HEADS: u64 = 4;
const INDEXER_SIZE: u64 = 128;
const VALUE_HEADS: u64 = 3;
const DELTA_SIZE: u64 = 128;
const TAPS: u64 = 4;
const NGRAM_ROWS: [u64; 4] = [53, 59, 61, 67];
const NGRAM_WIDTH: u64 = 64;

/// A layer of Qwen3.8-Flash-Next, with hyper-connections and experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// A delta net. As the first layer, it also has the n-gram embedding.
    DeltaNet,
    /// Attention to every token.
    Attention,
    /// Attention to the 32 tokens that an indexer chooses.
    SparseAttention,
    /// The draft layer, which comes last.
    Draft,
}

/// A tiny model with random weights, in which every operation weighs on the logits.
#[derive(Clone, Copy, Debug)]
pub enum Miniature {
    /// One layer of Granite MoE, with every matrix but the router in this format.
    Granite(Format),
    /// The same in Q8_0, with thin experts and a residual stream of this width.
    WideGranite(u64),
    /// These layers, with hyper-connections in this format and the other formats of the Q2_0 release.
    FlashNext(&'static [Layer], Format),
}

impl Miniature {
    /// Tokens in the vocabulary: no multiple of any tile.
    pub const VOCABULARY: usize = 299;

    /// The same weights at every call.
    pub fn build(self) -> Result<Gguf, cuesta_formats::Error> {
        let architecture = if let Self::FlashNext(..) = self { "qwen4exp" } else { "granitemoe" };
        let mut model = Description::new(architecture, if let Self::WideGranite(width) = self { width } else { WIDTH });
        match self {
            Self::Granite(format) => model.granite(format, WIDTH),
            Self::WideGranite(_) => model.granite(Format::Q8_0, 32),
            Self::FlashNext(layers, hyper) => model.flash_next(layers, hyper),
        }
        random_model(model.metadata, model.tensors)
    }
}

/// A model in memory whose tensors, given as name, shape and format, are random and keep activations near unit size.
pub fn random_model(
    metadata: Metadata,
    tensors: Vec<(String, Vec<u64>, Format)>,
) -> Result<Gguf, cuesta_formats::Error> {
    Gguf::in_memory(metadata, weights::with_scale_tensors(tensors), |tensor, bytes| {
        // A full-size model's mixers are weak, so that routing follows the token. Here a wrong one must show.
        let boost = match weights::role(&tensor.name) {
            "attn_output" | "ssm_out" => 6.0,
            "ple_conv1d" => 4.0,
            "token_embd" => 0.5,
            _ => 1.0,
        };
        weights::fill_boosted(tensor, 0..tensor.values() / tensor.shape[0], 0, boost, bytes);
    })
}

struct Description {
    architecture: &'static str,
    width: u64,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    /// Put before each tensor's name.
    prefix: String,
}

impl Description {
    fn new(architecture: &'static str, width: u64) -> Description {
        let mut model =
            Self { architecture, width, metadata: Metadata::new(), tensors: Vec::new(), prefix: String::new() };
        model.metadata.insert("general.architecture", architecture);
        model.key("attention.layer_norm_rms_epsilon", 1e-6f32);
        model.key("rope.freq_base", 1e4f32);
        model.sizes(&[
            ("context_length", 4096),
            ("embedding_length", width),
            ("expert_count", EXPERTS),
            ("expert_used_count", 2),
        ]);
        model.add("token_embd", &[width, Miniature::VOCABULARY as u64], Format::Q8_0);
        model
    }

    fn key(&mut self, key: &str, value: impl Into<cuesta_formats::Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    fn sizes(&mut self, sizes: &[(&str, u64)]) {
        sizes.iter().for_each(|&(key, size)| self.key(key, size as u32));
    }

    fn add(&mut self, name: &str, shape: &[u64], format: Format) {
        let suffix = if matches!(name, "ssm_a" | "ssm_dt.bias") { "" } else { ".weight" };
        self.tensors.push((format!("{}{name}{suffix}", self.prefix), shape.to_vec(), format));
    }

    fn vector(&mut self, name: &str, values: u64) {
        self.add(name, &[values], Format::F32);
    }

    /// `inner` is the width of all query heads, and of an expert.
    fn granite(&mut self, format: Format, inner: u64) {
        let width = self.width;
        self.sizes(&[
            ("block_count", 1),
            ("attention.head_count", 4),
            ("attention.head_count_kv", 1),
            ("attention.key_length", inner / 4),
            ("feed_forward_length", inner),
        ]);
        self.vector("output_norm", width);
        self.add("output", &[width, Miniature::VOCABULARY as u64], format);
        self.prefix = "blk.0.".into();
        self.vector("attn_norm", width);
        self.vector("ffn_norm", width);
        for (name, rows) in [("attn_q", inner), ("attn_k", inner / 4), ("attn_v", inner / 4)] {
            self.add(name, &[width, rows], format);
        }
        self.add("attn_output", &[inner, width], format);
        self.experts(inner, format, Format::F32);
    }

    fn experts(&mut self, hidden: u64, format: Format, router: Format) {
        self.add("ffn_gate_inp", &[self.width, EXPERTS], router);
        self.add("ffn_gate_exps", &[self.width, hidden, EXPERTS], format);
        self.add("ffn_up_exps", &[self.width, hidden, EXPERTS], format);
        self.add("ffn_down_exps", &[hidden, self.width, EXPERTS], format);
    }

    fn flash_next(&mut self, layers: &[Layer], hyper: Format) {
        const HIDDEN: u64 = 128;
        self.sizes(&[
            ("block_count", layers.len() as u64),
            ("nextn_predict_layers", layers.contains(&Layer::Draft).into()),
            ("attention.head_count", HEADS),
            ("attention.head_count_kv", 1),
            ("attention.key_length", HEAD_SIZE),
            ("attention.indexer.head_count", INDEXER_HEADS),
            ("attention.indexer.key_length", INDEXER_SIZE),
            ("attention.indexer.top_k", 32),
            ("rope.dimension_count", 64),
            ("expert_feed_forward_length", HIDDEN),
            ("expert_shared_feed_forward_length", HIDDEN),
            ("ssm.conv_kernel", TAPS),
            ("ssm.state_size", DELTA_SIZE),
            ("ssm.group_count", 1),
            ("ssm.time_step_rank", VALUE_HEADS),
            ("ssm.inner_size", VALUE_HEADS * DELTA_SIZE),
            ("hyper_connection.count", STREAMS),
            ("hyper_connection.low_rank", RANK),
        ]);
        let by_layer =
            |kind, value| layers.iter().map(|&own| if own == kind { value } else { 0 }).collect::<Vec<i32>>();
        self.key("rope.dimension_sections", vec![11, 11, 10, 0]);
        self.key("attention.recurrent_layers", by_layer(Layer::DeltaNet, 1));
        self.key("attention.compress_ratios", by_layer(Layer::SparseAttention, 4));
        self.add("output", &[WIDTH, Miniature::VOCABULARY as u64], Format::Q5K);
        self.hyper_read("output_hc", hyper);
        if layers[0] == Layer::DeltaNet {
            self.ngrams();
        }
        for (index, &layer) in layers.iter().enumerate() {
            self.prefix = format!("blk.{index}.");
            for stem in ["hc_attn", "hc_ffn"] {
                self.hyper_read(stem, hyper);
                self.add(&format!("{stem}_inject"), &[STREAMS * WIDTH, STREAMS], hyper);
            }
            self.experts(HIDDEN, Format::Q2_0, Format::Bf16);
            self.add("ffn_gate_inp_shexp", &[WIDTH], Format::Bf16);
            self.add("ffn_gate_shexp", &[WIDTH, HIDDEN], Format::Iq4Xs);
            self.add("ffn_up_shexp", &[WIDTH, HIDDEN], Format::Q3K);
            self.add("ffn_down_shexp", &[HIDDEN, WIDTH], Format::Q4_0);
            match layer {
                Layer::DeltaNet => self.delta_net(),
                _ => self.attention(layer == Layer::SparseAttention),
            }
            if layer == Layer::Draft {
                self.add("nextn.eh_proj", &[2 * WIDTH, WIDTH], Format::Q8_0);
                self.vector("nextn.enorm", WIDTH);
                self.vector("nextn.hnorm", STREAMS * WIDTH);
                self.hyper_read("nextn.hc_head", hyper);
            }
        }
    }

    fn hyper_read(&mut self, stem: &str, format: Format) {
        self.vector(&format!("{stem}_norm"), STREAMS * WIDTH);
        self.add(&format!("{stem}_down"), &[STREAMS * WIDTH, RANK], format);
        self.add(&format!("{stem}_up"), &[RANK, STREAMS * WIDTH], format);
    }

    fn ngrams(&mut self) {
        let offsets: Vec<u64> = (0..NGRAM_ROWS.len()).map(|head| NGRAM_ROWS[..head].iter().sum()).collect();
        self.sizes(&[
            ("embedding_length_per_layer_input", NGRAM_WIDTH),
            ("ple.ngram_size", 3),
            ("ple.heads_per_ngram", NGRAM_ROWS.len() as u64 / 2),
            ("ple.conv_kernel", TAPS),
            ("ple.eos_token_id", 0),
        ]);
        self.key("ple.layers", vec![0]);
        self.key("ple.layer_multipliers", vec![7919u64, 104_729, 1_299_709]);
        self.key("ple.head_offsets", offsets);
        self.key("ple.head_vocab_sizes", NGRAM_ROWS.to_vec());
        self.add("per_layer_token_embd", &[NGRAM_WIDTH, NGRAM_ROWS.iter().sum()], Format::Iq4Nl);
        self.prefix = "blk.0.".into();
        let joined = NGRAM_ROWS.len() as u64 * NGRAM_WIDTH;
        self.add("ple_key", &[joined, STREAMS * WIDTH], Format::Q2_0);
        self.add("ple_value", &[joined, WIDTH], Format::Bf16);
        self.add("ple_conv1d", &[TAPS, STREAMS * WIDTH], Format::F16);
        for name in ["ple_norm_key", "ple_norm_query", "ple_norm_conv"] {
            self.vector(name, STREAMS * WIDTH);
        }
    }

    fn delta_net(&mut self) {
        let (inner, channels) = (VALUE_HEADS * DELTA_SIZE, (VALUE_HEADS + 2) * DELTA_SIZE);
        self.add("attn_qkv", &[WIDTH, channels], Format::Iq4Xs);
        self.add("attn_gate", &[WIDTH, inner], Format::Q3K);
        self.add("ssm_alpha", &[WIDTH, VALUE_HEADS], Format::Bf16);
        self.add("ssm_beta", &[WIDTH, VALUE_HEADS], Format::Bf16);
        self.add("ssm_conv1d", &[TAPS, channels], Format::F32);
        self.add("ssm_out", &[inner, WIDTH], Format::Q8_0);
        self.vector("ssm_a", VALUE_HEADS);
        self.vector("ssm_dt.bias", VALUE_HEADS);
        self.vector("ssm_norm", DELTA_SIZE);
    }

    fn attention(&mut self, sparse: bool) {
        self.add("attn_q", &[WIDTH, 2 * HEADS * HEAD_SIZE], Format::Q2_0);
        self.add("attn_k", &[WIDTH, HEAD_SIZE], Format::Q4K);
        self.add("attn_v", &[WIDTH, HEAD_SIZE], Format::Q5K);
        self.add("attn_output", &[HEADS * HEAD_SIZE, WIDTH], Format::Q6K);
        self.vector("attn_q_norm", HEAD_SIZE);
        self.vector("attn_k_norm", HEAD_SIZE);
        if sparse {
            self.add("indexer.q_proj", &[WIDTH, INDEXER_HEADS * INDEXER_SIZE], Format::Bf16);
            self.add("indexer.k_proj", &[WIDTH, INDEXER_SIZE], Format::Bf16);
            self.vector("indexer.q_norm", INDEXER_SIZE);
            self.vector("indexer.k_norm", INDEXER_SIZE);
        }
    }
}
