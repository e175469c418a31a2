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
    #[error("the driver reports no graphics card")]
    NoCard,
    #[error("there is no card number {wanted}; the driver reports {count}, numbered from 0")]
    NoSuchCard { wanted: usize, count: usize },
    #[error(
        "this build has no kernels for the {name} ({architecture}); build again with \
         CUESTA_GPU_TARGETS={architecture}, as docs/building.md describes, or use --device cpu"
    )]
    NoKernels { name: String, architecture: String },
    #[error("the GPU kernels cannot run this model: {0}; use --device cpu")]
    Unsupported(String),
    #[error("the card did not finish a step within {0} s; restart cuesta, and try --no-graphs if it happens again")]
    Hung(u64),
}

impl Error {
    /// Whether the vendor's driver is simply not installed.
    pub fn is_no_driver(&self) -> bool {
        matches!(self, Error::Driver(cuesta_driver::Error::Load { .. }))
    }
}

impl From<Error> for StepError {
    fn from(error: Error) -> StepError {
        match error {
            Error::Step(error) => error,
            other => StepError::Failed(other.to_string()),
        }
    }
}
