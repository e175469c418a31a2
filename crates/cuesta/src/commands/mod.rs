//! The subcommands. Each is a module with its `Args` and a `run`.

mod bench;
mod calibrate;
mod completions;
mod connect;
mod conversations;
mod devices;
mod doctor;
mod inspect;
mod list;
mod plan;
mod pull;
mod rm;
mod run;
mod score;
mod selftest;
mod serve;
mod status;
mod stop;

use crate::devices::hip_search;
use crate::flags::engine::EngineFlags;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one value, for the life of the process")]
pub enum CuestaCommand {
    /// Serve a model over HTTP, with OpenAI's and Anthropic's APIs
    Serve(serve::Args),
    /// Print or write the settings that point a coding agent at a running server
    Connect(connect::Args),
    /// Chat in the terminal, or answer one prompt
    Run(run::Args),
    /// Recommend a model for this PC, or show how one would run and where its memory would go
    Plan(plan::Args),
    /// Download a model with its draft layer and vision encoder, or list the short names
    Pull(pull::Args),
    /// List the models on this PC, other programs' too, and the disk space in use
    #[command(alias = "ls")]
    List(list::Args),
    /// Delete models that cuesta has downloaded
    Rm(rm::Args),
    /// Show the running servers and their models
    #[command(alias = "ps")]
    Status(status::Args),
    /// Stop the running server
    Stop(stop::Args),
    /// Show what a model is, and whether it loads
    Inspect(inspect::Args),
    /// Print next-token log-probabilities, or the perplexity of a text
    Score(score::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Find this machine's fastest settings, and keep them for later starts
    Calibrate(calibrate::Args),
    /// List the conversations that are stored on disk, or delete them
    Conversations(conversations::Args),
    /// List the GPUs, and why one cannot be used
    Devices(devices::Args),
    /// Check the driver, memory and disk, and print a report for a bug tracker
    Doctor(doctor::Args),
    /// Check every kernel on the GPU against the CPU, and print a report for a bug tracker
    Selftest(selftest::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl CuestaCommand {
    /// For a command that opens a GPU in its own process.
    pub fn hip_environment(&self) -> hip_search::Environment {
        let for_load = |flags: &EngineFlags| hip_search::for_load(&flags.options(), hip_search::DEADLINE);
        match self {
            CuestaCommand::Plan(args) => for_load(&args.engine),
            CuestaCommand::Score(args) => for_load(&args.engine),
            CuestaCommand::Bench(args) => for_load(&args.engine),
            CuestaCommand::Devices(_) | CuestaCommand::Doctor(_) | CuestaCommand::Selftest(_) => {
                hip_search::showing_all()
            }
            _ => Vec::new(),
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        // The others supervise their engine, or give the driver a deadline of their own.
        if matches!(self, CuestaCommand::Plan(_) | CuestaCommand::Score(_) | CuestaCommand::Bench(_)) {
            crate::devices::driver_watch::start();
        }
        match self {
            CuestaCommand::Serve(args) => serve::run(args),
            CuestaCommand::Connect(args) => connect::run(args),
            CuestaCommand::Run(args) => run::run(args),
            CuestaCommand::Pull(args) => pull::run(args),
            CuestaCommand::List(args) => list::run(args),
            CuestaCommand::Rm(args) => rm::run(args),
            CuestaCommand::Status(args) => status::run(args),
            CuestaCommand::Stop(args) => stop::run(args),
            CuestaCommand::Inspect(args) => inspect::run(args),
            CuestaCommand::Plan(args) => plan::run(args),
            CuestaCommand::Score(args) => score::run(args),
            CuestaCommand::Bench(args) => bench::run(args),
            CuestaCommand::Calibrate(args) => calibrate::run(args),
            CuestaCommand::Conversations(args) => conversations::run(args),
            CuestaCommand::Devices(args) => devices::run(args),
            CuestaCommand::Doctor(args) => doctor::run(args),
            CuestaCommand::Selftest(args) => selftest::run(args),
            CuestaCommand::Completions(args) => completions::run(args),
        }
    }
}
