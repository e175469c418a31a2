//! Keeps the spellings of control tokens in a conversation from becoming those tokens.
//!
//! Before the template runs, the first character of each such spelling is swapped for a
//! private-use character that occurs nowhere else. Control tokens found in the result are then
//! the template's own, and the text between them gets its characters back.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::Error;
use crate::tokenizer::Literals;

/// Unicode's two supplementary private-use planes.
pub(crate) const STAND_INS: RangeInclusive<char> = '\u{F0000}'..=char::MAX;

pub(crate) struct Mask<'a> {
    control: &'a Literals,
    /// Each character that starts a control token, with its stand-in.
    swaps: Vec<(char, char)>,
    longest_spelling: usize,
}

impl<'a> Mask<'a> {
    /// A mask whose stand-ins occur neither in `template` nor in `values`.
    pub fn new(control: &'a Literals, template: &str, values: &Value) -> Result<Self, Error> {
        let json = values.to_string();
        let texts = [template, &json].into_iter().chain(control.spellings.iter().map(String::as_str));
        let taken: BTreeSet<char> = texts.flat_map(str::chars).filter(|c| STAND_INS.contains(c)).collect();
        let starts: BTreeSet<char> = control.spellings.iter().filter_map(|s| s.chars().next()).collect();
        let free = STAND_INS.filter(|c| !taken.contains(c));
        let swaps: Vec<_> = starts.iter().copied().zip(free).collect();
        if swaps.len() < starts.len() {
            return Err(Error::Refused("it holds every private-use character; remove some".into()));
        }
        let longest_spelling = control.spellings.iter().map(String::len).max().unwrap_or(0);
        Ok(Self { control, swaps, longest_spelling })
    }

    /// `value` with its strings and keys masked.
    pub fn hide(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => Value::String(self.hide_text(text)),
            Value::Array(items) => items.iter().map(|item| self.hide(item)).collect(),
            Value::Object(map) => map.iter().map(|(key, item)| (self.hide_text(key), self.hide(item))).collect(),
            other => other.clone(),
        }
    }

    pub fn restore(&self, text: &str) -> String {
        let original = |c| self.swaps.iter().find(|swap| swap.1 == c).map_or(c, |swap| swap.0);
        text.chars().map(original).collect()
    }

    fn hide_text(&self, text: &str) -> String {
        // Templates trim strings and join them, so the beginning of a spelling at the end counts.
        let trimmed = text.trim_end();
        let mut masked = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            let swap = self.swaps.iter().find(|swap| swap.0 == letter).filter(|_| {
                self.starts_with_spelling(&text[at..])
                    || trimmed.get(at..).is_some_and(|tail| self.begins_spelling(tail))
            });
            masked.push(swap.map_or(letter, |swap| swap.1));
        }
        masked
    }

    fn starts_with_spelling(&self, text: &str) -> bool {
        let near = &text.as_bytes()[..text.len().min(self.longest_spelling)];
        self.control.finder.find(near).is_some_and(|found| found.start() == 0)
    }

    fn begins_spelling(&self, tail: &str) -> bool {
        (1..self.longest_spelling).contains(&tail.len())
            && self.control.spellings.iter().any(|spelling| spelling.starts_with(tail))
    }
}
