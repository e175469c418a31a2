//! Where every byte of a model goes, decided before anything is allocated.
