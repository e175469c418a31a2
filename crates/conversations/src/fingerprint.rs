//! Tells models apart without reading their weights. Stored files are bound to the result, so it must never change.

use std::time::UNIX_EPOCH;

use cuesta_formats::Gguf;
use xxhash_rust::xxh3::Xxh3;

/// Bytes hashed from the start of each tensor.
const SAMPLE_BYTES: u64 = 256;
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Fingerprint {
    /// Of each file's size and header, and each tensor's first bytes. A copy of the model has the same.
    pub of_contents: u128,
    /// Of the files' times of change too, which tell when a damaged download has been repaired.
    pub of_files: u128,
}

impl Fingerprint {
    pub fn of(file: &Gguf) -> Self {
        let tensors = || file.header().tensors().iter();
        let (shards, mut hasher, mut buffer) = (0..file.paths().len(), Xxh3::new(), vec![0; BUFFER_BYTES]);
        shards.clone().for_each(|shard| hasher.update(&file.shard_bytes(shard).to_le_bytes()));

        let header = |shard| {
            let starts = tensors().filter(|tensor| tensor.shard == shard).map(|tensor| tensor.offset);
            (shard, 0..starts.min().unwrap_or(file.shard_bytes(shard)))
        };
        let samples =
            tensors().map(|tensor| (tensor.shard, tensor.offset..tensor.offset + tensor.bytes.min(SAMPLE_BYTES)));
        for (shard, range) in shards.clone().map(header).chain(samples) {
            for start in range.clone().step_by(BUFFER_BYTES) {
                // Read, not mapped: a page fault would read far ahead.
                let part = &mut buffer[..(range.end - start).min(BUFFER_BYTES as u64) as usize];
                if file.read_at(shard, start, part).is_ok() {
                    hasher.update(part);
                }
            }
        }
        let of_contents = hasher.digest128();

        for changed in shards.filter_map(|shard| file.shard_modified(shard)) {
            hasher.update(&changed.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_le_bytes());
        }
        Self { of_contents, of_files: hasher.digest128() }
    }
}

#[test]
fn a_change_to_a_header_or_a_tensors_start_is_another_model() {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/granite.gguf")).unwrap();
    let with_flipped = |at: Option<usize>| {
        let (path, mut bytes) = (folder.path().join(format!("{at:?}.gguf")), whole.clone());
        at.inspect(|&at| bytes[at] ^= 1);
        std::fs::write(&path, bytes).unwrap();
        Gguf::open(&path).unwrap()
    };
    let original = with_flipped(None);
    let setting = whole.windows(15).position(|name| name == b"embedding_scale").unwrap() + 15 + size_of::<u32>();
    for at in [setting, original.header().tensors().last().unwrap().offset as usize] {
        assert_ne!(Fingerprint::of(&with_flipped(Some(at))).of_contents, Fingerprint::of(&original).of_contents);
    }
}
