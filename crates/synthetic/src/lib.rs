//! Full-size models with random weights, for benchmarks.
//!
//! A [`Release`] knows the names, shapes and formats of a published model. A [`Recipe`] writes a GGUF file with that
//! layout, valid random blocks and routers that favour some experts, so that an engine does the real model's work.
//! The text is noise. Routing follows mostly from the token and never drifts, so such a file cannot judge cache
//! policies, expert prediction or drafts.

#![warn(missing_docs)]

mod qwen36;
mod recipe;
mod release;
mod vocabulary;
mod weights;

pub use recipe::{Error, Recipe, is_synthetic};
pub use release::Release;
