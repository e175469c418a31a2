//! The file that remembers which fast paths have failed, for each card, driver and version of this program.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::Remedy;
use super::wire::VERSION;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    cards: BTreeMap<String, Vec<Remedy>>,
}

fn key(card: &str) -> String {
    format!("{card}, cuesta {VERSION}")
}

fn read(path: &Path) -> io::Result<BTreeMap<String, Vec<Remedy>>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        text => text?,
    };
    let record: Record = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    match record.version {
        FORMAT => Ok(record.cards),
        other => Err(io::Error::other(format!("its format is {other}, not {FORMAT}"))),
    }
}

pub(super) fn recall(path: &Path, card: &str) -> Vec<Remedy> {
    let cards = read(path).inspect_err(|error| tracing::warn!("ignoring {}: {error}", path.display()));
    cards.unwrap_or_default().remove(&key(card)).unwrap_or_default()
}

pub(super) fn remember(path: &Path, card: &str, remedies: &[Remedy]) {
    let mut cards = read(path).unwrap_or_default();
    if cards.get(&key(card)).map_or(&[][..], Vec::as_slice) == remedies {
        return;
    }
    cards.insert(key(card), remedies.to_vec());
    cards.retain(|_, remedies| !remedies.is_empty());
    if let Err(error) = write(path, &Record { version: FORMAT, cards }) {
        tracing::warn!("the next run will not know of this fallback: cannot write {}: {error}", path.display());
    }
}

/// Synced, as the next start may take the whole machine down.
fn write(path: &Path, record: &Record) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let aside = path.with_extension(format!("{}.part", std::process::id()));
    let file = fs::File::create(&aside)?;
    serde_json::to_writer_pretty(&file, record)?;
    file.sync_all()?;
    drop(file);
    fs::rename(aside, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fallback_holds_for_its_card_driver_and_version_only() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fallbacks.json");
        fs::write(&path, "{").unwrap();
        assert_eq!(recall(&path, "A, driver 1"), []);
        remember(&path, "A, driver 1", &[Remedy::NoGraphs]);
        remember(&path, "B, driver 1", &[Remedy::NoFetch]);
        assert_eq!((recall(&path, "A, driver 1"), recall(&path, "A, driver 2")), (vec![Remedy::NoGraphs], vec![]));
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(VERSION, "0.0.0")).unwrap();
        assert_eq!(recall(&path, "A, driver 1"), []);
    }
}
