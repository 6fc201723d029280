//! What an agent and a keeper say to each other: one request per connection, then one reply.
//!
//! A message is a version byte, a 32-bit length and postcard. A new agent meets old keepers, so variants are only ever
//! added at the end and none is changed. A keeper hangs up on a request that it does not know.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use limpet_wire::grid::Grid;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

pub const VERSION: u8 = 1;
pub const HEADER: usize = 5;
const MAX_BODY: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    /// Answered with [`Reply::Exited`], once the program has ended.
    Watch,
    /// Answered with [`Reply::Lent`] and two descriptors: the terminal, and a pipe for a copy of all that the borrower
    /// reads from it. A byte on the connection asks the keeper to drain the pipe. Hanging up returns the terminal.
    Borrow,
    Type(&'a [u8]),
    Resize(Grid),
    Status,
    /// The bytes that put a freshly reset terminal into the pane's state.
    Replay,
    /// The screen as lines of text with colours, after this many lines of history.
    Capture(u32),
    Read {
        from: u64,
        most: u32,
    },
    /// Hang up on the program and exit.
    Close,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused(String),
    Exited(Option<i32>),
    Lent { offset: u64 },
    Status(Status),
    Screen { grid: Grid, bytes: Vec<u8> },
    Log(Slice),
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub grid: Grid,
    pub cursor: (u16, u16),
    pub blank: bool,
    pub title: String,
    /// The leader of the terminal's foreground process group.
    pub foreground: Option<i32>,
    pub exit: Option<Option<i32>>,
}

/// Part of a pane's output. It starts later than asked if older bytes are gone.
#[derive(Default, Serialize, Deserialize)]
pub struct Slice {
    pub from: u64,
    pub size: u64,
    pub bytes: Vec<u8>,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![VERSION, 0, 0, 0, 0]).unwrap_or_else(|_| vec![0; HEADER]);
    let length = (bytes.len() - HEADER) as u32;
    bytes[1..HEADER].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// A buffer for the body that this header announces.
pub fn body([version, length @ ..]: [u8; HEADER]) -> io::Result<Vec<u8>> {
    let length = u32::from_le_bytes(length) as usize;
    if version != VERSION || length > MAX_BODY {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(vec![0; length])
}

/// Binds or connects through a name that fits a socket address, however long the directory's is.
pub fn by_short_name<T>(socket: &Path, open: fn(String) -> io::Result<T>) -> io::Result<T> {
    let (directory, name) = socket.parent().zip(socket.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let directory = rustix::fs::open(directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    open(format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), name.display()))
}
