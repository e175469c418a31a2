//! The commands and flags of `docs/reference.md`, from their definitions.
//!
//! A flag with no heading in `--help` is listed under its command. The others are listed once, by heading.

use clap::{Arg, Command, CommandFactory};

use super::{anchor, in_repository, read};
use crate::help;

const UPDATE: &str = "CUESTA_UPDATE_REFERENCE=1 cargo test -p cuesta --bin cuesta the_reference";
const TABLE_HEAD: &str = "| Flag | Meaning | Default |\n|---|---|---|\n";

/// One row of a table, with the commands that have the flag in just this form.
struct Row<'a> {
    group: &'a str,
    cells: [String; 3],
    commands: Vec<&'a str>,
}

fn is_listed(flag: &&Arg) -> bool {
    !flag.is_hide_set() && flag.get_long() != Some("help")
}

fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(names.into_iter().map(|name| format!("`{}`", name.as_ref()))).join(", ")
}

/// Help is plain text, in which a flag's name has no quotes and a star is a star.
fn markdown(text: &str) -> String {
    let word = |word: &str| {
        let name = word.trim_end_matches([',', ';', ':', '.']);
        if name.starts_with("--") || name == "*" { format!("`{name}`{}", &word[name.len()..]) } else { word.into() }
    };
    Vec::from_iter(text.split_whitespace().map(word)).join(" ")
}

/// The flag's spellings, its meaning and its default.
fn cells(flag: &Arg) -> [String; 3] {
    let short = flag.get_short().map(|letter| format!("-{letter}"));
    let aliases = flag.get_visible_aliases().unwrap_or_default().into_iter().map(|alias| format!("--{alias}"));
    let usage = flag.to_string().replace(['<', '>'], "");
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, stated_default) = match help.split_once(" [default: ") {
        Some((meaning, default)) => (meaning, Some(markdown(default.trim_end_matches(']')))),
        None => (help.as_str(), None),
    };
    let (mut meaning, mut default) = (markdown(meaning), String::new());
    if flag.get_action().takes_values() {
        let values = flag.get_possible_values();
        if !values.is_empty() && !flag.is_hide_possible_values_set() {
            let stop = if meaning.is_empty() { "" } else { ". " };
            meaning += &format!("{stop}Values: {}", quoted(values.iter().map(|value| value.get_name())));
        }
        default = quoted(flag.get_default_values().iter().map(|value| value.to_string_lossy()));
    }
    [quoted(short.into_iter().chain([usage]).chain(aliases)), meaning, stated_default.unwrap_or(default)]
}

fn line(cells: &[String; 3]) -> String {
    format!("| {} |\n", cells.each_ref().map(|cell| cell.replace('|', "\\|")).join(" | "))
}

/// A heading without its remark in brackets.
fn title(group: &str) -> &str {
    group.split_once(" (").map_or(group, |(title, _)| title)
}

fn grouped_rows<'a>(commands: &[&'a Command]) -> Vec<Row<'a>> {
    let mut rows: Vec<Row> = Vec::new();
    for command in commands {
        for flag in command.get_arguments().filter(is_listed) {
            let Some(group) = help::group(flag) else { continue };
            let cells = cells(flag);
            match rows.iter_mut().find(|row| row.group == group && row.cells == cells) {
                Some(row) => row.commands.push(command.get_name()),
                None => rows.push(Row { group, cells, commands: vec![command.get_name()] }),
            }
        }
    }
    rows
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn command_section(command: &Command) -> String {
    let name = command.get_name();
    let examples: String = help::examples(name).map(|line| format!("{line}\n")).collect();
    let mut text = format!("\n### cuesta {name}\n\n{}.\n\n```sh\n{examples}```\n", command.get_about().unwrap());
    let flags = || command.get_arguments().filter(is_listed);
    let mut own = Vec::from_iter(flags().filter(|flag| help::group(flag).is_none()));
    own.sort_by_key(|flag| !flag.is_positional());
    let own: String = own.into_iter().map(|flag| line(&cells(flag))).collect();
    if !own.is_empty() {
        text += &format!("\n{TABLE_HEAD}{own}");
    }
    let groups = distinct(flags().filter(|flag| !flag.is_global_set()).filter_map(help::group).map(title));
    if !groups.is_empty() {
        let links = Vec::from_iter(groups.iter().map(|title| format!("[{title}](#{})", anchor(title))));
        text += &format!("\nIt also takes: {}.\n", links.join(", "));
    }
    text
}

fn group_section(group: &str, rows: &[Row], command_count: usize) -> String {
    let rows = Vec::from_iter(rows.iter().filter(|row| row.group == group));
    let commands = distinct(rows.iter().flat_map(|row| row.commands.iter().copied()));
    let takers = if commands.len() == command_count { "every command".into() } else { quoted(&commands) };
    let remark = markdown(&group[title(group).len()..].replace(['(', ')'], ""));
    let remark = if remark.is_empty() { remark } else { format!("; {remark}") };
    let mut text = format!("\n### {}\n\nTaken by {takers}{remark}.\n\n{TABLE_HEAD}", title(group));
    for row in rows {
        let mut cells = row.cells.clone();
        if row.commands.len() < commands.len() {
            cells[1] += &format!(" (only {})", quoted(&row.commands));
        }
        text += &line(&cells);
    }
    text
}

fn generate() -> String {
    let mut program = crate::config::add_flags(crate::CommandLine::command());
    program.build();
    let is_shown = |command: &&Command| !command.is_hide_set() && command.get_name() != "help";
    let commands = Vec::from_iter(program.get_subcommands().filter(is_shown));
    let rows = grouped_rows(&commands);
    let mut text = String::from("\n## Commands\n");
    text.extend(commands.iter().map(|command| command_section(command)));
    text += "\n## Groups of flags\n";
    let groups = distinct(rows.iter().map(|row| row.group));
    text.extend(groups.into_iter().map(|group| group_section(group, &rows, commands.len())));
    text
}

#[test]
fn the_reference_is_current() {
    let path = in_repository("docs/reference.md");
    let page = read(&path);
    let (start, end) = (format!("<!-- Generated by: {UPDATE} -->\n"), "<!-- End of the generated part -->");
    let (before, _) = page.split_once(&start).expect("the page marks the start");
    let (_, after) = page.split_once(end).expect("the page marks the end");
    let current = format!("{before}{start}{}\n{end}{after}", generate());
    if std::env::var_os("CUESTA_UPDATE_REFERENCE").is_some() {
        std::fs::write(path, current).unwrap();
    } else {
        assert!(page == current, "docs/reference.md is out of date; run {UPDATE}");
    }
}
