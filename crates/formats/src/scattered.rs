//! Many reads at once, and the table of a model whose rows are read from all over it.

use std::sync::{LazyLock, Mutex};

use memmap2::MmapMut;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tracing::warn;

use crate::{Error, Gguf, Problem};

/// Reads in flight. A flash disk needs about this many to reach its speed, whatever the number of cores.
const READERS: usize = 16;
const COPY_BYTES: usize = 8 << 20;

/// The threads that read beside the caller. They are kept, since starting one takes longer than a small read.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().num_threads(READERS - 1).thread_name(|_| "reader".into()).build();
    pool.inspect_err(|error| warn!("files are read one piece at a time, as no threads start: {error}")).ok()
});

/// Bytes of a shard, and where they go.
#[derive(Debug)]
pub struct Read<'a> {
    /// Which file, from 0.
    pub shard: usize,
    /// Bytes from the start of that file.
    pub offset: u64,
    /// Filled whole.
    pub out: &'a mut [u8],
}

/// How the rows of a model's n-gram table are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TableIo {
    /// From the page cache where it has them, and otherwise around it.
    #[default]
    Auto,
    /// Through the page cache.
    Mmap,
    /// Around the page cache.
    Direct,
    /// From a copy in RAM.
    Ram,
}

#[derive(Debug)]
pub(crate) struct Table {
    io: TableIo,
    /// Each part's shard, offset and bytes.
    copies: Vec<(usize, u64, MmapMut)>,
}

impl Default for Table {
    fn default() -> Table {
        Table { io: TableIo::Mmap, copies: Vec::new() }
    }
}

impl Gguf {
    /// Makes the reads several at a time, around the page cache where [`Gguf::check_uncached`] passes.
    pub fn read_uncached(&self, reads: Vec<Read<'_>>) -> Result<(), Error> {
        self.read_all(reads, &|_| {})
    }

    fn read_all(&self, reads: Vec<Read<'_>>, progress: &(dyn Fn(u64) + Sync)) -> Result<(), Error> {
        let readers = reads.len().min(READERS);
        let shared = Mutex::new((reads.into_iter(), Ok(())));
        let lock = || shared.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let work = || {
            let mut spare = Vec::new();
            loop {
                let mut guard = lock();
                let Some(read) = guard.1.is_ok().then(|| guard.0.next()).flatten() else { return };
                drop(guard);
                let bytes = read.out.len() as u64;
                match self.read_one_uncached(read, &mut spare) {
                    Ok(()) => progress(bytes),
                    Err(error) => lock().1 = Err(error),
                }
            }
        };
        match (readers > 1).then(|| HELPERS.as_ref()).flatten() {
            Some(helpers) => helpers.in_place_scope(|scope| {
                (1..readers).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            None => work(),
        }
        std::mem::replace(&mut lock().1, Ok(()))
    }

    /// Sets how the table in `parts` (shard, offset, bytes) is read. `progress` hears of the bytes copied to RAM.
    pub fn with_table(
        &self,
        io: TableIo,
        parts: &[(usize, u64, usize)],
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Gguf, Error> {
        let mut copies = Vec::new();
        for &(shard, start, bytes) in parts.iter().filter(|_| io == TableIo::Ram) {
            let mut copy = MmapMut::map_anon(bytes).map_err(|error| Problem::Io(error).at(&self.paths()[shard]))?;
            let pieces = (start..).step_by(COPY_BYTES).zip(copy.chunks_mut(COPY_BYTES));
            self.read_all(pieces.map(|(offset, out)| Read { shard, offset, out }).collect(), progress)?;
            copies.push((shard, start, copy));
        }
        Ok(self.sharing(Table { io, copies }))
    }

    /// As [`Gguf::with_table`] set it.
    pub fn table_io(&self) -> TableIo {
        self.table().io
    }

    /// Takes rows from the table's copy in RAM, and reads those that it lacks around the page cache.
    pub fn read_table_rows(&self, mut rows: Vec<Read<'_>>) -> Result<(), Error> {
        rows.retain_mut(|row| {
            let mut copies = self.table().copies.iter().filter(|(shard, ..)| *shard == row.shard);
            let held = copies.find_map(|(_, start, copy)| {
                copy.get(row.offset.checked_sub(*start)? as usize..)?.get(..row.out.len())
            });
            held.map(|bytes| row.out.copy_from_slice(bytes)).is_none()
        });
        if rows.is_empty() { Ok(()) } else { self.read_uncached(rows) }
    }
}
