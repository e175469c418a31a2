//! Writing and reading files: sound ones, split ones and broken ones.

use std::fs;
use std::path::{Path, PathBuf};

use cuesta_formats::{Array, Format, Gguf, Metadata, ShardName, Writer};
use tempfile::tempdir;

/// Writes Q2_0 tensors of 36 bytes, each filled with the first letter of its name.
fn write(path: &Path, metadata: &Metadata, names: &[&str]) {
    let tensors = names.iter().map(|name| (name.to_string(), vec![64, 2], Format::Q2_0));
    let writer = Writer::create(path, metadata, tensors).unwrap();
    for (index, name) in names.iter().enumerate() {
        writer.write(index, 0, &[name.as_bytes()[0]; 36]).unwrap();
    }
    writer.finish().unwrap();
}

fn every_kind_of_value() -> Metadata {
    let mut metadata = Metadata::new();
    macro_rules! insert {
        ($($value:expr),*) => {$(
            metadata.insert(stringify!($value), $value);
            metadata.insert(concat!("list of ", stringify!($value)), vec![$value, $value]);
        )*};
    }
    insert!(200u8, -2i8, 3u16, -4i16, 5u32, -6i32, u64::MAX, -8i64, 0.5f32, 0.25f64, true);
    insert!(String::from("día"), Array::U8(vec![1]));
    metadata
}

fn sound_bytes(metadata: &Metadata) -> Vec<u8> {
    let folder = tempdir().unwrap();
    write(&folder.path().join("x.gguf"), metadata, &["alpha", "bravo"]);
    fs::read(folder.path().join("x.gguf")).unwrap()
}

#[track_caller]
fn assert_refused(path: &Path, words: &[&str]) {
    let message = Gguf::open(path).expect_err("the file opened").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[track_caller]
fn assert_bytes_refused(bytes: &[u8], cause: &str) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("bad.gguf"), bytes).unwrap();
    assert_refused(&folder.path().join("bad.gguf"), &["bad.gguf", cause]);
}

#[test]
fn what_is_written_is_read_back() {
    let folder = tempdir().unwrap();
    let (path, mut metadata) = (folder.path().join("x.gguf"), every_kind_of_value());
    metadata.insert("general.alignment", 256u32);
    write(&path, &metadata, &["alpha", "bravo"]);
    let file = Gguf::open(&path).unwrap();
    assert_eq!(file.header().metadata(), &metadata);
    let bravo = file.header().tensor("bravo").unwrap();
    assert_eq!((&bravo.shape[..], bravo.format, bravo.offset % 256), (&[64, 2][..], Format::Q2_0, 0));
    assert_eq!(file.tensor_bytes(bravo), [b'b'; 36]);
    let mut read = [0; 2];
    file.read_at(0, bravo.offset + 35, &mut read).unwrap();
    assert_eq!(read, [b'b', 0]);
    assert!(file.read_at(0, file.shard_bytes(0) - 1, &mut read).is_err());
}

#[test]
fn getters_take_any_integer_type_that_fits_and_name_the_key() {
    let mut metadata = every_kind_of_value();
    assert_eq!(metadata.require::<usize>("200u8"), Ok(200));
    assert_eq!(metadata.require::<Vec<i64>>("list of -4i16"), Ok(vec![-4, -4]));
    assert_eq!(metadata.require::<f32>("5u32"), Ok(5.0));
    for key in ["-6i32", "u64::MAX", "0.5f32", "list of 3u16", "absent"] {
        assert!(metadata.require::<u32>(key).unwrap_err().to_string().contains(key));
    }
    metadata.remove("200u8");
    assert_eq!((metadata.get("200u8"), metadata.require("3u16")), (None, Ok(3u8)));
}

#[test]
fn an_unfinished_writer_leaves_nothing_that_opens() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("x.gguf");
    let create = || Writer::create(&path, &Metadata::new(), [("a".into(), vec![4], Format::F32)]);
    let writer = create().unwrap();
    writer.write(0, 0, &[0; 16]).unwrap();
    assert!(create().unwrap_err().to_string().contains("another process"));
    #[cfg(unix)]
    assert_refused(&folder.path().join("x.gguf.partial"), &["unfinished"]);
    drop(writer);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn foreign_files_are_named_for_what_they_are() {
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git-lfs"),
        (b"\x40\0\0\0\0\0\0\0{\"a\":", "safetensors"),
        (b"{\"error\":1}", "JSON"),
        (b"PK\x03\x04", "zip"),
        (b"Entry not found\r\n", "\"Entry not found\""),
        (b"\x7fELF\x02", "[7f, 45, 4c, 46]"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ] {
        assert_bytes_refused(bytes, cause);
    }
    assert_refused(tempdir().unwrap().path(), &["folder"]);
}

#[test]
fn a_file_cut_anywhere_before_its_last_value_is_refused() {
    let bytes = sound_bytes(&every_kind_of_value());
    let padding = 64 - 36;
    for length in 1..bytes.len() - padding {
        assert_bytes_refused(&bytes[..length], "cut short");
    }
}

#[test]
fn each_impossible_field_is_named() {
    let mut metadata = Metadata::new();
    metadata.insert("key1", vec![1u32]);
    metadata.insert("key2", "text");
    metadata.insert("general.alignment", 32u32);
    let sound = sound_bytes(&metadata);
    let after = |name: &str| sound.windows(name.len()).position(|x| x == name.as_bytes()).unwrap() + name.len();
    let (huge, bravo) = (&(1u64 << 62).to_le_bytes()[..], after("bravo"));
    for (at, patch, cause) in [
        (8, huge, "4611686018427387904 tensors"),
        (16, huge, "4611686018427387904 keys"),
        (24, huge, "bytes in a string"),
        (after("key1"), &[99][..], "\"key1\", there is no value type 99"),
        (after("key1") + 8, huge, "array elements"),
        (after("key2") - 1, b"1", "\"key1\" appears twice"),
        (after("general.alignment") + 4, &[0], "not a power of two"),
        (bravo - 5, b"alpha", "\"alpha\" appears twice"),
        (bravo, &[9], "9 dimensions"),
        (bravo + 4, &[65], "multiple of 64"),
        (bravo + 12, huge, "impossible shape"),
        (bravo + 20, &[34], "\"bravo\" has the unsupported type TQ1_0"),
        (bravo + 20, &[200], "unknown type 200"),
        (bravo + 24, &[65], "impossible offset"),
        (bravo + 24, huge, "impossible offset"),
        (bravo + 24, &[32], "overlap"),
    ] {
        let mut bytes = sound.clone();
        bytes[at..at + patch.len()].copy_from_slice(patch);
        assert_bytes_refused(&bytes, cause);
    }
    metadata.insert("deep", (0..9).fold(Array::U8(vec![]), |inner, _| Array::Array(vec![inner])));
    assert_bytes_refused(&sound_bytes(&metadata), "nest deeper");
}

#[test]
fn an_unsupported_architecture_is_named_before_an_unsupported_type() {
    let folder = tempdir().unwrap();
    for (architecture, words) in
        [("gpt-oss", ["\"gpt-oss\" is not supported", "Qwen3-Coder-Next"]), ("qwen3moe", ["type TQ1_0", "NVFP4"])]
    {
        // As one file, and as two shards of which only the first names the architecture.
        for count in [1u16, 2] {
            let path = |index: u16| folder.path().join(format!("x-{:05}-of-{count:05}.gguf", index + 1));
            for index in 0..count {
                let mut metadata = Metadata::new();
                metadata.insert("split.no", index);
                metadata.insert("split.count", count);
                if index == 0 {
                    metadata.insert("general.architecture", architecture);
                }
                write(&path(index), &metadata, &[if index + 1 == count { "bravo" } else { "alpha" }]);
            }
            let mut bytes = fs::read(path(count - 1)).unwrap();
            let name = bytes.windows(5).position(|window| window == b"bravo").unwrap();
            // The type follows the name, the rank and two sizes.
            bytes[name + 5 + 20] = 34;
            fs::write(path(count - 1), bytes).unwrap();
            assert_refused(&path(0), &words);
        }
    }
}

#[test]
fn random_damage_is_refused_or_leaves_every_tensor_readable() {
    let (folder, sound) = (tempdir().unwrap(), sound_bytes(&every_kind_of_value()));
    let (path, mut random, mut opened) = (folder.path().join("x.gguf"), fastrand::Rng::with_seed(7), 0);
    for _ in 0..3000 {
        let mut bytes = sound.clone();
        for _ in 0..random.usize(1..4) {
            let any = random.u8(..);
            bytes[random.usize(..sound.len())] = random.choice([0, 1, 9, 0x80, 0xff, any]).unwrap();
        }
        fs::write(&path, bytes).unwrap();
        let Ok(file) = Gguf::open(&path) else { continue };
        assert!(file.header().tensors().iter().all(|x| x.offset + x.bytes <= file.shard_bytes(0)));
        opened += 1;
    }
    assert!((100..2900).contains(&opened), "{opened} opened");
}

fn write_set(folder: &Path, shards: &[&[&str]]) -> Vec<PathBuf> {
    let shard = |(index, names): (usize, &&[&str])| {
        let mut metadata = Metadata::new();
        if index == 0 {
            metadata.insert("general.name", "split");
        }
        metadata.insert("split.no", index as u16);
        metadata.insert("split.count", shards.len() as u16);
        metadata.insert("split.tensors.count", shards.concat().len() as i32);
        let path = folder.join(format!("m-{:05}-of-{:05}.gguf", index + 1, shards.len()));
        write(&path, &metadata, names);
        path
    };
    shards.iter().enumerate().map(shard).collect()
}

const SET: &[&[&str]] = &[&[], &["a", "b"], &["c"]];

#[test]
fn any_shard_opens_the_set_even_if_the_first_has_no_tensors() {
    let folder = tempdir().unwrap();
    let paths = write_set(folder.path(), SET);
    for path in &paths {
        let file = Gguf::open(path).unwrap();
        assert_eq!((file.paths(), file.header().metadata().require("general.name")), (&paths[..], Ok("split")));
        let last = file.header().tensor("c").unwrap();
        assert_eq!((last.shard, file.tensor_bytes(last)), (2, &[b'c'; 36][..]));
    }
    #[cfg(unix)]
    {
        let link = folder.path().join("current.gguf");
        std::os::unix::fs::symlink(&paths[0], &link).unwrap();
        assert_eq!(Gguf::open(&link).unwrap().header().tensors().len(), 3);
    }
}

#[test]
fn missing_renamed_and_mismatched_shards_are_named() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    let paths = write_set(folder.path(), SET);
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&paths[2], &renamed).unwrap();
    assert_refused(&paths[0], &["m-00003-of-00003.gguf", "shard 3 of 3 is missing"]);
    assert_refused(&renamed, &["renamed.gguf", "-00003-of-00003.gguf"]);

    let substitutes: [(&[&[&str]], usize, &str); 5] = [
        (SET, 1, "it is shard 2 of 3, not 3 of 3"),
        (&[&[], &["a"], &["c"], &["b"]], 2, "it is shard 3 of 4"),
        (&[&[], &["a"], &["c"]], 2, "its set has 2 tensors, not 3"),
        (&[&[], &["a"], &["b", "c"]], 2, "\"b\" is also in shard 2"),
        (&[&[], &["a", "b", "c"], &[]], 2, "they hold 2 tensors, not 3"),
    ];
    for (set, index, cause) in substitutes {
        fs::copy(&write_set(other.path(), set)[index], &paths[2]).unwrap();
        assert_refused(&paths[0], &["mismatched shard", cause]);
    }
}

#[test]
fn shard_names_keep_their_letter_case() {
    assert_eq!(ShardName::parse("Q/é-00002-OF-00003.GGUF").unwrap().sibling(0), "Q/é-00001-OF-00003.GGUF");
    for name in ["m.gguf", "m-00000-of-00002.gguf", "m-00003-of-00002.gguf", "m-+0001-of-00002.gguf", &"é".repeat(20)]
    {
        assert_eq!(ShardName::parse(name), None, "{name}");
    }
}

/// A file of several pages, whose one tensor's bytes follow a pattern.
#[cfg(unix)]
fn patterned(path: &Path) -> (Gguf, u64, Vec<u8>) {
    let bytes: Vec<u8> = (0..400_000u32).map(|index| (index % 251) as u8 + 1).collect();
    let writer = Writer::create(path, &Metadata::new(), [("table".to_string(), vec![100_000], Format::F32)]).unwrap();
    writer.write(0, 0, &bytes).unwrap();
    writer.finish().unwrap();
    let file = Gguf::open(path).unwrap();
    let start = file.header().tensors()[0].offset;
    (file, start, bytes)
}

#[cfg(unix)]
#[test]
fn a_mapped_file_that_is_cut_reads_as_zeros_is_reported_and_heals() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("x.gguf");
    let ((file, start, bytes), whole) = (patterned(&path), fs::read(&path).unwrap());
    file.check_intact().unwrap();
    let last = || std::hint::black_box(file.bytes(0, start, bytes.len()))[bytes.len() - 1];
    let cut = || fs::File::options().write(true).open(&path).unwrap().set_len(1000).unwrap();
    cut();
    assert_eq!(last(), 0);
    assert!(file.check_intact().unwrap_err().to_string().contains("it has 1000 bytes"));
    assert_eq!(last(), 0);
    // With the length as it was, the fault looks like a disk's read error.
    fs::write(&path, whole).unwrap();
    assert!(file.check_intact().unwrap_err().to_string().contains("a read near byte"));
    assert!(file.bytes(0, start, bytes.len()) == bytes && file.check_intact().is_ok());
}

#[test]
fn a_file_that_is_overwritten_with_other_weights_is_noticed_and_one_that_is_touched_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let original = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/granite.gguf")).unwrap();
    let write = |bytes: &[u8], seconds| {
        std::fs::write(&path, bytes).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
        std::fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    };
    write(&original, 1000);
    let file = Gguf::open(&path).unwrap();
    file.check_intact().unwrap();
    write(&original, 2000);
    file.check_intact().unwrap();

    let mut other = original.clone();
    other[original.len() * 3 / 4..].iter_mut().for_each(|byte| *byte ^= 1);
    write(&other, 3000);
    for _ in 0..2 {
        assert!(file.check_intact().unwrap_err().to_string().contains("overwritten"));
    }
    write(&original, 4000);
    file.check_intact().unwrap();
}
