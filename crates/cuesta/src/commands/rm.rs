//! `cuesta rm`: deletes our own downloads and imports.

use anyhow::bail;
use cuesta_hub::{FileRole, HubSettings, Keeper, Library, LocalModel, Name, Removal};
use cuesta_system::Size;

use crate::remote::running;

#[derive(clap::Args)]
pub struct Args {
    /// Names from `cuesta list`. For a checkpoint folder of yours, only its import is deleted
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// Print the files, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let library = Library::new(HubSettings::from_env()?);
    // One wrong name must leave all the others as they are.
    let removals = args.models.iter().map(|model| find(&library, model)).collect::<anyhow::Result<Vec<_>>>()?;
    if args.dry_run {
        removals.iter().flat_map(Removal::paths).for_each(|path| say!("{}", path.display()));
        return Ok(());
    }
    let needed = sidecars_in_use(&library.local());
    for (model, removal) in args.models.iter().zip(removals) {
        let before = library.disk_use().total();
        removal.carry_out()?;
        say!("Deleted {model}, which frees {}.", Size::Decimal(before.saturating_sub(library.disk_use().total())));
    }
    let local = library.local();
    let still_needed = sidecars_in_use(&local);
    let is_idle = |name: &&String| !still_needed.contains(name) && local.iter().any(|model| model.name == **name);
    let idle: Vec<_> = needed.iter().filter(is_idle).map(String::as_str).collect();
    if !idle.is_empty() {
        say!("No model is left for its sidecars. To delete them too: cuesta rm {}", idle.join(" "));
    }
    Ok(())
}

fn find<'a>(library: &'a Library, model: &str) -> anyhow::Result<Removal<'a>> {
    let name = library.resolve(model)?;
    let removal = library.removal(&name);
    let paths = removal.paths();
    if paths.is_empty() {
        match (library.local().into_iter().find(|local| local.source == name), name) {
            (Some(LocalModel { keeper, path, .. }), _) => {
                bail!("{model} belongs to {keeper}, and `rm` deletes only cuesta's own files; it is {}", path.display())
            }
            (None, Name::Path(_)) => {
                bail!("cuesta did not download or import {model}, and `rm` deletes only its own files")
            }
            (None, _) => bail!("cuesta has not downloaded {model}; `cuesta list` shows what is here"),
        }
    }
    if let Some(server) = running::servers().iter().find(|server| paths.iter().any(|path| server.serves(path))) {
        bail!("the server at {} offers {model}; run `cuesta stop` first", server.url());
    }
    Ok(removal)
}

/// The names of our draft layers and vision encoders that go with some model on this machine.
fn sidecars_in_use(local: &[LocalModel]) -> Vec<String> {
    let goes_with = |sidecar: &LocalModel, model: &LocalModel| match (model.release, &model.source, &sidecar.source) {
        (Some(release), ..) => release.companions(sidecar.role).any(|own| sidecar.release == Some(own)),
        (None, Name::Hub(model), Name::Hub(sidecar)) => model.repo() == sidecar.repo(),
        _ => false,
    };
    let (models, sidecars): (Vec<_>, Vec<_>) = local.iter().partition(|own| own.role == FileRole::Model);
    let is_used = |own: &&LocalModel| own.keeper == Keeper::Cuesta && models.iter().any(|model| goes_with(own, model));
    sidecars.into_iter().filter(is_used).map(|sidecar| sidecar.name.clone()).collect()
}
