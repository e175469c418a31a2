//! Turns each source's settings into our flags, and lets later ones win.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, bail};
use clap::ArgAction;
use cuesta_model::FastPath;

use super::flags::{self, Flags, MODEL, takes_a_path};
use super::setting::{ConfigSource, Setting, SourceKind};
use super::{Resolved, foreign_flags, is_none, paths, spellings};

/// Flags that say the same thing, so that one in a later source replaces both.
const ALIASES: [[&str; 2]; 3] =
    [["api-key", "api-key-file"], ["rope-scale", "rope-freq-scale"], ["reasoning-preserve", "no-reasoning-preserve"]];
/// Files that another program brought along, which we can do without.
const OPTIONAL_FILES: [&str; 3] = ["mtp", "mmproj", "expert-profile"];

/// One of our flags.
struct ChosenFlag {
    name: String,
    /// `None` stands for the default, which still replaces what an earlier source said.
    word: Option<OsString>,
    written: String,
    source: usize,
}

pub fn merge(flags: &Flags, mut sources: Vec<ConfigSource>) -> anyhow::Result<Resolved> {
    for setting in sources.iter_mut().flat_map(|source| &mut source.settings) {
        let own = flags.find(&setting.name).and_then(clap::Arg::get_long);
        setting.name = own.or(foreign_flags::find(&setting.name).map(|(name, _)| name)).unwrap_or(&setting.name).into();
    }
    let all: Vec<_> = sources.iter().flat_map(|source| source.settings.clone()).collect();
    let (mut resolved, mut choices) = (Resolved::default(), Vec::<ChosenFlag>::new());
    for (place, source) in sources.iter_mut().enumerate() {
        let settings = std::mem::take(&mut source.settings);
        if source.folder.is_some() {
            resolved.notes.push(format!("reading settings from {}", source.name));
        } else if source.kind == SourceKind::Foreign && !settings.is_empty() {
            let names: Vec<_> = settings.iter().map(|setting| &*setting.written).collect();
            resolved.notes.push(format!("reading {}", names.join(", ")));
        }
        for setting in settings {
            let words = words(flags, source, &setting, &all, &mut resolved.notes);
            for (name, word) in words.with_context(|| format!("{} in {}", setting.written, source.name))? {
                let is_list = flags.find(&name).is_some_and(|flag| matches!(flag.get_action(), ArgAction::Append));
                let is_alias =
                    |other: &str| ALIASES.iter().any(|aliases| aliases.contains(&&*name) && aliases.contains(&other));
                choices.retain(|earlier| match earlier.source == place {
                    true => is_list || earlier.name != name,
                    false => earlier.name != name && !is_alias(&earlier.name),
                });
                choices.push(ChosenFlag { name, word, written: setting.written.clone(), source: place });
            }
        }
    }
    resolved.words.push(flags.name().into());
    for ChosenFlag { name, word, written, source } in choices {
        let (Some(word), source) = (word, &sources[source]) else { continue };
        // What was typed in our own spelling is left to clap.
        if (source.kind != SourceKind::Typed || written != format!("--{name}"))
            && let Some(refusal) = flags.refusal(&word)
        {
            bail!("{written} in {}: {refusal}", source.name);
        }
        resolved.typed.extend((source.kind == SourceKind::Typed).then_some(name));
        resolved.words.push(word);
    }
    let mut safe_variables = Vec::new();
    if resolved.words.iter().any(|word| word == "--safe") {
        // These come last, so they win over every source.
        for path in FastPath::ALL.iter().filter(|path| path.row().off_if_safe) {
            let word = path.row().switch.replace(' ', "=");
            let is_taken = word.strip_prefix("--").and_then(|flag| flags.find(flag.split('=').next()?)).is_some();
            resolved.words.extend(is_taken.then(|| word.into()));
            safe_variables.extend(path.variable().map(|(name, value)| (name.into(), value.into())));
        }
    }
    let mut said = HashSet::new();
    for source in sources {
        let idle: Vec<_> = source.idle.into_iter().filter(|name| said.insert(name.clone())).collect();
        if !idle.is_empty() {
            resolved.notes.push(format!("no effect here, in {}: {}", source.name, idle.join(", ")));
        }
        if !source.unsupported.is_empty() {
            let names = source.unsupported.join(", ");
            resolved.warnings.push(format!("not supported, so answers will differ, in {}: {names}", source.name));
        }
        resolved.variables.extend(source.variables);
    }
    resolved.variables.extend(safe_variables);
    resolved.notes.retain(|note| said.insert(note.clone()));
    Ok(resolved)
}

/// Our flags for a setting, each with its word for clap.
fn words(
    flags: &Flags,
    source: &mut ConfigSource,
    setting: &Setting,
    all: &[Setting],
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<(String, Option<OsString>)>> {
    let mut words = Vec::new();
    let Some(meaning) = spellings::translate(setting, all)? else {
        return Ok(word(flags, source, setting)?.into_iter().collect());
    };
    if meaning.flags.is_empty() && !meaning.used_elsewhere {
        source.has_no_effect(&setting.written);
    }
    notes.extend(meaning.note);
    source.variables.extend(meaning.variable.map(|(name, value)| (name.into(), value.into())));
    for (name, value) in meaning.flags {
        match value {
            Some(value) => words.extend(word(flags, source, &Setting::new(&setting.written, name, value))?),
            None => words.push((name.into(), None)),
        }
    }
    Ok(words)
}

/// `None` if the setting has no effect, which is then noted in `source`.
fn word(
    flags: &Flags,
    source: &mut ConfigSource,
    setting: &Setting,
) -> anyhow::Result<Option<(String, Option<OsString>)>> {
    let name = &*setting.name;
    let chosen = |word| Ok(Some((name.to_owned(), word)));
    if name == MODEL {
        return chosen(Some(model(source, setting.value.clone().context("it needs a value")?)));
    }
    let may_be_in_a_file = |flag: &clap::Arg| !flag.is_hide_set() && !["config", "help"].contains(&name);
    let Some(flag) = flags.find(name).filter(|flag| source.kind == SourceKind::Typed || may_be_in_a_file(flag)) else {
        match flags.commands().any(|command| flags::find(command, name).is_some()) {
            true => source.has_no_effect(&setting.written),
            false => source.pass_over(setting)?,
        }
        return Ok(None);
    };
    if name == "lib-dirs" {
        library_folders(source, setting)?;
        return Ok(None);
    }
    let mut word = OsString::from(format!("--{name}"));
    let is_switch = !flag.get_action().takes_values();
    if is_switch || (flag.is_require_equals_set() && setting.truth().is_some()) {
        return chosen(setting.truth().context("expected true or false")?.then_some(word));
    }
    let mut value = setting.value.clone().context("it needs a value")?;
    if takes_a_path(flag) && !is_none(Path::new(&value)) {
        let needed =
            |path: &Path| path.exists() || source.kind != SourceKind::Foreign || !OPTIONAL_FILES.contains(&name);
        match paths::locate(&value, source).filter(|path| needed(path)) {
            Some(path) => value = path.into(),
            // A server must not start without the keys that it had, nor with other prompts.
            None if ["api-key-file", "chat-template-file"].contains(&name) => bail!("the file is not on this machine"),
            None => {
                source.idle.push(format!("{} (not found)", setting.written));
                return Ok(None);
            }
        }
    }
    word.extend(["=".into(), value]);
    chosen(Some(word))
}

/// Hands the folders to the driver, in this process and in the engine's, by its variable.
fn library_folders(source: &mut ConfigSource, setting: &Setting) -> anyhow::Result<()> {
    setting.value.as_ref().context("it needs a value")?;
    let mut folders = Vec::new();
    for written in setting.text().split(',').map(str::trim).filter(|written| !written.is_empty()) {
        match paths::locate(written.as_ref(), source).filter(|folder| folder.is_dir()) {
            Some(folder) => folders.push(folder),
            None if source.kind == SourceKind::Foreign => source.idle.push(format!("{} (not found)", setting.written)),
            None => bail!("there is no folder {written:?}"),
        }
    }
    if !folders.is_empty() {
        let list = std::env::join_paths(folders)?.to_string_lossy().into_owned();
        source.variables.push((cuesta_driver::FOLDERS_VARIABLE.into(), list));
    }
    Ok(())
}

/// A path from a file starts at that file. What is not found there may be a hub name or a short name.
fn model(source: &ConfigSource, name: OsString) -> OsString {
    let is_gguf = |path: &Path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
    let is_hub_file = name.as_encoded_bytes().contains(&b':');
    match paths::locate(&name, source).filter(|path| path.exists() || (is_gguf(path) && !is_hub_file)) {
        Some(path) if source.folder.is_some() => path.into(),
        _ if name.as_encoded_bytes().starts_with(b"-") => Path::new(".").join(name).into(),
        _ => name,
    }
}
