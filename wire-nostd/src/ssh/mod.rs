//! Leased SSH: formats and rules for members, voters, the plane and boards.
//!
//! A requester signs an [`Intent`]. The plane puts a mutation into an [`Entry`] of the log, and hands a read straight
//! to the voters. Each voter runs [`evaluate`] and signs a [`Statement`] about the result. The requester accepts
//! three matching signatures, runs [`evaluate`] again on the enclosed records, and raises its [`Floor`]. A board turns
//! each such permit into at most five more seconds of a [`Lease`].
//!
//! The records and commands follow HyperNet's SSH service protocol. The witnessed log replaces its consensus engine.

#[macro_use]
pub mod cbor;
pub mod envelope;
pub mod kind;
pub mod message;
pub mod native;

mod answer;
mod command;
mod evaluate;
mod id;
mod lease;
mod log;
mod offer;
mod record;
mod refusal;
mod requester;
mod rules;
mod state;
mod trust;

pub use answer::{Answer, Outcome, Permit, Statement, Verified};
pub use command::{Challenge, Command, Intent, Parameters, Point, Snapshot};
pub use ed25519_dalek::SigningKey;
pub use evaluate::{Evaluation, evaluate, evaluate_revocation};
pub use id::Id;
pub use lease::Lease;
pub use log::{Entry, Head, Witness, admit, check_read_time, quorum_time, unfinished};
pub use offer::Offer;
pub use record::{
    Consent, Deployment, Desired, Grant, Label, Member, Profile, Record, Reference, References, Reservation, Scope,
    Service, Session, Validity, action, class,
};
pub use refusal::{Error, Refusal};
pub use requester::{Effect, Fence, Floor, Requester};
pub use state::{State, prunable, state_digest};
pub use trust::{Chain, Realm, Trust};

/// The only account that a session can log in to.
pub const ACCOUNT: &str = "HyperNetService";
pub const VOTERS: usize = 4;
pub const QUORUM: usize = 3;
/// The longest that one permit keeps a session alive.
pub const LEASE_MS: u64 = 5000;
/// How far the time that a voter signs may be from its own clock.
pub const VOTER_SKEW_MS: u64 = 1000;
/// How far signed time may be from true time: the voters' tolerance, plus 250 ms for their clocks.
pub const TIME_ERROR_MS: u64 = 1250;
pub const MAXIMUM_SECONDS: u64 = 300;
/// Room for any signed intent, entry or record.
pub const MAX_REQUEST: usize = 8 * 1024;
/// Room for any result. The largest is a full page of services.
pub const MAX_RESULT: usize = 32 * 1024;
