//! What the board's administrator does, all of it without the network: consent, withdraw, fence and look.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64ct::{Base64UrlUnpadded, Encoding};
use limpet_link::random;
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::{Effect, Id, Label, MAX_REQUEST, MAXIMUM_SECONDS, Offer, SigningKey};
use ring::digest;

use super::store::{self, Service};
use super::{NO_NAMESPACES, Result};
use crate::Context;
use crate::cli::{Arguments, Failure, say};

const MAX_COMMAND_BYTES: u64 = 32 << 20;
const SERVERS: [&str; 3] = ["/usr/sbin/sshd", "/usr/bin/sshd", "/usr/sbin/dropbear"];

/// The options of `consent`.
pub struct Terms {
    network: Id,
    operator: Id,
    command: String,
    server: Option<String>,
    purpose: String,
    maximum_seconds: u64,
    pty: bool,
    auto_accept: bool,
}

impl Terms {
    pub fn parse(parser: lexopt::Parser) -> crate::Result<Self, Failure> {
        let valued = ["network", "operator", "command", "server", "purpose", "max-seconds"];
        let given = Arguments::read(parser, &["pty", "auto-accept"], &valued, 0)?;
        let text = |option| given.get(option).unwrap_or_default();
        let (command, server, purpose) =
            (text("command"), given.get("server"), given.get("purpose").unwrap_or("maintenance".into()));
        let (pty, auto_accept) = (given.has("pty"), given.has("auto-accept"));
        let usage = |rule: &str| Failure::Usage(rule.into());
        let network = text("network")
            .parse()
            .map_err(|_| usage("--network is the network's fingerprint: 64 hexadecimal digits"))?;
        let operator = text("operator")
            .parse()
            .ok()
            .filter(Id::is_key)
            .ok_or(usage("--operator is the key that `limpet ssh key` prints"))?;
        let maximum_seconds = given.get("max-seconds").map_or(MAXIMUM_SECONDS, |text| text.parse().unwrap_or(0));
        // The name reaches a shell and the server's configuration.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte);
        if !command.starts_with('/') || command.len() > 128 || !command.bytes().all(is_plain) {
            Err(usage("--command is one absolute path of letters, digits and ._-+ (put arguments in a script)"))
        } else if !(1..=MAXIMUM_SECONDS).contains(&maximum_seconds) {
            Err(usage("--max-seconds is 1 to 300"))
        } else if !Label(&purpose).is_valid() {
            Err(usage("--purpose is 1 to 128 bytes, without control characters"))
        } else {
            Ok(Self { network, operator, command, server, purpose, maximum_seconds, pty, auto_accept })
        }
    }
}

pub fn consent(terms: &Terms) -> Result {
    let Terms { network, operator, ref command, ref server, ref purpose, maximum_seconds, pty, auto_accept } = *terms;
    let mut servers =
        server.as_deref().into_iter().chain(SERVERS).take(if server.is_some() { 1 } else { SERVERS.len() });
    let server = servers.find(|path| path.starts_with('/') && Path::new(path).is_file());
    let server =
        server.ok_or("no SSH server found: install OpenSSH's or Dropbear, or give its full path with --server")?;
    if !Path::new("/proc/self/ns/pid").exists() {
        return Err(NO_NAMESPACES.into());
    }
    if Path::new(store::CONSENT).exists() {
        return Err("this board has consented already: see `limpet-agent ssh status`, or `withdraw` first".into());
    }
    let _lock = store::lock()?;
    let (key, host_key) = (SigningKey::from_bytes(&random()), SigningKey::from_bytes(&random()));
    let offer = Offer {
        network,
        operator,
        service: Id::of(&key),
        host_key: Id::of(&host_key),
        command: Label(command),
        command_sha256: copy_command(open_command(command)?, &mut std::io::sink())?,
        purpose: Label(purpose),
        maximum_seconds,
        pty,
        auto_accept,
    };
    let consent = offer.encode(&mut [0; MAX_REQUEST / 8])?.to_vec();
    Service { consent, key, server: server.into() }.create(&host_key)?;
    status()
}

pub fn status() -> Result {
    let service = Service::load()?;
    let (offer, requester) = (service.offer()?, store::load_requester()?);
    let state = match requester.effect {
        Effect::Complete => "ready",
        Effect::Claimed if store::is_locked() => "in a session",
        Effect::Claimed => "stopped during a session: needs a fence",
    };
    say(&format!(
        "service  {}\ncommand  {}\nsha256   {}\nserver   {}\nstate    {state}\n\n\
         The operator registers it with:\n  limpet ssh register NODE {}{}",
        offer.service,
        offer.command.0,
        offer.command_sha256,
        service.server,
        Offer::PREFIX,
        Base64UrlUnpadded::encode_string(&service.consent),
    ));
    Ok(())
}

/// A rename needs no free flash. A running supervisor notices within a quarter of a second.
pub fn withdraw() -> Result {
    Service::load()?;
    fs::rename(store::CONSENT, store::WITHDRAWN)
        .and_then(|()| File::open(".")?.sync_all())
        .context("cannot withdraw")?;
    say("Withdrawn. No session can start or continue on this board.");
    Ok(())
}

pub fn fence() -> Result {
    let _lock = store::lock()?;
    let mut requester = store::load_requester()?;
    requester.open_generation(Id(random()));
    store::save_requester(&requester)?;
    say("Fenced. New sessions can start.");
    Ok(())
}

pub fn open_command(path: &str) -> Result<File> {
    let metadata = fs::metadata(path).context(path)?;
    if !metadata.is_file() || metadata.len() > MAX_COMMAND_BYTES || metadata.permissions().mode() & 0o111 == 0 {
        return Err([path, " is not an executable file of at most 32 MiB"].concat().into());
    }
    Ok(File::open(path).context(path)?)
}

/// Returns the SHA-256 of exactly the bytes that it copied.
pub fn copy_command(from: File, to: &mut dyn Write) -> Result<Id> {
    let mut from = from.take(MAX_COMMAND_BYTES);
    let (mut hash, mut chunk) = (digest::Context::new(&digest::SHA256), [0; 16 << 10]);
    while let length @ 1.. = from.read(&mut chunk).context("the command")? {
        hash.update(&chunk[..length]);
        to.write_all(&chunk[..length]).context("the command's copy")?;
    }
    let mut id = Id([0; 32]);
    id.0.copy_from_slice(hash.finish().as_ref());
    Ok(id)
}
