//! Keeps the tree within its budgets, by moving what [`rank`](crate::rank) values least from RAM to disk, or out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuesta_model::{Backend, PAGE_TOKENS, StateLayout, StepError};
use tracing::{info, warn};

use crate::CacheOptions;
use crate::folder::{self, Content, Fetch, Folder, Found};
use crate::key::Key;
use crate::marks::Spacing;
use crate::rank::{Occasion, Rank, Reason};
use crate::spare::Spare;
use crate::tree::{Entry, Match, Page, Snapshot, Tree, page_range};

/// Bounds the cost of a look-up where checkpoints are small.
const MOST_ENTRIES: usize = 512;
/// What a file takes on disk besides its state: its header, and the rest of its last block.
const FILE_OVERHEAD: u64 = 4096;

/// How long to leave a congested disk alone before looking again.
pub const DISK_PAUSE: Duration = Duration::from_millis(5);

/// Asked before each copy of a long move. After a no, the move returns `false`, and the same call takes it up again.
pub type GoOn<'a> = &'a dyn Fn() -> bool;

/// What the cache holds, besides the live sequences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub checkpoints: usize,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
    /// All that has been sent to disk since the start, less the lists of tokens.
    pub written_bytes: u64,
    /// What all models have written to the folder since midnight UTC, across restarts.
    pub written_today_bytes: u64,
    /// The cap on that. Zero without a disk.
    pub daily_write_limit_bytes: u64,
}

pub(crate) struct Store {
    pub tree: Tree,
    root: Key,
    /// Of saved slots. They cannot be made again by themselves, so they also open with a copy of the model.
    pub slot_key: Key,
    pub layout: StateLayout,
    /// Counts requests.
    pub now: u64,
    /// The checkpoint that is about to be loaded, which nothing may push out.
    pub wanted: Option<Key>,
    /// Whether there is a place for a conversation that loses its sequence.
    pub keeps_idle: bool,
    pub spare: Spare,
    spacing: Spacing,
    ram_budget: u64,
    /// Checkpoints that pages do not push out of RAM.
    least_in_ram: usize,
    folder: Option<Folder>,
    written_bytes: u64,
}

fn file_bytes(entry: &Entry) -> u64 {
    entry.bytes + size_of_val(&entry.tokens[..]) as u64 + FILE_OVERHEAD
}

impl Store {
    pub fn new(options: &CacheOptions, layout: StateLayout, spacing: Spacing) -> Store {
        let root = Key::root(options.model.of_files, layout.identity);
        let open = |disk| {
            Folder::open(disk, root)
                .inspect_err(|error| warn!("conversations are not kept in {}: {error}", disk.folder.display()))
                .ok()
        };
        let (folder, found) = options.disk.as_ref().and_then(open).unzip();
        let entry_bytes = (layout.checkpoint_bytes + layout.page_bytes) as u64;
        let ram_budget = entry_bytes.saturating_mul(options.checkpoints as u64).saturating_add(options.ram_bytes);
        let keeps_idle = options.ram_bytes > 0 || folder.is_some();
        let mut store = Store {
            tree: Tree::default(),
            root,
            slot_key: Key::root(options.model.of_contents, layout.identity),
            layout,
            now: 0,
            wanted: None,
            keeps_idle,
            spare: Spare::new(layout.checkpoint_bytes),
            spacing,
            ram_budget,
            least_in_ram: options.checkpoints,
            folder,
            written_bytes: 0,
        };
        for Found { key, pages, tokens, reason, bytes } in found.into_iter().flatten() {
            store.now += 1;
            let entry =
                Entry { tokens, pages, reason, used: store.now, bytes, in_ram: None, on_disk: true, parent: None };
            store.tree.insert(key, entry);
        }
        store.tree.pages.values_mut().for_each(|page| page.on_disk = true);
        store.make_disk_room(None, f64::INFINITY);
        if keeps_idle {
            let (disk_budget, Usage { checkpoints, .. }) = (store.disk_budget(), store.usage());
            let (ram, disk) = (ram_budget >> 20, disk_budget >> 20);
            info!("conversations: up to {ram} MiB in RAM and {disk} MiB on disk; {checkpoints} checkpoints found");
        }
        store
    }

    pub fn has_disk(&self) -> bool {
        self.folder.is_some()
    }

    /// Whether so much waits for the disk that nothing more should be copied into RAM yet.
    pub fn is_congested(&self) -> bool {
        self.folder.as_ref().is_some_and(|folder| folder.queue.is_congested())
    }

    /// The checkpoint that gives the most of `tokens`, and how many.
    pub fn best(&self, tokens: &[u32]) -> Option<(Key, usize)> {
        let usable = |found: &Match| found.shared > 0 && (found.shared == found.length || !self.layout.recurrent);
        let usable = self.tree.matches(tokens).into_iter().filter(usable);
        let best = usable.max_by_key(|found| (found.shared, self.tree.entries[&found.key].used))?;
        Some((best.key, best.shared))
    }

    fn disk_budget(&self) -> u64 {
        self.folder.as_ref().map_or(0, |folder| folder.budget_bytes)
    }

    fn page_file_bytes(&self) -> u64 {
        self.layout.page_bytes as u64 + FILE_OVERHEAD
    }

    pub fn usage(&self) -> Usage {
        let mut usage =
            Usage { checkpoints: self.tree.entries.len(), written_bytes: self.written_bytes, ..Usage::default() };
        for entry in self.tree.entries.values() {
            usage.ram_bytes += if entry.in_ram.is_some() { entry.bytes } else { 0 };
            usage.disk_bytes += if entry.on_disk { file_bytes(entry) } else { 0 };
        }
        for page in self.tree.pages.values() {
            usage.ram_bytes += page.in_ram.as_ref().map_or(0, |bytes| bytes.len() as u64);
            usage.disk_bytes += if page.on_disk { self.page_file_bytes() } else { 0 };
        }
        usage
    }

    /// Adds a checkpoint at the first `length` tokens of a sequence, whose full pages stay where they are.
    pub fn add(
        &mut self,
        backend: &mut dyn Backend,
        sequence: usize,
        checkpoint: cuesta_model::Checkpoint,
        reason: Reason,
        used: u64,
    ) -> Result<Key, StepError> {
        let length = checkpoint.length;
        let tokens = backend.tokens(sequence)[..length].to_vec();
        let (pages, key) = self.root.path(&tokens);
        if let Some(entry) = self.tree.entries.get_mut(&key) {
            entry.used = used.max(entry.used);
            return Ok(key);
        }
        let range = page_range(pages.len(), length);
        let tail = if range.is_empty() { Vec::new() } else { backend.export(sequence, range)? };
        let bytes = (checkpoint.bytes.len() + tail.len()) as u64;
        let in_ram = Some(Arc::new(Snapshot { checkpoint, tail }));
        let entry = Entry { tokens, pages: pages.clone(), reason, used, bytes, in_ram, on_disk: false, parent: None };
        self.tree.insert(key, entry);
        pages.into_iter().for_each(|page| self.hold(page, sequence));
        self.trim();
        Ok(key)
    }

    /// Notes that a live sequence holds a page.
    pub fn hold(&mut self, key: Key, sequence: usize) {
        self.tree.pages.entry(key).and_modify(|page| page.holder = page.holder.or(Some(sequence)));
    }

    /// Notes that a prompt starts from a checkpoint. It is shared if another prompt has gone on from there.
    pub fn note_start(&mut self, key: Key) {
        let goes_on = |entry: &Entry| entry.parent == Some(key) && entry.reason != Reason::Answer;
        if self.layout.recurrent && self.tree.entries.values().any(goes_on) {
            self.tree.entries.entry(key).and_modify(|entry| entry.reason = Reason::Shared);
        }
    }

    pub fn remove(&mut self, key: Key) {
        let files = self.tree.remove(key);
        if let Some(folder) = &self.folder {
            folder.queue.delete(files);
        }
    }

    /// The pages that a sequence gives up if it is cut to `keep` tokens, in order.
    fn leaving(&self, sequence: usize, keep: usize) -> Vec<(usize, Key)> {
        let leaves = |(_, page): &(_, &Page)| page.holder == Some(sequence) && page.index >= keep / PAGE_TOKENS;
        let mut leaving: Vec<_> = self.tree.pages.iter().filter(leaves).map(|(&key, page)| (page.index, key)).collect();
        leaving.sort_unstable();
        leaving
    }

    /// Lets a sequence be cut to `keep` tokens, by copying out the pages that only it holds. Says whether that is done.
    pub fn vacate(
        &mut self,
        backend: &mut dyn Backend,
        sequence: usize,
        keep: usize,
        go_on: GoOn<'_>,
    ) -> Result<bool, StepError> {
        for (index, key) in self.leaving(sequence, keep) {
            let only_here = self.tree.pages.get(&key).is_some_and(|page| page.in_ram.is_none() && !page.on_disk);
            let mut copy = None;
            if only_here && self.keeps_idle {
                if !go_on() || self.is_congested() {
                    return Ok(false);
                }
                copy = unless_refused(backend.export(sequence, page_range(index, usize::MAX)))?.map(Arc::new);
            }
            let grew = copy.is_some();
            self.tree.pages.entry(key).and_modify(|page| {
                page.holder = None;
                page.in_ram = page.in_ram.take().or(copy);
            });
            self.drop_if_lost(key);
            if grew {
                self.trim();
            }
        }
        Ok(true)
    }

    /// Lets a sequence be emptied at once. The pages that only it holds are lost.
    pub fn abandon(&mut self, sequence: usize) {
        for (_, key) in self.leaving(sequence, 0) {
            self.tree.pages.entry(key).and_modify(|page| page.holder = None);
            self.drop_if_lost(key);
        }
    }

    /// `None` if it is lost, and then so is every checkpoint that needs it.
    pub fn page(&mut self, backend: &mut dyn Backend, key: Key) -> Result<Option<Arc<Vec<u8>>>, StepError> {
        let Some(page) = self.tree.pages.get(&key) else { return Ok(None) };
        match (&page.in_ram, page.holder, &self.folder) {
            (Some(bytes), ..) => Ok(Some(bytes.clone())),
            (_, Some(sequence), _) => {
                Ok(unless_refused(backend.export(sequence, page_range(page.index, usize::MAX)))?.map(Arc::new))
            }
            (.., Some(folder)) => Ok(folder.files.read_page(key).inspect_err(|error| self.unreadable(key, error)).ok()),
            _ => Ok(None),
        }
    }

    pub fn snapshot(&mut self, key: Key) -> Option<Arc<Snapshot>> {
        if let Some(snapshot) = &self.tree.entries.get(&key)?.in_ram {
            return Some(snapshot.clone());
        }
        self.folder.as_ref()?.files.read_snapshot(key).inspect_err(|error| self.unreadable(key, error)).ok()
    }

    /// Starts reading those of the pages that only the disk has.
    pub fn fetch_pages(&self, pages: &[Key]) -> Option<Fetch<Arc<Vec<u8>>>> {
        let only_on_disk = |key: &Key| self.tree.pages[key].in_ram.is_none() && self.tree.pages[key].holder.is_none();
        let files = self.folder.as_ref()?.files.clone();
        Fetch::start(pages.iter().copied().filter(only_on_disk).collect(), move |key| files.read_page(key))
    }

    /// The same for a checkpoint's own file.
    pub fn fetch_snapshot(&self, key: Key) -> Option<Fetch<Arc<Snapshot>>> {
        let files = self.folder.as_ref().filter(|_| self.tree.entries[&key].in_ram.is_none())?.files.clone();
        Fetch::start(vec![key], move |key| files.read_snapshot(key))
    }

    pub fn unreadable(&mut self, key: Key, error: &std::io::Error) {
        warn!("the cache file {key} is dropped, and its tokens will be read again: {error}");
        self.folder.iter().for_each(|folder| folder.queue.delete(vec![key]));
        self.lose_file(key);
    }

    fn lose_file(&mut self, key: Key) {
        self.tree.pages.entry(key).and_modify(|page| page.on_disk = false);
        self.tree.entries.entry(key).and_modify(|entry| entry.on_disk = false);
        self.drop_if_lost(key);
    }

    fn drop_if_lost(&mut self, key: Key) {
        if self.tree.pages.get(&key).is_some_and(|page| page.in_ram.is_none() && page.holder.is_none() && !page.on_disk)
        {
            self.tree.users_of(key).into_iter().for_each(|user| self.remove(user));
        }
        if self.tree.entries.get(&key).is_some_and(|entry| entry.in_ram.is_none() && !entry.on_disk) {
            self.remove(key);
        }
    }

    pub fn note_failed_writes(&mut self) {
        let failed = self.folder.as_ref().map(|folder| folder.queue.take_failed());
        failed.into_iter().flatten().for_each(|key| self.lose_file(key));
    }

    /// Brings RAM back within its budget.
    pub fn trim(&mut self) {
        while self.tree.entries.len() > MOST_ENTRIES {
            let least = self.tree.ranked(self.now).into_iter().find(|&(key, _)| Some(key) != self.wanted);
            least.into_iter().for_each(|(key, _)| self.remove(key));
        }
        while self.usage().ram_bytes > self.ram_budget {
            self.note_failed_writes();
            let copies = self.tree.pages.values_mut().filter(|page| page.on_disk || page.holder.is_some());
            if copies.filter_map(|page| page.in_ram.take()).count() == 0 && !self.evict() {
                break;
            }
        }
    }

    /// Takes the least worth out of RAM, and says whether there was any.
    fn evict(&mut self) -> bool {
        let in_ram: Vec<_> = self.tree.pages.iter().filter(|(_, page)| page.in_ram.is_some()).collect();
        // A page is written once and a checkpoint is soon outdated, so the last few checkpoints stay and pages go.
        let checkpoints = self.tree.entries.values().filter(|entry| entry.in_ram.is_some()).count();
        let only_pages = checkpoints <= self.least_in_ram;
        let takes_ram = |&(key, _): &(Key, Rank)| {
            let entry = &self.tree.entries[&key];
            let has_pages = || in_ram.iter().any(|&(&key, page)| entry.has_page(key, page));
            Some(key) != self.wanted && ((entry.in_ram.is_some() && !only_pages) || has_pages())
        };
        let Some((key, rank)) = self.tree.ranked(self.now).into_iter().find(takes_ram) else { return false };
        if only_pages && self.make_disk_room(Some(key), rank.worth) && self.write_pages(key) {
            return true;
        }
        let deserves = self.tree.entries[&key].on_disk || rank.deserves_disk(Occasion::Eviction, self.spacing);
        if deserves && self.make_disk_room(Some(key), rank.worth) && self.write_from_ram(key) {
            self.tree.entries.entry(key).and_modify(|entry| entry.in_ram = None);
            return true;
        }
        if deserves && rank.behind == 0 && self.keeps_idle {
            let tokens = self.tree.entries[&key].tokens.len();
            info!("forgetting a conversation of {tokens} tokens, as neither RAM nor disk has room for it");
        }
        self.remove(key);
        true
    }

    /// Drops checkpoints of less worth until all of `key` fits on disk, and says whether it does.
    fn make_disk_room(&mut self, key: Option<Key>, worth: f64) -> bool {
        if self.folder.as_ref().is_none_or(|folder| folder.queue.is_paused()) {
            return false;
        }
        let mut needed = 0;
        if let Some(entry) = key.and_then(|key| self.tree.entries.get(&key)) {
            if file_bytes(entry) + entry.pages.len() as u64 * self.page_file_bytes() > self.disk_budget() {
                return false;
            }
            let absent = entry.pages.iter().filter(|page| !self.tree.pages[page].on_disk).count() as u64;
            needed = absent * self.page_file_bytes() + if entry.on_disk { 0 } else { file_bytes(entry) };
        }
        while self.usage().disk_bytes + needed > self.disk_budget() {
            let may_go = |&(other, rank): &(Key, Rank)| {
                let entry = &self.tree.entries[&other];
                let takes_disk = || entry.on_disk || entry.pages.iter().any(|page| self.tree.pages[page].on_disk);
                rank.worth < worth && ![key, self.wanted].contains(&Some(other)) && takes_disk()
            };
            let Some((least, _)) = self.tree.ranked(self.now).into_iter().find(may_go) else { return false };
            self.remove(least);
        }
        true
    }

    fn write(&mut self, key: Key, content: Content) -> bool {
        let bytes = self.tree.entries.get(&key).map_or(self.layout.page_bytes as u64, |entry| entry.bytes);
        let queued = self.folder.as_ref().is_some_and(|folder| folder.queue.write(key, content));
        self.written_bytes += if queued { bytes } else { 0 };
        self.tree.pages.entry(key).and_modify(|page| page.on_disk = queued);
        self.tree.entries.entry(key).and_modify(|entry| entry.on_disk = queued);
        queued
    }

    /// Writes those of a checkpoint's pages that only RAM holds.
    fn write_pages(&mut self, key: Key) -> bool {
        let pages = self.tree.entries[&key].pages.iter().map(|key| (*key, &self.tree.pages[key]));
        let unwritten =
            pages.filter(|(_, page)| !page.on_disk).filter_map(|(key, page)| Some((key, page.in_ram.clone()?)));
        unwritten.collect::<Vec<_>>().into_iter().all(|(key, bytes)| self.write(key, Content::Page(bytes)))
    }

    /// Writes those pages, then the checkpoint.
    fn write_from_ram(&mut self, key: Key) -> bool {
        let entry = &self.tree.entries[&key];
        let unwritten = entry.in_ram.clone().filter(|_| !entry.on_disk);
        let file =
            unwritten.map(|snapshot| Content::Checkpoint { head: folder::head(&entry.tokens, entry.reason), snapshot });
        self.write_pages(key) && file.is_none_or(|content| self.write(key, content))
    }

    /// Writes what a restart should find, the most worth first. Says whether that is done.
    pub fn save(&mut self, backend: &mut dyn Backend, occasion: Occasion, go_on: GoOn<'_>) -> Result<bool, StepError> {
        let mut tried = HashSet::new();
        while self.folder.is_some() {
            self.note_failed_writes();
            let absent = |entry: &Entry| -> Vec<Key> {
                entry.pages.iter().copied().filter(|page| !self.tree.pages[page].on_disk).collect()
            };
            let is_due = |&(key, rank): &(Key, Rank)| match &self.tree.entries[&key] {
                _ if tried.contains(&key) => false,
                entry if entry.on_disk => !absent(entry).is_empty(),
                _ => rank.deserves_disk(occasion, self.spacing),
            };
            let Some((key, rank)) = self.tree.ranked(self.now).into_iter().rfind(is_due) else { break };
            let pages = absent(&self.tree.entries[&key]);
            tried.insert(key);
            if !self.make_disk_room(Some(key), rank.worth) {
                continue;
            }
            for page in pages {
                if !go_on() || self.is_congested() {
                    return Ok(false);
                }
                if !self.page(backend, page)?.is_some_and(|bytes| self.write(page, Content::Page(bytes))) {
                    return Ok(true);
                }
            }
            self.write_from_ram(key);
        }
        Ok(true)
    }

    /// Writes every conversation, as far as the deadline allows.
    pub fn close(mut self, backend: &mut dyn Backend, deadline: Instant) -> Result<(), StepError> {
        let in_time = || Instant::now() < deadline;
        while !self.save(backend, Occasion::Exit, &in_time)? && in_time() {
            std::thread::sleep(DISK_PAUSE);
        }
        if self.folder.is_some_and(|folder| !folder.close(deadline) || !in_time()) {
            warn!("the disk was too slow to save every conversation; the rest will be read again");
        }
        Ok(())
    }
}

/// A refusal costs a read later. Only a failed device is an error.
pub(crate) fn unless_refused<T>(result: Result<T, StepError>) -> Result<Option<T>, StepError> {
    match result {
        Err(StepError::Refused(reason) | StepError::Unavailable(reason)) => {
            warn!("some tokens will be read again: {reason}");
            Ok(None)
        }
        other => other.map(Some),
    }
}
