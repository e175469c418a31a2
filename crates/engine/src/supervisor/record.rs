//! The file that remembers which fast paths have failed, for each card, driver and version of this program.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::wire::VERSION;
use super::{Remedy, switches};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// Not read as remedies, as another version may know of more.
    #[serde(default)]
    cards: Value,
}

fn key(card: &str) -> String {
    format!("{card}, cuesta {VERSION}")
}

/// A later release's format is `Unsupported`.
fn read(path: &Path) -> io::Result<Map<String, Value>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Map::new()),
        text => text?,
    };
    let record: Record = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    match record.version {
        FORMAT => Ok(serde_json::from_value(record.cards)?),
        other => {
            let kind = if other > FORMAT { io::ErrorKind::Unsupported } else { io::ErrorKind::InvalidData };
            Err(io::Error::new(kind, format!("its format is {other}, not {FORMAT}")))
        }
    }
}

/// With a line that says what stays off, and how to try it again.
pub(crate) fn recall_aloud(path: &Path, card: &str) -> Vec<Remedy> {
    let remedies = recall(path, card);
    if !remedies.is_empty() {
        let (switches, path) = (switches(&remedies), path.display());
        tracing::warn!(
            "starting with {switches}, as the engine has failed without on {card}; delete {path} to try again"
        );
    }
    remedies
}

pub(crate) fn add(path: &Path, card: &str, remedy: Remedy) {
    remember(path, card, &[recall(path, card), vec![remedy]].concat());
}

fn recall(path: &Path, card: &str) -> Vec<Remedy> {
    let own = |mut cards: Map<_, _>| Ok(serde_json::from_value(cards.remove(&key(card)).unwrap_or(json!([])))?);
    read(path)
        .and_then(own)
        .inspect_err(|error| tracing::warn!("ignoring {}: {error}", path.display()))
        .unwrap_or_default()
}

pub(super) fn remember(path: &Path, card: &str, remedies: &[Remedy]) {
    let mut cards = match read(path) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            return tracing::warn!("the next run will not know of fallbacks: a later release keeps {}", path.display());
        }
        cards => cards.unwrap_or_default(),
    };
    if cards.insert(key(card), json!(remedies)).unwrap_or(json!([])) == json!(remedies) {
        return;
    }
    cards.retain(|_, remedies| *remedies != json!([]));
    if let Err(error) = write(path, &Record { version: FORMAT, cards: cards.into() }) {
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

    #[test]
    fn what_a_later_release_wrote_is_skipped_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fallbacks.json");
        fs::write(&path, r#"{"version": 1, "cards": {"A, cuesta 99.0.0": ["yet to come"]}}"#).unwrap();
        remember(&path, "A", &[Remedy::NoGraphs]);
        assert_eq!(recall(&path, "A"), [Remedy::NoGraphs]);
        assert_eq!(read(&path).unwrap()["A, cuesta 99.0.0"], json!(["yet to come"]));
        let newer = r#"{"version": 2, "cards": []}"#;
        fs::write(&path, newer).unwrap();
        remember(&path, "A", &[Remedy::NoGraphs]);
        assert_eq!((recall(&path, "A"), &*fs::read_to_string(&path).unwrap()), (vec![], newer));
    }
}
