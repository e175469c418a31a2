//! Finding, downloading and importing models.
//!
//! [`Name::parse`] says what the user's MODEL means: a path, one of the [`RELEASES`] or a repository on the Hugging
//! Face hub. [`Library::get`] turns that into the path of a GGUF file, downloading what is absent and, for a
//! safetensors checkpoint, running [`import`] once. [`HubSettings`] holds what the environment says about both.
//!
//! [`Library::local`] lists what is on this machine, in our folder and in other programs', and [`Library::removal`]
//! deletes ours. [`Library::header`] describes a model without downloading it.

mod capacity;
mod catalog;
mod certificates;
mod client;
mod companions;
mod digest;
mod download;
mod elsewhere;
mod error;
mod import;
mod library;
mod listing;
mod local;
mod lock;
mod name;
mod remote;
mod removal;
mod settings;
mod store;

pub use catalog::{CatalogEntry, FileRole, RELEASES};
pub use client::resolve_redirect;
pub use client::web_client;
pub use elsewhere::Keeper;
pub use error::Error;
pub use import::{Quant, import};
pub use library::{Freshness, Library};
pub use local::{LocalModel, models_in};
pub use name::{HubName, Name};
pub use removal::{DiskUse, Removal, Unfinished};
pub use settings::HubSettings;
