//! A request's body, sent to a real server on loopback over a scripted model. The first byte chooses the route.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/server/tests/protocol"]
mod protocol {
    pub mod client;
    pub mod script;
}

use std::sync::LazyLock;

use cuesta_server::{Server, Settings};
use protocol::client::Exchange;
use protocol::script::Script;

const ROUTES: [&str; 10] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/completion",
    "/infill",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/v1/messages/count_tokens",
];

static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let server = Server::bind(Settings { port: 0, ..Settings::default() }).unwrap();
    server.publish(Script { context: 1500, ..Script::thinking("</think>{}") }.into_model());
    server
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&route, body)) = bytes.split_first() else { return };
    let route = ROUTES[usize::from(route.wrapping_sub(b'0')) % ROUTES.len()];
    let reply = Exchange::open(SERVER.address(), &format!("POST {route}"), body).rest();
    assert!(reply.starts_with("HTTP/1.0 200") || reply.starts_with("HTTP/1.0 4"), "{reply}");
});
