//! WebSockets: the client's upgrade, and the one loop that drives a [`Session`] on either end.

mod counted;
mod drive;

use std::time::Duration;

use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};
use async_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
pub use async_tungstenite::tungstenite::{Bytes, Message};
pub use counted::Counted;
pub use drive::{Ended, Outgoing, Session, drive};
use limpet_wire::enroll::Refusal;

use crate::http::{self, Builder, StatusCode, header};
use crate::{Conn, DialError, printable, timeout};

/// Also a `Stream` and a `Sink` of [`Message`]s, for callers that need no [`Session`].
pub type WebSocket = WebSocketStream<Counted>;

pub struct Socket {
    pub inner: WebSocket,
    role: Role,
}

/// A node reads past an oversize frame to drop it, as the protocol asks, but only this far.
const CLIENT_LIMIT: usize = 2 * limpet_wire::MAX_FRAME;

impl Socket {
    /// The server's end, after its 101 response. `early` is what arrived along with the request.
    pub async fn accepted(conn: Conn, early: Vec<u8>) -> Self {
        Self::new(Counted::new(conn, early.len()), early, Role::Server).await
    }

    /// Upgrades an open connection. `request` is a GET, from [`http::request`].
    pub async fn upgrade(mut conn: Conn, request: Builder) -> Result<Self, DialError> {
        let key = generate_key();
        let request = request
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key);
        let exchange = async {
            let reply = http::send(&mut *conn, request, None).await.map_err(|error| broken(&error.to_string()))?;
            let status = reply.head.status();
            if status != StatusCode::SWITCHING_PROTOCOLS {
                return Err(refusal(status, &reply.bytes(16 * 1024).await.unwrap_or_default()));
            }
            let accept = reply.head.headers().get(header::SEC_WEBSOCKET_ACCEPT);
            if accept.is_none_or(|accept| *accept != derive_accept_key(key.as_bytes())) {
                return Err(broken("its accept key is wrong"));
            }
            Ok(reply.into_rest())
        };
        let mut early = timeout(Duration::from_secs(30), exchange).await.ok_or_else(|| broken("no answer"))??;
        early.shrink_to_fit();
        Ok(Self::new(Counted::new(conn, early.len()), early, Role::Client).await)
    }

    async fn new(conn: Counted, early: Vec<u8>, role: Role) -> Self {
        let limit = Some(if role == Role::Server { limpet_wire::MAX_FRAME } else { CLIENT_LIMIT });
        let config = WebSocketConfig::default()
            .read_buffer_size(2048)
            .max_write_buffer_size(4 * limpet_wire::MAX_FRAME)
            .max_frame_size(limit)
            .max_message_size(limit);
        Self { inner: WebSocketStream::from_partially_read(conn, early, role, Some(config)).await, role }
    }

    /// tungstenite keeps the largest buffers that it has ever needed. Starting it afresh frees them, and is safe while
    /// it holds no part of a message.
    async fn shed_buffers(self) -> Self {
        Self::new(self.inner.into_inner(), Vec::new(), self.role).await
    }
}

/// The error for an HTTP refusal, with the plane's own message where the body has one.
pub fn refusal(status: StatusCode, body: &[u8]) -> DialError {
    let said = str::from_utf8(body).ok().and_then(limpet_wire::json::parse::<Refusal<'_>>);
    let message = said.map_or_else(
        || format!("the server answered {status}; check that the URL is the plane's, path included"),
        |refusal| printable(&refusal.message.to_string()),
    );
    DialError::Refused(status.as_u16(), message)
}

fn broken(cause: &str) -> DialError {
    DialError::Unreachable(format!("the WebSocket upgrade failed: {cause}; a proxy on the way must pass upgrades"))
}
