//! State from other weights, or from a kernel path that has failed or is off, is not reused.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use cuesta_engine::{CacheOptions, Fingerprint, KernelPaths};

use crate::toy::{Shape, text};
use crate::{answer, on_disk, start_cached};

fn cache(folder: &Path, of_weights: u128, off: &[&str], failed: &[(&str, SystemTime)]) -> CacheOptions {
    let off = off.iter().map(|&path| path.into()).collect();
    let paths = KernelPaths { off, failed: failed.iter().map(|&(path, time)| (path.into(), time)).collect() };
    CacheOptions { paths, model: Fingerprint { of_weights, ..Fingerprint::default() }, ..on_disk(folder, 1 << 30) }
}

fn store(cache: &CacheOptions, slot: &Path) {
    let (engine, _) = start_cached(Shape::SMALL, cache);
    answer(&engine, &text(1, 600), 4);
    engine.save_slot(0, slot).unwrap();
}

/// Whether the stored conversation is reused, and the slot's refusal.
fn reuse(cache: &CacheOptions, slot: &Path) -> (bool, Option<String>) {
    let (engine, _) = start_cached(Shape::SMALL, cache);
    let reused = answer(&engine, &text(1, 600), 4).cached_tokens > 0;
    (reused, engine.restore_slot(0, slot).err().map(|error| error.to_string()))
}

#[test]
fn other_weights_get_neither_a_slot_nor_a_conversation_and_delete_none() {
    let folder = tempfile::tempdir().unwrap();
    let (slot, [own, other]) =
        (folder.path().join("slot"), [1, 2].map(|weights| cache(folder.path(), weights, &[], &[])));
    store(&own, &slot);
    let (reused, refusal) = reuse(&other, &slot);
    assert!(!reused && refusal.unwrap().contains("weights differ"));
    assert_eq!(reuse(&own, &slot), (true, None));
}

#[test]
fn state_is_reused_only_if_its_paths_are_on_and_have_not_failed_since() {
    let (before, after) = (UNIX_EPOCH, SystemTime::now() + std::time::Duration::from_secs(3600));
    let check = |made_without: &[&str], off: &[&str], failed: &[(&str, SystemTime)], why: Option<&str>| {
        let folder = tempfile::tempdir().unwrap();
        let slot = folder.path().join("slot");
        store(&cache(folder.path(), 1, made_without, &[]), &slot);
        let (reused, refusal) = reuse(&cache(folder.path(), 1, off, failed), &slot);
        assert_eq!((reused, refusal.is_some()), (why.is_none(), why.is_some()), "{made_without:?} {off:?} {failed:?}");
        assert!(refusal.unwrap_or_default().contains(why.unwrap_or_default()));
    };
    check(&[], &["tiles"], &[], Some("`tiles`, which is now off"));
    check(&["graphs"], &["graphs", "tiles"], &[], Some("`tiles`, which is now off"));
    check(&[], &[], &[("tiles", after)], Some("`tiles`, which has failed since"));
    check(&[], &[], &[("tiles", before)], None);
    check(&["graphs", "tiles"], &["tiles"], &[("graphs", after)], None);
}

#[test]
fn state_does_not_come_back_with_its_path() {
    let folder = tempfile::tempdir().unwrap();
    let (slot, all_on) = (folder.path().join("slot"), cache(folder.path(), 1, &[], &[]));
    store(&all_on, &slot);
    drop(start_cached(Shape::SMALL, &cache(folder.path(), 1, &["tiles"], &[])));
    assert!(!reuse(&all_on, &slot).0);
}
