//! The postcard messages that carry signed records to and from the plane. None of them is trusted for itself.

use serde::{Deserialize, Serialize};

use super::cbor::VERSION;
use super::{Answer, Error, Head, Id, kind};

/// On a stream, each message follows its length as a big-endian `u32`. Returns the first message in `received` once
/// all of it is there.
pub fn first_frame(received: &[u8], limit: usize) -> Result<Option<&[u8]>, Error> {
    let Some((length, rest)) = received.split_first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if length > limit { Err(Error::TooLarge) } else { Ok(rest.get(..length)) }
}

/// From a member or a board to the plane. Each gets one [`Reply`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Asks for the chain of trust descriptors.
    Chain,
    /// Asks what an intent for this encoded command should name. For a mutation, the next entry is then kept for this
    /// requester for a moment.
    Plan { requester: Id, command: &'a [u8] },
    /// A signed mutation.
    Submit { intent: &'a [u8] },
    /// A signed read and its signed challenge.
    Read { intent: &'a [u8], challenge: &'a [u8] },
    /// A board's news for the member. It gets no reply.
    Notice(#[serde(borrow)] Notice<'a>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Reply<'a> {
    Chain(&'a [u8]),
    /// An encoded optional grant reference, and an encoded snapshot.
    Plan {
        grant: &'a [u8],
        snapshot: &'a [u8],
    },
    Answer(#[serde(borrow)] Answer<'a>),
    /// Another entry came first: plan again.
    Stale,
    Failed(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice<'a> {
    /// The SSH server is running.
    Started,
    /// Every process of the session is gone. `clean` means that the server ended by itself.
    Ended { clean: bool, reason: &'a str },
    /// The encoded fence that fits the board's store, and whether one is needed.
    Store { fence: &'a [u8], unresolved: bool },
}

/// Between the plane and a voter. History flows to whichever is behind.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Peer<'a> {
    /// The plane's first message.
    Nonce(Id),
    /// The voter's first: a signed [`Greeting`] for that nonce.
    Hello(&'a [u8]),
    /// Asks for a [`Peer::Status`].
    Ask,
    Status(#[serde(borrow)] Status<'a>),
    /// Asks for some of the history after this position, then a status.
    Fetch(Position),
    /// A new epoch: the chain of descriptors, and the records that the last one starts from, end to end.
    Epoch {
        chain: &'a [u8],
        records: &'a [u8],
    },
    Certified {
        entry: &'a [u8],
        certificate: &'a [u8],
    },
    /// Answered under `id` by [`Peer::Signed`] or [`Peer::Declined`], like the next two.
    Propose {
        id: u64,
        entry: &'a [u8],
    },
    Read {
        id: u64,
        time: u64,
        intent: &'a [u8],
        challenge: &'a [u8],
    },
    /// Asks for a signed [`Report`].
    Report {
        id: u64,
        nonce: Id,
    },
    /// A record in the voter's envelope, and the bytes whose digest it holds.
    Signed {
        id: u64,
        envelope: &'a [u8],
        body: &'a [u8],
    },
    Declined {
        id: u64,
        reason: &'a str,
    },
}

/// The epoch and height of the last certified entry; none before the first descriptor.
pub type Position = Option<(u64, u64)>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Status<'a> {
    pub position: Position,
    /// The entry that the voter has signed after that position.
    pub signed: Option<&'a [u8]>,
    pub clock: u64,
    /// How many revocations it holds that are not in the log.
    pub held: u64,
}

array! {
    /// Shows the plane who is at the other end of a socket. It grants nothing in the log.
    struct Greeting [kind::GREETING, VERSION] {
        /// The plane's nonce for a voter; the session's id for a member.
        subject: Id,
    }
}

array! {
    /// What a voter tells a root who is making a new epoch.
    struct Report [kind::REPORT, VERSION] {
        nonce: Id,
        certified: Head,
        /// The digest of the signed revocations that it holds beyond that head, end to end.
        revocations: Id,
    }
}
