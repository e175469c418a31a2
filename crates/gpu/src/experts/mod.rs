//! The routed experts: their copy on the host, the part that the card holds, and the host's share of a step.

mod layers;
mod mailbox;
mod residence;
mod split;
mod store;

pub use layers::{Layers, Slab};
pub use mailbox::{Addresses, Mailbox};
pub use residence::Residence;
pub use split::Splitter;
pub use store::Store;
