//! `[0, 1, payload, [[key, signature], ...]]`: a record with its Ed25519 signatures.

use ed25519_dalek::hazmat::{ExpandedSecretKey, raw_sign_byupdate};
use ed25519_dalek::{SigningKey, VerifyingKey};
use sha2::{Digest, Sha512};

use super::cbor::{Field, VERSION};
use super::{Error, Id, QUORUM, VOTERS, kind};

/// What a signature is for. One made for a read is never a vote for an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    Record,
    Read,
}

array! {
    struct Signature<'a> [] where has_length {
        key: Id,
        bytes: &'a [u8],
    }
}

array! {
    /// Its identity is the digest of its payload.
    struct Envelope<'a> [kind::ENVELOPE, VERSION] where is_sorted {
        payload: &'a [u8],
        signatures: heapless::Vec<Signature<'a>, VOTERS>,
    }
}

/// Writes `payload` in an envelope signed by `key`.
pub fn seal<'b>(domain: Domain, payload: &[u8], key: &SigningKey, out: &'b mut [u8]) -> Result<&'b [u8], Error> {
    let bytes = sign(domain, payload, key)?;
    let signatures = [Signature { key: Id::of(key), bytes: &bytes }].into_iter().collect();
    Envelope { payload, signatures }.encode(out)
}

pub fn sign(domain: Domain, payload: &[u8], key: &SigningKey) -> Result<[u8; 64], Error> {
    let public = key.verifying_key();
    let feed = |hash: &mut Sha512| {
        domain.message(payload, public.as_bytes(), &mut |part| hash.update(part));
        Ok(())
    };
    let signature = raw_sign_byupdate(&ExpandedSecretKey::from(key.as_bytes()), feed, &public);
    signature.map(|signature| signature.to_bytes()).map_err(|_| Error::BadSignature)
}

/// Takes one part of a message.
type Feed<'a> = &'a mut dyn FnMut(&[u8]);

/// Strict verification of a message that arrives in parts: neither the key nor `R` may have small order.
pub(super) fn verify(key: &Id, signature: &[u8], message: &dyn Fn(Feed)) -> Option<()> {
    let signature = ed25519_dalek::Signature::from_slice(signature).ok()?;
    let key = VerifyingKey::from_bytes(&key.0).ok().filter(|key| !key.is_weak())?;
    Id(*signature.r_bytes()).is_key().then_some(())?;
    let mut verifier = key.verify_stream(&signature).ok()?;
    message(&mut |part| verifier.update(part));
    verifier.finalize_and_verify().ok()
}

impl<'a> Envelope<'a> {
    /// Decodes an envelope with one valid signature, and returns its payload and signer.
    pub fn open(domain: Domain, bytes: &'a [u8]) -> Result<(&'a [u8], Id), Error> {
        let envelope = Self::decode(bytes)?;
        let [signature] = envelope.signatures.as_slice() else { return Err(Error::BadSignature) };
        signature.verify(domain, envelope.payload)?;
        Ok((envelope.payload, signature.key))
    }

    /// Decodes an envelope signed by three or four `voters`, and returns its payload. One bad or foreign signature
    /// voids it.
    pub fn open_quorum(domain: Domain, bytes: &'a [u8], voters: &[Id]) -> Result<&'a [u8], Error> {
        let Self { payload, signatures } = Self::decode(bytes)?;
        if signatures.len() < QUORUM || !signatures.iter().all(|signature| voters.contains(&signature.key)) {
            return Err(Error::NoQuorum);
        }
        signatures.iter().try_for_each(|signature| signature.verify(domain, payload))?;
        Ok(payload)
    }

    fn is_sorted(&self) -> bool {
        self.signatures.is_sorted_by(|a, b| a.key < b.key)
    }
}

impl Signature<'_> {
    fn verify(&self, domain: Domain, payload: &[u8]) -> Result<(), Error> {
        verify(&self.key, self.bytes, &|feed| domain.message(payload, &self.key.0, feed)).ok_or(Error::BadSignature)
    }

    fn has_length(&self) -> bool {
        self.bytes.len() == 64
    }
}

impl Domain {
    fn message(self, payload: &[u8], signer: &[u8], feed: Feed) {
        let prefix: &[u8] = match self {
            Self::Record => b"HyperNet/RecordSignature/1\0",
            Self::Read => b"Limpet/ReadSignature/1\0",
        };
        [prefix, &(payload.len() as u32).to_be_bytes(), payload, signer].into_iter().for_each(feed);
    }
}
