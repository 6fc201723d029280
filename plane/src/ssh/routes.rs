//! The plane's SSH routes: an overview, and a WebSocket each for voters and members.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::extract::State;
use axum::response::Response;
use limpet_link::{Security, random};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::{Domain, Envelope};
use limpet_wire::ssh::message::{Greeting, Peer, Reply};
use limpet_wire::ssh::{Error, Id, State as _, kind};
use smol::Timer;
use smol::future::or;
use utoipa_axum::routes;

use super::codec::{frame, within};
use super::desk::Desk;
use super::overview::{Overview, describe, is_withdrawn};
use super::protocol::{Ask, LARGE, SMALL, Tell};
use super::relay;
use super::socket::Socket;
use crate::api::Routes;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiResult, Json, Upgrade};

/// How often a voter is asked for its status, which carries its clock.
const HEARTBEAT: Duration = Duration::from_secs(2);
const VOTER_SILENCE: Duration = Duration::from_secs(10);
const MEMBER_SILENCE: Duration = Duration::from_secs(300);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(ssh_overview)).routes(routes!(ssh_voter)).routes(routes!(ssh_member))
}

/// The SSH network as the plane knows it. Only an admin sees members, grants and every node's services.
#[utoipa::path(get, path = "/api/ssh", responses((status = 200, body = Overview)))]
async fn ssh_overview(caller: Caller, State(plane): State<&'static Plane>) -> Json<Overview> {
    let mut overview = Overview::of_plane(&*plane.ssh.lock().await, &plane.ssh.running(), voter_address(plane));
    if caller.admin().is_err() {
        let is_visible =
            |id: &str| plane.nodes.by_id(id).is_some_and(|node| caller.access(plane, &node) > Access::None);
        overview.services.retain(|service| is_visible(&service.node));
        overview.sessions.retain(|session| is_visible(&session.node));
        (overview.members, overview.grants) = Default::default();
    }
    Json(overview)
}

/// A WebSocket for `limpet authority run`. The voter proves its key on it.
#[utoipa::path(get, path = "/api/ssh/voter", security(()), responses((status = 101)))]
async fn ssh_voter(State(plane): State<&'static Plane>, upgrade: Upgrade) -> Response {
    upgrade.then(move |socket| async move {
        let mut socket = Socket::from(socket.inner);
        if let Err(error) = serve_voter(plane, &mut socket).await {
            let reason = &format!("{error:#}");
            let _ = within(HEARTBEAT, socket.outgoing.send(&Peer::Declined { id: 0, reason })).await;
        }
    })
}

/// A WebSocket for `limpet ssh`. Signing in opens it; only the voters can permit anything on it.
#[utoipa::path(get, path = "/api/ssh/member", responses((status = 101)))]
async fn ssh_member(
    caller: Caller,
    State(plane): State<&'static Plane>,
    upgrade: ApiResult<Upgrade>,
) -> ApiResult<Response> {
    Ok(upgrade?.then(move |socket| async move {
        let serve = async { drop(serve_member(plane, &caller, socket.inner.into()).await) };
        or(serve, caller.lost(plane, || true)).await;
    }))
}

/// What a voter is given as `--plane`.
pub fn voter_address(plane: &Plane) -> String {
    match plane.public_url() {
        url if url.security == Security::Pinned => format!("{url},{}", plane.keys.fingerprint),
        url => url.to_string(),
    }
}

async fn serve_voter(plane: &'static Plane, Socket { incoming, outgoing }: &mut Socket) -> Result<()> {
    let nonce = Id(random());
    outgoing.send(&Peer::Nonce(nonce)).await?;
    let hello = within(VOTER_SILENCE, incoming.next(1024)).await?;
    let Peer::Hello(greeting) = postcard::from_bytes(&hello)? else { bail!(Error::Malformed) };
    let (voter, subject) = open_greeting(greeting)?;
    ensure!(subject == nonce, Error::BadSignature);
    let outbox = plane.ssh.lock().await.seat(voter)?;
    log(format_args!("voter {voter:.12} connected"));

    let write = async {
        loop {
            outgoing.send_framed(&outbox.recv().await.context("replaced, or too slow")?).await?;
        }
    };
    let read = async {
        loop {
            let message = within(VOTER_SILENCE, incoming.next(LARGE)).await?;
            plane.ssh.lock().await.receive(voter, postcard::from_bytes(&message)?)?;
            smol::future::yield_now().await;
        }
    };
    let beat = async {
        loop {
            Timer::after(HEARTBEAT).await;
            plane.ssh.heartbeat(&voter).await;
        }
    };
    let ended: Result<()> = or(or(write, beat), read).await;
    outbox.close();
    plane.ssh.lock().await.sweep();
    ended.inspect_err(|error| log(format_args!("voter {voter:.12} left: {error:#}")))
}

async fn serve_member(plane: &'static Plane, caller: &Caller, mut socket: Socket) -> Result<()> {
    let (mut desk, limit) = (Desk::new(&plane.ssh, &caller.name), if caller.admin().is_ok() { LARGE } else { SMALL });
    loop {
        let message = desk.wait(within(MEMBER_SILENCE, socket.incoming.next(limit))).await?;
        let (answer, is_last) = match postcard::from_bytes(&message)? {
            Ask::Authority(request) => (Ok(frame(&Tell::Authority(desk.answer(request).await.reply()))), false),
            Ask::Open { greeting } => {
                desk = Desk::new(&plane.ssh, &caller.name);
                (relay::session(plane, caller, greeting, &mut socket).await, true)
            }
            other => (desk.wait(answer(plane, caller, other)).await, false),
        };
        let framed = answer.unwrap_or_else(|error| frame(&Tell::Authority(Reply::Failed(&format!("{error:#}")))));
        desk.wait(within(MEMBER_SILENCE, socket.outgoing.send_framed(&framed))).await?;
        if is_last {
            // Closing with SSH's last bytes unread would reset the connection, and could lose the reason.
            loop {
                within(VOTER_SILENCE, socket.incoming.next(SMALL)).await?;
            }
        }
    }
}

/// The framed answer to anything but the voters' business or a session.
async fn answer(plane: &'static Plane, caller: &Caller, ask: Ask<'_>) -> Result<Vec<u8>> {
    let admin = || caller.admin().map_err(|error| anyhow!(error.message));
    match ask {
        Ask::Publish { chain, records, replace } => {
            admin()?;
            let mut inner = plane.ssh.lock().await;
            let is_rival = inner.replica.log.as_ref().is_some_and(|log| !chain.starts_with(&log.chain));
            if is_rival {
                ensure!(
                    replace,
                    "this plane has an SSH network already: join it, or discard it with `network create --replace`"
                );
                inner.forget()?;
                let _absent_unless_the_demo_ran =
                    std::fs::remove_dir_all(super::demo::directory(&plane.settings.data_dir));
            }
            inner.enter(chain, records)?;
            let trust = &inner.replica.log()?.trust;
            audit(plane, caller, "ssh.epoch", None, format_args!("{} {}", trust.epoch, trust.fingerprint()));
            Ok(frame(&Tell::Published(&voter_address(plane))))
        }
        Ask::Reports { nonce } => {
            admin()?;
            let reports = plane.ssh.reports(nonce).await;
            Ok(frame(&Tell::Reports(reports.iter().map(|(signed, body)| (&**signed, &**body)).collect())))
        }
        Ask::State { greeting } => {
            let ((key, subject), inner) = (open_greeting(greeting)?, plane.ssh.lock().await);
            let log = inner.replica.log()?;
            let is_member =
                log.records.get(kind::MEMBER, &key).is_some() && !log.records.view().is_ended(kind::MEMBER, &key);
            ensure!(subject == log.trust.realm.network, Error::ForeignNetwork);
            ensure!(is_member || log.trust.roots.contains(&key), Error::UnknownRequester);
            let certificate = inner.replica.last_certificate()?;
            Ok(frame(&Tell::State { records: &log.records.to_bytes(), certificate: certificate.as_deref() }))
        }
        Ask::Find(name) => Ok(frame(&Tell::Found(find(plane, name).await?))),
        Ask::Fence { service, signed } => relay::fence(plane, caller, &service, signed).await,
        Ask::Authority(_) | Ask::Open { .. } | Ask::Data(_) => bail!(Error::Malformed),
    }
}

/// Prefers a service that has not ended, and its own name to its node's.
async fn find(plane: &Plane, name: &str) -> Result<Id> {
    let node = plane.nodes.by_id(name).or_else(|| plane.nodes.by_name(name));
    let inner = plane.ssh.lock().await;
    let records = inner.replica.log()?.records.view();
    let candidates = records.all(kind::SERVICE).filter_map(|(key, _)| {
        let (profile, consent) = describe(records, &key)?;
        let named = consent.name.0.eq_ignore_ascii_case(name);
        let hosted = node.as_ref().is_some_and(|node| node.id == consent.host.0);
        (named || hosted).then(|| (!is_withdrawn(records, &profile), named, profile.validity.expires, key))
    });
    let missing = || format!("no SSH service is called {name:?}: `limpet ssh services` lists them");
    candidates.max().map(|(.., key)| key).with_context(missing)
}

/// A greeting's signer and subject.
pub fn open_greeting(signed: &[u8]) -> Result<(Id, Id)> {
    let (payload, signer) = Envelope::open(Domain::Record, signed)?;
    Ok((signer, Greeting::decode(payload)?.subject))
}
