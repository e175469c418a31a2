//! Logs on standard error, at the level named by `CUESTA_LOG`.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;

pub fn start() {
    let wanted = std::env::var("CUESTA_LOG").ok().filter(|level| !level.trim().is_empty());
    let level = wanted.as_deref().map(|level| level.trim().parse::<LevelFilter>());
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        .log_internal_errors(false)
        .with_max_level(level.clone().and_then(Result::ok).unwrap_or(LevelFilter::INFO))
        .init();
    if let Some(Err(_)) = level {
        tracing::warn!("CUESTA_LOG must be off, error, warn, info, debug or trace; using info");
    }
}
