//! The flags that choose a vision tower and the size at which it reads pictures.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use cuesta_engine::LoadOptions;
use cuesta_formats::Gguf;
use cuesta_model::{ModelError, PictureRules, PictureTokens, Tower};
use cuesta_picture::{MOST_BYTES, Picture};
use tracing::warn;

use crate::numbers::any_whole;
use crate::sidecars;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Pictures")]
pub struct TowerFlags {
    /// The vision tower's file [default: an mmproj file near the model that fits it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Load no vision tower, and refuse pictures
    #[arg(long)]
    no_mmproj: bool,
    /// A smaller picture is enlarged to this many tokens [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = any_whole::<usize>)]
    image_min_tokens: Option<usize>,
    /// A larger picture is shrunk to this many tokens [default: 4096]
    #[arg(long, value_name = "TOKENS", value_parser = any_whole::<usize>)]
    image_max_tokens: Option<usize>,
}

impl TowerFlags {
    /// `options` with the model's tower, if it has one.
    pub fn added_to(&self, options: LoadOptions, model: &Gguf) -> anyhow::Result<LoadOptions> {
        let tower = self.find(model, |path, error| warn!("passing over {}: {error:#}", path.display()))?;
        Ok(LoadOptions { tower: tower.map(Arc::new), needs_tower: self.mmproj.is_some(), ..options })
    }

    /// The same where pictures are certain to come.
    pub fn required_in(&self, options: LoadOptions, model: &Gguf) -> anyhow::Result<LoadOptions> {
        let options = LoadOptions { needs_tower: true, ..self.added_to(options, model)? };
        anyhow::ensure!(options.tower.is_some(), "pictures need a vision tower; give its file with --mmproj");
        Ok(options)
    }

    /// The rules of the tower that a load will find.
    pub fn rules(&self, model: &Gguf) -> anyhow::Result<Option<PictureRules>> {
        Ok(self.find(model, |_, _| {})?.map(|tower| tower.rules))
    }

    fn find(&self, model: &Gguf, passed_over: fn(&Path, anyhow::Error)) -> anyhow::Result<Option<Tower>> {
        let tokens = PictureTokens { least: self.image_min_tokens, most: self.image_max_tokens };
        let open = |path: &Path| anyhow::Ok(Tower::new(Arc::new(Gguf::open(path)?), model.header(), tokens)?);
        match &self.mmproj {
            _ if self.no_mmproj => return Ok(None),
            Some(path) => return open(path).map(Some).with_context(|| format!("--mmproj {}", path.display())),
            None if !cuesta_model::takes_pictures(model.header()) => return Ok(None),
            None => {}
        }
        for path in sidecars::towers_near(&model.paths()[0]) {
            match open(&path) {
                Ok(tower) => return Ok(Some(tower)),
                Err(error) if matches!(error.downcast_ref(), Some(ModelError::Flag { .. })) => return Err(error),
                Err(error) => passed_over(&path, error),
            }
        }
        Ok(None)
    }
}

/// A picture from a file that the user names. It is decoded once, so that a damaged one is refused before a load.
pub fn read_picture(path: &Path) -> anyhow::Result<Picture> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let picture = Picture::open(bytes).and_then(|picture| picture.pixels().map(|_| picture));
    picture.map_err(|error| anyhow::anyhow!("{} {error}", path.display()))
}
