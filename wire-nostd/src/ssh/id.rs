//! Identifiers, digests and public keys.

use core::fmt;
use core::str::FromStr;

use ed25519_dalek::{SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Error;
use super::cbor::{Field, Reader, Writer, require};

/// 32 bytes, never all zero in a record. People see them as hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 32]);

impl Id {
    /// The identity of a record.
    pub fn digest(record: &[u8]) -> Self {
        let hash = Sha256::new_with_prefix(b"HyperNet/RecordDigest/1\0");
        Self(hash.chain_update((record.len() as u32).to_be_bytes()).chain_update(record).finalize().into())
    }

    /// Plain SHA-256, for commands and endpoints.
    pub fn sha256(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn of(key: &SigningKey) -> Self {
        Self(key.verifying_key().to_bytes())
    }

    /// A session's id ends with its expiry and epoch. Log time never falls within an epoch, so no id can be used again
    /// after its record is pruned.
    pub fn session(random: [u8; 16], epoch: u64, expires: u64) -> Self {
        let mut id = [0; 32];
        id[..16].copy_from_slice(&random);
        id[16..24].copy_from_slice(&epoch.to_be_bytes());
        id[24..].copy_from_slice(&expires.to_be_bytes());
        Self(id)
    }

    pub fn names_session(&self, epoch: u64, expires: u64) -> bool {
        self.0[16..] == Self::session([0; 16], epoch, expires).0[16..]
    }

    /// Whether these bytes are an Ed25519 key that only its owner can sign for.
    pub fn is_key(&self) -> bool {
        VerifyingKey::from_bytes(&self.0).is_ok_and(|key| !key.is_weak())
    }
}

impl Field<'_> for Id {
    fn read(reader: &mut Reader) -> Result<Self, Error> {
        let bytes: [u8; 32] = <&[u8]>::read(reader)?.try_into().map_err(|_| Error::Malformed)?;
        require(bytes != [0; 32]).map(|()| Self(bytes))
    }

    fn write(&self, writer: &mut Writer) {
        self.0.as_slice().write(writer);
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.trim_ascii().as_bytes();
        let mut id = [0; 32];
        for (index, &digit) in digits.iter().take(64).enumerate() {
            id[index / 2] = id[index / 2] << 4 | char::from(digit).to_digit(16).ok_or(Error::NotAnId)? as u8;
        }
        if digits.len() == 64 && id != [0; 32] { Ok(Self(id)) } else { Err(Error::NotAnId) }
    }
}

impl fmt::Display for Id {
    /// A precision shortens it to that many digits.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().take(f.precision().unwrap_or(64) / 2).try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")
    }
}
