//! A preset whose sections are all served: each gets a list of flags of its own.

use std::ffi::OsString;

use anyhow::{Context, bail};

use super::flags::{Flags, MODEL};
use super::setting::{Source, printable};
use super::{Resolved, Variables, merge, preset};

/// With these, even one section is one model among others.
const MORE_MODELS: [&str; 2] = ["models-dir", "all-models"];
/// They are the server's, and no model's.
const ADDRESS: [&str; 2] = ["host", "port"];
const KEYS: [&str; 2] = ["api-key", "api-key-file"];

#[derive(Clone, Debug)]
pub struct Section {
    /// As [`super::flags_for_child`] gives them.
    pub flags: Vec<OsString>,
    pub starts_loaded: bool,
}

/// `None` unless several models are to be served. The server's own flags then come from `[*]`. `stronger` are the
/// sources that win over the file.
pub fn resolve(
    text: &str,
    file: Source,
    flags: &Flags,
    stronger: [&Source; 2],
    variables: &Variables,
) -> anyhow::Result<Option<Resolved>> {
    let (common, sections) = preset::split(text, file)?;
    let sets = |source: &Source, names: &[&str]| source.settings.iter().any(|setting| names.contains(&&*setting.name));
    let has_more = stronger.iter().chain([&&common]).any(|source| sets(source, &MORE_MODELS));
    if flags.name() != "serve"
        || stronger.iter().any(|source| sets(source, &[MODEL]))
        || (sections.len() < 2 && !has_more)
    {
        return Ok(None);
    }
    let merge_with = |mut file: Source| {
        variables.take_precedence_over(&mut file);
        merge::merge(flags, [file].into_iter().chain(stronger.map(Source::clone)).collect())
    };
    let mut resolved = merge_with(common.clone())?;
    for section in sections {
        let (name, starts_loaded, mut own) = (printable(section.name), section.starts_loaded(), common.clone());
        // Passing over it would open a server that was meant to be locked.
        if section.settings.iter().any(|setting| KEYS.contains(&&*setting.name)) {
            bail!("[{name}] has an API key, but keys are for the whole server; move it to [*]");
        }
        for setting in section.settings.iter().filter(|setting| ADDRESS.contains(&&*setting.name)) {
            own.idle.push(format!("{} in [{name}] (it belongs in [*])", setting.written));
        }
        section.add_to(&mut own);
        let own = merge_with(own).with_context(|| format!("in [{name}]"))?;
        resolved.sections.push(Section { flags: own.for_child(), starts_loaded });
        let news: Vec<_> = own.notes.into_iter().filter(|note| !resolved.notes.contains(note)).collect();
        resolved.notes.extend(news);
    }
    Ok(Some(resolved))
}
