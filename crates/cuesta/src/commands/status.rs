//! `cuesta status`: the servers that run, and what they are doing.

use serde_json::{Value, json};

use crate::remote::{client, running};

#[derive(clap::Args)]
pub struct Args {
    /// A server's address [default: every one that runs from this CUESTA_HOME]
    #[arg(long)]
    url: Option<String>,
    /// The server's key, if it has one [default: $CUESTA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let key = client::key(args.api_key);
    let servers = match &args.url {
        Some(url) => vec![ask(&client::base_url(url)?, &key)?],
        None => {
            // One that hangs must not hide the others.
            let silent = |url: &str, error| {
                let detail = crate::describe(&error);
                json!({"url": url, "state": "silent", "detail": detail, "models": []})
            };
            let urls = running::servers().into_iter().map(|server| server.url());
            urls.map(|url| ask(&url, &key).unwrap_or_else(|error| silent(&url, error))).collect()
        }
    };
    match args.json {
        true => say!("{:#}", json!({"servers": servers})),
        false if servers.is_empty() => say!("No server is running. `cuesta serve` starts one."),
        false => servers.iter().for_each(print),
    }
    Ok(())
}

fn ask(url: &str, key: &str) -> anyhow::Result<Value> {
    let report = |state: &str, detail: &Value, models: Vec<Value>| {
        Ok(json!({"url": url, "state": state, "detail": detail, "models": models}))
    };
    let (status, health) = client::get(url, "/health", key, None)?;
    match (status, &health["error"]["message"]) {
        (200, _) if health["service"] == "cuesta" => {}
        (503, _) if health["status"] == "loading" => return report("loading", &health["stage"], Vec::new()),
        (503, message @ Value::String(_)) => return report("failed", message, Vec::new()),
        _ => return Err(client::refusal(url, status, &health)),
    }
    let (status, list) = client::get(url, "/v1/models", key, None)?;
    if status == 401 {
        let model = json!({"id": health["model"], "device": health["device"], "context": health["max_context"]});
        return report("ready", &"give --api-key to see its requests and other models".into(), vec![model]);
    }
    let describe = |model: &Value| {
        let [health, status] = ["/health", "/status"].map(|path| client::get(url, path, key, model["id"].as_str()));
        let about = json!({"id": model["id"], "device": health?.1["device"], "context": model["context_length"]});
        Ok(crate::output::joined(about, status?.1))
    };
    report(
        "ready",
        &Value::Null,
        list["data"].as_array().into_iter().flatten().map(describe).collect::<anyhow::Result<_>>()?,
    )
}

fn print(server: &Value) {
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(client::one_line);
    let detail = text(&server["detail"]).map_or(String::new(), |detail| format!(" ({detail})"));
    say!("{}: {}{detail}", text(&server["url"]).unwrap_or_default(), text(&server["state"]).unwrap_or_default());
    for model in server["models"].as_array().into_iter().flatten() {
        let is_loaded = model["phase"] != "unloaded";
        let count = |key: &str| model[key].as_u64().filter(|&count| count > 0).map(|count| format!("{count} {key}"));
        let speed = model["predicted_per_second"].as_f64().filter(|&speed| is_loaded && speed > 0.0);
        let parts = [
            text(&model["phase"]),
            text(&model["device"]).filter(|_| is_loaded).map(|device| format!("on {device}")),
            model["context"].as_u64().map(|tokens| format!("context {tokens}")),
            count("running"),
            count("queued"),
            speed.map(|speed| format!("last answer at {speed:.1} tok/s")),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        say!("  {}: {}", text(&model["id"]).unwrap_or_default(), parts.join(", "));
    }
}
