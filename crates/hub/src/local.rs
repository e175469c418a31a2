//! Everything that is on this machine whole, under the names that open it.

use std::cmp::Reverse;
use std::io;
use std::path::{Path, PathBuf};

use crate::elsewhere::{self, Foreign};
use crate::listing;
use crate::store::{self, Inventory, Located};
use crate::{CatalogEntry, Error, FileRole, HubName, Keeper, Library, Name, RELEASES};

/// A model or sidecar whose files are all on this machine.
#[derive(Debug)]
pub struct LocalModel {
    /// What a user calls it.
    pub name: String,
    /// What [`Library::get`] opens it by.
    pub source: Name,
    /// Its place in the catalog, if it has one.
    pub release: Option<&'static CatalogEntry>,
    pub role: FileRole,
    pub keeper: Keeper,
    /// The first shard, or the checkpoint's folder.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
}

impl LocalModel {
    fn on_hub(name: HubName, Located { keeper, folder, selection }: Located) -> Option<LocalModel> {
        Some(LocalModel {
            name: name.to_string(),
            release: name.release,
            role: name.release.map(|release| release.role).or(selection.role())?,
            source: Name::Hub(name),
            keeper,
            path: selection.entry_point(&folder),
            bytes: selection.bytes(),
        })
    }

    fn foreign(Foreign { keeper, name, folder, selection, .. }: &Foreign) -> Option<LocalModel> {
        let (path, role) = (selection.entry_point(folder), selection.role()?);
        let (name, source) = (name.replace(char::is_control, "_"), Name::Path(path.clone()));
        Some(LocalModel { name, source, release: None, role, keeper: *keeper, path, bytes: selection.bytes() })
    }

    /// The order of preference: the catalog's models as it lists them, then others by size, then the starter.
    pub fn rank(&self) -> impl Ord + use<> {
        let place = RELEASES.iter().position(|release| Some(release) == self.release);
        (self.release == Some(CatalogEntry::starter()), place.unwrap_or(usize::MAX), Reverse(self.bytes))
    }
}

impl Library {
    /// The catalog's files that are here, in anybody's folder.
    pub fn local_releases(&self) -> Vec<LocalModel> {
        releases(&Inventory::take(self.settings()))
    }

    /// The catalog's files, then our other downloads, then what other programs hold. No two have one name.
    pub fn local(&self) -> Vec<LocalModel> {
        let inventory = Inventory::take(self.settings());
        let mut found = releases(&inventory);
        let own = inventory.own.iter().flat_map(|snapshot| {
            let whole = listing::selections(&snapshot.files).into_iter().filter(|model| snapshot.holds(model));
            whole.map(|selection| {
                let name = snapshot.name_of(&selection);
                (name, Located { keeper: Keeper::Cuesta, folder: snapshot.folder.clone(), selection })
            })
        });
        let on_hub = own.chain(store::all_in_hub_cache(self.settings()));
        let on_hub = on_hub.filter_map(|(name, located)| LocalModel::on_hub(name, located));
        for mut model in on_hub.chain(inventory.foreign.iter().filter_map(LocalModel::foreign)) {
            // An older commit's copy goes by the same name as the newest, which is the one that opens.
            let is_superseded = |known: &LocalModel| known.keeper == model.keeper && is_same_file(known, &model);
            if found.iter().any(|known| known.path == model.path || is_superseded(known)) {
                continue;
            }
            let is_taken = |name: &String| {
                CatalogEntry::find(name).is_some() || found.iter().any(|known| known.name.eq_ignore_ascii_case(name))
            };
            if is_taken(&model.name) {
                let mut numbered = (2..).map(|number| format!("{}-{number}", model.name));
                (model.name, model.source) =
                    (numbered.find(|name| !is_taken(name)).unwrap_or_default(), Name::Path(model.path.clone()));
            }
            found.push(model);
        }
        found
    }

    /// As [`Name::parse`], but a name from [`Library::local`] comes before a name on the hub.
    pub fn resolve(&self, text: &str) -> Result<Name, Error> {
        let parsed = Name::parse(text);
        if matches!(&parsed, Ok(Name::Path(_) | Name::Hub(HubName { release: Some(_), .. }))) {
            return parsed;
        }
        let local = self.local();
        let named = |name: &str| local.iter().find(|model| model.name.eq_ignore_ascii_case(name));
        // Ollama's users leave this tag out.
        let found = named(text.trim()).or_else(|| named(&format!("{}:latest", text.trim())));
        found.map_or(parsed, |model| Ok(model.source.clone()))
    }

    /// The vision encoder that another program keeps for a model's file, under a name that does not show it.
    pub fn projector_of(&self, model: &Path) -> Option<PathBuf> {
        let mut all = elsewhere::scan(self.settings()).into_iter();
        all.find(|other| other.projector.is_some() && other.selection.entry_point(&other.folder) == model)?.projector
    }
}

/// The GGUF models and sidecars in a folder of the user's, and up to three folders below it.
pub fn models_in(folder: &Path) -> io::Result<Vec<LocalModel>> {
    let folder = std::path::absolute(folder)?;
    folder.read_dir()?;
    Ok(elsewhere::in_folder(Keeper::Folder, &folder).iter().filter_map(LocalModel::foreign).collect())
}

fn releases(inventory: &Inventory<'_>) -> Vec<LocalModel> {
    let locate = |name: HubName| inventory.find(&name).and_then(|located| LocalModel::on_hub(name, located));
    RELEASES.iter().map(HubName::from).filter_map(locate).collect()
}

fn is_same_file(one: &LocalModel, other: &LocalModel) -> bool {
    let (Name::Hub(one), Name::Hub(other)) = (&one.source, &other.source) else { return false };
    (&one.repo, &one.revision, &one.selector) == (&other.repo, &other.revision, &other.selector)
}
