//! The routed experts: their copy on the host, the part that the card holds, and the host's share of a step.

mod layers;
mod mailbox;
mod partial;
mod residence;
mod shelf;
mod slabs;
mod split;
mod store;

pub use layers::{Layers, Slab};
pub use mailbox::{Addresses, Mailbox};
pub use partial::Partial;
pub use residence::Residence;
pub use slabs::arena_bytes;
pub use split::Splitter;
pub use store::Store;
