//! Opens a GGUF model in place, with all its shards.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::MmapMut;

use crate::header::tensor_bytes;
use crate::parse::{Parsed, parse};
use crate::scattered::Read;
use crate::shard::{RemoteFile, Shard};
use crate::table::RowTable;
use crate::{Error, Format, Header, Metadata, MetadataError, Problem, ShardName, TensorInfo, quoted};

/// A model's files, open for reading. Every tensor of the header lies inside its file.
#[derive(Debug)]
pub struct Gguf {
    header: Header,
    paths: Vec<PathBuf>,
    pub(crate) shards: Vec<Arc<Shard>>,
    pub(crate) table: Arc<RowTable>,
}

/// A shard's account of the set that it belongs to.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    index: usize,
    count: usize,
    tensors: Option<usize>,
}

impl Gguf {
    /// Opens a single file, or the whole set that `any_shard` belongs to.
    pub fn open(any_shard: &Path) -> Result<Gguf, Error> {
        Gguf::open_by(any_shard, &Shard::open)
    }

    /// The header of a model that is not on this machine, with the checks of [`Gguf::open`].
    pub fn remote_header(any_shard: &Path, open: impl Fn(&Path) -> io::Result<RemoteFile>) -> Result<Header, Error> {
        Ok(Gguf::open_by(any_shard, &|path| Ok(Shard::remote(path, open(path)?)))?.header)
    }

    fn open_by(any_shard: &Path, open: &OpenShard<'_>) -> Result<Gguf, Error> {
        let (shard, parsed, split) = open_shard(any_shard, open)?;
        let paths = shard_paths(any_shard, split).map_err(|problem| problem.at(any_shard))?;
        let mut given = Some((shard, parsed, split));
        let (mut metadata, mut tensors, mut shards) = (Metadata::new(), Vec::new(), Vec::new());
        for (index, path) in paths.iter().enumerate() {
            let (shard, parsed, found) = match given.take_if(|_| index == split.index) {
                Some(given) => given,
                None => open_shard(path, open).map_err(|error| {
                    // Only the first shard names the architecture.
                    explain_absence(error.problem.or_architecture(&metadata).at(path), index, split.count)
                })?,
            };
            check_membership(found, Split { index, ..split }).map_err(|problem| problem.at(path))?;
            if index == 0 {
                metadata = parsed.metadata;
            }
            tensors.extend(parsed.tensors.into_iter().map(|tensor| TensorInfo { shard: index, ..tensor }));
            shards.push(Arc::new(shard));
        }
        check_tensor_set(&tensors, split, &paths)?;
        Ok(Gguf { header: Header::new(metadata, tensors), paths, shards, table: Arc::default() })
    }

    /// A small model with no file. `fill` writes the data of each tensor, which is given as name, shape and format.
    pub fn in_memory(
        metadata: Metadata,
        described: Vec<(String, Vec<u64>, Format)>,
        fill: impl Fn(&TensorInfo, &mut [u8]),
    ) -> Result<Gguf, Error> {
        let path = PathBuf::from("a model in memory");
        let make = || {
            let (mut tensors, mut end) = (Vec::new(), 0);
            for (name, shape, format) in described {
                let bytes = tensor_bytes(&name, &shape, format).map_err(Problem::Unwritable)?;
                tensors.push(TensorInfo { name, shape, format, shard: 0, offset: end, bytes });
                end += bytes.next_multiple_of(32);
            }
            let mut map = MmapMut::map_anon(end as usize)?;
            tensors.iter().for_each(|tensor| fill(tensor, &mut map[tensor.offset as usize..][..tensor.bytes as usize]));
            Ok((Header::new(metadata, tensors), vec![Arc::new(Shard::in_memory(&path, map.make_read_only()?))]))
        };
        let (header, shards) = make().map_err(|problem: Problem| problem.at(&path))?;
        Ok(Gguf { header, paths: vec![path], shards, table: Arc::default() })
    }

    /// The same model with a sidecar's files as further shards, described by [`Header::sidecar`].
    pub fn with_sidecar(&self, sidecar: &Gguf) -> Gguf {
        Gguf {
            header: self.header.with_sidecar(&sidecar.header, self.shards.len()),
            paths: [&self.paths[..], &sidecar.paths].concat(),
            shards: [&self.shards[..], &sidecar.shards].concat(),
            table: self.table.clone(),
        }
    }

    pub(crate) fn sharing(&self, table: RowTable) -> Gguf {
        Gguf {
            header: self.header.clone(),
            paths: self.paths.clone(),
            shards: self.shards.clone(),
            table: table.into(),
        }
    }

    /// The metadata and tensors.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The shards' paths, in order.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The length of a shard's file.
    pub fn shard_bytes(&self, shard: usize) -> u64 {
        self.shards[shard].len
    }

    /// The bytes of a shard before its first tensor.
    pub fn header_bytes(&self, shard: usize) -> u64 {
        let own = self.header().tensors().iter().filter(|tensor| tensor.shard == shard);
        own.map(|tensor| tensor.offset).min().unwrap_or(self.shard_bytes(shard))
    }

    /// When a shard's file was last written, if the system says.
    pub fn shard_modified(&self, shard: usize) -> Option<SystemTime> {
        self.shards[shard].modified()
    }

    /// Fails if a file has been cut or overwritten, or a mapped page could not be read since the last call. What was
    /// computed from it must then be discarded.
    pub fn check_intact(&self) -> Result<(), Error> {
        // Every shard is asked, as that also clears its fault.
        let checks: Vec<_> = self.shards.iter().map(|shard| shard.check_intact()).collect();
        checks.into_iter().collect::<Result<(), _>>().inspect_err(|_| self.table.forget_rows())
    }

    /// Mapped bytes of a shard. After using them, call [`Gguf::check_intact`].
    ///
    /// The first call maps the shard for good, which on Windows slows unbuffered reads: the GPU backend never calls it.
    ///
    /// # Panics
    /// If the range passes the end of the file.
    pub fn bytes(&self, shard: usize, offset: u64, len: usize) -> &[u8] {
        self.shards[shard].bytes(offset, len)
    }

    /// The mapped data of one of this header's tensors.
    pub fn tensor_bytes(&self, tensor: &TensorInfo) -> &[u8] {
        self.bytes(tensor.shard, tensor.offset, tensor.bytes as usize)
    }

    /// Reads without a mapping. Any thread may call it.
    pub fn read_at(&self, shard: usize, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        self.read_for_load(Read { shard, offset, out }, &mut Vec::new())
    }

    /// Fails if some shard cannot be read around the page cache.
    pub fn check_uncached(&self) -> Result<(), Error> {
        self.shards.iter().zip(&self.paths).try_for_each(|(shard, path)| {
            let failure = |error: &io::Error| Problem::Io(io::Error::other(error.to_string())).at(path);
            shard.uncached().as_ref().map(drop).map_err(failure)
        })
    }

    /// Reads from the page cache if all of the range is there, and otherwise as [`Gguf::read_one_uncached`].
    pub fn read_for_load(&self, read: Read<'_>, spare: &mut Vec<u8>) -> Result<(), Error> {
        self.shards[read.shard].read_for_load(read.offset, read.out, spare)
    }

    /// One blocking read, around the page cache where [`Gguf::check_uncached`] passes. `spare` is the thread's buffer
    /// for the next call, and grows to the size of the read. A file that lies in RAM is read without it.
    pub fn read_one_uncached(&self, read: Read<'_>, spare: &mut Vec<u8>) -> Result<(), Error> {
        self.shards[read.shard].read_uncached(read.offset, read.out, spare)
    }
}

type OpenShard<'a> = dyn Fn(&Path) -> Result<Shard, Problem> + 'a;

fn open_shard(path: &Path, open: &OpenShard<'_>) -> Result<(Shard, Parsed, Split), Error> {
    let open = || {
        let shard = open(path)?;
        let parsed = parse(&shard)?;
        let split = read_split(&parsed.metadata).map_err(|error| Problem::Damaged(error.to_string()))?;
        if split.index >= split.count {
            return Err(Problem::Damaged(format!("split.no is {}, but split.count is {}", split.index, split.count)));
        }
        Ok((shard, parsed, split))
    };
    open().map_err(|problem| problem.at(path))
}

fn read_split(metadata: &Metadata) -> Result<Split, MetadataError> {
    // A merged file keeps these keys, with a count of 0.
    match metadata.optional::<u16>("split.count")? {
        None | Some(0) => Ok(Split { index: 0, count: 1, tensors: None }),
        Some(count) => Ok(Split {
            index: metadata.optional("split.no")?.unwrap_or(0),
            count: count.into(),
            tensors: metadata.optional("split.tensors.count")?,
        }),
    }
}

fn shard_paths(given: &Path, split: Split) -> Result<Vec<PathBuf>, Problem> {
    if split.count == 1 {
        return Ok(vec![given.to_owned()]);
    }
    let siblings = |path: &Path| -> Option<Vec<PathBuf>> {
        let name = ShardName::parse(path.file_name()?.to_str()?)?;
        ((name.index, name.count) == (split.index, split.count))
            .then(|| (0..name.count).map(|index| path.with_file_name(name.sibling(index))).collect())
    };
    // A link with a name of its own may point into a set.
    siblings(given).or_else(|| siblings(&given.canonicalize().ok()?)).ok_or_else(|| {
        let (number, count) = (split.index + 1, split.count);
        Problem::Shards(format!(
            "this is shard {number} of {count}, but its name does not end in -{number:05}-of-{count:05}.gguf; \
             give the shards their published names"
        ))
    })
}

fn explain_absence(error: Error, index: usize, count: usize) -> Error {
    match &error.problem {
        Problem::Io(cause) if cause.kind() == io::ErrorKind::NotFound => {
            let number = index + 1;
            Problem::Shards(format!("shard {number} of {count} is missing; put all shards in one folder"))
                .at(&error.path)
        }
        _ => error,
    }
}

const SAME_RELEASE: &str = "download all shards from the same release";

fn check_membership(found: Split, expected: Split) -> Result<(), Problem> {
    let cause = match (found.tensors, expected.tensors) {
        _ if (found.index, found.count) != (expected.index, expected.count) => format!(
            "it is shard {} of {}, not {} of {}",
            found.index + 1,
            found.count,
            expected.index + 1,
            expected.count
        ),
        (Some(found), Some(expected)) if found != expected => format!("its set has {found} tensors, not {expected}"),
        _ => return Ok(()),
    };
    Err(Problem::Shards(format!("mismatched shard: {cause}; {SAME_RELEASE}")))
}

/// Two cuts of one model can share file names and totals, and show only by what is doubled or absent.
fn check_tensor_set(tensors: &[TensorInfo], split: Split, paths: &[PathBuf]) -> Result<(), Error> {
    let mut holders = HashMap::new();
    for tensor in tensors {
        let Some(holder) = holders.insert(tensor.name.as_str(), tensor.shard) else { continue };
        let name = quoted(&tensor.name);
        let problem = if holder == tensor.shard {
            Problem::Damaged(format!("tensor {name} appears twice"))
        } else {
            Problem::Shards(format!("mismatched shard: tensor {name} is also in shard {}; {SAME_RELEASE}", holder + 1))
        };
        return Err(problem.at(&paths[tensor.shard]));
    }
    match split.tensors {
        Some(expected) if expected != tensors.len() => {
            let cause =
                format!("mismatched shards: they hold {} tensors, not {expected}; {SAME_RELEASE}", tensors.len());
            Err(Problem::Shards(cause).at(&paths[0]))
        }
        _ => Ok(()),
    }
}
