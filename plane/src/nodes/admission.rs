//! Routes that change a node's record: its name and tags, whether it is let in, and its key.

use std::sync::Arc;

use axum::extract::{Path, State};
use limpet_wire::close::{self, Close};
use limpet_wire::command::Command;
use limpet_wire::link::{MAX_HEARTBEAT_S, Profile};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::enroll::new_bearer;
use super::record::{clean_name, clean_tags};
use super::{Admission, Node, NodeView};
use crate::api::Routes;
use crate::keys::hash_secret;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(edit_node, delete_node))
        .routes(routes!(approve))
        .routes(routes!(disable))
        .routes(routes!(enable))
        .routes(routes!(rotate_key))
        .route("/api/nodes/{node}/key_rotate", axum::routing::post(rotate_key))
}

async fn done(plane: &Plane, caller: &Caller, node: &Node, action: &str, detail: String) -> ApiResult<Json<NodeView>> {
    audit(plane, caller, action, Some(node), detail);
    plane.store.sync().await?;
    Ok(Json(NodeView::of(node, Access::Admin)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NodeEdit {
    name: Option<String>,
    tags: Option<Vec<String>>,
    /// Seconds; 0 restores the default.
    heartbeat: Option<u32>,
}

/// For admins, since a tag decides who else may use a node.
#[utoipa::path(patch, path = "/api/nodes/{node}", responses((status = 200, body = NodeView)))]
async fn edit_node(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(edit): Json<NodeEdit>,
) -> ApiResult<Json<NodeView>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    let name =
        edit.name.map(|name| clean_name(&name).ok_or_else(|| ApiError::invalid("the name is blank"))).transpose()?;
    if let Some(other) = name.as_ref().and_then(|name| plane.nodes.by_name(name)).filter(|other| other.id != node.id) {
        return Err(ApiError::conflict("NODE_NAME_TAKEN", format!("another node is called \"{}\"", other.name())));
    }
    let tags = edit.tags.as_deref().map(clean_tags).transpose()?;
    if edit.heartbeat.is_some_and(|seconds| seconds > MAX_HEARTBEAT_S) {
        return Err(ApiError::invalid("the heartbeat must be from 1 s to an hour"));
    }
    let heartbeat = edit.heartbeat.map(|seconds| Some(seconds).filter(|&seconds| seconds > 0));
    let detail = node.update(plane, |record| {
        record.name = name.unwrap_or_else(|| record.name.clone());
        record.tags = tags.unwrap_or_else(|| record.tags.clone());
        record.heartbeat = heartbeat.unwrap_or(record.heartbeat);
        format!("tags [{}], heartbeat {}", record.tags.join(","), record.heartbeat.unwrap_or(0))
    })?;
    if let (Some(seconds), Some(link)) = (heartbeat, &node.state().link) {
        link.set_heartbeat(seconds);
    }
    done(plane, &caller, &node, "node.edit", detail).await
}

#[utoipa::path(delete, path = "/api/nodes/{node}", responses((status = 200, body = NodeView)))]
async fn delete_node(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<NodeView>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    node.delete(plane, Close::new(close::UNAUTHORIZED, "node deleted"))?;
    done(plane, &caller, &node, "node.delete", String::new()).await
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Approval {
    /// An old record that this board takes over, with its name, tags, grants and history.
    into: Option<String>,
}

#[utoipa::path(post, path = "/api/nodes/{node}/approve", request_body = Option<Approval>, responses((status = 200, body = NodeView)))]
async fn approve(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    body: Option<Json<Approval>>,
) -> ApiResult<Json<NodeView>> {
    let new = caller.node(plane, &node, Access::Admin)?;
    let record = new.state().record.clone();
    if record.admission != Admission::Pending {
        return Err(ApiError::conflict("NODE_NOT_PENDING", format!("{} is not waiting for approval", record.name)));
    }
    let into = body.and_then(|body| body.0.into).map(|old| caller.node(plane, &old, Access::Admin)).transpose()?;
    let node = into.unwrap_or_else(|| new.clone());
    // The board dials again, and its new link gets all that an approved one does.
    let redial = Close::new(close::NORMAL, "approved");
    node.disconnect(plane, redial.clone());
    node.update(plane, |old| {
        (old.admission, old.clone) = (Admission::Approved, false);
        (old.credentials, old.identity, old.last_seen) = (record.credentials, record.identity, record.last_seen);
    })?;
    if !Arc::ptr_eq(&node, &new) {
        new.delete(plane, redial)?;
    }
    done(plane, &caller, &node, "node.approve", record.name).await
}

/// Cuts the node off at once, and keeps its record.
#[utoipa::path(post, path = "/api/nodes/{node}/disable", responses((status = 200, body = NodeView)))]
async fn disable(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<NodeView>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    node.update(plane, |record| record.admission = Admission::Disabled)?;
    node.disconnect(plane, Close::new(close::DISABLED, "this node is disabled"));
    done(plane, &caller, &node, "node.disable", String::new()).await
}

/// Lets a disabled node in again, and clears the clone flag.
#[utoipa::path(post, path = "/api/nodes/{node}/enable", responses((status = 200, body = NodeView)))]
async fn enable(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<NodeView>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    node.update(plane, |record| {
        record.clone = false;
        if record.admission == Admission::Disabled {
            record.admission = Admission::Approved;
        }
    })?;
    done(plane, &caller, &node, "node.enable", String::new()).await
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
struct Rotation {
    /// End the old key at once, and return the new one. A plain protocol 14 node is always rotated so.
    now: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Rotated {
    #[serde(skip_serializing_if = "Option::is_none")]
    node_key: Option<String>,
    message: &'static str,
}

/// Replaces the node's bearer key. `/api/nodes/{node}/key_rotate` is the same route.
#[utoipa::path(post, path = "/api/nodes/{node}/rotate-key", request_body = Option<Rotation>, responses((status = 200, body = Rotated)))]
async fn rotate_key(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    body: Option<Json<Rotation>>,
) -> ApiResult<Json<Rotated>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    let (key, profile) = (new_bearer(), node.state().record.profile());
    let in_link = profile == Profile::Limpet1 && !body.is_some_and(|body| body.0.now);
    let link = in_link.then(|| node.link()).transpose()?;
    node.update(plane, |record| {
        let credentials = &mut record.credentials;
        credentials.next_bearer = in_link.then(|| hash_secret(&key));
        if !in_link {
            credentials.retired_bearer = Some(std::mem::replace(&mut credentials.bearer, hash_secret(&key)));
            credentials.link_key.take_if(|_| profile == Profile::Plain);
        }
    })?;
    if !in_link {
        node.disconnect(plane, Close::new(close::UNAUTHORIZED, "node key rotated"));
    }
    audit(plane, &caller, "node.rotate-key", Some(&node), if in_link { "over the link" } else { "at once" });
    // The plane must know the key before the board does.
    plane.store.sync().await?;
    let Some(link) = link else {
        let message =
            "The old key has ended. On the board, run `limpet-agent configure --key KEY` and restart the agent.";
        return Ok(Json(Rotated { node_key: Some(key), message }));
    };
    link.call(&Command::RotateKey { node_key: key.as_str().into() }).await?;
    if !link.is_closed() {
        node.disconnect(plane, Close::new(close::NORMAL, "dial again with the new key"));
    }
    Ok(Json(Rotated {
        node_key: None,
        message: "The board has its new key. The old one ends when the new one connects.",
    }))
}
