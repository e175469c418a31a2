//! Finds a hub name's files on this machine: among our downloads, in the hub's cache, or in another program's folder.
//!
//! A download lies at `models/OWNER/REPO/COMMIT/PATH`, and gets that name only once its hash is checked. Beside the
//! commit's folder, `COMMIT.json` keeps the hub's listing, so that names resolve with no network. Where a later
//! release has that name, ours is `COMMIT.vN.json`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::digest::sha256;
use crate::elsewhere::{self, Foreign};
use crate::listing::{self, ListedFile, Selection};
use crate::lock::Lock;
use crate::{Error, HubName, HubSettings, Keeper, import};

const LISTING_VERSION: u32 = 1;

/// One commit of a repository, of which some files are in `folder`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    version: u32,
    pub repo: String,
    pub commit: String,
    /// The branches and tags that have led to this commit.
    revisions: Vec<String>,
    pub files: Vec<ListedFile>,
    #[serde(skip)]
    pub folder: PathBuf,
    /// The file that it was read from.
    #[serde(skip)]
    pub listing: PathBuf,
}

impl Snapshot {
    pub fn new(settings: &HubSettings, name: &HubName, commit: String, files: Vec<ListedFile>) -> Snapshot {
        let folder = settings.home.models().join(&name.repo).join(&commit);
        let (revisions, listing) = (vec![name.revision.clone()], folder.with_extension("json"));
        Snapshot { version: LISTING_VERSION, repo: name.repo.clone(), commit, revisions, files, folder, listing }
    }

    pub fn path_of(&self, entry: &ListedFile) -> PathBuf {
        self.folder.join(&entry.path)
    }

    /// Names the contents, so that a download resumes across commits and never continues another file.
    pub fn key_of(&self, entry: &ListedFile) -> String {
        let place = || sha256(format!("{}/{}/{}", self.repo, self.commit, entry.path).as_bytes());
        entry.digest.clone().filter(|digest| listing::is_hex(digest, digest.len())).unwrap_or_else(place)
    }

    pub fn partial_path(&self, settings: &HubSettings, entry: &ListedFile) -> PathBuf {
        settings.home.downloads().join(self.key_of(entry)).with_extension("partial")
    }

    /// A name by which these files of the snapshot are found.
    pub fn name_of(&self, model: &Selection) -> HubName {
        let revision = self.revisions.iter().find(|revision| *revision == "main").unwrap_or(&self.commit);
        name_of(&self.repo, revision, model)
    }

    /// The files that a name means, if it has led to this commit.
    pub fn select(&self, name: &HubName) -> Option<Selection> {
        let is_meant = self.repo.eq_ignore_ascii_case(&name.repo)
            && (self.revisions.contains(&name.revision) || name.pins(&self.commit));
        is_meant.then(|| listing::select(&self.files, name.selector.as_deref()).ok())?
    }

    pub fn holds(&self, selection: &Selection) -> bool {
        selection.files.iter().all(|entry| entry.is_at(&self.path_of(entry)))
    }

    pub fn save(&mut self, settings: &HubSettings) -> Result<(), Error> {
        let _lock = Lock::take(settings, &self.commit, "saving a listing")?;
        let mut path = self.folder.with_extension("json");
        if is_newer(&path) {
            path = self.folder.with_extension(format!("v{LISTING_VERSION}.json"));
        }
        self.revisions.extend(Snapshot::load(&path).into_iter().flat_map(|saved| saved.revisions));
        self.revisions.sort();
        self.revisions.dedup();
        serde_json::to_vec(self)
            .map_err(Into::into)
            .and_then(|json| cuesta_system::disk::replace(&path, &json))
            .map_err(Error::io(&path))
    }

    fn load(path: &Path) -> Option<Snapshot> {
        match serde_json::from_slice::<Snapshot>(&fs::read(path).ok()?) {
            Ok(saved) if saved.version == LISTING_VERSION => {
                Some(Snapshot { folder: path.with_file_name(path.file_prefix()?), listing: path.into(), ..saved })
            }
            _ if is_newer(path) => None,
            _ => {
                tracing::warn!("ignoring {}, which is damaged or from an earlier release", path.display());
                None
            }
        }
    }
}

/// Whether a later release wrote the listing.
fn is_newer(path: &Path) -> bool {
    let listing = fs::read(path).ok().and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
    listing.and_then(|listing| listing["version"].as_u64()) > Some(LISTING_VERSION.into())
}

pub(crate) fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|child| child.path())
}

/// cuesta's own snapshots, the latest pulled first.
pub(crate) fn snapshots(settings: &HubSettings) -> Vec<Snapshot> {
    let in_repos = children(settings.home.models()).flat_map(children).flat_map(children);
    let mut listings: Vec<PathBuf> = in_repos.filter(|path| path.extension().is_some_and(|x| x == "json")).collect();
    listings.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|file| file.modified()).ok()));
    listings.iter().filter_map(|path| Snapshot::load(path)).collect()
}

fn hub_cache_folder(settings: &HubSettings, repo: &str) -> Option<PathBuf> {
    Some(settings.hub_cache.as_ref()?.join(format!("models--{}", repo.replace('/', "--"))))
}

fn name_of(repo: &str, revision: &str, model: &Selection) -> HubName {
    let selector = (!model.is_checkpoint).then(|| model.files[0].path.clone());
    HubName { repo: repo.into(), revision: revision.into(), selector, release: None }
}

/// A model's files, all of which are in `folder`.
pub(crate) struct Located {
    pub keeper: Keeper,
    pub folder: PathBuf,
    pub selection: Selection,
}

/// One look at the disk, for any number of questions.
pub(crate) struct Inventory<'a> {
    settings: &'a HubSettings,
    pub own: Vec<Snapshot>,
    pub foreign: Vec<Foreign>,
}

impl Inventory<'_> {
    pub fn take(settings: &HubSettings) -> Inventory<'_> {
        Inventory { settings, own: snapshots(settings), foreign: elsewhere::scan(settings) }
    }

    pub fn find(&self, name: &HubName) -> Option<Located> {
        let downloaded = self.own.iter().find_map(|snapshot| {
            let selection = snapshot.select(name).filter(|selection| snapshot.holds(selection))?;
            Some(Located { keeper: Keeper::Cuesta, folder: snapshot.folder.clone(), selection })
        });
        downloaded.or_else(|| find_in_hub_cache(self.settings, name)).or_else(|| self.find_elsewhere(name))
    }

    fn find_elsewhere(&self, name: &HubName) -> Option<Located> {
        if let Some(release) = name.release {
            let Foreign { keeper, folder, selection, .. } = self.foreign.iter().find(|other| other.is(release))?;
            return Some(Located { keeper: *keeper, folder: folder.clone(), selection: selection.clone() });
        }
        // LM Studio has a folder for each repository, and no note of the commit.
        let roots =
            self.settings.other_folders.iter().filter(|own| own.0 == Keeper::LmStudio && name.revision == "main");
        roots.into_iter().find_map(|(keeper, root)| whole_in(*keeper, root.join(&name.repo), name))
    }
}

fn hub_cache_tip(cache: &Path, revision: &str) -> String {
    fs::read_to_string(cache.join("refs").join(revision)).unwrap_or_default().trim().into()
}

fn find_in_hub_cache(settings: &HubSettings, name: &HubName) -> Option<Located> {
    let cache = hub_cache_folder(settings, &name.repo)?;
    let tip = hub_cache_tip(&cache, &name.revision);
    let folder = children(cache.join("snapshots")).find(|folder| {
        folder.file_name().and_then(|commit| commit.to_str()).is_some_and(|x| x == tip || name.pins(x))
    })?;
    whole_in(Keeper::HuggingFace, folder, name)
}

/// Other programs keep no listing, so only the files can show that none is missing.
fn whole_in(keeper: Keeper, folder: PathBuf, name: &HubName) -> Option<Located> {
    let selection = listing::select(&listing::walk(&folder, 2), name.selector.as_deref()).ok()?;
    let whole = match selection.is_checkpoint {
        true => import::is_whole(&folder),
        false => cuesta_formats::Gguf::open(&selection.entry_point(&folder)).is_ok(),
    };
    whole.then_some(Located { keeper, folder, selection })
}

/// The GGUF files in the hub's cache, and those of its many checkpoints that can be imported.
pub(crate) fn all_in_hub_cache(settings: &HubSettings) -> Vec<(HubName, Located)> {
    let mut found = Vec::new();
    for cache in settings.hub_cache.clone().into_iter().flat_map(children) {
        let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let Some(repo) = file_name(&cache).strip_prefix("models--").map(|repo| repo.replacen("--", "/", 1)) else {
            continue;
        };
        for folder in children(cache.join("snapshots")) {
            let commit = file_name(&folder);
            let revision = if commit == hub_cache_tip(&cache, "main") { "main" } else { &commit };
            let is_usable = |model: &Selection| {
                !model.is_checkpoint || (import::check_supported(&folder).is_ok() && import::is_whole(&folder))
            };
            for selection in listing::selections(&listing::walk(&folder, 2)).into_iter().filter(is_usable) {
                let name = name_of(&repo, revision, &selection);
                found.push((name, Located { keeper: Keeper::HuggingFace, folder: folder.clone(), selection }));
            }
        }
    }
    found.sort_by_cached_key(|(name, _)| name.to_string());
    found
}

/// A file on this machine that should have an entry's contents.
pub(crate) struct Duplicate {
    pub path: PathBuf,
    /// Whether cuesta has checked its hash before.
    pub checked: bool,
}

/// Other copies of a file: from another release or commit, or in another program's folder.
pub(crate) fn duplicates(settings: &HubSettings, snapshot: &Snapshot, entry: &ListedFile) -> Vec<Duplicate> {
    let mut duplicates = Vec::new();
    for other in snapshots(settings) {
        let same = other.files.iter().filter(|file| file.digest.is_some() && file.digest == entry.digest);
        let paths = same.filter(|file| listing::is_safe(&file.path)).map(|file| other.path_of(file));
        duplicates.extend(paths.map(|path| Duplicate { path, checked: true }));
    }
    if let Some(cache) = hub_cache_folder(settings, &snapshot.repo) {
        let blob = entry.digest.as_ref().map(|digest| cache.join("blobs").join(digest));
        let linked = cache.join("snapshots").join(&snapshot.commit).join(&entry.path);
        duplicates.extend(blob.into_iter().chain([linked]).map(|path| Duplicate { path, checked: false }));
    }
    // Without a hash, a file of the same name and size could not be checked.
    for other in elsewhere::scan(settings).iter().filter(|_| entry.digest.is_some()) {
        let alike = other.selection.files.iter().filter(|file| elsewhere::resembles(file, entry));
        duplicates.extend(alike.map(|file| Duplicate { path: other.folder.join(&file.path), checked: false }));
    }
    duplicates.retain(|duplicate| entry.is_at(&duplicate.path));
    duplicates
}
