//! The enroll route, where the setup key is the only credential.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use limpet_wire::enroll::{Reply, Request};
use limpet_wire::envelope::ControlKey;
use limpet_wire::json::{self, Text};
use limpet_wire::kx::Key;
use limpet_wire::link::Profile;
use serde_json::value::RawValue;
use utoipa_axum::routes;

use super::record::{Credentials, Identity, clean_name, clip, enrollment_alias};
use super::setup_keys::{self, KeyState};
use super::{Admission, Node, Record, TABLE};
use crate::api::Routes;
use crate::keys::{hash_secret, new_id, new_secret};
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

const MAX_BODY: usize = 16 * 1024;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(enroll)).layer(DefaultBodyLimit::max(MAX_BODY))
}

pub(super) fn new_bearer() -> String {
    new_secret("subshell_")
}

/// Enrolls a node. docs/protocol.md has the members of the request and the reply.
#[utoipa::path(post, path = "/api/nodes/enroll", security(()), request_body = Object, responses((status = 201, body = Object)))]
async fn enroll(State(plane): State<&'static Plane>, Json(body): Json<Box<RawValue>>) -> ApiResult<Response> {
    let needs = "the body needs the strings setupKey, name, os, arch, hostname, agentVersion and publicKey";
    let request: Request<'_> = json::parse(body.get()).ok_or_else(|| ApiError::invalid(needs))?;
    let node_key = new_bearer();
    // No await until the key is spent, so of several boards racing for its last use only one gets it.
    let record = accept(plane, &request, hash_secret(&node_key))?.state().record.clone();
    plane.store.sync().await?;

    let control_key = json::Json(&plane.keys.wire.signer.public()).to_string();
    let ws_url = format!("{}/ws/node", plane.public_url().web_url().replacen("http", "ws", 1));
    let reply = Reply {
        node_id: Text::new(&record.credentials.node_id),
        node_key: Text::new(&node_key),
        control_key: Text::new(&control_key),
        link_key: plane.keys.wire.link.public,
        ws_url: Some(Text::new(&ws_url)),
        profile: record.credentials.limpet1.then(|| record.profile().name().into()),
        name: Some(Text::new(&record.name)),
        pending: (record.admission == Admission::Pending).then_some(true),
    };
    Ok((StatusCode::CREATED, [(header::CONTENT_TYPE, "application/json")], json::Json(&reply).to_string())
        .into_response())
}

fn accept(plane: &Plane, request: &Request<'_>, bearer: String) -> ApiResult<Arc<Node>> {
    if let Some((member, rule)) = request.schema_error() {
        return Err(ApiError::invalid(format!("{member} {rule}")));
    }
    let refuse = |code, what: &str| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            code,
            format!("the setup key {what}; make a new one with `limpet key create`"),
        )
    };
    let key_row = hash_secret(&request.setup_key.to_string());
    let key = setup_keys::table(plane).get(&key_row)?.filter(|key| key.state() != KeyState::Revoked);
    let mut key = key.ok_or_else(|| refuse("SETUP_KEY_INVALID", "is mistyped, revoked or from another plane"))?;
    let link_key = request.link_key.map(|key| key.to_string());
    let limpet1 = request.profile.is_some_and(|profile| profile == Profile::Limpet1.name());

    // The same board again, whose reply was lost. Only `limpet/1` proves the link key, so only there is it safe.
    let repeat = link_key.as_ref().and_then(|link_key| plane.nodes.by_alias(&enrollment_alias(&key.id, link_key)));
    if let Some(node) = repeat.filter(|node| limpet1 && node.state().record.credentials.limpet1) {
        node.update(plane, |record| record.credentials.bearer = bearer)?;
        return Ok(node);
    }
    match key.state() {
        KeyState::Used => return Err(refuse("SETUP_KEY_CONSUMED", "has already been used")),
        KeyState::Expired => return Err(refuse("SETUP_KEY_EXPIRED", "has expired")),
        _ => {}
    }
    let blank = || ApiError::new(StatusCode::BAD_REQUEST, "BAD_REQUEST", "the name is blank; give one with --name");
    let name = clean_name(&request.name.to_string()).ok_or_else(blank)?;
    let identity_key = request.public_key.to_string();
    json::parse::<ControlKey>(&identity_key)
        .ok_or_else(|| ApiError::invalid("publicKey must hold a public P-256 JWK"))?;
    if link_key.as_deref().map_or(limpet1, |key| Key::parse(key).is_none()) {
        return Err(ApiError::invalid("encryptPublicKey must be 32 bytes in unpadded URL-safe base64"));
    }
    // A reset board that awaits approval is expected to bring its old name along.
    let name = free_name(plane, name, request.name_is_default == Some(true) || key.approve)?;

    let id = new_id();
    let record = Record {
        id: id.clone(),
        name,
        tags: key.tags.clone(),
        admission: if key.approve { Admission::Pending } else { Admission::Approved },
        created_at: Time::now(),
        credentials: Credentials {
            node_id: id,
            limpet1,
            bearer,
            link_key,
            identity_key,
            setup_key_id: key.id.clone(),
            ..Credentials::default()
        },
        identity: Identity {
            os: request.os.to_string(),
            arch: clip(request.arch, 64),
            hostname: clip(request.hostname, 128),
            agent_version: clip(request.agent_version, 32),
            ..Identity::default()
        },
        ..Record::default()
    };
    key.used += 1;
    let mut batch = plane.store.batch();
    setup_keys::table(plane).put_in(&mut batch, &key_row, &key)?;
    plane.store.table(TABLE).put_in(&mut batch, &record.id, &record)?;
    batch.commit().map_err(anyhow::Error::from)?;
    let node = plane.nodes.insert(record);
    audit(plane, &Caller::plane(), "node.enroll", Some(&node), format_args!("setup key {}", key.id));
    node.announce(plane);
    Ok(node)
}

fn free_name(plane: &Plane, name: String, may_number: bool) -> ApiResult<String> {
    if plane.nodes.by_name(&name).is_none() {
        return Ok(name);
    }
    let stem: String = name.chars().take(56).collect();
    let mut numbered = (2..).map(|number| format!("{stem}-{number}")).take(if may_number { 1_000_000 } else { 0 });
    numbered.find(|name| plane.nodes.by_name(name).is_none()).ok_or_else(|| {
        ApiError::conflict(
            "NODE_NAME_TAKEN",
            format!("a node is already called \"{name}\"; choose another with --name"),
        )
    })
}
