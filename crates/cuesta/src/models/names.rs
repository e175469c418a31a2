//! The names that a served model answers to.

use std::path::Path;

use cuesta_formats::{Gguf, ShardName};
use cuesta_hub::{CatalogEntry, RELEASES};

/// Its id, unless the user gives one. `given` is MODEL.
pub fn id(given: &str, file: &Gguf) -> String {
    // Ollama names a file by its hash.
    let given = Some(given).filter(|given| file.paths()[0].extension().is_none() && !Path::new(given).exists());
    match (file.header().metadata().optional::<&str>("general.name"), given) {
        (Ok(Some(name)), _) if !name.trim().is_empty() => name.trim().into(),
        (_, Some(given)) => given.into(),
        _ => file.paths()[0].file_stem().unwrap_or_default().to_string_lossy().into_owned(),
    }
}

/// Its file's name, whole and less its endings, and for a published model its short names. `given` is MODEL.
pub fn others(given: &str, path: &Path) -> Vec<String> {
    let [file, stem] = [path.file_name(), path.file_stem()].map(|name| name.unwrap_or_default().to_string_lossy());
    let is_this = |release: &&CatalogEntry| match release.file {
        Some(published) => published.rsplit('/').next() == Some(&file),
        None => given == release.repo || CatalogEntry::find(given) == Some(release),
    };
    let short = RELEASES.iter().filter(is_this).flat_map(|release| [&release.name].into_iter().chain(release.aliases));
    // Listings show the names, and a path is nobody else's business.
    let hub_name = Some(given).filter(|given| !Path::new(given).exists());
    let own = [&*file, ShardName::parse(&file).map_or(&*stem, |shard| shard.stem)];
    own.into_iter().chain(short.copied()).chain(hub_name).map(String::from).collect()
}

#[test]
fn a_published_file_has_its_short_name_wherever_it_lies() {
    let file = Path::new(CatalogEntry::find("iq3_s").unwrap().file.unwrap()).file_name().unwrap();
    let names = others(".", &Path::new("elsewhere").join(file));
    assert!(names[0] == file.to_str().unwrap() && names.contains(&"iq3_s".into()), "{names:?}");
    assert_eq!(others(".", Path::new("a/b-00001-of-00002.gguf")), ["b-00001-of-00002.gguf", "b"]);
    assert!(others("granite", Path::new("q8_0.gguf")).contains(&"starter".into()));
}
