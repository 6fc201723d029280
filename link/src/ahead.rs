//! A socket that reads in large gulps, yet holds no buffer while idle.
//!
//! rustls and tungstenite ask for a few kilobytes at a time, which keeps 10,000 idle links small but would cost a busy
//! one a system call for each.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, read, write, writev};
use smol::io::{AsyncRead, AsyncWrite};

use crate::Watched;

const GULP: usize = 66 * 1024;

pub struct ReadAhead {
    socket: Watched<OwnedFd>,
    buffer: Vec<u8>,
    taken: usize,
    /// The last read filled the caller's buffer, so more is probably waiting.
    busy: bool,
}

impl ReadAhead {
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { socket: Watched::new(socket)?, buffer: Vec::new(), taken: 0, busy: false })
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self { socket, buffer, taken, busy } = &mut *self;
        while *taken == buffer.len() {
            if socket.poll_readable(cx).is_pending() {
                (*buffer, *taken, *busy) = (Vec::new(), 0, false);
                return Poll::Pending;
            }
            buffer.clear();
            *taken = 0;
            let (asked, result) = if *busy {
                buffer.reserve_exact(GULP);
                (buffer.capacity(), read(&*socket, spare_capacity(buffer)))
            } else {
                (out.len(), read(&*socket, &mut *out))
            };
            socket.did_read(result, asked);
            match result {
                Ok(1..) if *busy => {}
                Ok(length) => {
                    *busy = length == asked;
                    return Poll::Ready(Ok(length));
                }
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        let length = out.len().min(buffer.len() - *taken);
        out[..length].copy_from_slice(&buffer[*taken..][..length]);
        *taken += length;
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for ReadAhead {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.socket.poll_write(cx, || write(&self.socket, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_write(cx, || writev(&self.socket, parts))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write)?))
    }
}
