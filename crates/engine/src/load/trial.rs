//! The trial before a load. Tiny models take each fast path on the card, and must agree with the processor.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use cuesta_formats::Format;
use cuesta_gpu::{Card, LoadStage};
use cuesta_selftest::{Case, Check, Phase, Verdict, compare_towers};
use cuesta_synthetic::{Layer, Miniature};
use tracing::{info, warn};

use super::{LoadError, LoadOptions, gpu_options};
use crate::supervisor::Remedy::{
    self, NoFetch, NoGraphs, NoMatrixInstructions, NoOverlap, NoPinning, NoPromptKernels, NoTiledAttention,
};
use crate::supervisor::{record, switches};

/// Who remembers the fast paths that have failed.
#[derive(Clone, Default)]
pub enum Fallbacks {
    #[default]
    Forgotten,
    InFile(PathBuf),
    /// The server, which has already applied them and is told of each new one.
    WithServer(Arc<dyn Fn(Remedy) + Send + Sync>),
}

impl fmt::Debug for Fallbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fallbacks")
    }
}

impl Fallbacks {
    fn add(&self, card: &Card, remedy: Remedy) {
        match self {
            Self::Forgotten => {}
            Self::InFile(path) => record::add(path, &describe(card), remedy),
            Self::WithServer(tell) => tell(remedy),
        }
    }
}

/// As a server names a machine's only card.
fn describe(card: &Card) -> String {
    format!("{}, driver {}", card.name(), card.driver_version())
}

/// The options, less what has failed on this card before.
pub(super) fn recall(card: &Card, options: &LoadOptions) -> LoadOptions {
    let mut recalled = options.clone();
    if let Fallbacks::InFile(path) = &options.card.fallbacks {
        record::recall_aloud(path, &describe(card)).into_iter().for_each(|remedy| remedy.apply(&mut recalled));
    }
    recalled
}

/// Each has a stage of its own, so that a server knows what to switch off if the process dies in it.
struct Probe {
    stage: LoadStage,
    subject: Subject,
    /// The switches that could matter. Each fast path builds on those before it.
    suspects: &'static [Remedy],
}

#[derive(Clone, Copy)]
enum Subject {
    Model(&'static [Layer], &'static [Phase]),
    Tower { head_size: u32 },
}

/// So short that only the routed experts are moved, and the processor computes some.
const TURN: Phase = Phase::Prompt(&[39]);
/// So far past the miniature's budget for sparse attention that a wrong indexer spoils more rows than may be outliers.
/// Its experts are sent ahead of the routing.
const PROMPT: Phase = Phase::Prompt(&[62]);

const PROBES: [Probe; 3] = [
    Probe {
        stage: LoadStage::TryingDecoding,
        subject: Subject::Model(&[Layer::DeltaNet], &[Phase::Tokens, Phase::Continuation]),
        suspects: &[NoPinning, NoGraphs, NoFetch, NoOverlap],
    },
    Probe {
        stage: LoadStage::TryingProducts,
        subject: Subject::Model(&[Layer::DeltaNet], &[TURN]),
        suspects: &[NoPromptKernels, NoMatrixInstructions],
    },
    Probe {
        stage: LoadStage::TryingAttention,
        subject: Subject::Model(&[Layer::SparseAttention], &[PROMPT]),
        suspects: &[NoPromptKernels, NoMatrixInstructions, NoTiledAttention],
    },
];

/// Switches off what fails, with a line for each.
pub(super) fn run(card: &Card, options: &mut LoadOptions) -> Result<(), LoadError> {
    let began = Instant::now();
    for probe in &PROBES {
        probe.run(card, options)?;
    }
    try_tower(card, options)?;
    info!("the card's trial took {:.2} s", began.elapsed().as_secs_f32());
    Ok(())
}

/// A tower that was only found is dropped if no switch makes the card right about it.
fn try_tower(card: &Card, options: &mut LoadOptions) -> Result<(), LoadError> {
    let Some(tower) = &options.tower else { return Ok(()) };
    let probe = Probe {
        stage: LoadStage::TryingTower,
        subject: Subject::Tower { head_size: tower.head_size() as u32 },
        suspects: &[NoMatrixInstructions, NoTiledAttention],
    };
    match probe.run(card, options) {
        Err(error) if !options.needs_tower && card.is_alive() => {
            warn!("going on without the vision tower, so pictures will be refused: {error}");
            options.tower = None;
            Ok(())
        }
        outcome => outcome,
    }
}

impl Probe {
    fn run(&self, card: &Card, options: &mut LoadOptions) -> Result<(), LoadError> {
        options.observer.begin(self.stage, 0);
        self.attempt(card, options, &[]).or_else(|failure| self.narrow_down(card, options, &failure))
    }

    fn attempt(&self, card: &Card, options: &LoadOptions, off: &[Remedy]) -> Result<(), String> {
        let mut options = options.clone();
        off.iter().for_each(|remedy| remedy.apply(&mut options));
        let (gpu, kv, subject) = (Case::fit(gpu_options(&options, None)), options.model.kv, self.subject);
        let check = Check::new("", move |tester| match subject {
            Subject::Model(layers, phases) => {
                Case::new(Miniature::FlashNext(layers, Format::Bf16), kv)?.compare(tester, &gpu, phases)
            }
            Subject::Tower { head_size } => compare_towers(tester, "picture", head_size, gpu.clone()),
        });
        let outcome = check.run(card);
        outcome.detail.filter(|_| outcome.verdict == Verdict::Failure).map_or(Ok(()), Err)
    }

    /// Starts with every suspect off, and brings back each fast path that passes.
    fn narrow_down(&self, card: &Card, options: &mut LoadOptions, failure: &str) -> Result<(), LoadError> {
        let suspects: Vec<_> = self.suspects.iter().copied().filter(|remedy| !remedy.is_on(options)).collect();
        let fallbacks = options.card.fallbacks.clone();
        // Only a new process can use a card that has faulted.
        let unless_lost = |failure: &str, switch: &[Remedy]| match (card.is_alive(), &fallbacks) {
            (true, _) => Ok(()),
            (false, Fallbacks::WithServer(_)) => Err(LoadError::Trial(failure.into())),
            (false, _) => Err(LoadError::Trial(format!(
                "the card faulted while {}: {failure}. Try {}; `cuesta serve` finds the switch by itself",
                self.stage,
                if switch.is_empty() { "--safe".into() } else { switches(switch) }
            ))),
        };
        unless_lost(failure, &suspects)?;
        if let Err(failure) = self.attempt(card, options, &suspects) {
            unless_lost(&failure, &[])?;
            return Err(LoadError::Trial(format!(
                "the card fails while {}, even with {}: {failure}. Report the output of `cuesta selftest`, and use \
                 --device cpu meanwhile",
                self.stage,
                switches(self.suspects)
            )));
        }
        let mut explained = false;
        for (index, &remedy) in suspects.iter().enumerate() {
            if let Err(failure) = self.attempt(card, options, &suspects[index + 1..]) {
                unless_lost(&failure, &[remedy])?;
                warn!("while {}, {failure}. Going on with {}: {}", self.stage, remedy.switch(), remedy.cost());
                remedy.apply(options);
                fallbacks.add(card, remedy);
                explained = true;
            }
        }
        if !explained {
            warn!("while {}, {failure}. It passed when tried again, so nothing is switched off", self.stage);
        }
        Ok(())
    }
}
