//! Links that open one terminal to someone with no account.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::caller::GUEST;
use super::grants::view_or_edit;
use super::rows::Row;
use super::sessions::{self, SetCookie};
use super::sign_in::STRANGER_BODY;
use super::{Access, Caller, audit, console_url, expiry, short_id};
use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::nodes::Node;
use crate::panes::{self, Pane};
use crate::plane::Plane;
use crate::runtime::spawn;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

const DEFAULT_TTL_S: u64 = 900;
const MAX_EACH: usize = 200;

pub fn routes() -> Routes {
    let open = Routes::new().routes(routes!(enter_share)).layer(STRANGER_BODY);
    open.routes(routes!(list_shares, create_share)).routes(routes!(revoke_share))
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    hash: String,
    node_id: String,
    /// The pane was started for this share, and ends with it.
    owns_pane: bool,
    #[serde(flatten)]
    pub view: ShareView,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShareView {
    id: String,
    pub pane: String,
    /// The node's name when it was shared.
    node: String,
    pub access: Access,
    pub created_by: String,
    created_at: Time,
    expires_at: Time,
}

impl Row for Share {
    const TABLE: &'static str = "shares";

    fn key(&self) -> String {
        self.hash.clone()
    }

    fn expires_at(&self) -> Option<Time> {
        Some(self.view.expires_at)
    }
}

impl Share {
    /// No user's name holds a colon.
    pub fn guest(&self) -> String {
        format!("{GUEST}:{}", self.view.id)
    }

    /// A share gives nothing that its maker has lost.
    pub fn is_backed(&self, plane: &Plane, node: &Node, pane: &Pane) -> bool {
        Caller::named(plane, &self.view.created_by, None).pane_access(plane, node, pane) >= Access::Edit
    }

    fn is_open(&self, plane: &Plane) -> bool {
        let found = plane.nodes.by_id(&self.node_id).zip(plane.panes.by_id(&self.view.pane));
        found.is_some_and(|(node, pane)| self.is_backed(plane, &node, &pane))
    }
}

pub fn expire(plane: &'static Plane) {
    let shares = &plane.people.shares;
    let mut over = shares.take_expired();
    for orphan in shares.matching(|_| true).iter().filter(|share| !share.is_open(plane)) {
        over.extend(shares.take(|share| share.hash == orphan.hash));
    }
    end(plane, &Caller::plane(), "share.expire", over);
}

/// Finishes with shares that have been removed.
pub fn end(plane: &'static Plane, caller: &Caller, action: &str, shares: Vec<Share>) {
    for share in shares {
        let node = plane.nodes.by_id(&share.node_id);
        audit(plane, caller, action, node.as_deref(), format_args!("{} of pane {}", share.view.id, share.view.pane));
        if share.owns_pane {
            spawn(async move { drop(panes::kill(Caller::plane(), State(plane), Path(share.view.pane)).await) })
                .detach();
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewShare {
    /// Starts a shell there, which is closed when the share ends.
    node: Option<String>,
    /// Or a pane that is already running, and stays.
    pane: Option<String>,
    /// `edit` unless given.
    access: Option<Access>,
    /// Seconds; 15 minutes unless given.
    ttl: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct IssuedShare {
    #[serde(flatten)]
    share: ShareView,
    /// Shown only here.
    url: String,
}

#[utoipa::path(post, path = "/api/shares", responses((status = 201, body = IssuedShare)))]
async fn create_share(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewShare>,
) -> ApiResult<(StatusCode, Json<IssuedShare>)> {
    let (access, ttl) = (view_or_edit(new.access.unwrap_or(Access::Edit))?, new.ttl.unwrap_or(DEFAULT_TTL_S));
    expiry(ttl)?;
    if plane.people.shares.matching(|share| share.view.created_by == caller.name).len() >= MAX_EACH {
        return Err(ApiError::conflict("LIMIT_REACHED", format!("you have {MAX_EACH} shares; revoke some first")));
    }
    let owns_pane = new.node.is_some();
    let pane = match (new.node, new.pane) {
        (None, Some(pane)) => pane,
        (Some(node), None) => {
            panes::launch(caller.clone(), State(plane), Path(node), Json(Default::default())).await?.1.0.id
        }
        _ => return Err(ApiError::invalid("name either a node or a pane")),
    };
    let (pane, node) = plane.panes.find(plane, &caller, &pane, Access::Edit)?;
    let view = ShareView {
        id: short_id(),
        pane: pane.id.clone(),
        node: node.name(),
        access,
        created_by: caller.name.clone(),
        created_at: Time::now(),
        expires_at: expiry(ttl)?,
    };
    let secret = new_secret(&new_secret(""));
    let share = Share { hash: hash_secret(&secret), node_id: node.id.clone(), owns_pane, view };
    plane.people.shares.put(&share)?;
    let ShareView { id, pane, expires_at, .. } = &share.view;
    let verb = if access == Access::Edit { "type in" } else { "watch" };
    audit(plane, &caller, "share.create", Some(&node), format_args!("{id} may {verb} pane {pane} until {expires_at}"));
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(IssuedShare { share: share.view, url: console_url(plane, "share", &secret) })))
}

/// The caller's own, newest first. An admin sees everyone's.
#[utoipa::path(get, path = "/api/shares", responses((status = 200, body = [ShareView])))]
async fn list_shares(caller: Caller, State(plane): State<&'static Plane>) -> Json<Vec<ShareView>> {
    let mut shares = plane.people.shares.matching(|share| caller.oversees(&share.view.created_by));
    shares.sort_by_key(|share| std::cmp::Reverse(share.view.created_at));
    Json(shares.into_iter().filter(|share| share.is_open(plane)).map(|share| share.view).collect())
}

#[utoipa::path(delete, path = "/api/shares/{id}", responses((status = 204)))]
async fn revoke_share(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    let named =
        |share: &Share| share.view.id.eq_ignore_ascii_case(id.trim()) && caller.oversees(&share.view.created_by);
    let shares = plane.people.shares.take(named);
    if shares.is_empty() {
        return Err(ApiError::not_found("no such share; `limpet share list` shows their ids"));
    }
    end(plane, &caller, "share.revoke", shares);
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
struct ShareToken {
    token: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Entered {
    /// With the cookie, it opens `/api/panes/{pane}/attach`.
    proof: String,
    pane: String,
    node: String,
    access: Access,
    expires_at: Time,
}

#[utoipa::path(post, path = "/api/auth/share", security(()), responses((status = 200, body = Entered)))]
async fn enter_share(
    State(plane): State<&'static Plane>,
    Json(ShareToken { token }): Json<ShareToken>,
) -> ApiResult<(SetCookie, Json<Entered>)> {
    let share = plane.people.shares.get(&hash_secret(token.trim())).filter(|share| share.is_open(plane));
    let share = share.ok_or_else(|| ApiError::not_found("this link has expired or was revoked; ask for a new one"))?;
    let ShareView { pane, node, access, expires_at, .. } = share.view;
    let (cookie, proof) = sessions::split(plane, token.trim(), expires_at);
    Ok((cookie, Json(Entered { proof, pane, node, access, expires_at })))
}
