//! Splits a model's text into reasoning, answer and tool calls, the same way wherever token boundaries fall.

mod calls;
mod schema;
mod stops;

use serde_json::Value;

pub use calls::ToolCall;
use calls::Verdict;
pub(crate) use stops::Stops;

pub(crate) const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
const END_CALL: &str = "</tool_call>";
/// Granite's: a JSON list of calls follows, to the end of the turn.
const CALL_LIST: &str = "<|tool_call|>";

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    Call(ToolCall),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// A plain completion, which has no markup.
    Raw,
    /// The model may yet open a reasoning block.
    Start,
    Reasoning,
    Content,
    /// Inside a call, whose first `searched` bytes are known not to close it.
    Call {
        opener: &'static str,
        searched: usize,
    },
}

pub(crate) struct Splitter {
    state: State,
    tools: Vec<Value>,
    /// Text that the next token may turn into markup.
    held: String,
    /// Whitespace before a call, which is text again if the call proves false.
    gap: String,
    /// Line ends after markup are layout.
    after_markup: bool,
}

impl Splitter {
    pub fn raw() -> Self {
        Self { state: State::Raw, ..Self::chat(false, Vec::new()) }
    }

    /// `thinking` says that the prompt has opened a reasoning block.
    pub fn chat(thinking: bool, tools: Vec<Value>) -> Self {
        let state = if thinking { State::Reasoning } else { State::Start };
        Self { state, tools, held: String::new(), gap: String::new(), after_markup: thinking }
    }

    /// Whether a control token with this spelling means something here.
    pub fn is_markup(&self, spelling: &str) -> bool {
        match self.state {
            State::Raw => false,
            State::Start if spelling == THINK => true,
            State::Reasoning => spelling == END_THINK,
            _ => !self.tools.is_empty() && [CALL, END_CALL, CALL_LIST].contains(&spelling),
        }
    }

    pub fn push(&mut self, text: &str, out: &mut Vec<Piece>) {
        self.held.push_str(text);
        while self.advance(out) {}
    }

    /// Gives up what is held. A call that lacks its closing tag counts only if the model ended its turn.
    pub fn finish(&mut self, turn_ended: bool, out: &mut Vec<Piece>) {
        let held = std::mem::take(&mut self.held);
        match self.state {
            State::Reasoning => emit(out, Piece::Reasoning, held.trim_end()),
            State::Call { opener, .. } => {
                let body = held.trim_end().trim_end_matches(END_CALL);
                match calls::parse_at_end(body, &self.tools) {
                    Verdict::Calls(calls) if turn_ended => out.extend(calls.into_iter().map(Piece::Call)),
                    _ => {
                        let opener = if opener == CALL_LIST { "" } else { opener };
                        emit(out, Piece::Content, &format!("{}{opener}{held}", self.gap));
                    }
                }
            }
            _ => emit(out, Piece::Content, &held),
        }
    }

    /// Passes on what is certain, and says whether the state changed.
    fn advance(&mut self, out: &mut Vec<Piece>) -> bool {
        if self.after_markup {
            self.held.drain(..self.held.len() - self.held.trim_start_matches(['\r', '\n']).len());
            self.after_markup = self.held.is_empty();
        }
        match self.state {
            State::Start => {
                let text = self.held.trim_start();
                if let Some(rest) = text.strip_prefix(THINK) {
                    self.enter(State::Reasoning, self.held.len() - rest.len());
                } else if !THINK.starts_with(text) {
                    self.state = State::Content;
                }
                self.state != State::Start
            }
            State::Reasoning => {
                let closed = self.pass_until(&[END_THINK], Piece::Reasoning, out).is_some();
                if closed {
                    self.enter(State::Content, 0);
                }
                closed
            }
            State::Content if !self.tools.is_empty() => {
                let opener = self.pass_until(&[CALL, CALL_LIST], Piece::Content, out);
                opener.inspect(|opener| self.state = State::Call { opener, searched: 0 }).is_some()
            }
            State::Content | State::Raw => {
                emit(out, Piece::Content, self.held.drain(..).as_str());
                false
            }
            State::Call { opener, searched } => self.close_call(opener, searched, out),
        }
    }

    fn enter(&mut self, state: State, consumed: usize) {
        self.held.drain(..consumed);
        self.state = state;
        self.after_markup = true;
    }

    /// Passes on the text before the first of `markers`, less the whitespace next to it, and consumes the marker.
    fn pass_until(
        &mut self,
        markers: &[&'static str],
        piece: fn(String) -> Piece,
        out: &mut Vec<Piece>,
    ) -> Option<&'static str> {
        let found = markers.iter().filter_map(|&marker| Some((self.held.find(marker)?, marker))).min();
        let end = found.map_or_else(|| unfinished_from(&self.held, markers), |(start, _)| start);
        let text = self.held[..end].trim_end().len();
        emit(out, piece, self.held.drain(..text).as_str());
        let (_, marker) = found?;
        self.gap = self.held.drain(..end - text).collect();
        self.held.drain(..marker.len());
        Some(marker)
    }

    fn close_call(&mut self, opener: &'static str, searched: usize, out: &mut Vec<Piece>) -> bool {
        let Some(start) = self.held[searched..].find(END_CALL).map(|offset| searched + offset) else {
            self.state = State::Call { opener, searched: unfinished_from(&self.held, &[END_CALL]) };
            return false;
        };
        let end = start + END_CALL.len();
        match calls::parse(&self.held[..start], &self.tools) {
            Verdict::Calls(calls) => {
                out.extend(calls.into_iter().map(Piece::Call));
                self.enter(State::Content, end);
            }
            Verdict::Unfinished => self.state = State::Call { opener, searched: end },
            Verdict::Text => {
                emit(out, Piece::Content, &format!("{}{opener}{}", self.gap, self.held.drain(..end).as_str()));
                self.state = State::Content;
            }
        }
        true
    }
}

fn emit(out: &mut Vec<Piece>, piece: fn(String) -> Piece, text: &str) {
    if !text.is_empty() {
        out.push(piece(text.into()));
    }
}

/// Where the longest ending of `text` that begins one of `markers` starts; the text's length if there is none.
fn unfinished_from(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    (text.len().saturating_sub(longest)..text.len())
        .filter(|&start| text.is_char_boundary(start))
        .find(|&start| markers.iter().any(|marker| marker.as_ref().starts_with(&text[start..])))
        .unwrap_or(text.len())
}

#[cfg(test)]
mod tests;
