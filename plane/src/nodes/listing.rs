//! Nodes as the API shows them.

use std::sync::atomic::Ordering::Relaxed;

use axum::extract::{Path, State};
use limpet_wire::stream::Health;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Node;
use crate::api::Routes;
use crate::people::{Access, Caller};
use crate::plane::Plane;
use crate::server::{ApiResult, Json, Query};
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_nodes)).routes(routes!(show_node)).routes(routes!(health_history))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Status {
    Online,
    Offline,
    Held,
    Pending,
    Disabled,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    pub id: String,
    pub name: String,
    pub status: Status,
    pub tags: Vec<String>,
    /// `limpet/1` or `plain`.
    pub profile: String,
    pub os: String,
    pub arch: String,
    pub hostname: String,
    pub agent_version: String,
    pub model: Option<String>,
    pub firmware: Option<String>,
    pub target: Option<String>,
    pub boot_id: Option<String>,
    pub last_seen: Option<Time>,
    pub connected_at: Option<Time>,
    pub created_at: Time,
    pub held_reason: Option<String>,
    /// Two boards have been seen with this node's credentials.
    pub clone: bool,
    pub maintenance: bool,
    /// Seconds, where it is not the default.
    pub heartbeat: Option<u32>,
    /// WebSocket bytes in both directions since `connectedAt`.
    pub link_bytes: Option<u64>,
    pub access: Access,
    pub health: Option<HealthView>,
}

/// Bytes and seconds.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthView {
    pub at: Time,
    pub uptime: u32,
    pub load: f64,
    pub ram_free: u64,
    pub ram_total: u64,
    pub flash_free: u64,
    pub tmp_free: u64,
    /// How far the board's clock is ahead of the plane's.
    pub clock_error: i64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct NodeDetail {
    #[serde(flatten)]
    node: NodeView,
    protocol_version: Option<i64>,
    /// Shown to those who may edit the node.
    #[schema(value_type = Option<Object>)]
    runtime: Option<Box<RawValue>>,
    allowed_dirs: Vec<String>,
    policy: Option<Vec<String>>,
    urls: Vec<String>,
    data_dir: String,
    home_dir: Option<String>,
}

impl NodeView {
    pub fn of(node: &Node, access: Access) -> Self {
        let state = node.state();
        let (record, identity, link) = (&state.record, &state.record.identity, state.link.as_deref());
        Self {
            id: record.id.clone(),
            name: record.name.clone(),
            status: state.status(),
            tags: record.tags.clone(),
            profile: record.profile().name().into(),
            os: identity.os.clone(),
            arch: identity.arch.clone(),
            hostname: identity.hostname.clone(),
            agent_version: identity.agent_version.clone(),
            model: identity.model.clone(),
            firmware: identity.firmware.clone(),
            target: identity.target.clone(),
            boot_id: identity.boot_id.clone(),
            last_seen: link.map(|link| Time(link.last_heard_ms.load(Relaxed))).or(record.last_seen),
            connected_at: link.map(|link| link.connected_at),
            created_at: record.created_at,
            held_reason: link.and_then(|link| Some(link.held.as_ref()?.reason.to_string())),
            clone: record.clone,
            maintenance: record.in_maintenance(),
            heartbeat: record.heartbeat,
            link_bytes: link.map(|link| link.bytes.load(Relaxed)),
            access,
            health: state.health.back().map(HealthView::of),
        }
    }
}

impl HealthView {
    fn of(&(at, health): &(Time, Health)) -> Self {
        Self {
            at,
            uptime: health.uptime_s,
            load: f64::from(health.load) / 100.0,
            ram_free: u64::from(health.ram_free_kib) * 1024,
            ram_total: u64::from(health.ram_total_kib) * 1024,
            flash_free: health.flash_free_kib.saturating_mul(1024),
            tmp_free: health.tmp_free_kib.saturating_mul(1024),
            clock_error: health.wall_s.checked_signed_diff(at.0 / 1000).unwrap_or(i64::MAX),
        }
    }
}

#[derive(Deserialize, IntoParams)]
struct Filter {
    status: Option<Status>,
    /// Comma-separated; a node must have them all.
    tag: Option<String>,
}

/// The nodes that the caller may see, by name.
#[utoipa::path(get, path = "/api/nodes", params(Filter), responses((status = 200, body = [NodeView])))]
async fn list_nodes(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Query(filter): Query<Filter>,
) -> Json<Vec<NodeView>> {
    let tags = filter.tag.unwrap_or_default().to_lowercase();
    let wanted = |view: &NodeView| {
        let mut tags = tags.split(',').map(str::trim).filter(|tag| !tag.is_empty());
        let tagged = tags.all(|tag| view.tags.iter().any(|has| has == tag));
        view.access != Access::None && tagged && filter.status.is_none_or(|status| status == view.status)
    };
    let mut views: Vec<_> =
        plane.nodes.all().iter().map(|node| NodeView::of(node, caller.access(plane, node))).filter(wanted).collect();
    views.sort_by_cached_key(|view| view.name.to_lowercase());
    Json(views)
}

#[utoipa::path(get, path = "/api/nodes/{node}", responses((status = 200, body = NodeDetail)))]
async fn show_node(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<NodeDetail>> {
    let node = caller.node(plane, &node, Access::View)?;
    let view = NodeView::of(&node, caller.access(plane, &node));
    let super::Record { identity, allowed_dirs, .. } = node.state().record.clone();
    Ok(Json(NodeDetail {
        protocol_version: identity.protocol_version,
        runtime: identity
            .runtime
            .filter(|_| view.access >= Access::Edit)
            .and_then(|json| RawValue::from_string(json).ok()),
        allowed_dirs,
        policy: identity.policy,
        urls: identity.urls,
        data_dir: identity.data_dir,
        home_dir: identity.home_dir,
        node: view,
    }))
}

/// The last 72 samples since the plane started, oldest first.
#[utoipa::path(get, path = "/api/nodes/{node}/health", responses((status = 200, body = [HealthView])))]
async fn health_history(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<Vec<HealthView>>> {
    Ok(Json(caller.node(plane, &node, Access::View)?.state().health.iter().map(HealthView::of).collect()))
}
