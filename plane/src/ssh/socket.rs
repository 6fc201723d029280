//! Framed messages on a WebSocket. A message may span WebSocket frames, so each reader sets its own limit.

use anyhow::{Context, Result};
use async_tungstenite::{WebSocketReceiver, WebSocketSender};
use futures_util::StreamExt;
use limpet_link::socket::{Counted, Message, WebSocket};
use limpet_wire::ssh::message::first_frame;
use serde::Serialize;

use super::codec::frame;

const PIECE: usize = 128 << 10;
const CLOSED: &str = "the connection has closed";

pub struct Socket {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

pub struct Incoming {
    socket: WebSocketReceiver<Counted>,
    received: Reassembly,
}

pub struct Outgoing(WebSocketSender<Counted>);

/// Bytes that have arrived, and are not yet a whole message.
#[derive(Default)]
pub struct Reassembly(Vec<u8>);

impl From<WebSocket> for Socket {
    fn from(socket: WebSocket) -> Self {
        let (sender, socket) = socket.split();
        Self { incoming: Incoming { socket, received: Reassembly::default() }, outgoing: Outgoing(sender) }
    }
}

impl Incoming {
    /// The wait can be abandoned without loss.
    pub async fn next(&mut self, limit: usize) -> Result<Vec<u8>> {
        loop {
            if let Some(message) = self.received.pop(limit)? {
                return Ok(message);
            }
            if let Message::Binary(bytes) = self.socket.next().await.and_then(Result::ok).context(CLOSED)? {
                self.received.push(&bytes);
            }
        }
    }
}

impl Outgoing {
    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_framed(&frame(message)).await
    }

    pub async fn send_framed(&mut self, messages: &[u8]) -> Result<()> {
        for piece in messages.chunks(PIECE) {
            self.0.send(Message::binary(piece.to_vec())).await.ok().context(CLOSED)?;
        }
        Ok(())
    }
}

impl Reassembly {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub fn pop(&mut self, limit: usize) -> Result<Option<Vec<u8>>> {
        let Some(message) = first_frame(&self.0, limit)?.map(<[u8]>::to_vec) else { return Ok(None) };
        self.0.drain(..4 + message.len());
        self.0.shrink_to(2 * PIECE.max(self.0.len()));
        Ok(Some(message))
    }
}
