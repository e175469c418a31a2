//! Full-size models with random weights, for benchmarks.
