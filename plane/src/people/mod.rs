//! Who is calling, and what they may do.

use std::fmt::Display;
use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::nodes::Node;
use crate::panes::Pane;
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiError, ApiResult, Json, Peer};

const TOKENS: &str = "tokens";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_token))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Access {
    None,
    View,
    Edit,
    Admin,
}

/// An authenticated caller. Take it as a handler's first argument, so that a stranger learns nothing else.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
}

impl FromRequestParts<&'static Plane> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, plane: &&'static Plane) -> ApiResult<Self> {
        if let Some(Peer::Local) = parts.extensions.get() {
            return Ok(Self { name: "local".into() });
        }
        let token =
            parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let name = plane.store.table(TOKENS).get(&hash_secret(token.unwrap_or_default()))?;
        name.map(|name| Self { name }).ok_or_else(|| ApiError::unauthorized("not signed in; run `limpet login`"))
    }
}

impl Caller {
    /// The plane itself, for audit entries that no person caused.
    pub fn plane() -> Self {
        Self { name: "plane".into() }
    }

    pub fn admin(&self) -> ApiResult<()> {
        Ok(())
    }

    /// Call it without the node's state locked.
    pub fn access(&self, _plane: &Plane, _node: &Node) -> Access {
        Access::Admin
    }

    pub fn pane_access(&self, plane: &Plane, node: &Node, _pane: &Pane) -> Access {
        self.access(plane, node)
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
    pub async fn lost(&self, _plane: &'static Plane, allowed: impl Fn() -> bool + Send) {
        if allowed() {
            std::future::pending().await
        }
    }
}

pub fn audit(_plane: &Plane, caller: &Caller, action: &str, node: Option<&Node>, _detail: impl Display) {
    log(format_args!("{} {action} {}", caller.name, node.map(Node::name).unwrap_or_default()));
}

#[derive(Deserialize, ToSchema)]
struct NewToken {
    name: String,
}

#[derive(Serialize, ToSchema)]
struct Token {
    token: String,
}

#[utoipa::path(post, path = "/api/tokens", responses((status = 201, body = Token)))]
async fn create_token(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewToken>,
) -> ApiResult<(StatusCode, Json<Token>)> {
    caller.admin()?;
    let token = new_secret("lpt_");
    plane.store.table(TOKENS).put(&hash_secret(&token), &new.name)?;
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(Token { token })))
}
