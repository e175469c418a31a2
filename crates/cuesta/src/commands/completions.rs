//! `cuesta completions`: a script that completes commands and flags, made from their definitions.

use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::program(), "cuesta", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
