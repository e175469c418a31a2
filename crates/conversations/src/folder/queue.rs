//! The thread that writes and deletes a folder's files, in the order asked.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cuesta_formats::disk;
use tracing::warn;

use super::{CHECKPOINT, PAGE, delete, file_of};
use crate::DiskOptions;
use crate::key::Key;
use crate::record::Writer;
use crate::tree::Snapshot;

/// How long a congested queue may go without finishing a file.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long nothing is written after a failure.
const PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) enum Content {
    Page(Arc<Vec<u8>>),
    Checkpoint { head: Vec<u8>, snapshot: Arc<Snapshot> },
}

impl Content {
    fn parts(&self) -> (&'static str, Vec<&[u8]>) {
        match self {
            Self::Page(bytes) => (PAGE, vec![bytes]),
            Self::Checkpoint { head, snapshot } => (CHECKPOINT, vec![head, &snapshot.tail, &snapshot.checkpoint.bytes]),
        }
    }

    fn bytes(&self) -> usize {
        self.parts().1.iter().map(|part| part.len()).sum()
    }
}

#[derive(Default)]
struct State {
    /// No content means a deletion. A task stays here until it is done, so that it can be read meanwhile.
    tasks: VecDeque<(Key, Option<Content>)>,
    bytes: usize,
    /// More than this is congestion.
    most_bytes: usize,
    /// When the first task became the first.
    advanced_at: Option<Instant>,
    failed: Vec<Key>,
    failed_at: Option<Instant>,
    closed: bool,
}

impl State {
    fn is_paused(&self) -> bool {
        self.failed_at.is_some_and(|time| time.elapsed() < PAUSE)
    }

    fn pause(&mut self, why: &str) {
        if !self.is_paused() {
            warn!("conversations are not saved to disk for the next {} s: {why}", PAUSE.as_secs());
            self.failed_at = Some(Instant::now());
        }
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, most: Duration, busy: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_timeout_while(self.lock(), most, busy).unwrap_or_else(PoisonError::into_inner).0
    }
}

/// The writes that have not been done yet, for any thread to read from.
#[derive(Clone)]
pub(super) struct Backlog(Arc<Shared>);

impl Backlog {
    pub fn get(&self, key: Key) -> Option<Content> {
        self.0.lock().tasks.iter().rfind(|task| task.0 == key)?.1.clone()
    }
}

/// Dropping it abandons what is still waiting.
pub(crate) struct Queue(Arc<Shared>);

impl Queue {
    pub fn start(folder: PathBuf, options: &DiskOptions) -> io::Result<Queue> {
        let (shared, reserve_bytes) = (Arc::new(Shared::default()), options.reserve_bytes);
        shared.lock().most_bytes = options.backlog_bytes;
        let queue = Queue(shared.clone());
        std::thread::Builder::new()
            .name("conversations".into())
            .spawn(move || work(&shared, &folder, reserve_bytes))?;
        Ok(queue)
    }

    /// Says whether the write was queued. It may still fail. This never waits, as the content is in RAM either way.
    pub fn write(&self, key: Key, content: Content) -> bool {
        let mut state = self.0.lock();
        if state.is_paused() {
            return false;
        }
        state.bytes += content.bytes();
        state.advanced_at.get_or_insert_with(Instant::now);
        state.tasks.push_back((key, Some(content)));
        self.0.changed.notify_all();
        true
    }

    /// Whether to wait before copying more into RAM. A disk that stands still is given up instead.
    pub fn is_congested(&self) -> bool {
        let mut state = self.0.lock();
        if state.bytes > state.most_bytes && state.advanced_at.is_some_and(|time| time.elapsed() > PATIENCE) {
            state.pause("the disk is too slow");
        }
        state.bytes > state.most_bytes && !state.is_paused()
    }

    pub fn delete(&self, keys: Vec<Key>) {
        self.0.lock().tasks.extend(keys.into_iter().map(|key| (key, None)));
        self.0.changed.notify_all();
    }

    pub fn is_paused(&self) -> bool {
        self.0.lock().is_paused()
    }

    pub(super) fn backlog(&self) -> Backlog {
        Backlog(self.0.clone())
    }

    /// The writes that failed since the last call.
    pub fn take_failed(&self) -> Vec<Key> {
        std::mem::take(&mut self.0.lock().failed)
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        let most = deadline.saturating_duration_since(Instant::now());
        self.0.wait_while(most, |state| !state.tasks.is_empty()).tasks.is_empty()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.changed.notify_all();
    }
}

fn work(shared: &Shared, folder: &Path, reserve_bytes: u64) {
    loop {
        let state = shared.wait_while(PAUSE, |state| state.tasks.is_empty() && !state.closed);
        if state.closed {
            return;
        }
        let Some((key, content)) = state.tasks.front().cloned() else { continue };
        drop(state);
        let written = match &content {
            Some(content) => write(folder, key, content, reserve_bytes),
            None => {
                [PAGE, CHECKPOINT].iter().for_each(|kind| delete(&file_of(folder, key, kind)));
                Ok(())
            }
        };
        let mut state = shared.lock();
        state.tasks.pop_front();
        state.advanced_at = (!state.tasks.is_empty()).then(Instant::now);
        state.bytes -= content.map_or(0, |content| content.bytes());
        if let Err(error) = written {
            state.failed.push(key);
            state.pause(&format!("cannot write in {}: {error}", folder.display()));
        }
        shared.changed.notify_all();
    }
}

/// There is no `fsync`: a file that a power cut tears fails its checksum, and costs a read.
fn write(folder: &Path, key: Key, content: &Content, reserve_bytes: u64) -> io::Result<()> {
    // Users empty their cache folders while programs run.
    crate::record::create_folder(folder)?;
    if disk::free_bytes(folder)?.saturating_sub(reserve_bytes) < content.bytes() as u64 {
        return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is nearly full"));
    }
    let (kind, parts) = content.parts();
    let mut writer = Writer::create(&file_of(folder, key, kind), key)?;
    parts.into_iter().try_for_each(|part| writer.part(part))?;
    writer.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_stands_still_holds_up_no_write_and_is_given_up() {
        // No thread serves this queue.
        let queue = Queue(Arc::default());
        queue.0.lock().most_bytes = 500;
        let page = Content::Page(Arc::new(vec![0; 100]));
        for index in 0..6 {
            assert!(!queue.is_congested() && queue.write(Key(index), page.clone()));
        }
        assert!(queue.backlog().get(Key(3)).is_some() && !queue.drain(Instant::now()));
        queue.0.lock().advanced_at = Some(Instant::now() + PAUSE);
        assert!(queue.is_congested() && queue.write(Key(0), page.clone()));
        queue.0.lock().advanced_at = Some(Instant::now() - 2 * PATIENCE);
        assert!(!queue.is_congested() && !queue.write(Key(0), page));
    }
}
