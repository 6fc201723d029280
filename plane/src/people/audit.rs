//! Who did what to which node. Entries are numbered, and each new one past the limit removes the oldest.

use std::fmt::Display;
use std::net::IpAddr;

use anyhow::Result;
use axum::extract::State;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Caller, users};
use crate::api::Routes;
use crate::nodes::Node;
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiError, ApiResult, Json, Query};
use crate::store::{Store, Table};
use crate::time::Time;

const MAX_DETAIL: usize = 1024;
const MAX_PAGE: usize = 10_000;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct AuditEntry {
    id: u64,
    at: Time,
    user: String,
    action: String,
    /// The node's name at the time.
    node: Option<String>,
    node_id: Option<String>,
    detail: String,
    #[schema(value_type = Option<String>)]
    address: Option<IpAddr>,
}

pub struct Log {
    last_id: Mutex<u64>,
    kept: u64,
}

fn table(store: &Store) -> Table<'_, AuditEntry> {
    store.table("audit")
}

/// Padded, so that the store's order is the entries' order.
fn row_id(id: u64) -> String {
    format!("{id:020}")
}

/// The entries before `id`, newest first.
fn before(store: &Store, id: u64) -> impl Iterator<Item = Result<AuditEntry>> {
    let rows = store.rows.range(table(store).key("")..table(store).key(&row_id(id)));
    rows.rev().map(|row| Ok(serde_json::from_slice(&row.value()?)?))
}

impl Log {
    pub fn open(store: &Store, kept: u64) -> Result<Self> {
        let last_id = before(store, u64::MAX).next().transpose()?.map_or(0, |entry| entry.id);
        // The limit may have been lowered since the last run.
        for entry in before(store, (last_id + 1).saturating_sub(kept)) {
            table(store).remove(&row_id(entry?.id))?;
        }
        Ok(Self { last_id: Mutex::new(last_id), kept })
    }

    fn append(&self, store: &Store, entry: &mut AuditEntry) -> Result<()> {
        let mut last_id = self.last_id.lock();
        entry.id = *last_id + 1;
        table(store).put(&row_id(entry.id), entry)?;
        *last_id = entry.id;
        if entry.id > self.kept { table(store).remove(&row_id(entry.id - self.kept)) } else { Ok(()) }
    }
}

/// Call it without the node's state locked. The entry is durable after the next `store.sync()`.
pub fn audit(plane: &Plane, caller: &Caller, action: &str, node: Option<&Node>, detail: impl Display) {
    let mut detail = detail.to_string();
    if detail.len() > MAX_DETAIL {
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL));
        detail.push('…');
    }
    let mut entry = AuditEntry {
        id: 0,
        at: Time::now(),
        user: caller.name.clone(),
        action: action.into(),
        node: node.map(Node::name),
        node_id: node.map(|node| node.id.clone()),
        detail,
        address: caller.address,
    };
    // A full disk must not lock operators out of their boards.
    if let Err(error) = plane.people.audit.append(&plane.store, &mut entry) {
        log(format_args!("cannot audit {action} by {} on {}: {error:#}", entry.user, entry.node.unwrap_or_default()));
    }
}

#[derive(Deserialize, IntoParams)]
struct AuditFilter {
    /// A name or an id. A deleted node is found by the name that it had.
    node: Option<String>,
    user: Option<String>,
    /// An action, or its start: `pane` finds `pane.attach`.
    action: Option<String>,
    /// The id of the last entry of the page before.
    before: Option<u64>,
    /// 100 unless given; at most 10,000.
    limit: Option<usize>,
}

/// Newest first.
#[utoipa::path(get, path = "/api/audit", params(AuditFilter), responses((status = 200, body = [AuditEntry])))]
async fn list_audit(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Query(filter): Query<AuditFilter>,
) -> ApiResult<Json<Vec<AuditEntry>>> {
    caller.admin()?;
    let limit = filter.limit.unwrap_or(100);
    if limit > MAX_PAGE {
        return Err(ApiError::invalid("a page holds at most 10,000 entries; get the next with `before`"));
    }
    let [node, user, action] =
        [filter.node, filter.user, filter.action].map(|text| text.unwrap_or_default().trim().to_lowercase());
    let (node_id, user) =
        (plane.nodes.by_name(&node).map_or(node.clone(), |node| node.id.clone()), users::canonical(&user));
    let wanted = move |entry: &AuditEntry| {
        let named = || entry.node.as_ref().is_some_and(|name| name.to_lowercase() == node);
        (node.is_empty() || entry.node_id.as_ref() == Some(&node_id) || named())
            && (user.is_empty() || entry.user == user)
            && entry.action.starts_with(&action)
    };
    // A rare match reads the whole log, which must not hold up keystrokes.
    let page = smol::unblock(move || {
        let entries = before(&plane.store, filter.before.unwrap_or(u64::MAX));
        entries.filter(|entry| entry.as_ref().map_or(true, &wanted)).take(limit).collect::<Result<_>>()
    });
    Ok(Json(page.await?))
}
