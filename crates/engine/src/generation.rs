//! The stream of one request's events, for threads and for async tasks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::handle::HEALTH_INTERVAL;
use crate::{Engine, EngineError, Event, Summary, Token};

/// The engine's end. It never waits for the reader: `max_tokens` bounds what can pile up.
pub(crate) struct Outlet {
    events: UnboundedSender<Event>,
    cancelled: Arc<AtomicBool>,
}

impl Outlet {
    pub fn send(&self, event: Event) {
        // A reader that left is noticed through `is_abandoned`.
        let _ = self.events.send(event);
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_abandoned() || self.cancelled.load(Ordering::Relaxed)
    }
}

/// A submitted request. Iterating blocks for each event, and dropping it cancels the work.
pub struct Generation {
    events: UnboundedReceiver<Event>,
    cancelled: Arc<AtomicBool>,
    ended: bool,
    engine: Engine,
}

impl Generation {
    pub(crate) fn open(engine: Engine) -> (Outlet, Self) {
        let (sender, events) = unbounded_channel();
        let cancelled = Arc::new(AtomicBool::new(false));
        (Outlet { events: sender, cancelled: cancelled.clone() }, Self { events, cancelled, ended: false, engine })
    }

    /// Asks for an early end. A few more tokens may come before the summary.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// The next event, or `None` after the last. A stalled engine wakes nobody, so poll on a timer as well.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let event = match self.events.poll_recv(context) {
            Poll::Ready(Some(event)) => event,
            Poll::Ready(None) => {
                Event::Failed(self.engine.health().err().unwrap_or(EngineError::Stopped("its thread ended".into())))
            }
            Poll::Pending => match self.engine.health() {
                Ok(()) => return Poll::Pending,
                Err(error) => Event::Failed(error),
            },
        };
        self.ended = matches!(event, Event::Finished(_) | Event::Failed(_));
        Poll::Ready(Some(event))
    }

    /// Blocks until the request ends.
    pub fn finish(self) -> Result<(Vec<Token>, Summary), EngineError> {
        let mut tokens = Vec::new();
        for event in self {
            match event {
                Event::Progress(_) => {}
                Event::Token(token) => tokens.push(token),
                Event::Finished(summary) => return Ok((tokens, summary)),
                Event::Failed(error) => return Err(error),
            }
        }
        Err(EngineError::Step("the request had already ended".into()))
    }
}

impl Iterator for Generation {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        loop {
            match self.poll_event(&mut Context::from_waker(&waker)) {
                Poll::Ready(event) => return event,
                Poll::Pending => thread::park_timeout(HEALTH_INTERVAL),
            }
        }
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
