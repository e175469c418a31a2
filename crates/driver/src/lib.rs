//! The graphics driver, loaded at run time.
