//! What the two ends of a link have in common.

use core::fmt::{self, Write};

use crate::close::{self, Close};
use crate::json::{Text, ToJson};
use crate::kx::Key;
use crate::secretstream::{HEADROOM, Sealer, TAILROOM};

pub const HANDSHAKE_DEADLINE_MS: u64 = 10_000;
/// Fixed by protocol 14.
pub const PLAIN_HEARTBEAT_S: u32 = 15;
/// A ping and its answer fit in 1 MB a day at this rate, and stay inside a proxy's usual 60 s of patience.
pub const DEFAULT_HEARTBEAT_S: u32 = 30;
pub const MAX_HEARTBEAT_S: u32 = 3600;

/// Which dialect a pair agreed on at enrollment. Neither accepts the other afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Plain,
    Limpet1,
}

impl Profile {
    pub fn parse(name: &str) -> Option<Self> {
        [Self::Plain, Self::Limpet1].into_iter().find(|profile| profile.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Limpet1 => "limpet/1",
        }
    }

    pub(crate) fn heartbeat_s(self) -> u32 {
        match self {
            Self::Plain => PLAIN_HEARTBEAT_S,
            Self::Limpet1 => DEFAULT_HEARTBEAT_S,
        }
    }
}

/// One received WebSocket message. Links decrypt and decode it in place.
pub enum Message<'a> {
    Text(&'a mut [u8]),
    Binary(&'a mut [u8]),
}

/// Where a link puts the messages that it sends by itself. They must go out before anything sealed later.
pub trait Outbox {
    fn text(&mut self, message: &str);
    fn binary(&mut self, message: &[u8]);
    /// A WebSocket ping.
    fn ping(&mut self);
}

/// The random bytes that one end needs for one connection.
pub struct Entropy(pub [u8; 96]);

impl Entropy {
    pub(crate) fn ephemeral(&self) -> [u8; 32] {
        self.part(0)
    }

    pub(crate) fn header(&self, after_rekey: bool) -> [u8; 24] {
        self.part(if after_rekey { 56 } else { 32 })
    }

    pub(crate) fn jti(&self) -> Uuid {
        Uuid(self.part(80))
    }

    fn part<const N: usize>(&self, start: usize) -> [u8; N] {
        core::array::from_fn(|at| self.0[start + at])
    }
}

/// Displays random bytes as a version 4 UUID.
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, byte)| match at {
            4 | 10 => write!(f, "-{byte:02x}"),
            6 => write!(f, "-{:02x}", byte & 0x0f | 0x40),
            8 => write!(f, "-{:02x}", byte & 0x3f | 0x80),
            _ => write!(f, "{byte:02x}"),
        })
    }
}

json_enum! {
    pub enum Handshake<'a> by "t" {
        Kx "kx" { ephemeral "eph": Text<'a>, public "pub": Text<'a> },
        Ok "ok" {},
        Register "register" { public "pub": Key },
        RegisterOk "register-ok" { plane "controlEncryptPublicKey": Key },
    }
}

json_struct! {
    /// The node's first sealed message.
    pub struct Binding<'a> {
        node_id "nodeId": Text<'a>,
        node_key "nodeKey": Text<'a>,
        protocol_version "protocolVersion": i64,
    }
}

/// When a peer last heard at `heard_ms` counts as gone: just inside three heartbeats.
pub(crate) fn silence_deadline(heard_ms: u64, heartbeat_s: u32) -> u64 {
    heard_ms + u64::from(heartbeat_s) * 2900
}

pub(crate) fn silent() -> Close {
    Close::new(close::NORMAL, "nothing heard for three heartbeats")
}

/// Enough for every message that a link sends by itself.
const SMALL: usize = 1024;

pub(crate) fn small_text(write: &dyn Fn(&mut dyn Write) -> fmt::Result) -> Result<heapless::String<SMALL>, Close> {
    let mut text = heapless::String::new();
    write(&mut text).map_err(|_| Close::refused("node id or key too long"))?;
    Ok(text)
}

pub(crate) fn send_text(out: &mut dyn Outbox, message: &dyn ToJson) -> Result<(), Close> {
    out.text(&small_text(&|text| message.write(text))?);
    Ok(())
}

pub(crate) fn send_json(out: &mut dyn Outbox, sealer: &mut Sealer, message: &dyn ToJson) -> Result<(), Close> {
    send_sealed(out, sealer, small_text(&|text| message.write(text))?.as_bytes());
    Ok(())
}

pub(crate) fn send_sealed(out: &mut dyn Outbox, sealer: &mut Sealer, plaintext: &[u8]) {
    let mut buffer = [0; HEADROOM + SMALL + TAILROOM];
    let buffer = &mut buffer[..HEADROOM + plaintext.len() + TAILROOM];
    buffer[HEADROOM..][..plaintext.len()].copy_from_slice(plaintext);
    if let Some(start) = sealer.seal(buffer) {
        out.binary(&buffer[start..]);
    }
}

pub(crate) fn parse<'a, T: crate::json::FromJson<'a>>(bytes: &'a [u8]) -> Option<T> {
    crate::json::parse(str::from_utf8(bytes).ok()?)
}
