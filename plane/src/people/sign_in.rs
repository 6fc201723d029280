//! Trading a password for a session or a token.

use std::net::IpAddr;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::caller::Credential;
use super::guard::Address;
use super::sessions::{self, SetCookie};
use super::tokens::{self, IssuedToken};
use super::users::{self, User, UserView};
use super::{Caller, audit, links, password};
use crate::api::Routes;
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

/// The largest body that a stranger may send.
pub const STRANGER_BODY: DefaultBodyLimit = DefaultBodyLimit::max(8 * 1024);
/// `limpet login` knows this message.
pub const CODE_REQUIRED: &str = "enter the code from your authenticator";
const KEPT_ADDRESSES: usize = 8;

pub fn routes() -> Routes {
    let open = Routes::new().routes(routes!(auth_state)).routes(routes!(sign_in)).routes(routes!(sign_in_for_token));
    open.layer(STRANGER_BODY).routes(routes!(sign_out))
}

/// Checks a password, and then `also`, as one throttled attempt. It returns the user as they are after the wait, to be
/// stored before the next one.
pub async fn attempt(
    plane: &Plane,
    name: &str,
    password: String,
    address: Option<IpAddr>,
    also: impl FnOnce(&mut User) -> ApiResult<bool>,
) -> ApiResult<Option<User>> {
    let (people, name) = (&plane.people, users::canonical(name));
    let User { password: hash, addresses, .. } = people.users.get(&name).unwrap_or_default();
    let familiar = address.is_some_and(|address| addresses.contains(&address));
    let attempt = people.throttle.lock().begin(&name, address, familiar, limpet_link::now().boot_ms / 1000);
    let attempt = attempt.map_err(|seconds| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "THROTTLED",
            format!("too many attempts; try again in {seconds} s"),
        )
    })?;
    let outcome = password::verify(password, hash.clone()).await.and_then(|right| {
        match people.users.get(&name).filter(|user| right && !user.disabled && user.password == hash) {
            Some(mut user) => Ok(also(&mut user)?.then_some(user)),
            None => Ok(None),
        }
    });
    if !matches!(outcome, Ok(None)) {
        people.throttle.lock().forgive(attempt);
    } else if hash.is_some() {
        // Unknown names stay out of the log: they are often a password typed in the wrong box.
        audit(plane, &Caller::named(plane, &name, address), "user.refused", None, "wrong password or code");
    }
    outcome
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct AuthState {
    /// Nobody has used the first admin's link yet.
    needs_admin: bool,
}

#[utoipa::path(get, path = "/api/auth", security(()), responses((status = 200, body = AuthState)))]
async fn auth_state(State(plane): State<&'static Plane>) -> Json<AuthState> {
    Json(AuthState { needs_admin: links::needs_admin(plane) })
}

#[derive(Deserialize, ToSchema)]
struct SignIn {
    name: String,
    password: String,
    /// The one-time code. Without it, a user who needs one gets 401 `TOTP_REQUIRED`.
    code: Option<String>,
}

impl SignIn {
    async fn check(self, plane: &Plane, address: Option<IpAddr>) -> ApiResult<User> {
        let code = self.code.filter(|code| !code.trim().is_empty());
        let second_factor = |user: &mut User| match (&mut user.totp, code) {
            (None, _) => Ok(true),
            (Some(totp), Some(code)) => Ok(totp.accept(&code, Time::now().0 / 1000)),
            (Some(_), None) => Err(ApiError::new(StatusCode::UNAUTHORIZED, "TOTP_REQUIRED", CODE_REQUIRED)),
        };
        let user = attempt(plane, &self.name, self.password, address, second_factor).await?;
        user.ok_or_else(|| ApiError::unauthorized("wrong name, password or code; an admin can send you a new link"))
    }
}

#[derive(Serialize, ToSchema)]
pub struct SignedIn {
    /// Send it with the cookie on every call, as `X-Limpet-Proof` or `?proof=`.
    proof: String,
    user: UserView,
}

/// Stores a user who has just proved who they are.
fn welcome_back(plane: &Plane, user: &mut User, address: Option<IpAddr>, how: &str) -> ApiResult<Caller> {
    let older = user.addresses.iter().copied().filter(|known| Some(*known) != address);
    user.addresses = address.into_iter().chain(older).take(KEPT_ADDRESSES).collect();
    user.last_sign_in = Some(Time::now());
    plane.people.users.put(user)?;
    let caller = Caller::named(plane, &user.name, address);
    audit(plane, &caller, "user.sign-in", None, how);
    Ok(caller)
}

pub async fn start_session(
    plane: &Plane,
    mut user: User,
    address: Option<IpAddr>,
    how: &str,
) -> ApiResult<(SetCookie, Json<SignedIn>)> {
    welcome_back(plane, &mut user, address, how)?;
    let (cookie, proof) = sessions::start(plane, &user.name)?;
    plane.store.sync().await?;
    Ok((cookie, Json(SignedIn { proof, user: user.view() })))
}

#[utoipa::path(post, path = "/api/auth/sign-in", security(()), responses((status = 200, body = SignedIn), (status = 429)))]
async fn sign_in(
    State(plane): State<&'static Plane>,
    Address(address): Address,
    Json(offer): Json<SignIn>,
) -> ApiResult<(SetCookie, Json<SignedIn>)> {
    start_session(plane, offer.check(plane, address).await?, address, "console").await
}

#[derive(Deserialize, ToSchema)]
struct SignInForToken {
    #[serde(flatten)]
    offer: SignIn,
    /// The token's name.
    label: String,
}

/// What `limpet login` calls.
#[utoipa::path(post, path = "/api/auth/token", security(()), responses((status = 201, body = IssuedToken), (status = 429)))]
async fn sign_in_for_token(
    State(plane): State<&'static Plane>,
    Address(address): Address,
    Json(SignInForToken { offer, label }): Json<SignInForToken>,
) -> ApiResult<(StatusCode, Json<IssuedToken>)> {
    let caller = welcome_back(plane, &mut offer.check(plane, address).await?, address, "command line")?;
    tokens::issue(plane, &caller, &caller.name, &label, None).await
}

/// Ends the session or the token that makes this call.
#[utoipa::path(post, path = "/api/auth/sign-out", responses((status = 204)))]
async fn sign_out(
    caller: Caller,
    State(plane): State<&'static Plane>,
    parts: Parts,
) -> ApiResult<(StatusCode, SetCookie)> {
    match &caller.credential {
        Credential::Session(key) => drop(plane.people.sessions.take(|session| session.hash == *key)),
        Credential::Token(key) => drop(plane.people.tokens.take(|token| token.hash == *key)),
        _ => {}
    }
    audit(plane, &caller, "user.sign-out", None, "");
    plane.store.sync().await?;
    Ok((StatusCode::NO_CONTENT, sessions::clear_cookie(plane, &parts)))
}
