//! Serves the web console, which build.rs bundles from web/.

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

struct Asset {
    name: &'static str,
    plain: &'static [u8],
    gzip: &'static [u8],
}

macro_rules! asset {
    ($name:literal) => {
        Asset {
            name: $name,
            plain: include_bytes!(concat!(env!("OUT_DIR"), "/web/dist/assets/", $name)),
            gzip: include_bytes!(concat!(env!("OUT_DIR"), "/web/dist/assets/", $name, ".gz")),
        }
    };
}

const PAGE: &str = include_str!(concat!(env!("OUT_DIR"), "/web/dist/index.html"));
static ASSETS: &[Asset] = include!(concat!(env!("OUT_DIR"), "/console_assets.rs"));

/// Open to strangers: the page holds no data, and signs in through the API.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/", get(page)).route("/assets/{name}", get(asset))
}

async fn page() -> Response {
    // xterm.js writes style sheets as it runs, and the nonce admits those alone.
    let nonce = hex::encode(limpet_link::random::<16>());
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let headers = [
        (header::CONTENT_SECURITY_POLICY.as_str(), policy.as_str()),
        (header::CACHE_CONTROL.as_str(), "no-store"),
        (header::REFERRER_POLICY.as_str(), "no-referrer"),
        (header::X_CONTENT_TYPE_OPTIONS.as_str(), "nosniff"),
        // A board's page, opened from here, gets no handle on the console's window.
        ("cross-origin-opener-policy", "same-origin"),
    ];
    (headers, Html(PAGE.replace("%nonce%", &nonce))).into_response()
}

async fn asset(Path(name): Path<String>, request: HeaderMap) -> Response {
    let Some(asset) = ASSETS.iter().find(|asset| asset.name == name) else {
        return (StatusCode::NOT_FOUND, "The plane has no such file. Reload the console.").into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        // Each name holds a hash of the content.
        (header::CACHE_CONTROL, "public, max-age=31536000, immutable"),
        (header::VARY, "accept-encoding"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let encodings = request.get(header::ACCEPT_ENCODING).map(HeaderValue::as_bytes).unwrap_or_default();
    if encodings.split(|&byte| byte == b',').any(|encoding| encoding.trim_ascii() == b"gzip") {
        (headers, [(header::CONTENT_ENCODING, "gzip")], asset.gzip).into_response()
    } else {
        (headers, asset.plain).into_response()
    }
}
