//! llama-server's preset file: `[*]` for every model, then a section for each.

use anyhow::{Context, bail};

use super::flags::{MODEL, nearest};
use super::setting::{Setting, Source, printable};
use super::{spellings, variables};

const EVERY_MODEL: &str = "*";

struct Section<'a> {
    name: &'a str,
    settings: Vec<Setting>,
}

impl Section<'_> {
    fn starts_loaded(&self) -> bool {
        self.settings.iter().any(|setting| setting.name == "load-on-startup" && setting.truth() == Some(true))
    }
}

/// The typed MODEL chooses the section, and is then taken out of `typed`.
pub fn read(text: &str, mut source: Source, typed: &mut Source) -> anyhow::Result<Source> {
    let (common, sections): (Vec<_>, Vec<_>) = parse(text)?.into_iter().partition(|part| part.name == EVERY_MODEL);
    source.settings.extend(common.into_iter().flat_map(|section| section.settings));
    let asked = typed.settings.iter().rfind(|setting| setting.name == MODEL).map(|model| model.text().to_owned());
    let names = || sections.iter().map(|section| section.name);
    let chosen = match (&asked, &sections[..]) {
        (_, []) => None,
        (Some(asked), _) => {
            let found = sections.iter().find(|section| section.name.eq_ignore_ascii_case(asked));
            if found.is_some() {
                typed.take(MODEL);
            } else if let Some(meant) = nearest(asked, names()).filter(|_| cuesta_hub::Name::parse(asked).is_err()) {
                bail!("it has no section {asked:?}; did you mean {meant:?}?");
            }
            found
        }
        (None, [only]) => Some(only),
        (None, _) => Some(sections.iter().find(|section| section.starts_loaded()).with_context(|| {
            let names: Vec<_> = names().map(printable).collect();
            format!("it has several models, and one is served at a time; give one as MODEL: {}", names.join(", "))
        })?),
    };
    for section in &sections {
        let written = format!("[{}]", section.name);
        if chosen.is_none_or(|chosen| chosen.name != section.name) {
            source.has_no_effect(&written);
            continue;
        }
        // The section's name is the model's id, and its name on the hub unless a key says where it is.
        source.settings.splice(..0, [MODEL, "alias"].map(|name| Setting::new(&written, name, section.name)));
        source.settings.extend(section.settings.iter().cloned());
    }
    source.settings.retain(|setting| !["version", "load-on-startup"].contains(&&*setting.name));
    Ok(source)
}

fn parse(text: &str) -> anyhow::Result<Vec<Section<'_>>> {
    let mut sections = vec![Section { name: EVERY_MODEL, settings: Vec::new() }];
    for (number, line) in (1..).zip(text.lines()) {
        let line = without_comment(line).trim();
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            sections.push(Section { name: name.trim(), settings: Vec::new() });
        } else if !line.is_empty() {
            let (key, value) =
                line.split_once('=').with_context(|| format!("line {number} is neither [section] nor key = value"))?;
            let (key, value) = (key.trim(), value.trim());
            let name = variables::llama_flag(key).unwrap_or_else(|| key.to_ascii_lowercase().replace('_', "-"));
            let name = name.trim_start_matches('-');
            let name = if name == "a" { "alias" } else { spellings::find(name).map_or(name, |(name, _)| name) };
            let unquoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value);
            sections.last_mut().expect("there is a first").settings.push(Setting::new(key, name, unquoted));
        }
    }
    Ok(sections)
}

/// `;` and `#` begin a comment at the start of a line or after a space.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices([';', '#']).map(|(at, _)| &line[..at]);
    marks.find(|before| before.is_empty() || before.ends_with(char::is_whitespace)).unwrap_or(line)
}
