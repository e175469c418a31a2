//! Questions about one subcommand's flags, answered from its clap definition.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Arg, Command};

/// The positional argument, which other programs give as a flag.
pub const MODEL: &str = "model";

pub fn runs_a_model(command: &Command) -> bool {
    command.get_arguments().any(|flag| flag.get_long() == Some("max-context"))
}

pub struct Flags {
    program: Command,
    command: Command,
}

impl Flags {
    pub fn new(program: &Command, name: &str) -> Flags {
        let mut program = program.clone();
        program.build();
        Flags { command: program.find_subcommand(name).expect("the caller found it").clone(), program }
    }

    pub fn name(&self) -> &str {
        self.command.get_name()
    }

    pub fn find(&self, name: &str) -> Option<&Arg> {
        find(&self.command, name)
    }

    pub fn find_short(&self, letter: char) -> Option<&Arg> {
        self.command.get_arguments().find(|flag| flag.get_short() == Some(letter))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        names(&self.command)
    }

    /// Every subcommand that a config file can be for.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.program.get_subcommands().filter(|command| runs_a_model(command) && !command.is_hide_set())
    }

    /// Why the flag's own parser refuses the word, if it does.
    pub fn refusal(&self, word: &OsString) -> Option<String> {
        let error = self.command.clone().try_get_matches_from([&self.name().into(), word]).err()?;
        let about_value = [ErrorKind::InvalidValue, ErrorKind::ValueValidation, ErrorKind::InvalidUtf8];
        about_value.contains(&error.kind()).then(|| {
            let text = error.to_string();
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("For more"));
            lines.collect::<Vec<_>>().join(" ").trim_start_matches("error: ").into()
        })
    }
}

pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let has_alias = |flag: &Arg| flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name));
    command.get_arguments().find(|flag| flag.get_long() == Some(name) || has_alias(flag))
}

pub fn names(command: &Command) -> impl Iterator<Item = &str> {
    let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
    shown.filter_map(Arg::get_long_and_visible_aliases).flatten()
}

pub fn takes_a_path(flag: &Arg) -> bool {
    flag.get_value_parser().type_id() == TypeId::of::<PathBuf>()
}

pub fn takes_paths(flag: &Arg) -> bool {
    takes_a_path(flag) && matches!(flag.get_action(), clap::ArgAction::Append)
}

/// The name that was probably meant.
pub fn nearest<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase().replace('_', "-");
    let likeness = |other: &str| {
        let other = other.replace('_', "-");
        let holds = name.len() >= 4 && other.contains(&name);
        strsim::normalized_damerau_levenshtein(&name, &other).max(if holds { 0.7 } else { 0.0 })
    };
    let close = names.map(|other| (likeness(other), other)).filter(|(likeness, _)| *likeness >= 0.7);
    close.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, other)| other)
}
