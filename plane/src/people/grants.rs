//! What members may see and do: one grant for each user and node, tag or pane.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::rows::Row;
use super::users::{self, User};
use super::{Access, Caller, audit, expiry, short_id};
use crate::api::Routes;
use crate::nodes::clean_tags;
use crate::plane::{Change, Plane};
use crate::server::{ApiError, ApiResult, Json, Query};
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_grants, create_grant)).routes(routes!(revoke_grant))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Node,
    Tag,
    Pane,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    id: String,
    pub user: String,
    kind: Kind,
    /// A node's id, a tag, or a pane's id.
    target: String,
    access: Access,
    expires_at: Option<Time>,
    created_at: Time,
    created_by: String,
}

#[derive(Serialize, ToSchema)]
struct GrantView {
    #[serde(flatten)]
    grant: Grant,
    /// The target, with a node's name in place of its id.
    label: String,
}

fn key(user: &str, kind: Kind, target: &str) -> String {
    format!("{user}/{kind:?}/{target}")
}

impl Row for Grant {
    const TABLE: &'static str = "grants";

    fn key(&self) -> String {
        key(&self.user, self.kind, &self.target)
    }

    fn expires_at(&self) -> Option<Time> {
        self.expires_at
    }
}

impl Grant {
    fn view(self, plane: &Plane) -> GrantView {
        let node = plane.nodes.by_id(&self.target).filter(|_| self.kind == Kind::Node);
        GrantView { label: node.map_or_else(|| self.target.clone(), |node| node.name()), grant: self }
    }

    fn has_target(&self, plane: &Plane) -> bool {
        match self.kind {
            Kind::Node => plane.nodes.by_id(&self.target).is_some(),
            Kind::Pane => plane.panes.by_id(&self.target).is_some(),
            Kind::Tag => true,
        }
    }

    fn report(&self, plane: &Plane, caller: &Caller, action: &str) {
        let Self { user, kind, target, access, .. } = self;
        let node = match kind {
            Kind::Node => plane.nodes.by_id(target),
            Kind::Pane => plane.panes.by_id(target).and_then(|pane| plane.nodes.by_id(&pane.node_id)),
            Kind::Tag => None,
        };
        let until = self.expires_at.map(|at| format!(" until {at}")).unwrap_or_default();
        let what = format!("{user} may {access:?} {kind:?}").to_lowercase();
        let label = self.clone().view(plane).label;
        audit(plane, caller, action, node.as_deref(), format_args!("{what} {label}{until}"));
        plane.announce(Change::Rights);
    }
}

pub fn access(plane: &Plane, user: &str, kind: Kind, target: &str) -> Access {
    plane.people.grants.read(&key(user, kind, target), |grant| grant.access).unwrap_or(Access::None)
}

pub fn view_or_edit(access: Access) -> ApiResult<Access> {
    let grantable = matches!(access, Access::View | Access::Edit);
    grantable.then_some(access).ok_or_else(|| ApiError::invalid("access is \"view\" or \"edit\""))
}

pub fn expire(plane: &Plane) {
    for grant in plane.people.grants.take_expired() {
        grant.report(plane, &Caller::plane(), "grant.expire");
    }
    plane.people.grants.take(|grant| !grant.has_target(plane));
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewGrant {
    user: String,
    node: Option<String>,
    tag: Option<String>,
    pane: Option<String>,
    access: Access,
    /// Seconds; for ever unless given.
    ttl: Option<u64>,
}

/// Name one of `node`, `tag` and `pane`. It replaces the user's grant on that target.
#[utoipa::path(post, path = "/api/grants", responses((status = 201, body = GrantView)))]
async fn create_grant(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewGrant>,
) -> ApiResult<(StatusCode, Json<GrantView>)> {
    caller.admin()?;
    let one_target = || ApiError::invalid("name exactly one of a node, a tag and a pane");
    let (kind, target) = match (new.node, new.tag, new.pane) {
        (Some(node), None, None) => (Kind::Node, caller.node(plane, &node, Access::Admin)?.id.clone()),
        (None, Some(tag), None) => match &clean_tags(&[tag])?[..] {
            [tag] => (Kind::Tag, tag.clone()),
            _ => return Err(one_target()),
        },
        (None, None, Some(pane)) => (Kind::Pane, plane.panes.find(plane, &caller, &pane, Access::Admin)?.0.id),
        _ => return Err(one_target()),
    };
    let grant = Grant {
        id: short_id(),
        user: User::find(plane, &new.user)?.name,
        kind,
        target,
        access: view_or_edit(new.access)?,
        expires_at: new.ttl.map(expiry).transpose()?,
        created_at: Time::now(),
        created_by: caller.name.clone(),
    };
    plane.people.grants.put(&grant)?;
    grant.report(plane, &caller, "grant.create");
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(grant.view(plane))))
}

#[derive(Deserialize, IntoParams)]
struct GrantFilter {
    /// Grants on this node and on its tags.
    node: Option<String>,
    user: Option<String>,
}

/// A member sees their own.
#[utoipa::path(get, path = "/api/grants", params(GrantFilter), responses((status = 200, body = [GrantView])))]
async fn list_grants(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Query(filter): Query<GrantFilter>,
) -> ApiResult<Json<Vec<GrantView>>> {
    let user = filter.user.filter(|user| !user.is_empty()).map(|user| users::canonical(&user));
    let mut grants = plane.people.grants.matching(|grant| caller.oversees(&grant.user));
    grants.retain(|grant| grant.has_target(plane) && user.as_ref().is_none_or(|user| *user == grant.user));
    if let Some(node) = filter.node.filter(|node| !node.is_empty()) {
        let node = caller.node(plane, &node, Access::View)?;
        let tags = node.state().record.tags.clone();
        grants.retain(|grant| grant.target == node.id || grant.kind == Kind::Tag && tags.contains(&grant.target));
    }
    Ok(Json(grants.into_iter().map(|grant| grant.view(plane)).collect()))
}

/// Whatever rests on the grant is cut at once.
#[utoipa::path(delete, path = "/api/grants/{id}", responses((status = 204)))]
async fn revoke_grant(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    caller.admin()?;
    let grant = plane.people.grants.take(|grant| grant.id.eq_ignore_ascii_case(id.trim())).pop();
    let grant = grant.ok_or_else(|| ApiError::not_found("no such grant; `limpet user grants` shows their ids"))?;
    grant.report(plane, &caller, "grant.revoke");
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}
