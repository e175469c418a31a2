//! Reads a request's body as JSON, within limits of size, time and nesting.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::timeout;

use crate::error::{Cause, Refusal};

/// Several times the text of a million tokens.
pub const BODY_LIMIT: usize = 32 << 20;
/// For a model that reads pictures: a few hundred screenshots.
const LIMIT_WITH_PICTURES: usize = 256 << 20;
/// A run of base64 that is this long is taken for a picture.
const LEAST_PICTURE_BYTES: usize = 1024;
/// The limit that serde_json keeps.
const NESTING_LIMIT: usize = 127;
const BODY_DEADLINE: Duration = Duration::from_secs(120);
/// How long the rest of a refused body is read, so that its sender gets to see the refusal.
const DRAIN_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) async fn read(body: Body, with_pictures: bool) -> Result<Vec<u8>, Refusal> {
    let limit = if with_pictures { LIMIT_WITH_PICTURES } else { BODY_LIMIT };
    let mut too_large = body.size_hint().lower() > limit as u64;
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let collect = async {
        while !too_large && let Some(chunk) = chunks.next().await {
            bytes.extend_from_slice(&chunk?);
            too_large = bytes.len() > limit;
        }
        Ok::<_, axum::Error>(())
    };
    timeout(BODY_DEADLINE, collect)
        .await
        .map_err(|_| Refusal::new(Cause::Timeout, format!("the body took over {} s", BODY_DEADLINE.as_secs())))?
        .map_err(|error| Refusal::new(Cause::Invalid, format!("the body could not be read: {error}")))?;
    if too_large {
        drain(chunks);
        return Err(Refusal::new(Cause::TooLarge, format!("the body is over the limit of {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

pub(crate) fn drain(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(DRAIN_DEADLINE, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

/// No body is an object with no fields.
pub(crate) fn parse(mut bytes: Vec<u8>) -> Result<Value, Refusal> {
    if bytes.is_empty() {
        return Ok(Value::Object(Default::default()));
    }
    // Small values take many times their size once they are parsed.
    if bytes.len() > BODY_LIMIT && bytes_beside_pictures(&bytes) > BODY_LIMIT {
        let problem = format!("the body is over the limit of {} MiB, not counting its pictures", BODY_LIMIT >> 20);
        return Err(Refusal::new(Cause::TooLarge, problem));
    }
    let read = |bytes: &[u8]| serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let parsed = read(&bytes).or_else(|_| {
        replace_lone_surrogates(&mut bytes);
        read(&bytes)
    });
    let problem = match parsed {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "must be a JSON object".into(),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            format!("nests deeper than the limit of {NESTING_LIMIT} levels")
        }
        Err(error) => format!("is not valid JSON: {error}"),
    };
    Err(Refusal::new(Cause::Invalid, format!("the body {problem}")))
}

/// Some clients escape each `/`, or wrap their lines with `\n`.
fn bytes_beside_pictures(json: &[u8]) -> usize {
    const IS_BASE64: [bool; 256] = {
        let (mut table, mut byte) = ([false; 256], 0u8);
        while byte.is_ascii() {
            table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_' | b'\\');
            byte += 1;
        }
        table
    };
    let runs = json.split(|&byte| !IS_BASE64[byte as usize]).map(<[u8]>::len);
    json.len() - runs.filter(|&bytes| bytes >= LEAST_PICTURE_BYTES).sum::<usize>()
}

/// JavaScript clients cut strings in the middle of an emoji, and send the half again with every later turn.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += offset;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => json[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_an_emoji_and_a_byte_order_mark_are_accepted() {
        let body = concat!("\u{feff}", r#"{"a": "\ud83d\ude00 \ud83d\ud83d\ude00 \ude00 \\ud83d \ud83d"}"#);
        assert_eq!(parse(body.into()).unwrap()["a"], "😀 \u{fffd}😀 \u{fffd} \\ud83d \u{fffd}");
    }

    #[test]
    fn the_stated_nesting_limit_is_the_real_one() {
        let nested = |levels: usize| format!("{}1{}", r#"{"a":"#.repeat(levels), "}".repeat(levels)).into_bytes();
        assert!(parse(nested(NESTING_LIMIT)).is_ok());
        assert!(parse(nested(NESTING_LIMIT + 1)).unwrap_err().message.contains("nests deeper"));
    }

    #[test]
    fn only_pictures_may_take_a_body_past_its_limit() {
        let body = |filling: &str| format!(r#"{{"a": "{}"}}"#, filling.repeat(BODY_LIMIT / 4)).into_bytes();
        assert!(parse(body("aB+/")).is_ok());
        assert!(parse(body("a, b")).unwrap_err().message.contains("not counting its pictures"));
    }

    #[test]
    fn any_run_of_escapes_decodes_as_lossy_utf16_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let units: Vec<u16> = (0..6).map(|_| [0x5c, 0x75, 0xd83d, 0xdbff, 0xdc00][random.usize(..5)]).collect();
            let escaped: String = units.iter().map(|unit| format!("\\u{unit:04X}")).collect();
            let body = format!(r#"{{"a": "{escaped}"}}"#).into_bytes();
            assert!(parse(body[..random.usize(1..body.len())].to_vec()).is_err());
            assert_eq!(parse(body).unwrap()["a"], String::from_utf16_lossy(&units));
        }
    }
}
