//! The binary frames of `limpet/1`: streams and heartbeats, in postcard. Variants are only ever added at the end.

use serde::{Deserialize, Serialize};

use crate::grid::Grid;

/// The end that opens streams counts them up from 1.
pub type StreamId = u32;

/// The most bytes in one `Data` frame.
pub const MAX_CHUNK: usize = 64 * 1024;
/// The most streams on one link.
pub const MAX_STREAMS: usize = 512;
/// The most that a `Data` frame adds to its bytes.
pub const DATA_HEADER: usize = 10;

/// The reset reason that asks the other end to throw away a partial result rather than keep it for a resume.
pub const CANCELLED: &str = "cancelled";
/// The reset reason when a link on the way has gone, so that the outcome is unknown and a retry may help.
pub const LINK_LOST: &str = "the link was lost";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Terminals and leases, which overtake bulk frames.
    Interactive,
    Bulk,
}

/// A stream's bytes travel in order across all lanes, under one credit window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    Data,
    Stderr,
    /// One whole postcard message per frame.
    Control,
    /// A replay of a pane's screen, ended by [`Note::Replayed`].
    Screen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame<'a> {
    Data {
        id: StreamId,
        lane: Lane,
        #[serde(serialize_with = "as_bytes")]
        bytes: &'a [u8],
    },
    Credit {
        id: StreamId,
        bytes: u32,
    },
    /// The sender has no more to say. It may still listen.
    End {
        id: StreamId,
    },
    /// The sender has left the stream. What it sent before still counts.
    Reset {
        id: StreamId,
        reason: &'a str,
    },
    /// From the node, with the seconds that its clock has counted since the rekey.
    Ping {
        link_age_s: u32,
    },
    /// From the plane, with the interval that it wants.
    Pong {
        heartbeat_s: u32,
    },
    Health(Health),
}

// Serde would otherwise write a slice one element at a time.
pub(crate) fn as_bytes<S: serde::Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl<'a> Frame<'a> {
    /// Whether a plaintext is a frame rather than JSON, which starts with a brace or white space.
    pub fn is_frame(plaintext: &[u8]) -> bool {
        plaintext.first().is_some_and(|&first| first < b'\t')
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (frame, rest) = postcard::take_from_bytes(bytes).ok()?;
        let fits = !matches!(frame, Self::Data { bytes, .. } if bytes.len() > MAX_CHUNK);
        (rest.is_empty() && fits).then_some(frame)
    }

    pub fn write<'b>(&self, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
        postcard::to_slice(self, buffer).ok().map(|written| &*written)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub uptime_s: u32,
    /// The one-minute load average, times 100.
    pub load: u32,
    pub ram_free_kib: u32,
    pub ram_total_kib: u32,
    pub flash_free_kib: u64,
    pub tmp_free_kib: u64,
    pub wall_s: u64,
}

/// The control lane of a pane or an exec stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// To a pane: take this size.
    Fit(Grid),
    /// To a pane: send the screen.
    Replay,
    /// From a pane: its real size.
    Sized(Grid),
    /// From a pane: the screen lane is complete, and the data lane continues from exactly there.
    Replayed,
    /// The exit status as a shell reports it (128 plus the signal), when it is known.
    Exit(Option<i32>),
    /// From an exec: the board has stopped the command at its timeout.
    TimedOut,
    /// From an exec: the command runs on by itself.
    Detached,
    /// From a tunnel: the connection is up.
    Connected,
}
