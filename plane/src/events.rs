//! Live changes, for the console.

use async_broadcast::RecvError;
use axum::extract::State;
use axum::response::Response;
use limpet_link::socket::Message;
use serde_json::json;
use smol::future::or;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::nodes::NodeView;
use crate::people::{Access, Caller};
use crate::plane::{Change, Plane};
use crate::server::{Upgrade, websocket};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(events))
}

/// A WebSocket of changes: `node`, `nodeGone`, `panes`, `jobs`, and `resync` when some were missed.
#[utoipa::path(get, path = "/api/events", responses((status = 101)))]
async fn events(caller: Caller, State(plane): State<&'static Plane>, upgrade: Upgrade) -> Response {
    let mut changes = plane.watch();
    upgrade.then(move |socket| async move {
        let (mut sender, mut receiver) = socket.inner.split();
        let report = async {
            loop {
                let event = match websocket::or_ping(changes.recv()).await {
                    None => None,
                    Some(Ok(Change::Node(id))) => Some(match plane.nodes.by_id(&id) {
                        Some(node) if caller.access(plane, &node) == Access::None => continue,
                        Some(node) => json!({"type": "node", "node": NodeView::of(&node, caller.access(plane, &node))}),
                        None => json!({"type": "nodeGone", "id": id}),
                    }),
                    Some(Ok(Change::Rights)) if caller.admin().is_ok() => continue,
                    Some(Ok(Change::Rights)) => Some(json!({"type": "resync"})),
                    Some(Ok(Change::Jobs)) => Some(json!({"type": "jobs"})),
                    Some(Ok(Change::Panes)) => Some(json!({"type": "panes"})),
                    Some(Err(RecvError::Overflowed(_))) => {
                        changes = plane.watch();
                        Some(json!({"type": "resync"}))
                    }
                    Some(Err(RecvError::Closed)) => return,
                };
                let message = event.map_or_else(websocket::ping, |event| Message::text(event.to_string()));
                if sender.send(message).await.is_err() {
                    return;
                }
            }
        };
        let listen = async { while websocket::next(&mut receiver).await.is_some() {} };
        or(or(report, listen), caller.lost(plane, || true)).await;
    })
}
