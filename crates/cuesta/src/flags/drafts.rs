//! The flags that choose a draft layer and say how drafts are used.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use cuesta_engine::{Drafting, LONGEST_MATCH};
use cuesta_formats::Gguf;
use cuesta_load::{LoadError, LoadOptions};
use cuesta_model::{Backend, FaultKind, MAX_DECODE_ROWS};
use tracing::{info, warn};

use crate::flags::numbers::{real, whole};
use crate::models::{draft_folder, sidecars};

/// Loads a model, or only plans its memory.
type Loader<'a, T> = &'a dyn Fn(Arc<Gguf>, &LoadOptions) -> Result<T, LoadError>;

#[derive(Clone, Debug, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Drafts")]
pub struct DraftFlags {
    #[command(flatten)]
    layer: DraftLayerFlag,
    /// The most tokens in a step: the last one and N-1 drafts, or 2 more from repeated text, up to 8 in all; 0 or 1
    /// turns drafts off
    #[arg(long, value_name = "N", value_parser = whole(0..=MAX_DECODE_ROWS))]
    #[arg(default_value_t = Drafting::default().batch)]
    spec: usize,
    /// The draft layer stops at the first guess under this probability
    #[arg(long, value_name = "0..1", value_parser = real(0.0..=1f32))]
    #[arg(default_value_t = Drafting::default().min_confidence)]
    spec_min_p: f32,
    /// The shortest repeat, up to 32 tokens, that is carried on as drafts; 0 turns these off
    #[arg(long, value_name = "N", value_parser = whole(0..=LONGEST_MATCH))]
    #[arg(default_value_t = Drafting::default().shortest_repeat)]
    suffix_draft: usize,
    /// Check every draft that the flags allow, whether or not it is expected to pay
    #[arg(long)]
    spec_fixed: bool,
}

impl DraftFlags {
    pub fn drafting(&self, file: &Gguf) -> Drafting {
        Drafting {
            batch: self.spec,
            min_confidence: self.spec_min_p,
            shortest_repeat: self.suffix_draft,
            adaptive: !self.spec_fixed,
            special_tokens: cuesta_engine::special_tokens(file.header().metadata()),
        }
    }

    /// Whether a load would look for a draft layer.
    pub fn searches(&self) -> bool {
        self.spec >= 2 && self.layer.mtp.is_none()
    }

    /// Loads the model, with a draft layer if drafts are on and there is one.
    pub fn load(&self, file: Arc<Gguf>, options: &LoadOptions) -> anyhow::Result<Box<dyn Backend>> {
        self.load_by(file, options, &cuesta_load::load)
    }

    pub fn load_by<T>(&self, file: Arc<Gguf>, options: &LoadOptions, load: Loader<'_, T>) -> anyhow::Result<T> {
        if self.spec >= 2 {
            return self.layer.load_by(file, options, true, load);
        }
        if self.layer.mtp.is_some() {
            info!("--mtp is not used, as --spec {} leaves no room for drafts", self.spec);
        }
        DraftLayerFlag { mtp: None }.load_by(file, options, false, load)
    }
}

#[derive(Clone, Debug, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Drafts")]
pub struct DraftLayerFlag {
    /// The draft layer's sidecar, Strata's draft folder, or none [default: the model's own layer, or a sidecar near the
    /// model]
    #[arg(long, value_name = "FILE|none")]
    #[serde(with = "cuesta_system::optional_path")]
    pub mtp: Option<PathBuf>,
}

impl DraftLayerFlag {
    /// Loads the model with the draft layer that the flag names. Without the flag, looks for one if `search`.
    pub fn load(&self, file: Arc<Gguf>, options: &LoadOptions, search: bool) -> anyhow::Result<Box<dyn Backend>> {
        self.load_by(file, options, search, &cuesta_load::load)
    }

    fn load_by<T>(
        &self,
        file: Arc<Gguf>,
        options: &LoadOptions,
        search: bool,
        load: Loader<'_, T>,
    ) -> anyhow::Result<T> {
        let cannot_load = || format!("cannot load {}", file.paths()[0].display());
        let mut drafting = options.clone();
        drafting.model.own_draft_layer = true;
        match &self.mtp {
            Some(path) if path.as_os_str().eq_ignore_ascii_case("none") => {}
            Some(path) => {
                cuesta_model::build(file.header(), &options.model).with_context(cannot_load)?;
                let both = attach(&file, path, options).with_context(|| format!("--mtp {}", path.display()))?;
                info!("drafting with {}", path.display());
                return load(both, options).with_context(cannot_load);
            }
            None if search => {
                cuesta_model::build(file.header(), &options.model).with_context(cannot_load)?;
                if let Some(both) = find(&file, &drafting) {
                    match load(both, &drafting) {
                        // The GPU's memory may hold the model, but not the layer too.
                        Err(LoadError::Gpu(error))
                            if matches!(error.fault_kind(), None | Some(FaultKind::OutOfVram)) =>
                        {
                            warn!("trying again without the draft layer: {error}")
                        }
                        loaded => return loaded.with_context(cannot_load),
                    }
                }
            }
            None => {}
        }
        load(file.clone(), options).with_context(cannot_load)
    }
}

fn attach(file: &Gguf, sidecar: &Path, options: &LoadOptions) -> anyhow::Result<Arc<Gguf>> {
    let sidecar = if sidecar.is_dir() { &draft_folder::sidecar(sidecar, file)? } else { sidecar };
    let both = file.with_sidecar(&Gguf::open(sidecar)?);
    cuesta_model::build(both.header(), &options.model)?;
    Ok(Arc::new(both))
}

/// The model with a draft layer that fits it, if there is one.
fn find(file: &Arc<Gguf>, options: &LoadOptions) -> Option<Arc<Gguf>> {
    if !cuesta_model::takes_draft_layer(file.header()) {
        return None;
    }
    if cuesta_model::has_own_draft_layer(file.header()) {
        match cuesta_model::build(file.header(), &options.model) {
            Ok(_) => {
                info!("drafting with the model's own draft layer");
                return Some(file.clone());
            }
            Err(error) => warn!("passing over the model's own draft layer: {error}"),
        }
    }
    for path in sidecars::near(&file.paths()[0]) {
        match attach(file, &path, options) {
            Ok(both) => {
                info!("drafting with {}; --mtp none turns it off", path.display());
                return Some(both);
            }
            Err(error) => warn!("passing over {}: {error:#}", path.display()),
        }
    }
    info!("no draft layer was found; `cuesta pull mtp-shared-q4_k_m` gets the one for Qwen3.8-Flash-Next");
    None
}
