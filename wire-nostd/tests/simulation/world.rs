//! A node and a plane joined in memory. Time jumps from one thing that happens to the next.

use std::collections::VecDeque;
use std::sync::LazyLock;

use limpet_wire::close::Close;
use limpet_wire::command::Command;
use limpet_wire::envelope::Signer;
use limpet_wire::event::{Answer, Event};
use limpet_wire::gate::Hold;
use limpet_wire::json::{Json, ToJson};
use limpet_wire::jti::JtiRing;
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::{Entropy, Message, Outbox, Profile};
use limpet_wire::node::{self, Identity, NodeLink};
use limpet_wire::plane::{self, HOLD_MS, PlaneKeys, PlaneLink, Row, hash_bearer};
use limpet_wire::secretstream::{HEADROOM, TAILROOM};
use limpet_wire::time::Now;

pub const SECOND: u64 = 1000;
pub const HOUR: u64 = 3600 * SECOND;
pub const DAY: u64 = 24 * HOUR;
pub const YEAR_2026: u64 = 1_790_000_000_000;
pub const YEAR_2040: u64 = 2_220_000_000_000;
pub const PROFILES: [Profile; 2] = [Profile::Plain, Profile::Limpet1];
pub const NODE_ID: &str = "0b0e4c5e-7f6a-4d57-9d0c-3b1f6f3f9a11";
pub const BEARER: &str = "bearer-of-this-node";

pub static KEYS: LazyLock<PlaneKeys> =
    LazyLock::new(|| PlaneKeys { signer: Signer::new(&[1; 32]).unwrap(), link: KeyPair::from_secret([2; 32]) });

#[derive(Clone, Copy)]
pub struct Clock {
    /// What the wall clock shows when the boot clock shows zero.
    pub wall_ms: u64,
    /// Parts per million that both run fast.
    pub drift: i64,
}

impl Clock {
    fn rate(self) -> u64 {
        1_000_000u64.saturating_add_signed(self.drift)
    }

    pub fn read(self, time: u64) -> Now {
        let boot_ms = time * self.rate() / 1_000_000;
        Now { boot_ms, wall_ms: self.wall_ms + boot_ms }
    }

    fn when(self, boot_ms: u64) -> u64 {
        (boot_ms * 1_000_000).div_ceil(self.rate())
    }
}

/// What both ends know before they connect.
#[derive(Clone, Copy)]
pub struct Setup {
    pub identity: Identity<'static>,
    pub row: Row<'static>,
    pub node_clock: Clock,
    pub plane_clock: Clock,
    pub agent_version: &'static str,
    pub protocol_version: i64,
    pub one_way_ms: u64,
    pub seed: u64,
}

impl Setup {
    pub fn new(profile: Profile) -> Self {
        let (pair, clock) = (KeyPair::from_secret([3; 32]), Clock { wall_ms: YEAR_2026, drift: 0 });
        Self {
            identity: Identity {
                node_id: NODE_ID,
                node_key: BEARER,
                profile,
                control: KEYS.signer.public(),
                link_pair: Some(pair),
                plane_link_key: Some(KEYS.link.public),
            },
            row: Row {
                node_id: NODE_ID,
                bearer_hash: hash_bearer(BEARER.into()),
                pin: Some(pair.public),
                profile,
                heartbeat_s: None,
                hold_ms: HOLD_MS,
            },
            node_clock: clock,
            plane_clock: clock,
            agent_version: "0.17.0",
            protocol_version: 14,
            one_way_ms: 50,
            seed: 1,
        }
    }

    /// Opens the socket. Nothing has crossed it yet.
    pub fn dial(self) -> World {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut entropy = || Entropy(std::array::from_fn(|_| random.u8(..)));
        let (mut up, down) = (Path::new(self.one_way_ms), Path::new(self.one_way_ms));
        let node = NodeLink::open(self.identity, &entropy(), self.node_clock.read(0), &mut up).unwrap();
        let plane = PlaneLink::new(&KEYS, self.row, entropy(), self.plane_clock.read(0));
        let (node, plane) = (End::new(node, self.node_clock), End::new(plane, self.plane_clock));
        World { time: 0, node, plane, up, down, ring: Box::default(), setup: self, commands: 0 }
    }

    /// Dials, and gives the handshake its three round trips.
    pub fn connect(self) -> World {
        let mut world = self.dial();
        world.run(6 * self.one_way_ms);
        world
    }
}

#[derive(Clone)]
pub enum Packet {
    Text(Vec<u8>),
    Binary(Vec<u8>),
    Ping,
    Pong,
}

/// One direction of the socket.
pub struct Path {
    pub delay_ms: u64,
    /// Packets vanish without a word.
    pub cut: bool,
    /// All that was ever sent, as an eavesdropper would have it.
    pub recording: Vec<Packet>,
    time: u64,
    in_flight: VecDeque<(u64, Packet)>,
}

impl Path {
    fn new(delay_ms: u64) -> Self {
        Self { delay_ms, cut: false, recording: Vec::new(), time: 0, in_flight: VecDeque::new() }
    }

    pub fn send(&mut self, packet: Packet) {
        self.recording.push(packet.clone());
        if !self.cut {
            self.in_flight.push_back((self.time + self.delay_ms, packet));
        }
    }

    /// Delivers these in place of anything that the real sender has said or will say.
    pub fn play_back(&mut self, recording: &[Packet]) {
        self.in_flight = recording.iter().map(|packet| (self.time + self.delay_ms, packet.clone())).collect();
        self.cut = true;
    }

    fn next_arrival(&self) -> Option<u64> {
        self.in_flight.front().map(|(due, _)| *due)
    }

    fn arrival(&mut self) -> Option<Packet> {
        self.in_flight.pop_front_if(|(due, _)| *due <= self.time).map(|(_, packet)| packet)
    }
}

impl Outbox for Path {
    fn text(&mut self, message: &str) {
        self.send(Packet::Text(message.into()));
    }

    fn binary(&mut self, message: &[u8]) {
        self.send(Packet::Binary(message.into()));
    }

    fn ping(&mut self) {
        self.send(Packet::Ping);
    }
}

/// What an end's link has handed to its caller, heartbeats aside.
#[derive(Debug, PartialEq)]
pub enum Saw {
    Pin([u8; 32]),
    Established,
    Ready(Option<Hold>),
    Command(String),
    Unsupported,
    Rejected(&'static str),
    Result(String),
    Event,
    Stream,
    Oversize,
}

pub struct End<Link> {
    pub link: Link,
    pub clock: Clock,
    pub saw: Vec<Saw>,
    /// When and why this end gave up. The other end is not told, as if the close frame were lost.
    pub closed: Option<(u64, Close)>,
}

impl<Link> End<Link> {
    fn new(link: Link, clock: Clock) -> Self {
        Self { link, clock, saw: Vec::new(), closed: None }
    }

    #[track_caller]
    pub fn assert_closed(&self, code: u16, reason: &str) -> u64 {
        let (time, close) = self.closed.as_ref().expect("this end is still open");
        assert!(close.code == code && close.reason.contains(reason), "closed with {close}");
        *time
    }
}

pub struct World {
    pub time: u64,
    pub node: End<NodeLink<'static>>,
    pub plane: End<PlaneLink<'static>>,
    pub up: Path,
    pub down: Path,
    pub ring: Box<JtiRing>,
    setup: Setup,
    commands: u64,
}

impl World {
    pub fn run(&mut self, duration_ms: u64) {
        let end = self.time + duration_ms;
        loop {
            let (node, plane) = (&self.node, &self.plane);
            let node_deadline = node.closed.is_none().then(|| node.clock.when(node.link.deadline_ms()));
            let plane_deadline = plane.closed.is_none().then(|| plane.clock.when(plane.link.deadline_ms()));
            let wakes = [node_deadline, plane_deadline, self.up.next_arrival(), self.down.next_arrival()];
            let next = wakes.into_iter().flatten().min().filter(|next| *next <= end);
            self.time = self.time.max(next.unwrap_or(end));
            (self.up.time, self.down.time) = (self.time, self.time);
            if next.is_none() {
                return;
            }
            let (to_node, to_plane) = (self.down.arrival(), self.up.arrival());
            if self.node.closed.is_none() {
                self.node.closed = self.step_node(to_node).err().map(|close| (self.time, close));
            }
            if self.plane.closed.is_none() {
                self.plane.closed = self.step_plane(to_plane).err().map(|close| (self.time, close));
            }
        }
    }

    pub fn round_trip(&mut self) {
        self.run(self.up.delay_ms + self.down.delay_ms);
    }

    fn step_node(&mut self, mut packet: Option<Packet>) -> Result<(), Close> {
        let now = self.node.clock.read(self.time);
        let message = match &mut packet {
            None => return self.node.link.tick(now, &mut self.up).map(drop),
            Some(Packet::Text(text)) => Message::Text(text),
            Some(Packet::Binary(bytes)) => Message::Binary(bytes),
            Some(Packet::Ping | Packet::Pong) => {
                self.node.link.heard(now);
                return Ok(());
            }
        };
        let saw = match self.node.link.receive(message, now, Some(&mut self.ring), &mut self.up)? {
            node::Step::Nothing | node::Step::Heartbeat => return Ok(()),
            node::Step::Paired(Key(pin)) => Saw::Pin(pin),
            node::Step::Established => {
                self.node_sends(self.ready().as_bytes());
                Saw::Established
            }
            node::Step::Command(verified) if verified.command.is_some() => {
                self.node_sends(Json(&Answer { reference: verified.jti, outcome: Ok(None) }).to_string().as_bytes());
                Saw::Command(verified.jti.to_string())
            }
            node::Step::Command(_) => Saw::Unsupported,
            node::Step::Rejected(rejection) => Saw::Rejected(rejection.reason()),
            node::Step::Stream(_) => Saw::Stream,
            node::Step::Oversize => Saw::Oversize,
        };
        self.node.saw.push(saw);
        Ok(())
    }

    fn step_plane(&mut self, mut packet: Option<Packet>) -> Result<(), Close> {
        let now = self.plane.clock.read(self.time);
        let message = match &mut packet {
            None => return self.plane.link.tick(now),
            Some(Packet::Text(text)) => Message::Text(text),
            Some(Packet::Binary(bytes)) => Message::Binary(bytes),
            Some(Packet::Ping | Packet::Pong) => {
                self.plane.link.heard(now);
                self.down.send(Packet::Pong);
                return Ok(());
            }
        };
        let saw = match self.plane.link.receive(message, now, &mut self.down)? {
            plane::Step::Nothing | plane::Step::Event(Event::Heartbeat { .. }) => return Ok(()),
            plane::Step::Register(Key(pin)) => {
                self.plane.saw.push(Saw::Pin(pin));
                return Err(self.plane.link.registered(&mut self.down));
            }
            plane::Step::Ready(_, hold) => Saw::Ready(hold),
            plane::Step::Event(Event::Result { reference, .. }) => Saw::Result(reference.to_string()),
            plane::Step::Event(_) => Saw::Event,
            plane::Step::Stream(_) => Saw::Stream,
        };
        self.plane.saw.push(saw);
        Ok(())
    }

    pub fn ready(&self) -> String {
        let Setup { agent_version, protocol_version, .. } = self.setup;
        let ready = serde_json::json!({
            "type": "ready", "agentVersion": agent_version, "protocolVersion": protocol_version, "os": "linux",
            "arch": "mips", "hostname": "router", "dataDir": "/tmp/limpet", "capabilities": [],
        });
        ready.to_string()
    }

    pub fn node_sends(&mut self, plaintext: &[u8]) {
        self.up.send(sealed(plaintext, |buffer| self.node.link.seal(buffer)));
    }

    pub fn plane_sends(&mut self, plaintext: &[u8]) {
        self.down.send(sealed(plaintext, |buffer| self.plane.link.seal(buffer)));
    }

    pub fn sign(&mut self, jti: &str, command: &dyn ToJson) -> String {
        let mut envelope = String::new();
        self.plane.link.sign(jti, command, self.plane.clock.read(self.time), &mut envelope).unwrap();
        envelope
    }

    /// Sends a fresh `ping` command, and tells whether its result came back.
    pub fn command_works(&mut self) -> bool {
        self.commands += 1;
        let jti = format!("{}-{}", self.setup.seed, self.commands);
        let envelope = self.sign(&jti, &Command::Ping {});
        self.plane_sends(envelope.as_bytes());
        self.round_trip();
        self.plane.saw.last() == Some(&Saw::Result(jti))
    }

    #[track_caller]
    pub fn assert_open(&self) {
        assert_eq!((&self.node.closed, &self.plane.closed), (&None, &None));
    }
}

fn sealed(plaintext: &[u8], seal: impl FnOnce(&mut [u8]) -> Option<usize>) -> Packet {
    let mut buffer = [&[0; HEADROOM][..], plaintext, &[0; TAILROOM]].concat();
    let start = seal(&mut buffer).expect("the link is not established");
    Packet::Binary(buffer.split_off(start))
}
