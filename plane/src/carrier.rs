//! Streams over a WebSocket of the API: the frames of `limpet/1`, unsealed, with each opening command as text.
//! The CLI and the plane each run one end.

use std::collections::VecDeque;
use std::task::Context;

use futures_util::task::AtomicWaker;
use limpet_link::socket::{self, Message, Outgoing, Session, Socket};
use limpet_link::{Mux, Packet, Reset, Stream, now};
use limpet_wire::close::Close;
use limpet_wire::command::Command;
use limpet_wire::json::Json;
use limpet_wire::link::{self, Outbox};
use limpet_wire::stream::{Frame, StreamId};
use limpet_wire::time::Now;
use parking_lot::Mutex;

use crate::server::websocket::PING;

const WINDOW_BUDGET: u32 = 32 << 20;
const PING_MS: u64 = PING.as_secs() * 1000;

/// Takes an opening command. `None` means that it was none; an error refuses just that stream.
pub type Opener<'a> = &'a (dyn Fn(&str) -> Option<Result<(), (StreamId, Reset)>> + Sync);

pub struct Carrier {
    pub mux: Mux,
    /// At most one for each open stream.
    unsent: Mutex<VecDeque<String>>,
    session: AtomicWaker,
}

impl Carrier {
    pub fn new() -> Self {
        Self { mux: Mux::new(WINDOW_BUDGET), unsent: Mutex::default(), session: AtomicWaker::new() }
    }

    /// Opens a stream with the command that `name` makes for its id.
    pub fn open<'a>(&self, name: impl Fn(StreamId) -> Command<'a>) -> Result<Stream, Reset> {
        let (_, priority) = name(0).stream().ok_or_else(|| Reset("that command opens no stream".into()))?;
        let stream = self.mux.open(priority)?;
        self.unsent.lock().push_back(Json(&name(stream.id())).to_string());
        self.session.wake();
        Ok(stream)
    }

    pub async fn run(&self, socket: Socket, opener: Opener<'_>) {
        let at = now().boot_ms;
        let mut end = End { carrier: self, opener, heard_ms: at, pinged_ms: at };
        let (_, goodbye) = socket::drive(socket, &mut end, Outgoing::default()).await;
        drop(end);
        goodbye.await;
    }
}

struct End<'a> {
    carrier: &'a Carrier,
    opener: Opener<'a>,
    heard_ms: u64,
    pinged_ms: u64,
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.carrier.mux.close();
    }
}

impl Session for End<'_> {
    fn receive(&mut self, message: link::Message<'_>, _: Now, out: &mut Outgoing) -> Result<(), Close> {
        let malformed = || Close::new(1008, "expected an open_* command or a stream frame");
        match message {
            link::Message::Binary(bytes) => self.carrier.mux.receive(Frame::parse(bytes).ok_or_else(malformed)?),
            link::Message::Text(text) => {
                if let Err((id, Reset(reason))) =
                    str::from_utf8(text).ok().and_then(self.opener).ok_or_else(malformed)?
                {
                    out.push(Message::Binary(Packet::frame(&Frame::Reset { id, reason: &reason }).unsealed()));
                }
                Ok(())
            }
        }
    }

    fn transmit(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Result<(), Close> {
        self.carrier.session.register(cx.waker());
        self.carrier.unsent.lock().drain(..).for_each(|command| out.text(&command));
        while !out.is_full()
            && let Some(packet) = self.carrier.mux.next(cx)
        {
            out.push(Message::Binary(packet.unsealed()));
        }
        Ok(())
    }

    fn deadline_ms(&self) -> u64 {
        self.heard_ms.max(self.pinged_ms) + PING_MS
    }

    fn tick(&mut self, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        if now.boot_ms >= self.heard_ms + 3 * PING_MS {
            return Err(Close::new(1000, "no answer to pings"));
        }
        self.pinged_ms = now.boot_ms;
        out.ping();
        Ok(())
    }

    fn heard(&mut self, now: Now, _: u64) {
        self.heard_ms = now.boot_ms;
    }
}
