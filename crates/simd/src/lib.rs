//! Threaded matrix products on quantised weights, for every instruction set.
