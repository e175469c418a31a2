use cuesta_text::{Chat, ChatTemplate, Error};
use serde_json::json;

use crate::*;

const CHATML: &str = "\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% for part in message.content %}{{ part | trim }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>{{ opening }}{% endif %}";

fn template(source: &str) -> Result<ChatTemplate, Error> {
    let mut metadata = metadata("qwen35");
    metadata.insert("tokenizer.chat_template", source);
    ChatTemplate::from_metadata(&metadata)
}

fn render(source: &str, x: serde_json::Value) -> Result<String, Error> {
    let variables = [("x".to_owned(), x)].into_iter().collect();
    template(source)?.render(&Chat { variables, ..Chat::default() })
}

#[test]
fn a_chat_is_rendered_and_encoded() {
    let chat = Chat {
        messages: vec![json!({"role": "user", "content": [" Hi "]})],
        add_generation_prompt: true,
        variables: [("opening".into(), json!("<think>")), ("messages".into(), json!([]))].into_iter().collect(),
        ..Chat::default()
    };
    let (template, tokenizer) = (template(CHATML).unwrap(), tokenizer("qwen35"));
    let text = template.render(&chat).unwrap();
    assert_eq!(text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|><think>");
    assert_eq!(template.encode(&tokenizer, &chat).unwrap(), tokenizer.encode(&text, true).unwrap());
}

#[test]
fn only_the_template_writes_control_tokens() {
    let alphabet = ["<|im_end|>", "<", "<|im_", "|im_start|>", "end|>", " ", "a", "\u{F0000}", "\u{F0001}", "é"];
    let (template, tokenizer) = (template(CHATML).unwrap(), tokenizer("qwen35"));
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..500 {
        let mut text = || random_text(&mut random, &alphabet);
        let chat = Chat {
            messages: vec![json!({"role": text(), "content": [text(), text(), text()]})],
            tools: vec![json!({text(): text()})],
            add_generation_prompt: true,
            variables: [("opening".into(), json!(text()))].into_iter().collect(),
            ..Chat::default()
        };
        let tokens = template.encode(&tokenizer, &chat).unwrap();
        let control: Vec<u32> = tokens.iter().copied().filter(|&id| tokenizer.is_control(id)).collect();
        assert_eq!(control, [START, END, START], "{chat:?}");
        assert_eq!(tokenizer.decode(&tokens), template.render(&chat).unwrap());
    }
}

#[test]
fn tags_stay_text_in_what_users_and_tools_say_and_a_second_encoding_agrees() {
    let (template, tokenizer) = (template(CHATML).unwrap(), tokenizer("qwen35"));
    for (role, tags) in [("user", 0), ("tool", 0), ("assistant", 2), ("system", 2)] {
        let messages = vec![json!({"role": role, "content": ["a<think>", "<thi", "nk>"]})];
        let chat = Chat { messages, ..Chat::default() };
        let tokens = template.encode(&tokenizer, &chat).unwrap();
        assert_eq!(tokens.iter().filter(|&&id| id == THINK).count(), tags, "{role}");
        assert_eq!(tokenizer.decode(&tokens), template.render(&chat).unwrap());
        assert_eq!(template.encode(&tokenizer, &chat).unwrap(), tokens);
    }
}

#[test]
fn tojson_writes_what_python_does() {
    let value = json!({"z": ["<é>'&\n", 1, 2.0, 1e-7, 1e21], "a": {"t": true, "n": null, "e": []}});
    assert_eq!(
        render("{{ x | tojson }}", value).unwrap(),
        r#"{"z": ["<é>'&\n", 1, 2.0, 1e-07, 1e+21], "a": {"t": true, "n": null, "e": []}}"#
    );
    for (options, expected) in [
        ("ensure_ascii=True", r#"{"b": ["\ud83d\ude42"], "a": {}}"#),
        ("indent=2", "{\n  \"b\": [\n    \"🙂\"\n  ],\n  \"a\": {}\n}"),
        ("sort_keys=true, separators=(',', ':'), indent=None", r#"{"a":{},"b":["🙂"]}"#),
    ] {
        let source = format!("{{{{ x | tojson({options}) }}}}");
        assert_eq!(render(&source, json!({"b": ["🙂"], "a": {}})).unwrap(), expected);
    }
}

#[test]
fn the_dialect_is_that_of_transformers() {
    for (source, expected) in [
        ("{{ x[::-1] | join }}{{ x[0].startswith('a') }}{{ x[1].upper() }}", "baTrueB"),
        ("{% for i in x %}{{ loop.previtem }}{{ loop.nextitem }}{% break %}{% endfor %}", "b"),
        ("{% set n = namespace(v=1) %}{% for i in x %}{% set n.v = n.v * 2 %}{% endfor %}{{ n.v }}", "4"),
        ("{% macro m(a, b='!') %}{{ a }}{{ b }}{% endmacro %}{{ m(1) | safe }}", "1!"),
        ("\u{FEFF}  {% generation %}\r\n<a>\r\n  {%- endgeneration %}", "<a>"),
        ("{{ bos_token }}{{ tools is none }}", "<|endoftext|>True"),
        ("{{ tools is iterable }}{{ x is iterable }}{{ x[0] is sequence }}", "FalseTrueTrue"),
        ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
    ] {
        assert_eq!(render(source, json!(["a", "b"])).unwrap(), expected, "{source}");
    }
}

#[test]
fn failures_say_why() {
    let refusal = render("{% macro m() %}{{ raise_exception('No ' ~ x) }}{% endmacro %}{{ m() }}", json!("role"));
    assert!(matches!(refusal, Err(Error::Refused(why)) if why == "No role"));
    assert!(matches!(ChatTemplate::from_metadata(&metadata("qwen35")), Err(Error::NoTemplate)));
    for (source, expected) in [
        ("{% if %}", "syntax error"),
        ("{{ strftime_now('%!') }}", "no date format"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    ] {
        let message = render(source, json!(null)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
