//! Runs mixture-of-experts models far larger than the GPU.
//!
//! Results go to standard output, and logs and progress to standard error.

#[macro_use]
mod output;

mod advice;
mod child;
mod commands;
mod config;
mod devices;
mod engine_process;
mod flags;
mod help;
#[cfg(test)]
mod manual;
mod models;
mod remote;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser};
use cuesta_system::console;

/// Each turn of a long conversation makes tens of thousands of small values, for which the system's allocator is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} (GPU targets: {})", env!("CARGO_PKG_VERSION"), devices::gpus::targets()));

#[derive(Parser)]
#[command(name = "cuesta", version = VERSION.as_str(), about, args_override_self = true)]
struct CommandLine {
    #[command(subcommand)]
    command: commands::CuestaCommand,
    #[command(flatten)]
    log: output::logging::LogFlags,
}

fn program() -> clap::Command {
    help::arrange(config::add_flags(CommandLine::command()))
}

fn main() -> ExitCode {
    cuesta_system::process::keep_full_speed();
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if let [flag, model] = &words[..]
        && flag == engine_process::FLAG
    {
        engine_process::main(model.as_ref());
    }
    if let [flag, choice] = &words[..]
        && flag == advice::pc::FLAG
    {
        advice::pc::main(choice);
    }
    if words == [devices::hip_search::FLAG] {
        devices::hip_search::main();
    }
    if !(words.is_empty() && console::is_own_window()) {
        return run(words);
    }
    // A double click can give no command, and its window would take an error with it.
    let outcome = run(vec!["serve".into(), "--open".into()]);
    if outcome != ExitCode::SUCCESS {
        let _ = writeln!(io::stderr(), "Press a key to close this window.");
        console::input_comes_within(Duration::from_secs(3600));
    }
    outcome
}

fn run(words: Vec<OsString>) -> ExitCode {
    let settings = match config::resolve(&program(), words, &config::Variables::of_this_process()) {
        Ok(settings) => settings,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", describe(&error));
            return ExitCode::from(2);
        }
    };
    let matches = program().get_matches_from(["cuesta".into()].iter().chain(&settings.words));
    let command_line = CommandLine::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // SAFETY: no other thread has been started.
    unsafe { settings.adopt() };
    output::logging::start(&command_line.log);
    config::adopted().notes.iter().for_each(|note| tracing::info!("{note}"));
    config::adopted().warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let hip = command_line.command.hip_environment();
    // SAFETY: there is still no other thread.
    unsafe { devices::hip_search::adopt(hip) };
    match command_line.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) if error.is::<models::first_run::Declined>() => {
            let _ = writeln!(io::stderr(), "{error}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = output::logging::Log.write_all(format!("error: {}\n", describe(&error)).as_bytes());
            ExitCode::FAILURE
        }
    }
}

/// The chain of causes, less those that an outer message already quotes.
fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Whether the reader of our output left, as `head` does. Only a bare error counts: one with context, such as a
/// download's, is about another pipe.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next();
    let kind = outermost.and_then(|error| match error.downcast_ref::<serde_json::Error>() {
        Some(error) => error.io_error_kind(),
        None => error.downcast_ref::<io::Error>().map(io::Error::kind),
    });
    kind == Some(io::ErrorKind::BrokenPipe)
}

#[test]
fn every_released_flag_is_still_taken_and_every_new_one_is_listed() {
    let mut program = program();
    program.build();
    let mut present = std::collections::BTreeSet::new();
    for command in program.get_subcommands().filter(|command| command.get_name() != "help") {
        for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
            let long = flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten());
            let names = long.map(|name| format!("--{name}")).chain(flag.get_short().map(|letter| format!("-{letter}")));
            present.extend(names.map(|name| (command.get_name(), name)));
        }
    }
    let listed = include_str!("../../../tests/fixtures/flags.txt").lines().filter_map(|line| line.split_once(": "));
    let listed =
        listed.flat_map(|(command, names)| names.split(' ').map(move |name| (command, name.to_owned()))).collect();
    assert_eq!(Vec::from_iter(present.symmetric_difference(&listed)), Vec::<&(&str, String)>::new());
}
