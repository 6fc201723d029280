//! Owned encodings of the wire crate's records, and the text forms that people carry by hand.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64ct::{Base64, Base64UrlUnpadded, Encoding};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::{self, Domain};
use limpet_wire::ssh::{Error, Id, MAX_REQUEST, SigningKey, native};
use serde::Serialize;

/// Starts the text form of a signed revocation.
pub const REVOCATION_PREFIX: &str = "revocation_";
/// The end of a credential that has none: the year 9999.
pub const NEVER: u64 = 253_402_300_799_000;

pub fn encode<'a>(value: &impl Field<'a>) -> Result<Vec<u8>, Error> {
    value.encode(&mut [0; MAX_REQUEST]).map(<[u8]>::to_vec)
}

pub fn seal<'a>(domain: Domain, value: &impl Field<'a>, key: &SigningKey) -> Result<Vec<u8>, Error> {
    envelope::seal(domain, &encode(value)?, key, &mut [0; MAX_REQUEST]).map(<[u8]>::to_vec)
}

/// A message behind its length.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut framed = postcard::to_extend(message, vec![0; 4]).expect("postcard can write any message to a vector");
    let length = framed.len() as u32 - 4;
    framed[..4].copy_from_slice(&length.to_be_bytes());
    framed
}

pub fn to_token(prefix: &str, bytes: &[u8]) -> String {
    [prefix, &Base64UrlUnpadded::encode_string(bytes)].concat()
}

/// Reads a token, even one that a terminal or a mail program has wrapped.
pub fn from_token(prefix: &str, text: &str) -> Result<Vec<u8>> {
    let text: String = text.split_whitespace().collect();
    let body = text.strip_prefix(prefix).with_context(|| format!("expected text that starts with {prefix}"))?;
    Base64UrlUnpadded::decode_vec(body).map_err(|_| anyhow!("the {prefix}… text is damaged: copy all of it again"))
}

/// A key as `authorized_keys` and `known_hosts` hold it.
pub fn openssh_key(key: &Id) -> String {
    format!("ssh-ed25519 {}", Base64::encode_string(&native::public_key(key)))
}

/// A service has one deployment, so the one's key names the other.
pub fn deployment_of(service: &Id) -> Id {
    Id::digest(&service.0)
}

pub fn wall_clock() -> u64 {
    limpet_link::now().wall_ms
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    limpet_link::timeout(limit, work).await.context("no answer in time")?
}
