//! For commands that talk to a running server.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde_json::Value;

use crate::flags::access::{NO_KEY, keys_from_environment};

/// For a question that a server answers at once.
const DEADLINE: Duration = Duration::from_secs(10);

/// From an address as users write it.
pub fn base_url(url: &str) -> anyhow::Result<String> {
    let url = url.trim().trim_end_matches('/').trim_end_matches("/v1");
    let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    if !url.starts_with("http://") {
        bail!("--url must be the server's own address, which begins with http://");
    }
    Ok(url)
}

/// Clients refuse to start with no key, and a server with none takes any.
pub fn key(flag: Option<String>) -> String {
    let keys = flag.or_else(keys_from_environment).unwrap_or_default();
    keys.split(',').map(str::trim).find(|key| !key.is_empty()).unwrap_or(NO_KEY).into()
}

pub fn agent(deadline: Duration) -> ureq::Agent {
    config().timeout_global(Some(deadline)).build().new_agent()
}

/// For a reply that may take any time, as long as it keeps coming.
pub fn streaming_agent(silence: Duration) -> ureq::Agent {
    config().timeout_per_read(Some(silence)).timeout_per_write(Some(silence)).build().new_agent()
}

/// It uses no proxy and follows no redirect, so the key goes nowhere else.
fn config() -> ureq::config::ConfigBuilder<ureq::typestate::AgentScope> {
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    config.timeout_connect(Some(DEADLINE))
}

/// The status and the JSON, or null, of a question about the server or about one of its models.
pub fn get(url: &str, path: &str, key: &str, model: Option<&str>) -> anyhow::Result<(u16, Value)> {
    let request = agent(DEADLINE).get(format!("{url}{path}")).query_pairs(model.map(|model| ("model", model)));
    let mut response =
        request.header("Authorization", format!("Bearer {key}")).call().with_context(|| no_server(url))?;
    let body = response.body_mut().read_to_string().with_context(|| no_server(url))?;
    Ok((response.status().as_u16(), serde_json::from_str(&body).unwrap_or_default()))
}

/// The model of a `/v1/models` reply that has this id, or else this alias.
pub fn model_named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    let (models, is_it) =
        (list["data"].as_array()?, |own: &Value| own.as_str().is_some_and(|own| own.eq_ignore_ascii_case(name)));
    let has_alias = |model: &&Value| model["aliases"].as_array().is_some_and(|aliases| aliases.iter().any(is_it));
    models.iter().find(|model| is_it(&model["id"])).or_else(|| models.iter().find(has_alias))
}

pub fn no_server(url: &str) -> String {
    format!("no server answers at {url}; start `cuesta serve`, or give its address with --url")
}

/// For a reply that is not the one that was wanted.
pub fn refusal(url: &str, status: u16, reply: &Value) -> anyhow::Error {
    match (status, reply["error"]["message"].as_str()) {
        (401, _) => anyhow!("the server at {url} wants another key; give it with --api-key"),
        (_, Some(message)) => {
            anyhow!("the server at {url} answers {status}: {}", one_line(message))
        }
        (_, None) => anyhow!("the program at {url} is not a cuesta server; give the right address with --url"),
    }
}

/// A server's words, with nothing that could steer a terminal or forge a log line.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
