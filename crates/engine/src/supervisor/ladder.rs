//! Decides what follows a failure: the same start, one with a fast path less, or the end. Plain data in and out.

use std::fmt;
use std::time::{Duration, Instant};

use super::Remedy::{
    self, MoreReserve, NoFetch, NoGraphs, NoMatrixInstructions, NoOverlap, NoPinning, NoPromptKernels,
    NoTiledAttention, PlainCpu,
};
use super::switches;
use super::wire::Stage;

/// Failures while serving count together when they are this close.
const CRASH_WINDOW: Duration = Duration::from_secs(600);
/// That many of them, with no step down between, end the server.
const MOST_CRASHES: usize = 5;

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub stage: Stage,
    /// Words that follow "while".
    pub doing: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cause {
    /// The engine's own message.
    Reported(String),
    Silent {
        time: Duration,
        call: Option<String>,
    },
    Killed,
    IllegalInstruction,
    /// The exit status, in words.
    Crashed(String),
    CardGone,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reported(message) => f.write_str(message),
            Self::Silent { time, call: Some(call) } => write!(f, "{call} did not return within {time:?}"),
            Self::Silent { time, call: None } => write!(f, "it made no progress and read no disk for {time:?}"),
            Self::Killed => f.write_str("its process was killed"),
            Self::IllegalInstruction => f.write_str("the processor refused an instruction"),
            Self::Crashed(status) => write!(f, "its process ended with {status}"),
            Self::CardGone => f.write_str("the driver no longer reports the card"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the engine failed while {}: {}", self.doing, self.cause)
    }
}

impl Fault {
    fn mentions(&self, words: &[&str]) -> bool {
        let text = self.cause.to_string();
        words.iter().any(|word| text.contains(word))
    }

    /// Whether the model or the settings are at fault, and not the machine. Driver errors arrive as text.
    pub fn is_refusal(&self) -> bool {
        matches!(self.cause, Cause::Reported(_)) && !self.mentions(&[" failed with ", " did not finish "])
    }

    fn is_of_host_memory(&self) -> bool {
        self.cause == Cause::Killed || self.mentions(&["cuMemHost", "hipHost"])
    }

    fn is_out_of_memory(&self) -> bool {
        self.mentions(&["_OUT_OF_MEMORY", "hipErrorOutOfMemory"])
    }

    fn is_of_graphs(&self) -> bool {
        self.mentions(&["cuGraph", "hipGraph", "BeginCapture", "EndCapture"])
    }

    /// The switches that could matter, the likeliest first.
    fn remedies(&self, on_card: bool) -> &'static [Remedy] {
        match self.stage {
            _ if self.cause == Cause::IllegalInstruction => &[PlainCpu],
            _ if !on_card || self.is_refusal() => &[],
            Stage::Serving if self.cause == Cause::Killed => &[],
            _ if self.is_of_host_memory() => &[NoPinning],
            _ if self.is_out_of_memory() && self.is_of_graphs() => &[MoreReserve, NoGraphs],
            _ if self.is_out_of_memory() => &[MoreReserve],
            _ if self.mentions(&["cuLaunchKernelEx"]) => &[NoOverlap, NoGraphs],
            Stage::Opening if !self.is_of_graphs() => &[],
            Stage::Loading if !self.is_of_graphs() => &[NoPinning, MoreReserve],
            Stage::TrialOfProducts => &[NoMatrixInstructions, NoPromptKernels],
            Stage::TrialOfAttention => &[NoTiledAttention, NoMatrixInstructions, NoPromptKernels],
            Stage::Serving => &[
                NoGraphs,
                NoOverlap,
                NoMatrixInstructions,
                NoTiledAttention,
                NoFetch,
                NoPinning,
                MoreReserve,
                NoPromptKernels,
            ],
            _ => &[NoGraphs, NoOverlap, NoFetch, NoPinning, MoreReserve],
        }
    }

    fn advice(&self, on_card: bool) -> &'static str {
        match self.cause {
            Cause::CardGone => "Reload the driver or restart the machine, or use --device cpu",
            _ if self.is_of_host_memory() => {
                "The system may be short of RAM: close other programs, or lower --conversation-cache-mib"
            }
            _ if self.is_out_of_memory() => {
                "The card has less free VRAM than its driver reports: close other programs that use it, lower \
                 --max-context, or set --vram-limit-mib"
            }
            Cause::Silent { call: None, .. } => "If the machine is only slow, raise --engine-silence",
            _ if on_card || self.mentions(&[" failed with "]) => {
                "Update or reload the graphics driver, or use --device cpu"
            }
            _ => "The log may say more; try --safe",
        }
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// The start was sound, and is made again.
    Restart,
    StepDown(Remedy),
    /// With the diagnosis.
    GiveUp(String),
}

#[derive(Default)]
pub(super) struct Ladder {
    /// What the user's own settings have switched off.
    pub given: Vec<Remedy>,
    pub taken: Vec<Remedy>,
    /// Since the last step down.
    crashes: Vec<Instant>,
    /// What began the steps that have not yet led to a start.
    first: Option<Fault>,
}

impl Ladder {
    pub fn started(&mut self) {
        self.first = None;
    }

    pub fn after(&mut self, fault: &Fault, on_card: bool, now: Instant) -> Verdict {
        let serving = fault.stage == Stage::Serving;
        if serving {
            self.crashes.retain(|&crash| now - crash < CRASH_WINDOW);
            self.crashes.push(now);
        }
        // One failure while serving may be another program's doing, and is no reason to be slower for good.
        let excused = serving && self.crashes.len() == 1 && !fault.is_of_graphs();
        let is_new = |remedy: &Remedy| !self.given.contains(remedy) && !self.taken.contains(remedy);
        match fault.remedies(on_card).iter().copied().find(is_new) {
            Some(remedy) if !excused => {
                self.taken.push(remedy);
                self.crashes.clear();
                self.first.get_or_insert_with(|| fault.clone());
                Verdict::StepDown(remedy)
            }
            _ if serving && self.crashes.len() < MOST_CRASHES => Verdict::Restart,
            _ => Verdict::GiveUp(self.diagnose(fault, on_card)),
        }
    }

    fn diagnose(&mut self, last: &Fault, on_card: bool) -> String {
        let first = self.first.take();
        if first.is_none() && last.is_refusal() && last.stage != Stage::Serving {
            return last.cause.to_string();
        }
        let first = first.as_ref().unwrap_or(last);
        let mut text = first.to_string();
        if last.stage == Stage::Serving {
            text += &format!(", for the {MOST_CRASHES}th time in {} minutes", CRASH_WINDOW.as_secs() / 60);
        }
        if !self.taken.is_empty() {
            text += &format!(". It also fails with {}", switches(&self.taken));
        }
        if first.cause != last.cause {
            text += &format!(" ({})", last.cause);
        }
        format!("{text}. {}. See docs/troubleshooting.md", first.advice(on_card))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(stage: Stage, cause: Cause) -> Fault {
        Fault { stage, doing: "working".into(), cause }
    }

    fn lost() -> Cause {
        Cause::Reported("cuStreamQuery failed with CUDA_ERROR_LAUNCH_FAILED (719)".into())
    }

    #[test]
    fn no_failing_start_is_repeated_and_every_series_of_failures_ends() {
        let texts = ["hipMalloc failed with hipErrorOutOfMemory (2)", "hipGraphLaunch failed with x (1)", "a bad file"];
        let mut causes = vec![lost(), Cause::Killed, Cause::IllegalInstruction, Cause::Crashed("11".into())];
        causes.extend(texts.map(|text| Cause::Reported(text.into())));
        let mut stages = vec![Stage::Opening, Stage::Loading, Stage::TrialOfProducts, Stage::TrialOfAttention];
        stages.extend([Stage::TrialOfDecoding, Stage::Trial].into_iter().chain([Stage::Serving; 6]));
        let (mut random, now) = (fastrand::Rng::with_seed(6), Instant::now());
        for _ in 0..500 {
            let given: Vec<_> = Remedy::ALL.into_iter().filter(|_| random.u8(..4) == 0).collect();
            let (mut ladder, mut off) = (Ladder { given: given.clone(), ..Ladder::default() }, given);
            let ends = (0..(Remedy::ALL.len() + 1) * MOST_CRASHES).any(|_| {
                let fault = fault(*random.choice(&stages).unwrap(), random.choice(&causes).unwrap().clone());
                match ladder.after(&fault, true, now) {
                    Verdict::Restart => assert_eq!(fault.stage, Stage::Serving),
                    Verdict::StepDown(remedy) if off.contains(&remedy) => panic!("{remedy:?} was already taken"),
                    Verdict::StepDown(remedy) => off.push(remedy),
                    Verdict::GiveUp(_) => return true,
                }
                false
            });
            assert!(ends);
        }
    }

    #[test]
    fn only_a_failure_that_soon_returns_costs_a_fast_path() {
        let (mut ladder, began) = (Ladder::default(), Instant::now());
        let mut after = |cause, minutes: u64| {
            ladder.after(&fault(Stage::Serving, cause), true, began + Duration::from_secs(60 * minutes))
        };
        assert_eq!([0, 11, 22].map(|minutes| after(lost(), minutes)), [const { Verdict::Restart }; 3]);
        assert_eq!(after(Cause::Killed, 23), Verdict::Restart);
        assert_eq!(after(lost(), 24), Verdict::StepDown(NoGraphs));
    }

    #[test]
    fn a_refusal_keeps_its_own_words() {
        let refusal = fault(Stage::Loading, Cause::Reported("a bad file".into()));
        assert_eq!(Ladder::default().after(&refusal, true, Instant::now()), Verdict::GiveUp("a bad file".into()));
    }
}
