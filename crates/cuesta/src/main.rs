//! Runs mixture-of-experts models far larger than the graphics card.

fn main() {}
