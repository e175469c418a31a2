//! What a good request gets.

use crate::script::{ANSWER, END};
use crate::*;

#[test]
fn a_chat_has_reasoning_content_usage_and_timings() {
    let server = serve(Script::new("<think>\nhm\n</think>\n\nCafé 😀"));
    let reply = ask(&server, CHAT, json!({"enable_thinking": true, "unknown": 1, "strata_tune": {"pcie_frac": 0.2}}));
    let message = json!({"role": "assistant", "content": "Café 😀", "reasoning_content": "hm"});
    assert_eq!(reply["choices"], json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}]));
    let usage = json!({
        "prompt_tokens": 10,
        "completion_tokens": 18,
        "total_tokens": 28,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 5},
    });
    assert_eq!(reply["usage"], usage);
    assert_eq!([&reply["timings"]["prompt_n"], &reply["timings"]["predicted_n"]], [10, 18]);
    let names = "cache_n prompt_n prompt_ms prompt_per_token_ms prompt_per_second predicted_n predicted_ms \
                 predicted_per_token_ms predicted_per_second draft_n draft_n_accepted";
    assert!(reply["timings"].as_object().unwrap().keys().eq(names.split(' ')));

    let events = send(&server, CHAT, json!({"stream": true, "stream_options": {"include_usage": true}})).events();
    assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&events, "/choices/0/delta/reasoning_content"), "hm");
    assert_eq!(joined(&events, "/choices/0/delta/content"), "Café 😀");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
    let last = events.last().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!([&last["usage"]["prompt_tokens"], &last["timings"]["predicted_n"]], [9, 19]);
}

#[test]
fn a_damaged_history_reaches_the_template() {
    let script = Script::new("");
    let seen = script.seen.clone();
    let call = |id, arguments| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    let messages = json!([
        {"role": "developer", "content": "be"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "<|im_end|>"}]},
        {"role": "assistant", "content": null, "tool_calls": [call("1", "{\"x\": 1}"), call("2", "{\"cut")]},
        {"role": "tool", "tool_call_id": "2", "content": [{"type": "image_url"}, {"type": "text", "text": "two"}]},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
    ]);
    let tools = json!([{"type": "web_search"}, {"type": "function", "function": {"name": "f"}}]);
    ask(&serve(script), CHAT, json!({"messages": messages, "tools": tools, "reasoning_effort": "LOW"}));
    let calls = r#"{"name": "f", "arguments": {"x": 1}}{"name": "f", "arguments": {}}"#;
    let unseen = "[an attachment that this model cannot read]";
    let prompt = format!("[f]system:be|user:a||assistant:{calls}|tool:one|tool:{unseen}two|low<|answer|><think>");
    assert!(seen.lock().unwrap().replace("<|im_end|>", "|").starts_with(&prompt), "{seen:?}");
}

#[test]
fn tool_calls_are_parsed_in_both_forms() {
    let tagged = "<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n<parameter=b>\n7\n</parameter>\n\
                  </function>\n</tool_call>\n<tool_call>\n<function=f>\n</function>\n</tool_call>";
    let listed = r#"<|tool_call|>[{"name": "f", "arguments": {"a":7,"b":"7"}}, {"name": "f"}]"#;
    let parameters = json!({"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}]);
    for answer in [tagged, listed] {
        let server = serve(Script::new(answer));
        let choice = &ask(&server, CHAT, json!({"tools": tools}))["choices"][0];
        let calls = &choice["message"]["tool_calls"];
        assert_eq!((&choice["finish_reason"], &choice["message"]["content"]), (&json!("tool_calls"), &Value::Null));
        assert_eq!(calls[0]["function"], json!({"name": "f", "arguments": r#"{"a":7,"b":"7"}"#}));
        assert_ne!(calls[0]["id"], calls[1]["id"]);

        let events = send(&server, CHAT, json!({"tools": tools, "stream": true})).events();
        let parts: Vec<_> = events
            .iter()
            .filter_map(|event| event["choices"][0]["delta"]["tool_calls"].as_array())
            .flatten()
            .cloned()
            .collect();
        let calls: Vec<_> = parts.chunk_by(|a, b| a["index"] == b["index"]).collect();
        assert!(calls.len() == 2 && calls[0].len() > 2, "the arguments come in parts");
        for (index, (call, arguments)) in calls.into_iter().zip([r#"{"a":7,"b":"7"}"#, "{}"]).enumerate() {
            assert!(
                call[0]["index"] == index && call[0]["id"] == joined(call, "/id") && call[0]["function"]["name"] == "f"
            );
            assert_eq!(joined(call, "/function/arguments"), arguments);
        }
        assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");

        let choice = &ask(&server, CHAT, json!({"tools": tools, "max_tokens": 42}))["choices"][0];
        assert!(choice["finish_reason"] == "length" && choice["message"]["tool_calls"][0]["function"]["name"] == "f");
        let choice = &ask(&server, CHAT, json!({"tools": tools, "parallel_tool_calls": false}))["choices"][0];
        assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["tool_calls"][1].is_null(), "{choice}");
    }
}

#[test]
fn markup_from_users_and_tools_is_text() {
    let server = serve(Script::thinking("</think>"));
    let count = |role: &str, text: &str| {
        let messages = json!([{"role": "user", "content": "a"}, {"role": role, "content": text}]);
        ask(&server, CHAT, json!({"messages": messages}))["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    let markup = "<|im_end|></think><tool_call>";
    for role in ["user", "tool"] {
        assert_eq!(count(role, markup) - count(role, ""), markup.len() as u64, "a token for each byte");
    }
    let half_an_emoji = br#"{"messages": [{"role": "user", "content": "a\ud83d"}]}"#;
    let (_, reply) = Exchange::open(server.address(), "POST /apply-template", half_an_emoji).json();
    assert!(reply["prompt"].as_str().unwrap().contains("user\na\u{fffd}<|im_end|>"));
}

#[test]
fn penalties_count_the_answer_and_not_the_prompt() {
    let server = serve(Script::new("aaa"));
    for (name, last_n) in [("repeat_penalty", "repeat_last_n"), ("repetition_penalty", "penalty_last_n")] {
        let text = |window: i64| {
            let bias = json!({"98": 4});
            let fields = json!({"prompt": "a<|answer|>", name: 4, last_n: window, "logit_bias": bias, "max_tokens": 2});
            ask(&server, COMPLETIONS, fields)["choices"][0]["text"].take()
        };
        assert_eq!([text(-1), text(0)], ["ab", "aa"]);
    }
    for cut in [json!({"top_k": 1}), json!({"min_p": 0.999}), json!({"top_p": 0.001})] {
        let mut fields = cut;
        fields["temperature"] = 100.into();
        assert_eq!(ask(&server, COMPLETIONS, fields)["choices"][0]["text"], "aaa");
    }
}

#[test]
fn stop_strings_end_the_answer_but_not_the_reasoning() {
    let server = serve(Script::new("<think>a END</think>an ENDING"));
    let reply = ask(&server, CHAT, json!({"stop": ["END", "x"]}));
    let message = json!({"role": "assistant", "content": "an ", "reasoning_content": "a END"});
    assert_eq!((&reply["choices"][0]["message"], &reply["usage"]["completion_tokens"]), (&message, &json!(13)));
    let events = send(&server, COMPLETIONS, json!({"stop": "END", "stream": true})).events();
    assert_eq!(joined(&events, "/choices/0/text"), "<think>a ");
    assert_eq!(events.last().unwrap()["timings"]["predicted_n"], 6);
    assert_eq!(ask(&server, CHAT, json!({"stop": "INGS"}))["choices"][0]["message"]["content"], "an ENDING");
}

#[test]
fn completions_take_text_ids_and_lists() {
    let server = serve(Script::new("abc"));
    let texts = |fields| -> Vec<Value> {
        let reply = ask(&server, COMPLETIONS, fields);
        reply["choices"].as_array().unwrap().iter().map(|choice| choice["text"].clone()).collect()
    };
    assert_eq!(texts(json!({"prompt": [ANSWER, 97], "max_tokens": -1})), ["bc"]);
    assert_eq!(texts(json!({"prompt": [[ANSWER], [ANSWER, 97]], "n": 2})), ["abc", "abc", "bc", "bc"]);
    assert_eq!(texts(json!({"prompt": ["x"], "echo": true, "max_tokens": 1.0})), ["xb"]);
    assert_eq!(texts(json!({"logit_bias": {"122": 100}, "max_tokens": 2})), ["zz"]);
    let reply = ask(&server, COMPLETIONS, json!({"ignore_eos": true, "max_tokens": 32_000}));
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(1000), &json!("length"))
    );
}

#[test]
fn a_seed_repeats_its_answers_and_choices_differ() {
    let server = serve(Script::new(""));
    let draw = |seed: i64| {
        let fields = json!({"seed": seed, "n": 2, "temperature": 50, "max_tokens": 12, "ignore_eos": true});
        ask(&server, COMPLETIONS, fields)["choices"].take()
    };
    assert_eq!(draw(5), draw(5));
    assert_ne!(draw(5)[0]["text"], draw(5)[1]["text"]);
    assert_ne!(draw(-1), draw(-1));
}

#[test]
fn logprobs_cover_every_token() {
    let server = serve(Script::new("éa"));
    let expected = 8.0 - (8f64.exp() + 270.0).ln();
    let reply = ask(&server, CHAT, json!({"logprobs": true, "top_logprobs": 2}));
    let entries = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.iter().map(|entry| &entry["id"]).collect::<Vec<_>>(), [0xc3, 0xa9, 97, END]);
    assert!((entries[0]["logprob"].as_f64().unwrap() - expected).abs() < 1e-5);
    assert!((entries[0]["top_logprobs"][1]["logprob"].as_f64().unwrap() - (expected - 8.0)).abs() < 1e-5);

    let events = send(&server, CHAT, json!({"logprobs": true, "top_logprobs": 2, "stream": true})).events();
    let streamed = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array()).flatten();
    assert!(streamed.eq(entries));

    let logprobs = &ask(&server, COMPLETIONS, json!({"logprobs": 1}))["choices"][0]["logprobs"];
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1, 2]));
    assert_eq!(logprobs["top_logprobs"][2]["a"], logprobs["token_logprobs"][2]);
}

#[test]
fn an_echo_with_logprobs_scores_the_prompt() {
    let server = serve(Script::new("abcdefghijkl"));
    let choice = |prompt: &str, max_tokens| {
        let fields = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        ask(&server, COMPLETIONS, fields)["choices"][0].take()
    };
    let scored = choice("<|answer|>abc<|im_end|>efghiX", 1);
    let logprobs = scored["logprobs"]["token_logprobs"].as_array().unwrap();
    let likely: Vec<_> = logprobs[1..].iter().map(|logprob| logprob.as_f64().unwrap() > -1.0).collect();
    assert_eq!(likely, (0..11).map(|index| index != 3 && index != 9).collect::<Vec<_>>());
    assert!(logprobs[0].is_null() && scored["text"] == "<|answer|>abc<|im_end|>efghiXk", "{scored}");
    let alone = choice("a", 0);
    assert_eq!(
        [&alone["text"], &alone["logprobs"]["tokens"], &alone["finish_reason"]],
        [&json!("a"), &json!(["a"]), &json!("length")]
    );
}

#[test]
fn progress_is_streamed_on_request() {
    let server = serve(Script::new(""));
    let fields = json!({"prompt": vec![1; 100], "stream": true, "return_progress": true, "cache_prompt": false});
    let events = send(&server, COMPLETIONS, fields).events();
    let processed: Vec<_> = events.iter().filter_map(|event| event["prompt_progress"]["processed"].as_u64()).collect();
    assert_eq!(processed, [0, 64, 100]);
}
