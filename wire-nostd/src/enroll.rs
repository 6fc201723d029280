//! Enrollment: the join string, the request and the reply.

use core::fmt;

use sha2::{Digest, Sha256};

use crate::envelope::ControlKey;
use crate::json::Text;
use crate::kx::Key;

pub const JOIN_PREFIX: &str = "limpet1";
pub const MAX_URLS: usize = 8;

/// Half a SHA-256 of the plane's TLS key, then half of one of its signing and link keys. The halves are apart because
/// a board must trust TLS before it sends its setup key, and learns the other keys only from the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint(pub Key);

impl Fingerprint {
    pub fn new(tls_public_key_info: &[u8], control: &ControlKey, link: &Key) -> Self {
        let (tls, keys) = (Self::of_tls(tls_public_key_info), Self::of_keys(control, link));
        Self(Key(core::array::from_fn(|at| if at < 16 { tls[at] } else { keys[at - 16] })))
    }

    pub fn matches_tls(&self, public_key_info: &[u8]) -> bool {
        self.0.0[..16] == Self::of_tls(public_key_info)[..16]
    }

    pub fn matches_keys(&self, control: &ControlKey, link: &Key) -> bool {
        self.0.0[16..] == Self::of_keys(control, link)[..16]
    }

    fn of_tls(public_key_info: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update("limpet/1 tls").chain_update(public_key_info).finalize().into()
    }

    fn of_keys(control: &ControlKey, link: &Key) -> [u8; 32] {
        let [x, y] = control.coordinates();
        Sha256::new()
            .chain_update("limpet/1 keys")
            .chain_update(x.0)
            .chain_update(y.0)
            .chain_update(link.0)
            .finalize()
            .into()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `limpet1,URL[,URL…],SETUP_KEY,FINGERPRINT`: one word that needs no quoting in a shell.
pub struct Join<'a> {
    /// Comma-separated, in the order to try.
    pub urls: &'a str,
    pub setup_key: &'a str,
    pub fingerprint: Fingerprint,
}

impl<'a> Join<'a> {
    /// The error names what is wrong with the text.
    pub fn parse(text: &'a str) -> Result<Self, &'static str> {
        let (_, rest) = text
            .split_once(',')
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case(JOIN_PREFIX))
            .ok_or("it does not start with \"limpet1,\"")?;
        let mut parts = rest.rsplitn(3, ',');
        let fingerprint = parts.next().and_then(Key::parse).ok_or("its end is cut off or mistyped")?;
        let setup_key = parts.next().filter(|key| key.starts_with("nsk_")).ok_or("it holds no setup key")?;
        let urls = parts.next().filter(|urls| !urls.is_empty()).ok_or("it holds no URL")?;
        if urls.split(',').count() > MAX_URLS {
            return Err("it holds more than 8 URLs");
        }
        Ok(Self { urls, setup_key, fingerprint: Fingerprint(fingerprint) })
    }
}

impl fmt::Display for Join<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{JOIN_PREFIX},{},{},{}", self.urls, self.setup_key, self.fingerprint)
    }
}

json_struct! {
    pub struct Request<'a> {
        setup_key "setupKey": Text<'a>,
        name "name": Text<'a>,
        os "os": Text<'a>,
        arch "arch": Text<'a>,
        hostname "hostname": Text<'a>,
        agent_version "agentVersion": Text<'a>,
        /// A string that holds a public JWK.
        public_key "publicKey": Text<'a>,
        link_key "encryptPublicKey": Option<Text<'a>>,
        /// `limpet/1`, from a join string.
        profile "profile": Option<Text<'a>>,
        /// The name was made up by the board, so the plane may number it rather than refuse it.
        name_is_default "nameIsDefault": Option<bool>,
    }

    pub struct Reply<'a> {
        node_id "nodeId": Text<'a>,
        node_key "nodeKey": Text<'a>,
        /// A string that holds a public JWK.
        control_key "controlPublicKey": Text<'a>,
        link_key "controlEncryptPublicKey": Key,
        ws_url "wsUrl": Option<Text<'a>>,
        profile "profile": Option<Text<'a>>,
        name "name": Option<Text<'a>>,
        pending "pending": Option<bool>,
    }

    /// The body of every HTTP error.
    pub struct Refusal<'a> {
        code "code": Text<'a>,
        message "message": Text<'a>,
    }
}

impl Request<'_> {
    /// The first member that breaks the schema, and its rule.
    pub fn schema_error(&self) -> Option<(&'static str, &'static str)> {
        let within = |text: Text<'_>, least, most| (least..=most).contains(&text.chars().count());
        let known_os = ["linux", "darwin", "unknown"].iter().any(|os| self.os == *os);
        [
            (within(self.setup_key, 8, 128), "setupKey", "must have 8 to 128 characters"),
            (!self.name.is_empty(), "name", "must not be empty"),
            (known_os, "os", "must be linux, darwin or unknown"),
            (within(self.arch, 1, 64), "arch", "must have 1 to 64 characters"),
            (within(self.hostname, 1, 128), "hostname", "must have 1 to 128 characters"),
            (within(self.agent_version, 1, 32), "agentVersion", "must have 1 to 32 characters"),
            (within(self.public_key, 16, 2048), "publicKey", "must have 16 to 2048 characters"),
        ]
        .into_iter()
        .find_map(|(holds, member, rule)| (!holds).then_some((member, rule)))
    }
}
