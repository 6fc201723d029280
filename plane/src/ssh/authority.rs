//! `limpet authority`: a voter as a process. It dials the plane, and takes revocations on a local socket.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Subcommand;
use limpet_link::files::{create_private_dir, write_private};
use limpet_link::{Dialer, Endpoint, Security, http, random};
use limpet_wire::enroll::Fingerprint;
use limpet_wire::kx::Key;
use limpet_wire::ssh::{Id, MAX_REQUEST};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::io::{AsyncReadExt, AsyncWriteExt};
use smol::net::unix::UnixListener;

use super::codec::{REVOCATION_PREFIX, from_token, within};
use super::protocol::{LARGE, VOTER_PATH};
use super::socket::Socket;
use super::voter::Voter;
use crate::cli::Globals;
use crate::cli::output::{self, say};
use crate::runtime::log;

const SETTINGS: &str = "voter.json";
const SOCKET: &str = "voter.sock";
/// The plane asks for a status every few seconds.
const SILENCE: Duration = Duration::from_secs(20);
const LOCAL_WAIT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum AuthorityCommand {
    /// Make a voter's key and store, and print the key
    Init,
    /// Run the voter
    Run {
        /// The plane's address, as `limpet ssh status` prints it; remembered
        #[arg(long)]
        plane: Option<String>,
        /// The network's fingerprint, from its root; remembered
        #[arg(long)]
        network: Option<Id>,
    },
    /// Show the voter's key and how much of the log it has
    Status,
    /// Hand this voter a revocation that the plane has not logged
    Revoke {
        /// The text that `limpet ssh revoke` printed
        revocation: String,
    },
}

#[derive(Serialize, Deserialize)]
struct Settings {
    format: u32,
    plane: String,
    network: String,
}

/// The answer on the local socket.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    key: String,
    epoch: Option<u64>,
    height: Option<u64>,
    held_revocations: u64,
}

impl AuthorityCommand {
    pub async fn run(self, globals: &Globals) -> Result<()> {
        let directory = &globals.data_dir();
        match self {
            Self::Init if globals.json => output::json(&serde_json::json!({ "key": init(directory)?.to_string() }))?,
            Self::Init => say(init(directory)?),
            Self::Run { plane, network } => run(directory, plane, network).await?,
            Self::Status if globals.json => output::json(&tell(directory, &[])?)?,
            Self::Status => {
                let Condition { key, epoch, height, held_revocations } = tell(directory, &[])?;
                let log = epoch.zip(height).map_or("none yet".into(), |(e, h)| format!("epoch {e}, height {h}"));
                say(format_args!("key   {key}\nlog   {log}\nheld  {held_revocations} revocations that the log lacks"));
            }
            Self::Revoke { revocation } => {
                let signed = from_token(REVOCATION_PREFIX, &revocation)?;
                ensure!((1..MAX_REQUEST).contains(&signed.len()), "that is not a revocation: copy all of it again");
                tell(directory, &signed)?;
                say("This voter now heeds the revocation. It is certain once three voters do.");
            }
        }
        Ok(())
    }
}

/// Makes a voter unless there is one, and returns its key.
pub fn init(directory: &Path) -> Result<Id> {
    create_private_dir(directory).with_context(|| directory.display().to_string())?;
    Ok(Voter::open(directory, true)?.id())
}

async fn run(directory: &Path, plane: Option<String>, network: Option<Id>) -> Result<()> {
    let voter = RefCell::new(Voter::open(directory, false)?);
    let path = directory.join(SETTINGS);
    let stored = fs::read(&path).ok().and_then(|json| serde_json::from_slice::<Settings>(&json).ok());
    let (stored_plane, stored_network) = stored.map(|stored| (stored.plane, stored.network)).unzip();
    let (Some(plane), Some(network)) =
        (plane.or(stored_plane), network.or(stored_network.and_then(|text| text.parse().ok())))
    else {
        bail!("the first run needs --plane and --network, as `limpet ssh network create` printed them");
    };
    let (endpoint, dialer) = parse_plane(&plane)?;
    if let Some(log) = &voter.borrow().replica.log {
        let chain = limpet_wire::ssh::Chain(&log.chain);
        chain.follow(&network).context("this voter belongs to another network: make a new one in another directory")?;
    }
    write_private(&path, &serde_json::to_vec(&Settings { format: 1, plane, network: network.to_string() })?)?;

    let (_open, socket) = socket_path(directory)?;
    let _left_by_a_crash = fs::remove_file(&socket);
    let listener = UnixListener::bind(socket).context("cannot make the voter's socket")?;
    let dial = async {
        let mut last = String::new();
        loop {
            let Err(error) = attend(&voter, &endpoint, &dialer, &network, &mut last).await;
            if std::mem::replace(&mut last, format!("{error:#}")) != last {
                log(format_args!("{last}; trying again"));
            }
            Timer::after(Duration::from_millis(300 + 4 * u64::from(random::<1>()[0]))).await;
        }
    };
    smol::future::or(dial, listen(&voter, listener)).await
}

/// `URL`, or `URL,FINGERPRINT` for a plane with a certificate of its own.
fn parse_plane(text: &str) -> Result<(Endpoint, Dialer)> {
    let (url, pin) = text.trim().split_once(',').map_or((text, None), |(url, pin)| (url, Key::parse(pin)));
    let endpoint = Endpoint::parse(url).map_err(|error| anyhow!(error))?;
    ensure!(
        pin.is_some() || endpoint.security != Security::Pinned,
        "--plane is cut off: copy it from `limpet ssh status`"
    );
    let dialer = Dialer { pin: pin.map(Fingerprint), proxy: Dialer::proxy_from_env(&endpoint), trust_clock: true };
    Ok((endpoint, dialer))
}

/// Answers one connection's messages in order, until it fails.
async fn attend(
    voter: &RefCell<Voter>,
    endpoint: &Endpoint,
    dialer: &Dialer,
    network: &Id,
    last_error: &mut String,
) -> Result<std::convert::Infallible> {
    let request = http::request(http::Method::GET, endpoint, VOTER_PATH);
    let mut plane =
        Socket::from(limpet_link::socket::Socket::upgrade(dialer.connect(endpoint).await?, request).await?.inner);
    let mut heard = 0u64;
    loop {
        let message = within(SILENCE, plane.incoming.next(LARGE)).await.context("the plane")?;
        let replies = voter.borrow_mut().answer(postcard::from_bytes(&message)?, network)?;
        within(SILENCE, plane.outgoing.send_framed(&replies)).await.context("the plane")?;
        // By its third message the plane has seated this voter, and sent any network that it must check.
        heard += 1;
        if heard == 3 {
            last_error.clear();
            log(format_args!("connected to {endpoint}"));
        }
    }
}

/// Each client sends a signed revocation or nothing, and gets the voter's condition or an error.
async fn listen(voter: &RefCell<Voter>, listener: UnixListener) -> Result<()> {
    loop {
        let (mut client, _) = listener.accept().await?;
        let serve = async {
            let mut signed = Vec::new();
            (&mut client).take(MAX_REQUEST as u64).read_to_end(&mut signed).await?;
            let answer = apply(&mut voter.borrow_mut(), &signed).map_err(|error| format!("{error:#}"));
            Ok(client.write_all(&serde_json::to_vec(&answer)?).await?)
        };
        let _ = within(LOCAL_WAIT, serve).await;
    }
}

/// Asks the running voter, or else its store.
fn tell(directory: &Path, signed: &[u8]) -> Result<Condition> {
    let Some(mut running) = socket_path(directory).ok().and_then(|(_open, path)| UnixStream::connect(path).ok()) else {
        return apply(&mut Voter::open(directory, false)?, signed);
    };
    running.set_read_timeout(Some(4 * LOCAL_WAIT))?;
    running.write_all(signed)?;
    running.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    running.read_to_end(&mut answer).context("the voter does not answer")?;
    serde_json::from_slice::<Result<Condition, String>>(&answer)?.map_err(|error| anyhow!(error))
}

fn apply(voter: &mut Voter, signed: &[u8]) -> Result<Condition> {
    if !signed.is_empty() {
        voter.hold(signed)?;
    }
    let status = voter.status();
    let (epoch, height) = status.position.unzip();
    Ok(Condition { key: voter.id().to_string(), epoch, height, held_revocations: status.held })
}

/// A path short enough for a socket, however deep the directory. It is valid while the file is open.
fn socket_path(directory: &Path) -> Result<(File, PathBuf)> {
    let open = File::open(directory)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", open.as_raw_fd()).into();
    Ok((open, path))
}
