//! Answers from a server that is already running, so that its model is not loaded a second time.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use cuesta_server::{Effort, Message, Role, TaskInput};
use serde_json::{Value, json};

use super::{Args, Reply};
use crate::output::joined;
use crate::remote::{client, running};

/// `run`'s own flags and the log's. With the sampling flags, these are what a request can carry.
const REQUEST_FLAGS: [&str; 11] = [
    "model",
    "prompt",
    "image",
    "system",
    "raw",
    "max-tokens",
    "reasoning-effort",
    "url",
    "api-key",
    "log-file",
    "trace",
];
const LOAD_DEADLINE: Duration = Duration::from_secs(600);
/// A server sends a keep-alive while a request waits.
const SILENCE: Duration = Duration::from_secs(300);

pub struct RemoteModel {
    pub url: String,
    /// `None` is the one that answered last.
    pub id: Option<String>,
    key: String,
}

impl RemoteModel {
    /// `None` if the model is to be loaded here.
    pub fn find(args: &Args) -> anyhow::Result<Option<RemoteModel>> {
        let (key, wanted) = (client::key(args.api_key.clone()), args.serving.model.as_deref());
        let sampling = args.serving.sampling.as_request();
        let is_for_a_load =
            |flag: &&String| !REQUEST_FLAGS.contains(&flag.as_str()) && sampling.get(flag.replace('-', "_")).is_none();
        let load_flag = crate::config::adopted().typed.iter().find(is_for_a_load);
        match args.url.as_deref() {
            Some(url) if url.eq_ignore_ascii_case("none") => return Ok(None),
            Some(url) => {
                load_flag.inspect(|flag| tracing::warn!("--{flag} has no effect, as the server has loaded the model"));
                return RemoteModel::at(client::base_url(url)?, &key, wanted, true).map(Some);
            }
            None => {}
        }
        let mut why_not = None;
        for server in running::servers() {
            // Two files may have one name.
            let file = wanted.map(Path::new).filter(|path| path.exists());
            let found = match (load_flag, file) {
                (Some(flag), _) => Err(anyhow::anyhow!("--{flag} cannot apply to the server at {}", server.url())),
                (_, Some(file)) if !server.serves(file) => {
                    Err(anyhow::anyhow!("the server at {} has another", server.url()))
                }
                _ => {
                    let name = file.and_then(|file| file.file_name()?.to_str()).or(wanted);
                    RemoteModel::at(server.url(), &key, name, wanted.is_none() || file.is_some())
                }
            };
            match found {
                Ok(model) => {
                    tracing::info!("using the server at {}; --url none loads the model here", model.url);
                    return Ok(Some(model));
                }
                Err(error) => why_not = Some(error),
            }
        }
        why_not.inspect(|error| tracing::info!("loading the model here: {}", crate::describe(error)));
        Ok(None)
    }

    /// `waits` is for a server that is still loading, which cannot say yet what it offers.
    fn at(url: String, key: &str, wanted: Option<&str>, waits: bool) -> anyhow::Result<RemoteModel> {
        let (start, mut has_said) = (Instant::now(), false);
        let list = loop {
            match client::get(&url, "/v1/models", key, None)? {
                (200, list) if list["data"].is_array() => break list,
                (503, _) if waits && start.elapsed() < LOAD_DEADLINE => {}
                (status, reply) => return Err(client::refusal(&url, status, &reply)),
            }
            if !std::mem::replace(&mut has_said, true) {
                tracing::info!("waiting for the server at {url}, which is loading its model");
            }
            std::thread::sleep(Duration::from_millis(200));
        };
        let named = |name| {
            let id = client::model_named(&list, name).and_then(|model| model["id"].as_str());
            id.map(String::from).with_context(|| format!("the server at {url} has no model {name:?}"))
        };
        let id = wanted.map(named).transpose()?;
        Ok(RemoteModel { url, id, key: key.into() })
    }

    pub fn answer(&self, args: &Args, input: TaskInput, reply: &mut Reply) -> anyhow::Result<()> {
        let (path, input) = match input {
            TaskInput::Conversation(chat) => {
                let messages = Vec::from_iter(chat.messages.iter().map(message));
                (
                    "chat/completions",
                    json!({"messages": messages, "reasoning_effort": chat.effort.and_then(effort_name)}),
                )
            }
            TaskInput::Text(text) => ("completions", json!({"prompt": text})),
            TaskInput::Tokens(tokens) => ("completions", json!({"prompt": tokens})),
        };
        let settings = json!({"model": self.id, "stream": true, "max_tokens": args.max_tokens});
        let body = joined(joined(input, settings), args.serving.sampling.as_request());
        let (url, request) = (&self.url, client::streaming_agent(SILENCE).post(format!("{}/v1/{path}", self.url)));
        let request = request.header("Authorization", format!("Bearer {}", self.key)).content_type("application/json");
        let mut response = request.send(body.to_string()).with_context(|| client::no_server(url))?;
        if response.status() != 200 {
            let refusal = serde_json::from_str(&response.body_mut().read_to_string().unwrap_or_default());
            return Err(client::refusal(url, response.status().as_u16(), &refusal.unwrap_or_default()));
        }
        let left = || format!("the server at {url} went away before the answer ended; its log says why");
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            let line = line.with_context(left)?;
            let Some(Ok(chunk)) = line.strip_prefix("data: ").map(serde_json::from_str::<Value>) else { continue };
            if let Some(message) = chunk["error"]["message"].as_str() {
                bail!("{}", client::one_line(message));
            }
            let choice = &chunk["choices"][0];
            reply.add_reasoning(choice["delta"]["reasoning_content"].as_str().unwrap_or_default());
            reply.add_content(choice["delta"]["content"].as_str().or(choice["text"].as_str()).unwrap_or_default())?;
            if let Some(reason) = choice["finish_reason"].as_str() {
                let (tokens, speed) =
                    (&chunk["timings"]["predicted_n"], chunk["timings"]["predicted_per_second"].as_f64());
                let summary = format!("{} generated ({:.1} tok/s)", tokens.as_u64().unwrap_or(0), speed.unwrap_or(0.0));
                return Ok(reply.finish(&summary, reason == "length", choice["stop_detail"] == "repetition")?);
            }
        }
        bail!(left())
    }
}

fn effort_name(effort: Effort) -> Option<&'static str> {
    match effort {
        Effort::Default => None,
        Effort::Off => Some("none"),
        Effort::Low => Some("low"),
        Effort::Medium => Some("medium"),
        Effort::High => Some("high"),
    }
}

/// In a terminal's chat, images come before the text.
fn message(message: &Message) -> Value {
    let role = match message.role {
        Role::System => "system",
        Role::Assistant => "assistant",
        _ => "user",
    };
    let image = |(_, image): &(usize, cuesta_image::Image)| {
        let url = format!("data:;base64,{}", BASE64_STANDARD.encode(image.file()));
        json!({"type": "image_url", "image_url": {"url": url}})
    };
    let content = match message.images.is_empty() {
        true => json!(message.content),
        false => message.images.iter().map(image).chain([json!({"type": "text", "text": message.content})]).collect(),
    };
    json!({"role": role, "content": content, "reasoning_content": message.reasoning})
}
