//! Signed releases: the manifest, its minisign signature, and the checks that a board makes before it updates.

use core::fmt;

use base64ct::{Base64, Encoding};
use blake2::{Blake2b512, Digest};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};

use crate::gate::version_order;
use crate::json::{self, Map, Text};

pub const COMPONENT: &str = "cli-node";
/// An asset's name is this and a Rust target.
pub const ASSET_PREFIX: &str = "limpet-agent-";
pub const MAX_MANIFEST: usize = 16 << 10;
pub const MAX_SIGNATURE: usize = 2 << 10;
pub const MAX_BINARY: u64 = 300 << 20;

const COMMENT_PREFIX: &str = "trusted comment: ";
const MAX_COMMENT: usize = 1 << 10;

/// Why an `update` was refused. All but the last are the protocol's exact words.
pub mod error {
    pub const NOT_SUPERVISED: &str = "not supervised";
    pub const NOT_COMPILED: &str = "not a compiled agent";
    pub const DOWNLOAD: &str = "download failed";
    pub const DIGEST: &str = "digest mismatch";
    pub const SIGNATURE: &str = "release manifest signature failed verification";
    pub const VERSION: &str = "installed binary reports a different version";
    pub const NOT_NEWER: &str = "not a newer version";
}

json_struct! {
    pub struct Manifest<'a> {
        component "component": Text<'a>,
        version "version": Text<'a>,
        node_protocol "nodeProtocol": i64,
        min_node_version "minNodeVersion": Text<'a>,
        commit "commit": Text<'a>,
        /// File name to SHA-256, in lowercase hex.
        assets "assets": Map<'a>,
    }

    /// How a board's last update stands: `pending`, `committed` or `failed`.
    pub struct Report<'a> {
        from "from": Text<'a>,
        to "to": Text<'a>,
        outcome "outcome": Text<'a>,
        reason "reason": Option<Text<'a>>,
    }
}

impl<'a> Manifest<'a> {
    /// Reads an agent's manifest, if `publisher` signed these exact bytes.
    pub fn verified(text: &'a str, signature: &str, publisher: &PublisherKey) -> Option<Self> {
        publisher.verify(text.as_bytes(), signature)?;
        let manifest: Self = json::parse(text)?;
        let sound = manifest.component == COMPONENT && manifest.version.as_plain().is_some_and(is_version);
        (sound && manifest.assets.iter().next().is_some()).then_some(manifest)
    }

    /// Each Rust target, with the digest of its agent.
    pub fn agents(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.assets
            .iter()
            .filter_map(|(name, digest)| Some((name.as_plain()?.strip_prefix(ASSET_PREFIX)?, digest.as_plain()?)))
    }

    /// Whether a board that runs `running` may take the file with this digest as `version`.
    pub fn admits(&self, running: Stamp<'_>, version: &str, sha256: &str) -> Result<(), &'static str> {
        if self.version != version {
            return Err(error::SIGNATURE);
        }
        if version_order(version) <= version_order(running.version) {
            return Err(error::NOT_NEWER);
        }
        self.agents().any(|agent| agent == (running.target, sha256)).then_some(()).ok_or(error::DIGEST)
    }
}

/// `X.Y.Z`, and so safe in a path.
pub fn is_version(text: &str) -> bool {
    let is_number = |part: &str| (1..=9).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
    text.split('.').count() == 3 && text.split('.').all(is_number)
}

/// What an agent's file says of itself, so that a release can be made of binaries that this machine cannot run.
/// In the file it is `limpet-agent-stamp/1 VERSION TARGET`, ended by a newline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp<'a> {
    pub version: &'a str,
    pub target: &'a str,
}

impl<'a> Stamp<'a> {
    const PREFIX: &'static str = "limpet-agent-stamp/1 ";
    const LENGTH: usize = 96;

    pub const fn line(self) -> [u8; Stamp::LENGTH] {
        let mut line = [b'\n'; Stamp::LENGTH];
        let mut rest: &mut [u8] = &mut line;
        let mut parts: &[&str] = &[Self::PREFIX, self.version, " ", self.target];
        while let [part, later @ ..] = parts {
            let (place, after) = rest.split_at_mut(part.len());
            place.copy_from_slice(part.as_bytes());
            (rest, parts) = (after, later);
        }
        line
    }

    pub fn find(binary: &'a [u8]) -> Option<Self> {
        (0..binary.len()).find_map(|at| {
            let rest = binary[at..].strip_prefix(Self::PREFIX.as_bytes())?;
            let line = &rest[..rest.iter().take(Self::LENGTH).position(|&byte| byte == b'\n')?];
            let (version, target) = str::from_utf8(line).ok()?.split_once(' ')?;
            (is_version(version) && is_target(target)).then_some(Self { version, target })
        })
    }
}

/// Whether a Rust target's name is safe in a path and in a shell script.
pub fn is_target(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// A minisign public key. It displays as the one line that minisign prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublisherKey {
    id: [u8; 8],
    key: VerifyingKey,
}

impl PublisherKey {
    /// Takes the key's line, or its whole file.
    pub fn parse(text: &str) -> Option<Self> {
        let bytes: [u8; 42] = decode(lines(text).last()?)?;
        let (id, key) = bytes.strip_prefix(b"Ed").or(bytes.strip_prefix(b"ED"))?.split_first_chunk()?;
        Some(Self { id: *id, key: VerifyingKey::try_from(key).ok()? })
    }

    /// `signature` is a minisign file, as it is or wrapped whole in base64.
    fn verify(&self, message: &[u8], signature: &str) -> Option<()> {
        let mut unwrapped = [0; MAX_SIGNATURE];
        let file = match Base64::decode(signature.trim(), &mut unwrapped) {
            Ok(file) => str::from_utf8(file).ok()?,
            Err(_) => signature,
        };
        let mut lines = lines(file).skip(1);
        let first: [u8; 74] = decode(lines.next()?)?;
        let comment = lines.next()?.strip_prefix(COMMENT_PREFIX)?;
        let second = Signature::from_bytes(&decode(lines.next()?)?);
        lines.next().is_none().then_some(())?;

        // "Ed" would be a signature over the message itself, which the protocol does not allow.
        let first = Signature::from_slice(first.strip_prefix(b"ED")?.strip_prefix(&self.id)?).ok()?;
        self.key.verify_strict(&Blake2b512::digest(message), &first).ok()?;
        self.key.verify_strict(&with_comment(&first, comment)?, &second).ok()
    }
}

impl fmt::Display for PublisherKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_line(f, &[b"Ed", &self.id, self.key.as_bytes()])
    }
}

/// A minisign secret key without a password. It displays as the file that `minisign -G -W` writes.
pub struct PublisherSecret {
    id: [u8; 8],
    key: SigningKey,
}

impl PublisherSecret {
    /// The signature algorithm, no key derivation, and the checksum algorithm.
    const HEADER: &[u8] = b"Ed\0\0B2";

    pub fn new(id: [u8; 8], seed: &[u8; 32]) -> Self {
        Self { id, key: SigningKey::from_bytes(seed) }
    }

    pub fn parse(file: &str) -> Option<Self> {
        let bytes: [u8; 158] = decode(lines(file).last()?)?;
        let (id, rest) = bytes.strip_prefix(Self::HEADER)?[48..].split_first_chunk()?;
        Some(Self { id: *id, key: SigningKey::from_keypair_bytes(rest.first_chunk()?).ok()? })
    }

    pub fn public(&self) -> PublisherKey {
        PublisherKey { id: self.id, key: self.key.verifying_key() }
    }

    /// Writes the signature file. It fails if the comment is over 1 KiB.
    pub fn sign(&self, message: &[u8], comment: &str, out: &mut dyn fmt::Write) -> fmt::Result {
        let first = self.key.sign(&Blake2b512::digest(message));
        let second = self.key.sign(&with_comment(&first, comment).ok_or(fmt::Error)?);
        out.write_str("untrusted comment: a Limpet release\n")?;
        write_line(out, &[b"ED", &self.id, &first.to_bytes()])?;
        write!(out, "\n{COMMENT_PREFIX}{comment}\n")?;
        write_line(out, &[&second.to_bytes()])?;
        out.write_char('\n')
    }
}

impl fmt::Display for PublisherSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("untrusted comment: Limpet publisher secret key\n")?;
        // Without a password, minisign leaves the salt, the limits and the checksum at zero.
        write_line(f, &[Self::HEADER, &[0; 48], &self.id, &self.key.to_keypair_bytes(), &[0; 32]])?;
        f.write_str("\n")
    }
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim().is_empty())
}

fn decode<const N: usize>(line: &str) -> Option<[u8; N]> {
    Base64::decode(line.trim(), &mut [0; N]).ok()?.try_into().ok()
}

fn write_line(out: &mut dyn fmt::Write, parts: &[&[u8]]) -> fmt::Result {
    let bytes: heapless::Vec<u8, 158> = parts.iter().copied().flatten().copied().collect();
    out.write_str(Base64::encode(&bytes, &mut [0; 212]).map_err(|_| fmt::Error)?)
}

fn with_comment(signature: &Signature, comment: &str) -> Option<heapless::Vec<u8, { 64 + MAX_COMMENT }>> {
    let mut signed = heapless::Vec::from_slice(&signature.to_bytes()).ok()?;
    signed.extend_from_slice(comment.as_bytes()).ok()?;
    Some(signed)
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::{String, ToString};
    use std::{format, vec};

    use super::*;

    const MANIFEST: &str = r#"{"component":"cli-node","version":"0.18.0","nodeProtocol":14,"minNodeVersion":"0.17.0",
        "commit":"abc","assets":{"limpet-agent-mips":"aa","limpet-agent-arm":"bb"}}"#;

    fn secret() -> PublisherSecret {
        PublisherSecret::new([1; 8], &[2; 32])
    }

    fn signed(secret: &PublisherSecret, manifest: &str) -> String {
        let mut file = String::new();
        secret.sign(manifest.as_bytes(), "limpet 0.18.0", &mut file).unwrap();
        file
    }

    fn accepts(manifest: &str, signature: &str) -> bool {
        Manifest::verified(manifest, signature, &secret().public()).is_some()
    }

    #[test]
    fn keys_survive_their_files() {
        let public = secret().public();
        assert_eq!(PublisherSecret::parse(&secret().to_string()).unwrap().public(), public);
        assert_eq!(PublisherKey::parse(&format!("untrusted comment: x\r\n {public} \r\n\r\n")), Some(public));
        assert_eq!(PublisherKey::parse(&public.to_string()[..52]), None);
    }

    #[test]
    fn a_signature_is_read_raw_with_crlf_or_wrapped() {
        let file = signed(&secret(), MANIFEST);
        assert!(accepts(MANIFEST, &file));
        assert!(accepts(MANIFEST, &file.replace('\n', "\r\n\r\n")));
        assert!(accepts(MANIFEST, Base64::encode(file.as_bytes(), &mut [0; 1024]).unwrap()));
        assert!(!accepts(MANIFEST, &format!("{file}a fifth line\n")));
    }

    #[test]
    fn only_the_publishers_key_and_id_will_do() {
        assert!(!accepts(MANIFEST, &signed(&PublisherSecret::new([1; 8], &[3; 32]), MANIFEST)));
        assert!(!accepts(MANIFEST, &signed(&PublisherSecret::new([9; 8], &[2; 32]), MANIFEST)));
    }

    #[test]
    fn any_change_to_what_is_signed_is_refused() {
        let file = signed(&secret(), MANIFEST);
        assert!(!accepts(&MANIFEST.replace("aa", "ab"), &file));
        assert!(!accepts(MANIFEST, &file.replace("limpet 0.18.0", "limpet 0.19.0")));
        assert!(!accepts(MANIFEST, &file.replacen("\nRU", "\nRW", 1)), "the legacy algorithm");
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..100 {
            let mut damaged = file.clone().into_bytes();
            damaged[random.usize(file.find('\n').unwrap()..file.len())] ^= 1 << random.u8(..7);
            let damaged = String::from_utf8(damaged).unwrap();
            assert!(damaged.trim() == file.trim() || !accepts(MANIFEST, &damaged), "{damaged}");
        }
    }

    #[test]
    fn a_signed_manifest_must_still_be_an_agents() {
        for (from, to) in [("cli-node", "server"), ("0.18.0", "../1.2"), ("\"commit\"", "\"other\"")] {
            let manifest = MANIFEST.replace(from, to);
            assert!(!accepts(&manifest, &signed(&secret(), &manifest)), "{to}");
        }
    }

    #[test]
    fn a_board_takes_only_a_newer_file_for_its_own_target() {
        let manifest: Manifest<'_> = json::parse(MANIFEST).unwrap();
        let on = |version| Stamp { version, target: "mips" };
        assert_eq!(manifest.admits(on("0.9.9"), "0.18.0", "aa"), Ok(()));
        assert_eq!(manifest.admits(on("0.17.0"), "0.18.0", "bb"), Err(error::DIGEST));
        assert_eq!(manifest.admits(on("0.17.0"), "0.19.0", "aa"), Err(error::SIGNATURE));
        assert_eq!(manifest.admits(on("0.18.0"), "0.18.0", "aa"), Err(error::NOT_NEWER));
        assert_eq!(manifest.admits(on("0.100.0"), "0.18.0", "aa"), Err(error::NOT_NEWER));
    }

    #[test]
    fn the_stamp_is_found_past_a_lookalike() {
        let mut binary = vec![0xff; 100];
        binary.extend(b"limpet-agent-stamp/1 \0 limpet-agent-stamp/1 1.2.3 mips-linux\n\xff");
        assert_eq!(Stamp::find(&binary), Some(Stamp { version: "1.2.3", target: "mips-linux" }));
        assert_eq!(Stamp::find(&binary[..binary.len() - 2]), None);
    }
}
