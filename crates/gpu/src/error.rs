//! Why the card cannot run a model, or stopped.

use cuesta_model::StepError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Driver(#[from] cuesta_driver::Error),
    #[error(transparent)]
    File(#[from] cuesta_formats::Error),
    #[error(transparent)]
    Plan(#[from] cuesta_plan::Refusal),
    #[error(transparent)]
    Step(#[from] StepError),
    #[error("cannot take {} of RAM ({source}); lower --resident-budget-gib", cuesta_plan::Size(*bytes))]
    Ram { bytes: u64, source: std::io::Error },
    #[error("--shared-expert-arena {}: {source}", path.display())]
    Arena { path: std::path::PathBuf, source: std::io::Error },
    #[error("the driver reports no graphics card")]
    NoCard,
    #[error("there is no card number {wanted}; the driver reports {count}, numbered from 0")]
    NoSuchCard { wanted: usize, count: usize },
    #[error(
        "this build has no kernels for the {name} ({architecture}); {}, or use --device cpu",
        cuesta_kernels::advice(architecture)
    )]
    NoKernels { name: String, architecture: String },
    #[error("this build has no target {wanted:?} that runs on a card of {architecture}; those that do: {usable}")]
    NoSuchTarget { wanted: String, architecture: String, usable: String },
    #[error("the hand-off failed: the card gave up waiting for the processor in {0} steps")]
    HandOff(u32),
    #[error("the GPU kernels cannot run this model: {0}; use --device cpu")]
    Unsupported(String),
    #[error("the card did not finish a step within {0} s; restart cuesta, and try --no-graphs if it happens again")]
    Hung(u64),
    #[error("experts did not arrive within {0} s; check the disk that holds the model")]
    Stalled(u64),
    #[error("cannot start a thread: {0}")]
    Thread(std::io::Error),
}

impl Error {
    /// Whether a driver that started has failed a call.
    pub fn is_card_failure(&self) -> bool {
        matches!(self, Error::Driver(cuesta_driver::Error::Call { call, .. }) if !call.ends_with("Init"))
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Error::Driver(error) if error.is_out_of_memory())
    }

    /// Whether the vendor's driver is simply not installed.
    pub fn is_no_driver(&self) -> bool {
        matches!(self, Error::Driver(cuesta_driver::Error::Load { .. }))
    }
}

impl From<Error> for StepError {
    fn from(error: Error) -> StepError {
        match error {
            Error::Step(error) => error,
            Error::File(error) => StepError::Unreadable(error.to_string()),
            other => StepError::Failed(other.to_string()),
        }
    }
}
