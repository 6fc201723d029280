//! The loop that waits on a WebSocket, feeds a session and drains it.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_tungstenite::tungstenite::protocol::{CloseFrame, Role};
use async_tungstenite::tungstenite::{Bytes, Error, Message};
use futures_util::{SinkExt, StreamExt};
use limpet_wire::close::{self, Close};
use limpet_wire::link::{self, Outbox};
use limpet_wire::time::Now;
use smol::Timer;
use smol::future::poll_fn;
use smol::io::{AsyncReadExt, AsyncWriteExt};

use super::Socket;
use crate::{now, timeout};

/// How much one write gathers, and one turn reads before other tasks get theirs.
const BATCH: usize = 64 * 1024;
/// Reading pauses while this many answers are unsent, so a peer that never reads cannot grow them.
const MAX_UNSENT: usize = 64;
/// Traffic above this may have grown the buffers; they are freed once the socket has been calm for `CALM_MS`.
const BUSY_BYTES: u64 = 4096;
const CALM_MS: u64 = 2000;
const CLOSED: &str = "the socket closed";

/// One end of a conversation. An `Err` is the close frame to send.
pub trait Session {
    fn receive(&mut self, message: link::Message<'_>, now: Now, out: &mut Outgoing) -> Result<(), Close>;

    /// Called whenever the socket has taken everything. Add to `out` until it [is full](Outgoing::is_full), and
    /// arrange for `cx` to be woken when there is more.
    fn transmit(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Result<(), Close>;

    /// Called on every turn, even while the socket is blocked, to ask whether something outside has ended the session.
    fn poll_stop(&mut self, _cx: &mut Context<'_>) -> Poll<Close> {
        Poll::Pending
    }

    /// When, on the boot clock, [`Session::tick`] is next due.
    fn deadline_ms(&self) -> u64;

    fn tick(&mut self, now: Now, out: &mut Outgoing) -> Result<(), Close>;

    /// Bytes arrived, though perhaps no whole message. `total` counts both directions so far.
    fn heard(&mut self, now: Now, total: u64);
}

/// Messages on their way to the socket, in order.
#[derive(Default)]
pub struct Outgoing {
    messages: VecDeque<Message>,
    bytes: usize,
}

impl Outgoing {
    pub fn push(&mut self, message: Message) {
        self.bytes += message.len();
        self.messages.push_back(message);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH / 2
    }
}

impl Outbox for Outgoing {
    fn text(&mut self, message: &str) {
        self.push(Message::text(message));
    }

    fn binary(&mut self, message: &[u8]) {
        self.push(Message::binary(message.to_vec()));
    }

    fn ping(&mut self) {
        self.push(Message::Ping(Bytes::new()));
    }
}

pub enum Ended {
    ByUs(Close),
    ByPeer(Close),
    Broken(String),
}

impl fmt::Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ByUs(close) => write!(f, "closed here: {close}"),
            Self::ByPeer(close) => write!(f, "closed by the other end: {close}"),
            Self::Broken(cause) => write!(f, "connection lost: {cause}"),
        }
    }
}

/// Runs a session, starting with what is in `out`. Returns as soon as the session has ended, along with the goodbye:
/// a future that sends what is left and the close frame, and gives up after two seconds.
pub async fn drive<S: Session + ?Sized>(
    socket: Socket,
    session: &mut S,
    out: Outgoing,
) -> (Ended, impl Future<Output = ()> + Send + use<S>) {
    let timer = Timer::never();
    let mut driver =
        Driver { socket, out, timer, armed_ms: u64::MAX, unflushed: false, parsed: 0, calm_mark: 0, shed_ms: None };
    let ended = loop {
        match poll_fn(|cx| driver.poll(cx, session)).await {
            Ok(Calm) => driver.socket = Box::pin(driver.socket.shed_buffers()).await,
            Err(ended) => break ended,
        }
    };
    let close = if let Ended::ByUs(close) = &ended { Some(close.clone()) } else { None };
    (
        ended,
        async move { drop(Box::pin(timeout(Duration::from_secs(2), goodbye(driver.socket, driver.out, close))).await) },
    )
}

async fn goodbye(mut socket: Socket, out: Outgoing, close: Option<Close>) -> Result<(), Error> {
    let Some(Close { code, reason }) = close else { return socket.inner.flush().await };
    for message in out.messages {
        socket.inner.feed(message).await?;
    }
    socket.inner.close(Some(CloseFrame { code: code.into(), reason: reason.as_str().into() })).await?;
    // Closing with unread input would reset the connection, and the peer might lose the reason.
    let mut conn = socket.inner.into_inner();
    conn.close().await?;
    while conn.read(&mut [0; 2048]).await? > 0 {}
    Ok(())
}

/// The socket holds nothing, so its buffers can go.
struct Calm;

struct Driver {
    socket: Socket,
    out: Outgoing,
    timer: Timer,
    armed_ms: u64,
    unflushed: bool,
    /// The wire length of all whole messages so far. While it equals the bytes read, none is half received.
    parsed: u64,
    calm_mark: u64,
    shed_ms: Option<u64>,
}

impl Driver {
    fn poll<S: Session + ?Sized>(&mut self, cx: &mut Context<'_>, session: &mut S) -> Poll<Result<Calm, Ended>> {
        if let Poll::Ready(close) = session.poll_stop(cx) {
            return Poll::Ready(Err(Ended::ByUs(close)));
        }
        // Writing comes first, so that a keystroke does not wait for a read that finds nothing.
        let _ = self.write(cx, session)?;
        if self.read(cx, session)? {
            let _ = self.write(cx, session)?;
            // What was read may have started the session proper, which has yet to learn whom to wake.
            if let Poll::Ready(close) = session.poll_stop(cx) {
                return Poll::Ready(Err(Ended::ByUs(close)));
            }
        }
        self.keep_time(cx, session)
    }

    fn write<S: Session + ?Sized>(&mut self, cx: &mut Context<'_>, session: &mut S) -> Poll<Result<(), Ended>> {
        let socket = &mut self.socket.inner;
        if self.unflushed {
            ready!(socket.poll_flush_unpin(cx)).map_err(broken)?;
            self.unflushed = false;
        }
        session.transmit(cx, &mut self.out).map_err(Ended::ByUs)?;
        let more = self.out.is_full() || self.out.messages.len() >= MAX_UNSENT;
        while !self.out.messages.is_empty() {
            self.unflushed = true;
            ready!(socket.poll_ready_unpin(cx)).map_err(broken)?;
            if let Some(message) = self.out.messages.pop_front() {
                self.out.bytes -= message.len();
                socket.start_send_unpin(message).map_err(broken)?;
            }
        }
        if self.unflushed {
            ready!(socket.poll_flush_unpin(cx)).map_err(broken)?;
            self.unflushed = false;
        }
        if more {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// Tells whether the session was given anything.
    fn read<S: Session + ?Sized>(&mut self, cx: &mut Context<'_>, session: &mut S) -> Result<bool, Ended> {
        let (before, mut taken) = (self.socket.inner.get_ref().read, 0);
        while self.out.messages.len() < MAX_UNSENT {
            if taken >= BATCH {
                cx.waker().wake_by_ref();
                break;
            }
            let Poll::Ready(next) = self.socket.inner.poll_next_unpin(cx) else { break };
            let message = next.ok_or_else(|| Ended::Broken(CLOSED.into()))?.map_err(broken)?;
            let length = message.len();
            let mask = if self.socket.role == Role::Server { 4 } else { 0 };
            self.parsed += (length + mask + [2, 4, 10][usize::from(length > 125) + usize::from(length > 65535)]) as u64;
            taken += length + 1024;
            match message {
                Message::Binary(bytes) => {
                    session.receive(link::Message::Binary(&mut bytes.to_vec()), now(), &mut self.out)
                }
                Message::Text(text) => {
                    session.receive(link::Message::Text(&mut text.as_bytes().to_vec()), now(), &mut self.out)
                }
                Message::Close(frame) => {
                    let close = frame.map(|frame| Close::new(frame.code.into(), frame.reason));
                    return Err(Ended::ByPeer(close.unwrap_or_else(|| Close::new(close::NORMAL, "no reason given"))));
                }
                _ => Ok(()),
            }
            .map_err(Ended::ByUs)?;
        }
        let counts = self.socket.inner.get_ref();
        if counts.read > before {
            session.heard(now(), counts.read + counts.written);
        }
        Ok(taken > 0)
    }

    fn keep_time<S: Session + ?Sized>(&mut self, cx: &mut Context<'_>, session: &mut S) -> Poll<Result<Calm, Ended>> {
        let counts = self.socket.inner.get_ref();
        let (total, settled) = (counts.read + counts.written, counts.read == self.parsed && !self.unflushed);
        if total - self.calm_mark > BUSY_BYTES {
            (self.calm_mark, self.shed_ms) = (total, Some(now().boot_ms + CALM_MS));
        }
        // Traffic only moves deadlines later, so the timer is left alone until it fires.
        let due_ms = session.deadline_ms().min(self.shed_ms.unwrap_or(u64::MAX));
        if due_ms < self.armed_ms {
            self.timer.set_after(Duration::from_millis(due_ms.saturating_sub(now().boot_ms)));
            self.armed_ms = due_ms;
        }
        ready!(Pin::new(&mut self.timer).poll(cx));
        self.armed_ms = u64::MAX;
        cx.waker().wake_by_ref();
        let now = now();
        if now.boot_ms >= session.deadline_ms() {
            session.tick(now, &mut self.out).map_err(Ended::ByUs)?;
        }
        let calm = self.shed_ms.take_if(|due_ms| now.boot_ms >= *due_ms).is_some();
        if calm && settled { Poll::Ready(Ok(Calm)) } else { Poll::Pending }
    }
}

fn broken(error: Error) -> Ended {
    match error {
        Error::Capacity(_) => Ended::ByUs(Close::too_large()),
        Error::Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Ended::Broken(CLOSED.into()),
        Error::Io(error) => Ended::Broken(error.to_string()),
        error => Ended::Broken(error.to_string()),
    }
}
