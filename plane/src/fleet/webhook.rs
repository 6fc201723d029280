//! A POST when boards go offline or return.
//!
//! The store holds the set of nodes that the receiver was last told are offline. Whatever has differed from that for
//! long enough is sent, and the set changes only once it is delivered. So nothing queues, a flap sends nothing, and
//! neither a restart nor a receiver that is down loses an outage that still lasts.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use axum::extract::State;
use axum::http::StatusCode;
use limpet_link::http::{self, Request, Uri, header};
use limpet_link::{DialError, Dialer, Endpoint, timeout};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use smol::Timer;
use smol::future::or;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::nodes::{Node, Status};
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiError, ApiResult, Json};
use crate::store::Table;
use crate::time::Time;

const DEFAULT_AFTER_S: u64 = 60;
const TICK: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_EVENTS: usize = 500;
const NAMES_IN_TEXT: usize = 10;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(show_webhook, set_webhook)).routes(routes!(test_webhook))
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// `null` turns it off. Answers show only its scheme and host, since its path is often a secret.
    pub url: Option<String>,
    /// How many seconds a change must last.
    pub after: Option<u64>,
}

fn configured(plane: &Plane) -> Result<Webhook> {
    Ok(plane.store.table("webhook").get("settings")?.unwrap_or_default())
}

fn told_offline(plane: &Plane) -> Table<'_, String> {
    plane.store.table("webhook-offline")
}

/// `None` for a node that is not expected to be online.
fn is_offline(node: &Node) -> Option<bool> {
    let state = node.state();
    match state.status() {
        Status::Online | Status::Held => Some(false),
        Status::Offline => state.record.last_seen.map(|_| true),
        Status::Pending | Status::Disabled => None,
    }
}

fn origin(url: &str) -> Option<Endpoint> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
    Endpoint::parse(&format!("{scheme}://{}", uri.authority()?)).ok()
}

#[utoipa::path(get, path = "/api/webhook", responses((status = 200, body = Webhook)))]
async fn show_webhook(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Webhook>> {
    caller.admin()?;
    let Webhook { url, after } = configured(plane)?;
    let url = url.as_deref().and_then(origin).map(|origin| origin.to_string());
    Ok(Json(Webhook { url, after: after.or(Some(DEFAULT_AFTER_S)) }))
}

#[utoipa::path(put, path = "/api/webhook", responses((status = 200, body = Webhook)))]
async fn set_webhook(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(mut webhook): Json<Webhook>,
) -> ApiResult<Json<Webhook>> {
    caller.admin()?;
    webhook.url = webhook.url.map(|url| url.trim().to_owned());
    let invalid = || ApiError::invalid("give an http:// or https:// URL, with no user name or password in it");
    let origin = webhook.url.as_deref().map(|url| origin(url).ok_or_else(invalid)).transpose()?;
    let mut batch = plane.store.batch();
    if configured(plane)?.url.is_none() {
        // Outages from before the webhook are no news, but their ends are.
        for node in plane.nodes.all() {
            match is_offline(&node) {
                Some(true) => told_offline(plane).put_in(&mut batch, &node.id, &node.id)?,
                _ => batch.remove(&plane.store.rows, told_offline(plane).key(&node.id)),
            }
        }
    }
    plane.store.table("webhook").put_in(&mut batch, "settings", &webhook)?;
    batch.commit().map_err(anyhow::Error::from)?;
    plane.fleet.configured.notify(usize::MAX);
    audit(plane, &caller, "webhook.set", None, origin.map_or("off".into(), |origin| origin.to_string()));
    plane.store.sync().await?;
    show_webhook(caller, State(plane)).await
}

/// Posts a message with no events, and tells how that went.
#[utoipa::path(post, path = "/api/webhook/test", responses((status = 200, body = Webhook), (status = 502)))]
async fn test_webhook(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Webhook>> {
    caller.admin()?;
    let url =
        configured(plane)?.url.ok_or_else(|| ApiError::invalid("there is no webhook; run `limpet webhook set`"))?;
    let posted = post(&url, &json!({"text": "Limpet: this is a test of the webhook.", "events": []})).await;
    posted.map_err(|error| ApiError::new(StatusCode::BAD_GATEWAY, "WEBHOOK_FAILED", error.to_string()))?;
    show_webhook(caller, State(plane)).await
}

pub async fn watch(plane: &'static Plane) {
    loop {
        let changed = plane.fleet.configured.listen();
        let report = async {
            while let Err(error) = report(plane).await {
                log(format_args!("the webhook is stuck: {error:#}"));
                Timer::after(MAX_RETRY).await;
            }
            smol::future::pending().await
        };
        or(changed, report).await;
    }
}

/// Returns at once if there is no webhook, and otherwise only if the store fails.
async fn report(plane: &'static Plane) -> Result<()> {
    let Webhook { url: Some(url), after } = configured(plane)? else { return Ok(()) };
    let after = Duration::from_secs(after.unwrap_or(DEFAULT_AFTER_S));
    let mut told: HashSet<String> = told_offline(plane).all()?.into_iter().collect();
    for deleted in told.extract_if(|id| plane.nodes.by_id(id).is_none()) {
        told_offline(plane).remove(&deleted)?;
    }
    let (mut since, mut pause) = (HashMap::new(), TICK);
    loop {
        Timer::after(pause).await;
        let mut differing = plane.nodes.all();
        differing.retain(|node| is_offline(node).is_some_and(|offline| offline != told.contains(&node.id)));
        let started = |node: &Node| since.get(&node.id).copied().unwrap_or_else(Instant::now);
        since = differing.iter().map(|node| (node.id.clone(), started(node))).collect();
        differing.retain(|node| since[&node.id].elapsed() >= after);
        differing.sort_by_cached_key(|node| node.name());
        differing.truncate(MAX_EVENTS);
        if differing.is_empty() {
            pause = TICK;
            continue;
        }
        let events: Vec<_> = differing.iter().map(|node| (&**node, !told.contains(&node.id))).collect();
        if let Err(error) = post(&url, &message(&events)).await {
            pause = (pause * 2).min(MAX_RETRY);
            log(format_args!("{error}; trying again in {} s", pause.as_secs()));
            continue;
        }
        pause = TICK;
        for (Node { id, .. }, offline) in events {
            since.remove(id);
            if offline {
                told.insert(id.clone());
                told_offline(plane).put(id, id)?;
            } else {
                told.remove(id);
                told_offline(plane).remove(id)?;
            }
        }
    }
}

/// `text` is what chat services show.
fn message(events: &[(&Node, bool)]) -> Value {
    // A board chooses its own name, and must not get a link or a mention into a chat with it.
    let plain = |name: String| name.replace(|letter: char| !letter.is_alphanumeric() && !" -_.".contains(letter), "_");
    let sentences = [(true, "Offline"), (false, "Back online")].into_iter().filter_map(|(offline, lead)| {
        let nodes: Vec<_> = events.iter().filter(|event| event.1 == offline).collect();
        let names: Vec<_> = nodes.iter().take(NAMES_IN_TEXT).map(|(node, _)| plain(node.name())).collect();
        let more =
            if nodes.len() > names.len() { format!(" and {} more", nodes.len() - names.len()) } else { "".into() };
        (!names.is_empty()).then(|| format!("{lead}: {}{more}.", names.join(", ")))
    });
    let events = events.iter().map(|(node, offline)| {
        let record = &node.state().record;
        let event = if *offline { "offline" } else { "online" };
        json!({"event": event, "node": record.name, "nodeId": record.id, "tags": record.tags, "lastSeen": record.last_seen})
    });
    json!({"text": sentences.collect::<Vec<_>>().join(" "), "at": Time::now(), "events": events.collect::<Vec<_>>()})
}

/// No error names more of the URL than its host.
async fn post(url: &str, message: &Value) -> Result<()> {
    let Some(origin) = origin(url) else { bail!("the webhook's URL is not valid; set it again") };
    let deliver = async {
        let dialer = Dialer { pin: None, proxy: Dialer::proxy_from_env(&origin), trust_clock: true };
        let mut conn = dialer.connect(&origin).await.map_err(|error| match error {
            DialError::Untrusted(_) => anyhow!("the certificate of the webhook at {origin} is not trusted here"),
            _ => anyhow!("cannot connect to the webhook at {origin}; check its address"),
        })?;
        let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
        let reply = http::send(&mut *conn, request, Some(message.to_string().as_bytes())).await;
        let status =
            reply.map_err(|error| anyhow!("the webhook at {origin} broke off: {}", error.kind()))?.head.status();
        ensure!(status.is_success(), "the webhook at {origin} answered {status}");
        Ok(())
    };
    timeout(PATIENCE, deliver).await.unwrap_or_else(|| Err(anyhow!("the webhook at {origin} did not answer in time")))
}
