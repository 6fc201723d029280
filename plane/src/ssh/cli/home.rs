//! A member's private files: its key, its floor and its SSH key. None of them leaves this machine.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use base64ct::{Base64, Base64UrlUnpadded, Encoding};
use limpet_link::files::{create_private_dir, write_private};
use limpet_link::random;
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::{Chain, Floor, Id, Requester, SigningKey, Trust, native};

use crate::ssh::codec::encode;

const KEY: &str = "key";
const KEY_PREFIX: &str = "limpet-ssh-secret-1 ";
const FLOOR: &str = "floor";
/// The descriptors, so that a revocation can be signed without the plane.
const CHAIN: &str = "chain";
const SSH_KEY: &str = "id_ed25519";
const NO_OPENSSH: &str = "cannot run ssh-keygen: install the OpenSSH client";

pub struct Home {
    pub directory: PathBuf,
    pub key: SigningKey,
}

/// An OpenSSH key, and the proof that this member holds it.
pub struct Identity {
    /// Absolute, or relative to the home.
    pub path: PathBuf,
    pub key: Id,
    pub proof: String,
}

impl Home {
    /// Makes a key unless there is one.
    pub fn create(directory: &Path) -> Result<Self> {
        create_private_dir(directory).with_context(|| directory.display().to_string())?;
        let _lock = lock(directory)?;
        if !directory.join(KEY).exists() {
            replace(directory, KEY, format!("{KEY_PREFIX}{}\n", Id(random())).as_bytes())?;
        }
        Self::open(directory)
    }

    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(KEY);
        let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("there is no key in {}: run `limpet ssh join NETWORK`", directory.display()),
            _ => anyhow!("{}: {error}", path.display()),
        })?;
        let seed = text.trim().strip_prefix(KEY_PREFIX).and_then(|seed| seed.parse::<Id>().ok());
        let seed =
            seed.with_context(|| format!("{} is not a member's key: restore it from a backup", path.display()))?;
        Ok(Self { directory: directory.into(), key: SigningKey::from_bytes(&seed.0) })
    }

    pub fn id(&self) -> Id {
        Id::of(&self.key)
    }

    pub fn has_joined(&self) -> bool {
        self.directory.join(FLOOR).exists()
    }

    /// Only [`Home::pin`] makes a floor.
    pub fn floor(&self) -> Result<Floor> {
        let store = fs::read(self.directory.join(FLOOR)).ok().and_then(|bytes| Requester::decode(&bytes).ok());
        let missing = || format!("no network is pinned in {}: run `limpet ssh join NETWORK`", self.directory.display());
        Ok(store.with_context(missing)?.floor)
    }

    pub fn pin(&self, floor: Floor, chain: &[u8]) -> Result<()> {
        replace(&self.directory, CHAIN, chain)?;
        self.save(floor)
    }

    /// Stores a floor unless another process has stored a later one.
    pub fn raise(&self, floor: &Floor, chain: &[u8]) -> Result<()> {
        let _lock = lock(&self.directory)?;
        let (stored, rank) = (self.floor()?, |floor: &Floor| floor.point.map(|point| (point.epoch, point.height)));
        if rank(floor) <= rank(&stored) {
            Ok(())
        } else if floor.trust == stored.trust {
            self.save(floor.clone())
        } else {
            self.pin(floor.clone(), chain)
        }
    }

    /// The newest descriptor that this member has seen.
    pub fn trust(&self) -> Result<Trust> {
        let floor = self.floor()?;
        Ok(Chain(&fs::read(self.directory.join(CHAIN))?).follow(&floor.trust)?)
    }

    /// The given OpenSSH key, or else one that is made once for this member: each key takes a reservation for good.
    pub fn identity(&self, given: Option<&Path>, network: &Id) -> Result<Identity> {
        let path = given.map_or(Ok(SSH_KEY.into()), std::path::absolute)?;
        let (file, _lock) = (self.directory.join(&path), lock(&self.directory)?);
        if given.is_none() && !file.exists() {
            let made = Command::new("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-C", "limpet", "-f"])
                .arg(&file)
                .status();
            ensure!(made.context(NO_OPENSSH)?.success(), "ssh-keygen could not make {}", file.display());
        }
        let public =
            if file.extension() == Some("pub".as_ref()) { file.clone() } else { file.with_added_extension("pub") };
        let line = fs::read_to_string(&public).with_context(|| format!("cannot read {}", public.display()))?;
        let key =
            line.split_whitespace().nth(1).and_then(|text| native::parse_public_key(&Base64::decode_vec(text).ok()?));
        let key = key.with_context(|| {
            format!("{} is not an Ed25519 key: make one with `ssh-keygen -t ed25519`", public.display())
        })?;

        // A proof binds no session, so keeping it saves asking for a passphrase twice.
        let name = format!("proof-{key:.16}");
        let is_valid = |proof: &String| native::verify_proof(proof, network, &self.id(), &key).is_some();
        if let Some(proof) = fs::read_to_string(self.directory.join(&name)).ok().filter(is_valid) {
            return Ok(Identity { path, key, proof });
        }
        let proof = sign_with_openssh(&file, &native::proof_message(network, &self.id(), &key))?;
        ensure!(is_valid(&proof), "{} does not belong to the private key beside it", public.display());
        replace(&self.directory, &name, proof.as_bytes())?;
        Ok(Identity { path, key, proof })
    }

    /// Writes a `known_hosts` file with one line, and returns its name.
    pub fn known_hosts(&self, service: &Id, line: &str) -> Result<String> {
        let (name, _lock) = (format!("known_hosts-{service:.16}"), lock(&self.directory)?);
        if fs::read_to_string(self.directory.join(&name)).ok().as_deref() != Some(line) {
            replace(&self.directory, &name, line.as_bytes())?;
        }
        Ok(name)
    }

    fn save(&self, floor: Floor) -> Result<()> {
        replace(
            &self.directory,
            FLOOR,
            &encode(&Requester { floor: floor.clone(), ..Requester::new(floor.trust, &self.id()) })?,
        )
    }
}

/// A detached SSHSIG object in unpadded base64url.
fn sign_with_openssh(key: &Path, message: &[u8]) -> Result<String> {
    let mut command = Command::new("ssh-keygen");
    command.args(["-q", "-Y", "sign", "-n", native::NAMESPACE, "-f"]).arg(key);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context(NO_OPENSSH)?;
    let written = child.stdin.take().map(|mut input| input.write_all(message));
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success() && matches!(written, Some(Ok(()))),
        "ssh-keygen could not sign with {}",
        key.display()
    );
    let body: String = String::from_utf8(output.stdout)?.lines().filter(|line| !line.starts_with('-')).collect();
    Ok(Base64UrlUnpadded::encode_string(
        &Base64::decode_vec(&body).map_err(|_| anyhow!("ssh-keygen wrote no signature"))?,
    ))
}

fn lock(directory: &Path) -> Result<File> {
    let file = File::open(directory)?;
    file.lock()?;
    Ok(file)
}

fn replace(directory: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let path = directory.join(name);
    write_private(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
