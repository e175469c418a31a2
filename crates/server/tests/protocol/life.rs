//! Starting, waiting, failing and stopping.

use std::sync::mpsc::channel;

use cuesta_server::ServerError;

use crate::script::POISON;
use crate::*;

#[test]
fn health_is_ok_only_while_a_request_would_be_served() {
    let server = bind();
    assert_eq!((get(&server, "/health").0, send(&server, CHAT, json!({})).json().0), (503, 503));

    server.publish(Script::new("").into_model());
    assert_eq!(get(&server, "/health").1["status"], "ok");
    assert_eq!(get(&server, "/v1/models").1["data"][0], get(&server, "/v1/models/any/name").1);
    assert_eq!(get(&server, "/models").1["data"][0]["meta"]["n_ctx"], 1000);

    let events = send(&server, COMPLETIONS, json!({"prompt": POISON, "stream": true})).events();
    assert!(events[0]["error"]["message"].as_str().unwrap().contains("the card fell off"));
    assert_eq!((get(&server, "/health").0, send(&server, CHAT, json!({})).json().0), (503, 503));
}

#[test]
fn a_waiting_stream_is_opened_and_kept_alive() {
    let (hold, gate) = channel();
    let server = serve(Script { gate: Some(gate), ..Script::new("a") });
    let mut exchange = send(&server, CHAT, json!({"stream": true}));
    exchange.skip_to("assistant");
    exchange.skip_to(": keep-alive");
    drop(hold);
    assert_eq!(exchange.events()[0]["choices"][0]["delta"]["content"], "a");
}

#[test]
fn a_full_queue_answers_429() {
    let (hold, gate) = channel();
    let server = serve(Script { gate: Some(gate), ..Script::new("") });
    let mut batches = [(); 2].map(|()| send(&server, CHAT, json!({"n": 128, "stream": true})));
    batches.iter_mut().for_each(|batch| batch.skip_to("assistant"));
    let response = send(&server, CHAT, json!({"n": 2})).rest();
    assert!(response.contains(" 429 ") && response.contains("retry-after"), "{response}");
    drop(hold);
}

#[test]
fn a_closed_socket_stops_the_work() {
    for stream in [false, true] {
        let script = Script { context: usize::MAX, ..Script::new("") };
        let seen = script.seen.clone();
        let server = serve(script);
        let endless = send(&server, COMPLETIONS, json!({"ignore_eos": true, "stream": stream}));
        let start = std::time::Instant::now();
        while seen.lock().unwrap().is_empty() {
            assert!(start.elapsed() < client::DEADLINE);
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(endless);
        ask(&server, CHAT, json!({}));
    }
}

#[test]
fn a_stop_ends_streams_with_an_error_event() {
    let server = serve(Script { context: usize::MAX, ..Script::new("a") });
    let mut endless = send(&server, COMPLETIONS, json!({"ignore_eos": true, "stream": true}));
    endless.skip_to("\"text\":\"a\"");
    drop(server);
    assert!(endless.events().last().unwrap()["error"]["message"].as_str().unwrap().contains("shutting down"));
}

#[test]
fn a_port_in_use_is_explained() {
    let server = bind();
    let second = Server::bind(Settings { port: server.address().port(), ..Settings::default() });
    assert!(matches!(second, Err(ServerError::PortInUse { .. })));
}
