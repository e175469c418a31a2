//! Which experts the card holds, and who computes a miss.
//!
//! The policy is plain data in and decisions out; the GPU backend moves the bytes. [`Cache`] forecasts each expert's
//! uses and assigns the best to slots. A [`Keeper`] carries the cache's [`Ranking`] from one start to the next.
//! A [`Yielder`] says how much VRAM the cache should give to other programs.

mod cache;
mod class;
mod counts;
mod forecast;
mod keeper;
mod mix;
mod ranking;
mod yielding;

pub use cache::{Adaptation, Cache, ExpertId, LayerShape, Swap};
pub use keeper::{Keeper, ProfileFile};
pub use ranking::{ModelKey, Ranking};
pub use yielding::Yielder;
