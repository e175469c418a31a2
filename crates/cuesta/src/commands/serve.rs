//! `cuesta serve`: the HTTP server.

use cuesta_server::{ServedModel, Server, Settings};

use crate::conversation_flags::ConversationFlags;
use crate::serving::ServingFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value_t = Settings::default().host)]
    host: String,
    /// 0 takes any free port, and logs it
    #[arg(long, default_value_t = Settings::default().port)]
    port: u16,
    /// The model's id in replies [default: the name in its file]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    conversations: ConversationFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { host, port, alias, serving, conversations } = args;
    Server::bind(Settings { host, port, ..Settings::default() })?.run(move || {
        let model = serving.load_with(false, Some(&conversations))?;
        Ok(ServedModel { name: alias.unwrap_or(model.name), ..model })
    })
}
