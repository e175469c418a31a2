//! `cuesta serve`: the HTTP server.

mod several;
mod welcome;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use cuesta_engine::Engine;
use cuesta_formats::Gguf;
use cuesta_server::{ChatDefaults, Effort, EffortPosition, ImageSources, ServedModel, Server, Settings};

use self::several::SeveralFlags;
use crate::engine_process::EngineSettings;
use crate::flags::access::AccessFlags;
use crate::flags::conversations::ConversationFlags;
use crate::flags::numbers::whole;
use crate::flags::serving::ServingFlags;
use crate::flags::supervision::SupervisionFlags;
use crate::remote::running;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 or :: opens the server to the network
    #[arg(long, default_value_t = Settings::default().host)]
    host: String,
    /// 0 takes any free port, and logs it
    #[arg(long, default_value_t = Settings::default().port, value_parser = whole(0..=u16::MAX))]
    port: u16,
    /// Open the chat page once the model is ready; if a server of ours has the port, open its page and exit
    #[arg(long)]
    open: bool,
    /// The model's id in replies, then other names that it answers to [default: the name in its file]
    #[arg(short, long, value_name = "NAME,...")]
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
    several: SeveralFlags,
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
    #[arg(value_parser = whole(-1..=i64::from(i32::MAX)))]
    reasoning_budget: i64,
    /// Where the prompt names the effort; at its end, a change of level needs no prefill
    #[arg(long, value_name = "start|end", default_value = "start")]
    effort_position: EffortPosition,
    /// Keep the reasoning of all earlier turns in the prompt [default: its template's choice]
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    /// Keep only the reasoning since the user's last message
    #[arg(long)]
    no_reasoning_preserve: bool,
    /// Variables for the chat template, as a JSON object; a request's own win
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Images by address (by default, a request must hold its images)")]
struct MediaFlags {
    /// Hosts from which a request may have images fetched, each with or without a port; * is any
    #[arg(long, alias = "allowed-media-domains", value_name = "HOSTS", value_delimiter = ',')]
    media_hosts: Vec<String>,
    /// A folder from which a request may have images read, as file://NAME
    #[arg(long, value_name = "FOLDER")]
    media_path: Option<PathBuf>,
}

impl MediaFlags {
    fn sources(&self) -> anyhow::Result<ImageSources> {
        if let Some(path) = self.media_path.as_ref().filter(|path| !path.is_dir()) {
            anyhow::bail!("--media-path {} is not a folder", path.display());
        }
        if let Some(host) = self.media_hosts.iter().find(|host| host.trim_end_matches('/').contains('/')) {
            anyhow::bail!("--media-hosts takes names such as example.com or example.com:8000, not {host:?}");
        }
        Ok(ImageSources { hosts: self.media_hosts.clone(), folder: self.media_path.clone() })
    }
}

impl ChatFlags {
    fn defaults(&self) -> anyhow::Result<ChatDefaults> {
        let variables = serde_json::from_str(self.chat_template_kwargs.as_deref().unwrap_or("{}"));
        let variables = variables.context("--chat-template-kwargs is not valid JSON")?;
        let mut defaults = ChatDefaults::from_variables(variables).map_err(anyhow::Error::msg)?;
        defaults.effort = self.reasoning_effort.or(defaults.effort);
        defaults.effort_position = self.effort_position;
        if self.reasoning_preserve || self.no_reasoning_preserve {
            defaults.variables.insert("preserve_thinking".into(), self.reasoning_preserve.into());
        }
        match self.reasoning_budget {
            0 => defaults.effort = Some(Effort::Off),
            budget => defaults.thinking_budget = budget.try_into().ok(),
        }
        Ok(defaults)
    }
}

impl Args {
    fn engine_settings(&self, file: &Gguf) -> anyhow::Result<EngineSettings> {
        let mut settings = EngineSettings::new(file, &self.serving)?;
        (settings.conversations, settings.saves_slots) =
            (Some(self.conversations.clone()), self.slot_save_path.is_some());
        // A program that saves a slot by its number must know which one its request had.
        settings.load.backend.auto_sequences = self.serving.engine.leaves_parallel_open() && !settings.saves_slots;
        Ok(settings)
    }

    fn aliases(&self) -> impl Iterator<Item = &str> {
        self.alias.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty())
    }

    /// `known_as` is the name of its section, or the one under which it was found.
    fn open(
        &self,
        known_as: Option<&str>,
        start: impl FnOnce(&Arc<Gguf>) -> anyhow::Result<Engine>,
    ) -> anyhow::Result<ServedModel> {
        let chat = self.chat.defaults()?;
        let mut model = self.serving.load(false, |file| {
            running::note_model(&file.paths()[0]);
            start(file)
        })?;
        let mut names = self.aliases().chain(known_as).map(String::from);
        model.name = names.next().unwrap_or(model.name);
        let mut seen = HashSet::from([model.name.clone()]);
        model.aliases = names.chain(model.aliases).filter(|name| seen.insert(name.clone())).collect();
        (model.chat, model.log_prompts) = (chat, self.log_prompts);
        Ok(model)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.chat.defaults()?;
    let settings = Settings {
        host: args.host.clone(),
        port: args.port,
        access: args.access.access()?,
        slot_folder: args.slot_save_path.clone(),
        image_sources: args.media.sources()?,
        ..Settings::default()
    };
    let offers = args.several.offers(&args.serving.purpose())?;
    // A second double click means the server of the first.
    if let Some(server) = running::servers().iter().find(|server| args.open && server.address.port() == args.port) {
        tracing::info!("a server already runs at {}; `cuesta stop` ends it", server.url());
        welcome::open_page(server.address);
        return Ok(());
    }
    let server = Server::bind(settings)?;
    let _notice = running::announce(server.address(), server.stopper());
    let (address, opens_page) = (running::reachable(server.address()), args.open);
    let ready = move || welcome::greet(address, opens_page);
    if let Some(offers) = offers {
        return server.run_and_tell(|| offers.open(), ready);
    }
    let starting = server.starting();
    let load = move || {
        let model = args.open(None, |file| {
            let engine = args.supervision.start(args.engine_settings(file)?, None)?;
            starting.show(&engine);
            engine.await_ready().map_err(anyhow::Error::msg)?;
            Ok(engine)
        })?;
        Ok(vec![model])
    };
    server.run_and_tell(load, ready)
}
