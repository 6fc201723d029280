//! The publisher's side of a release: its key, and the signed files that go beside the agents in a folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use limpet_link::{files, random};
use limpet_wire::PROTOCOL_VERSION;
use limpet_wire::gate::MIN_NODE_VERSION;
use limpet_wire::release::{ASSET_PREFIX, COMPONENT, PublisherKey, PublisherSecret, Stamp};
use serde_json::json;

use super::files::sha256;
use super::releases::Signed;

pub const MANIFEST: &str = "release-manifest.json";
const SIGNATURE: &str = "release-manifest.json.sig";
const PUBLISHER: &str = "publisher.pub";

pub fn agent_path(folder: &Path, target: &str) -> PathBuf {
    folder.join(target).join("limpet-agent")
}

/// Writes the secret key, and its public half beside it. An existing key is never replaced.
pub fn keygen(path: &Path) -> Result<PublisherKey> {
    ensure!(!path.exists(), "{} exists, and boards may trust it; name another file with --key", path.display());
    let public = path.with_added_extension("pub");
    let secret = PublisherSecret::new(random(), &random());
    let write = || {
        path.parent().map_or(Ok(()), files::create_private_dir)?;
        files::write_private(path, secret.to_string().as_bytes())?;
        fs::write(&public, public_file(&secret.public()))
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(secret.public())
}

fn public_file(key: &PublisherKey) -> String {
    format!("untrusted comment: Limpet publisher key\n{key}\n")
}

/// Writes the manifest of every `TARGET/limpet-agent` in the folder. Returns its version and its text.
pub fn write_manifest(folder: &Path, commit: &str) -> Result<(String, String)> {
    let nothing = || format!("{} holds no TARGET/limpet-agent; run `make dist`, and name its dist/", folder.display());
    let (mut version, mut assets) = (None, BTreeMap::new());
    for entry in fs::read_dir(folder).with_context(nothing)? {
        let target = entry?.file_name().to_string_lossy().into_owned();
        let path = agent_path(folder, &target);
        if !path.exists() {
            continue;
        }
        let (binary, path) = (read(&path, fs::read)?, path.display());
        let stamp = Stamp::find(&binary).with_context(|| format!("{path} is not an agent; run `make dist` again"))?;
        ensure!(stamp.target == target, "{path} was built for {}; move it to a folder of that name", stamp.target);
        let first = version.get_or_insert_with(|| stamp.version.to_owned());
        ensure!(first == stamp.version, "{path} is {}, but another is {first}; run `make dist` again", stamp.version);
        assets.insert(format!("{ASSET_PREFIX}{target}"), sha256(&binary));
    }
    let version = version.with_context(nothing)?;
    let manifest = json!({
        "component": COMPONENT,
        "version": version,
        "nodeProtocol": PROTOCOL_VERSION,
        "minNodeVersion": MIN_NODE_VERSION,
        "commit": commit,
        "assets": assets,
    });
    let manifest = format!("{manifest:#}\n");
    write(folder, MANIFEST, &manifest)?;
    Ok((version, manifest))
}

/// Returns the version.
pub fn sign(folder: &Path, key: &Path, commit: &str) -> Result<String> {
    if !key.exists() {
        bail!("there is no publisher key at {}; run `limpet release keygen`, or name one with --key", key.display());
    }
    let secret = PublisherSecret::parse(&read(key, fs::read_to_string)?).with_context(|| {
        let remedy = "for a key with a password, run `limpet release manifest` and sign with minisign";
        format!("{} is not a minisign secret key without a password; {remedy}", key.display())
    })?;
    let (version, manifest) = write_manifest(folder, commit)?;
    let mut signature = String::new();
    secret.sign(manifest.as_bytes(), &format!("limpet-agent {version}"), &mut signature)?;
    write(folder, SIGNATURE, &signature)?;
    write(folder, PUBLISHER, &public_file(&secret.public()))?;
    Ok(version)
}

pub fn read_signed(folder: &Path) -> Result<Signed> {
    let text = |name| {
        read(&folder.join(name), fs::read_to_string).map_err(|error| anyhow!("{error:#}; run `limpet release sign`"))
    };
    Ok(Signed { manifest: text(MANIFEST)?, signature: text(SIGNATURE)?, publisher: text(PUBLISHER)? })
}

pub fn read<T>(path: &Path, how: fn(PathBuf) -> std::io::Result<T>) -> Result<T> {
    how(path.into()).with_context(|| format!("cannot read {}", path.display()))
}

fn write(folder: &Path, name: &str, text: &str) -> Result<()> {
    fs::write(folder.join(name), text).with_context(|| format!("cannot write {name} in {}", folder.display()))
}
