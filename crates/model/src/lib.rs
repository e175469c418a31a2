//! Each architecture as a list of operations, and the interface that runs one.

mod backend;
mod program;

pub use backend::*;
pub use program::*;
