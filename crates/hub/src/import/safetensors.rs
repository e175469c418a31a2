//! Reads the tensors of a safetensors checkpoint, in one file or many.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use cuesta_formats::{Format, RemoteFile, quoted};
use cuesta_system::disk;
use serde::Deserialize;

use super::config::Config;
use crate::{Error, listing};

pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct Safetensors {
    pub folder: PathBuf,
    files: Vec<(PathBuf, RemoteFile)>,
    /// By name, less any leading `model.` and `language_model.`.
    pub tensors: BTreeMap<String, StoredTensor>,
}

/// A tensor as the checkpoint has it. Its bytes lie inside its file.
pub(super) struct StoredTensor {
    pub name: String,
    pub dtype: String,
    /// The last dimension is contiguous.
    pub shape: Vec<usize>,
    file: usize,
    offset: u64,
    pub bytes: u64,
}

impl StoredTensor {
    /// The float format of its values, if it has one that can be imported.
    pub fn format(&self) -> Option<Format> {
        [Format::F32, Format::F16, Format::Bf16].into_iter().find(|format| format.name() == self.dtype)
    }
}

impl Safetensors {
    pub fn open(folder: &Path) -> Result<Safetensors, Error> {
        let open = |path: PathBuf| {
            if !path.is_file() {
                return Err(Error::checkpoint(&path, "this part of the checkpoint is missing; download it"));
            }
            let file = File::open(&path).map_err(Error::io(&path))?;
            let bytes = file.metadata().map_err(Error::io(&path))?.len();
            Ok((path, RemoteFile { bytes, read_at: Box::new(move |offset, out| disk::read_at(&file, offset, out)) }))
        };
        Safetensors::of_files(folder, weight_files(folder)?.into_iter().map(|name| open(folder.join(name))))
    }

    /// The files may be on this machine or on the hub.
    pub fn of_files(
        folder: &Path,
        files: impl Iterator<Item = Result<(PathBuf, RemoteFile), Error>>,
    ) -> Result<Safetensors, Error> {
        let mut checkpoint = Safetensors { folder: folder.to_owned(), files: Vec::new(), tensors: BTreeMap::new() };
        for opened in files {
            let (path, file) = opened?;
            for tensor in read_header(&file, checkpoint.files.len()).map_err(|cause| Error::checkpoint(&path, cause))? {
                let short = tensor.name.trim_start_matches("model.").trim_start_matches("language_model.").to_owned();
                if let Some(duplicate) = checkpoint.tensors.insert(short, tensor) {
                    let cause =
                        format!("tensor {} appears twice; the folder mixes two checkpoints", quoted(&duplicate.name));
                    return Err(Error::checkpoint(&path, cause));
                }
            }
            checkpoint.files.push((path, file));
        }
        Ok(checkpoint)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    /// Fills `out` from `offset` bytes into the tensor.
    pub fn read(&self, tensor: &StoredTensor, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        let (path, file) = &self.files[tensor.file];
        (file.read_at)(tensor.offset + offset, out).map_err(Error::io(path))
    }

    pub fn error(&self, tensor: &StoredTensor, cause: impl std::fmt::Display) -> Error {
        Error::checkpoint(&self.files[tensor.file].0, format!("tensor {} {cause}", quoted(&tensor.name)))
    }
}

fn weight_files(folder: &Path) -> Result<BTreeSet<String>, Error> {
    if folder.join("model.safetensors").exists() {
        return Ok(["model.safetensors".to_owned()].into());
    }
    let index = Config::read(folder.join(INDEX))?;
    let Some(map) = index.get("weight_map").and_then(|map| map.as_object()) else {
        let names = listing::walk(folder, 0).into_iter().map(|entry| entry.path);
        let names: BTreeSet<_> =
            names.filter(|name| name.ends_with(".safetensors") && !name.starts_with('.')).collect();
        return if names.is_empty() {
            Err(Error::checkpoint(folder, "there is no .safetensors file"))
        } else {
            Ok(names)
        };
    };
    let checked = |name: &serde_json::Value| match name.as_str() {
        Some(name) if listing::is_safe(name) => Ok(name.to_owned()),
        _ => Err(index.error(format!("{} is not a file in the checkpoint's folder", quoted(&name.to_string())))),
    };
    map.values().map(checked).collect()
}

fn read_header(file: &RemoteFile, file_index: usize) -> Result<Vec<StoredTensor>, String> {
    #[derive(Deserialize)]
    struct Described {
        dtype: String,
        shape: Vec<usize>,
        data_offsets: (u64, u64),
    }
    let file_bytes = file.bytes;
    let cut = |needed: u64| {
        format!("the file is cut short: it has {file_bytes} bytes of at least {needed}; download it again")
    };
    let read = |offset: u64, out: &mut [u8]| match offset + out.len() as u64 {
        end if end > file_bytes => Err(cut(end)),
        _ => (file.read_at)(offset, out).map_err(|error| error.to_string()),
    };
    let mut prefix = [0; 8];
    read(0, &mut prefix)?;
    let header_bytes = match u64::from_le_bytes(prefix) {
        _ if prefix == *b"version " => return Err("this is a git-lfs pointer; run `git lfs pull`".into()),
        bytes @ 2..=MAX_HEADER_BYTES => bytes,
        _ => return Err("not a safetensors file; download it again".into()),
    };
    let data_start = 8 + header_bytes;
    let mut header = vec![0; header_bytes as usize];
    read(8, &mut header)?;
    let damaged = |cause: &dyn std::fmt::Display| format!("damaged header: {cause}; download the file again");
    let mut header: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(|error| damaged(&error))?;
    header.remove("__metadata__");

    let describe = |(name, value): (String, serde_json::Value)| {
        let inconsistent = || damaged(&format_args!("the shape, type and size of tensor {} disagree", quoted(&name)));
        let Described { dtype, shape, data_offsets: (start, end) } =
            Described::deserialize(value).map_err(|_| inconsistent())?;
        let bytes = end.checked_sub(start).ok_or_else(inconsistent)?;
        let values =
            shape.iter().try_fold(1u64, |values, &size| values.checked_mul(size as u64)).ok_or_else(inconsistent)?;
        let value_bytes = match dtype.as_str() {
            "F16" | "BF16" => Some(2),
            "F32" => Some(4),
            "I64" => Some(8),
            _ => None,
        };
        if value_bytes.is_some_and(|each| values.checked_mul(each) != Some(bytes)) {
            return Err(inconsistent());
        }
        if end > file_bytes.saturating_sub(data_start) {
            return Err(cut(data_start.saturating_add(end)));
        }
        Ok(StoredTensor { name, dtype, shape, file: file_index, offset: data_start + start, bytes })
    };
    header.into_iter().map(describe).collect()
}
