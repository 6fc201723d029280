//! An origin for each port of each board: a name under a wildcard domain, or else a port of the plane's.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use axum::Router;
use axum::extract::{OriginalUri, Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use futures_rustls::TlsAcceptor;
use limpet_link::Endpoint;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol::Async;

use super::gate;
use crate::nodes::Node;
use crate::plane::Plane;
use crate::runtime::spawn;
use crate::server::{self, ApiError, ApiResult, Site};

/// Ports are never taken back, so one board must not use up the range.
const MAX_PORTS_EACH: usize = 16;

#[derive(clap::Args, Clone)]
#[group(id = "web")]
pub struct Options {
    /// Give boards' web interfaces names under this domain. *.DOMAIN must point here and have a certificate
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    pub web_domain: Option<String>,
    /// Without --web-domain, give each board's web interface a port from this range
    #[arg(long, value_name = "FIRST-LAST", default_value = "20000-29999", value_parser = ports)]
    pub web_ports: RangeInclusive<u16>,
}

fn domain(text: &str) -> Result<String, &'static str> {
    let name = text.trim().trim_start_matches("*.").trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    name.split('.').all(is_label).then(|| name.clone()).ok_or("expected a name such as boards.example.net")
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range =
        text.split_once('-').and_then(|(first, last)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?));
    range.filter(|range| !range.is_empty() && *range.start() > 0).ok_or("expected a range such as 20000-29999")
}

#[derive(Default)]
pub struct Origins {
    /// The main listener's address and TLS, which boards' ports copy.
    pub listener: OnceLock<(IpAddr, Option<TlsAcceptor>)>,
    /// The ports that are listening, by their owner.
    open: Mutex<HashMap<String, u16>>,
}

/// Kept for ever: a browser remembers an origin's storage, cache and open tabs, so it must never pass to another board.
#[derive(Serialize, Deserialize)]
struct Assignment {
    port: u16,
    owner: String,
}

/// The origin for one port of a board, ready to be visited.
pub async fn assign(plane: &'static Plane, node: &Node, board_port: u16) -> ApiResult<String> {
    let Some(domain) = &plane.settings.web.web_domain else {
        let port = open_port(plane, node, board_port)?;
        plane.store.sync().await?;
        return Ok(with_port(plane, port));
    };
    Ok(with_host(plane, format!("{}-{board_port}.{domain}", node.id.replace('-', ""))))
}

fn with_host(plane: &Plane, host: String) -> String {
    Endpoint { host, path: String::new(), ..plane.public_url().clone() }.web_url()
}

fn with_port(plane: &Plane, port: u16) -> String {
    Endpoint { port, path: String::new(), ..plane.public_url().clone() }.web_url()
}

fn open_port(plane: &'static Plane, node: &Node, board_port: u16) -> ApiResult<u16> {
    let (origins, owner) = (&plane.web.origins, format!("{}:{board_port}", node.id));
    let mut open = origins.open.lock();
    if let Some(port) = open.get(&owner) {
        return Ok(*port);
    }
    let is_local = plane.public_url().is_loopback() || plane.public_url().host.ends_with(".localhost");
    let is_direct = |(address, tls): &&(IpAddr, Option<TlsAcceptor>)| {
        tls.is_some() == plane.is_https() && (!address.is_loopback() || is_local)
    };
    let Some((address, tls)) = origins.listener.get().filter(is_direct) else {
        let message = "behind a reverse proxy, boards' pages need a wildcard name; start the plane with --web-domain";
        return Err(ApiError::conflict("NO_WEB_ORIGIN", message));
    };
    let (table, range) = (plane.store.table::<Assignment>("web-ports"), &plane.settings.web.web_ports);
    let assigned = table.all()?;
    let is_sibling = |other: &&Assignment| other.owner.starts_with(&node.id) && other.owner != owner;
    if assigned.iter().filter(is_sibling).count() >= MAX_PORTS_EACH {
        let message =
            format!("this board already has {MAX_PORTS_EACH} web ports; use --web-domain, or `limpet forward`");
        return Err(ApiError::conflict("NO_WEB_ORIGIN", message));
    }
    let taken: HashSet<u16> = assigned.iter().map(|assignment| assignment.port).collect();
    let own = assigned.iter().filter(|assignment| assignment.owner == owner).map(|assignment| assignment.port);
    let mut candidates =
        own.filter(|port| range.contains(port)).chain(range.clone().filter(|port| !taken.contains(port)));
    let bound =
        candidates.find_map(|port| Some((port, Async::<TcpListener>::bind(SocketAddr::new(*address, port)).ok()?)));
    let (port, listener) = bound.ok_or_else(|| {
        ApiError::conflict("NO_WEB_ORIGIN", "no port of --web-ports is free; widen the range, or use --web-domain")
    })?;
    table.put(&port.to_string(), &Assignment { port, owner: owner.clone() })?;
    let router = Router::new().fallback(move |request| gate::serve(plane, with_port(plane, port), request));
    spawn(server::serve(listener, Site { router, tls: tls.clone(), prefix: "" })).detach();
    open.insert(owner, port);
    Ok(port)
}

/// Takes the main listener's requests for names under the wildcard, so that none of them reaches the console or the API.
pub async fn by_name(State(plane): State<&'static Plane>, mut request: Request, next: Next) -> Response {
    let is_boards = |host: &String, domain: &str| {
        host.strip_suffix(domain).is_some_and(|label| label.ends_with('.'))
            && plane.settings.urls.iter().all(|url| url.host != *host)
    };
    let host = plane.settings.web.web_domain.as_deref().and_then(|domain| {
        let authority = request.headers().get(header::HOST)?.to_str().ok()?;
        Some(authority.split(':').next()?.to_ascii_lowercase()).filter(|host| is_boards(host, domain))
    });
    let Some(host) = host else { return next.run(request).await };
    // The console's subpath means nothing here.
    if let Some(OriginalUri(uri)) = request.extensions_mut().remove() {
        *request.uri_mut() = uri;
    }
    gate::serve(plane, with_host(plane, host), request).await
}
