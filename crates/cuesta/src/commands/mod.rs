//! The subcommands. Each is a module with its `Args` and a `run`.

#[derive(clap::Subcommand)]
pub enum Command {
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
        }
    }
}
