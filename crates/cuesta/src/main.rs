//! Runs mixture-of-experts models far larger than the graphics card.
//!
//! Results go to standard output, and logs and progress to standard error.

mod access_flags;
mod cache_flags;
mod commands;
mod conversation_flags;
mod draft_flags;
mod engine_flags;
mod logging;
mod model_choice;
mod serving;
mod sidecars;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cuesta", version, about)]
struct CommandLine {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let command_line = CommandLine::parse();
    logging::start();
    end_quietly_when_printing_to_a_closed_pipe();
    match command_line.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", describe(&error));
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

/// `println!` panics on a closed pipe. Restoring SIGPIPE would instead let any closed socket kill the server.
fn end_quietly_when_printing_to_a_closed_pipe() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        let closed = ["(os error 32)", "(os error 109)", "(os error 232)"].iter().any(|code| message.ends_with(code));
        if message.starts_with("failed printing to stdout") && closed {
            std::process::exit(0);
        }
        report(panic);
    }));
}
