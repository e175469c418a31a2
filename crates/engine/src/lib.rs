//! Loading, scheduling, sampling and scoring.
