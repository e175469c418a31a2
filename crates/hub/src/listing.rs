//! The files of a repository or folder, and which of them make the model that was asked for.

use std::path::{Path, PathBuf};

use cuesta_formats::{ShardName, quoted};
use serde::{Deserialize, Serialize};

use crate::FileRole;
use crate::import::SMALL_FILES;

/// One file of a repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ListedFile {
    /// From the repository's root, with `/` between folders.
    pub path: String,
    pub bytes: u64,
    /// In hex: a large file's SHA-256, or a small file's git blob id.
    pub digest: Option<String>,
}

impl ListedFile {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or(&self.path)
    }

    /// Whether `path` is a file of this entry's size.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() == self.bytes)
    }
}

/// The files that make one model.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// GGUF shards in order, or a checkpoint's small files and then its weights.
    pub files: Vec<ListedFile>,
    pub is_checkpoint: bool,
}

impl Selection {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add)
    }

    /// The first shard, or the checkpoint's folder.
    pub fn entry_point(&self, folder: &Path) -> PathBuf {
        if self.is_checkpoint { folder.to_owned() } else { folder.join(&self.files[0].path) }
    }

    pub fn role(&self) -> Option<FileRole> {
        role_of(self.files[0].file_name())
    }

    pub fn is_model(&self) -> bool {
        self.role() == Some(FileRole::Model)
    }
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether a listed path stays inside its folder, and is a plain file's name on every system.
pub(crate) fn is_safe(path: &str) -> bool {
    let is_device = |part: &str| {
        let stem = part.split('.').next().unwrap_or("").trim_end().to_ascii_uppercase();
        matches!(stem.trim_end_matches(|c: char| c.is_ascii_digit()), "CON" | "PRN" | "AUX" | "NUL" | "COM" | "LPT")
    };
    path.len() <= 1024
        && !path.contains(|c: char| c.is_control() || "\\:*?\"<>|".contains(c))
        && path
            .split('/')
            .all(|part| (1..=240).contains(&part.len()) && !part.ends_with(['.', ' ']) && !is_device(part))
}

/// The files in a folder and, to `depth` levels, below it.
pub(crate) fn walk(folder: &Path, depth: usize) -> Vec<ListedFile> {
    let mut entries = Vec::new();
    for child in folder.read_dir().into_iter().flatten().flatten() {
        let (Ok(name), Ok(metadata)) = (child.file_name().into_string(), child.path().metadata()) else { continue };
        if metadata.is_file() {
            entries.push(ListedFile { path: name, bytes: metadata.len(), digest: None });
        } else if depth > 0 && !name.starts_with('.') {
            let below = walk(&child.path(), depth - 1);
            entries
                .extend(below.into_iter().map(|entry| ListedFile { path: format!("{name}/{}", entry.path), ..entry }));
        }
    }
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    entries
}

/// A GGUF's path in lower case, without its shard numbers and extension.
fn stem(path: &str) -> Option<String> {
    let path = path.to_lowercase();
    Some(ShardName::parse(&path).map(|shard| shard.stem).or(path.strip_suffix(".gguf"))?.to_owned())
}

/// What a file's name says that it is. `None` for one that is of no use here, such as an importance matrix.
fn role_of(file_name: &str) -> Option<FileRole> {
    match file_name.to_lowercase() {
        name if name.starts_with("._") || name.starts_with("imatrix") => None,
        name if name.contains("mmproj") => Some(FileRole::Vision),
        name if name.starts_with("mtp-") => Some(FileRole::Draft),
        _ => Some(FileRole::Model),
    }
}

/// One entry for each GGUF model or sidecar: its lowest shard.
fn gguf_sets(files: &[ListedFile]) -> Vec<&ListedFile> {
    let set = |entry: &ListedFile| (stem(&entry.path), ShardName::parse(&entry.path).map(|shard| shard.count));
    let mut sets: Vec<&ListedFile> = files.iter().filter(|entry| stem(&entry.path).is_some()).collect();
    sets.sort_by_cached_key(|entry| (set(entry), &entry.path));
    sets.dedup_by_key(|entry| set(entry));
    sets
}

/// Each GGUF model or sidecar's lowest shard, with all its shards or the one that is missing.
pub(crate) fn gguf_selections(files: &[ListedFile]) -> impl Iterator<Item = (&ListedFile, Result<Selection, String>)> {
    gguf_sets(files).into_iter().map(|entry| (entry, shards(files, entry)))
}

/// Every model and sidecar that the files hold whole.
pub(crate) fn selections(files: &[ListedFile]) -> Vec<Selection> {
    gguf_selections(files).filter_map(|(_, selection)| selection.ok()).chain(checkpoint(files)).collect()
}

/// The model that `selector` names, or the only one. An error is the end of a sentence about the repository.
pub(crate) fn select(files: &[ListedFile], selector: Option<&str>) -> Result<Selection, String> {
    let sets = gguf_sets(files);
    let mains: Vec<&ListedFile> =
        sets.iter().copied().filter(|entry| role_of(entry.file_name()) == Some(FileRole::Model)).collect();
    let Some(selector) = selector else {
        return match (checkpoint(files), &mains[..], &sets[..]) {
            (Some(checkpoint), ..) => Ok(checkpoint),
            (None, [only], _) | (None, [], [only]) => shards(files, only),
            (None, _, []) => Err("holds no GGUF file, and no safetensors checkpoint with a config.json".into()),
            _ => Err(format!("holds several models; choose one of {}", choices(&sets))),
        };
    };
    let wanted = selector.to_lowercase();
    let named = |entry: &&ListedFile| stem(&entry.path).is_some() && entry.path.to_lowercase() == wanted;
    if let Some(entry) = files.iter().find(named) {
        return shards(files, entry);
    }
    let wanted = stem(&wanted).unwrap_or(wanted);
    let ends_with = |stem: &str, separators: &[char]| {
        stem.strip_suffix(&wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with(separators))
    };
    // From the closest kind of match to the loosest: a file's name, its folder, the quant that ends its name.
    type Rule<'a> = &'a dyn Fn(&str) -> bool;
    let rules: [(&[&ListedFile], Rule<'_>); 4] = [
        (&sets, &|stem| ends_with(stem, &['/'])),
        (&mains, &|stem| stem.rsplit_once('/').is_some_and(|(folder, _)| folder == wanted)),
        (&mains, &|stem| ends_with(stem, &['-', '.']) && !stem.ends_with(&format!("-ud-{wanted}"))),
        (&mains, &|stem| ends_with(stem, &['-', '.', '_'])),
    ];
    for (candidates, rule) in rules {
        let matches = |entry: &&ListedFile| stem(&entry.path).is_some_and(|stem| rule(&stem));
        match candidates.iter().copied().filter(matches).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return shards(files, only),
            ref several => return Err(format!("has several matches for {}: {}", quoted(selector), choices(several))),
        }
    }
    match checkpoint(files) {
        Some(checkpoint) if selector.parse::<crate::Quant>().is_ok() => Ok(checkpoint),
        _ if sets.is_empty() => Err(format!("holds no GGUF file to match {}", quoted(selector))),
        _ => Err(format!("has no match for {}; choose one of {}", quoted(selector), choices(&sets))),
    }
}

fn choices(sets: &[&ListedFile]) -> String {
    const SHOWN: usize = 40;
    let lines: String = sets.iter().take(SHOWN).map(|entry| format!("\n  {}", entry.path.escape_debug())).collect();
    format!("these {}:{lines}{}", sets.len(), if sets.len() > SHOWN { "\n  ..." } else { "" })
}

fn shards(files: &[ListedFile], member: &ListedFile) -> Result<Selection, String> {
    let paths = match ShardName::parse(&member.path) {
        Some(shard) => (0..shard.count).map(|index| shard.sibling(index)).collect(),
        None => vec![member.path.clone()],
    };
    let find = |path: &String| {
        files
            .iter()
            .find(|entry| entry.path == *path)
            .cloned()
            .ok_or_else(|| format!("lacks the shard {}", quoted(path)))
    };
    Ok(Selection { files: paths.iter().map(find).collect::<Result<_, _>>()?, is_checkpoint: false })
}

fn checkpoint(files: &[ListedFile]) -> Option<Selection> {
    let named = |name: &str| files.iter().find(|entry| entry.path == name).cloned();
    let is_weights = |entry: &&ListedFile| entry.path.ends_with(".safetensors") && !entry.path.contains('/');
    let weights: Vec<ListedFile> = match named("model.safetensors") {
        Some(single) => vec![single],
        None => files.iter().filter(is_weights).cloned().collect(),
    };
    let whole = named("config.json").is_some() && !weights.is_empty();
    let files = SMALL_FILES.iter().copied().filter_map(named).chain(weights).collect();
    whole.then_some(Selection { files, is_checkpoint: true })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(paths: &[&str], selector: Option<&str>) -> Result<Vec<String>, String> {
        let files: Vec<_> =
            paths.iter().map(|path| ListedFile { path: path.to_string(), bytes: 1, digest: None }).collect();
        Ok(select(&files, selector)?.files.into_iter().map(|entry| entry.path).collect())
    }

    const REPO: &[&str] = &[
        "Q2_0/M-Q2_0-00002-of-00002.gguf",
        "Q2_0/M-Q2_0-00001-of-00002.gguf",
        "M-Q8_0.gguf",
        "M-UD-Q8_0.gguf",
        "M-UD-IQ4_XS.GGUF",
        "M-BF16-00001-of-00002.gguf",
        "MTP/mtp-M-Q8_0.gguf",
        "mmproj-M-F16.gguf",
    ];

    #[test]
    fn a_quant_a_folder_or_any_shard_selects_the_whole_set() {
        for selector in ["q2_0", "M-Q2_0", "M-Q2_0-00002-of-00002.gguf", REPO[0]] {
            assert_eq!(selected(REPO, Some(selector)).unwrap(), [REPO[1], REPO[0]]);
        }
        assert_eq!(selected(REPO, Some("Q8_0")).unwrap(), ["M-Q8_0.gguf"]);
        assert_eq!(selected(REPO, Some("IQ4_XS")).unwrap(), ["M-UD-IQ4_XS.GGUF"]);
        assert_eq!(selected(REPO, Some("mtp-M-Q8_0.gguf")).unwrap(), ["MTP/mtp-M-Q8_0.gguf"]);
        assert_eq!(selected(&["M.gguf", "mmproj-M.gguf"], None).unwrap(), ["M.gguf"]);
    }

    #[test]
    fn a_failed_choice_says_what_there_is() {
        assert!(selected(REPO, None).unwrap_err().contains("M-UD-Q8_0.gguf"));
        assert!(selected(REPO, Some("F16")).unwrap_err().starts_with("has no match"));
        assert!(selected(REPO, Some("BF16")).unwrap_err().contains("lacks the shard \"M-BF16-00002-of-00002.gguf\""));
        assert!(selected(&["README.md"], None).unwrap_err().starts_with("holds no GGUF"));
    }

    #[test]
    fn a_checkpoint_takes_only_what_the_import_reads() {
        let repo = ["README.md", "model.safetensors", "onnx/x.safetensors", "tokenizer.json", "config.json"];
        assert_eq!(selected(&repo, Some("bf16")).unwrap(), ["config.json", "tokenizer.json", "model.safetensors"]);
    }

    #[test]
    fn paths_that_could_escape_are_unsafe() {
        for path in ["../x.gguf", "a/../../x", "/etc/x", "a//x", "a\\x", "C:x", "nul.gguf", "a/COM1", "x\n", "a/.", ""]
        {
            assert!(!is_safe(path), "{path:?}");
        }
        assert!(REPO.iter().chain(&["config.json", "a b/modèle.gguf"]).all(|path| is_safe(path)));
    }
}
