//! Guesses at the next tokens, which one step of the model then checks together.

mod layer;

pub use layer::{DraftLayer, Guess, special_tokens};
