//! One file of a model, and the ways to read it.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use cuesta_system::{PageCache, Uncached, disk};
use memmap2::Mmap;
use parking_lot::{Mutex, RwLock};
use tracing::info;

use crate::copies::RamCopy;
use crate::mapping::Mapping;
use crate::{Error, Problem};

/// Bounds the buffer of a plain read that goes around the page cache.
const PIECE_BYTES: usize = 4 << 20;
/// Pages that tell whether a file which has been written to still holds the same weights.
const SAMPLES: u64 = 64;

#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    /// The file's length when it was opened.
    pub len: u64,
    pub held: RwLock<Vec<RamCopy>>,
    source: ShardSource,
    mapping: Mapping,
    uncached: OnceLock<io::Result<Uncached>>,
    page_cache: OnceLock<Option<PageCache>>,
    original: Mutex<Original>,
}

#[derive(Debug, Default)]
struct Original {
    /// The latest time of change with which the file was known to be the original.
    modified: Option<SystemTime>,
    /// Of its samples, from the first check on.
    hash: Option<u64>,
}

#[derive(Debug)]
enum ShardSource {
    File(File),
    Memory(Mmap),
    /// Only its header is ever read.
    Remote(RemoteFile),
}

/// A file that is not on this machine, and is read in pieces.
pub struct RemoteFile {
    /// Its length.
    pub bytes: u64,
    /// Fills a buffer from an offset.
    pub read_at: Box<ReadAt>,
}

type ReadAt = dyn Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync;

impl std::fmt::Debug for RemoteFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a remote file of {} bytes", self.bytes)
    }
}

impl Shard {
    pub fn open(path: &Path) -> Result<Shard, Problem> {
        // Checked first, as opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(Problem::Foreign("it is a folder, a pipe or a device".into()));
        }
        let file = disk::open_for_threads(path)?;
        let metadata = file.metadata()?;
        let original = Mutex::new(Original { modified: metadata.modified().ok(), hash: None });
        Ok(Shard { original, ..Shard::new(path, metadata.len(), ShardSource::File(file)) })
    }

    pub fn in_memory(name: &Path, bytes: Mmap) -> Shard {
        Shard::new(name, bytes.len() as u64, ShardSource::Memory(bytes))
    }

    pub fn remote(name: &Path, file: RemoteFile) -> Shard {
        Shard::new(name, file.bytes, ShardSource::Remote(file))
    }

    fn new(path: &Path, len: u64, source: ShardSource) -> Shard {
        let (held, mapping, uncached, page_cache, original) = Default::default();
        Shard { path: path.to_owned(), len, held, source, mapping, uncached, page_cache, original }
    }

    pub fn file(&self) -> Option<&File> {
        if let ShardSource::File(file) = &self.source { Some(file) } else { None }
    }

    pub fn modified(&self) -> Option<SystemTime> {
        self.file()?.metadata().and_then(|file| file.modified()).ok()
    }

    /// Maps the file, if this is the first call.
    pub fn bytes(&self, offset: u64, len: usize) -> &[u8] {
        match &self.source {
            ShardSource::File(file) => self.mapping.bytes(file, self.len, offset, len),
            ShardSource::Memory(bytes) => &bytes[offset as usize..][..len],
            ShardSource::Remote(_) => unreachable!("a remote model is dropped once its header is read"),
        }
    }

    pub fn existing_mapping(&self) -> Option<&[u8]> {
        self.mapping.existing()
    }

    pub fn check_intact(&self) -> Result<(), Error> {
        let Some(file) = self.file() else { return Ok(()) };
        let (fault, opened) = (self.mapping.take_fault(file), self.len);
        // The rest of a cut file's last page reads as zeros, with no fault.
        let problem = match (file.metadata().map(|file| (file.len(), file.modified().ok())), fault) {
            (Ok((now, _)), _) if now < opened => {
                Problem::Cut(format!("it has {now} bytes, and had {opened} at the start"))
            }
            (_, Some(fault)) => Problem::Io(fault),
            (Ok((_, modified)), _) if !self.is_original(modified)? => Problem::Overwritten,
            _ => return Ok(()),
        };
        Err(problem.at(&self.path))
    }

    /// A file may be touched, or copied over with the same bytes.
    fn is_original(&self, modified: Option<SystemTime>) -> Result<bool, Error> {
        let mut original = self.original.lock();
        let is_unchanged = modified == original.modified;
        if is_unchanged && original.hash.is_some() {
            return Ok(true);
        }
        let (mut hasher, mut page, mut spare) =
            (DefaultHasher::new(), vec![0; 4096.min(self.len as usize)], Vec::new());
        for index in 0..SAMPLES {
            self.read_for_load((self.len - page.len() as u64) / (SAMPLES - 1) * index, &mut page, &mut spare)?;
            hasher.write(&page);
        }
        let hash = Some(hasher.finish());
        let is_original = is_unchanged || hash == original.hash;
        if is_original {
            *original = Original { modified, hash };
        }
        Ok(is_original)
    }

    pub fn uncached(&self) -> &io::Result<Uncached> {
        let refused = |error: &io::Error| {
            info!("{} is read through the page cache, as unbuffered reads fail: {error}", self.path.display());
        };
        self.uncached
            .get_or_init(|| Uncached::open(self.file().ok_or(io::ErrorKind::Unsupported)?).inspect_err(refused))
    }

    /// Whether reading around the page cache works, and is as fast as the disk.
    pub fn favours_uncached(&self) -> bool {
        !(cfg!(windows) && self.existing_mapping().is_some()) && self.uncached().is_ok()
    }

    fn page_cache(&self) -> Option<&PageCache> {
        let unknown = |error: &io::Error| {
            if cfg!(target_os = "linux") {
                info!(
                    "cached pages of {} are not reused, as the system does not list them: {error}",
                    self.path.display()
                );
            }
        };
        self.page_cache.get_or_init(|| PageCache::of(self.file()?).inspect_err(unknown).ok()).as_ref()
    }

    pub fn is_in_ram(&self) -> bool {
        self.file().is_none() || self.page_cache().is_some_and(PageCache::is_whole)
    }

    /// Fills `out` if that needs no disk.
    pub fn read_if_cached(&self, offset: u64, out: &mut [u8]) -> bool {
        match &self.source {
            ShardSource::File(_) => self.page_cache().is_some_and(|cache| cache.read(offset, out)),
            ShardSource::Memory(_) | ShardSource::Remote(_) => self.read_buffered(offset, out).is_ok(),
        }
    }

    /// A plain read. On Windows it is unbuffered, since the cache manager would itself keep a mapping of the file.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        if !(cfg!(windows) && self.file().is_some() && self.favours_uncached()) {
            return self.read_buffered(offset, out);
        }
        let (mut pieces, mut spare) = ((offset..).step_by(PIECE_BYTES).zip(out.chunks_mut(PIECE_BYTES)), Vec::new());
        pieces.try_for_each(|(offset, piece)| self.read_uncached(offset, piece, &mut spare))
    }

    pub fn read_buffered(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        let read = match &self.source {
            ShardSource::File(file) => disk::read_at(file, offset, out),
            ShardSource::Memory(bytes) => {
                io::Read::read_exact(&mut bytes.get(offset as usize..).unwrap_or_default(), out)
            }
            ShardSource::Remote(file) => (file.read_at)(offset, out),
        };
        read.map_err(|error| self.read_error(offset + out.len() as u64, error))
    }

    pub fn read_uncached(&self, offset: u64, out: &mut [u8], spare: &mut Vec<u8>) -> Result<(), Error> {
        if !self.is_in_ram()
            && let Ok(uncached) = self.uncached()
        {
            return uncached
                .read_at(offset, out, spare)
                .map_err(|error| self.read_error(offset + out.len() as u64, error));
        }
        self.read_buffered(offset, out)
    }

    pub fn read_for_load(&self, offset: u64, out: &mut [u8], spare: &mut Vec<u8>) -> Result<(), Error> {
        if self.read_if_cached(offset, out) { Ok(()) } else { self.read_uncached(offset, out, spare) }
    }

    fn read_error(&self, end: u64, error: io::Error) -> Error {
        let problem = match error.kind() {
            io::ErrorKind::UnexpectedEof => Problem::Cut(format!("it ends before byte {end}")),
            _ => Problem::Io(error),
        };
        problem.at(&self.path)
    }
}
