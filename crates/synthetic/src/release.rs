//! The published files' tensors and keys, from the descriptions in `layouts/`.

use std::str::FromStr;

use cuesta_formats::{Format, Header, Metadata, TensorInfo};

use crate::{qwen36, unsloth, vocabulary};

/// The last of each so many layers has attention, and the others a delta net.
pub(crate) const ATTENTION_INTERVAL: usize = 4;
const NGRAM_LAYER: usize = 1;
pub(crate) const NGRAM_TABLE: &str = "per_layer_token_embd.weight";
const ALIGNMENT: u64 = 32;

/// Rows of each n-gram head: the first primes past twenty million.
pub(crate) const NGRAM_ROWS: [u64; 16] = [
    20_000_003, 20_000_023, 20_000_033, 20_000_047, 20_000_059, 20_000_063, 20_000_069, 20_000_077, 20_000_081,
    20_000_093, 20_000_107, 20_000_147, 20_000_153, 20_000_159, 20_000_161, 20_000_171,
];

const SIZES: [(&str, u32); 27] = [
    ("context_length", 262_144),
    ("embedding_length", 2560),
    ("embedding_length_per_layer_input", 160),
    ("full_attention_interval", ATTENTION_INTERVAL as u32),
    ("attention.head_count", 24),
    ("attention.head_count_kv", 2),
    ("attention.key_length", 256),
    ("attention.value_length", 256),
    ("attention.indexer.head_count", 4),
    ("attention.indexer.key_length", 128),
    ("attention.indexer.top_k", 2048),
    ("rope.dimension_count", 64),
    ("expert_count", 512),
    ("expert_used_count", 10),
    ("expert_feed_forward_length", 640),
    ("expert_shared_feed_forward_length", 640),
    ("ssm.conv_kernel", 4),
    ("ssm.state_size", 128),
    ("ssm.group_count", 16),
    ("ssm.time_step_rank", 48),
    ("ssm.inner_size", 6144),
    ("hyper_connection.count", 4),
    ("hyper_connection.low_rank", 320),
    ("ple.ngram_size", 3),
    ("ple.heads_per_ngram", 8),
    ("ple.conv_kernel", 4),
    ("ple.image_token_id", 248_056),
];

/// What a draft layer has besides an attention layer's tensors.
const DRAFT_TENSORS: [(&str, &[u64]); 6] = [
    ("eh_proj", &[5120, 2560]),
    ("enorm", &[2560]),
    ("hc_head_down", &[10_240, 320]),
    ("hc_head_norm", &[10_240]),
    ("hc_head_up", &[320, 10_240]),
    ("hnorm", &[10_240]),
];

/// A published quantisation of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Release {
    /// Qwen3.8-Flash-Next with every expert in Q2_0.
    #[strum(to_string = "q2_0")]
    Q2_0,
    /// Qwen3.8-Flash-Next with experts in a mix of codebook formats.
    #[strum(to_string = "iq3_s")]
    Iq3S,
    /// Qwen3.8-Flash-Next as unsloth first uploaded UD-IQ4_XS: IQ3_S and IQ4_NL experts, and Q8_0 dense matrices.
    #[strum(to_string = "ud-iq4_xs")]
    UdIq4Xs,
    /// Qwen3.8-Flash-Next as unsloth's UD-Q4_K_XL: Q4_K and Q5_1 experts, and Q8_0 dense matrices.
    #[strum(to_string = "ud-q4_k_xl")]
    UdQ4KXl,
    /// Qwen3.6-35B-A3B as UD-Q4_K_XL: K-quant experts and Q8_0 dense matrices.
    #[strum(to_string = "qwen3.6")]
    Qwen36,
}

/// A tensor's name, shape and format.
pub(crate) type Tensor = (String, Vec<u64>, Format);

impl Release {
    /// Every release.
    pub const ALL: [Release; 5] = [Release::Q2_0, Release::Iq3S, Release::UdIq4Xs, Release::UdQ4KXl, Release::Qwen36];

    /// Layers in the released model, without the draft layer.
    pub fn layers(self) -> usize {
        if self == Release::Qwen36 { 40 } else { 48 }
    }

    /// The header of the published shards: the true tensors, offsets and model keys, with a placeholder vocabulary
    /// and chat template. unsloth's files of Qwen3.8-Flash-Next cut the same tensors into other shards.
    pub fn header(self) -> Header {
        let first_data_start = match self {
            Release::Q2_0 => 11_024_672,
            Release::Iq3S => 11_024_384,
            Release::UdIq4Xs | Release::UdQ4KXl => 10_946_624,
            Release::Qwen36 => 10_991_392,
        };
        let mut ends = [first_data_start, 192];
        let place = |(name, mut shape, format): Tensor| {
            let shard = usize::from(name == NGRAM_TABLE);
            if name == NGRAM_TABLE {
                shape[1] = shape[1].next_multiple_of(512);
            }
            let (offset, bytes) = (ends[shard], format.tensor_bytes(&shape));
            ends[shard] += bytes.next_multiple_of(ALIGNMENT);
            TensorInfo { name, shape, format, shard, offset, bytes }
        };
        let (metadata, draft_layer) = match self {
            Release::Qwen36 => qwen36::draft_layer(self.layers()),
            _ => (self.metadata(self.layers(), &NGRAM_ROWS), Vec::new()),
        };
        let tensors = self.tensors(self.layers(), &NGRAM_ROWS).into_iter().chain(draft_layer);
        Header::new(metadata, tensors.map(place).collect())
    }

    /// The tensors of the first `layers` layers, in the file's order.
    pub(crate) fn tensors(self, layers: usize, ngram_rows: &[u64]) -> Vec<Tensor> {
        let description = match self {
            Release::Q2_0 => include_str!("../layouts/q2_0.txt"),
            Release::Iq3S => include_str!("../layouts/iq3_s.txt"),
            Release::UdIq4Xs => return unsloth::IQ4_XS.convert(Release::Q2_0.tensors(layers, ngram_rows)),
            Release::UdQ4KXl => return unsloth::Q4_K_XL.convert(Release::Q2_0.tensors(layers, ngram_rows)),
            Release::Qwen36 => include_str!("../layouts/qwen3.6.txt"),
        };
        let lines = description.lines().filter(|line| !line.starts_with('#'));
        let mut tensors: Vec<_> =
            lines.flat_map(|line| expand(line, layers).expect("the layouts are well formed")).collect();
        for (_, (_, shape, _)) in tensors.iter_mut().filter(|(_, (name, ..))| name == NGRAM_TABLE) {
            shape[1] = ngram_rows.iter().sum();
        }
        tensors.sort_by_cached_key(|(layer, (name, ..))| (name == NGRAM_TABLE, *layer, name.clone()));
        tensors.into_iter().map(|(_, tensor)| tensor).collect()
    }

    /// The first attention layer's tensors, named as within a layer.
    pub(crate) fn attention_layer(self) -> impl Iterator<Item = Tensor> {
        let prefix = format!("blk.{}.", ATTENTION_INTERVAL - 1);
        let tensors = self.tensors(ATTENTION_INTERVAL, &NGRAM_ROWS).into_iter();
        tensors.filter_map(move |(name, shape, format)| Some((name.strip_prefix(&prefix)?.to_owned(), shape, format)))
    }

    /// The keys and tensors of a shared draft sidecar for the first `layers` layers.
    pub(crate) fn sidecar(self, layers: usize) -> (Metadata, Vec<Tensor>) {
        if self == Release::Qwen36 {
            return qwen36::draft_layer(layers);
        }
        let mut metadata = self.metadata(layers + 1, &NGRAM_ROWS);
        let keys: Vec<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
        keys.iter().filter(|key| key.contains(".ple.")).for_each(|key| drop(metadata.remove(key)));
        let ratios = (0..=layers).map(|layer| if layer < layers && has_attention(layer) { 4 } else { 0 });
        metadata.insert("general.file_type", 7u32);
        metadata.insert("qwen4exp.attention.compress_ratios", ratios.collect::<Vec<i32>>());
        metadata.insert("qwen4exp.nextn_predict_layers", 1u32);
        metadata.insert("qwen4exp.nextn_shared_target_tensors", true);

        let attention_layer = self.attention_layer().map(|(name, shape, _)| (name, shape));
        let own = DRAFT_TENSORS.map(|(name, shape)| (format!("nextn.{name}.weight"), shape.to_vec()));
        let place = |(name, shape): (String, Vec<u64>)| {
            let format = match &name {
                name if name.contains("norm") || name.starts_with("ffn_gate_inp") => Format::F32,
                name if name.starts_with("indexer.") => Format::Bf16,
                _ => Format::Q8_0,
            };
            (format!("blk.{layers}.{name}"), shape, format)
        };
        (metadata, attention_layer.chain(own).map(place).collect())
    }

    pub(crate) fn metadata(self, layers: usize, ngram_rows: &[u64]) -> Metadata {
        let mut metadata = Metadata::new();
        let architecture = if self == Release::Qwen36 { "qwen35moe" } else { "qwen4exp" };
        metadata.insert("general.architecture", architecture);
        metadata.insert("general.sampling.top_k", 20);
        metadata.insert("general.sampling.top_p", 0.95f32);
        metadata.insert("general.sampling.temp", 1f32);
        metadata.insert(format!("{architecture}.block_count"), layers as u32);
        metadata.insert(format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-6f32);
        metadata.insert(format!("{architecture}.rope.dimension_sections"), vec![11, 11, 10, 0]);
        metadata.insert(format!("{architecture}.rope.freq_base"), 1e7f32);
        match self {
            Release::Qwen36 => qwen36::add_keys(&mut metadata),
            _ => self.add_flash_next_keys(&mut metadata, layers, ngram_rows),
        }
        vocabulary::add_placeholder(&mut metadata);
        metadata
    }

    fn add_flash_next_keys(self, metadata: &mut Metadata, layers: usize, ngram_rows: &[u64]) {
        let file_type: u32 = match self {
            Release::Q2_0 => 41,
            Release::Iq3S => 26,
            Release::UdIq4Xs => 30,
            Release::UdQ4KXl | Release::Qwen36 => 15,
        };
        metadata.insert("general.file_type", file_type);
        for (key, size) in SIZES {
            metadata.insert(format!("qwen4exp.{key}"), size);
        }
        let ratios: Vec<i32> = (0..layers).map(|layer| if has_attention(layer) { 4 } else { 0 }).collect();
        let offsets: Vec<u64> = (0..ngram_rows.len()).map(|head| ngram_rows[..head].iter().sum()).collect();
        let multipliers: Vec<u64> = vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];
        metadata.insert("qwen4exp.attention.compress_ratios", ratios);
        metadata.insert("qwen4exp.ple.layers", vec![NGRAM_LAYER as i32]);
        metadata.insert("qwen4exp.ple.eos_token_id", vocabulary::END_OF_TEXT);
        metadata.insert("qwen4exp.ple.layer_multipliers", multipliers);
        metadata.insert("qwen4exp.ple.head_offsets", offsets);
        metadata.insert("qwen4exp.ple.head_vocab_sizes", ngram_rows.to_vec());
    }
}

impl FromStr for Release {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|release| release.to_string().eq_ignore_ascii_case(name));
        found.ok_or("the layouts are q2_0, iq3_s, ud-iq4_xs, ud-q4_k_xl and qwen3.6")
    }
}

fn has_attention(layer: usize) -> bool {
    (layer + 1).is_multiple_of(ATTENTION_INTERVAL)
}

/// The tensors that one line of a layout describes in the first `layers` layers, each with its layer.
fn expand(line: &str, layers: usize) -> Option<Vec<(Option<usize>, Tensor)>> {
    let mut words = line.split_whitespace();
    let name = words.next()?;
    let shape: Vec<u64> = words.next()?.split('x').map(|size| size.parse().ok()).collect::<Option<_>>()?;
    let place = words.next()?;
    let formats: Vec<Format> = words.map(Format::from_name).collect::<Option<_>>()?;
    let has_it: fn(usize) -> bool = match place {
        "once" => return Some(vec![(None, (name.to_owned(), shape, *formats.first()?))]),
        "all" => |_| true,
        "attention" => has_attention,
        "delta" => |layer| !has_attention(layer),
        "ngram" => |layer| layer == NGRAM_LAYER,
        _ => return None,
    };
    let layers = (0..layers).filter(|&layer| has_it(layer)).zip(formats.iter().cycle());
    Some(layers.map(|(layer, &format)| (Some(layer), (format!("blk.{layer}.{name}"), shape.clone(), format))).collect())
}
