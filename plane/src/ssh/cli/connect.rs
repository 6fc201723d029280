//! Requesting a session, and running the member's own OpenSSH over it.

use std::io::IsTerminal;
use std::net::{Ipv4Addr, Shutdown};
use std::path::Path;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::maybe_done;
use limpet_link::{printable, random};
use limpet_wire::ssh::message::Notice;
use limpet_wire::ssh::{ACCOUNT, Command, Error, Id, Refusal, Session, kind};
use smol::Timer;
use smol::future::{or, pending, zip};
use smol::io::{AsyncReadExt, AsyncWriteExt};
use smol::net::{TcpListener, TcpStream};

use super::govern::is_called;
use super::home::Identity;
use super::member::{Member, Permitted, parse};
use crate::cli::output::warn;
use crate::runtime::Signals;
use crate::ssh::codec::{openssh_key, within};
use crate::ssh::overview::describe;
use crate::ssh::protocol::{Ask, SMALL, Tell};
use crate::ssh::socket::{Incoming, Socket};

/// A board ends a session this long before its expiry, since signed time may be wrong by nearly that much.
const ENDS_EARLY_MS: u64 = 1500;
/// Signed time may step back by a little between two commands.
const SLACK_MS: u64 = 200;
const WARNING: Duration = Duration::from_secs(30);
/// How long to wait for the reason, once OpenSSH has failed.
const LAST_WORD: Duration = Duration::from_secs(3);
/// OpenSSH's status when the connection fails.
const SSH_FAILED: i32 = 255;

/// A service as the voters vouch for it.
pub struct Destination {
    service: Id,
    found: Permitted,
}

/// A requested session.
pub struct Ticket {
    pub id: Id,
    ends: Instant,
}

impl Destination {
    /// The plane says which service has this name, and the operator's signed consent must agree.
    pub async fn find(member: &mut Member, name: &str) -> Result<Self> {
        let name = name.trim();
        let service = match name.parse() {
            Ok(service) => service,
            Err(_) => match parse(&member.ask(&Ask::Find(name)).await?)? {
                Tell::Found(service) => service,
                _ => bail!(Error::Mismatch),
            },
        };
        let found = member.run(Command::ServiceGet { service }).await?;
        let (_, consent) = describe(&found.records, &service).ok_or(Error::Mismatch)?;
        let agrees = name.parse() == Ok(service) || is_called(&consent, name);
        ensure!(
            agrees,
            "the plane offers the service {:?} for that name: if you mean it, use its name",
            consent.name.0
        );
        Ok(Self { service, found })
    }

    pub async fn request(&self, member: &mut Member, identity: &Identity, seconds: Option<u64>) -> Result<Ticket> {
        let (profile, _) = describe(&self.found.records, &self.service).ok_or(Error::Mismatch)?;
        let most = profile.maximum_seconds;
        ensure!(seconds.is_none_or(|seconds| seconds <= most), "this service allows at most {most} seconds");
        let expires = self.found.ends.min(self.found.time + 1000 * seconds.unwrap_or(most) - SLACK_MS);
        let id = Id::session(random(), member.trust.epoch, expires);
        let (service, user_key, purpose) = (self.service, identity.key, profile.purpose);
        let create = Command::GrantCreate { session: id, service, user_key, proof: &identity.proof, purpose, expires };
        Ok(Ticket::new(id, expires, member.run(create).await?.time))
    }

    /// A session that `limpet ssh request` made.
    pub async fn resume(&self, member: &mut Member, identity: &Identity, id: Id) -> Result<Ticket> {
        let found = member.run(Command::GrantGet { session: id }).await?;
        let session: Session = found.records.view().body(kind::SESSION, &id).ok_or(Error::Mismatch)?;
        ensure!(session.service == self.service, "that session is for another service");
        ensure!(session.user_key == identity.key, "that session is for another SSH key: give the same --identity");
        Ok(Ticket::new(id, session.expires, found.time))
    }

    /// Runs the session to its end, and returns OpenSSH's exit status.
    pub async fn connect(&self, member: &mut Member, identity: &Identity, ticket: &Ticket, quiet: bool) -> Result<i32> {
        let (profile, consent) = describe(&self.found.records, &self.service).ok_or(Error::Mismatch)?;
        let host = format!("{:.16} {}\n", self.service, openssh_key(&profile.host_key));
        let known_hosts = member.home.known_hosts(&self.service, &host)?;
        let signals = Signals::to_stop()?;
        let start = async {
            if !consent.auto_accept {
                await_acceptance(member, ticket).await?;
            }
            match parse(&member.ask(&Ask::Open { greeting: &member.greeting(ticket.id)? }).await?)? {
                Tell::Notice(Notice::Started) => Ok(()),
                Tell::Notice(Notice::Ended { reason, .. }) => bail!("the board refused: {}", printable(reason)),
                _ => bail!(Error::Mismatch),
            }
        };
        or(start, interrupted(&signals)).await?;
        if !quiet {
            warn(format_args!("limpet: session {:.12} on {} ends in {}", ticket.id, consent.name.0, ticket.left()));
        }

        // Anyone on this machine could reach the port first, but could do nothing there without the member's SSH key.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut command = openssh(&member.home.directory, &identity.path, &known_hosts, &self.service);
        command.arg(if consent.pty && std::io::stdin().is_terminal() { "-t" } else { "-T" });
        command.args(["-p", &listener.local_addr()?.port().to_string(), "127.0.0.1"]);
        let mut ssh = command.kill_on_drop(true).spawn().context("cannot run ssh: install the OpenSSH client")?;

        let mut relay = pin!(maybe_done(relay(listener, &mut member.plane)));
        let background = async {
            zip(relay.as_mut(), ticket.warn_of_end(quiet)).await;
            pending().await
        };
        let status = or(or(async { Ok(ssh.status().await?) }, interrupted(&signals)), background).await?;
        let status = status.code().unwrap_or(SSH_FAILED);
        if status == SSH_FAILED {
            let ending = within(LAST_WORD, async {
                relay.as_mut().await;
                relay.as_mut().take_output().context("no reason")?
            });
            match ending.await {
                Ok(reason) if reason.is_empty() => {}
                Ok(reason) => warn(format_args!("limpet: the session ended: {reason}")),
                Err(error) => warn(format_args!("limpet: the session ended: the plane: {error:#}")),
            }
        }
        Ok(status)
    }
}

impl Ticket {
    fn new(id: Id, expires: u64, time: u64) -> Self {
        Self {
            id,
            ends: Instant::now() + Duration::from_millis(expires.saturating_sub(time + ENDS_EARLY_MS).min(300_000)),
        }
    }

    pub fn left(&self) -> humantime::FormattedDuration {
        let left = self.ends.saturating_duration_since(Instant::now());
        humantime::format_duration(Duration::from_secs(left.as_secs_f64().round() as u64))
    }

    async fn warn_of_end(&self, quiet: bool) {
        if !quiet && self.ends > Instant::now() + 2 * WARNING {
            Timer::at(self.ends - WARNING).await;
            // The terminal may be raw.
            warn(format_args!("\r\nlimpet: this session ends in {}\r", self.left()));
        }
    }
}

async fn await_acceptance(member: &mut Member, ticket: &Ticket) -> Result<()> {
    let mut announced = false;
    while Instant::now() < ticket.ends {
        let found = member.run(Command::GrantGet { session: ticket.id }).await?;
        match found.records.view().body(kind::SESSION, &ticket.id).ok_or(Error::Mismatch)? {
            Session { revoked: true, .. } => bail!(Refusal::Revoked),
            Session { accepted: true, .. } => return Ok(()),
            _ if std::mem::replace(&mut announced, true) => {}
            _ => warn(format_args!("limpet: waiting for the operator to run: limpet ssh accept {:.12}", ticket.id)),
        }
        Timer::after(Duration::from_millis(400)).await;
    }
    bail!("the operator did not accept the session before its time was up")
}

/// OpenSSH with no configuration but this. It runs in the member's home, so no path needs quoting.
fn openssh(home: &Path, identity: &Path, known_hosts: &str, service: &Id) -> smol::process::Command {
    let mut command = smol::process::Command::new("ssh");
    command.current_dir(home).args(["-F", "/dev/null", "-l", ACCOUNT, "-i"]).arg(identity);
    let options = [
        &format!("UserKnownHostsFile={known_hosts}"),
        &format!("HostKeyAlias={service:.16}"),
        "GlobalKnownHostsFile=/dev/null",
        "StrictHostKeyChecking=yes",
        "CheckHostIP=no",
        "HostKeyAlgorithms=ssh-ed25519",
        // It takes seconds on a router. ML-KEM is fast, and stays on offer.
        "KexAlgorithms=-sntrup*",
        "IdentitiesOnly=yes",
        "PreferredAuthentications=publickey",
        "ServerAliveInterval=3",
        "ServerAliveCountMax=3",
        "ConnectTimeout=20",
        "LogLevel=ERROR",
    ];
    command.args(options.into_iter().flat_map(|option| ["-o", option]));
    command
}

/// Carries OpenSSH's connection to the board, and returns the board's reason for the session's end.
async fn relay(listener: TcpListener, plane: &mut Socket) -> Result<String> {
    let (local, _) = listener.accept().await?;
    drop(listener);
    local.set_nodelay(true)?;
    let upload = async {
        let (mut local, mut chunk) = (local.clone(), vec![0; 32 << 10]);
        loop {
            let length = local.read(&mut chunk).await.unwrap_or(0);
            if plane.outgoing.send(&Ask::Data(&chunk[..length])).await.is_err() || length == 0 {
                return pending().await;
            }
        }
    };
    let ending = or(download(&mut plane.incoming, local.clone()), upload).await;
    let _ = local.shutdown(Shutdown::Write);
    ending
}

async fn download(plane: &mut Incoming, mut local: TcpStream) -> Result<String> {
    loop {
        match parse(&plane.next(SMALL).await?)? {
            // OpenSSH may have gone, and the reason is still wanted.
            Tell::Data(bytes) => _ = local.write_all(bytes).await,
            Tell::Notice(Notice::Ended { reason, .. }) => {
                return Ok(printable(reason.lines().next().unwrap_or_default()));
            }
            _ => bail!(Error::Mismatch),
        }
    }
}

/// Turns Ctrl-C and its kin into an error, so that the session can still be revoked.
async fn interrupted<T>(signals: &Signals) -> Result<T> {
    signals.next().await;
    bail!("interrupted")
}
