//! Shared std code.
