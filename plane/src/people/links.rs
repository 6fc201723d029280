//! One-time links: the first admin's, invitations, new passwords, and the demo's.

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::guard::Address;
use super::rows::Row;
use super::sessions::SetCookie;
use super::sign_in::{STRANGER_BODY, SignedIn, start_session};
use super::users::{self, Role, User};
use super::{Caller, DAY_S, audit, console_url, password};
use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

const LIFETIME_S: u64 = 3 * DAY_S;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(inspect_link))
        .routes(routes!(welcome))
        .layer(STRANGER_BODY)
        .routes(routes!(create_link))
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    hash: String,
    /// `None` makes the first admin.
    pub user: Option<String>,
    needs_password: bool,
    expires_at: Time,
}

impl Row for Link {
    const TABLE: &'static str = "links";

    fn key(&self) -> String {
        self.hash.clone()
    }

    fn expires_at(&self) -> Option<Time> {
        Some(self.expires_at)
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct IssuedLink {
    pub url: String,
    expires_at: Time,
}

/// Replaces any earlier link for the same user.
fn issue(plane: &Plane, user: Option<String>, needs_password: bool) -> ApiResult<IssuedLink> {
    let (secret, expires_at) = (new_secret("lpl_"), Time::now().plus_seconds(LIFETIME_S));
    plane.people.links.take(|link| link.user == user);
    plane.people.links.put(&Link { hash: hash_secret(&secret), user, needs_password, expires_at })?;
    Ok(IssuedLink { url: console_url(plane, "link", &secret), expires_at })
}

pub fn for_user(plane: &Plane, user: &User) -> ApiResult<IssuedLink> {
    if user.disabled {
        return Err(ApiError::conflict("USER_DISABLED", format!("run `limpet user enable {}` first", user.name)));
    }
    issue(plane, Some(user.name.clone()), true)
}

pub fn needs_admin(plane: &Plane) -> bool {
    plane.people.users.matching(|user| user.is_active_admin() && user.password.is_some()).is_empty()
}

/// For `limpet serve` to print, until an admin has a password.
pub fn first_admin_link(plane: &Plane) -> ApiResult<Option<String>> {
    needs_admin(plane).then(|| Ok(issue(plane, None, true)?.url)).transpose()
}

/// Signs in as the oldest admin with no questions. If there is none, it makes one who has no password.
pub fn demo_link(plane: &Plane) -> ApiResult<String> {
    let users = &plane.people.users;
    let admin = match users.matching(User::is_active_admin).into_iter().min_by_key(|user| user.created_at) {
        Some(admin) => admin,
        None if users.get("admin").is_some() => return Ok(issue(plane, None, true)?.url),
        None => User::new("admin", Role::Admin)?,
    };
    users.put(&admin)?;
    Ok(issue(plane, Some(admin.name), false)?.url)
}

fn find(plane: &Plane, token: &str) -> ApiResult<Link> {
    let link = plane.people.links.get(&hash_secret(token.trim()));
    link.filter(|link| link.user.is_some() || needs_admin(plane)).ok_or_else(|| {
        ApiError::not_found(
            "this link is used or has expired; ask an admin, or run `limpet user link` on the plane's host",
        )
    })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLink {
    /// Leave it out for the first admin's link.
    user: Option<String>,
}

/// A link that lets one user choose a password and sign in. It is good once, for three days.
#[utoipa::path(post, path = "/api/links", responses((status = 201, body = IssuedLink)))]
async fn create_link(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewLink>,
) -> ApiResult<(StatusCode, Json<IssuedLink>)> {
    caller.admin()?;
    let link = match &new.user {
        Some(name) => for_user(plane, &User::find(plane, name)?)?,
        None if needs_admin(plane) => issue(plane, None, true)?,
        None => {
            return Err(ApiError::conflict(
                "HAS_ADMIN",
                "the plane has an admin; name the user: `limpet user link NAME`",
            ));
        }
    };
    audit(plane, &caller, "user.link", None, new.user.as_deref().unwrap_or("the first admin"));
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(link)))
}

#[derive(Deserialize, ToSchema)]
struct Welcome {
    token: String,
    /// For the first admin.
    name: Option<String>,
    password: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct LinkState {
    /// Null for the first admin, who chooses it.
    name: Option<String>,
    needs_password: bool,
}

/// Says what a link is for, without spending it.
#[utoipa::path(post, path = "/api/auth/link", security(()), responses((status = 200, body = LinkState)))]
async fn inspect_link(State(plane): State<&'static Plane>, Json(offer): Json<Welcome>) -> ApiResult<Json<LinkState>> {
    find(plane, &offer.token).map(|link| Json(LinkState { name: link.user, needs_password: link.needs_password }))
}

/// Spends a link. A refusal leaves it good.
#[utoipa::path(post, path = "/api/auth/welcome", security(()), responses((status = 200, body = SignedIn)))]
async fn welcome(
    State(plane): State<&'static Plane>,
    Address(address): Address,
    Json(offer): Json<Welcome>,
) -> ApiResult<(SetCookie, Json<SignedIn>)> {
    let hash = match find(plane, &offer.token)?.needs_password {
        true => Some(password::hash(offer.password.unwrap_or_default()).await?),
        false => None,
    };
    // Again, since another request may have spent it during the hash.
    let link = find(plane, &offer.token)?;
    let mut user = match &link.user {
        Some(name) => User::find(plane, name)?,
        None => first_admin(plane, &offer.name.unwrap_or_default())?,
    };
    if hash.is_some() {
        user.password = hash;
        users::sign_out_everywhere(plane, &user.name);
    }
    plane.people.links.take(|other| other.hash == link.hash);
    start_session(plane, user, address, "one-time link").await
}

/// It may take over an admin who has no password, such as the demo's.
fn first_admin(plane: &Plane, name: &str) -> ApiResult<User> {
    let new = User::new(name, Role::Admin)?;
    match plane.people.users.get(&new.name) {
        None => Ok(new),
        Some(present) if present.is_active_admin() => Ok(present),
        Some(_) => Err(users::name_taken(&new.name)),
    }
}
