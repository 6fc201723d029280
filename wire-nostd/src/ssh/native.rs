//! OpenSSH's own formats: Ed25519 keys, and the SSHSIG object that proves possession of one (PROTOCOL.sshsig).

use base64ct::{Base64UrlUnpadded, Encoding};
use ed25519_dalek::SigningKey;
use sha2::{Digest, Sha512};

use super::cbor::Writer;
use super::{Error, Id, envelope};

/// The namespace to give `ssh-keygen -Y sign -n`.
pub const NAMESPACE: &str = "HyperNetSshKey1";

const KEY_PREFIX: &[u8; 19] = b"\0\0\0\x0bssh-ed25519\0\0\0\x20";
/// Before a signature, and before a key pair.
const PAIR_PREFIX: &[u8] = b"\0\0\0\x0bssh-ed25519\0\0\0\x40";
/// The namespace, an empty reserved field and the hash's name.
const BINDING: &[u8] = b"\0\0\0\x0fHyperNetSshKey1\0\0\0\0\0\0\0\x06sha512";

/// The bytes that a `.pub` file holds in base64.
pub fn public_key(key: &Id) -> [u8; 51] {
    let mut blob = [0; 51];
    blob[..19].copy_from_slice(KEY_PREFIX);
    blob[19..].copy_from_slice(&key.0);
    blob
}

pub fn parse_public_key(blob: &[u8]) -> Option<Id> {
    blob.strip_prefix(KEY_PREFIX)?.try_into().ok().map(Id)
}

/// An unencrypted OpenSSH private key, without its armour (PROTOCOL.key).
pub fn openssh_private_key<'b>(key: &SigningKey, out: &'b mut [u8]) -> Result<&'b [u8], Error> {
    let public = public_key(&Id::of(key));
    let header = b"openssh-key-v1\0\0\0\0\x04none\0\0\0\x04none\0\0\0\0\0\0\0\x01\0\0\0\x33";
    // The private part's length, then two equal check words. It ends with an empty comment and padding.
    let (private, end) = (b"\0\0\0\x88\0\0\0\0\0\0\0\0", b"\0\0\0\0\x01\x02\x03\x04\x05");
    join(&[header, &public, private, &public, b"\0\0\0\x40", &key.to_keypair_bytes(), end], out)
}

pub fn dropbear_private_key<'b>(key: &SigningKey, out: &'b mut [u8]) -> Result<&'b [u8], Error> {
    join(&[PAIR_PREFIX, &key.to_keypair_bytes()], out)
}

/// What a member signs with its SSH key.
pub fn proof_message(network: &Id, member: &Id, key: &Id) -> [u8; 119] {
    let mut message = [0; 119];
    let _ = join(&[b"HyperNet/SshKeyProof/1\0", &network.0, &member.0, &key.0], &mut message);
    message
}

/// Checks a detached SSHSIG object in unpadded base64url. All but its signature is known in advance, so it is compared
/// and not parsed.
pub fn verify_proof(proof: &str, network: &Id, member: &Id, key: &Id) -> Option<()> {
    let mut buffer = [0; 192];
    let object = Base64UrlUnpadded::decode(proof, &mut buffer).ok()?;
    let fixed: [&[u8]; 5] = [b"SSHSIG\0\0\0\x01\0\0\0\x33", &public_key(key), BINDING, b"\0\0\0\x53", PAIR_PREFIX];
    let signature = fixed.into_iter().try_fold(object, |rest, part| rest.strip_prefix(part))?;
    let hash = Sha512::digest(proof_message(network, member, key));
    envelope::verify(key, signature, &|feed| [b"SSHSIG", BINDING, b"\0\0\0\x40", &hash].into_iter().for_each(feed))
}

fn join<'b>(parts: &[&[u8]], out: &'b mut [u8]) -> Result<&'b [u8], Error> {
    let mut writer = Writer::new(out);
    parts.iter().for_each(|part| writer.raw(part));
    writer.finish()
}
