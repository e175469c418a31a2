//! Ends a text before the first stop string, holding back what may be the start of one.

use super::unfinished_from;

pub(crate) struct Stops {
    strings: Vec<String>,
    held: String,
    hit: bool,
}

impl Stops {
    pub fn new(strings: &[String]) -> Self {
        let strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
        Self { strings, held: String::new(), hit: false }
    }

    pub fn hit(&self) -> bool {
        self.hit
    }

    /// The text that is now known to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.hit {
            return String::new();
        }
        self.held.push_str(text);
        let ranges =
            self.strings.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = ranges.min() {
            self.hit = true;
            self.held.truncate(start);
            return self.flush();
        }
        self.held.drain(..unfinished_from(&self.held, &self.strings)).collect()
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
