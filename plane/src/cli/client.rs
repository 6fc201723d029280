//! The CLI's connection to a plane: the Unix socket in its data directory, or the address that `limpet login` saved.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use limpet_link::http::{self, Builder, Method, header};
use limpet_link::socket::{self, Socket};
use limpet_link::{Conn, DialError, Dialer, Endpoint, Reset, Stream, timeout};
use limpet_wire::command::Command;
use limpet_wire::stream::StreamId;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use smol::Task;

use super::Globals;
use super::login::Login;
use crate::carrier::Carrier;
use crate::runtime::spawn;
use crate::server::connect_local;

/// Longer than any command's deadline at the plane.
const PATIENCE: Duration = Duration::from_secs(330);
/// The plane closes a connection that has been idle for ten seconds.
const REUSE: Duration = Duration::from_secs(2);
const MAX_RESPONSE: usize = 1 << 30;

pub struct Client {
    route: Route,
    endpoint: Endpoint,
    idle: Mutex<Option<(Conn, Instant)>>,
}

enum Route {
    Local(PathBuf),
    Remote { dialer: Dialer, token: String },
}

impl Client {
    /// A named data directory wins, then a named config directory, then a plane running here, then the saved login.
    pub fn new(globals: &Globals) -> Result<Self> {
        let data_dir = globals.data_dir();
        let local = globals.data_dir.is_some() || (!Login::is_named() && connect_local(&data_dir).is_ok());
        match if local { None } else { Login::load()? } {
            Some(login) => Self::remote(&login),
            None => Self::local(data_dir),
        }
    }

    pub fn local(data_dir: PathBuf) -> Result<Self> {
        let endpoint = Endpoint::parse("http://localhost").map_err(anyhow::Error::msg)?;
        Ok(Self { route: Route::Local(data_dir), endpoint, idle: Mutex::default() })
    }

    pub fn remote(login: &Login) -> Result<Self> {
        let endpoint = Endpoint::parse(&login.url).map_err(anyhow::Error::msg)?;
        let dialer = Dialer { pin: login.pin()?, proxy: Dialer::proxy_from_env(&endpoint), trust_clock: true };
        Ok(Self { route: Route::Remote { dialer, token: login.token.clone() }, endpoint, idle: Mutex::default() })
    }

    /// The data directory, if the plane is reached through it.
    pub fn data_dir(&self) -> Option<&std::path::Path> {
        if let Route::Local(dir) = &self.route { Some(dir) } else { None }
    }

    /// A connection, and the start of an authenticated request for it.
    pub async fn prepare(&self, method: Method, path: &str) -> Result<(Conn, Builder), DialError> {
        let request = http::request(method, &self.endpoint, path);
        let idle = self.idle.lock().take().filter(|(_, since)| since.elapsed() < REUSE);
        let conn = match (idle, &self.route) {
            (Some((conn, _)), _) => conn,
            (None, Route::Remote { dialer, .. }) => dialer.connect(&self.endpoint).await?,
            (None, Route::Local(dir)) => connect_local(dir).map_err(|error| {
                let remedy = "start one with `limpet serve` or `limpet demo`, or use another with `limpet login URL`";
                DialError::Unreachable(format!("no plane answers in {} ({error}); {remedy}", dir.display()))
            })?,
        };
        Ok(match &self.route {
            Route::Remote { token, .. } if !token.is_empty() => {
                (conn, request.header(header::AUTHORIZATION, format!("Bearer {token}")))
            }
            _ => (conn, request),
        })
    }

    /// Errors are [`DialError`]s, which tell an unreachable plane from a refusal. An empty response reads as `null`.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: Option<Vec<u8>>) -> Result<T> {
        let (mut conn, mut request) = self.prepare(method, path).await?;
        if body.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let exchange = async {
            let reply = http::send(&mut *conn, request, body.as_deref()).await?;
            let (status, closes) =
                (reply.head.status(), reply.head.headers().get(header::CONNECTION).is_some_and(|v| v == "close"));
            Ok((status, closes, reply.bytes(MAX_RESPONSE).await?))
        };
        let (status, closes, bytes) = timeout(PATIENCE, exchange)
            .await
            .unwrap_or(Err(std::io::ErrorKind::TimedOut.into()))
            .map_err(|error: std::io::Error| {
                DialError::Unreachable(format!("the plane did not answer ({error}); check that it is running"))
            })?;
        if !status.is_success() {
            return Err(socket::refusal(status, &bytes).into());
        }
        *self.idle.lock() = (!closes).then(|| (conn, Instant::now()));
        serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes })
            .context("the plane's answer is not understood; use the same version of limpet at both ends")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, None).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::DELETE, path, None).await
    }

    pub async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: impl Serialize) -> Result<T> {
        self.call(method, path, Some(serde_json::to_vec(&body)?)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: impl Serialize) -> Result<T> {
        self.send(Method::POST, path, body).await
    }

    pub async fn websocket(&self, path: &str) -> Result<Socket, DialError> {
        let (conn, request) = self.prepare(Method::GET, path).await?;
        Socket::upgrade(conn, request).await
    }

    /// One WebSocket for any number of streams to a node.
    pub async fn streams(&self, node: &str) -> Result<Streams, DialError> {
        let (conn, request) = self.prepare(Method::GET, &node_path(node, "/streams")).await?;
        let (carrier, started) = (Arc::new(Carrier::new()), Instant::now());
        let socket = Socket::upgrade(conn, request).await?;
        carrier.mux.set_round_trip(started.elapsed().as_millis() as u64);
        let driver = carrier.clone();
        Ok(Streams { carrier, _driver: spawn(async move { driver.run(socket, &|_| None).await }) })
    }
}

/// Dropping it closes the socket, and with it every stream.
pub struct Streams {
    carrier: Arc<Carrier>,
    _driver: Task<()>,
}

impl Streams {
    /// Opens a stream with the command that `name` makes for its id. It can be used at once; a refusal resets it.
    pub fn open<'a>(&self, name: impl Fn(StreamId) -> Command<'a>) -> Result<Stream, Reset> {
        self.carrier.open(name)
    }
}

/// Text as one path segment or query value.
pub fn encode(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// `/api/nodes/NODE` and `rest`.
pub fn node_path(node: &str, rest: &str) -> String {
    format!("/api/nodes/{}{rest}", encode(node))
}
