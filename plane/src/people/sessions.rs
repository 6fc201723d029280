//! A browser's credential. Its secret is cut in two: an `HttpOnly` cookie, and a proof that the page keeps and sends.
//!
//! Cookies ignore ports, so a board's page can make the browser send the cookie, and can plant one. It cannot read
//! another origin's storage, so it never has the proof; and a script that steals the proof lacks the cookie.

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, header};
use cookie::{Cookie, SameSite};
use serde::{Deserialize, Serialize};

use super::DAY_S;
use super::rows::Row;
use crate::keys::{hash_secret, new_secret};
use crate::plane::Plane;
use crate::server::ApiResult;
use crate::time::Time;

/// Starts the name of every cookie that the plane sets.
pub const COOKIE_PREFIX: &str = "limpet_";
const PROOF_HEADER: &str = "x-limpet-proof";
const LIFETIME_S: u64 = 14 * DAY_S;
const MAX_EACH: usize = 20;

pub type SetCookie = [(HeaderName, String); 1];

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Session {
    pub hash: String,
    pub user: String,
    expires_at: Time,
}

impl Row for Session {
    const TABLE: &'static str = "sessions";

    fn key(&self) -> String {
        self.hash.clone()
    }

    fn expires_at(&self) -> Option<Time> {
        Some(self.expires_at)
    }
}

/// Starts a session, and ends the user's oldest if they have too many.
pub(super) fn start(plane: &Plane, user: &str) -> ApiResult<(SetCookie, String)> {
    let sessions = &plane.people.sessions;
    let present = sessions.matching(|session| session.user == user);
    if let Some(oldest) = present.iter().min_by_key(|session| session.expires_at).filter(|_| present.len() >= MAX_EACH)
    {
        sessions.take(|session| session.hash == oldest.hash);
    }
    let (secret, expires_at) = (new_secret(&new_secret("")), Time::now().plus_seconds(LIFETIME_S));
    sessions.put(&Session { hash: hash_secret(&secret), user: user.into(), expires_at })?;
    Ok(split(plane, &secret, expires_at))
}

/// The cookie and the proof for a secret that the plane made.
pub(super) fn split(plane: &Plane, secret: &str, expires_at: Time) -> (SetCookie, String) {
    let (proof, rest) = secret.split_at(secret.len() / 2);
    (set_cookie(plane, cookie_name(proof), rest, expires_at), proof.into())
}

pub(super) fn clear_cookie(plane: &Plane, parts: &Parts) -> SetCookie {
    set_cookie(plane, cookie_name(&proof(parts).unwrap_or_default()), "", Time(0))
}

pub fn set_cookie(plane: &Plane, name: String, value: &str, expires_at: Time) -> SetCookie {
    let age = cookie::time::Duration::seconds(expires_at.0.saturating_sub(Time::now().0).div_ceil(1000).cast_signed());
    let cookie = Cookie::build((name, value)).path("/").max_age(age).http_only(true).same_site(SameSite::Strict);
    [(header::SET_COOKIE, cookie.secure(plane.is_https()).to_string())]
}

/// The hashes of the secrets that a request may be offering: its proof, with each cookie of the right name.
pub(super) fn offered(parts: &Parts) -> Vec<String> {
    let Some(proof) = proof(parts) else { return Vec::new() };
    let name = cookie_name(&proof);
    // Halves of equal length, or the whole secret would pass as a proof alone.
    let halves = cookies(&parts.headers).filter(|cookie| cookie.name() == name && cookie.value().len() == proof.len());
    halves.map(|cookie| hash_secret(&format!("{proof}{}", cookie.value()))).collect()
}

/// Another page's cookie that is not UTF-8 must not hide the rest.
pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = Cookie<'_>> {
    let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    lines.flat_map(Cookie::split_parse).flatten()
}

fn proof(parts: &Parts) -> Option<String> {
    #[derive(Deserialize)]
    struct InQuery {
        proof: String,
    }
    match parts.headers.get(PROOF_HEADER) {
        Some(proof) => proof.to_str().ok().map(Into::into),
        None => serde_urlencoded::from_str(parts.uri.query()?).ok().map(|InQuery { proof }| proof),
    }
}

/// A name for each session, so that no other page can shadow it, and planes that share a host do not collide.
fn cookie_name(proof: &str) -> String {
    format!("{COOKIE_PREFIX}{}", &hash_secret(proof)[..12])
}
