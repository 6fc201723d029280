//! The ES256 envelope around every command.

use core::fmt::{self, Write};

use base64ct::{Base64UrlUnpadded as Base64, Encoding};
use p256::ecdsa::signature::hazmat::{PrehashSigner, PrehashVerifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use sha2::{Digest, Sha256};

use crate::command::Command;
use crate::json::{self, FromJson, Object, RoundedUp, Text, ToJson, Value};
use crate::jti::JtiRing;
use crate::kx::Key;

pub const LIFETIME_S: u64 = 30;
const SKEW_S: u64 = 5;
const ISSUER: &str = "subshell-control";
/// `{"alg":"ES256","typ":"JWT"}`
const HEADER: &str = "eyJhbGciOiJFUzI1NiIsInR5cCI6IkpXVCJ9";

/// A public P-256 key, read and written as a JWK.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ControlKey(VerifyingKey);

impl ControlKey {
    /// Takes the uncompressed point.
    pub fn from_point(point: &[u8]) -> Option<Self> {
        VerifyingKey::from_sec1_bytes(point).ok().map(Self)
    }

    pub fn coordinates(&self) -> [Key; 2] {
        let point = self.0.to_sec1_point(false);
        [1, 33].map(|start| Key(core::array::from_fn(|at| point.as_bytes()[start + at])))
    }
}

impl FromJson<'_> for ControlKey {
    fn from_json(value: Value<'_>) -> Option<Self> {
        let [kind, curve, x, y, private] = value.pick(["kty", "crv", "x", "y", "d"])?;
        (Text::from_json(kind?)? == "EC" && Text::from_json(curve?)? == "P-256" && private.is_none()).then_some(())?;
        let mut point = [4; 65];
        point[1..33].copy_from_slice(&Key::from_json(x?)?.0);
        point[33..].copy_from_slice(&Key::from_json(y?)?.0);
        Self::from_point(&point)
    }
}

impl ToJson for ControlKey {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        let [x, y] = self.coordinates();
        Object(&[("kty", &"EC"), ("crv", &"P-256"), ("x", &x), ("y", &y)]).write(out)
    }
}

/// The plane's private key.
pub struct Signer(SigningKey);

/// What differs from one envelope to the next.
pub struct Claims<'a> {
    pub node_id: &'a str,
    pub jti: &'a str,
    pub issued: u64,
    pub seq: u64,
    pub link: Option<Key>,
    pub command: &'a dyn ToJson,
}

impl Signer {
    /// `None` for the few values that are no P-256 scalar.
    pub fn new(secret: &[u8; 32]) -> Option<Self> {
        SigningKey::from_slice(secret).ok().map(Self)
    }

    pub fn public(&self) -> ControlKey {
        ControlKey(*self.0.verifying_key())
    }

    /// Writes `{"jws":"…"}`.
    pub fn sign(&self, claims: &Claims<'_>, out: &mut dyn Write) -> fmt::Result {
        let mut audience = heapless::String::<128>::new();
        write!(audience, "node:{}", claims.node_id)?;
        write!(out, "{{\"jws\":\"{HEADER}.")?;
        let hash = Sha256::new().chain_update(HEADER).chain_update(".");
        let mut payload = Payload { out, hash, pending: heapless::Vec::new() };
        Object(&[
            ("iss", &ISSUER),
            ("aud", &audience.as_str()),
            ("jti", &claims.jti),
            ("iat", &claims.issued),
            ("exp", &claims.issued.saturating_add(LIFETIME_S)),
            ("seq", &claims.seq),
            ("link", &claims.link),
            ("cmd", claims.command),
        ])
        .write(&mut payload)?;
        payload.flush()?;
        let signature: Signature = self.0.sign_prehash(&payload.hash.finalize()).map_err(|_| fmt::Error)?;
        write!(out, ".{}\"}}", Base64::encode(&signature.to_bytes(), &mut [0; 86]).map_err(|_| fmt::Error)?)
    }
}

/// Encodes and hashes the payload as it is written, so that it needs no buffer of its own.
struct Payload<'a> {
    out: &'a mut dyn Write,
    hash: Sha256,
    pending: heapless::Vec<u8, 192>,
}

impl Payload<'_> {
    fn flush(&mut self) -> fmt::Result {
        let mut buffer = [0; 256];
        let encoded = Base64::encode(&self.pending, &mut buffer).map_err(|_| fmt::Error)?;
        self.pending.clear();
        self.hash.update(encoded);
        self.out.write_str(encoded)
    }
}

impl Write for Payload<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            self.pending.push(byte).map_err(|_| fmt::Error)?;
            if self.pending.is_full() {
                self.flush()?;
            }
        }
        Ok(())
    }
}

/// Why a node will not run a command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rejection<'a> {
    Signature,
    Claims,
    /// Carries the `jti`, whose cached result is to be sent again.
    Replay(Text<'a>),
    Seq,
    Malformed,
}

impl Rejection<'_> {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Signature => "signature",
            Self::Claims => "claims",
            Self::Replay(_) => "replay",
            Self::Seq => "seq",
            Self::Malformed => "malformed",
        }
    }
}

/// An envelope whose signature, issuer and audience hold. Its freshness is not yet known.
pub(crate) struct Signed<'a> {
    pub issued: u64,
    expires: u64,
    pub link: Option<Key>,
    jti: Option<Value<'a>>,
    seq: Option<Value<'a>>,
    command: Option<Value<'a>>,
}

/// A command that has passed every check.
pub struct Verified<'a> {
    pub jti: Text<'a>,
    /// `None` for a type that this node does not know.
    pub command: Option<Command<'a>>,
    /// The command's text, for a caller that queues it.
    pub text: Value<'a>,
}

impl<'a> Signed<'a> {
    /// Decodes the payload in place, from the very bytes whose signature was checked.
    pub fn open(frame: &'a mut [u8], key: &ControlKey, node_id: &str) -> Result<Self, Rejection<'a>> {
        let jws: Text<'_> =
            str::from_utf8(frame).ok().and_then(|text| Value::parse(text)?.get("jws")).ok_or(Rejection::Malformed)?;
        let jws = jws.as_plain().ok_or(Rejection::Signature)?;
        let (start, length) = (jws.as_ptr().addr() - frame.as_ptr().addr(), jws.len());
        let payload = Self::payload(&mut frame[start..start + length], key).ok_or(Rejection::Signature)?;
        Self::claims(payload, node_id).ok_or(Rejection::Claims)
    }

    fn payload(jws: &'a mut [u8], key: &ControlKey) -> Option<&'a [u8]> {
        let (signed, signature) = jws.split_at_mut(jws.iter().rposition(|&byte| byte == b'.')?);
        let signature = Signature::from_slice(Base64::decode_in_place(&mut signature[1..]).ok()?).ok()?;
        let digest = Sha256::digest(&signed);
        let (header, payload) = signed.split_at_mut(signed.iter().position(|&byte| byte == b'.')?);
        let header = Value::parse(str::from_utf8(Base64::decode_in_place(header).ok()?).ok()?)?;
        let [algorithm, critical] = header.pick(["alg", "crit"])?;
        (Text::from_json(algorithm?)? == "ES256" && critical.is_none()).then_some(())?;
        key.0.verify_prehash(&digest, &signature).ok()?;
        Base64::decode_in_place(&mut payload[1..]).ok()
    }

    fn claims(payload: &'a [u8], node_id: &str) -> Option<Self> {
        let payload: Value<'a> = json::parse(str::from_utf8(payload).ok()?)?;
        let [issuer, audience, issued, expires, link, jti, seq, command] =
            payload.pick(["iss", "aud", "iat", "exp", "link", "jti", "seq", "cmd"])?;
        let names_node =
            |value| Text::from_json(value).is_some_and(|t| t.chars().eq("node:".chars().chain(node_id.chars())));
        let addressed = names_node(audience?) || audience?.items().is_some_and(|mut all| all.any(names_node));
        (addressed && Text::from_json(issuer?)? == ISSUER).then_some(())?;
        let seconds = |value| u64::from_json(value).or_else(|| Some(RoundedUp::from_json(value)?.0));
        let (issued, expires) = (seconds(issued?)?, seconds(expires?)?);
        Some(Self { issued, expires, link: link.and_then(Key::from_json), jti, seq, command })
    }

    /// The remaining steps, in the specification's order: time, `jti`, `seq`, then the command's shape. A link that
    /// binds each command to itself passes no `ring`.
    pub fn admit(
        self,
        now: u64,
        ring: Option<&mut JtiRing>,
        last_seq: &mut u64,
    ) -> Result<Verified<'a>, Rejection<'a>> {
        if self.expires <= now || self.issued > now.saturating_add(SKEW_S) {
            return Err(Rejection::Claims);
        }
        let jti = Text::from_member(self.jti).ok_or(Rejection::Malformed)?;
        let seq = i64::from_member(self.seq).ok_or(Rejection::Malformed)?;
        if ring.is_some_and(|ring| !ring.admit(jti, self.issued, self.expires, now)) {
            return Err(Rejection::Replay(jti));
        }
        *last_seq = u64::try_from(seq).ok().filter(|seq| seq > last_seq).ok_or(Rejection::Seq)?;
        let text = self.command.ok_or(Rejection::Malformed)?;
        let kind: Text<'_> = text.get("type").ok_or(Rejection::Malformed)?;
        if !Command::NAMES.iter().any(|known| kind == *known) {
            return Ok(Verified { jti, command: None, text });
        }
        let command = Command::from_json(text).filter(Command::is_well_formed).ok_or(Rejection::Malformed)?;
        Ok(Verified { jti, command: Some(command), text })
    }
}
