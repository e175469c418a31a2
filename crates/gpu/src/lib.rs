//! The backend that runs a model on a graphics card.
//!
//! [`Card::open`] finds a card and loads the kernels. [`GpuBackend::new`] lays a program out on it: dense weights and
//! sequence state in a fixed part, and an arena that the expert cache shares with keys, values and prompts' buffers.
//!
//! A step of up to eight rows is a *window*: one graph, during which the host computes the experts that the card
//! lacks. A longer step is a *prompt*: launched kernel by kernel and layer by layer, with missing experts streamed to
//! the card.

mod arena;
mod backend;
mod card;
mod carve;
mod command;
mod dense;
mod error;
mod experts;
mod inputs;
mod layout;
mod lower;
mod machine;
mod options;
mod pages;
mod parallel;
mod pinned;
mod profile;
mod progress;
mod prompt;
mod scratch;
mod selection;
mod sharing;
mod sizing;
mod stalls;
mod state;
mod support;
mod threads;
mod tower;
mod traffic;
mod window;

pub use backend::GpuBackend;
pub use card::Card;
pub use cuesta_driver::Vendor;
pub use error::{Error, kind_of_hang};
pub use experts::arena_bytes;
pub use options::{CacheSize, GpuOptions};
pub use progress::{LoadObserver, LoadProgress, LoadStage, Meter};
pub use selection::SelectionProbe;
pub use sizing::{Sizing, Vram};
pub use support::check as check_support;
pub use threads::default_threads;
