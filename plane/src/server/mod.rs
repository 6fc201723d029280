//! Accepting connections, and serving HTTP on them.

mod error;
mod tls;
pub mod websocket;

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
pub use error::{ApiError, ApiResult, Json, Query};
use futures_rustls::TlsAcceptor;
use hyper::body::Incoming;
use hyper::{Request, Uri};
use limpet_link::{Conn, ReadAhead, timeout};
use smol::{Async, Task, Timer};
use smol_hyper::rt::{FuturesIo, SmolTimer};
pub use tls::{CertificateFiles, Certificates};
use tower_service::Service;
pub use websocket::Upgrade;

use crate::runtime::{log, spawn};

/// The Unix socket in the data directory. Whoever can open it is an admin.
const SOCKET: &str = "api.sock";
/// For the TLS handshake, and again for each request's head.
const PATIENCE: Duration = Duration::from_secs(10);
/// Past this many connections that have sent no request, the oldest is dropped.
const MAX_SILENT: usize = 2048;
/// But not before it is this old. When a fleet returns at once, it is the plane that has not got round to it yet.
const GRACE: Duration = Duration::from_secs(3);
const MAX_HEAD: usize = 64 * 1024;

/// Where a request came from; in every request's extensions.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Local,
    Remote(SocketAddr),
}

/// What a listener serves.
#[derive(Clone)]
pub struct Site {
    pub router: Router,
    pub tls: Option<TlsAcceptor>,
    /// The public URL's path. A proxy may strip it or pass it on.
    pub prefix: &'static str,
}

pub fn bind(address: SocketAddr) -> Result<Async<TcpListener>> {
    let listener = Async::<TcpListener>::bind(address)
        .with_context(|| format!("cannot listen on {address}; stop what uses it, or choose another with --listen"))?;
    // Room for a whole fleet returning after a power cut.
    rustix::net::listen(&listener, 4096)?;
    Ok(listener)
}

/// Runs `act` on a name for the data directory's socket that fits a socket address, however long the real path is.
fn with_socket_path<T>(data_dir: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let dir = std::fs::File::open(data_dir)?;
    act(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into())
}

/// Call it with the store open, whose lock shows that an old socket is stale.
pub fn bind_local(data_dir: &Path) -> io::Result<Async<UnixListener>> {
    with_socket_path(data_dir, |path| {
        let draft = path.with_extension("new");
        let _stale = std::fs::remove_file(&draft);
        // No connection is possible until `listen`, so the mode is right before the first.
        let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
        socket.bind(&socket2::SockAddr::unix(&draft)?)?;
        rustix::fs::chmod(&draft, 0o600.into())?;
        socket.listen(1024)?;
        std::fs::rename(draft, path)?;
        Async::new(socket.into())
    })
}

pub fn connect_local(data_dir: &Path) -> io::Result<Conn> {
    Ok(Box::new(ReadAhead::new(with_socket_path(data_dir, UnixStream::connect)?)?))
}

pub async fn serve_local(listener: Async<UnixListener>, site: Site) {
    loop {
        match listener.read_with(UnixListener::accept).await.and_then(|(stream, _)| ReadAhead::new(stream)) {
            Ok(stream) => spawn(serve_http(Box::new(stream), Peer::Local, site.clone(), Arc::default())).detach(),
            Err(error) => pause_after(error).await,
        }
    }
}

/// A connection's task, whether it has sent a request, and when it was accepted.
type Newcomer = (Task<()>, Arc<AtomicBool>, Instant);

pub async fn serve(listener: Async<TcpListener>, site: Site) {
    let mut silent: VecDeque<Newcomer> = VecDeque::new();
    loop {
        let (stream, address) = match listener.read_with(TcpListener::accept).await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Most likely out of descriptors, and the silent have the weakest claim to them.
                let oldest = std::iter::from_fn(|| silent.pop_front()).find_map(release);
                match oldest {
                    Some(task) => _ = task.cancel().await,
                    None => pause_after(error).await,
                }
                continue;
            }
        };
        limpet_link::tune(&stream);
        let (mut site, spoke) = (site.clone(), Arc::<AtomicBool>::default());
        let flag = spoke.clone();
        let task = spawn(async move {
            let Some(Ok((stream, is_get))) = timeout(PATIENCE, sniff(stream)).await else { return };
            if is_get && site.tls.take().is_some() {
                site.router = crate::updates::downloads_only(site.router);
            }
            let conn: Conn = match &site.tls {
                None => Box::new(stream),
                Some(tls) => match timeout(PATIENCE, tls.accept(stream)).await {
                    Some(Ok(stream)) => Box::new(stream),
                    _ => return,
                },
            };
            serve_http(conn, Peer::Remote(address), site, flag).await;
        });
        silent.push_back((task, spoke, Instant::now()));
        while let Some((task, spoke, accepted)) = silent.front() {
            let crowded = silent.len() > MAX_SILENT;
            if task.is_finished() || spoke.load(Relaxed) || (crowded && accepted.elapsed() > GRACE) {
                drop(silent.pop_front().and_then(release));
            } else if crowded {
                // The kernel's backlog holds the rest meanwhile.
                Timer::after(Duration::from_millis(20)).await;
            } else {
                break;
            }
        }
    }
}

/// Waits for the first byte, and tells whether it starts a plain `GET`.
async fn sniff(stream: std::net::TcpStream) -> io::Result<(ReadAhead, bool)> {
    let (stream, mut first) = (Async::new(stream)?, [0]);
    stream.peek(&mut first).await?;
    Ok((ReadAhead::new(stream.into_inner()?)?, first == *b"G"))
}

/// Lets a connection that has spoken run on, and hands back a silent one.
fn release((task, spoke, _): Newcomer) -> Option<Task<()>> {
    if spoke.load(Relaxed) {
        task.detach();
        return None;
    }
    Some(task)
}

async fn pause_after(error: io::Error) {
    log(format_args!("cannot accept a connection: {error}"));
    Timer::after(Duration::from_millis(200)).await;
}

async fn serve_http(conn: Conn, peer: Peer, site: Site, spoke: Arc<AtomicBool>) {
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        spoke.store(true, Relaxed);
        request.extensions_mut().insert(peer);
        if let Some(uri) = below(site.prefix, request.uri()) {
            let whole = std::mem::replace(request.uri_mut(), uri);
            request.extensions_mut().insert(axum::extract::OriginalUri(whole));
        }
        site.router.clone().call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(SmolTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD);
    let _client_went_away = http.serve_connection(FuturesIo::new(conn), service).with_upgrades().await;
}

fn below(prefix: &str, uri: &Uri) -> Option<Uri> {
    let rest = uri.path_and_query()?.as_str().strip_prefix(prefix)?;
    (!prefix.is_empty() && rest.starts_with('/')).then(|| rest.parse().ok())?
}
