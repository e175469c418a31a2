//! Models that load on request: the sections of a preset, the files of a folder, the downloads, or one under `--lazy`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::FromArgMatches;
use cuesta_hub::{FileRole, HubSettings, Library, Name};
use cuesta_server::ServedModel;
use cuesta_supervisor::Machine;

use super::Args;
use crate::config::{self, ModelFlags};
use crate::flags::numbers::{LARGE, whole};
use crate::models::choice;
use crate::models::fetch::Purpose;

#[derive(clap::Args)]
#[command(next_help_heading = "Several models (--models-preset FILE serves each section of llama-server's preset)")]
pub struct SeveralFlags {
    /// Also serve each GGUF file in this folder and up to three folders below it; may be given several times
    #[arg(long, value_name = "FOLDER")]
    models_dir: Vec<PathBuf>,
    /// Also serve every model on this PC that loads, other programs' too
    #[arg(long)]
    all_models: bool,
    /// The most models loaded at once; 0 is as many as memory holds
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = whole(0..=LARGE))]
    models_max: usize,
    /// Load the model at the first request, and not at the start
    #[arg(long)]
    lazy: bool,
}

/// The models to serve, the default first.
pub struct Offers {
    sections: Vec<ModelFlags>,
    max_loaded: Option<usize>,
}

impl SeveralFlags {
    /// `None` if there is one model, which loads at once.
    pub fn offers(&self, purpose: &Purpose) -> anyhow::Result<Option<Offers>> {
        let (own, mut sections) = (config::adopted().words[1..].to_vec(), config::adopted().sections.clone());
        let searches = !self.models_dir.is_empty() || self.all_models;
        if sections.is_empty() {
            if !searches && !self.lazy {
                return Ok(None);
            }
            sections.extend((!searches || model_in(&own).is_some()).then(|| ModelFlags {
                name: None,
                flags: own.clone(),
                starts_loaded: true,
            }));
        }
        for (name, path) in self.search(purpose)? {
            let is_model =
                |section: &ModelFlags| model_in(&section.flags).is_some_and(|model| model.eq_ignore_ascii_case(&name));
            // MODEL may name one that was found.
            if let Some(section) = sections.iter_mut().find(|section| section.name.is_none() && is_model(section)) {
                section.name = Some(name.clone());
            }
            let is_named = |section: &&mut ModelFlags| {
                section
                    .name
                    .as_deref()
                    .into_iter()
                    .chain(alias_in(&section.flags))
                    .any(|id| id.eq_ignore_ascii_case(&name))
            };
            match sections.iter_mut().find(is_named) {
                // A section that names no file gives its settings to the one that was found.
                Some(section) if is_model(section) => {
                    section.flags = with_model(&section.flags, &path);
                }
                Some(_) => tracing::info!("passing over {}, as another model is named {name:?}", path.display()),
                None => {
                    let mut flags = with_model(&own, &path);
                    flags.retain(|word| !word.as_encoded_bytes().starts_with(b"--alias="));
                    sections.push(ModelFlags { name: Some(name), flags, starts_loaded: false });
                }
            }
        }
        sections.sort_by_key(|section| !section.starts_loaded);
        sections.iter_mut().for_each(|section| section.starts_loaded &= !self.lazy);
        if sections.is_empty() {
            bail!(
                "there is no model to serve; `cuesta pull` downloads one, and --models-dir takes a folder of GGUF files"
            );
        }
        Ok(Some(Offers { sections, max_loaded: (self.models_max > 0).then_some(self.models_max) }))
    }

    /// Each model's id, and what opens it as MODEL.
    fn search(&self, purpose: &Purpose) -> anyhow::Result<Vec<(String, PathBuf)>> {
        let mut found = Vec::new();
        for folder in &self.models_dir {
            found.extend(in_folder(folder).with_context(|| format!("cannot read --models-dir {}", folder.display()))?);
        }
        if self.all_models {
            for (name, source) in choice::best_first(purpose, &Library::new(HubSettings::from_env()?))? {
                // By its folder, a checkpoint would be imported a second time.
                let model = if let Name::Path(path) = source { path } else { name.clone().into() };
                if found.iter().all(|(_, known)| *known != model) {
                    found.push((name, model));
                }
            }
        }
        Ok(found)
    }
}

impl Offers {
    /// Reads each model's header and tokenizer, and loads none. One that cannot be used does not keep the others out.
    pub fn open(self) -> anyhow::Result<Vec<ServedModel>> {
        let (machine, mut models) = (Machine::new(self.max_loaded), Vec::<ServedModel>::new());
        for ModelFlags { name, flags, starts_loaded } in &self.sections {
            let open = || {
                if self.sections.len() > 1 {
                    check_downloaded(flags)?;
                }
                let words = ["cuesta".into(), "serve".into()].into_iter().chain(flags.iter().cloned());
                let matches = crate::program().try_get_matches_from(words)?;
                let args = Args::from_arg_matches(matches.subcommand_matches("serve").context("it is no server")?)?;
                args.open(name.as_deref(), |file| {
                    let name = args.aliases().next().or(name.as_deref());
                    let name = name.map_or_else(|| file.paths()[0].display().to_string(), String::from);
                    let mut settings = args.engine_settings(file)?;
                    settings.log = FromArgMatches::from_arg_matches(&matches)?;
                    args.supervision.share(machine.clone(), name, file, settings)
                })
            };
            match open() {
                Ok(model) if models.iter().any(|other| other.name.eq_ignore_ascii_case(&model.name)) => {
                    bail!("two models are named {:?}; give each its own name, and no --alias for all", model.name);
                }
                Ok(model) => {
                    if *starts_loaded {
                        model.engine.wake();
                    }
                    models.push(model);
                }
                Err(error) if self.sections.len() == 1 => return Err(error),
                Err(error) => {
                    let name = alias_in(flags).or(name.as_deref()).unwrap_or("MODEL");
                    tracing::warn!("{name:?} is not served: {}", crate::describe(&error));
                }
            }
        }
        if models.is_empty() {
            bail!("none of the {} models can be served, as the lines above say", self.sections.len());
        }
        Ok(models)
    }
}

/// A preset may list hundreds of gigabytes that nobody is about to use.
fn check_downloaded(flags: &[OsString]) -> anyhow::Result<()> {
    match model_in(flags).and_then(|model| model.to_str()).map(choice::on_hub_only).transpose()?.flatten() {
        Some((_, name)) => bail!("it is not downloaded; run `cuesta pull {name}`"),
        None => Ok(()),
    }
}

/// Resolved flags hold their values, so the model is the one word without a dash.
fn is_model(word: &&OsString) -> bool {
    !word.as_encoded_bytes().starts_with(b"-")
}

fn model_in(flags: &[OsString]) -> Option<&OsString> {
    flags.iter().find(is_model)
}

fn alias_in(flags: &[OsString]) -> Option<&str> {
    flags.iter().rev().find_map(|word| word.to_str()?.strip_prefix("--alias=")?.split(',').next())
}

fn with_model(flags: &[OsString], path: &Path) -> Vec<OsString> {
    flags.iter().filter(|word| !is_model(word)).cloned().chain([path.into()]).collect()
}

fn in_folder(folder: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    let models = cuesta_hub::models_in(folder)?.into_iter().filter(|model| model.role == FileRole::Model);
    Ok(models.map(|model| (model.name, model.path)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_gives_each_model_once_and_no_sidecar() {
        let root = tempfile::tempdir().unwrap();
        let files = "A.GGUF b-00001-of-00002.gguf b-00002-of-00002.gguf mmproj-A.gguf mtp-A.gguf ._A.gguf notes.txt \
                     c/x.gguf c/x.mmproj-f16.gguf c/imatrix.gguf d/q4.gguf d/q8.gguf e/repo/lm.gguf \
                     e/repo/Q2/deep.gguf e/repo/Q2/f/too-deep.gguf";
        for path in files.split(' ').map(|name| root.path().join(name)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        let expected = [
            ("A", "A.GGUF"),
            ("b", "b-00001-of-00002.gguf"),
            ("c", "c/x.gguf"),
            ("q4", "d/q4.gguf"),
            ("q8", "d/q8.gguf"),
            ("lm", "e/repo/lm.gguf"),
            ("deep", "e/repo/Q2/deep.gguf"),
        ];
        assert_eq!(in_folder(root.path()).unwrap(), expected.map(|(name, file)| (name.into(), root.path().join(file))));
    }
}
