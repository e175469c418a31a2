//! Which experts the card holds, and who computes a miss.
//!
//! Everything here is plain data in and decisions out; the GPU backend moves the bytes. [`Cache`] ranks experts and
//! assigns them to slots.

mod cache;

pub use cache::{Adaptation, Cache, ExpertId, LayerShape, Swap};
