//! X25519 keys, libsodium's `crypto_kx`, and the `limpet/1` rekey.

use core::fmt::{self, Write};

use base64ct::{Base64UrlUnpadded, Encoding};
use blake2::{Blake2b512, Digest};
use subtle::ConstantTimeEq;

use crate::json::{FromJson, Text, ToJson, Value};

/// 32 bytes, written as 43 characters of unpadded URL-safe base64. Comparison takes constant time.
#[derive(Clone, Copy, Eq)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        (Base64UrlUnpadded::decode(text, &mut bytes).ok()?.len() == 32).then_some(Self(bytes))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Base64UrlUnpadded::encode(&self.0, &mut [0; 43]).map_err(|_| fmt::Error)?)
    }
}

impl FromJson<'_> for Key {
    fn from_json(value: Value<'_>) -> Option<Self> {
        Self::parse(Text::from_json(value)?.as_plain()?)
    }
}

impl ToJson for Key {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        write!(out, "\"{self}\"")
    }
}

json_struct! {
    pub struct KeyPair {
        public "publicKey": Key,
        secret "privateKey": Key,
    }
}

impl KeyPair {
    pub fn from_secret(secret: [u8; 32]) -> Self {
        Self { public: Key(x25519_dalek::x25519(secret, x25519_dalek::X25519_BASEPOINT_BYTES)), secret: Key(secret) }
    }

    /// `None` for a low-order point, whose product is all zeros.
    fn agree(&self, peer: &Key) -> Option<Key> {
        Some(Key(x25519_dalek::x25519(self.secret.0, peer.0))).filter(|shared| *shared != Key([0; 32]))
    }
}

/// The hash of an exchange. Each half keys one direction.
#[derive(Clone)]
pub struct SessionKeys([u8; 64]);

impl SessionKeys {
    /// `crypto_kx` as its client.
    pub fn for_node(ephemeral: &KeyPair, plane: &Key) -> Option<Self> {
        Some(Self::hash(&[&ephemeral.agree(plane)?.0, &ephemeral.public.0, &plane.0]))
    }

    /// `crypto_kx` as its server.
    pub fn for_plane(plane: &KeyPair, node_ephemeral: &Key) -> Option<Self> {
        Some(Self::hash(&[&plane.agree(node_ephemeral)?.0, &node_ephemeral.0, &plane.public.0]))
    }

    pub fn rekey_node(&self, ephemeral: &KeyPair, node: &KeyPair, plane_ephemeral: &Key) -> Option<Self> {
        let (fresh, proof) = (ephemeral.agree(plane_ephemeral)?, node.agree(plane_ephemeral)?);
        Some(self.rekey(fresh, proof, plane_ephemeral, &node.public))
    }

    pub fn rekey_plane(&self, ephemeral: &KeyPair, node_ephemeral: &Key, node: &Key) -> Option<Self> {
        Some(self.rekey(ephemeral.agree(node_ephemeral)?, ephemeral.agree(node)?, &ephemeral.public, node))
    }

    pub fn plane_to_node(&self) -> [u8; 32] {
        core::array::from_fn(|at| self.0[at])
    }

    pub fn node_to_plane(&self) -> [u8; 32] {
        core::array::from_fn(|at| self.0[32 + at])
    }

    fn rekey(&self, fresh: Key, proof: Key, plane_ephemeral: &Key, node: &Key) -> Self {
        Self::hash(&[b"limpet/1 rekey", &self.0, &fresh.0, &proof.0, &plane_ephemeral.0, &node.0])
    }

    fn hash(parts: &[&[u8]]) -> Self {
        Self(parts.iter().fold(Blake2b512::new(), Digest::chain_update).finalize().into())
    }
}
