//! The engine's side of the fallbacks: the server says what has failed on the card, and hears what fails in the trial.

use std::sync::mpsc::Receiver;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use cuesta_conversations::KernelPaths;

use super::Remedy;
use super::child::Reporter;
use super::fault::Cause;
use super::wire::{PathStates, Report, VERSION};
use crate::LoadOptions;

pub struct ServerLink {
    reporter: Reporter,
    state: Mutex<State>,
}

struct State {
    /// From each `Order::Load`, with the server's version.
    answers: Receiver<(String, PathStates)>,
    on_card: bool,
    /// With what the user has switched off.
    paths: PathStates,
}

impl ServerLink {
    pub(super) fn new(reporter: Reporter, answers: Receiver<(String, PathStates)>) -> Self {
        Self { reporter, state: Mutex::new(State { answers, on_card: false, paths: PathStates::default() }) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Names the card that a load has opened, and gives the switches to load with.
    pub(crate) fn recall(&self, card: Option<String>, options: &LoadOptions) -> Vec<Remedy> {
        let mut state = self.lock();
        state.on_card = card.is_some();
        self.reporter.send(&Report::Card(card));
        // The server answers at once, and this process exits if the server does.
        state.paths = match state.answers.recv() {
            Ok((version, paths)) if version == VERSION => paths,
            _ => self.reporter.fail(Cause::Host("cuesta was updated while the server ran; restart the server".into())),
        };
        let recalled = state.paths.off.clone();
        state
            .paths
            .off
            .extend(Remedy::ALL.into_iter().filter(|remedy| !recalled.contains(remedy) && remedy.is_on(options)));
        recalled
    }

    pub(crate) fn add(&self, remedy: Remedy, cause: String) {
        self.reporter.send(&Report::Fallback { remedy, cause });
        let paths = &mut self.lock().paths;
        paths.off.push(remedy);
        paths.failed.retain(|&(known, _)| known != remedy);
        paths.failed.push((remedy, SystemTime::now()));
    }

    pub(super) fn is_on_card(&self) -> bool {
        self.lock().on_card
    }

    pub(super) fn is_uncalibrated(&self) -> bool {
        self.lock().paths.uncalibrated
    }

    /// What decides which stored state this engine may reuse.
    pub(super) fn kernel_paths(&self) -> KernelPaths {
        let State { on_card, paths, .. } = &*self.lock();
        let name = |remedy: Remedy| remedy.can_spoil_state(*on_card).then(|| remedy.path().to_owned());
        KernelPaths {
            off: paths.off.iter().copied().filter_map(name).collect(),
            failed: paths.failed.iter().filter_map(|&(remedy, time)| Some((name(remedy)?, time))).collect(),
        }
    }
}
