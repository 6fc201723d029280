//! Blocking, framed messages on a socket: from the supervisor to the plane, and to the process that started it.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use limpet_wire::ssh::message::{Request, first_frame};

use super::Result;
use crate::Context;

/// Room for a chain of over a hundred epochs.
const LIMIT: usize = 128 << 10;
const CLOSED: &str = "the link to the plane has closed";

pub struct Channel {
    socket: UnixStream,
    received: Vec<u8>,
}

impl Channel {
    pub fn new(socket: &dyn AsFd) -> Result<Self> {
        Ok(Self { socket: socket.as_fd().try_clone_to_owned().context("dup")?.into(), received: Vec::new() })
    }

    pub fn send(&mut self, message: &[u8]) -> Result {
        Ok(self.socket.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat()).map_err(|_| CLOSED)?)
    }

    pub fn request(&mut self, request: &Request) -> Result {
        self.send(&postcard::to_allocvec(request).map_err(|_| CLOSED)?)
    }

    /// The next message, or none if `milliseconds` pass or a signal arrives before all of it has.
    pub fn receive(&mut self, milliseconds: u64) -> Result<Option<Vec<u8>>> {
        if first_frame(&self.received, LIMIT)?.is_none() {
            let mut chunk = [0; 4096];
            self.socket.set_read_timeout(Some(Duration::from_millis(milliseconds.max(1)))).context("timeout")?;
            match self.socket.read(&mut chunk) {
                Ok(length @ 1..) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                _ => return Err(CLOSED.into()),
            }
        }
        let message = first_frame(&self.received, LIMIT)?.map(<[u8]>::to_vec);
        self.received.drain(..message.as_ref().map_or(0, |message| 4 + message.len()));
        Ok(message)
    }
}
