//! Who may use a board's origin: a browser with a visit, acting for that origin's own pages.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};

use super::{VISIT_LIFETIME, forward};
use crate::keys::hash_secret;
use crate::people::sessions::{COOKIE_PREFIX, cookies, set_cookie};
use crate::plane::Plane;
use crate::time::Time;

pub const ENTRANCE: &str = "/.limpet/enter";

/// These replace the board's own. They keep other origins' pages from reading, scripting or sharing a process with it.
const HEADERS: [(&str, &str); 4] = [
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "same-origin"),
];

pub async fn serve(plane: &'static Plane, origin: String, request: Request) -> Response {
    let mut response = admit(plane, &origin, request).await;
    let headers = response.headers_mut();
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));
    response
}

async fn admit(plane: &'static Plane, origin: &str, request: Request) -> Response {
    let name = format!("{COOKIE_PREFIX}web_{}", &hash_secret(origin)[..12]);
    let ended =
        || notice(StatusCode::UNAUTHORIZED, "This visit has ended. Open the board's page from the console again.");
    if request.uri().path() == ENTRANCE {
        let Some(secret) = plane.web.enter(plane, origin, request.uri().query().unwrap_or_default()) else {
            return ended();
        };
        // Not a redirect: the next request must come from this origin's own page.
        let onward = page(StatusCode::OK, "<meta http-equiv=refresh content='0;url=/'>Opening the board's page…");
        return (set_cookie(plane, name, &secret, Time::now().plus_seconds(VISIT_LIFETIME.as_secs())), onward)
            .into_response();
    }
    let visit = cookies(request.headers())
        .filter(|cookie| cookie.name() == name)
        .find_map(|cookie| plane.web.visit(plane, origin, cookie.value()));
    let Some(visit) = visit else { return ended() };
    if !is_own(&request, origin) {
        return page(
            StatusCode::FORBIDDEN,
            "Only this board's own pages may send it requests. <a href=/>Go to its start page</a>.",
        );
    }
    // A worker would outlive the visit, and see the next visitor's ticket.
    if request.headers().contains_key("service-worker") {
        return notice(StatusCode::FORBIDDEN, "A board's page may not install a service worker.");
    }
    forward::forward(plane, visit, request).await.unwrap_or_else(|reason| notice(StatusCode::BAD_GATEWAY, &reason))
}

/// Boards' origins are all one site, so the browser adds this board's cookie to a request from another board's page.
/// Only a request that is shown to come from this origin passes.
fn is_own(request: &Request, origin: &str) -> bool {
    let text = |name: &str| HeaderMap::get(request.headers(), name).map(|value| value.to_str().unwrap_or_default());
    match (text("sec-fetch-site"), text("origin"), text("referer")) {
        // Typed or bookmarked; but a redirect from another board's bookmark looks the same.
        (Some("none"), ..) => request.method() == Method::GET && request.uri() == "/",
        (Some(site), ..) => site == "same-origin",
        // WebSockets, and plain HTTP beyond loopback.
        (None, Some(sender), _) => sender == origin,
        (None, None, Some(page)) => page.strip_prefix(origin).is_some_and(|path| path.starts_with('/')),
        (None, None, None) => false,
    }
}

fn page(status: StatusCode, body: &'static str) -> Response {
    (status, [(header::CACHE_CONTROL, "no-store")], Html(format!("<!doctype html><title>Limpet</title>{body}")))
        .into_response()
}

/// Plain text, since a reason may quote the board.
fn notice(status: StatusCode, text: &str) -> Response {
    let headers = [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (status, headers, format!("{text}\n")).into_response()
}
