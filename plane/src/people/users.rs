//! Accounts, and the admins' routes for them.

use std::net::IpAddr;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::caller::{GUEST, LOCAL, PLANE};
use super::rows::Row;
use super::totp::Totp;
use super::{Caller, audit, links, password};
use crate::api::Routes;
use crate::plane::{Change, Plane};
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

pub const MAX_NAME: usize = 64;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_users, add_user)).routes(routes!(change_user, delete_user))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Admin,
    #[default]
    Member,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct User {
    pub name: String,
    pub role: Role,
    pub disabled: bool,
    /// A PHC string.
    pub password: Option<String>,
    pub totp: Option<Totp>,
    /// Shown to the user, and not yet confirmed with a code.
    pub offered_totp: Option<Totp>,
    pub created_at: Time,
    pub last_sign_in: Option<Time>,
    /// Where the last few sign-ins came from.
    pub addresses: Vec<IpAddr>,
}

impl Row for User {
    const TABLE: &'static str = "users";

    fn key(&self) -> String {
        self.name.clone()
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UserView {
    pub name: String,
    pub role: Role,
    totp: bool,
    has_password: bool,
    disabled: bool,
    created_at: Time,
    last_sign_in: Option<Time>,
}

impl User {
    pub fn new(name: &str, role: Role) -> ApiResult<Self> {
        let name = canonical(name);
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(allowed) || name.len() > MAX_NAME
        {
            let rule = "a letter or digit, then up to 63 letters, digits or any of . _ - @";
            return Err(ApiError::invalid(format!("a user's name is {rule}")));
        }
        if [LOCAL, PLANE, GUEST].contains(&name.as_str()) {
            return Err(ApiError::invalid(format!("the audit log uses the name \"{name}\"; choose another")));
        }
        Ok(Self { name, role, created_at: Time::now(), ..Self::default() })
    }

    pub fn find(plane: &Plane, name: &str) -> ApiResult<Self> {
        let name = canonical(name);
        let missing = || ApiError::not_found(format!("no user is called \"{name}\"; `limpet user list` shows them"));
        plane.people.users.get(&name).ok_or_else(missing)
    }

    pub fn is_active_admin(&self) -> bool {
        self.role == Role::Admin && !self.disabled
    }

    pub fn view(&self) -> UserView {
        UserView {
            name: self.name.clone(),
            role: self.role,
            totp: self.totp.is_some(),
            has_password: self.password.is_some(),
            disabled: self.disabled,
            created_at: self.created_at,
            last_sign_in: self.last_sign_in,
        }
    }
}

/// A name as it is stored. One that is too long stays too long.
pub fn canonical(name: &str) -> String {
    name.trim().chars().take(MAX_NAME + 1).collect::<String>().to_ascii_lowercase()
}

pub fn name_taken(name: &str) -> ApiError {
    ApiError::conflict("NAME_TAKEN", format!("there is already a user called \"{name}\"; choose another name"))
}

fn spare_last_admin(plane: &Plane, user: &User) -> ApiResult<()> {
    if user.is_active_admin() && plane.people.users.matching(User::is_active_admin).len() == 1 {
        return Err(ApiError::conflict("LAST_ADMIN", format!("{} is the last admin; make another first", user.name)));
    }
    Ok(())
}

#[utoipa::path(get, path = "/api/users", responses((status = 200, body = [UserView])))]
async fn list_users(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Vec<UserView>>> {
    caller.admin()?;
    Ok(Json(plane.people.users.matching(|_| true).iter().map(User::view).collect()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewUser {
    name: String,
    #[serde(default)]
    role: Role,
    password: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct AddedUser {
    #[serde(flatten)]
    user: UserView,
    /// Where a user who was given no password chooses one.
    link: Option<String>,
}

#[utoipa::path(post, path = "/api/users", responses((status = 201, body = AddedUser)))]
async fn add_user(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewUser>,
) -> ApiResult<(StatusCode, Json<AddedUser>)> {
    caller.admin()?;
    let mut user = User::new(&new.name, new.role)?;
    if let Some(password) = new.password {
        user.password = Some(password::hash(password).await?);
    }
    if plane.people.users.get(&user.name).is_some() {
        return Err(name_taken(&user.name));
    }
    plane.people.users.put(&user)?;
    let link = user.password.is_none().then(|| links::for_user(plane, &user)).transpose()?.map(|link| link.url);
    audit(plane, &caller, "user.add", None, format!("{} as {:?}", user.name, user.role).to_lowercase());
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(AddedUser { user: user.view(), link })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UserChange {
    role: Option<Role>,
    /// Ends the user's sessions and links, and suspends their tokens.
    disabled: Option<bool>,
    /// Only `false`, for a user who has lost their authenticator.
    totp: Option<bool>,
}

#[utoipa::path(patch, path = "/api/users/{name}", responses((status = 200, body = UserView)))]
async fn change_user(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(name): Path<String>,
    Json(change): Json<UserChange>,
) -> ApiResult<Json<UserView>> {
    caller.admin()?;
    if change.totp == Some(true) {
        return Err(ApiError::invalid("only the user can turn one-time codes on, from their own account's page"));
    }
    let before = User::find(plane, &name)?;
    let user = User {
        role: change.role.unwrap_or(before.role),
        disabled: change.disabled.unwrap_or(before.disabled),
        totp: before.totp.clone().filter(|_| change.totp.is_none()),
        ..before.clone()
    };
    if !user.is_active_admin() {
        spare_last_admin(plane, &before)?;
    }
    plane.people.users.put(&user)?;
    if user.disabled {
        sign_out_everywhere(plane, &user.name);
    }
    let state = if user.disabled { "disabled" } else { "enabled" };
    let codes = if change.totp.is_some() { ", one-time codes off" } else { "" };
    audit(
        plane,
        &caller,
        "user.change",
        None,
        format!("{}: {:?}, {state}{codes}", user.name, user.role).to_lowercase(),
    );
    plane.announce(Change::Rights);
    plane.store.sync().await?;
    Ok(Json(user.view()))
}

/// Also removes the user's sessions, tokens, grants and shares.
#[utoipa::path(delete, path = "/api/users/{name}", responses((status = 204)))]
async fn delete_user(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(name): Path<String>,
) -> ApiResult<StatusCode> {
    caller.admin()?;
    let user = User::find(plane, &name)?;
    spare_last_admin(plane, &user)?;
    let (people, name) = (&plane.people, user.name);
    // The user goes last, so that a crash leaves nothing for a later user of this name to inherit.
    sign_out_everywhere(plane, &name);
    people.tokens.take(|token| token.view.user == name);
    people.grants.take(|grant| grant.user == name);
    super::shares::end(plane, &caller, "share.revoke", people.shares.take(|share| share.view.created_by == name));
    people.users.take(|user| user.name == name);
    audit(plane, &caller, "user.delete", None, &name);
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn sign_out_everywhere(plane: &Plane, name: &str) {
    plane.people.sessions.take(|session| session.user == name);
    plane.people.links.take(|link| link.user.as_deref() == Some(name));
}
