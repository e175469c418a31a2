//! The hashed n-gram table: its constants, its hash, and reading its rows from disk.
//!
//! The table is tens of gigabytes, of which a token needs a few scattered rows of under 200 bytes. They are read with
//! positioned reads and not through the mapping, where each would cost a fault and pull in its neighbourhood.

use std::time::{Duration, Instant};

use cuesta_formats::{Gguf, Read, TableIo, dequantize};

use crate::keys::{Keys, MAX_COUNT, MAX_WIDTH};
use crate::tensors::{Tensors, tensor_error};
use crate::{ModelError, Ngrams, StepError, Weights, is_picture_token};

const TABLE: &str = "per_layer_token_embd";
/// The multiplier of an FP8 table. It is tensor data, so a header does not give it.
const TABLE_SCALE: &str = "per_layer_token_embd.scale";
const MAX_ORDER: usize = 8;

/// A read that takes longer than this went to the disk.
const CACHED_READ: Duration = Duration::from_micros(40);
/// Rows asked of the disk at once, after a read has missed the cache.
const PREFETCH_ROWS: usize = 512;
/// A prompt's reads are split between threads, each with at least this many tokens.
const TOKENS_PER_READER: usize = 64;
const MAX_READERS: usize = 8;

impl Ngrams {
    /// The table and its hash constants, checked so that every hash falls inside the table.
    pub(crate) fn find(keys: &Keys<'_>, tensors: &mut Tensors<'_>) -> Result<Ngrams, ModelError> {
        let order = keys.count("ple.ngram_size", 2..=MAX_ORDER)?;
        let heads_per_ngram = keys.count("ple.heads_per_ngram", 1..=MAX_COUNT)?;
        let heads = (order - 1) * heads_per_ngram;
        let multipliers = keys.integers("ple.layer_multipliers", order)?;
        let head_offsets = keys.integers("ple.head_offsets", heads)?;
        let head_sizes = keys.integers("ple.head_vocab_sizes", heads)?;
        if head_sizes.contains(&0) {
            return Err(keys.error("ple.head_vocab_sizes", "has a size of 0"));
        }
        let table = find_table(tensors, keys.count("embedding_length_per_layer_input", 1..=MAX_WIDTH)?)?;
        let rows = table.iter().fold(0u64, |rows, part| rows.saturating_add(part.rows as u64));
        let reach = head_offsets.iter().zip(&head_sizes).map(|(offset, size)| offset.saturating_add(*size)).max();
        if let Some(reach) = reach.filter(|&reach| reach > rows) {
            return Err(tensor_error(&table[0].name, format!("has {rows} rows, but the n-gram heads need {reach}")));
        }
        let boundary_token = keys.count("ple.eos_token_id", 0..=u32::MAX as usize)? as u32;
        // Early files lack the key.
        let picture_token = keys.optional_count("ple.image_token_id", 0..=u32::MAX as usize)?;
        let picture_token =
            picture_token.or_else(|| keys.token("<|image_pad|>")).map_or(boundary_token, |id| id as u32);
        Ok(Ngrams {
            table,
            scale: 1.0,
            multipliers,
            heads_per_ngram,
            head_offsets,
            head_sizes,
            boundary_token,
            picture_token,
        })
    }

    /// The table's rows for the last of `tokens`, head by head.
    pub fn rows(&self, tokens: &[u32]) -> impl Iterator<Item = u64> {
        let mut history =
            tokens.iter().rev().map(|&token| if is_picture_token(token) { self.picture_token } else { token });
        let mut hash = u64::from(history.next().unwrap_or(self.boundary_token)).wrapping_mul(self.multipliers[0]);
        // A token sees nothing before a boundary, though the boundary itself sees what precedes it.
        let mut history = history.take_while(|&token| token != self.boundary_token).fuse();
        self.head_offsets.iter().zip(&self.head_sizes).enumerate().map(move |(head, (offset, size))| {
            if head.is_multiple_of(self.heads_per_ngram) {
                let token = history.next().unwrap_or(self.boundary_token);
                hash ^= u64::from(token).wrapping_mul(self.multipliers[1 + head / self.heads_per_ngram]);
            }
            offset + hash % size
        })
    }

    pub(crate) fn fill(&self, file: &Gguf, tokens: &[u32], first: usize, out: &mut [f32]) -> Result<(), StepError> {
        let count = tokens.len() - first;
        let readers = (count / TOKENS_PER_READER).min(MAX_READERS);
        // Reads around the page cache bring their own threads.
        if readers < 2 || file.table_io() == TableIo::Direct {
            return self.read(file, tokens, first, out);
        }
        let (share, width) = (count.div_ceil(readers), out.len() / count);
        std::thread::scope(|scope| {
            let mut threads = Vec::with_capacity(readers);
            for (index, out) in out.chunks_mut(share * width).enumerate() {
                let first = first + index * share;
                let read = move || self.read(file, &tokens[..first + out.len() / width], first, out);
                let thread = std::thread::Builder::new().name("n-gram reader".into()).spawn_scoped(scope, read);
                threads.push(thread.map_err(|error| StepError::Failed(format!("cannot start a thread: {error}")))?);
            }
            let died = |_| Err(StepError::Failed("a thread that read the n-gram table died".into()));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(died))
        })
    }

    fn read(&self, file: &Gguf, tokens: &[u32], first: usize, out: &mut [f32]) -> Result<(), StepError> {
        let rows: Vec<_> =
            (first..tokens.len()).flat_map(|at| self.rows(&tokens[..=at])).map(|r| self.locate(r)).collect();
        let read = match file.table_io() {
            TableIo::Auto | TableIo::Mmap => self.read_cached(file, &rows, out),
            TableIo::Direct | TableIo::Ram => self.read_together(file, &rows, out),
        };
        read.map_err(|error| StepError::Unreadable(format!("cannot read the n-gram table: {error}")))?;
        let scale = self.scale * stored_scale(file);
        if scale != 1.0 {
            out.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(())
    }

    fn read_cached(&self, file: &Gguf, rows: &[(&Weights, u64)], out: &mut [f32]) -> Result<(), cuesta_formats::Error> {
        let mut bytes = Vec::new();
        let mut prefetched = 0;
        for (index, (&(part, offset), out)) in rows.iter().zip(out.chunks_exact_mut(self.table[0].columns)).enumerate()
        {
            bytes.resize(part.row_bytes(), 0);
            let start = Instant::now();
            file.read_at(part.shard, offset, &mut bytes)?;
            if index >= prefetched && start.elapsed() > CACHED_READ {
                prefetched = rows.len().min(index + PREFETCH_ROWS);
                for &(part, offset) in &rows[index + 1..prefetched] {
                    cuesta_system::memory::prefetch(file.bytes(part.shard, offset, part.row_bytes()));
                }
            }
            dequantize(part.format, &bytes, out);
        }
        Ok(())
    }

    fn read_together(
        &self,
        file: &Gguf,
        rows: &[(&Weights, u64)],
        out: &mut [f32],
    ) -> Result<(), cuesta_formats::Error> {
        let stride = self.table.iter().map(Weights::row_bytes).max().unwrap_or(1);
        let mut bytes = vec![0; rows.len() * stride];
        let reads = rows.iter().zip(bytes.chunks_mut(stride));
        let reads =
            reads.map(|(&(part, offset), row)| Read { shard: part.shard, offset, out: &mut row[..part.row_bytes()] });
        file.read_table_rows(reads.collect())?;
        for (((part, _), row), out) in
            rows.iter().zip(bytes.chunks(stride)).zip(out.chunks_exact_mut(self.table[0].columns))
        {
            dequantize(part.format, &row[..part.row_bytes()], out);
        }
        Ok(())
    }

    /// The part of the table that holds a row, and the row's place in that part's file.
    fn locate(&self, mut row: u64) -> (&Weights, u64) {
        let mut part = 0;
        while row >= self.table[part].rows as u64 {
            row -= self.table[part].rows as u64;
            part += 1;
        }
        let part = &self.table[part];
        (part, part.offset + row * part.row_bytes() as u64)
    }
}

fn find_table(tensors: &mut Tensors<'_>, columns: usize) -> Result<Vec<Weights>, ModelError> {
    if tensors.has(TABLE_SCALE) {
        tensors.vector(TABLE_SCALE, 1)?;
    }
    let mut parts = Vec::new();
    while let Some(name) = Some(format!("ple_ngram_embd.{}", parts.len())).filter(|name| tensors.has(name)) {
        parts.push(tensors.table(&name, columns)?);
    }
    if parts.is_empty() {
        parts.push(tensors.table(TABLE, columns)?);
    }
    Ok(parts)
}

fn stored_scale(file: &Gguf) -> f32 {
    let mut scale = [1.0];
    if let Some(tensor) = file.header().tensor(TABLE_SCALE) {
        let format = tensor.format;
        dequantize(format, file.bytes(tensor.shard, tensor.offset, format.block_bytes()), &mut scale);
    }
    scale[0]
}
