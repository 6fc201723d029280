//! The caller of a route, and their rights. Rights are looked up on every use, so none outlives its grant.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, MatchedPath};
use axum::http::header;
use axum::http::request::Parts;
use serde::{Deserialize, Serialize};
use smol::future::or;
use utoipa::ToSchema;

use super::grants::{self, Kind};
use super::guard::Address;
use super::users::Role;
use super::{sessions, tokens};
use crate::keys::hash_secret;
use crate::nodes::Node;
use crate::panes::Pane;
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Peer};

/// Whoever can open the socket in the data directory.
pub const LOCAL: &str = "local";
pub const PLANE: &str = "plane";
pub const GUEST: &str = "guest";
/// The one route that a share opens.
const ATTACH: &str = "/api/panes/{id}/attach";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Access {
    None,
    View,
    Edit,
    Admin,
}

/// Each string is the key of a row, and the credential lasts as long as that row.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Credential {
    Inherent,
    Session(String),
    Token(String),
    Share(String),
}

/// An authenticated caller. Take it as a handler's first argument, so that a stranger learns nothing else.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub(super) credential: Credential,
    pub(super) address: Option<IpAddr>,
    /// As of the request. A long-lived task asks [`Caller::access`].
    is_admin: bool,
}

impl FromRequestParts<&'static Plane> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, plane: &&'static Plane) -> ApiResult<Self> {
        if let Some(Peer::Local) = parts.extensions.get() {
            return Ok(Self::named(plane, LOCAL, None));
        }
        let stranger = || ApiError::unauthorized("not signed in; sign in to the console, or run `limpet login`");
        let (name, credential) = identify(plane, parts).ok_or_else(stranger)?;
        let caller = Self { credential, ..Self::named(plane, &name, Address::of(parts).0) };
        if !caller.is_valid(plane) {
            return Err(stranger());
        }
        let route = parts.extensions.get().map(MatchedPath::as_str);
        if matches!(caller.credential, Credential::Share(_)) && route != Some(ATTACH) {
            return Err(ApiError::forbidden("a shared link opens its one terminal, and nothing else"));
        }
        Ok(caller)
    }
}

fn identify(plane: &Plane, parts: &Parts) -> Option<(String, Credential)> {
    // A reverse proxy may ask for a password of its own, so another scheme is not ours to judge.
    let authorization = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    if let Some((_, token)) = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        let key = hash_secret(token.trim());
        return Some((tokens::owner(plane, &key)?, Credential::Token(key)));
    }
    sessions::offered(parts).into_iter().find_map(|key| {
        match plane.people.sessions.read(&key, |session| session.user.clone()) {
            Some(user) => Some((user, Credential::Session(key))),
            None => Some((plane.people.shares.read(&key, |share| share.guest())?, Credential::Share(key))),
        }
    })
}

/// `None` for a user who is disabled or gone.
fn role(plane: &Plane, name: &str) -> Option<Role> {
    match name {
        LOCAL | PLANE => Some(Role::Admin),
        _ => plane.people.users.read(name, |user| (!user.disabled).then_some(user.role))?,
    }
}

impl Caller {
    /// The plane itself, for audit entries that no person caused.
    pub fn plane() -> Self {
        Self { name: PLANE.into(), credential: Credential::Inherent, address: None, is_admin: true }
    }

    /// A user with their present rights and no credential, for work that is done later in their name.
    pub fn named(plane: &Plane, name: &str, address: Option<IpAddr>) -> Self {
        let is_admin = role(plane, name) == Some(Role::Admin);
        Self { name: name.into(), credential: Credential::Inherent, address, is_admin }
    }

    pub fn admin(&self) -> ApiResult<()> {
        self.is_admin.then_some(()).ok_or_else(|| ApiError::forbidden("only an admin may do that; ask one"))
    }

    /// Whether a row that belongs to `owner` is the caller's to see and remove.
    pub(super) fn oversees(&self, owner: &str) -> bool {
        self.is_admin || self.name == owner
    }

    /// Whether the credential still holds.
    pub fn is_valid(&self, plane: &Plane) -> bool {
        let people = &plane.people;
        let held = match &self.credential {
            Credential::Inherent => Some(()),
            Credential::Session(key) => people.sessions.read(key, |_| ()),
            Credential::Token(key) => people.tokens.read(key, |_| ()),
            Credential::Share(key) => return people.shares.read(key, |_| ()).is_some(),
        };
        held.and(role(plane, &self.name)).is_some()
    }

    /// Call it without the node's state locked.
    pub fn access(&self, plane: &Plane, node: &Node) -> Access {
        match role(plane, &self.name) {
            None => Access::None,
            Some(Role::Admin) => Access::Admin,
            Some(Role::Member) => {
                let granted = |kind, target: &str| grants::access(plane, &self.name, kind, target);
                let by_tag = node.state().record.tags.iter().map(|tag| granted(Kind::Tag, tag)).max();
                granted(Kind::Node, &node.id).max(by_tag.unwrap_or(Access::None))
            }
        }
    }

    pub fn pane_access(&self, plane: &Plane, node: &Node, pane: &Pane) -> Access {
        match &self.credential {
            Credential::Share(key) => {
                let share = plane.people.shares.get(key).filter(|share| share.view.pane == pane.id);
                share.filter(|share| share.is_backed(plane, node, pane)).map_or(Access::None, |share| share.view.access)
            }
            _ if role(plane, &self.name).is_none() => Access::None,
            _ => self.access(plane, node).max(grants::access(plane, &self.name, Kind::Pane, &pane.id)),
        }
    }

    /// Finds a node by name or id, if the caller has at least this access to it.
    pub fn node(&self, plane: &Plane, wanted: &str, needed: Access) -> ApiResult<Arc<Node>> {
        let node = plane.nodes.find(wanted, |node| self.access(plane, node) > Access::None)?;
        if self.access(plane, &node) < needed {
            return Err(ApiError::forbidden("you may not do that to this node; ask an admin"));
        }
        Ok(node)
    }

    /// Resolves once the caller's credential has ended, or `allowed` no longer holds.
    pub async fn lost(&self, plane: &'static Plane, allowed: impl Fn() -> bool + Send) {
        loop {
            let people_changed = plane.people.changed.listen();
            if !self.is_valid(plane) || !allowed() {
                return;
            }
            if role(plane, &self.name) == Some(Role::Admin) {
                people_changed.await;
            } else {
                // A grant by tag ends when the node loses the tag.
                let mut nodes = plane.watch();
                or(people_changed, async { drop(nodes.recv().await) }).await;
            }
        }
    }
}
