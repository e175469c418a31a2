//! From the MODEL argument, or its absence, to an open file.

use std::sync::Arc;

use cuesta_formats::Gguf;
use cuesta_hub::{Freshness, HubName, HubSettings, Library, Name, Quant};

use crate::advice::ranking::Ranking;
use crate::models::fetch::Purpose;
use crate::models::{first_run, inventory};

/// How a safetensors checkpoint becomes a GGUF.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ImportFlags {
    /// How to store a safetensors checkpoint when it is imported: f32, f16, bf16 or q8_0 [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<Quant>,
}

/// Opens a path, a folder or a model's name, downloading and importing as needed. With no name, opens the best model
/// on this machine, or else the one that the user chooses.
pub fn open(model: Option<&str>, flags: &ImportFlags) -> anyhow::Result<Arc<Gguf>> {
    Ok(open_for(&Purpose::with(Vec::new()), model, flags)?.1)
}

/// The same, and a download brings the sidecars that `purpose` has a use for. Also gives MODEL, or the name of
/// the model that was taken in its place.
pub fn open_for(purpose: &Purpose, model: Option<&str>, flags: &ImportFlags) -> anyhow::Result<(String, Arc<Gguf>)> {
    // A plain file needs no settings, so it opens even where there is no home folder.
    if let (Some(model), None) = (model, flags.quant)
        && let Ok(Name::Path(path)) = Name::parse(model)
        && !path.is_dir()
    {
        return Ok((model.into(), Arc::new(Gguf::open(&path)?)));
    }
    let (given, name) = match model {
        Some(model) => (model.into(), purpose.library()?.resolve(model)?),
        None => default_model(purpose, &purpose.library()?)?,
    };
    // The first run may have moved it.
    let library = purpose.library()?;
    let absent = if let Name::Hub(name) = &name { Some(name).filter(|name| !library.has(name)) } else { None };
    let file = Gguf::open(&library.get(&name, flags.quant, Freshness::Any)?)?;
    if let Some(name) = absent {
        purpose.fetch_sidecars(&library, name, Freshness::Any);
    }
    Ok((given, Arc::new(file)))
}

/// `None` for a model that is on this machine.
pub fn on_hub_only(model: &str) -> anyhow::Result<Option<(Library, HubName)>> {
    if let Ok(Name::Path(_)) = Name::parse(model) {
        return Ok(None);
    }
    let library = Library::new(HubSettings::from_env()?);
    Ok(match library.resolve(model)? {
        Name::Hub(name) if !library.has(&name) => Some((library, name)),
        _ => None,
    })
}

fn default_model(purpose: &Purpose, library: &Library) -> anyhow::Result<(String, Name)> {
    match best_first(purpose, library)?.into_iter().next() {
        Some((name, source)) => {
            tracing::info!("no MODEL given; using {name}, the best on this PC");
            Ok((name, source))
        }
        None => {
            let release = first_run::choose(library, || Ranking::of_all(&purpose.pc(), library, &purpose.sidecars))?;
            Ok((release.name.into(), Name::Hub(release.into())))
        }
    }
}

/// The models on this machine that load, each by its name and by what opens it.
pub fn best_first(purpose: &Purpose, library: &Library) -> anyhow::Result<Vec<(String, Name)>> {
    let models = inventory::runnable(library);
    if models.len() < 2 {
        return Ok(models.into_iter().map(|(model, _)| (model.name, model.source)).collect());
    }
    let ranking = Ranking::of_local(&purpose.pc(), models, &purpose.sidecars)?;
    Ok(ranking.models.into_iter().map(|model| (model.name, model.source)).collect())
}
