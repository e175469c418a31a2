//! `cuesta serve`: the HTTP server.

mod engine_process;

use std::path::PathBuf;

use anyhow::Context;
use cuesta_server::{ChatDefaults, Effort, PictureSources, Server, Settings};

pub use self::engine_process::SupervisionFlags;
use crate::access_flags::AccessFlags;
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
    /// The folder in which /slots saves conversations [default: none, and saving is refused]
    #[arg(long, value_name = "FOLDER")]
    slot_save_path: Option<PathBuf>,
    /// Write the text of every prompt to the log
    #[arg(long)]
    log_prompts: bool,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    conversations: ConversationFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    media: MediaFlags,
    #[command(flatten)]
    supervision: SupervisionFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Chats (for what a request leaves out)")]
struct ChatFlags {
    /// How long the model thinks first [default: its template's]
    #[arg(long, value_name = "none|low|medium|high")]
    reasoning_effort: Option<Effort>,
    /// The most tokens of thinking; 0 is no thinking, and -1 no cap
    #[arg(long, value_name = "TOKENS", default_value_t = -1, allow_negative_numbers = true)]
    reasoning_budget: i64,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pictures by address (by default, a request must hold its pictures)")]
struct MediaFlags {
    /// Hosts from which a request may have pictures fetched, each with or without a port; * is any
    #[arg(long, alias = "allowed-media-domains", value_name = "HOSTS", value_delimiter = ',')]
    media_hosts: Vec<String>,
    /// A folder from which a request may have pictures read, as file://NAME
    #[arg(long, value_name = "FOLDER")]
    media_path: Option<PathBuf>,
}

impl MediaFlags {
    fn sources(self) -> anyhow::Result<PictureSources> {
        if let Some(path) = self.media_path.as_ref().filter(|path| !path.is_dir()) {
            anyhow::bail!("--media-path {} is not a folder", path.display());
        }
        if let Some(host) = self.media_hosts.iter().find(|host| host.trim_end_matches('/').contains('/')) {
            anyhow::bail!("--media-hosts takes names such as example.com or example.com:8000, not {host:?}");
        }
        Ok(PictureSources { hosts: self.media_hosts, folder: self.media_path })
    }
}

impl ChatFlags {
    fn defaults(&self) -> anyhow::Result<ChatDefaults> {
        let variables = serde_json::from_str(self.chat_template_kwargs.as_deref().unwrap_or("{}"));
        let variables = variables.context("--chat-template-kwargs is not valid JSON")?;
        let mut defaults = ChatDefaults::from_variables(variables).map_err(anyhow::Error::msg)?;
        defaults.effort = self.reasoning_effort.or(defaults.effort);
        match self.reasoning_budget {
            0 => defaults.effort = Some(Effort::Off),
            budget => defaults.thinking_budget = budget.try_into().ok(),
        }
        Ok(defaults)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args {
        host,
        port,
        alias,
        slot_save_path,
        log_prompts,
        serving,
        conversations,
        chat,
        access,
        media,
        supervision,
    } = args;
    if let Some(path) = &supervision.engine_for {
        return engine_process::run(path, &serving, &conversations);
    }
    let chat = chat.defaults()?;
    let settings = Settings {
        host,
        port,
        access: access.access()?,
        slot_folder: slot_save_path,
        picture_sources: media.sources()?,
        ..Settings::default()
    };
    let server = Server::bind(settings)?;
    let _notice = crate::running::announce(server.address());
    let starting = server.starting();
    server.run(move || {
        let mut model = serving.load_with(false, |file| {
            let engine = supervision.start(file, serving.load_options(), &[])?;
            starting.show(&engine);
            engine.await_ready().map_err(anyhow::Error::msg)?;
            Ok(engine)
        })?;
        model.name = alias.unwrap_or(model.name);
        (model.chat, model.log_prompts) = (chat, log_prompts);
        Ok(model)
    })
}
