//! Finds the draft sidecars and vision encoders that may belong to a model.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use cuesta_hub::{HubSettings, Library};

/// Sidecars beside the model, then in an `MTP` folder beside it or beside its folder, then among the downloads.
/// Within each place the smallest comes first: a coarser draft layer guesses as well, and leaves more room for experts.
pub fn near(model: &Path) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_else(|_| model.to_owned());
    let folders: Vec<&Path> = model.ancestors().skip(1).take(2).collect();
    let is_mtp_folder = |path: &PathBuf| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("mtp"));
    let mtp_folders = folders.iter().flat_map(|folder| entries(folder)).filter(is_mtp_folder);
    let places = folders.first().map(|folder| folder.to_path_buf()).into_iter().chain(mtp_folders);
    let mut found = Vec::new();
    for mut paths in places.map(|folder| entries(&folder)).chain([downloaded()]) {
        paths.retain(|path| is_sidecar_name(path) && *path != model && !found.contains(path));
        paths.sort_by_cached_key(|path| (path.metadata().map_or(u64::MAX, |file| file.len()), path.clone()));
        found.extend(paths);
    }
    found
}

/// The vision encoder that Ollama gives the model, those beside it, then beside its folder, then among the downloads.
/// The largest in a place is the most exact.
pub fn encoders_near(model: &Path) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_else(|_| model.to_owned());
    let mut found = Vec::from_iter(library().and_then(|library| library.projector_of(&model)));
    for mut paths in model.ancestors().skip(1).take(2).map(entries).chain([downloaded()]) {
        paths.retain(|path| is_vision_name(path) && !found.contains(path));
        paths.sort_by_cached_key(|path| (Reverse(path.metadata().map_or(0, |file| file.len())), path.clone()));
        found.extend(paths);
    }
    found
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn library() -> Option<Library> {
    HubSettings::from_env().ok().map(Library::new)
}

fn downloaded() -> Vec<PathBuf> {
    library().iter().flat_map(Library::local_releases).map(|release| release.path).collect()
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn is_sidecar_name(path: &Path) -> bool {
    let name = lower_name(path);
    name.starts_with("mtp-") && name.ends_with(".gguf")
}

fn is_vision_name(path: &Path) -> bool {
    let name = lower_name(path);
    name.contains("mmproj") && name.ends_with(".gguf") && !name.starts_with('.')
}
