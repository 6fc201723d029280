//! What the command line and the plane say to each other about leased SSH, on one WebSocket.

use limpet_wire::ssh::Id;
use limpet_wire::ssh::message::{Notice, Reply, Request};
use serde::{Deserialize, Serialize};

pub const MEMBER_PATH: &str = "/api/ssh/member";
pub const VOTER_PATH: &str = "/api/ssh/voter";
/// The limit on a message that may hold the whole state.
pub const LARGE: usize = 16 << 20;
/// The limit on any other.
pub const SMALL: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub enum Ask<'a> {
    Authority(#[serde(borrow)] Request<'a>),
    /// Starts a network or its next epoch; with `replace`, in place of another network. Admins only.
    Publish {
        chain: &'a [u8],
        records: &'a [u8],
        replace: bool,
    },
    /// Asks the voters for their reports. Admins only.
    Reports {
        nonce: Id,
    },
    /// Asks for the whole certified state, with a root's or member's signed greeting for the network's id.
    State {
        greeting: &'a [u8],
    },
    /// Asks which service has this name, or runs on the node with this name or id.
    Find(&'a str),
    /// Starts a session, with its member's signed greeting. Data and notices follow until the socket closes.
    Open {
        greeting: &'a [u8],
    },
    /// Hands a signed fence to a service's board. An empty one only asks for the state of its store.
    Fence {
        service: Id,
        signed: &'a [u8],
    },
    /// SSH's own bytes. None means that no more will come.
    Data(&'a [u8]),
}

#[derive(Serialize, Deserialize)]
pub enum Tell<'a> {
    Authority(#[serde(borrow)] Reply<'a>),
    /// What to give a voter as `--plane`.
    Published(&'a str),
    /// Each signed report, with the revocations that it names.
    Reports(Vec<(&'a [u8], &'a [u8])>),
    /// The records, and the certificate of the last entry unless the epoch has none.
    State {
        records: &'a [u8],
        certificate: Option<&'a [u8]>,
    },
    Found(Id),
    Notice(Notice<'a>),
    Data(&'a [u8]),
}
