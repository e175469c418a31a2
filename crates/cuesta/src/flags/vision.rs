//! The flags that choose a vision encoder and the size at which it reads images.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use cuesta_formats::Gguf;
use cuesta_image::{Image, MAX_BYTES};
use cuesta_load::LoadOptions;
use cuesta_model::{ImageRules, ImageTokens, ModelError, VisionEncoder};
use tracing::warn;

use crate::flags::numbers::any_whole;
use crate::models::sidecars;

#[derive(Clone, Debug, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Images")]
pub struct VisionFlags {
    /// The vision encoder's file [default: an mmproj file near the model that fits it]
    #[arg(long, value_name = "FILE")]
    #[serde(with = "cuesta_system::optional_path")]
    pub mmproj: Option<PathBuf>,
    /// Load no vision encoder, and refuse images
    #[arg(long)]
    no_mmproj: bool,
    /// A smaller image is enlarged to this many tokens, at least 4 [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = any_whole::<usize>)]
    image_min_tokens: Option<usize>,
    /// A larger image is shrunk to this many tokens, at most 16384 [default: 4096]
    #[arg(long, value_name = "TOKENS", value_parser = any_whole::<usize>)]
    image_max_tokens: Option<usize>,
}

impl VisionFlags {
    /// Whether a load would look for a vision encoder.
    pub fn searches(&self) -> bool {
        !self.no_mmproj && self.mmproj.is_none()
    }

    /// `options` with the model's vision encoder, if it has one.
    pub fn added_to(&self, mut options: LoadOptions, model: &Gguf) -> anyhow::Result<LoadOptions> {
        let vision = self.find(model, |path, error| warn!("passing over {}: {error:#}", path.display()))?;
        (options.backend.vision, options.needs_vision_encoder) = (vision.map(Arc::new), self.mmproj.is_some());
        Ok(options)
    }

    /// The same where images are certain to come.
    pub fn required_in(&self, options: LoadOptions, model: &Gguf) -> anyhow::Result<LoadOptions> {
        let options = LoadOptions { needs_vision_encoder: true, ..self.added_to(options, model)? };
        anyhow::ensure!(options.backend.vision.is_some(), "images need a vision encoder; give its file with --mmproj");
        Ok(options)
    }

    /// The rules of the vision encoder that a load will find.
    pub fn rules(&self, model: &Gguf) -> anyhow::Result<Option<ImageRules>> {
        Ok(self.find(model, |_, _| {})?.map(|vision| vision.rules))
    }

    fn find(&self, model: &Gguf, passed_over: fn(&Path, anyhow::Error)) -> anyhow::Result<Option<VisionEncoder>> {
        let tokens = ImageTokens { least: self.image_min_tokens, most: self.image_max_tokens };
        let open = |path: &Path| anyhow::Ok(VisionEncoder::new(Arc::new(Gguf::open(path)?), model.header(), tokens)?);
        match &self.mmproj {
            _ if self.no_mmproj => return Ok(None),
            Some(path) => return open(path).map(Some).with_context(|| format!("--mmproj {}", path.display())),
            None if !cuesta_model::takes_images(model.header()) => return Ok(None),
            None => {}
        }
        for path in sidecars::encoders_near(&model.paths()[0]) {
            match open(&path) {
                Ok(vision) => return Ok(Some(vision)),
                Err(error) if matches!(error.downcast_ref(), Some(ModelError::Flag { .. })) => return Err(error),
                Err(error) => passed_over(&path, error),
            }
        }
        Ok(None)
    }
}

/// An image from a file that the user names. It is decoded once, so that a damaged one is refused before a load.
pub fn read_image(path: &Path) -> anyhow::Result<Image> {
    let bytes = cuesta_system::disk::read_up_to(path, MAX_BYTES as u64 + 1);
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    let image = Image::open(bytes).and_then(|image| image.pixels().map(|_| image));
    image.map_err(|error| anyhow::anyhow!("{} {error}", path.display()))
}
