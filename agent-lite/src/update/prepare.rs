//! Everything that can refuse an update while the old agent still runs.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process;
use std::time::Duration;

use base64ct::{Base64, Encoding};
use limpet_link::http::{self, Method};
use limpet_link::{Dialer, Endpoint};
use limpet_wire::command::Command;
use limpet_wire::release::{MAX_BINARY, Manifest, error};
use ring::digest::{Context as Hash, SHA256};

use super::guard::hand_over;
use super::{guard_pid, install, publisher, record, staging, stamp};
use crate::agent::{Agent, Link};
use crate::commands::Outcome;
use crate::home::Home;
use crate::{Context, Result, child, log, service};

/// The plane waits five minutes for the answer.
const DOWNLOAD_LIMIT: Duration = Duration::from_secs(270);
const DOWNLOADS: &str = "/api/downloads/";
const UNDER_WAY: &str = "an update is under way";

struct Offer {
    version: String,
    url: String,
    sha256: String,
    manifest: String,
    signature: String,
}

/// The protocol's words for the plane, and the cause for the log.
struct Refusal(&'static str, String);

fn no_download(cause: String) -> Refusal {
    Refusal(error::DOWNLOAD, cause)
}

thread_local! {
    static BUSY: Cell<bool> = const { Cell::new(false) };
}

/// The `update` command. It stages the new binary, and has the agent become its guard once it has answered.
pub async fn command(agent: &Agent, link: &Link, command: Command<'_>) -> Outcome {
    let Command::Update { version, url, sha256, manifest, signature, .. } = command else { return Ok(None) };
    let [version, url, sha256, manifest, signature] =
        [version, url, sha256, manifest.unwrap_or_default(), signature.unwrap_or_default()]
            .map(|text| text.to_string());
    let offer = Offer { version, url, sha256, manifest, signature };
    let (home, config) = (&agent.home, agent.config());
    let plane = config.route.endpoint(&link.url)?;
    if guard_pid().is_some() || BUSY.replace(true) {
        return Err(UNDER_WAY.into());
    }
    if let Err(Refusal(words, cause)) = stage(home, &config.route.dialer(&plane), &plane, &offer).await {
        log::warn(&format!("update to {} refused: {words}: {cause}", offer.version));
        let _ = fs::remove_dir_all(staging(home));
        BUSY.set(false);
        return Err(words.into());
    }
    agent.stop("restart", move || hand_over(&offer.version, config.profile));
    Ok(None)
}

async fn stage(home: &Home, dialer: &Dialer, plane: &Endpoint, offer: &Offer) -> Result<(), Refusal> {
    let refusal = |words, cause: &str| Refusal(words, cause.into());
    if !service::is_supervised() {
        return Err(refusal(error::NOT_SUPERVISED, "run `limpet-agent service install`"));
    }
    let binary = install::installed().ok_or_else(|| refusal(error::NOT_COMPILED, "the agent's own file is gone"))?;

    // Before the download, so that a metered link pays only for what the publisher signed.
    let unpinned = "no publisher key is pinned; run `limpet-agent update pin KEY`";
    let publisher = publisher(home).ok_or_else(|| refusal(error::SIGNATURE, unpinned))?;
    let manifest = Base64::decode_vec(&offer.manifest).unwrap_or_default();
    let manifest = Manifest::verified(str::from_utf8(&manifest).unwrap_or_default(), &offer.signature, &publisher)
        .ok_or_else(|| Refusal(error::SIGNATURE, format!("this board trusts {publisher}")))?;
    manifest
        .admits(stamp(), &offer.version, &offer.sha256)
        .map_err(|words| Refusal(words, format!("this is {} for {}", stamp().version, stamp().target)))?;

    log::info(&format!("update to {}: downloading", offer.version));
    let stage = staging(home);
    let candidate = stage.join(install::CANDIDATE);
    limpet_link::files::create_private_dir(&stage).context(stage.display()).map_err(no_download)?;
    let download = limpet_link::timeout(DOWNLOAD_LIMIT, download(dialer, plane, &offer.url, &candidate)).await;
    if download.unwrap_or_else(|| Err("it took too long".into())).map_err(no_download)? != offer.sha256 {
        return Err(refusal(error::DIGEST, "the download is not the file that was signed"));
    }

    let answer = child::output(process::Command::new(&candidate).arg("version"), 10).await;
    let printed = answer.map_or_else(|error| error.to_string(), |answer| answer.stdout);
    if !install::names_version(&printed, &offer.version) {
        return Err(Refusal(error::VERSION, format!("`version` gave \"{printed}\"")));
    }
    install::fit(home, &candidate, &binary).await.map_err(no_download)?;
    record(home, &offer.version, None).map_err(no_download)
}

/// Fetches from this board's own plane, whatever host the URL names. Returns the SHA-256 in hex.
async fn download(dialer: &Dialer, plane: &Endpoint, url: &str, to: &Path) -> Result<String> {
    let path = &url[url.find(DOWNLOADS).ok_or("the URL is not one of a plane's downloads")?..];
    let mut file = File::options().write(true).create_new(true).mode(0o700).open(to).context(to.display())?;
    // Half of what is free, so that a plane cannot fill the board's RAM.
    let mut room = MAX_BINARY.min(install::free_bytes(to) / 2);
    let mut conn = dialer.connect(plane).await.context("cannot reach the plane")?;
    let request = http::request(Method::GET, plane, path);
    let mut reply = http::send(&mut *conn, request, None).await.context("cannot ask the plane")?;
    if !reply.head.status().is_success() {
        return Err(format!("the plane answered {}", reply.head.status().as_u16()));
    }
    let (mut hash, mut buffer) = (Hash::new(&SHA256), vec![0; 16 << 10]);
    while let length @ 1.. = reply.read(&mut buffer).await.context("the download broke off")? {
        room = room.checked_sub(length as u64).ok_or_else(|| format!("too little room for {}", to.display()))?;
        hash.update(&buffer[..length]);
        file.write_all(&buffer[..length]).context(to.display())?;
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
