//! What the user's MODEL means.

use std::fmt;
use std::path::{Path, PathBuf};

use cuesta_formats::quoted;

use crate::{CatalogEntry, Error};

/// A model as named on the command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// A file or folder that exists.
    Path(PathBuf),
    /// Something on the hub.
    Hub(HubName),
}

/// `owner/repo[@revision][:file or quant]`, checked so that each part is safe in a URL and in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    pub(crate) repo: String,
    pub(crate) revision: String,
    pub(crate) selector: Option<String>,
    pub(crate) release: Option<&'static CatalogEntry>,
}

impl Name {
    /// An existing path wins; then a short name; then a hub name or the address of a page on the hub.
    pub fn parse(text: &str) -> Result<Name, Error> {
        let path = Path::new(text);
        if path.symlink_metadata().is_ok() {
            return Ok(Name::Path(path.to_owned()));
        }
        if let Some(release) = CatalogEntry::find(text.trim()) {
            return Ok(Name::Hub(release.into()));
        }
        HubName::parse(text.trim()).map(Name::Hub).ok_or_else(|| {
            Error::Name(if text.contains(['/', '\\']) || is_model_file(text) {
                format!("{}: no such file or folder, and not a hub name (owner/repo[:quant])", quoted(text))
            } else {
                let fix = "`cuesta pull` lists the short names, and `cuesta list` the models on this PC";
                format!("{} is not a file, a folder or a model's name; {fix}", quoted(text))
            })
        })
    }
}

impl HubName {
    fn parse(text: &str) -> Option<HubName> {
        let prefixes = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/", "hf://"];
        let address = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix));
        let text = address.map_or(text, |address| address.split(['?', '#']).next().unwrap_or("").trim_end_matches('/'));
        let (repo, revision, selector) = match text.splitn(5, '/').collect::<Vec<_>>()[..] {
            [owner, repo, "blob" | "resolve" | "tree", revision, ref file @ ..] if address.is_some() => {
                (&text[..owner.len() + 1 + repo.len()], revision, file.first().copied())
            }
            _ => {
                let (rest, selector) = text.split_once(':').map_or((text, None), |(rest, part)| (rest, Some(part)));
                let (repo, revision) = rest.split_once('@').unwrap_or((rest, "main"));
                (repo, revision, selector)
            }
        };
        let (owner, name) = repo.split_once('/')?;
        let plain = is_word(owner) && is_word(name) && revision.split('/').all(is_word) && selector != Some("");
        // `models/x.gguf` is a mistyped path far more often than a repository.
        (plain && (address.is_some() || selector.is_some() || !is_model_file(name))).then(|| HubName {
            repo: repo.to_owned(),
            revision: revision.to_owned(),
            selector: selector.map(str::to_owned),
            release: None,
        })
    }

    /// `owner/repo`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    /// Its place in the catalog, if it was given as a short name.
    pub fn release(&self) -> Option<&'static CatalogEntry> {
        self.release
    }

    /// Whether `commit` is the one that this name pins.
    pub(crate) fn pins(&self, commit: &str) -> bool {
        self.revision.len() >= 7 && commit.starts_with(&self.revision.to_ascii_lowercase())
    }
}

fn is_word(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=128).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('.') && !text.ends_with('.')
}

fn is_model_file(name: &str) -> bool {
    [".gguf", ".safetensors"].iter().any(|ending| name.to_ascii_lowercase().ends_with(ending))
}

impl From<&'static CatalogEntry> for HubName {
    fn from(release: &'static CatalogEntry) -> Self {
        HubName {
            repo: release.repo.to_owned(),
            revision: release.revision.to_owned(),
            selector: release.file.map(str::to_owned),
            release: Some(release),
        }
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(release) = self.release {
            return f.write_str(release.name);
        }
        f.write_str(&self.repo)?;
        if self.revision != "main" {
            write!(f, "@{}", self.revision)?;
        }
        self.selector.as_ref().map_or(Ok(()), |selector| write!(f, ":{}", selector.escape_debug()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_names_and_addresses_are_understood() {
        for (text, meaning) in [
            ("a/b", "a/b"),
            (" a/b-GGUF:Q4_K_M ", "a/b-GGUF:Q4_K_M"),
            ("a/b@refs/pr/3:sub/x.gguf", "a/b@refs/pr/3:sub/x.gguf"),
            ("hf.co/a/b:Q8_0", "a/b:Q8_0"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("https://huggingface.co/a/b/tree/dev", "a/b@dev"),
            ("https://huggingface.co/a/b/resolve/main/Q2/x.gguf?download=true", "a/b:Q2/x.gguf"),
            ("Q2_0", "flash-next:q2_0"),
        ] {
            let Ok(Name::Hub(name)) = Name::parse(text) else { panic!("{text} is not a hub name") };
            assert_eq!(name.to_string(), meaning);
        }
    }

    #[test]
    fn mistyped_paths_do_not_reach_the_hub() {
        for text in ["", "models/x.GGUF", "./a", "../absent", "/a/b", "a/b/c", "C:\\a\\b", "a/b:", "a/b@../c", "a/b c"]
        {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_accepted_name_can_leave_its_folder() {
        let pieces = ["a", "b", "/", "/", ".", "..", ":", "@", "\\", "é", "hf.co/", "/blob/", "?", "%2e"];
        let mut random = fastrand::Rng::with_seed(1);
        let texts = (0..20_000).map(|_| (0..random.usize(1..8)).map(|_| random.choice(pieces).unwrap()).collect());
        let accepted: Vec<_> = texts.filter_map(|text: String| HubName::parse(&text)).collect();
        assert!(accepted.len() > 20);
        for name in accepted {
            let parts: Vec<_> = Path::new(&name.repo).components().collect();
            assert!(matches!(parts[..], [std::path::Component::Normal(_), std::path::Component::Normal(_)]), "{name}");
        }
    }
}
