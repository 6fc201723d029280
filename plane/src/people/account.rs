//! What users do to their own accounts.

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::caller::Credential;
use super::totp::Totp;
use super::users::{Role, User, UserView};
use super::{Caller, audit, password, sign_in};
use crate::api::Routes;
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(me)).routes(routes!(change_password)).routes(routes!(
        offer_totp,
        confirm_totp,
        remove_totp
    ))
}

/// A stolen session is not enough to take an account over. Only the demo's admin has no password to ask for.
async fn reauthenticate(plane: &Plane, caller: &Caller, password: String) -> ApiResult<User> {
    let user = User::find(plane, &caller.name)?;
    if user.password.is_none() && matches!(caller.credential, Credential::Session(_)) {
        return Ok(user);
    }
    let user = sign_in::attempt(plane, &caller.name, password, caller.address, |_| Ok(true)).await?;
    user.ok_or_else(|| ApiError::forbidden("that is not your present password"))
}

async fn save(plane: &Plane, caller: &Caller, user: &User, action: &str) -> ApiResult<StatusCode> {
    plane.people.users.put(user)?;
    audit(plane, caller, action, None, "");
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[utoipa::path(get, path = "/api/me", responses((status = 200, body = UserView)))]
async fn me(caller: Caller, State(plane): State<&'static Plane>) -> Json<UserView> {
    let user = plane.people.users.get(&caller.name);
    Json(user.unwrap_or(User { name: caller.name, role: Role::Admin, ..User::default() }).view())
}

#[derive(Deserialize, ToSchema)]
struct NewPassword {
    #[serde(default)]
    current: String,
    password: String,
}

/// Ends the user's other sessions. Their tokens stay.
#[utoipa::path(post, path = "/api/me/password", responses((status = 204)))]
async fn change_password(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewPassword>,
) -> ApiResult<StatusCode> {
    let hash = password::hash(new.password).await?;
    let user = User { password: Some(hash), ..reauthenticate(plane, &caller, new.current).await? };
    let is_this = |hash: &str| caller.credential == Credential::Session(hash.into());
    plane.people.sessions.take(|session| session.user == user.name && !is_this(&session.hash));
    plane.people.links.take(|link| link.user.as_ref() == Some(&user.name));
    save(plane, &caller, &user, "user.password").await
}

#[derive(Deserialize, ToSchema)]
struct Password {
    #[serde(default)]
    password: String,
}

#[derive(Serialize, ToSchema)]
struct TotpOffer {
    secret: String,
    uri: String,
}

/// A secret for an authenticator. It counts once a code has confirmed it.
#[utoipa::path(post, path = "/api/me/totp", responses((status = 200, body = TotpOffer)))]
async fn offer_totp(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(Password { password }): Json<Password>,
) -> ApiResult<Json<TotpOffer>> {
    let (user, totp) = (reauthenticate(plane, &caller, password).await?, Totp::generate());
    let offer = TotpOffer { secret: totp.secret.clone(), uri: totp.uri(&user.name) };
    plane.people.users.put(&User { offered_totp: Some(totp), ..user })?;
    Ok(Json(offer))
}

#[derive(Deserialize, ToSchema)]
struct Code {
    code: String,
}

#[utoipa::path(put, path = "/api/me/totp", responses((status = 204)))]
async fn confirm_totp(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(Code { code }): Json<Code>,
) -> ApiResult<StatusCode> {
    let mut user = User::find(plane, &caller.name)?;
    let mut totp = user.offered_totp.take().ok_or_else(|| ApiError::invalid("ask for a secret first"))?;
    if !totp.accept(&code, Time::now().0 / 1000) {
        return Err(ApiError::invalid("that code is wrong; check the clocks of the phone and the plane"));
    }
    save(plane, &caller, &User { totp: Some(totp), ..user }, "user.totp-on").await
}

#[utoipa::path(delete, path = "/api/me/totp", responses((status = 204)))]
async fn remove_totp(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(Password { password }): Json<Password>,
) -> ApiResult<StatusCode> {
    let user = User { totp: None, offered_totp: None, ..reauthenticate(plane, &caller, password).await? };
    save(plane, &caller, &user, "user.totp-off").await
}
