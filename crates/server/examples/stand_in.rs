//! The real server and engine over a stand-in for the model, for testing clients and for timing the server alone.
//!
//! `stand_in SETTINGS` logs its address and serves until it is stopped. SETTINGS is a JSON object:
//!
//! - `answers`: pairs of a cue and an answer, which begins inside the reasoning.
//! - `vocabulary`: a GGUF file whose tokens to use, in place of one for each byte.
//! - `delay_seconds`: how long after the start the first step ends.
//! - `key` and `log_prompts`: as the flags of `cuesta serve`.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/protocol/script.rs"]
mod script;

use std::error::Error;
use std::time::Duration;

use cuesta_formats::Gguf;
use cuesta_server::{Server, ServerError, Settings};
use script::Script;
use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    let wanted: Value = serde_json::from_str(&std::env::args().nth(1).ok_or("give the settings, as JSON")?)?;
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).with_target(false).init();
    let answers: Vec<(String, String)> = serde_json::from_value(wanted["answers"].clone())?;
    let answers = answers.into_iter().map(|(cue, answer)| (cue, format!("\n{answer}"))).collect();
    let mut script = Script { answers, context: 262_144, rows: 8192, ..Script::thinking("") };
    if let Some(path) = wanted["vocabulary"].as_str() {
        script.vocabulary = Gguf::open(std::path::Path::new(path))?.header().metadata().clone();
    }
    if let Some(delay) = wanted["delay_seconds"].as_u64().map(Duration::from_secs) {
        let (hold, gate) = std::sync::mpsc::channel();
        script.gate = Some(gate);
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            drop(hold);
        });
    }
    let mut settings = Settings { port: 0, ..Settings::default() };
    wanted["key"].as_str().into_iter().for_each(|key| settings.access.add_key(key));
    Ok(Server::bind(settings)?.run(move || {
        let mut model = script.into_model();
        model.log_prompts = wanted["log_prompts"] == true;
        Ok::<_, ServerError>(model)
    })?)
}
