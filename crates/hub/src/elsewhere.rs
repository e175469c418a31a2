//! The models that other programs keep on this machine. They are used where they lie, and never changed.

use std::path::{Path, PathBuf};

use cuesta_formats::ShardName;
use cuesta_system::Environment;
use serde_json::Value;

use crate::listing::{self, ListedFile, Selection};
use crate::store::children;
use crate::{CatalogEntry, HubSettings};

/// Folders below a root. LM Studio's deepest layout is `publisher/repository/quant`.
const DEPTH: usize = 3;
const MAX_SETTINGS_BYTES: u64 = 1 << 20;

/// Whose folder a model is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Keeper {
    Cuesta,
    HuggingFace,
    LmStudio,
    Ollama,
    LlamaCpp,
    Strata,
    /// A folder that the user has named.
    Folder,
}

impl std::fmt::Display for Keeper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Keeper::Cuesta => "cuesta",
            Keeper::HuggingFace => "Hugging Face",
            Keeper::LmStudio => "LM Studio",
            Keeper::Ollama => "Ollama",
            Keeper::LlamaCpp => "llama.cpp",
            Keeper::Strata => "Strata",
            Keeper::Folder => "--models-dir",
        })
    }
}

/// A GGUF model or sidecar in another program's folder.
pub(crate) struct Foreign {
    pub keeper: Keeper,
    /// Ollama's name for it, or its file's.
    pub name: String,
    pub folder: PathBuf,
    pub selection: Selection,
    /// The vision encoder that Ollama's manifest gives it.
    pub projector: Option<PathBuf>,
}

impl Foreign {
    /// The size tells two uploads of one name apart.
    pub fn is(&self, release: &CatalogEntry) -> bool {
        let digest = release.sha256.first().map(|digest| digest.to_string());
        let first = release.file.map(|path| ListedFile { path: path.into(), bytes: 0, digest });
        self.selection.bytes() == release.bytes
            && first.is_some_and(|first| resembles(&self.selection.files[0], &first))
    }
}

/// Whether a local file's name or hash is that of a published one. llama.cpp puts the repository before the name.
pub(crate) fn resembles(local: &ListedFile, published: &ListedFile) -> bool {
    match local.digest {
        Some(_) => local.digest == published.digest,
        None => local.file_name().strip_suffix(published.file_name()).is_some_and(|x| x.is_empty() || x.ends_with('_')),
    }
}

/// Where each program keeps its models, by its variables and settings.
pub(crate) fn folders(environment: &Environment<'_>) -> Vec<(Keeper, PathBuf)> {
    let in_user = |path: &str| environment.user.as_ref().map(|user| user.join(path));
    let setting = |file: Option<PathBuf>, key: &str| json(&file?)[key].as_str().map(PathBuf::from);
    let mut folders = Vec::new();

    let pointer = in_user(".lmstudio-home-pointer").and_then(|path| text(&path));
    let pointed = pointer.map(|text| PathBuf::from(text.trim())).filter(|path| path.is_absolute());
    for home in [pointed, in_user(".lmstudio"), in_user(".cache/lm-studio")].into_iter().flatten() {
        folders.push((Keeper::LmStudio, setting(Some(home.join("settings.json")), "downloadsFolder")));
        folders.push((Keeper::LmStudio, Some(home.join("models"))));
    }

    let of_service = cfg!(target_os = "linux").then(|| "/usr/share/ollama/.ollama/models".into());
    match environment.path("OLLAMA_MODELS") {
        None => folders.extend([in_user(".ollama/models"), of_service].map(|path| (Keeper::Ollama, path))),
        named => folders.push((Keeper::Ollama, named)),
    }

    let llama = environment.path("LLAMA_CACHE").or_else(|| Some(environment.cache()?.join("llama.cpp")));
    folders.push((Keeper::LlamaCpp, llama));

    let strata = match cfg!(windows) {
        true => environment.path("APPDATA").map(|folder| folder.join("Strata")),
        false => environment.path("XDG_CONFIG_HOME").or_else(|| in_user(".config")).map(|folder| folder.join("strata")),
    };
    let data = setting(strata.map(|folder| folder.join("settings.json")), "data_dir");
    folders.push((Keeper::Strata, data.or_else(|| in_user("Strata-data")).map(|data| data.join("models"))));

    let mut seen = std::collections::HashSet::new();
    let present = folders.into_iter().filter_map(|(keeper, path)| Some((keeper, path?)));
    present.filter(|(_, path)| path.canonicalize().is_ok_and(|real| seen.insert(real))).collect()
}

fn text(path: &Path) -> Option<String> {
    // Opening a pipe would wait for a writer.
    let bytes = path.is_file().then(|| cuesta_system::disk::read_up_to(path, MAX_SETTINGS_BYTES))?.ok()?;
    Some(String::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').into())
}

/// Null for a file that is absent or damaged: it is another program's, and only a hint.
fn json(path: &Path) -> Value {
    text(path).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

/// What the settings' folders hold whole. No model's file is opened.
pub(crate) fn scan(settings: &HubSettings) -> Vec<Foreign> {
    let within = |(keeper, root): &(Keeper, PathBuf)| match keeper {
        Keeper::Ollama => in_ollama(root),
        _ => in_folder(*keeper, root),
    };
    settings.other_folders.iter().flat_map(within).collect()
}

/// Each is named by its file. As in llama-server, the only model of a folder just inside the user's takes that name.
pub(crate) fn in_folder(keeper: Keeper, root: &Path) -> Vec<Foreign> {
    let mut files = listing::walk(root, DEPTH);
    files.retain(|file| !file.file_name().starts_with('.'));
    let mut sets = Vec::new();
    for (first, selection) in listing::gguf_selections(&files) {
        match selection {
            Ok(selection) => sets.push(selection),
            Err(why) if keeper == Keeper::Folder => tracing::warn!("passing over {}, which {why}", quoted(first)),
            Err(_) => {}
        }
    }
    let folder_of = |set: &Selection| {
        let folder = set.files[0].path.rsplit_once('/')?.0;
        (keeper == Keeper::Folder && set.is_model() && !folder.contains('/')).then(|| folder.to_owned())
    };
    let folders: Vec<_> = sets.iter().filter_map(folder_of).collect();
    let describe = |selection: Selection| {
        let own_folder = folder_of(&selection).filter(|own| folders.iter().filter(|other| *other == own).count() == 1);
        let file = selection.files[0].file_name();
        let stem = ShardName::parse(file).map(|shard| shard.stem).or(file.rsplit_once('.').map(|parts| parts.0));
        let name = own_folder.unwrap_or_else(|| stem.unwrap_or(file).into());
        Foreign { keeper, name, folder: root.to_owned(), selection, projector: None }
    };
    sets.into_iter().map(describe).collect()
}

fn quoted(file: &ListedFile) -> String {
    cuesta_formats::quoted(&file.path)
}

/// Ollama has `manifests/HOST/NAMESPACE/MODEL/TAG`, whose layers are in `blobs` under their hashes.
fn in_ollama(root: &Path) -> Vec<Foreign> {
    let manifests = children(root.join("manifests")).flat_map(children).flat_map(children).flat_map(children);
    let describe = |path: PathBuf| {
        let manifest = json(&path);
        let parts: Vec<_> = path.iter().rev().take(4).map(|part| part.to_str()).collect::<Option<_>>()?;
        let name = match parts[..] {
            [tag, model, "library", "registry.ollama.ai"] => format!("{model}:{tag}"),
            [tag, model, namespace, "registry.ollama.ai"] => format!("{namespace}/{model}:{tag}"),
            [tag, model, namespace, host] => format!("{host}/{namespace}/{model}:{tag}"),
            _ => return None,
        };
        let blob = |kind| layer(&manifest, kind).filter(|blob| blob.is_at(&root.join(&blob.path)));
        let selection = Selection { files: vec![blob("model")?], is_checkpoint: false };
        let projector = blob("projector").map(|blob| root.join(blob.path));
        Some(Foreign { keeper: Keeper::Ollama, name, folder: root.to_owned(), selection, projector })
    };
    let mut found: Vec<_> = manifests.filter_map(describe).collect();
    found.sort_by(|a, b| a.name.cmp(&b.name));
    found
}

fn layer(manifest: &Value, kind: &str) -> Option<ListedFile> {
    let media_type = format!("application/vnd.ollama.image.{kind}");
    let layer = manifest["layers"].as_array()?.iter().find(|layer| layer["mediaType"] == *media_type)?;
    let digest = layer["digest"].as_str()?.strip_prefix("sha256:").filter(|digest| listing::is_hex(digest, 64))?;
    let path = format!("blobs/sha256-{digest}");
    Some(ListedFile { path, bytes: layer["size"].as_u64()?, digest: Some(digest.into()) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_manifest_leads_out_of_the_blobs() {
        let hex = "0123456789abcdef".repeat(2);
        let pieces = ["sha256:", "sha256:", &hex, &hex, &hex, "../", "/", "\\", "é"];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let digest: String = (0..random.usize(1..5)).map(|_| random.choice(pieces).unwrap()).collect();
            let size = random.choice([json!(1), json!(1), json!(-1), json!("1"), json!(null)]);
            let layers =
                [json!(7), json!({"mediaType": "application/vnd.ollama.image.model", "digest": digest, "size": size})];
            if let Some(blob) = layer(&json!({"layers": layers}), "model") {
                assert_eq!((blob.path, blob.bytes), (format!("blobs/sha256-{hex}{hex}"), 1));
                accepted += 1;
            }
        }
        assert!(accepted > 0);
    }

    #[test]
    fn a_release_is_known_by_its_size_with_its_name_or_its_hash() {
        let release = CatalogEntry::find("qwen3.6").unwrap();
        let is_release = |path: &str, bytes, digest: Option<&str>| {
            let files = vec![ListedFile { path: path.into(), bytes, digest: digest.map(String::from) }];
            let (name, folder, projector) = Default::default();
            let selection = Selection { files, is_checkpoint: false };
            Foreign { keeper: Keeper::Folder, name, folder, selection, projector }.is(release)
        };
        let file = release.file.unwrap();
        assert!(is_release(&format!("a/{file}"), release.bytes, None));
        assert!(is_release(&format!("unsloth_repo_{file}"), release.bytes, None));
        assert!(is_release("blobs/x", release.bytes, Some(release.sha256[0])));
        assert!(
            !is_release(file, release.bytes - 1, None) && !is_release(&format!("Tuned-{file}"), release.bytes, None)
        );
    }
}
