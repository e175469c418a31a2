//! Our own config file: flags as TOML keys, for every command or in a table for one.

use anyhow::bail;
use clap::Command;
use toml::de::{DeTable, DeValue};

use super::flags::{self, Flags, MODEL, nearest};
use super::setting::{ConfigSource, Setting, printable};

pub fn read(text: &str, mut source: ConfigSource, flags: &Flags) -> anyhow::Result<ConfigSource> {
    let line_at = |offset: usize| text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    // The parser's own message quotes the line, which may hold a key.
    let table = DeTable::parse(text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let hint = text.lines().nth(line - 1).filter(|line| line.contains('\\'));
        let hint = hint.map_or("", |_| "; put a Windows path in 'single quotes'");
        anyhow::anyhow!("line {line} is not valid TOML: {}{hint}", error.message().trim())
    })?;
    let every: Vec<_> = flags.commands().collect();
    let mut tables = vec![(table.get_ref(), every.clone())];
    let mut next = 0;
    while let Some((table, commands)) = tables.get(next).cloned() {
        for (key, value) in table {
            let (line, key) = (line_at(key.span().start), printable(key.get_ref()));
            if let (DeValue::Table(inner), 0) = (value.get_ref(), next) {
                let Some(&command) = every.iter().find(|command| command.get_name() == key) else {
                    let names: Vec<_> = every.iter().map(|command| command.get_name()).collect();
                    bail!("line {line}: [{key}] is not one of the commands {}", names.join(", "));
                };
                tables.push((inner, vec![command]));
                continue;
            }
            let name = key.to_ascii_lowercase().replace('_', "-");
            let has_it = |command: &&Command| name == MODEL || flags::find(command, &name).is_some();
            if !commands.iter().any(has_it) {
                let names = commands.iter().flat_map(|command| flags::names(command)).chain([MODEL]);
                match nearest(&name, names) {
                    Some(meant) => bail!("line {line}: there is no setting {key}; did you mean {meant}?"),
                    None => bail!("line {line}: there is no setting {key}; the keys are the flags that --help lists"),
                }
            }
            // A path may hold a comma, so each is a setting of its own.
            let values = match (value.get_ref(), flags.find(&name).is_some_and(flags::takes_paths)) {
                (DeValue::Array(items), true) => items.iter().map(|item| flat(item.get_ref())).collect(),
                (value, _) => flat(value).map(|value| vec![value]),
            };
            let Some(values) = values else {
                bail!("line {line}: {key} must be text, a number, true, false or a list of these");
            };
            if commands.iter().any(|command| command.get_name() == flags.name() && has_it(command)) {
                source.settings.retain(|earlier| earlier.name != name);
                source.settings.extend(values.into_iter().map(|value| Setting::new(&key, &name, value)));
            }
        }
        next += 1;
    }
    Ok(source)
}

/// The value as it would be typed.
fn flat(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string(),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Array(items) => items.iter().map(|item| flat(item.get_ref())).collect::<Option<Vec<_>>>()?.join(","),
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
