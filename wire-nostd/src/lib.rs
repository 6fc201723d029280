//! Every byte format and protocol rule of Limpet, for both ends of a link.
//!
//! The crate has no `std`, no allocator and no I/O. Callers pass in time, randomness and buffers, feed received
//! messages to a [`node::NodeLink`] or a [`plane::PlaneLink`], and send what comes out. `docs/protocol.md` describes
//! the bytes.
#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
pub mod json;

pub mod answer;
pub mod backoff;
pub mod close;
pub mod command;
pub mod enroll;
pub mod envelope;
pub mod event;
pub mod gate;
pub mod grid;
pub mod jti;
pub mod kx;
pub mod link;
pub mod node;
pub mod plane;
pub mod policy;
pub mod release;
pub mod ssh;
pub mod stream;
pub mod time;
pub mod transfer;
pub mod window;

pub use limpet_secretstream as secretstream;

/// The node protocol that both programs speak.
pub const PROTOCOL_VERSION: i64 = 14;

/// The ceiling on one WebSocket message, by its length on the wire.
pub const MAX_FRAME: usize = 1 << 20;

/// The most that fits in a sealed frame.
pub const MAX_PLAINTEXT: usize = MAX_FRAME - secretstream::OVERHEAD;
