//! The agent's part in a session. Permits and SSH's bytes travel on a stream each, so that neither waits for the other.

use std::cell::RefCell;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use limpet_link::{Stream, pump};
use smol::Async;

use super::store;
use crate::child::{Process, myself};
use crate::home::Home;

/// More wardens than this would only wait for the first one's lock.
const MAX_WARDENS: usize = 4;

thread_local! {
    /// The agent's end of each warden's SSH socket, by the request that started it, until its stream comes.
    static WARDENS: RefCell<Vec<(String, Option<OwnedFd>)>> = const { RefCell::new(Vec::new()) };
}

/// `data REQUEST` carries SSH for the warden that `REQUEST` started. Any other request is for a new warden.
pub async fn serve(home: &Home, request: String, stream: Stream) {
    let data_for = request.strip_prefix("data ");
    let socket = match data_for {
        Some(request) => WARDENS
            .with_borrow_mut(|wardens| wardens.iter_mut().find(|(started_by, _)| started_by == request)?.1.take())
            .ok_or(io::ErrorKind::NotFound.into()),
        None => start_warden(home, &request),
    };
    let _listed = (data_for.is_none() && socket.is_ok()).then(|| Listed(&request));
    // To the pump, any stream socket is a TCP connection.
    match socket.and_then(|socket| Async::new(TcpStream::from(socket))) {
        Ok(socket) => _ = pump::splice(&socket, &stream).await,
        Err(error) => stream.reset(&format!("the board cannot start the session: {error}")),
    }
}

/// Returns the socket of the warden's channel to the plane.
fn start_warden(home: &Home, request: &str) -> io::Result<OwnedFd> {
    if WARDENS.with_borrow(|all| all.len() >= MAX_WARDENS || all.iter().any(|(other, _)| other == request)) {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    let (control, their_control) = unix_pair()?;
    let (data, their_data) =
        if store::runs_dropbear(&home.dir.join(store::DIRECTORY)) { loopback_pair()? } else { unix_pair()? };
    let mut warden = myself("ssh");
    warden.args(["warden", "--", request]).env("LIMPET_AGENT_HOME", &home.dir).env("LIMPET_AGENT_RUN_DIR", &home.run);
    Process::spawn(warden.stdin(their_control).stdout(their_data))?;
    WARDENS.with_borrow_mut(|wardens| wardens.push((request.into(), Some(data))));
    Ok(control)
}

struct Listed<'a>(&'a str);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        WARDENS.with_borrow_mut(|wardens| wardens.retain(|(request, _)| request != self.0));
    }
}

fn unix_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into()))
}

/// Dropbear asks for its peer's address, and with musl it gives up on a Unix socket.
fn loopback_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let ours = TcpStream::connect(listener.local_addr()?)?;
    let (theirs, peer) = listener.accept()?;
    if peer != ours.local_addr()? {
        return Err(io::ErrorKind::ConnectionAborted.into());
    }
    ours.set_nodelay(true)?;
    theirs.set_nodelay(true)?;
    Ok((ours.into(), theirs.into()))
}
