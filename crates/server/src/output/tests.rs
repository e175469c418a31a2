use serde_json::{Value, json};

use super::*;

/// Reasoning, content, and each call as `[name, arguments]`.
type Split = (String, String, Vec<Value>);

fn random_parts<'a>(mut text: &'a str, random: &mut fastrand::Rng) -> Vec<&'a str> {
    let mut parts = Vec::new();
    while !text.is_empty() {
        let (part, rest) = text.split_at(text.ceil_char_boundary(random.usize(1..9)));
        parts.push(part);
        text = rest;
    }
    parts
}

fn split_parts(parts: &[&str], thinking: bool, turn_ended: bool) -> Split {
    let properties = json!({"text": {"type": "string"}, "count": {"type": "integer"}});
    let tool = json!({"type": "function", "function": {"name": "say", "parameters": {"properties": properties}}});
    let mut splitter = Splitter::chat(thinking, vec![tool]);
    let mut pieces = Vec::new();
    parts.iter().for_each(|part| splitter.push(part, &mut pieces));
    splitter.finish(turn_ended, &mut pieces);
    let mut split = Split::default();
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => split.0 += &text,
            Piece::Content(text) => split.1 += &text,
            Piece::Call(call) => split.2.push(json!([call.name, call.arguments])),
        }
    }
    split
}

/// Splits the text whole, and checks that cutting it up changes nothing.
fn split(text: &str, thinking: bool) -> Split {
    let whole = split_parts(&[text], thinking, true);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        assert_eq!(split_parts(&random_parts(text, &mut random), thinking, true), whole, "{text:?}");
    }
    whole
}

fn say(text: &str) -> String {
    format!("<tool_call>\n<function=say>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>")
}

#[test]
fn reasoning_is_split_from_the_answer() {
    assert_eq!(split("a < b\n</think>\n\n  é\n", true), ("a < b".into(), "  é\n".into(), vec![]));
    assert_eq!(split("\n<think>\nhm\n</think>\n\nyes", false), ("hm".into(), "yes".into(), vec![]));
    assert_eq!(split("cut short </thi", true), ("cut short </thi".into(), "".into(), vec![]));
    assert_eq!(split(" write <think> so </think>", false).1, " write <think> so </think>");
}

#[test]
fn calls_keep_their_whitespace_and_may_quote_markup() {
    for value in ["\n  indented\n", "", "12", "a </parameter> b </tool_call> c", "<tool_call>\n</function>"] {
        let text = format!("Here.\n\n{}\n{}\n", say(value), say("2"));
        let calls = vec![json!(["say", {"text": value}]), json!(["say", {"text": "2"}])];
        assert_eq!(split(&text, false), ("".into(), "Here.".into(), calls));
    }
}

#[test]
fn json_calls_and_near_misses_are_read() {
    for text in [
        r#"<|tool_call|>[{"name": "say", "arguments": {"count": 3}}]"#,
        r#"<tool_call>{"name": "say", "arguments": "{\"count\": 3}"}</tool_call>"#,
        "<tool_call>\n<function=say>\n<parameter=count>\n3\n</parameter>\n</function>",
        "<tool_call>\n<function=say>\n<parameter=count>\n3\n</parameter>\n</tool_call>",
        "<tool_call>\n<function=say>\n<parameter=count>\n3\n</function>\n</tool_call>",
    ] {
        assert_eq!(split(text, false), ("".into(), "".into(), vec![json!(["say", {"count": 3}])]), "{text}");
    }
}

#[test]
fn undeclared_and_cut_off_calls_stay_text() {
    let undeclared = format!("See\n{} and so on", say("x").replace("say", "shout"));
    assert_eq!(split(&undeclared, false), ("".into(), undeclared.clone(), vec![]));
    let cut = "<tool_call>\n<function=say>\n";
    assert_eq!(split_parts(&[cut], false, false), ("".into(), cut.into(), vec![]));
}

#[test]
fn any_jumble_of_markup_splits_the_same_however_it_is_cut() {
    let words = [
        THINK,
        END_THINK,
        CALL,
        END_CALL,
        CALL_LIST,
        "<function=say>",
        "</function>",
        "<parameter=text>",
        "</parameter>",
        "\n",
        " ",
        "é",
        "<",
        "{\"name\":\"say\"",
        "}",
        "[",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let text: String = (0..random.usize(..14)).map(|_| words[random.usize(..words.len())]).collect();
        split(&text, random.bool());
    }
}

#[test]
fn text_ends_where_a_stop_string_is_first_complete() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut word =
        |longest| (0..random.usize(1..longest)).map(|_| ['a', 'b', 'é'][random.usize(..3)]).collect::<String>();
    for seed in 0..1000 {
        let (text, strings) = (word(20), [word(6), word(6)]);
        let stop_before = |end: usize| strings.iter().filter_map(|stop| text.get(..end)?.strip_suffix(stop)).min();
        let expected = (0..=text.len()).find_map(stop_before);
        let mut stops = Stops::new(&strings);
        let parts = random_parts(&text, &mut fastrand::Rng::with_seed(seed));
        let passed = parts.iter().map(|part| stops.push(part)).collect::<String>() + &stops.flush();
        assert_eq!((passed.as_str(), stops.hit()), (expected.unwrap_or(&text), expected.is_some()));
    }
}
