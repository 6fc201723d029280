//! A board's own web interface, in the operator's browser.
//!
//! Its pages are the board's code, so they run on an origin that is that board's alone. The console hands the browser
//! a one-time ticket, which that origin trades for a cookie: a *visit*.

mod board;
mod forward;
mod gate;
mod jar;
mod origins;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use limpet_link::timeout;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol::future::or;
use utoipa::ToSchema;
use utoipa_axum::routes;

use self::board::Target;
use self::jar::Jar;
pub use self::origins::{Options, by_name};
use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::nodes::Node;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};

const TICKET_LIFETIME: Duration = Duration::from_secs(60);
const VISIT_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// Past this, a user's oldest visit ends.
const MAX_VISITS_EACH: usize = 100;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(open_web))
}

#[derive(Default)]
pub struct Web {
    pub origins: origins::Origins,
    /// Each by the hash of its secret.
    tickets: Mutex<HashMap<String, Arc<Visit>>>,
    visits: Mutex<HashMap<String, Arc<Visit>>>,
}

struct Visit {
    caller: Caller,
    node: Arc<Node>,
    origin: String,
    started: Instant,
    /// A board that insists on HTTPS changes it.
    target: Mutex<Target>,
    jar: Arc<Mutex<Jar>>,
}

impl Visit {
    fn is_allowed(&self, plane: &Plane) -> bool {
        self.started.elapsed() < VISIT_LIFETIME
            && self.caller.is_valid(plane)
            && self.caller.access(plane, &self.node) >= Access::Edit
    }

    /// Runs `work` for as long as the visit is allowed.
    async fn guard(&self, plane: &'static Plane, work: impl Future) {
        let lost = self.caller.lost(plane, || self.is_allowed(plane));
        timeout(VISIT_LIFETIME.saturating_sub(self.started.elapsed()), or(lost, async { drop(work.await) })).await;
    }
}

impl Web {
    /// Files a visit under a new secret, and forgets those that are over.
    fn file(plane: &Plane, shelf: &Mutex<HashMap<String, Arc<Visit>>>, visit: Arc<Visit>) -> String {
        let (mut shelf, secret) = (shelf.lock(), new_secret(""));
        shelf.retain(|_, other| other.is_allowed(plane));
        let own = || shelf.iter().filter(|(_, other)| other.caller.name == visit.caller.name);
        if let Some((oldest, _)) =
            own().min_by_key(|(_, other)| other.started).filter(|_| own().count() >= MAX_VISITS_EACH)
        {
            let oldest = oldest.clone();
            shelf.remove(&oldest);
        }
        shelf.insert(hash_secret(&secret), visit);
        secret
    }

    /// Trades a ticket for the value of a cookie.
    fn enter(&self, plane: &Plane, origin: &str, ticket: &str) -> Option<String> {
        let visit = self.tickets.lock().remove(&hash_secret(ticket))?;
        let good = visit.origin == origin && visit.started.elapsed() < TICKET_LIFETIME && visit.is_allowed(plane);
        good.then(|| Self::file(plane, &self.visits, visit))
    }

    fn visit(&self, plane: &Plane, origin: &str, cookie: &str) -> Option<Arc<Visit>> {
        let visit = self.visits.lock().get(&hash_secret(cookie)).cloned();
        visit.filter(|visit| visit.origin == origin && visit.is_allowed(plane))
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct WebTarget {
    /// On the board's loopback: 80, or 443 with `tls`.
    port: Option<u16>,
    /// The port speaks HTTPS.
    tls: bool,
}

#[derive(Serialize, ToSchema)]
struct WebTicket {
    /// Good once, for a minute.
    url: String,
    origin: String,
}

/// Opens the board's web interface on an origin of its own.
#[utoipa::path(post, path = "/api/nodes/{node}/web", request_body = Option<WebTarget>, responses((status = 200, body = WebTicket)))]
async fn open_web(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    wanted: Option<Json<WebTarget>>,
) -> ApiResult<Json<WebTicket>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let WebTarget { port, tls } = wanted.map(|wanted| wanted.0).unwrap_or_default();
    let target = Target { port: port.unwrap_or(if tls { 443 } else { 80 }), tls };
    if target.port == 0 {
        return Err(ApiError::invalid("a port is from 1 to 65535"));
    }
    node.link()?;
    let origin = origins::assign(plane, &node, target.port).await?;
    audit(plane, &caller, "web", Some(&node), format_args!("port {}", target.port));
    // Opening it again keeps the user signed in to the board.
    let is_earlier =
        |visit: &&Arc<Visit>| visit.origin == origin && visit.caller.name == caller.name && visit.is_allowed(plane);
    let jar = plane.web.visits.lock().values().find(is_earlier).map(|visit| visit.jar.clone()).unwrap_or_default();
    let visit = Visit { caller, node, origin: origin.clone(), started: Instant::now(), target: target.into(), jar };
    let ticket = Web::file(plane, &plane.web.tickets, Arc::new(visit));
    Ok(Json(WebTicket { url: format!("{origin}{}?{ticket}", gate::ENTRANCE), origin }))
}
