//! The routes of llama-server and Strata that tools and dashboards use.

use crate::script::{ANSWER, END};
use crate::*;

#[test]
fn text_becomes_tokens_and_back() {
    let server = serve(Script::new(""));
    let tokens = |fields| ask(&server, "/tokenize", fields)["tokens"].take();
    assert_eq!(tokens(json!({"content": "a<|im_end|>", "add_special": false})), json!([97, END]));
    assert_eq!(tokens(json!({"content": "<|im_end|>", "parse_special": false})), json!(b"<|im_end|>"));
    let pieces = json!([{"id": 97, "piece": "a"}, {"id": 0xc3, "piece": [0xc3]}, {"id": 0xa9, "piece": [0xa9]}]);
    assert_eq!(tokens(json!({"content": "aé", "with_pieces": true})), pieces);
    assert_eq!(ask(&server, "/detokenize", json!({"tokens": [0xc3, 0xa9, END]}))["content"], "é<|im_end|>");
    assert_eq!(ask(&server, "/apply-template", json!({}))["prompt"], "user:hi<|im_end|><|answer|>");
}

#[test]
fn raw_prompts_are_continued_and_gaps_filled() {
    let server = serve(Script::new("abc"));
    let reply = ask(&server, "/completion", json!({"prompt": [ANSWER], "stop": ["c"], "n_probs": 1}));
    assert_eq!([&reply["content"], &reply["stop_type"], &reply["stopping_word"]], ["ab", "word", "c"]);
    assert_eq!(reply["completion_probabilities"][1]["token"], "b");
    let events = send(&server, "/completion", json!({"n_predict": 2, "stream": true})).typed_events();
    assert_eq!((joined(&events, "/content"), joined(&events, "/stop_type")), ("ab".into(), "limit".into()));
    assert_eq!(events.last().unwrap()["timings"]["predicted_n"], 2);

    let script = Script { anchor: "<|fim_middle|>", ..Script::new("b") };
    let seen = script.seen.clone();
    let fields = json!({"input_prefix": "a", "input_suffix": "c", "prompt": "", "input_extra": [{"filename": "f", "text": "t"}]});
    assert_eq!(ask(&serve(script), "/infill", fields)["content"], "b");
    assert!(seen.lock().unwrap().starts_with("f\nt<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"));
}

#[test]
fn the_server_describes_itself_under_the_names_that_clients_read() {
    let server = serve(Script { sequences: 2, ..Script::thinking("</think>") });
    let tokens = ask(&server, CHAT, json!({}))["usage"]["prompt_tokens"].as_u64().unwrap();
    for (path, pointer, expected) in [
        ("/v1/models", "/data/0/max_model_len", json!(8000)),
        ("/models/scripted", "/context_length", json!(8000)),
        ("/models", "/data/0/status/value", json!("loaded")),
        ("/models", "/data/0/architecture/input_modalities", json!(["text"])),
        ("/health", "/max_context", json!(8000)),
        ("/health", "/api_key", json!(false)),
        ("/props", "/default_generation_settings/n_ctx", json!(8000)),
        ("/props", "/total_slots", json!(2)),
        ("/props", "/chat_template", json!(include_str!("chatml.jinja"))),
        ("/props", "/chat_template_caps/supports_tool_calls", json!(true)),
        ("/props", "/modalities/vision", json!(false)),
        ("/props", "/is_sleeping", json!(false)),
        ("/slots/", "/1", json!({"id": 1, "n_ctx": 8000, "is_processing": false, "n_prompt_tokens": 0})),
        ("/v1/status", "/queued", json!(0)),
        ("/monitor", "/status/fallbacks", json!([])),
    ] {
        assert_eq!(get(&server, path).1.pointer(pointer), Some(&expected), "{path} {pointer}");
    }
    send(&server, CHAT, json!({"n": 0})).json();
    for path in ["GET /metrics", "GET /metrics/prometheus"] {
        let metrics = Exchange::open(server.address(), path, b"").rest();
        let read = format!("llamacpp:prompt_tokens_total {tokens}");
        for line in [
            &read,
            "# TYPE vllm:num_requests_waiting gauge",
            "cuesta_requests_refused_total 1",
            "cuesta_conversation_daily_write_limit_bytes 0",
            "cuesta_conversation_written_today_bytes 0",
        ] {
            assert!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
        }
    }
}

#[test]
fn a_slot_is_saved_and_restored_inside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let start =
        || serve_with(Settings { slot_folder: Some(folder.path().join("slots")), ..settings() }, Script::new("a"));
    let (server, prompt) = (start(), json!({"prompt": format!("{}<|answer|>", "x".repeat(500))}));
    ask(&server, COMPLETIONS, prompt.clone());
    let saved = ask(&server, "/slots/0?action=save", json!({"filename": "mine.bin"}));
    assert_eq!(saved["n_written"], folder.path().join("slots/mine.bin").metadata().unwrap().len());
    for name in ["../a", "a/b", "a\\b", "c:a", "..", "", "NUL.txt", "com1", "a\n", &"a".repeat(201)] {
        assert_eq!(send(&server, "/slots/0?action=save", json!({"filename": name})).json().0, 400, "{name}");
    }

    let server = start();
    assert_eq!(send(&server, "/slots/0?action=restore", json!({"filename": "other"})).json().0, 400);
    assert_eq!(
        ask(&server, "/slots/0?action=restore", json!({"filename": "mine.bin"}))["n_restored"],
        saved["n_saved"]
    );
    assert!(ask(&server, COMPLETIONS, prompt)["timings"]["cache_n"].as_u64() > Some(480));
    let (_, erased) = Exchange::open(server.address(), "POST /slots/0?action=erase", b"").json();
    assert_eq!(erased["n_erased"], saved["n_saved"]);
}

#[test]
fn a_body_may_come_in_chunks() {
    let server = serve(Script::new(""));
    let head = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n";
    let request = format!("{head}9\r\n{{\"content\r\n6\r\n\":\"a\"}}\r\n0\r\n\r\n");
    assert_eq!(Exchange::raw(server.address(), request.as_bytes()).json(), (200, json!({"tokens": [97]})));
}

#[test]
fn a_router_gets_the_tokens_that_the_model_would_read() {
    for (path, pointer) in [(CHAT, "/token_ids"), (RESPONSES, "/token_ids"), (COMPLETIONS, "/0/token_ids")] {
        let script = Script::new("");
        let (seen, server) = (script.seen.clone(), serve(script));
        let rendered = ask(&server, &format!("{path}/render"), json!({"stream": true}));
        assert_eq!(*seen.lock().unwrap(), "");
        ask(&server, path, json!({"max_tokens": 1}));
        let text = ask(&server, "/detokenize", json!({"tokens": rendered.pointer(pointer)}));
        assert_eq!(text["content"], *seen.lock().unwrap());
    }
}
