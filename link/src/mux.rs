//! Many streams on one link: their queues, and the order in which their frames leave.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use limpet_wire::close::{self, Close};
use limpet_wire::secretstream::{HEADROOM, TAILROOM};
use limpet_wire::stream::{DATA_HEADER, Frame, LINK_LOST, MAX_STREAMS, Priority, StreamId};
use limpet_wire::window::{ReceiveWindow, SendCredit};

use crate::socket::{Bytes, Message};
use crate::{Chunk, Reset, Stream, now, printable};

/// Senders of JSON wait while this much is queued ahead of bulk frames.
const URGENT_BYTES: usize = 256 * 1024;

/// One message's plaintext, with room around it to be sealed in place.
pub struct Packet {
    buffer: Vec<u8>,
    /// The stream whose share of the queue this counts against.
    owner: Option<StreamId>,
}

impl Packet {
    pub fn new(plaintext: &[u8]) -> Self {
        let mut packet = Self::empty(plaintext.len());
        packet.buffer.extend_from_slice(plaintext);
        packet
    }

    pub fn frame(frame: &Frame<'_>) -> Self {
        let (length, owner) = match *frame {
            Frame::Data { id, bytes, .. } => (bytes.len() + DATA_HEADER, Some(id)),
            _ => (DATA_HEADER, None),
        };
        let mut packet = Self { owner, ..Self::empty(length) };
        // Appending to a vector cannot fail.
        let _ = postcard::serialize_with_flavor(frame, &mut packet);
        packet
    }

    fn empty(capacity: usize) -> Self {
        let mut buffer = Vec::with_capacity(HEADROOM + capacity + TAILROOM);
        buffer.resize(HEADROOM, 0);
        Self { buffer, owner: None }
    }

    /// `seal` is a link's own: `packet.seal(|buffer| link.seal(buffer))`.
    pub fn seal(mut self, seal: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<Message> {
        self.buffer.extend_from_slice(&[0; TAILROOM]);
        let start = seal(&mut self.buffer)?;
        Some(Message::Binary(Bytes::from(self.buffer).slice(start..)))
    }

    /// For a socket that only TLS protects.
    pub fn unsealed(self) -> Bytes {
        Bytes::from(self.buffer).slice(HEADROOM..)
    }
}

impl postcard::ser_flavors::Flavor for &mut Packet {
    type Output = ();

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// The session feeds it with [`Mux::receive`], drains it with [`Mux::next`], and calls [`Mux::close`] at its end.
#[derive(Clone)]
pub struct Mux(Arc<Mutex<Shared>>);

#[derive(Default)]
pub(crate) struct Shared {
    streams: Vec<State>,
    /// Interactive packets, then bulk ones.
    queues: [VecDeque<Packet>; 2],
    pub queued_bytes: [usize; 2],
    pub budget: u32,
    round_trip_ms: u32,
    last_id: StreamId,
    closed: bool,
    link: Wakers,
    json_senders: Wakers,
}

pub(crate) struct State {
    pub id: StreamId,
    pub priority: Priority,
    pub credit: SendCredit,
    pub window: ReceiveWindow,
    pub inbox: VecDeque<Chunk>,
    pub queued_bytes: usize,
    pub we_ended: bool,
    pub peer_ended: bool,
    pub reset: Option<Reset>,
    pub readers: Wakers,
    pub writers: Wakers,
    pub watchers: Wakers,
}

#[derive(Default)]
pub(crate) struct Wakers(Vec<Waker>);

impl Wakers {
    pub fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.0.iter().any(|known| known.will_wake(cx.waker())) {
            self.0.push(cx.waker().clone());
        }
        Poll::Pending
    }

    pub fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

impl State {
    pub fn fail(&mut self, reason: &str) {
        self.reset.get_or_insert_with(|| Reset(printable(reason).chars().take(1024).collect()));
        [&mut self.readers, &mut self.writers, &mut self.watchers].into_iter().for_each(Wakers::wake);
    }
}

impl Shared {
    pub fn stream(&mut self, id: StreamId) -> Option<&mut State> {
        self.streams.iter_mut().find(|stream| stream.id == id)
    }

    pub fn enqueue(&mut self, priority: Priority, packet: Packet) {
        if self.closed {
            return;
        }
        if let Some(stream) = packet.owner.and_then(|id| self.stream(id)) {
            stream.queued_bytes += packet.buffer.len();
        }
        self.queued_bytes[priority as usize] += packet.buffer.len();
        self.queues[priority as usize].push_back(packet);
        self.link.wake();
    }

    pub fn remove(&mut self, id: StreamId) {
        if let Some(at) = self.streams.iter().position(|stream| stream.id == id) {
            self.budget += self.streams.swap_remove(at).window.borrowed();
        }
        if self.streams.is_empty() {
            self.streams = Vec::new();
        }
    }
}

impl Mux {
    /// `budget` is how many bytes all receive windows together may grow by.
    pub fn new(budget: u32) -> Self {
        Self(Arc::new(Mutex::new(Shared { budget, ..Shared::default() })))
    }

    /// Lets windows allow for a long path. Time the handshake or the upgrade for it.
    pub fn set_round_trip(&self, ms: u64) {
        self.lock().round_trip_ms = ms.try_into().unwrap_or(u32::MAX);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a stream. The command that names it must be sent before any of its frames.
    pub fn open(&self, priority: Priority) -> Result<Stream, Reset> {
        let id = self.lock().last_id.saturating_add(1);
        self.accept(id, priority)
    }

    /// Takes up a stream that the other end has named. Call it on receipt, before the next frame is read.
    pub fn accept(&self, id: StreamId, priority: Priority) -> Result<Stream, Reset> {
        let mut shared = self.lock();
        if shared.closed {
            return Err(Reset::link_lost());
        }
        if id <= shared.last_id {
            return Err(Reset("stream ids must rise".into()));
        }
        shared.last_id = id;
        if shared.streams.len() >= MAX_STREAMS {
            return Err(Reset(format!("this link already has {MAX_STREAMS} streams; close some first")));
        }
        let state = State {
            id,
            priority,
            credit: SendCredit::new(priority),
            window: ReceiveWindow::new(priority, shared.round_trip_ms, now().boot_ms),
            inbox: VecDeque::new(),
            queued_bytes: 0,
            we_ended: false,
            peer_ended: false,
            reset: None,
            readers: Wakers::default(),
            writers: Wakers::default(),
            watchers: Wakers::default(),
        };
        shared.streams.push(state);
        Ok(Stream::new(self.clone(), id))
    }

    /// Takes a frame from the peer. One for an unknown stream crossed that stream's reset, and is dropped.
    pub fn receive(&self, frame: Frame<'_>) -> Result<(), Close> {
        let (Frame::Data { id, .. } | Frame::Credit { id, .. } | Frame::End { id } | Frame::Reset { id, .. }) = frame
        else {
            return Ok(());
        };
        let mut shared = self.lock();
        let Some(stream) = shared.stream(id).filter(|stream| stream.reset.is_none()) else { return Ok(()) };
        match frame {
            Frame::Data { lane, bytes, .. } => {
                if stream.peer_ended || !stream.window.receive(bytes.len()) {
                    return Err(Close::new(close::HANDSHAKE_REFUSED, "stream data without credit"));
                }
                stream.inbox.push_back(Chunk { lane, bytes: bytes.to_vec() });
                stream.readers.wake();
            }
            Frame::Credit { bytes, .. } => {
                stream.credit.grant(bytes);
                stream.writers.wake();
            }
            Frame::Reset { reason, .. } => stream.fail(reason),
            _ => {
                stream.peer_ended = true;
                stream.readers.wake();
            }
        }
        Ok(())
    }

    /// The next packet to send: interactive ones first. When there is none, `cx` is woken for the next.
    pub fn next(&self, cx: &Context<'_>) -> Option<Packet> {
        let mut shared = self.lock();
        let Some((class, packet)) = (0..2).find_map(|class| Some((class, shared.queues[class].pop_front()?))) else {
            let _: Poll<()> = shared.link.wait(cx);
            return None;
        };
        shared.queued_bytes[class] -= packet.buffer.len();
        match packet.owner.and_then(|id| shared.stream(id)) {
            Some(stream) => {
                stream.queued_bytes -= packet.buffer.len();
                stream.writers.wake();
            }
            None => shared.json_senders.wake(),
        }
        Some(packet)
    }

    /// Queues an event or a result, or a frame of no stream, ahead of bulk frames, once there is room. False means
    /// that the link has gone.
    pub async fn send(&self, packet: Packet) -> bool {
        smol::future::poll_fn(|cx| {
            let mut shared = self.lock();
            let room = shared.queued_bytes[0] < URGENT_BYTES || shared.queues[0].iter().all(|p| p.owner.is_some());
            if room || shared.closed { Poll::Ready(()) } else { shared.json_senders.wait(cx) }
        })
        .await;
        let mut shared = self.lock();
        shared.enqueue(Priority::Interactive, packet);
        !shared.closed
    }

    pub fn is_closed(&self) -> bool {
        self.lock().closed
    }

    /// Fails every stream with [`LINK_LOST`].
    pub fn close(&self) {
        let mut shared = self.lock();
        (shared.closed, shared.queues) = (true, Default::default());
        shared.streams.iter_mut().for_each(|stream| stream.fail(LINK_LOST));
        shared.json_senders.wake();
    }
}
