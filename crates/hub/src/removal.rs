//! What our downloads take of the disk, and deleting them.
//!
//! Only what a saved listing names is deleted, in that listing's own folder. A link is removed, never followed.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cuesta_system::disk;

use crate::listing::{self, ListedFile, Selection};
use crate::lock::Lock;
use crate::store::{self, Snapshot, children};
use crate::{Error, HubName, HubSettings, Library, Name, RELEASES, import};

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct DiskUse {
    /// A shard that several releases share counts once.
    pub downloads: u64,
    pub unfinished: u64,
    pub imports: u64,
}

impl DiskUse {
    pub fn total(&self) -> u64 {
        self.downloads + self.unfinished + self.imports
    }
}

/// A download that has begun and not ended.
#[derive(Debug, serde::Serialize)]
pub struct Unfinished {
    pub name: String,
    pub done_bytes: u64,
    pub bytes: u64,
}

/// Our files of one model, found but not yet deleted.
pub struct Removal<'a> {
    settings: &'a HubSettings,
    downloads: Vec<(Snapshot, Selection)>,
    imports: Vec<PathBuf>,
}

impl Library {
    pub fn disk_use(&self) -> DiskUse {
        let (home, mut seen) = (&self.settings().home, HashSet::new());
        let mut downloads = 0;
        for snapshot in store::snapshots(self.settings()) {
            for entry in &snapshot.files {
                let file = snapshot.path_of(entry).symlink_metadata().ok().filter(|file| file.is_file());
                downloads += file.filter(|_| seen.insert(snapshot.key_of(entry))).map_or(0, |file| file.len());
            }
        }
        let [unfinished, imports] = [home.downloads(), home.imports()].map(|folder| disk::folder_bytes(&folder));
        DiskUse { downloads, unfinished, imports }
    }

    pub fn unfinished(&self) -> Vec<Unfinished> {
        let mut found = Vec::new();
        for snapshot in store::snapshots(self.settings()) {
            let begun = |model: &Selection| has_begun(self.settings(), &snapshot, model) && !snapshot.holds(model);
            for model in listing::selections(&snapshot.files).into_iter().filter(begun) {
                let is_it = |name: &HubName| snapshot.select(name).is_some_and(|own| own.files == model.files);
                let name = RELEASES.iter().map(HubName::from).find(is_it).unwrap_or_else(|| snapshot.name_of(&model));
                let done = |entry: &ListedFile| match entry.is_at(&snapshot.path_of(entry)) {
                    true => entry.bytes,
                    false => snapshot.partial_path(self.settings(), entry).metadata().map_or(0, |file| file.len()),
                };
                let done_bytes = model.files.iter().map(done).sum();
                found.push(Unfinished { name: name.to_string(), done_bytes, bytes: model.bytes() });
            }
        }
        found
    }

    /// Our downloads of a model, finished or not and of every commit that the name has led to, and its imports.
    pub fn removal(&self, name: &Name) -> Removal<'_> {
        let settings = self.settings();
        let real = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let choose = |snapshot: &Snapshot| match name {
            Name::Hub(name) => snapshot.select(name),
            Name::Path(path) => listing::selections(&snapshot.files)
                .into_iter()
                .find(|model| real(path).is_some_and(|path| real(&model.entry_point(&snapshot.folder)) == Some(path))),
        };
        let downloads: Vec<_> = store::snapshots(settings)
            .into_iter()
            .filter_map(|snapshot| choose(&snapshot).map(|model| (snapshot, model)))
            .filter(|(snapshot, model)| has_begun(settings, snapshot, model))
            .collect();
        let checkpoints = downloads.iter().filter(|(_, model)| model.is_checkpoint);
        let mut sources: HashSet<PathBuf> = checkpoints.map(|(snapshot, _)| (&snapshot.repo).into()).collect();
        let as_typed = match name {
            Name::Path(folder) => folder.canonicalize().ok(),
            // The checkpoint itself may be in the hub's cache, or gone.
            Name::Hub(name) => {
                let is_checkpoint = !sources.is_empty() || (name.selector.is_none() && downloads.is_empty());
                is_checkpoint.then(|| (&name.repo).into())
            }
        };
        sources.extend(as_typed);
        let imports = sources.iter().flat_map(|source| children(import::folder(settings, source))).collect();
        Removal { settings, downloads, imports }
    }
}

/// Files are fetched in order, so a later one's partial file belongs to another release that shares it.
fn has_begun(settings: &HubSettings, snapshot: &Snapshot, model: &Selection) -> bool {
    let is_here = |entry| snapshot.path_of(entry).symlink_metadata().is_ok();
    model.files.iter().all(|entry| listing::is_safe(&entry.path))
        && (model.files.iter().any(is_here) || snapshot.partial_path(settings, &model.files[0]).exists())
}

impl Removal<'_> {
    /// The files that would go. There are none if the model is not ours.
    pub fn paths(&self) -> Vec<PathBuf> {
        let of_download = |(snapshot, model): &(Snapshot, Selection)| {
            let both = |entry| [snapshot.path_of(entry), snapshot.partial_path(self.settings, entry)];
            model.files.iter().flat_map(both).collect::<Vec<_>>()
        };
        let paths = self.downloads.iter().flat_map(of_download).chain(self.imports.iter().cloned());
        paths.filter(|path| path.symlink_metadata().is_ok()).collect()
    }

    /// It deletes nothing while another process downloads one of the files.
    pub fn carry_out(self) -> Result<(), Error> {
        let impatient = HubSettings { lock_wait: Duration::ZERO, ..self.settings.clone() };
        let files = || self.downloads.iter().flat_map(|(own, model)| model.files.iter().map(move |entry| (own, entry)));
        let keys: HashSet<_> = files().map(|(snapshot, entry)| snapshot.key_of(entry)).collect();
        let locks = keys.iter().map(|key| Lock::take(&impatient, key, "downloading this model"));
        let _locks = locks.collect::<Result<Vec<_>, _>>()?;
        let home = &self.settings.home;
        for (snapshot, entry) in files() {
            let path = snapshot.path_of(entry);
            hand_over(self.settings, snapshot, entry).map_err(Error::io(&path))?;
            remove(&path, &home.models())?;
            remove(&snapshot.partial_path(self.settings, entry), &home.downloads())?;
        }
        for (snapshot, _) in &self.downloads {
            let models = listing::selections(&snapshot.files);
            if !models.iter().any(|model| has_begun(self.settings, snapshot, model)) {
                remove(&snapshot.listing, &home.models())?;
            }
        }
        self.imports.iter().try_for_each(|import| remove(import, &home.imports()))
    }
}

/// Where the file system has no hard links, other releases reach a shared shard by symbolic ones. One of them gets it.
fn hand_over(settings: &HubSettings, snapshot: &Snapshot, entry: &ListedFile) -> std::io::Result<()> {
    let path = snapshot.path_of(entry);
    let real = path.canonicalize().ok().filter(|_| !path.is_symlink());
    let ours = store::duplicates(settings, snapshot, entry).into_iter().filter(|other| other.checked);
    let mut links = ours.map(|other| other.path).filter(|link| link.is_symlink() && link.canonicalize().ok() == real);
    let (Some(heir), others) = (links.next(), links.collect::<Vec<_>>()) else { return Ok(()) };
    fs::rename(&path, &heir)?;
    others.iter().try_for_each(|link| fs::remove_file(link).and_then(|()| disk::link(&heir, link)))
}

/// Also the folders below `root` that this leaves empty.
fn remove(path: &Path, root: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::io(path)(error)),
        _ => {}
    }
    for folder in path.ancestors().skip(1).take_while(|folder| *folder != root) {
        // A folder that holds anything stays. Windows would remove a link to one.
        if folder.is_symlink() || fs::remove_dir(folder).is_err() {
            break;
        }
    }
    Ok(())
}
