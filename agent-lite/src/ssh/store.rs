//! The service's files in flash. Every `ssh` verb works in their directory, which the supervisor thus keeps in reach
//! after it has hidden the agent's home.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::{Id, MAX_REQUEST, Offer, Requester, SigningKey};

use super::Result;
use crate::Context;

/// In the agent's home.
pub const DIRECTORY: &str = "ssh";
/// The encoded [`Offer`]. The service exists for as long as this file does.
pub const CONSENT: &str = "consent";
pub const WITHDRAWN: &str = "withdrawn";
/// A version byte, the service's seed, and the SSH server's path.
const SERVICE: &str = "service";
/// A version byte and the host key's seed.
const HOST_KEY: &str = "host_key";
const REQUESTER: &str = "requester";
const VERSION: u8 = 1;

pub const NO_CONSENT: &str = "this board has no SSH consent, or it was withdrawn: see `limpet-agent ssh consent`";

pub struct Service {
    pub consent: Vec<u8>,
    pub key: SigningKey,
    pub server: String,
}

impl Service {
    pub fn load() -> Result<Self> {
        let consent = fs::read(CONSENT).map_err(|_| NO_CONSENT)?;
        let (key, server) = load_key(SERVICE)?;
        Ok(Self { consent, key, server })
    }

    /// Writes the consent last, so that a power cut leaves a whole service or none.
    pub fn create(&self, host_key: &SigningKey) -> Result {
        let offer = self.offer()?;
        write(SERVICE, &[&[VERSION], &self.key.as_bytes()[..], self.server.as_bytes()].concat())?;
        write(HOST_KEY, &[&[VERSION], &host_key.as_bytes()[..]].concat())?;
        save_requester(&Requester::new(offer.network, &offer.service))?;
        write(CONSENT, &self.consent)
    }

    pub fn offer(&self) -> Result<Offer<'_>> {
        Ok(Offer::decode(&self.consent).context(CONSENT)?)
    }

    pub fn check_consent(&self) -> Result {
        let unchanged = fs::read(CONSENT).is_ok_and(|consent| consent == self.consent);
        if unchanged { Ok(()) } else { Err("the service was withdrawn on the board".into()) }
    }

    pub fn host_key(&self) -> Result<SigningKey> {
        let (key, _) = load_key(HOST_KEY)?;
        let unchanged = Id::of(&key) == self.offer()?.host_key;
        if unchanged { Ok(key) } else { Err("the host key has changed since the board consented".into()) }
    }
}

/// Whether the service in `directory` has Dropbear for its server.
pub fn runs_dropbear(directory: &Path) -> bool {
    fs::read(directory.join(SERVICE)).is_ok_and(|service| service.ends_with(b"dropbear"))
}

/// Nothing but a new consent, with a new key, makes this store again: it is what would reveal a rollback.
pub fn load_requester() -> Result<Requester> {
    let store = fs::read(REQUESTER).ok().and_then(|bytes| Requester::decode(&bytes).ok());
    Ok(store.ok_or("the board's floor is missing or damaged: withdraw the service there and consent again")?)
}

pub fn save_requester(store: &Requester) -> Result {
    write(REQUESTER, store.encode(&mut [0; MAX_REQUEST / 4])?)
}

/// Excludes sessions and other changes to the store. It allows a session that is just ending a moment to do so.
pub fn lock() -> Result<File> {
    let directory = File::open(".").context("the SSH directory")?;
    for _ in 0..200 {
        if directory.try_lock().is_ok() {
            return Ok(directory);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err("the service has another session: wait for it or revoke it".into())
}

pub fn is_locked() -> bool {
    File::open(".").is_ok_and(|directory| directory.try_lock().is_err())
}

fn load_key(name: &str) -> Result<(SigningKey, String)> {
    let bytes = fs::read(name).context(name)?;
    let (seed, rest) =
        bytes.strip_prefix(&[VERSION]).and_then(<[u8]>::split_first_chunk).ok_or("damaged").context(name)?;
    Ok((SigningKey::from_bytes(seed), String::from_utf8_lossy(rest).into_owned()))
}

fn write(name: &str, bytes: &[u8]) -> Result {
    Ok(limpet_link::files::write_private(name.as_ref(), bytes).context(name)?)
}
