//! One node's socket, from the upgrade to the close: it feeds the wire crate's state machine and acts on its steps.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use limpet_link::socket::{self, Message, Outgoing, Session, Socket};
use limpet_link::{Mux, Packet, now, random};
use limpet_wire::close::{self, Close};
use limpet_wire::event::Event;
use limpet_wire::json::Value;
use limpet_wire::kx::Key;
use limpet_wire::link::{self, Entropy};
use limpet_wire::plane::{PlaneLink, Row, Step};
use limpet_wire::stream::{Frame, Health};
use limpet_wire::time::Now;

use super::connect::{self, note};
use super::{Data, Link, Node, Status, maintenance};
use crate::plane::Plane;
use crate::runtime::log;
use crate::time::Time;

/// How far all of one link's receive windows may grow.
const WINDOW_BUDGET: u32 = 32 << 20;
/// A node may send this many unasked messages in each period.
const FLOOD: (u32, u64) = (500, 10_000);
/// A bearer key alone must not buy a megabyte of buffer on each of many sockets.
const MAX_UNPROVEN_BYTES: u64 = 128 * 1024;
/// Six hours, at the default rate.
const HEALTH_SAMPLES: usize = 72;

struct NodeSession<'a> {
    plane: &'static Plane,
    node: &'a Arc<Node>,
    bearer: &'a str,
    wire: PlaneLink<'a>,
    link: Option<Arc<Link>>,
    opened_ms: u64,
    bytes: u64,
    /// When the current period began, and the unasked messages in it.
    chatter: (u64, u32),
}

pub(super) async fn run(plane: &'static Plane, node: Arc<Node>, bearer: String, socket: Socket) {
    let node_id = node.state().record.credentials.node_id.clone();
    let row = {
        let record = &node.state().record;
        Row {
            node_id: &node_id,
            bearer_hash: Key::parse(&bearer).unwrap_or(Key([0; 32])),
            pin: record.credentials.link_key.as_deref().and_then(Key::parse),
            profile: record.profile(),
            heartbeat_s: record.heartbeat,
            hold_ms: plane.settings.hold.as_millis().try_into().unwrap_or(u64::MAX / 2),
        }
    };
    let (wire, opened_ms) = (PlaneLink::new(&plane.keys.wire, row, Entropy(random()), now()), now().boot_ms);
    let mut session = NodeSession {
        plane,
        node: &node,
        bearer: &bearer,
        wire,
        link: None,
        opened_ms,
        bytes: 0,
        chatter: (opened_ms, 0),
    };
    let goodbye = {
        let (ended, goodbye) = socket::drive(socket, &mut session, Outgoing::default()).await;
        log(format_args!("{}: {ended}", node.name()));
        goodbye
    };
    if let Some(link) = session.link {
        link.stop(Close::new(close::NORMAL, ""));
        if node.state().link.take_if(|current| Arc::ptr_eq(current, &link)).is_some() {
            note(node.update(plane, |record| record.last_seen = Some(Time(link.last_heard_ms.load(Relaxed)))));
            node.announce(plane);
        }
    }
    goodbye.await;
}

impl Session for NodeSession<'_> {
    fn receive(&mut self, message: link::Message<'_>, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        let asked_for = match (self.wire.receive(message, now, out)?, &self.link) {
            (Step::Register(key), None) => return Err(self.register(key, out)),
            (Step::Ready(ready, hold), _) => {
                let mux = Mux::new(WINDOW_BUDGET);
                // The handshake is two round trips.
                mux.set_round_trip((now.boot_ms - self.opened_ms) / 2);
                self.link = Some(connect::admit(self.plane, self.node, self.bearer, &ready, hold, mux)?);
                true
            }
            (Step::Stream(Frame::Health(health)), Some(_)) => {
                self.record_health(health);
                false
            }
            (Step::Stream(frame), Some(link)) => link.mux.receive(frame).map(|()| true)?,
            (Step::Event(event), Some(link)) => self.event(link, event),
            _ => false,
        };
        if now.boot_ms - self.chatter.0 > FLOOD.1 {
            self.chatter = (now.boot_ms, 0);
        }
        self.chatter.1 += u32::from(!asked_for);
        if self.chatter.1 > FLOOD.0 {
            return Err(Close::new(1008, "more than 500 unasked events in 10 s"));
        }
        Ok(())
    }

    fn transmit(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Result<(), Close> {
        let Some(link) = &self.link else { return Ok(()) };
        let now = now();
        if let Some(seconds) = link.take_heartbeat() {
            self.wire.set_heartbeat(seconds, now, out);
        }
        // Commands go first, so each is ahead of the frames of the stream that it opens.
        while !out.is_full() {
            let message = if let Some((jti, command)) = link.next_command(now.boot_ms) {
                let mut envelope = String::new();
                let signed = Value::parse(&command).map(|command| self.wire.sign(&jti, &command, now, &mut envelope));
                signed.and_then(Result::ok).ok_or_else(|| Close::new(1011, "cannot sign a command"))?;
                Packet::new(envelope.as_bytes())
                    .seal(|buffer| self.wire.seal(buffer))
                    .unwrap_or(Message::text(envelope))
            } else if let Some(sealed) =
                link.mux.next(cx).and_then(|packet| packet.seal(|buffer| self.wire.seal(buffer)))
            {
                sealed
            } else {
                break;
            };
            out.push(message);
        }
        Ok(())
    }

    fn poll_stop(&mut self, cx: &mut Context<'_>) -> Poll<Close> {
        match &self.link {
            Some(link) => link.poll_stop(cx),
            None if self.bytes > MAX_UNPROVEN_BYTES => {
                Poll::Ready(Close::new(close::HANDSHAKE_REFUSED, "handshake refused: more than 128 KiB before ready"))
            }
            None => Poll::Pending,
        }
    }

    fn deadline_ms(&self) -> u64 {
        self.wire.deadline_ms()
    }

    fn tick(&mut self, now: Now, _: &mut Outgoing) -> Result<(), Close> {
        self.wire.tick(now)
    }

    fn heard(&mut self, now: Now, total: u64) {
        self.wire.heard(now);
        self.bytes = total;
        if let Some(link) = &self.link {
            link.last_heard_ms.store(now.wall_ms, Relaxed);
            link.bytes.store(total, Relaxed);
        }
    }
}

impl NodeSession<'_> {
    /// Pins the key of a legacy row, unless a rival socket has done so first or the bearer key has been withdrawn.
    fn register(&self, key: Key, out: &mut Outgoing) -> Close {
        if let Err(why) = connect::check_bearer(self.node, self.bearer) {
            return Close::new(close::UNAUTHORIZED, why);
        }
        let key = key.to_string();
        match self.node.update(self.plane, |record| *record.credentials.link_key.get_or_insert(key.clone()) == key) {
            Ok(true) => self.wire.registered(out),
            _ => Close::new(close::HANDSHAKE_REFUSED, "handshake refused: the pin could not be stored"),
        }
    }

    /// Tells whether the plane had asked for the event.
    fn event(&self, link: &Arc<Link>, event: Event<'_>) -> bool {
        let (plane, node) = (self.plane, self.node);
        match event {
            Event::Result { reference, ok: true, data, .. } => {
                return link.settle(reference, Ok(Data(data.unwrap_or(Value::NULL).as_str().to_owned())));
            }
            Event::Result { reference, error: Some(error), .. } => {
                return link.settle(reference, Err(error.to_string()));
            }
            Event::Output { sub_id, from, to, base64, .. } => return link.tails.deliver(sub_id, from, to, base64),
            _ if node.status() != Status::Online => {}
            Event::SubshellsReport { panes } => note(plane.panes.reconcile(plane, node, link.connected_at, panes)),
            Event::Exit { id, code, .. } => note(plane.panes.exited(plane, node, &id.to_string(), code.0)),
            Event::Maintenance { on, changed_at } => {
                maintenance::reconcile(plane, node, link, Some(limpet_wire::event::Maintenance { on, changed_at }));
            }
            Event::Error { code, message } => {
                let [code, message] = [code, message].map(|text| super::record::clip(text, 200));
                log(format_args!("{} reports a {code} error: {message}", node.name()));
            }
            Event::Result { .. } | Event::Inventory { .. } | Event::Heartbeat { .. } => {}
        }
        false
    }

    fn record_health(&self, health: Health) {
        let mut state = self.node.state();
        if state.health.len() == HEALTH_SAMPLES {
            state.health.pop_front();
        }
        state.health.reserve_exact(1);
        state.health.push_back((Time::now(), health));
        drop(state);
        self.node.announce(self.plane);
    }
}
