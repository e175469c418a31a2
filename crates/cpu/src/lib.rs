//! The backend that runs a model on the processor.
