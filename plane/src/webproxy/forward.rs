//! One request to a board, and what may pass in each direction.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::Response;
use cookie::Cookie;
use hyper::upgrade::OnUpgrade;
use limpet_link::Conn;
use smol::future::or;
use smol::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Cursor};
use smol_hyper::rt::FuturesIo;

use super::Visit;
use super::board::{self, Target};
use crate::people::sessions::{COOKIE_PREFIX, cookies};
use crate::plane::Plane;
use crate::runtime::spawn;

const MAX_HEAD: usize = 64 * 1024;
const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"];
/// Browsers apply the first of these to the whole host or site. A reverse proxy obeys the last: `X-Accel-Redirect`
/// would put any of its locations on the board's origin.
const BEYOND_THE_ORIGIN: [&str; 7] =
    ["alt-svc", "clear-site-data", "strict-transport-security", "nel", "access-control-", "x-accel-", "x-sendfile"];

/// An error is a reason for the operator.
pub async fn forward(plane: &'static Plane, visit: Arc<Visit>, mut request: Request) -> Result<Response, String> {
    let (target, uri) = (*visit.target.lock(), request.uri().clone());
    let browser = request.extensions_mut().remove::<OnUpgrade>().filter(|_| is_websocket(request.headers()));
    let has_own_cookies = plane.settings.web.web_domain.is_some();
    for_board(&visit, &mut request, browser.is_some(), has_own_cookies);

    let exchange = async {
        let conn = FuturesIo::new(board::connect(&visit.node, target).await?);
        let mut http = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) = http.title_case_headers(true).max_buf_size(MAX_HEAD).handshake(conn).await?;
        let guarded = visit.clone();
        spawn(async move { guarded.guard(plane, connection.with_upgrades()).await }).detach();
        anyhow::Ok(sender.send_request(request).await?)
    };
    let mut response = exchange.await.map_err(|error| {
        let cause = limpet_link::printable(&error.root_cause().to_string());
        format!(
            "Port {} of {} did not answer: {cause}. Check that a web server listens there.",
            target.port,
            visit.node.name()
        )
    })?;

    let upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if upgraded {
        let browser = browser.ok_or("The board switched protocols unasked.")?;
        let (board, guarded) = (hyper::upgrade::on(&mut response), visit.clone());
        spawn(async move { guarded.guard(plane, splice(browser, board)).await }).detach();
    }
    let (head, body) = response.into_parts();
    let mut response = Response::new(Body::new(body));
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    for_browser(&visit, response.headers_mut(), &uri, upgraded, has_own_cookies);
    Ok(response)
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    names.iter().for_each(|name| drop(headers.remove(name)));
}

fn renew_hop_headers(headers: &mut HeaderMap, upgrade: bool) {
    remove(headers, |name| HOP_BY_HOP.contains(&name));
    if upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// `Host` and `Origin` stay as the browser sent them, so the board's links and its own CSRF checks work.
fn for_board(visit: &Visit, request: &mut Request, upgrade: bool, has_own_cookies: bool) {
    let mut pairs = visit.jar.lock().pairs(request.uri().path());
    let headers = request.headers_mut();
    if has_own_cookies {
        // A sibling's script can set cookies for the whole domain, so those in the jar win.
        let is_held = |name: &str| pairs.iter().any(|pair| pair.split('=').next() == Some(name));
        let own =
            cookies(headers).filter(|cookie| !cookie.name().starts_with(COOKIE_PREFIX) && !is_held(cookie.name()));
        pairs.extend(own.map(|cookie| cookie.to_string()).collect::<Vec<_>>());
    }
    renew_hop_headers(headers, upgrade);
    remove(headers, |name| ["cookie", "forwarded", "x-real-ip"].contains(&name) || name.starts_with("x-forwarded-"));
    if let Some(line) = HeaderValue::try_from(pairs.join("; ")).ok().filter(|line| !line.is_empty()) {
        headers.insert(header::COOKIE, line);
    }
}

fn for_browser(visit: &Visit, headers: &mut HeaderMap, asked: &Uri, upgraded: bool, has_own_cookies: bool) {
    let set: Vec<HeaderValue> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    renew_hop_headers(headers, upgraded);
    // The body is framed afresh, and a length beside chunks is a lie.
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove(headers, |name| name == "set-cookie" || BEYOND_THE_ORIGIN.iter().any(|start| name.starts_with(start)));
    for line in set {
        let for_scripts = |cookie: &Cookie| {
            has_own_cookies && cookie.http_only().is_none() && !cookie.name().starts_with(COOKIE_PREFIX)
        };
        match line.to_str().ok().and_then(|line| Cookie::parse(line).ok()).filter(for_scripts) {
            Some(mut cookie) => {
                cookie.unset_domain();
                headers.extend(HeaderValue::try_from(cookie.to_string()).map(|line| (header::SET_COOKIE, line)));
                // It replaces any of its name in the jar, which is how a session cookie is deleted.
                visit.jar.lock().forget(cookie.name());
            }
            None => visit.jar.lock().keep(&line, asked.path()),
        }
    }
    if let Some(location) = headers.get(header::LOCATION).and_then(|location| relocate(visit, location, asked)) {
        headers.insert(header::LOCATION, location);
    }
}

/// Points a redirect to the board itself back at its origin. One that only asks for HTTPS also changes the target.
fn relocate(visit: &Visit, location: &HeaderValue, asked: &Uri) -> Option<HeaderValue> {
    let (to, origin): (Uri, Uri) = (location.to_str().ok()?.parse().ok()?, visit.origin.parse().ok()?);
    if !["127.0.0.1", "localhost", origin.host()?].contains(&to.host()?) {
        return None;
    }
    let mut target = visit.target.lock();
    if !target.tls && to.scheme_str() == Some("https") && to.path() == asked.path() && to.query() == asked.query() {
        *target =
            Target { port: to.port_u16().filter(|port| Some(*port) != origin.port_u16()).unwrap_or(443), tls: true };
    }
    let query = to.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("{}{}{query}", visit.origin, to.path()).try_into().ok()
}

/// Joins the two ends of a WebSocket until either closes.
async fn splice(browser: OnUpgrade, board: OnUpgrade) -> Option<()> {
    async fn halves(upgrade: OnUpgrade) -> Option<(impl AsyncRead + Unpin, impl AsyncWrite + Unpin)> {
        let parts = upgrade.await.ok()?.downcast::<FuturesIo<Conn>>().ok()?;
        let (reader, writer) = smol::io::split(parts.io.into_inner());
        Some((Cursor::new(parts.read_buf).chain(reader), writer))
    }
    async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Option<()> {
        let mut buffer = vec![0; 16 * 1024];
        while let length @ 1.. = from.read(&mut buffer).await.ok()? {
            to.write_all(&buffer[..length]).await.ok()?;
            // TLS may hold the end of a message back.
            to.flush().await.ok()?;
        }
        to.close().await.ok()
    }
    let ((from_browser, to_browser), (from_board, to_board)) = (halves(browser).await?, halves(board).await?);
    or(copy(from_browser, to_board), copy(from_board, to_browser)).await
}
