//! The plane's end of a link.
//!
//! Make a [`PlaneLink`] once the bearer key has been checked, call [`PlaneLink::receive`] for each message and
//! [`PlaneLink::tick`] at [`PlaneLink::deadline_ms`]. Any `Err` is the close frame to send.

use core::fmt::{self, Write};

use sha2::{Digest, Sha256};

use crate::close::{self, Close};
use crate::command::Command;
use crate::envelope::{Claims, Signer};
use crate::event::{Event, Ready};
use crate::gate::{self, Hold};
use crate::json::{Text, ToJson};
use crate::kx::{Key, KeyPair, SessionKeys};
use crate::link::{self, Binding, Entropy, Handshake, Message, Outbox, Profile};
use crate::secretstream::{Opener, Sealer};
use crate::stream::Frame;
use crate::time::Now;
use crate::{MAX_FRAME, PROTOCOL_VERSION};

pub const HOLD_MS: u64 = 600_000;

pub struct PlaneKeys {
    pub signer: Signer,
    pub link: KeyPair,
}

/// What the plane knows of the node whose bearer key opened the socket.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub node_id: &'a str,
    /// From [`hash_bearer`].
    pub bearer_hash: Key,
    /// `None` makes the row a legacy one.
    pub pin: Option<Key>,
    pub profile: Profile,
    /// Only `limpet/1` lets the plane choose.
    pub heartbeat_s: Option<u32>,
    pub hold_ms: u64,
}

pub fn hash_bearer(key: Text<'_>) -> Key {
    let hash = key.chars().fold(Sha256::new(), |hash, letter| hash.chain_update(letter.encode_utf8(&mut [0; 4])));
    Key(hash.finalize().into())
}

/// What a received message asks of the caller.
// No allocator to box the large variant with.
#[allow(clippy::large_enum_variant)]
pub enum Step<'a> {
    Nothing,
    /// Store this pin, then call [`PlaneLink::registered`].
    Register(Key),
    /// The node has proven all that its profile can. Only now may it supersede a socket or change the store.
    Ready(Ready<'a>, Option<Hold>),
    Event(Event<'a>),
    Stream(Frame<'a>),
}

pub struct PlaneLink<'a> {
    keys: &'a PlaneKeys,
    row: Row<'a>,
    phase: Phase,
    channel: Option<(Sealer, Opener)>,
    /// On `limpet/1`, what every command is bound to.
    binding: Option<LinkBinding>,
    seq: u64,
    opened_ms: u64,
    heard_ms: u64,
}

enum Phase {
    AwaitKx(Entropy),
    AwaitBinding { entropy: Entropy, node_ephemeral: Key, keys: SessionKeys },
    AwaitRekeyResult(Opener),
    AwaitReady,
    Live,
    Held { until_ms: u64, close: Close },
}

/// Commands carry link time, so neither end's wall clock can expire them.
struct LinkBinding {
    node_ephemeral: Key,
    rekey_s: u64,
    age_s: u64,
    age_at_ms: u64,
}

impl<'a> PlaneLink<'a> {
    pub fn new(keys: &'a PlaneKeys, row: Row<'a>, entropy: Entropy, now: Now) -> Self {
        let phase = if row.pin.is_some() { Phase::AwaitKx(entropy) } else { Phase::AwaitReady };
        Self { keys, row, phase, channel: None, binding: None, seq: 0, opened_ms: now.boot_ms, heard_ms: now.boot_ms }
    }

    pub fn receive<'m>(&mut self, message: Message<'m>, now: Now, out: &mut dyn Outbox) -> Result<Step<'m>, Close> {
        self.heard(now);
        let plaintext: &'m [u8] = match (message, &mut self.channel) {
            (Message::Text(bytes) | Message::Binary(bytes), _) if bytes.len() > MAX_FRAME => {
                return Err(Close::too_large());
            }
            (Message::Text(text), None) if self.row.pin.is_some() => return self.exchange_keys(text),
            (Message::Text(text), None) => match link::parse(text) {
                Some(Handshake::Kx { .. }) => {
                    return Err(Close::new(close::REPAIR, "legacy row received a kx claim — re-pair via register"));
                }
                Some(Handshake::Register { public }) => return Ok(Step::Register(public)),
                _ => text,
            },
            (Message::Binary(_), None) => return Err(Close::refused("ciphertext before the kx")),
            (Message::Text(_), Some(_)) => {
                return Err(Close::refused(match self.phase {
                    Phase::AwaitBinding { .. } => "plaintext before the binding",
                    _ => "plaintext on an established link",
                }));
            }
            (Message::Binary(sealed), Some((_, opener))) => opener.open(sealed).ok_or_else(|| match self.phase {
                Phase::AwaitBinding { .. } => Close::refused("binding undecryptable"),
                Phase::AwaitReady if self.binding.is_some() => Close::refused("the node's link key is not proven"),
                _ => Close::refused("ciphertext would not open"),
            })?,
        };
        match self.phase {
            Phase::AwaitKx(_) | Phase::AwaitBinding { .. } => self.bind(plaintext, now, out).map(|()| Step::Nothing),
            Phase::AwaitRekeyResult(_) => self.finish_rekey(plaintext).map(|()| Step::Nothing),
            Phase::AwaitReady => Ok(link::parse(plaintext).map_or(Step::Nothing, |ready| self.gate(ready, now, out))),
            _ if self.binding.is_some() && Frame::is_frame(plaintext) => self.frame(plaintext, now, out),
            Phase::Live => Ok(link::parse(plaintext).map_or(Step::Nothing, Step::Event)),
            Phase::Held { .. } => Ok(match link::parse(plaintext) {
                Some(result @ Event::Result { .. }) => Step::Event(result),
                _ => Step::Nothing,
            }),
        }
    }

    fn exchange_keys(&mut self, text: &[u8]) -> Result<Step<'static>, Close> {
        let (ephemeral, public) = match link::parse(text) {
            Some(Handshake::Kx { ephemeral, public }) => (ephemeral, public),
            Some(Handshake::Register { .. }) => {
                let remedy = "the row already pins an encryption identity; rotating the node key re-pairs it";
                return Err(Close::refused(remedy));
            }
            _ => return Err(Close::refused("expected a kx frame")),
        };
        let decode = |key: Text<'_>| key.as_plain().and_then(Key::parse).ok_or_else(|| Close::refused("malformed key"));
        let (node_ephemeral, public) = (decode(ephemeral)?, decode(public)?);
        if Some(public) != self.row.pin {
            return Err(Close::refused("pub mismatch"));
        }
        let keys =
            SessionKeys::for_plane(&self.keys.link, &node_ephemeral).ok_or_else(|| Close::refused("weak key"))?;
        let Phase::AwaitKx(entropy) = &self.phase else { return Err(Close::refused("repeated kx")) };
        self.channel =
            Some((Sealer::new(&keys.plane_to_node(), entropy.header(false)), Opener::new(&keys.node_to_plane())));
        self.phase = Phase::AwaitBinding { entropy: Entropy(entropy.0), node_ephemeral, keys };
        Ok(Step::Nothing)
    }

    fn bind(&mut self, plaintext: &[u8], now: Now, out: &mut dyn Outbox) -> Result<(), Close> {
        let (Phase::AwaitBinding { entropy, node_ephemeral, keys }, Some((sealer, _)), Some(pin)) =
            (&self.phase, &mut self.channel, self.row.pin)
        else {
            return Err(Close::refused("ciphertext before the kx"));
        };
        let binding: Binding<'_> = link::parse(plaintext).ok_or_else(|| Close::refused("malformed binding"))?;
        if binding.node_id != self.row.node_id {
            return Err(Close::refused("nodeId mismatch"));
        }
        if hash_bearer(binding.node_key) != self.row.bearer_hash {
            return Err(Close::refused("nodeKey does not verify"));
        }
        // A `limpet/1` node meets the gates after the rekey instead, so that an old one can be held and rescued.
        if self.row.profile == Profile::Plain && binding.protocol_version != PROTOCOL_VERSION {
            let speaks = binding.protocol_version;
            let reason =
                format_args!("handshake refused: protocol mismatch (node {speaks}, server {PROTOCOL_VERSION})");
            return Err(Close::new(close::HANDSHAKE_REFUSED, reason));
        }
        link::send_json(out, sealer, &Handshake::Ok {})?;
        if self.row.profile == Profile::Plain {
            self.phase = Phase::AwaitReady;
            return Ok(());
        }

        let ephemeral = KeyPair::from_secret(entropy.ephemeral());
        let next = keys.rekey_plane(&ephemeral, node_ephemeral, &pin).ok_or_else(|| Close::refused("weak key"))?;
        let command = &Command::Rekey { node_ephemeral: *node_ephemeral, plane_ephemeral: ephemeral.public };
        let (jti, issued) = (&link::small_text(&|text| write!(text, "{}", entropy.jti()))?, now.wall_ms / 1000);
        self.seq = 1;
        let claims = Claims { node_id: self.row.node_id, jti, issued, seq: self.seq, link: None, command };
        link::send_sealed(out, sealer, link::small_text(&|text| self.keys.signer.sign(&claims, text))?.as_bytes());
        *sealer = Sealer::new(&next.plane_to_node(), entropy.header(true));
        self.binding =
            Some(LinkBinding { node_ephemeral: *node_ephemeral, rekey_s: issued, age_s: 0, age_at_ms: now.boot_ms });
        self.phase = Phase::AwaitRekeyResult(Opener::new(&next.node_to_plane()));
        Ok(())
    }

    fn finish_rekey(&mut self, plaintext: &[u8]) -> Result<(), Close> {
        let previous = core::mem::replace(&mut self.phase, Phase::AwaitReady);
        match (previous, &mut self.channel, link::parse(plaintext)) {
            (Phase::AwaitRekeyResult(next), Some((_, opener)), Some(Event::Result { ok: true, .. })) => {
                *opener = next;
                Ok(())
            }
            _ => Err(Close::refused("this node enrolled as limpet/1 and must answer the rekey")),
        }
    }

    fn gate<'m>(&mut self, ready: Ready<'m>, now: Now, out: &mut dyn Outbox) -> Step<'m> {
        let hold = gate::check(&ready, self.channel.is_some());
        self.phase = match &hold {
            Some(hold) => Phase::Held { until_ms: now.boot_ms + self.row.hold_ms, close: hold.close.clone() },
            None => Phase::Live,
        };
        self.pong(out);
        Step::Ready(ready, hold)
    }

    fn frame<'m>(&mut self, plaintext: &'m [u8], now: Now, out: &mut dyn Outbox) -> Result<Step<'m>, Close> {
        match (Frame::parse(plaintext), &mut self.binding) {
            (Some(Frame::Ping { link_age_s }), Some(binding)) => {
                // Follow a board whose clock runs fast, or in some days it would find every command expired.
                if u64::from(link_age_s) > binding.age_s(now) {
                    (binding.age_s, binding.age_at_ms) = (link_age_s.into(), now.boot_ms);
                }
                self.pong(out);
                Ok(Step::Nothing)
            }
            _ if matches!(self.phase, Phase::Held { .. }) => Ok(Step::Nothing),
            (frame, _) => frame.map(Step::Stream).ok_or_else(|| Close::refused("malformed stream frame")),
        }
    }

    fn pong(&mut self, out: &mut dyn Outbox) {
        let pong = Frame::Pong { heartbeat_s: self.heartbeat_s() };
        if let (Some(_), Some((sealer, _))) = (&self.binding, &mut self.channel) {
            link::send_sealed(out, sealer, pong.write(&mut [0; 8]).unwrap_or_default());
        }
    }

    /// Changes a live `limpet/1` node's heartbeat interval.
    pub fn set_heartbeat(&mut self, seconds: Option<u32>, now: Now, out: &mut dyn Outbox) {
        self.row.heartbeat_s = seconds;
        self.heard(now);
        self.pong(out);
    }

    fn heartbeat_s(&self) -> u32 {
        let chosen = self.row.heartbeat_s.filter(|_| self.row.profile == Profile::Limpet1);
        chosen.unwrap_or(self.row.profile.heartbeat_s()).clamp(1, link::MAX_HEARTBEAT_S)
    }

    /// Answers a [`Step::Register`] whose pin has been stored. The result is the normal close that follows.
    pub fn registered(&self, out: &mut dyn Outbox) -> Close {
        let sent = link::send_text(out, &Handshake::RegisterOk { plane: self.keys.link.public });
        sent.err().unwrap_or_else(|| Close::new(close::NORMAL, "registered"))
    }

    /// Writes the envelope for the next command. Envelopes must be sent in the order of these calls.
    pub fn sign(&mut self, jti: &str, command: &dyn ToJson, now: Now, out: &mut dyn Write) -> fmt::Result {
        self.seq += 1;
        let (issued, link) = match &self.binding {
            Some(binding) => (binding.rekey_s + binding.age_s(now), Some(binding.node_ephemeral)),
            None => (now.wall_ms / 1000, None),
        };
        self.keys.signer.sign(&Claims { node_id: self.row.node_id, jti, issued, seq: self.seq, link, command }, out)
    }

    /// Seals an envelope or a frame, as [`Sealer::seal`] does. `None` on a legacy socket, which takes plain text.
    pub fn seal(&mut self, buffer: &mut [u8]) -> Option<usize> {
        self.channel.as_mut()?.0.seal(buffer)
    }

    /// Notes any sign of life, such as a WebSocket ping.
    pub fn heard(&mut self, now: Now) {
        self.heard_ms = now.boot_ms;
    }

    pub fn deadline_ms(&self) -> u64 {
        match self.phase {
            Phase::Held { until_ms, .. } => until_ms,
            Phase::Live => link::silence_deadline(self.heard_ms, self.heartbeat_s()),
            Phase::AwaitReady if self.binding.is_none() => link::silence_deadline(self.opened_ms, self.heartbeat_s()),
            _ => self.opened_ms + link::HANDSHAKE_DEADLINE_MS,
        }
    }

    pub fn tick(&self, now: Now) -> Result<(), Close> {
        match &self.phase {
            _ if now.boot_ms < self.deadline_ms() => Ok(()),
            Phase::Held { close, .. } => Err(close.clone()),
            Phase::Live => Err(link::silent()),
            _ => Err(Close::refused("deadline passed")),
        }
    }
}

impl LinkBinding {
    fn age_s(&self, now: Now) -> u64 {
        self.age_s + now.boot_ms.saturating_sub(self.age_at_ms) / 1000
    }
}
