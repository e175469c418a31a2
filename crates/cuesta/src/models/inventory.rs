//! Which of the models on this machine can be run.

use cuesta_formats::Header;
use cuesta_hub::{FileRole, Keeper, Library, LocalModel};
use cuesta_model::ModelOptions;

/// Its header, or why it does not load. Nothing is imported.
pub fn check(library: &Library, model: &LocalModel) -> anyhow::Result<Header> {
    let header = library.header(&model.source, None)?;
    cuesta_model::build(&header, &ModelOptions::default())?;
    Ok(header)
}

/// The models that load, in the order of preference.
pub fn runnable(library: &Library) -> Vec<(LocalModel, Header)> {
    let mut models = library.local();
    models.retain(|model| model.role == FileRole::Model);
    models.sort_by_key(LocalModel::rank);
    let with_header = |model: LocalModel| {
        let header = check(library, &model).inspect_err(|error| match model.keeper {
            Keeper::Cuesta => tracing::warn!("passing over {}: {error}", model.name),
            // Other programs hold many dense models. `cuesta list` has the reason for each.
            _ => tracing::debug!("passing over {}: {error}", model.name),
        });
        Some((model, header.ok()?))
    };
    models.into_iter().filter_map(with_header).collect()
}
