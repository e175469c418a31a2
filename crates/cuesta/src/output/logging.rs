//! Logs on standard error and perhaps in a file, at the level named by `CUESTA_LOG`.
//!
//! A file or a pipe gets each line with its date, in UTC, and its level. A terminal gets the local time of day.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use cuesta_system::console;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::flags::numbers::whole;

static FLAGS: OnceLock<LogFlags> = OnceLock::new();
static FILE: OnceLock<File> = OnceLock::new();

#[derive(Clone, Default, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Log")]
pub struct LogFlags {
    /// Also append the log to this file
    #[arg(long, global = true, value_name = "FILE", display_order = 900)]
    #[serde(with = "cuesta_system::optional_path")]
    log_file: Option<PathBuf>,
    /// Log free VRAM and RAM after each stage of the start; 2 also logs every call to the driver
    #[arg(long, global = true, value_name = "1|2", value_parser = whole(0..=2u8))]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1", display_order = 901)]
    trace: Option<u8>,
}

/// Writes to every place where the log goes. One that is full or closed does not silence the other.
pub struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(mut file) = FILE.get() {
            let _ = file.write_all(bytes);
        }
        io::stderr().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A line for a person: the time, a word if something is amiss, and the message.
struct Brief;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Brief {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: fmt::format::Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let (word, colour) = match *event.metadata().level() {
            Level::ERROR => ("error: ", "\x1b[31m"),
            Level::WARN => ("warning: ", "\x1b[33m"),
            _ => ("", ""),
        };
        let (colour, plain) = if out.has_ansi_escapes() && !word.is_empty() { (colour, "\x1b[0m") } else { ("", "") };
        write!(out, "{} {colour}{word}{plain}", chrono::Local::now().format("%H:%M:%S"))?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

/// What the log was started with.
pub fn flags() -> LogFlags {
    FLAGS.get().cloned().unwrap_or_default()
}

pub fn start(flags: &LogFlags) {
    FLAGS.get_or_init(|| flags.clone());
    let wanted = std::env::var("CUESTA_LOG").ok().filter(|level| !level.trim().is_empty());
    let level = wanted.as_deref().map(|level| level.trim().parse::<LevelFilter>());
    let trace = flags.trace.unwrap_or(0);
    let least = if trace > 0 { LevelFilter::INFO } else { LevelFilter::OFF };
    let opened = flags.log_file.as_ref().map(|path| {
        let file = File::options().create(true).append(true).open(path);
        (path, file.map(|file| FILE.get_or_init(|| file)))
    });
    let is_terminal = io::stderr().is_terminal();
    let in_full = fmt::layer().log_internal_errors(false).with_ansi(false).with_target(false);
    let in_full = in_full.with_writer(move || -> Box<dyn Write> {
        match FILE.get() {
            _ if !is_terminal => Box::new(Log),
            Some(file) => Box::new(file),
            None => Box::new(io::sink()),
        }
    });
    let brief = fmt::layer().log_internal_errors(false).with_ansi(console::shows_colour()).event_format(Brief);
    tracing_subscriber::registry()
        .with(level.clone().and_then(Result::ok).unwrap_or(LevelFilter::INFO).max(least))
        .with(in_full)
        .with(is_terminal.then(|| brief.with_writer(io::stderr)))
        .init();
    if let Some(Err(_)) = level {
        tracing::warn!("CUESTA_LOG must be off, error, warn, info, debug or trace; using info");
    }
    if let Some((path, Err(error))) = opened {
        tracing::warn!("logging to standard error alone, as {} cannot be opened: {error}", path.display());
    }
    crate::output::trace::start(trace);
}
