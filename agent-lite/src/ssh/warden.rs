//! The process just outside a session's PID namespace. It starts the supervisor and outlives it, so it alone can
//! record that the session is over, and say why.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64ct::{Base64UrlUnpadded, Encoding};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::message::{Notice, Request};
use limpet_wire::ssh::{Effect, Floor, Id, MAX_REQUEST};
use rustix::thread::UnshareFlags;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::channel::Channel;
use super::store::{self, Service};
use super::supervisor::{STARTUP_MS, report};
use super::{NO_NAMESPACES, Result, boot_time, jail, timer};
use crate::child::myself;
use crate::{Context, sys};

/// How long after its deadline a supervisor is killed from outside. Only one that was stopped needs it.
const GRACE_MS: u64 = 150;

/// Serves one request from the plane. Standard input is the channel to the plane; standard output carries SSH.
pub fn run(request: &str, has_directory: bool) -> Result {
    let mut plane = Channel::new(&std::io::stdin())?;
    let ending = match request.split_once(' ').unwrap_or((request, "")) {
        _ if !has_directory => Err(store::NO_CONSENT.into()),
        ("lease", session) => lease(session),
        ("fence", signed) => fence(signed, &mut plane),
        _ => Err("this agent does not know that SSH request: update it".into()),
    };
    let reason = ending.as_deref().unwrap_or_else(|reason| &reason.0);
    plane.request(&Request::Notice(Notice::Ended { clean: ending.is_ok(), reason }))
}

fn lease(session_text: &str) -> Result<String> {
    let session: Id = session_text.parse()?;
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        signal_hook::flag::register(signal, stop.clone()).context("signal")?;
    }
    Service::load()?;
    let _lock = store::lock()?;
    store::load_requester()?.may_perform(&session)?;

    let privileged = jail::is_privileged();
    if !privileged {
        jail::become_user(0)?;
    }
    sys::unshare(UnshareFlags::NEWPID).context(NO_NAMESPACES)?;
    let (ours, theirs) = UnixStream::pair().context("socketpair")?;
    let mut reports = Channel::new(&ours)?;
    let mut supervisor = myself("ssh")
        .args(["supervisor", session_text])
        .stdin(Stdio::inherit())
        .stdout(Stdio::inherit())
        .stderr(OwnedFd::from(theirs))
        .spawn()
        .context("the supervisor")?;

    let (mut deadline, mut floor, mut ending, mut out_of_time) = (boot_time() + STARTUP_MS, None, None, false);
    while let Ok(message) = reports.receive(50) {
        match message.as_deref().and_then(<[u8]>::split_first) {
            Some((&tag @ (report::RENEWED | report::LAST_RENEWAL), rest)) => {
                let (until, encoded) = rest.split_first_chunk().unwrap_or((&[0; 8], &[]));
                (deadline, floor) = (u64::from_be_bytes(*until), Floor::decode(encoded).ok());
                out_of_time = tag == report::LAST_RENEWAL;
            }
            Some((&tag, text)) => {
                let text = String::from_utf8_lossy(text).into_owned();
                ending = Some(if tag == report::FINISHED { Ok(text) } else { Err(text.into()) });
            }
            None => {}
        }
        if stop.load(Ordering::Relaxed) || boot_time() > deadline + GRACE_MS {
            let _ = supervisor.kill();
            break;
        }
    }
    // The kernel reports the end of a namespace's first process only once all the others are gone.
    let status = supervisor.wait().context("wait")?;

    let mut requester = store::load_requester()?;
    if requester.effect == Effect::Claimed {
        requester.floor = floor.unwrap_or(requester.floor);
        requester.complete(&session);
        store::save_requester(&requester)?;
    }
    ending.unwrap_or_else(|| {
        Err(match status.code() {
            Some(timer::EXPIRED) if out_of_time => "the session's time is up",
            Some(timer::EXPIRED) => "the lease ran out: no quorum of voters renewed it in time",
            _ => "the supervisor was stopped on the board",
        }
        .into())
    })
}

/// Applies the operator's fence, if there is one, and tells the plane which would fit next.
fn fence(signed: &str, plane: &mut Channel) -> Result<String> {
    let service = Service::load()?;
    let offer = service.offer()?;
    let _lock = store::lock()?;
    let mut requester = store::load_requester()?;
    if !signed.is_empty() {
        requester.fence(&Base64UrlUnpadded::decode_vec(signed).unwrap_or_default(), offer.service, &offer.operator)?;
        store::save_requester(&requester)?;
    }
    let mut buffer = [0; MAX_REQUEST / 16];
    let fence = requester.expected_fence(offer.service).encode(&mut buffer)?;
    plane.request(&Request::Notice(Notice::Store { fence, unresolved: requester.effect == Effect::Claimed }))?;
    Ok(String::new())
}
