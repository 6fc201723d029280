//! API tokens. A token has its user's rights, and the store keeps only its hash.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::caller::Credential;
use super::rows::Row;
use super::users::User;
use super::{Caller, audit, expiry, short_id};
use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

const MAX_EACH: usize = 200;
/// `lastUsed` is this coarse, so that calls do not write.
const USE_GRAIN_S: u64 = 600;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_tokens, create_token)).routes(routes!(revoke_token))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub hash: String,
    #[serde(flatten)]
    pub view: TokenView,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenView {
    id: String,
    name: String,
    pub user: String,
    created_at: Time,
    expires_at: Option<Time>,
    last_used: Option<Time>,
}

#[derive(Serialize, ToSchema)]
pub struct IssuedToken {
    #[serde(flatten)]
    view: TokenView,
    /// Shown only here.
    token: String,
}

impl Row for Token {
    const TABLE: &'static str = "tokens";

    fn key(&self) -> String {
        self.hash.clone()
    }

    fn expires_at(&self) -> Option<Time> {
        self.view.expires_at
    }
}

/// The user of the token with this hash, which counts as used.
pub fn owner(plane: &Plane, hash: &str) -> Option<String> {
    let mut token = plane.people.tokens.get(hash)?;
    if token.view.last_used.is_none_or(|at| at.elapsed().as_secs() > USE_GRAIN_S) {
        token.view.last_used = Some(Time::now());
        let _still_valid_on_a_full_disk = plane.people.tokens.put(&token);
    }
    Some(token.view.user)
}

pub async fn issue(
    plane: &Plane,
    caller: &Caller,
    user: &str,
    name: &str,
    expires_at: Option<Time>,
) -> ApiResult<(StatusCode, Json<IssuedToken>)> {
    let name = name.trim().to_owned();
    if !(1..=100).contains(&name.chars().count()) {
        return Err(ApiError::invalid("give the token a name of up to 100 characters that says what uses it"));
    }
    if plane.people.tokens.matching(|token| token.view.user == user).len() >= MAX_EACH {
        return Err(ApiError::conflict("LIMIT_REACHED", format!("{user} has {MAX_EACH} tokens; revoke some first")));
    }
    let view =
        TokenView { id: short_id(), name, user: user.into(), created_at: Time::now(), expires_at, last_used: None };
    let token = new_secret("lpt_");
    plane.people.tokens.put(&Token { hash: hash_secret(&token), view: view.clone() })?;
    audit(plane, caller, "token.create", None, format_args!("{} for {user}: {}", view.id, view.name));
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(IssuedToken { view, token })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewToken {
    name: String,
    /// Seconds. A token never outlives the token that made it.
    ttl: Option<u64>,
    /// An admin may name another user.
    user: Option<String>,
}

#[utoipa::path(post, path = "/api/tokens", responses((status = 201, body = IssuedToken)))]
async fn create_token(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewToken>,
) -> ApiResult<(StatusCode, Json<IssuedToken>)> {
    let user = match &new.user {
        Some(name) => caller.admin().and_then(|()| User::find(plane, name))?.name,
        None => caller.name.clone(),
    };
    let inherited = match &caller.credential {
        Credential::Token(key) => plane.people.tokens.read(key, Token::expires_at).flatten(),
        _ => None,
    };
    let expires_at = new.ttl.map(expiry).transpose()?.into_iter().chain(inherited).min();
    issue(plane, &caller, &user, &new.name, expires_at).await
}

/// The caller's own, newest first. An admin sees everyone's.
#[utoipa::path(get, path = "/api/tokens", responses((status = 200, body = [TokenView])))]
async fn list_tokens(caller: Caller, State(plane): State<&'static Plane>) -> Json<Vec<TokenView>> {
    let mut tokens = plane.people.tokens.matching(|token| caller.oversees(&token.view.user));
    tokens.sort_by_key(|token| std::cmp::Reverse(token.view.created_at));
    Json(tokens.into_iter().map(|token| token.view).collect())
}

/// Whatever the token has open is cut.
#[utoipa::path(delete, path = "/api/tokens/{id}", responses((status = 204)))]
async fn revoke_token(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    let named = |token: &Token| token.view.id.eq_ignore_ascii_case(id.trim()) && caller.oversees(&token.view.user);
    let token = plane.people.tokens.take(named).pop();
    let view = token.ok_or_else(|| ApiError::not_found("no such token; `limpet token list` shows their ids"))?.view;
    audit(plane, &caller, "token.revoke", None, format_args!("{} of {}: {}", view.id, view.user, view.name));
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}
