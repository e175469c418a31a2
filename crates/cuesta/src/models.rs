//! Finds and opens a model, and the files that go with it.

pub(crate) mod choice;
pub(crate) mod draft_folder;
pub(crate) mod fetch;
pub(crate) mod first_run;
pub(crate) mod inventory;
pub(crate) mod names;
pub(crate) mod sidecars;
