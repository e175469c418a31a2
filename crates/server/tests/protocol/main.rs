//! The real server on loopback, over a scripted model.

mod answers;
mod client;
mod life;
mod refusals;
mod script;

use std::time::Duration;

use cuesta_server::{Server, Settings};
use serde_json::{Value, json};

use client::Exchange;
use script::Script;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn bind() -> Server {
    Server::bind(Settings { port: 0, keep_alive: Duration::from_millis(20), ..Settings::default() }).unwrap()
}

fn serve(script: Script) -> Server {
    let server = bind();
    server.publish(script.into_model());
    server
}

/// A request that both endpoints accept, with `fields` laid over it.
fn request(fields: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "hi"}], "prompt": "hi<|answer|>"});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn send(server: &Server, path: &str, fields: Value) -> Exchange {
    Exchange::post(server.address(), path, &request(fields))
}

#[track_caller]
fn ask(server: &Server, path: &str, fields: Value) -> Value {
    let (status, body) = send(server, path, fields).json();
    assert_eq!(status, 200, "{body}");
    body
}

fn get(server: &Server, path: &str) -> (u16, Value) {
    Exchange::open(server.address(), &format!("GET {path}"), b"").json()
}
