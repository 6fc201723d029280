//! The node's end of a link.
//!
//! Call [`NodeLink::open`] when the socket opens, [`NodeLink::receive`] for each message, and
//! [`NodeLink::tick`] at [`NodeLink::deadline_ms`]. After [`Step::Established`], send `ready` through
//! [`NodeLink::seal`]. Any `Err` is the close frame to send.

use crate::close::{self, Close};
use crate::command::Command;
use crate::envelope::{ControlKey, Rejection, Signed, Verified};
use crate::event::{Answer, Event};
use crate::json::Object;
use crate::jti::JtiRing;
use crate::kx::{Key, KeyPair, SessionKeys};
use crate::link::{self, Binding, Entropy, Handshake, Message, Outbox, Profile};
use crate::secretstream::{Opener, Sealer};
use crate::stream::Frame;
use crate::time::{Now, Timestamp};
use crate::{MAX_FRAME, PROTOCOL_VERSION};

/// What a node keeps from enrollment.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub node_id: &'a str,
    pub node_key: &'a str,
    pub profile: Profile,
    pub control: ControlKey,
    pub link_pair: Option<KeyPair>,
    pub plane_link_key: Option<Key>,
}

/// What a received message asks of the caller.
// No allocator to box the large variant with.
#[allow(clippy::large_enum_variant)]
pub enum Step<'a> {
    Nothing,
    /// The plane accepted a `register`. Store its key; it closes the socket next.
    Paired(Key),
    Established,
    Command(Verified<'a>),
    /// The link has already told the plane. For a replay, send the cached result again.
    Rejected(Rejection<'a>),
    Stream(Frame<'a>),
    /// The plane took a heartbeat, so it has accepted or held this node.
    Heartbeat,
    /// An oversize message was dropped.
    Oversize,
}

pub struct NodeLink<'a> {
    identity: Identity<'a>,
    phase: Phase,
    channel: Option<(Sealer, Opener)>,
    last_seq: u64,
    opened_ms: u64,
    heard_ms: u64,
    beat_ms: u64,
    heartbeat_s: u32,
}

enum Phase {
    Registering,
    Handshaking { acknowledged: bool, ephemeral: KeyPair, keys: SessionKeys, next_header: [u8; 24] },
    Plain,
    Rekeyed { link: Key, clock: LinkClock },
}

/// The plane's time as of the rekey, carried forward on the boot clock.
struct LinkClock {
    started_ms: u64,
    rekey_s: u64,
    /// How far commands have pulled the clock forward. It never falls.
    gained_s: u64,
}

impl LinkClock {
    fn age_s(&self, now: Now) -> u64 {
        (now.boot_ms.saturating_sub(self.started_ms) / 1000).saturating_add(self.gained_s)
    }

    fn observe(&mut self, issued: u64, now: Now) -> u64 {
        let time = self.rekey_s.saturating_add(self.age_s(now));
        self.gained_s += issued.saturating_sub(time);
        time.max(issued)
    }
}

impl<'a> NodeLink<'a> {
    pub fn open(identity: Identity<'a>, entropy: &Entropy, now: Now, out: &mut dyn Outbox) -> Result<Self, Close> {
        let pair = identity.link_pair.ok_or_else(|| Close::refused("this node has no link key pair"))?;
        let (phase, channel) = match (identity.plane_link_key, identity.profile) {
            (None, Profile::Limpet1) => return Err(Close::refused("a limpet/1 node never registers")),
            (None, Profile::Plain) => {
                link::send_text(out, &Handshake::Register { public: pair.public })?;
                (Phase::Registering, None)
            }
            (Some(plane), _) => {
                let ephemeral = KeyPair::from_secret(entropy.ephemeral());
                let keys = SessionKeys::for_node(&ephemeral, &plane).ok_or_else(|| Close::refused("weak plane key"))?;
                let mut sealer = Sealer::new(&keys.node_to_plane(), entropy.header(false));
                let opener = Opener::new(&keys.plane_to_node());
                link::send_text(out, &Object(&[("t", &"kx"), ("eph", &ephemeral.public), ("pub", &pair.public)]))?;
                let (node_id, node_key) = (identity.node_id.into(), identity.node_key.into());
                link::send_json(out, &mut sealer, &Binding { node_id, node_key, protocol_version: PROTOCOL_VERSION })?;
                let next_header = entropy.header(true);
                (Phase::Handshaking { acknowledged: false, ephemeral, keys, next_header }, Some((sealer, opener)))
            }
        };
        let (at, heartbeat_s) = (now.boot_ms, identity.profile.heartbeat_s());
        Ok(Self { identity, phase, channel, last_seq: 0, opened_ms: at, heard_ms: at, beat_ms: at, heartbeat_s })
    }

    pub fn is_established(&self) -> bool {
        matches!(self.phase, Phase::Plain | Phase::Rekeyed { .. })
    }

    /// `ring` outlives links. Plain protocol 14 needs it; `limpet/1` does not.
    pub fn receive<'m>(
        &mut self,
        message: Message<'m>,
        now: Now,
        ring: Option<&mut JtiRing>,
        out: &mut dyn Outbox,
    ) -> Result<Step<'m>, Close> {
        self.heard(now);
        let (sealed, (sealer, opener)) = match (message, &mut self.channel) {
            (Message::Text(bytes) | Message::Binary(bytes), _) if bytes.len() > MAX_FRAME => return Ok(Step::Oversize),
            (Message::Text(text), None) => {
                let Some(Handshake::RegisterOk { plane }) = link::parse(text) else { return Ok(Step::Nothing) };
                return Ok(Step::Paired(plane));
            }
            (Message::Binary(_), None) => return Ok(Step::Nothing),
            (Message::Text(_), Some(_)) => return Err(Close::refused("plaintext on an encrypted link")),
            (Message::Binary(sealed), Some(channel)) => (sealed, channel),
        };
        let plaintext = opener.open(sealed).ok_or_else(|| match self.phase {
            Phase::Handshaking { acknowledged: false, .. } => {
                Close::refused("the plane's first frame would not open; its pinned link key is wrong")
            }
            _ => Close::refused("the stream broke mid-session"),
        })?;
        let Identity { control, node_id, .. } = &self.identity;
        let verdict = match &mut self.phase {
            Phase::Registering => return Ok(Step::Nothing),
            Phase::Handshaking { acknowledged: acknowledged @ false, .. } => {
                let Some(Handshake::Ok {}) = link::parse(plaintext) else { return Err(Close::refused("expected ok")) };
                *acknowledged = true;
                if self.identity.profile == Profile::Limpet1 {
                    return Ok(Step::Nothing);
                }
                self.phase = Phase::Plain;
                return Ok(Step::Established);
            }
            Phase::Handshaking { .. } => return self.rekey(plaintext, now, out),
            Phase::Plain => {
                let ring = ring.ok_or_else(|| Close::refused("no replay memory"))?;
                Signed::open(plaintext, control, node_id)
                    .and_then(|signed| signed.admit(now.wall_ms / 1000, Some(ring), &mut self.last_seq))
                    .map(|verified| Verified { command: verified.command.filter(|c| !c.is_extension()), ..verified })
            }
            Phase::Rekeyed { .. } if Frame::is_frame(plaintext) => {
                return match Frame::parse(plaintext).ok_or_else(|| Close::refused("malformed stream frame"))? {
                    Frame::Pong { heartbeat_s } => {
                        self.heartbeat_s = heartbeat_s.clamp(1, link::MAX_HEARTBEAT_S);
                        Ok(Step::Heartbeat)
                    }
                    frame => Ok(Step::Stream(frame)),
                };
            }
            Phase::Rekeyed { link, clock } => Signed::open(plaintext, control, node_id).and_then(|signed| {
                (signed.link == Some(*link)).then_some(()).ok_or(Rejection::Claims)?;
                let time = clock.observe(signed.issued, now);
                signed.admit(time, None, &mut self.last_seq)
            }),
        };
        let rejection = match verdict {
            Ok(verified) => return Ok(Step::Command(verified)),
            Err(rejection) => rejection,
        };
        link::send_json(out, sealer, &Event::Error { code: "verify".into(), message: rejection.reason().into() })?;
        match (rejection, self.identity.profile) {
            (Rejection::Seq, _) => Err(Close::new(close::NORMAL, "seq regression")),
            (Rejection::Claims, Profile::Limpet1) => Err(Close::new(close::NORMAL, "command expired or misaddressed")),
            _ => Ok(Step::Rejected(rejection)),
        }
    }

    fn rekey(&mut self, envelope: &mut [u8], now: Now, out: &mut dyn Outbox) -> Result<Step<'static>, Close> {
        let refused = || Close::refused("expected a rekey for this connection");
        let (Phase::Handshaking { ephemeral, keys, next_header, .. }, Some((sealer, _)), Some(pair)) =
            (&self.phase, &mut self.channel, &self.identity.link_pair)
        else {
            return Err(refused());
        };
        let signed = Signed::open(envelope, &self.identity.control, self.identity.node_id).map_err(|_| refused())?;
        // Our own ephemeral proves freshness, so the wall clock has no say.
        let rekey_s = signed.issued;
        let verified = signed.admit(rekey_s, None, &mut self.last_seq).map_err(|_| refused())?;
        let plane_ephemeral = match verified.command {
            Some(Command::Rekey { node_ephemeral, plane_ephemeral }) if node_ephemeral == ephemeral.public => {
                plane_ephemeral
            }
            _ => return Err(refused()),
        };
        let keys = keys.rekey_node(ephemeral, pair, &plane_ephemeral).ok_or_else(|| Close::refused("weak key"))?;
        link::send_json(out, sealer, &Answer { reference: verified.jti, outcome: Ok(None) })?;
        self.channel = Some((Sealer::new(&keys.node_to_plane(), *next_header), Opener::new(&keys.plane_to_node())));
        let clock = LinkClock { started_ms: now.boot_ms, rekey_s, gained_s: 0 };
        self.phase = Phase::Rekeyed { link: ephemeral.public, clock };
        Ok(Step::Established)
    }

    /// Notes any sign of life, such as a WebSocket pong.
    pub fn heard(&mut self, now: Now) {
        self.heard_ms = now.boot_ms;
    }

    /// Seals an event or a frame, as [`Sealer::seal`] does. `None` before the link is established.
    pub fn seal(&mut self, buffer: &mut [u8]) -> Option<usize> {
        self.is_established().then_some(())?;
        self.channel.as_mut()?.0.seal(buffer)
    }

    pub fn deadline_ms(&self) -> u64 {
        if !self.is_established() {
            // Longer than the plane's deadline, so that its reason arrives first.
            return self.opened_ms + 2 * link::HANDSHAKE_DEADLINE_MS;
        }
        (self.beat_ms + u64::from(self.heartbeat_s) * 1000).min(link::silence_deadline(self.heard_ms, self.heartbeat_s))
    }

    /// Sends a heartbeat if one is due, and tells whether it did.
    pub fn tick(&mut self, now: Now, out: &mut dyn Outbox) -> Result<bool, Close> {
        if now.boot_ms < self.deadline_ms() {
            return Ok(false);
        }
        let (true, Some((sealer, _))) = (self.is_established(), &mut self.channel) else {
            return Err(Close::refused("the plane did not finish the handshake"));
        };
        if now.boot_ms >= link::silence_deadline(self.heard_ms, self.heartbeat_s) {
            return Err(link::silent());
        }
        self.beat_ms = now.boot_ms;
        if let Phase::Rekeyed { clock, .. } = &self.phase {
            let ping = Frame::Ping { link_age_s: clock.age_s(now).try_into().unwrap_or(u32::MAX) };
            link::send_sealed(out, sealer, ping.write(&mut [0; 8]).unwrap_or_default());
        } else {
            link::send_json(out, sealer, &Object(&[("type", &"heartbeat"), ("ts", &Timestamp(now.wall_ms))]))?;
            // A protocol 14 plane does not answer heartbeats, but its WebSocket library answers pings.
            out.ping();
        }
        Ok(true)
    }
}
