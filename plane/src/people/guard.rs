//! What every request to the console or the API passes through.

use std::convert::Infallible;
use std::net::IpAddr;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use limpet_link::{Endpoint, Security};

use crate::plane::Plane;
use crate::server::{ApiError, Peer};

/// A route's own value wins.
const HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

/// Refuses other origins' pages, WebSockets included, and adds the security headers.
pub async fn guard(State(plane): State<&'static Plane>, request: Request, next: Next) -> Response {
    let mut response = if is_foreign(plane, request.headers()) {
        let message = format!("a page of another origin may not use the API; open {}/", plane.public_url().web_url());
        ApiError::new(StatusCode::FORBIDDEN, "FOREIGN_ORIGIN", message).into_response()
    } else {
        next.run(request).await
    };
    // An upgrade has no document to protect, and a board pays for its bytes.
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let strict = plane.public_url().security == Security::Authorities;
        for (name, value) in
            HEADERS.into_iter().chain(strict.then_some(("strict-transport-security", "max-age=15552000")))
        {
            response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
        }
    }
    response
}

fn is_foreign(plane: &Plane, headers: &HeaderMap) -> bool {
    let Some(origin) = headers.get(header::ORIGIN) else { return false };
    let Some(origin) = origin.to_str().ok().and_then(|origin| Endpoint::parse(origin).ok()) else { return true };
    // `Host` covers a console that is reached by another name, as through an SSH tunnel.
    let asked = headers
        .get(header::HOST)
        .is_some_and(|host| host.as_bytes().eq_ignore_ascii_case(origin.authority().as_bytes()));
    !asked && !plane.settings.urls.iter().any(|url| url.address() == origin.address())
}

/// The client's address; `None` on the Unix socket.
pub struct Address(pub Option<IpAddr>);

impl Address {
    /// Only a proxy on this host is believed, and only about the last hop, which it saw itself.
    pub fn of(parts: &Parts) -> Self {
        let Some(Peer::Remote(peer)) = parts.extensions.get() else { return Self(None) };
        let peer = peer.ip().to_canonical();
        let last_line = parts.headers.get_all("x-forwarded-for").iter().next_back().filter(|_| peer.is_loopback());
        let forwarded = last_line.and_then(|line| line.to_str().ok()?.rsplit(',').next()?.trim().parse().ok());
        Self(forwarded.or(Some(peer)))
    }
}

impl<S: Sync> FromRequestParts<S> for Address {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(parts))
    }
}
