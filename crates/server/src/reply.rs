//! All the answers to one HTTP request as one stream, with their totals and the request's line in the log.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use cuesta_engine::Summary;

use crate::{Answer, Delta, Ending};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// A prompt counts once, however many answers it gets.
    pub cached_tokens: usize,
    pub read_tokens: usize,
    pub prompt_time: Duration,
    pub generated_tokens: usize,
    /// Generated tokens less each answer's first, which its prompt's last step gives.
    pub decoded_tokens: usize,
    pub decode_time: Duration,
}

impl Usage {
    pub fn prompt_rate(&self) -> f64 {
        ratio(self.read_tokens as f64, self.prompt_time.as_secs_f64())
    }

    pub fn decode_rate(&self) -> f64 {
        ratio(self.decoded_tokens as f64, self.decode_time.as_secs_f64())
    }
}

/// Zero where there is nothing to divide by, as JSON has no infinity.
pub(crate) fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}

pub(crate) enum Next {
    /// From the answer with this index.
    Delta(usize, Delta),
    /// Nothing came in time.
    Silence,
    End,
}

/// Dropping it, as a closed socket does, cancels the work.
pub(crate) struct Reply {
    /// The request's id, for the log.
    id: String,
    answers: Vec<Answer>,
    /// Consecutive answers that share a prompt.
    choices: usize,
    pub usage: Usage,
    finished: Vec<(Ending, Summary)>,
    failure: Option<String>,
}

impl Reply {
    pub fn new(id: String, answers: Vec<Answer>, choices: usize) -> Self {
        Self { id, answers, choices, usage: Usage::default(), finished: Vec::new(), failure: None }
    }

    pub fn is_complete(&self) -> bool {
        self.finished.len() == self.answers.len()
    }

    pub async fn next(&mut self, patience: Duration) -> Next {
        tokio::time::timeout(patience, poll_fn(|context| self.poll_next(context))).await.unwrap_or(Next::Silence)
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Next> {
        if self.failure.is_some() || self.is_complete() {
            return Poll::Ready(Next::End);
        }
        for index in 0..self.answers.len() {
            if let Poll::Ready(Some(delta)) = self.answers[index].poll_delta(context) {
                match &delta {
                    Delta::Finished(ending, summary) => self.count(index, *ending, *summary),
                    Delta::Failed(error) => self.failure = Some(error.to_string()),
                    Delta::Progress(_) | Delta::Output { .. } => {}
                }
                return Poll::Ready(Next::Delta(index, delta));
            }
        }
        Poll::Pending
    }

    fn count(&mut self, index: usize, ending: Ending, summary: Summary) {
        if index.is_multiple_of(self.choices) {
            self.usage.cached_tokens += summary.cached_tokens;
            self.usage.read_tokens += summary.read_tokens;
            self.usage.prompt_time += summary.prompt_time;
        }
        self.usage.generated_tokens += summary.generated_tokens;
        self.usage.decoded_tokens += summary.generated_tokens.saturating_sub(1);
        self.usage.decode_time += summary.decode_time;
        self.finished.push((ending, summary));
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let Self { id, usage, .. } = &*self;
        let generated: usize = self.answers.iter().map(Answer::generated_tokens).sum();
        if let Some(failure) = &self.failure {
            return tracing::warn!("{id}: failed after {generated} tokens: {failure}");
        }
        let Some((ending, first)) = self.finished.first().filter(|_| self.is_complete()) else {
            return tracing::info!("{id}: cancelled after {generated} tokens, as the connection closed");
        };
        let ending = match ending {
            Ending::EndOfTurn => "end of turn",
            Ending::ToolCalls => "tool calls",
            Ending::StopString => "stop string",
            Ending::Length => "token limit",
        };
        let on_card = first.experts.peak_vram_bytes > 0;
        let experts = first.hit_rate().filter(|_| on_card).map_or(String::new(), |rate| {
            let counts = first.experts;
            let (fetched, on_cpu) = (counts.experts_fetched, counts.experts_on_cpu);
            format!("; experts {:.1}% cached, {fetched} fetched, {on_cpu} on the CPU", 100.0 * rate)
        });
        tracing::info!(
            "{id}: queued {:.2} s; prompt {} reused + {} read in {:.2} s ({:.1} tok/s); \
             {generated} generated in {:.2} s ({:.1} tok/s){experts}; {ending}",
            first.queue_time.as_secs_f64(),
            usage.cached_tokens,
            usage.read_tokens,
            usage.prompt_time.as_secs_f64(),
            usage.prompt_rate(),
            usage.decode_time.as_secs_f64(),
            usage.decode_rate(),
        );
    }
}
