//! Both ends of a link on a simulated network, with a simulated clock.

mod clocks;
mod credit;
mod grid;
mod handshake;
mod liveness;
mod replay;
mod world;
