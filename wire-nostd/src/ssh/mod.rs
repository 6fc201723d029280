//! Leased SSH.
