//! `/ws/node`: the bearer check before the upgrade, and what a proven node changes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use limpet_link::Mux;
use limpet_wire::close::{self, Close};
use limpet_wire::event::Ready;
use limpet_wire::gate::Hold;
use limpet_wire::link::Profile;
use utoipa_axum::routes;

use super::record::Identity;
use super::{Admission, Link, Node, Status, maintenance, operations, session};
use crate::api::Routes;
use crate::keys::hash_secret;
use crate::plane::Plane;
use crate::runtime::{log, spawn};
use crate::server::{ApiError, ApiResult, Upgrade};
use crate::time::Time;

const REMEMBERED_EVICTIONS: usize = 64;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(connect))
}

/// A node's link. It takes the node's bearer key, which opens nothing else.
#[utoipa::path(get, path = "/ws/node", responses((status = 101), (status = 401), (status = 403)))]
async fn connect(
    State(plane): State<&'static Plane>,
    headers: HeaderMap,
    upgrade: ApiResult<Upgrade>,
) -> ApiResult<Response> {
    let key = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let bearer = hash_secret(key.unwrap_or_default().trim());
    let unknown = "the plane does not know this node key; the node may have been deleted, so enroll it again";
    let node = plane.nodes.by_alias(&bearer).ok_or_else(|| ApiError::unauthorized(unknown))?;
    check_bearer(&node, &bearer).map_err(ApiError::forbidden)?;
    Ok(upgrade?.then(move |socket| session::run(plane, node, bearer, socket)))
}

pub(super) fn check_bearer(node: &Node, bearer: &str) -> Result<(), &'static str> {
    let record = &node.state().record;
    if record.credentials.bearer != bearer && record.credentials.next_bearer.as_deref() != Some(bearer) {
        return Err("node key rotated; install the new one with `limpet-agent configure --key`");
    }
    if record.admission == Admission::Disabled {
        return Err("this node is disabled; an admin can run `limpet node enable`");
    }
    Ok(())
}

/// Makes a socket whose `ready` has opened the node's link.
pub(super) fn admit(
    plane: &'static Plane,
    node: &Arc<Node>,
    bearer: &str,
    ready: &Ready<'_>,
    hold: Option<Hold>,
    mux: Mux,
) -> Result<Arc<Link>, Close> {
    // The handshake took time, and the key may have been withdrawn in it.
    plane.nodes.by_id(&node.id).ok_or_else(|| Close::new(close::UNAUTHORIZED, "node deleted"))?;
    check_bearer(node, bearer).map_err(|why| Close::new(close::UNAUTHORIZED, why))?;
    let profile = node.state().record.profile();
    let instance = ready.board.0.map(|board| board.instance).filter(|_| profile == Profile::Limpet1);
    if is_clone(node, instance) {
        note(node.update(plane, |record| record.clone = true));
        return Err(Close::new(close::SUPERSEDED, "another board is connected as this node; enroll this one afresh"));
    }

    note(node.update(plane, |record| {
        if hold.as_ref().is_none_or(|hold| hold.trust_identity) {
            record.identity = Identity::from_ready(ready);
        }
        record.last_seen = Some(Time::now());
        let credentials = &mut record.credentials;
        if let Some(next) = credentials.next_bearer.take_if(|next| next == bearer) {
            credentials.retired_bearer = Some(std::mem::replace(&mut credentials.bearer, next));
        }
    }));
    let link = Link::new(profile, hold.map(|hold| hold.close), instance, mux);
    let mut state = node.state();
    if let Some(older) = state.link.replace(link.clone()) {
        older.stop(Close::superseded());
        state.evicted.extend(older.instance.filter(|older| Some(*older) != instance));
        let excess = state.evicted.len().saturating_sub(REMEMBERED_EVICTIONS);
        state.evicted.drain(..excess);
    }
    state.installed = None;
    let (status, name) = (state.status(), state.record.name.clone());
    drop(state);
    node.announce(plane);

    match &link.held {
        Some(hold) => log(format_args!("{name} is held: {}", hold.reason)),
        None => log(format_args!("{name} is connected")),
    }
    if status == Status::Online {
        // Detection costs a board processes and metered bytes, so on `limpet/1` it waits until a launch needs it.
        if profile == Profile::Plain {
            spawn(crate::panes::detect(plane, node.clone(), &link)).detach();
        }
        drop(operations::send_allowed_dirs(&link, &node.state().record.allowed_dirs));
        maintenance::reconcile(plane, node, &link, ready.maintenance.0);
    }
    Ok(link)
}

/// A run of the agent that was evicted and returns while its successor is connected shows that both are alive. The
/// first eviction cannot tell: it may be the same board after a reboot, whose old socket is half open.
fn is_clone(node: &Node, instance: Option<u64>) -> bool {
    let state = node.state();
    let rival = state.link.as_ref().is_some_and(|link| link.instance != instance);
    rival && instance.is_some_and(|instance| state.evicted.contains(&instance))
}

/// A store that cannot be written must not keep a board out.
pub(crate) fn note<T>(written: anyhow::Result<T>) {
    if let Err(error) = written {
        log(format_args!("cannot write the store: {error:#}"));
    }
}
