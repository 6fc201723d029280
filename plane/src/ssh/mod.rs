//! Leased SSH off the board: the plane as sequencer and relay, the voter, and the members' command line.

mod authority;
mod cli;
mod codec;
mod demo;
mod desk;
mod overview;
mod protocol;
mod records;
mod relay;
mod replica;
mod routes;
mod sequencer;
mod socket;
mod voter;

pub use authority::AuthorityCommand;
pub use cli::Ssh;
pub use demo::Demo;
pub use routes::routes;
pub use sequencer::Sequencer;
