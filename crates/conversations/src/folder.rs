//! One model's folder on disk: a file for each page and each checkpoint, written on a thread of its own.

mod fetch;
mod queue;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use cuesta_formats::disk;
use cuesta_model::Checkpoint;
use tracing::{info, warn};

pub(crate) use self::fetch::Fetch;
pub(crate) use self::queue::Content;
use self::queue::{Backlog, Queue};
use crate::DiskOptions;
use crate::key::{self, Key};
use crate::rank::Reason;
use crate::record::{self, Reader};
use crate::tree::Snapshot;

const PAGE: &str = "page";
const CHECKPOINT: &str = "checkpoint";
const LOCK: &str = "lock";
/// A checkpoint's file gives its reason as a place in this list.
const REASONS: [Reason; 5] = [Reason::Along, Reason::Prompt, Reason::Question, Reason::Answer, Reason::Shared];

/// A checkpoint that an earlier run left.
pub(crate) struct Found {
    pub key: Key,
    pub pages: Vec<Key>,
    pub tokens: Vec<u32>,
    pub reason: Reason,
    pub bytes: u64,
}

pub(crate) struct Folder {
    pub budget_bytes: u64,
    pub queue: Queue,
    pub files: Files,
    _lock: File,
}

/// Reads the folder from any thread, with the writes that are still waiting.
#[derive(Clone)]
pub(crate) struct Files {
    path: PathBuf,
    backlog: Backlog,
}

fn file_of(folder: &Path, key: Key, kind: &str) -> PathBuf {
    folder.join(format!("{key}.{kind}"))
}

/// The files that this crate named: each one's key, kind and path.
fn list(folder: &Path) -> Vec<(Key, String, PathBuf)> {
    let describe = |path: PathBuf| {
        let (key, kind) = path.file_name()?.to_str()?.split_once('.')?;
        Some((Key::parse(key)?, kind.to_owned(), path))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|file| describe(file.path())).collect()
}

fn size_of_folder(folder: &Path) -> u64 {
    list(folder).iter().filter_map(|(.., path)| path.metadata().ok()).map(|metadata| metadata.len()).sum()
}

fn changed(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(UNIX_EPOCH)
}

fn delete(path: &Path) {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => warn!("cannot delete {}: {error}", path.display()),
        _ => {}
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    let file = record::private().create(true).open(folder.join(LOCK))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(fs::TryLockError::WouldBlock) => Err(io::Error::other("another process is using it for the same model")),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

/// Whether a later release keeps its conversations there. One page speaks for the thousands beside it.
fn is_newer(folder: &Path) -> bool {
    let (pages, others): (Vec<_>, _) = list(folder).into_iter().partition(|file| file.1 == PAGE);
    others.iter().chain(pages.first()).any(|(.., path)| record::is_newer(path))
}

/// The model's folder, or the first in its place that no later release has taken.
fn own_folder(options: &DiskOptions, mut name: Key) -> PathBuf {
    loop {
        let path = options.folder.join(name.to_string());
        if !is_newer(&path) {
            return path;
        }
        info!("leaving the conversations in {} to the later release that wrote them", path.display());
        name = name.alternative();
    }
}

/// Empties other models' folders, the stalest first, until they take at most half the budget. Returns what is left.
/// A later release's folders are left to its own budget.
fn share_budget(options: &DiskOptions, own: &Path) -> io::Result<u64> {
    let is_other =
        |path: &PathBuf| path != own && path.file_name().and_then(|name| Key::parse(name.to_str()?)).is_some();
    let others = fs::read_dir(&options.folder)?.flatten().map(|folder| folder.path()).filter(is_other);
    let others = others.filter(|path| !is_newer(path));
    let mut others: Vec<_> = others.map(|path| (changed(&path), size_of_folder(&path), path)).collect();
    others.sort();
    let mut taken: u64 = others.iter().map(|other| other.1).sum();
    let budget = options.budget(disk::free_bytes(own)? + size_of_folder(own) + taken);
    for (_, bytes, path) in others {
        if let Some(Ok(_unused)) = (taken > budget / 2).then(|| lock(&path)) {
            info!("making room by deleting another model's conversations in {}", path.display());
            list(&path).iter().for_each(|(.., file)| delete(file));
            taken -= bytes;
        }
    }
    Ok(budget.saturating_sub(taken))
}

impl Folder {
    /// Also returns the checkpoints that have all their pages, oldest first. Every other file is deleted.
    pub fn open(options: &DiskOptions, root: Key) -> io::Result<(Folder, Vec<Found>)> {
        let path = own_folder(options, root);
        record::create_folder(&path)?;
        let lock = lock(&path)?;
        let mut files = list(&path);
        files.sort_by_cached_key(|(.., path)| changed(path));
        let pages: HashSet<Key> = files.iter().filter(|file| file.1 == PAGE).map(|file| file.0).collect();
        let mut found = Vec::new();
        for (key, _, file) in files.iter().filter(|file| file.1 == CHECKPOINT) {
            match read_head(file, *key, root) {
                Ok(head) if head.pages.iter().all(|page| pages.contains(page)) => found.push(head),
                Ok(_) => info!("dropping {}: some of its pages were never written", file.display()),
                Err(error) => warn!("dropping {}: {error}", file.display()),
            }
        }
        let needed: HashSet<&Key> = found.iter().flat_map(|head| head.pages.iter().chain([&head.key])).collect();
        let is_waste = |(key, kind, _): &&(Key, String, _)| !needed.contains(key) || kind.ends_with(record::UNFINISHED);
        files.iter().filter(is_waste).for_each(|(.., file)| delete(file));
        let budget_bytes = share_budget(options, &path)?;
        let queue = Queue::start(path.clone(), options)?;
        let files = Files { path, backlog: queue.backlog() };
        Ok((Folder { budget_bytes, queue, files, _lock: lock }, found))
    }

    /// Waits for what is queued, until the deadline, and says whether all of it was written.
    pub fn close(self, deadline: Instant) -> bool {
        self.queue.drain(deadline)
    }
}

impl Files {
    pub fn read_page(&self, key: Key) -> io::Result<Arc<Vec<u8>>> {
        match self.backlog.get(key) {
            Some(Content::Page(bytes)) => Ok(bytes),
            _ => Reader::open(&file_of(&self.path, key, PAGE), key)?.part().map(Arc::new),
        }
    }

    pub fn read_snapshot(&self, key: Key) -> io::Result<Arc<Snapshot>> {
        if let Some(Content::Checkpoint { snapshot, .. }) = self.backlog.get(key) {
            return Ok(snapshot);
        }
        let mut reader = Reader::open(&file_of(&self.path, key, CHECKPOINT), key)?;
        let (head, tail, bytes) = (reader.part()?, reader.part()?, reader.part()?);
        Ok(Arc::new(Snapshot { checkpoint: Checkpoint { length: head.len() / size_of::<u32>(), bytes }, tail }))
    }
}

/// The first part of a checkpoint's file: its tokens, then a byte for its reason.
pub(crate) fn head(tokens: &[u32], reason: Reason) -> Vec<u8> {
    let mut bytes = key::to_bytes(tokens);
    bytes.push(REASONS.iter().position(|&listed| listed == reason).unwrap_or(0) as u8);
    bytes
}

fn read_head(file: &Path, key: Key, root: Key) -> io::Result<Found> {
    let mut reader = Reader::open(file, key)?;
    let head = reader.part()?;
    let tokens = key::to_tokens(&head);
    let (pages, named) = root.path(&tokens);
    match head.last().and_then(|&reason| REASONS.get(usize::from(reason))) {
        Some(&reason) if named == key => Ok(Found { key, pages, tokens, reason, bytes: reader.left }),
        _ => Err(record::damaged("it was written for another model, device or setting")),
    }
}
