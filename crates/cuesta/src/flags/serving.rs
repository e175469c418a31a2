//! What `serve` and `run` share: the flags that choose a model and its sampling, and the load.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use cuesta_engine::{Engine, Sampling};
use cuesta_formats::{Gguf, Metadata};
use cuesta_model::SamplingPreset;
use cuesta_server::{ModelFile, ServedModel};
use cuesta_text::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};

use crate::flags::drafts::DraftFlags;
use crate::flags::engine::EngineFlags;
use crate::flags::numbers::{LARGE, real, whole};
use crate::flags::vision::VisionFlags;
use crate::models::choice::{self, ImportFlags};
use crate::models::fetch::Purpose;
use crate::models::names;

#[derive(clap::Args)]
pub struct ServingFlags {
    /// A GGUF file, a checkpoint folder, a hub name, or a name from `cuesta plan` or `cuesta list` [default: the
    /// best one on this PC]
    pub model: Option<String>,
    /// Do not use the settings that `cuesta calibrate` has stored
    #[arg(long)]
    pub no_calibration: bool,
    /// A chat template in Jinja, to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    pub sampling: SamplingFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub drafts: DraftFlags,
    #[command(flatten)]
    pub vision: VisionFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's)")]
pub struct SamplingFlags {
    /// 0 always takes the likeliest token
    #[arg(long, visible_alias = "temp", value_name = "F", value_parser = real(Sampling::TEMPERATURES))]
    temperature: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", value_parser = whole(0..=LARGE))]
    top_k: Option<usize>,
    /// Keep the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "F", value_parser = real(Sampling::SHARES))]
    top_p: Option<f32>,
    /// Drop tokens under this fraction of the best one's probability
    #[arg(long, value_name = "F", value_parser = real(Sampling::SHARES))]
    min_p: Option<f32>,
    /// Taken off the logit of a token that is in the recent answer
    #[arg(long, value_name = "F", allow_negative_numbers = true, value_parser = real(Sampling::PENALTIES))]
    presence_penalty: Option<f32>,
    /// Taken off a token's logit for each time it is in the recent answer
    #[arg(long, value_name = "F", allow_negative_numbers = true, value_parser = real(Sampling::PENALTIES))]
    frequency_penalty: Option<f32>,
    /// Scales down the logit of a token that is in the recent answer; 1 is off
    #[arg(long, value_name = "F", value_parser = real(Sampling::REPEAT_PENALTIES))]
    repeat_penalty: Option<f32>,
    /// How many of the answer's last tokens the penalties count; -1 is all
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = whole(-1..=i64::from(i32::MAX)))]
    repeat_last_n: Option<i64>,
    /// Added to a token's logit, as in 15043+1 or 15043-inf; may be given several times
    #[arg(long, value_name = "ID+F", value_delimiter = ',', value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// The most tokens in an answer whose request sets no limit [default: the room left]
    #[arg(long, value_name = "TOKENS", value_parser = whole(1..=LARGE))]
    n_predict: Option<usize>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N", value_parser = whole(0..=u64::MAX))]
    seed: Option<u64>,
}

fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let (id, bias) = text.split_at(text.find(['+', '-']).unwrap_or(0));
    let bias = bias.parse().ok().filter(|&bias| bias < f32::INFINITY);
    id.trim().parse().ok().zip(bias).ok_or("expected a token's id, a sign and a number, as in 15043+1 or 15043-inf")
}

impl SamplingFlags {
    /// As the fields of a request to a server, to which null means its default.
    pub fn as_request(&self) -> Value {
        // JSON has no minus infinity.
        let bias = |&(id, bias): &(u32, f32)| if bias.is_finite() { json!([id, bias]) } else { json!([id, false]) };
        json!({
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repeat_penalty": self.repeat_penalty,
            "repeat_last_n": self.repeat_last_n,
            "logit_bias": Vec::from_iter(self.logit_bias.iter().map(bias)),
            "n_predict": self.n_predict,
            "seed": self.seed,
        })
    }

    fn over(&self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            repeat_penalty: self.repeat_penalty.unwrap_or(base.repeat_penalty),
            penalty_last_n: self
                .repeat_last_n
                .map_or(base.penalty_last_n, |count| count.try_into().unwrap_or(usize::MAX)),
            logit_bias: self.logit_bias.iter().copied().collect(),
            seed: self.seed,
        }
    }
}

impl ServingFlags {
    pub fn purpose(&self) -> Purpose {
        Purpose::of_flags(&self.engine, &self.drafts, &self.vision)
    }

    /// The quick checks come before the download and the weights.
    pub fn load(
        &self,
        needs_template: bool,
        start: impl FnOnce(&Arc<Gguf>) -> anyhow::Result<Engine>,
    ) -> anyhow::Result<ServedModel> {
        let read = |path: &PathBuf| {
            let source = crate::config::read_text_file(path);
            source.with_context(|| format!("cannot read --chat-template-file {}", path.display()))
        };
        let own_template = self.chat_template_file.as_ref().map(read).transpose()?;
        let (given, file) = choice::open_for(&self.purpose(), self.model.as_deref(), &self.import)?;
        let cannot_use = || format!("cannot use {}", file.paths()[0].display());
        let metadata = file.header().metadata();
        let tokenizer = Tokenizer::from_metadata(metadata);
        if tokenizer.is_err() {
            // An unknown architecture is the deeper cause of an unknown tokenizer.
            cuesta_model::build(file.header(), &self.engine.options().model).with_context(cannot_use)?;
        }
        let tokenizer = Arc::new(tokenizer.with_context(cannot_use)?);
        if let Some((id, _)) = self.sampling.logit_bias.iter().find(|(id, _)| *id as usize >= tokenizer.vocabulary()) {
            anyhow::bail!("--logit-bias names token {id}, but the model has only {}", tokenizer.vocabulary());
        }
        let template = match own_template {
            Some(source) => {
                Ok(ChatTemplate::with_source(metadata, &source).context("cannot use --chat-template-file")?)
            }
            None => ChatTemplate::from_metadata(metadata),
        };
        let template = match template {
            Err(error) if needs_template => anyhow::bail!("{}: {error} (--raw)", cannot_use()),
            template => template.inspect_err(|error| tracing::warn!("chats will be refused: {error}")),
        };
        let (sampling, without_thinking) = recommended_sampling(metadata);
        let images = self.vision.rules(&file)?;
        let mut model = ServedModel::new(names::id(&given, &file), start(&file)?, tokenizer, template);
        (model.images, model.max_tokens) = (images, self.sampling.n_predict);
        model.aliases = names::others(&given, &file.paths()[0]);
        model.file = ModelFile {
            architecture: metadata.optional::<&str>("general.architecture")?.unwrap_or_default().into(),
            bytes: file.paths().iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum(),
        };
        model.sampling = self.sampling.over(sampling);
        // Whoever asks for the likeliest token does not mean the likeliest after a penalty.
        let sampled = |sampling: &Sampling| sampling.temperature > 0.0;
        model.sampling_without_thinking = without_thinking.map(|sampling| self.sampling.over(sampling)).filter(sampled);
        Ok(model)
    }
}

/// With thinking, and without it if that differs. The file's own settings win over the first preset.
fn recommended_sampling(metadata: &Metadata) -> (Sampling, Option<Sampling>) {
    let own = Sampling::from_metadata(metadata);
    let Some([thinking, plain]) = cuesta_model::thinking_presets(metadata) else { return (own, None) };
    let with = |SamplingPreset { temperature, top_p, top_k, presence_penalty }| Sampling {
        temperature,
        top_p,
        top_k,
        presence_penalty,
        ..own.clone()
    };
    (if metadata.get("general.sampling.temp").is_some() { own.clone() } else { with(thinking) }, Some(with(plain)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qwen_that_can_think_has_two_sets_of_defaults() {
        let figures =
            |sampling: Sampling| (sampling.temperature, sampling.top_p, sampling.top_k, sampling.presence_penalty);
        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", "qwen4exp");
        assert_eq!(recommended_sampling(&metadata), (Sampling::default(), None));
        metadata.insert("tokenizer.chat_template", "{{ enable_thinking }}");
        let (thinking, plain) = recommended_sampling(&metadata);
        assert_eq!([thinking, plain.unwrap()].map(figures), [(1.0, 0.95, 20, 0.0), (0.7, 0.8, 20, 1.5)]);
    }
}
