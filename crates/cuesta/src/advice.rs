//! Which model suits a PC, and how fast it would be. `plan`, `pull` and the choice of a default model all ask here.

pub(crate) mod layouts;
pub(crate) mod outlook;
pub(crate) mod pc;
pub(crate) mod ranking;
mod shapes;
#[cfg(test)]
mod tests;
