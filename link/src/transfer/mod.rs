//! Copying a file or a tree over a stream: one sender and one receiver, for the agent, the CLI and the plane.
//!
//! Entries are pipelined, so a copy costs two round trips however many files it has. After a lost link the
//! [`Receiver`] knows how far it got, and a sender whose source has not changed goes on from there.

mod destination;
mod receive;
mod send;
mod staging;
#[cfg(test)]
mod tests;
mod walk;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use receive::{Incoming, Receiver, acknowledge, next_step};
pub use send::{Outgoing, finish, offer, send, withdraw};

use crate::Reset;

/// Told the bytes that are done and their total, as a copy goes on.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

type Result<T> = std::result::Result<T, String>;

/// Each level holds a descriptor open.
const MAX_DEPTH: usize = 128;

/// The name that a source takes inside a directory. It is empty for `dir/.`, whose contents go straight in.
pub fn root_name(source: &Path) -> &OsStr {
    let last = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
    OsStr::from_bytes(last.filter(|name| !matches!(*name, b"." | b".." | b"~")).unwrap_or_default())
}

/// The most bytes that are copied from a file. Those in /proc claim to be empty, and are read to their end.
fn length_limit(size: u64) -> u64 {
    if size == 0 { 16 << 20 } else { size }
}

impl From<String> for Reset {
    fn from(reason: String) -> Self {
        Self(reason)
    }
}

fn failed(verb: &str, path: &Path, error: impl Into<io::Error>) -> String {
    format!("cannot {verb} {}: {}", path.display(), error.into())
}

/// The error for a peer that breaks the order of a copy's steps.
pub fn out_of_order() -> String {
    "the other end broke the rules of a copy".into()
}
