//! The server's side of a WebSocket upgrade, and keep-alive for people's sockets.

use std::time::Duration;

use async_tungstenite::tungstenite::handshake::derive_accept_key;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use hyper::upgrade::OnUpgrade;
use limpet_link::socket::{Message, Socket};
use limpet_link::{Conn, timeout};
use smol_hyper::rt::FuturesIo;

use super::{ApiError, ApiResult};
use crate::runtime::spawn;

/// How often a quiet socket is pinged. One that says nothing for three of these is dead.
pub const PING: Duration = Duration::from_secs(15);

pub struct Upgrade {
    accept: String,
    pending: OnUpgrade,
}

impl<S: Sync> FromRequestParts<S> for Upgrade {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let wanted =
            parts.headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        match (parts.headers.get(header::SEC_WEBSOCKET_KEY), parts.extensions.remove()) {
            (Some(key), Some(pending)) if wanted => Ok(Self { accept: derive_accept_key(key.as_bytes()), pending }),
            _ => Err(ApiError::invalid(
                "this route is a WebSocket; a proxy must pass the Upgrade and Connection headers",
            )),
        }
    }
}

impl Upgrade {
    /// Answers 101, then runs `serve` in a task of its own. The HTTP connection's buffers are freed first.
    pub fn then<F: Future<Output = ()> + Send + 'static>(
        self,
        serve: impl FnOnce(Socket) -> F + Send + 'static,
    ) -> Response {
        spawn(async move {
            let Ok(Ok(parts)) = self.pending.await.map(|upgraded| upgraded.downcast::<FuturesIo<Conn>>()) else {
                return;
            };
            spawn(serve(Socket::accepted(parts.io.into_inner(), parts.read_buf.to_vec()).await)).detach();
        })
        .detach();
        let headers = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "websocket")];
        (StatusCode::SWITCHING_PROTOCOLS, headers, [(header::SEC_WEBSOCKET_ACCEPT, self.accept)]).into_response()
    }
}

pub fn ping() -> Message {
    Message::Ping(Default::default())
}

/// `None` when it is time to send a [`ping`] instead.
pub async fn or_ping<T>(work: impl Future<Output = T>) -> Option<T> {
    timeout(PING, work).await
}

/// The next message, or `None` once the peer has closed, failed or fallen silent.
pub async fn next<E>(receiver: &mut (impl Stream<Item = Result<Message, E>> + Unpin)) -> Option<Message> {
    timeout(3 * PING, receiver.next()).await??.ok().filter(|message| !message.is_close())
}
