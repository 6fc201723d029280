//! One end of one stream.

use std::fmt;
use std::task::Poll;

use limpet_wire::stream::{CANCELLED, Frame, LINK_LOST, Lane, MAX_CHUNK, Priority, StreamId};
use serde::{Deserialize, Serialize};
use smol::future::poll_fn;

use crate::mux::{Shared, State};
use crate::{Mux, Packet, now};

/// Frames shrink as the link's queue nears this, so that many streams together hold little.
const QUEUE_BYTES: usize = 256 * 1024;
const SMALL_CHUNK: usize = 8192;

/// Why a stream stopped early, in words for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reset(pub String);

impl Reset {
    pub fn link_lost() -> Self {
        Self(LINK_LOST.into())
    }

    pub fn is_link_lost(&self) -> bool {
        self.0 == LINK_LOST
    }
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Reset {}

impl From<std::io::Error> for Reset {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

pub struct Chunk {
    pub lane: Lane,
    pub bytes: Vec<u8>,
}

impl Chunk {
    /// The message in a control chunk.
    pub fn note<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        (self.lane == Lane::Control).then(|| postcard::from_bytes(&self.bytes).ok())?
    }
}

/// Every method takes `&self`, so both directions can run at once, and every wait may be abandoned without loss,
/// except that an abandoned [`Stream::send`] may have sent a part. Dropping a stream before both ends have ended it
/// resets it as [`CANCELLED`].
pub struct Stream {
    mux: Mux,
    id: StreamId,
}

impl Stream {
    pub(crate) fn new(mux: Mux, id: StreamId) -> Self {
        Self { mux, id }
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        act(self.state(&mut self.mux.lock()))
    }

    fn state<'a>(&self, shared: &'a mut Shared) -> &'a mut State {
        shared.stream(self.id).expect("a stream's state lives until the stream is dropped")
    }

    /// The next chunk, or `None` at the peer's end. Chunks that arrived before a reset come first.
    pub async fn recv(&self) -> Result<Option<Chunk>, Reset> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    pub fn poll_recv(&self, cx: &mut std::task::Context<'_>) -> Poll<Result<Option<Chunk>, Reset>> {
        let mut shared = self.mux.lock();
        let mut budget = shared.budget;
        let state = self.state(&mut shared);
        let Some(chunk) = state.inbox.pop_front() else {
            return match (&state.reset, state.peer_ended) {
                (_, true) => Poll::Ready(Ok(None)),
                (Some(reset), _) => Poll::Ready(Err(reset.clone())),
                _ => state.readers.wait(cx),
            };
        };
        if let Some(bytes) = state.window.consume(chunk.bytes.len(), now().boot_ms, &mut budget) {
            shared.enqueue(Priority::Interactive, Packet::frame(&Frame::Credit { id: self.id, bytes }));
        }
        shared.budget = budget;
        Poll::Ready(Ok(Some(chunk)))
    }

    /// Waits until a frame may be sent, and tells how many bytes it should carry. Follow it with [`Stream::push`],
    /// with no wait in between.
    pub async fn room(&self) -> Result<usize, Reset> {
        poll_fn(|cx| self.poll_room(cx)).await
    }

    pub fn poll_room(&self, cx: &mut std::task::Context<'_>) -> Poll<Result<usize, Reset>> {
        let mut shared = self.mux.lock();
        let queued = shared.queued_bytes;
        let state = self.state(&mut shared);
        if let Some(reset) = &state.reset {
            return Poll::Ready(Err(reset.clone()));
        }
        let share = (QUEUE_BYTES.saturating_sub(queued[state.priority as usize]) / 2).max(SMALL_CHUNK);
        // About one frame per stream in the queue, which makes it a round robin.
        match state.credit.chunk().map(|chunk| chunk.min(share)) {
            Some(chunk) if state.queued_bytes < chunk => Poll::Ready(Ok(chunk)),
            _ => state.writers.wait(cx),
        }
    }

    /// Queues one frame of at most [`MAX_CHUNK`] bytes, after [`Stream::room`].
    pub fn push(&self, lane: Lane, bytes: &[u8]) {
        let packet = Packet::frame(&Frame::Data { id: self.id, lane, bytes });
        let mut shared = self.mux.lock();
        let state = self.state(&mut shared);
        if !state.we_ended && state.reset.is_none() {
            state.credit.spend(bytes.len());
            let priority = state.priority;
            shared.enqueue(priority, packet);
        }
    }

    /// Sends bytes of any length. On the control lane they stay one frame, so they must fit [`MAX_CHUNK`].
    pub async fn send(&self, lane: Lane, mut bytes: &[u8]) -> Result<(), Reset> {
        if lane == Lane::Control && bytes.len() > MAX_CHUNK {
            return Err(Reset("a control message is too long".into()));
        }
        while !bytes.is_empty() {
            let room = self.room().await?;
            let (part, rest) = bytes.split_at(if lane == Lane::Control { bytes.len() } else { room.min(bytes.len()) });
            self.push(lane, part);
            bytes = rest;
        }
        Ok(())
    }

    /// Sends one message on the control lane.
    pub fn note<T: Serialize>(&self, note: &T) -> impl Future<Output = Result<(), Reset>> + use<'_, T> {
        let bytes = postcard::to_allocvec(note).unwrap_or_default();
        async move { self.send(Lane::Control, &bytes).await }
    }

    /// Says that nothing more will be sent.
    pub fn end(&self) {
        let mut shared = self.mux.lock();
        let state = self.state(&mut shared);
        if !std::mem::replace(&mut state.we_ended, true) && state.reset.is_none() {
            let priority = state.priority;
            shared.enqueue(priority, Packet::frame(&Frame::End { id: self.id }));
        }
    }

    /// Leaves the stream. The peer still gets what was sent before, then the reason.
    pub fn reset(&self, reason: &str) {
        let mut shared = self.mux.lock();
        let state = self.state(&mut shared);
        if state.reset.is_none() && !(state.we_ended && state.peer_ended) {
            state.fail(reason);
            let priority = state.priority;
            shared.enqueue(priority, Packet::frame(&Frame::Reset { id: self.id, reason }));
        }
    }

    /// Resolves when the stream is reset or its link is lost, even while chunks are unread; but never once both ends
    /// have ended it.
    pub async fn aborted(&self) -> Reset {
        poll_fn(|cx| {
            self.with(|state| match &state.reset {
                Some(reset) if !(state.we_ended && state.peer_ended) => Poll::Ready(reset.clone()),
                _ => state.watchers.wait(cx),
            })
        })
        .await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.reset(CANCELLED);
        self.mux.lock().remove(self.id);
    }
}
