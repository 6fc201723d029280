//! The control lane of a file stream.
//!
//! The sender makes an `Offer` and waits for `Accept`. It then sends each entry, a file as `File`, its bytes on the
//! data lane and `Sum`, and finishes with `Done`, which the receiver repeats once everything is in place.

use serde::{Deserialize, Serialize};

use crate::stream::as_bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Step<'a> {
    /// `fingerprint` covers every name, size and time, so a source that has changed is not resumed.
    Offer {
        name: Path<'a>,
        directory: bool,
        bytes: u64,
        fingerprint: u64,
    },
    /// Where to start: how many entries are complete, and how much of the next.
    Accept {
        entries: u64,
        offset: u64,
    },
    Directory {
        path: Path<'a>,
        mode: u32,
    },
    Symlink {
        path: Path<'a>,
        target: Path<'a>,
    },
    File {
        path: Path<'a>,
        size: u64,
        mode: u32,
    },
    /// XXH64 of the whole file, any resumed part included.
    Sum(u64),
    Done,
}

/// Bytes as the file system has them. In an entry it is relative to the root of the copy, which is the empty path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path<'a>(#[serde(serialize_with = "as_bytes")] pub &'a [u8]);

impl<'a> Path<'a> {
    /// The path's names, unless one of them could lead out of the destination.
    pub fn names(self) -> Option<impl DoubleEndedIterator<Item = &'a [u8]>> {
        let names = self.0.split(|&byte| byte == b'/').filter(move |_| !self.0.is_empty());
        let safe = names.clone().all(|name| !matches!(name, b"" | b"." | b"..") && !name.contains(&0));
        safe.then_some(names)
    }
}
