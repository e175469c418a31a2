//! The subcommands. Each is a module with its `Args` and a `run`.

mod bench;
mod connect;
mod inspect;
mod pull;
mod run;
mod score;
mod serve;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one value, for the life of the process")]
pub enum Command {
    /// Serve a model over HTTP, with OpenAI's and Anthropic's APIs
    Serve(serve::Args),
    /// Print or write the settings that point a coding agent at a running server
    Connect(connect::Args),
    /// Chat in the terminal, or answer one prompt
    Run(run::Args),
    /// Download a model, or list the short names
    Pull(pull::Args),
    /// Show what a model is, and whether it loads
    Inspect(inspect::Args),
    /// Print next-token log-probabilities, or the perplexity of a text
    Score(score::Args),
    /// Measure prompt and decode speed
    Bench(bench::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Command::Serve(args) => serve::run(args),
            Command::Connect(args) => connect::run(args),
            Command::Run(args) => run::run(args),
            Command::Pull(args) => pull::run(args),
            Command::Inspect(args) => inspect::run(args),
            Command::Score(args) => score::run(args),
            Command::Bench(args) => bench::run(args),
        }
    }
}
