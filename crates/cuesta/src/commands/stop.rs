//! `cuesta stop`: ends a server that runs from this home folder, as Ctrl-C would.

use anyhow::bail;

use crate::remote::{client, running};

#[derive(clap::Args)]
pub struct Args {
    /// Which of several servers to stop
    #[arg(long, conflicts_with = "all")]
    url: Option<String>,
    /// Stop every one
    #[arg(long)]
    all: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut servers = running::servers();
    if let Some(url) = args.url.as_deref().map(client::base_url).transpose()? {
        servers.retain(|server| server.url() == url || server.url() == url.replace("//localhost:", "//127.0.0.1:"));
        if servers.is_empty() {
            bail!("no server of this CUESTA_HOME listens at {url}; `cuesta status` lists those that do");
        }
    }
    match &servers[..] {
        [] => say!("No server is running."),
        [_, _, ..] if !args.all => bail!("{}, or pass --all", running::several(&servers)),
        _ => {}
    }
    for server in servers {
        server.stop()?;
        say!("Stopped the server at {}.", server.url());
    }
    Ok(())
}
