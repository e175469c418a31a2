//! `cuesta connect`: the settings that point a coding agent at a running server.

mod clients;
mod file;

use std::io::{self, Write};

use anyhow::Context;
use clients::{AgentClient, ServerTarget};
use serde_json::Value;

use crate::remote::{client, running};

const DEFAULT_URL: &str = "http://127.0.0.1:8080";
/// An agent's own instructions and tools take about 10,000 tokens.
const MIN_USEFUL_CONTEXT: u64 = 32_768;

#[derive(clap::Args)]
pub struct Args {
    client: AgentClient,
    /// The server's address [default: the one that runs from this CUESTA_HOME, or else http://127.0.0.1:8080]
    #[arg(long)]
    url: Option<String>,
    /// The server's key, if it has one [default: $CUESTA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Which of several models to use [default: the server's first]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Add the settings to the client's file, keeping its others and a copy of the old file
    #[arg(long)]
    write: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let url = match args.url {
        Some(url) => url,
        None if running::servers().iter().any(|server| server.url() == DEFAULT_URL) => DEFAULT_URL.into(),
        None => running::only_url()?.unwrap_or(DEFAULT_URL.into()),
    };
    let target = ask_server(&url, &client::key(args.api_key), args.model.as_deref())?;
    if target.context < MIN_USEFUL_CONTEXT {
        tracing::warn!("a context of {} tokens is too small for an agent; raise --max-context", target.context);
    }
    let (client, path) = (args.client, args.client.settings_path()?);
    if !args.write {
        io::stdout().write_all(client.merge("", &target)?.as_bytes())?;
        writeln!(io::stderr(), "These go in {}; --write adds them. Then run: {}", path.display(), client.command())?;
        return Ok(());
    }
    let cannot_change = || format!("cannot change {}; leave out --write and add the settings by hand", path.display());
    let backup = file::update(&path, |old| client.merge(old, &target)).with_context(cannot_change)?;
    let kept = backup.map_or(String::new(), |backup| format!(" The old file is {}.", backup.display()));
    writeln!(io::stderr(), "The settings are in {}.{kept} Now run: {}", path.display(), client.command())?;
    Ok(())
}

fn ask_server(url: &str, key: &str, wanted: Option<&str>) -> anyhow::Result<ServerTarget> {
    let url = client::base_url(url)?;
    let (status, reply) = client::get(&url, "/v1/models", key, None)?;
    let mut model = &reply["data"][0];
    if let Some((wanted, models)) = wanted.zip(reply["data"].as_array()) {
        let id = |model: &Value| model["id"].as_str().unwrap_or_default().to_owned();
        model = client::model_named(&reply, wanted).with_context(|| {
            format!("the server at {url} has no model {wanted:?}, only {:?}", Vec::from_iter(models.iter().map(id)))
        })?;
    }
    match (status, model["id"].as_str(), model["context_length"].as_u64()) {
        (200, Some(model), Some(context)) => Ok(ServerTarget { url, key: key.into(), model: model.into(), context }),
        (status, ..) => Err(client::refusal(&url, status, &reply)),
    }
}
