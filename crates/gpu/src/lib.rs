//! The backend that runs a model on a graphics card.
