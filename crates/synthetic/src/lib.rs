//! Full-size models with random weights, for benchmarks.
//!
//! A [`Release`] knows the names, shapes and formats of a published model. A [`Recipe`] writes a GGUF file with that
//! layout, valid random blocks and routers that favour some experts, so that an engine does the real model's work.
//! The text is noise. Routing follows mostly from the token and never drifts, so such a file cannot judge cache
//! policies, expert prediction or drafts.
//!
//! A [`Miniature`] is a tiny model of the same make, for checking a card.

#![warn(missing_docs)]

mod miniature;
mod qwen36;
mod recipe;
mod release;
mod tower;
mod unsloth;
mod vocabulary;
mod weights;

pub use miniature::{Layer, Miniature, random_model};
pub use recipe::{Error, Recipe, is_synthetic};
pub use release::Release;
pub use tower::TowerRecipe;
