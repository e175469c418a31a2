//! GPU kernel sources and their embedded code objects.
