//! The agent's side of a keeper's socket.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use limpet_link::Watched;
use limpet_link::pump::write_all;
use limpet_wire::grid::Grid;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};
use smol::Async;
use smol::io::AsyncReadExt;

use crate::keeper::protocol::{self, Reply, Request, Slice, Status};
use crate::{Context, Result};

const PATIENCE: Duration = Duration::from_secs(8);
const STRANGE: &str = "the pane's keeper gave a strange answer";

pub struct Keeper(pub PathBuf);

/// A borrowed terminal. Dropping this returns it.
pub struct Loan {
    pub terminal: Watched<OwnedFd>,
    /// Everything read from the terminal must be written here.
    pub copy: Async<OwnedFd>,
    connection: Async<UnixStream>,
}

impl Loan {
    /// Asks the keeper to drain the copy.
    pub fn nudge(&self) {
        let _ = rustix::io::write(&self.connection, &[0]);
    }
}

/// Never blocks, even on a keeper that has been stopped.
fn connect(name: String) -> io::Result<Async<UnixStream>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(rustix::net::AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(name)?)?;
    Async::new_nonblocking(socket.into())
}

impl Keeper {
    pub fn is_listening(&self) -> bool {
        protocol::by_short_name(&self.0, connect).is_ok()
    }

    async fn exchange(&self, request: &Request<'_>) -> io::Result<(Reply, Vec<OwnedFd>, Async<UnixStream>)> {
        let mut connection = protocol::by_short_name(&self.0, connect)?;
        write_all(&connection, &protocol::encode(request)).await?;
        let (mut header, mut descriptors) = ([0; protocol::HEADER], Vec::new());
        let receive = |socket: &UnixStream| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let got = rustix::net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut header)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            if let Some(RecvAncillaryMessage::ScmRights(passed)) = control.drain().next() {
                descriptors.extend(passed);
            }
            Ok(got.bytes)
        };
        // Waiting first costs no system call when the task wakes for a keystroke.
        connection.readable().await?;
        let length = connection.read_with(receive).await?;
        connection.read_exact(&mut header[length..]).await?;
        let mut body = protocol::body(header)?;
        connection.read_exact(&mut body).await?;
        let reply = postcard::from_bytes(&body).map_err(|_| io::ErrorKind::InvalidData)?;
        Ok((reply, descriptors, connection))
    }

    async fn promptly(&self, request: &Request<'_>) -> Result<(Reply, Vec<OwnedFd>, Async<UnixStream>)> {
        let answer = limpet_link::timeout(PATIENCE, Box::pin(self.exchange(request))).await;
        answer.unwrap_or(Err(io::ErrorKind::TimedOut.into())).context("the pane's keeper does not answer")
    }

    pub async fn ask(&self, request: Request<'_>) -> Result<Reply> {
        match self.promptly(&request).await?.0 {
            Reply::Refused(cause) => Err(cause),
            reply => Ok(reply),
        }
    }

    /// Waits for the program's end. A keeper that is gone has taken its program along.
    pub async fn exit(&self) -> Option<i32> {
        let Ok((Reply::Exited(code), ..)) = self.exchange(&Request::Watch).await else { return None };
        code
    }

    /// The terminal, and how much output came before.
    pub async fn borrow(&self) -> Result<(Loan, u64)> {
        let (Reply::Lent { offset }, descriptors, connection) = self.promptly(&Request::Borrow).await? else {
            return Err(STRANGE.into());
        };
        let mut ends = descriptors.into_iter();
        let terminal = ends.next().and_then(|end| Watched::new(end).ok());
        let copy = ends.next().and_then(|end| Async::new_nonblocking(end).ok());
        let (terminal, copy) = terminal.zip(copy).ok_or("the board has too many open files")?;
        Ok((Loan { terminal, copy, connection }, offset))
    }

    pub async fn status(&self) -> Result<Status> {
        if let Reply::Status(status) = self.ask(Request::Status).await? { Ok(status) } else { Err(STRANGE.into()) }
    }

    pub async fn screen(&self, request: Request<'_>) -> Result<(Grid, Vec<u8>)> {
        if let Reply::Screen { grid, bytes } = self.ask(request).await? {
            Ok((grid, bytes))
        } else {
            Err(STRANGE.into())
        }
    }

    pub async fn read(&self, from: u64, most: u32) -> Result<Slice> {
        if let Reply::Log(slice) = self.ask(Request::Read { from, most }).await? {
            Ok(slice)
        } else {
            Err(STRANGE.into())
        }
    }
}
