//! The handle to the engine's thread, and the state that the two share.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cuesta_conversations::{CacheOptions, Host, Sequences, SlotError, SlotReport, Usage};
use cuesta_model::{Backend, Counters, Limits, StepError};

use crate::job::Waiting;
use crate::worker::{SAVE_DEADLINE, Worker};
use crate::{Drafting, EngineError, Generation, Request};

/// Requests that may wait for a sequence.
pub const QUEUE_LIMIT: usize = 256;
/// A step that takes longer counts as a hang.
const STEP_DEADLINE: Duration = Duration::from_secs(900);
/// How long the last handle waits for conversations to be saved and the backend to be released.
const EXIT_DEADLINE: Duration = SAVE_DEADLINE.saturating_add(Duration::from_secs(5));
/// How often a waiting thread looks at the engine's health.
pub(crate) const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

/// Work for the engine's thread, between two steps. An error is the backend's failure.
pub(crate) type Errand = Box<dyn FnOnce(&mut Sequences, &mut dyn Backend) -> Result<(), String> + Send>;

/// What the engine is doing, as of its last step.
#[derive(Clone, Debug, Default)]
pub struct Load {
    /// One for each of the backend's sequences.
    pub slots: Vec<Slot>,
    pub queued: usize,
    /// As of the end of the last request, or of the upkeep after it.
    pub cache: Usage,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Slot {
    pub busy: bool,
    /// Whether its request is still reading the prompt.
    pub reading: bool,
    pub tokens: usize,
}

#[derive(Default)]
pub(crate) struct State {
    pub queue: VecDeque<Waiting>,
    pub errands: Vec<Errand>,
    /// Why nothing more will be served.
    pub stopped: Option<String>,
    pub step_began: Option<Instant>,
    pub counters: Counters,
    pub slots: Vec<Slot>,
    pub cache: Usage,
    exited: bool,
}

impl State {
    fn health(&self) -> Result<(), EngineError> {
        if let Some(reason) = &self.stopped {
            return Err(EngineError::Stopped(reason.clone()));
        }
        match self.step_began.map(|began| began.elapsed()).filter(|&time| time > STEP_DEADLINE) {
            Some(time) => Err(EngineError::Stopped(format!("one step has been running for {} s", time.as_secs()))),
            None => Ok(()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Shared {
    state: Mutex<State>,
    pub changed: Condvar,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first reason stands. Waiting requests learn it as their streams close.
    fn stop(&self, reason: &str) {
        let mut state = self.lock();
        state.stopped.get_or_insert_with(|| reason.into());
        state.queue.clear();
        state.errands.clear();
        self.changed.notify_all();
    }
}

impl Host for Shared {
    fn visit<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Sequences, &mut dyn Backend) -> Result<T, SlotError> + Send + 'static,
    ) -> Result<T, SlotError> {
        let stopped = |error: EngineError| SlotError::Stopped(error.to_string());
        let (reply, replied) = channel();
        let mut state = self.lock();
        state.health().map_err(stopped)?;
        state.errands.push(Box::new(move |sequences, backend| {
            let result = errand(sequences, backend);
            let failure =
                if let Err(SlotError::Step(StepError::Failed(why))) = &result { Err(why.clone()) } else { Ok(()) };
            // The caller leaves early only if the engine has stopped.
            let _ = reply.send(result);
            failure
        }));
        self.changed.notify_all();
        drop(state);
        loop {
            match replied.recv_timeout(HEALTH_INTERVAL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => self.lock().health().map_err(stopped)?,
                Err(RecvTimeoutError::Disconnected) => return Err(SlotError::Stopped("the engine has stopped".into())),
            }
        }
    }
}

/// A cloneable handle to the thread that owns a backend. Dropping the last one saves the conversations and releases the
/// backend.
#[derive(Clone)]
pub struct Engine(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    limits: Limits,
    device_name: String,
}

impl Engine {
    /// An engine that makes no drafts.
    pub fn start(backend: Box<dyn Backend>) -> Self {
        Self::start_with(backend, Drafting::off())
    }

    /// An engine that keeps only the conversations in its sequences.
    pub fn start_with(backend: Box<dyn Backend>, drafting: Drafting) -> Self {
        Self::start_with_cache(backend, drafting, &CacheOptions::default())
    }

    pub fn start_with_cache(backend: Box<dyn Backend>, drafting: Drafting, cache: &CacheOptions) -> Self {
        let sequences = Sequences::new(&*backend, cache);
        let shared = Arc::new(Shared::default());
        shared.lock().counters = backend.counters();
        shared.lock().cache = sequences.usage();
        let owner = Owner { shared: shared.clone(), limits: backend.limits(), device_name: backend.device_name() };
        let serve = move || work(Worker::new(backend, sequences, &shared, drafting), &shared);
        if let Err(error) = thread::Builder::new().name("engine".into()).spawn(serve) {
            owner.shared.stop(&format!("its thread could not start: {error}"));
            owner.shared.lock().exited = true;
        }
        Self(Arc::new(owner))
    }

    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    pub fn device_name(&self) -> &str {
        &self.0.device_name
    }

    /// The backend's running totals, as of the end of the last request.
    pub fn counters(&self) -> Counters {
        self.0.shared.lock().counters
    }

    pub fn load(&self) -> Load {
        let state = self.0.shared.lock();
        let slot = |sequence| state.slots.get(sequence).copied().unwrap_or_default();
        let queued = state.queue.iter().filter(|waiting| !waiting.outlet.is_abandoned()).count();
        Load { slots: (0..self.0.limits.sequences).map(slot).collect(), queued, cache: state.cache }
    }

    /// An error once the backend has failed or hung, or the engine was stopped.
    pub fn health(&self) -> Result<(), EngineError> {
        self.0.shared.lock().health()
    }

    /// Checks a request and puts it in the queue, without waiting.
    pub fn submit(&self, mut request: Request) -> Result<Generation, EngineError> {
        request.check(&self.0.limits)?;
        request.max_tokens = request.max_tokens.min(self.0.limits.context - request.prompt.len());
        let (outlet, generation) = Generation::open(self.clone());
        let mut state = self.0.shared.lock();
        state.health()?;
        state.queue.retain(|waiting| !waiting.outlet.is_abandoned());
        if state.queue.len() >= QUEUE_LIMIT {
            return Err(EngineError::QueueFull(QUEUE_LIMIT));
        }
        state.queue.push_back(Waiting { request, outlet, submitted: Instant::now() });
        self.0.shared.changed.notify_all();
        Ok(generation)
    }

    /// Writes an idle sequence to a file, on this thread.
    pub fn save_slot(&self, slot: usize, path: &Path) -> Result<SlotReport, SlotError> {
        cuesta_conversations::save_slot(&*self.0.shared, slot, path)
    }

    /// Reads a saved file into an idle sequence, on this thread.
    pub fn restore_slot(&self, slot: usize, path: &Path) -> Result<SlotReport, SlotError> {
        cuesta_conversations::restore_slot(&*self.0.shared, slot, path)
    }

    /// Empties an idle sequence, and forgets its conversation.
    pub fn erase_slot(&self, slot: usize) -> Result<SlotReport, SlotError> {
        cuesta_conversations::erase_slot(&*self.0.shared, slot)
    }

    /// Fails every request, waiting or running, and refuses new ones.
    pub fn stop(&self, reason: &str) {
        self.0.shared.stop(reason);
    }
}

fn work(mut worker: Worker<'_>, shared: &Shared) {
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.run())) {
        Ok(result) => result.err(),
        Err(_) => Some("its thread panicked; the log has the message".into()),
    };
    if let Some(reason) = failure {
        tracing::error!("the engine has stopped: {reason}");
        shared.stop(&reason);
    }
    drop(worker);
    shared.lock().exited = true;
    shared.changed.notify_all();
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.stop("it is shutting down");
        let waited = self.shared.changed.wait_timeout_while(self.shared.lock(), EXIT_DEADLINE, |state| !state.exited);
        if waited.is_ok_and(|(_, wait)| wait.timed_out()) {
            tracing::warn!("the engine is still busy after {} s; not waiting for it", EXIT_DEADLINE.as_secs());
        }
    }
}
