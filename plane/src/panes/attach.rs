//! One viewer's WebSocket. The CLI and the console speak the same one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use limpet_link::socket::{Message, Socket};
use limpet_link::timeout;
use limpet_wire::grid::{self, Grid};
use serde::Deserialize;
use smol::Timer;
use smol::future::or;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::hub::{Hub, MAX_VIEWERS, Notice};
use super::{Pane, source};
use crate::api::Routes;
use crate::nodes::Node;
use crate::people::{Access, Caller, Recorder, audit};
use crate::plane::{Change, Plane};
use crate::runtime::spawn;
use crate::server::{ApiError, ApiResult, Query, Upgrade, websocket};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(attach))
}

/// A viewer's size: the query of the attach route, and later its `size` messages.
#[derive(Deserialize, IntoParams)]
struct Size {
    cols: Option<u16>,
    rows: Option<u16>,
    /// True unless given. A hidden viewer yields to visible ones.
    visible: Option<bool>,
    /// This viewer's size alone decides. Only for those who may type.
    pinned: Option<bool>,
}

impl Size {
    fn wants(&self, can_type: bool) -> grid::Viewer {
        let size = match (self.cols, self.rows) {
            (Some(cols @ 1..), Some(rows @ 1..)) => Grid::bounded(cols.into(), rows.into()),
            _ => Grid { cols: 0, rows: 0 },
        };
        grid::Viewer {
            size,
            visible: self.visible != Some(false),
            can_type,
            pinned: can_type && self.pinned == Some(true),
        }
    }
}

/// A WebSocket. Binary messages are terminal bytes, both ways. The viewer's text messages are `size`; the plane's are
/// `state`, `grid`, `replay`, `presence`, `exit` and `error`. docs/protocol.md has their members.
#[utoipa::path(get, path = "/api/panes/{id}/attach", params(Size), responses((status = 101)))]
async fn attach(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
    Query(size): Query<Size>,
    upgrade: ApiResult<Upgrade>,
) -> ApiResult<Response> {
    let (pane, node) = plane.panes.find(plane, &caller, &id, Access::View)?;
    if plane.panes.hubs.lock().get(&pane.id).is_some_and(|hub| hub.viewer_count() >= MAX_VIEWERS) {
        return Err(ApiError::conflict("TOO_MANY_VIEWERS", format!("this pane has {MAX_VIEWERS} viewers; close one")));
    }
    Ok(upgrade?.then(move |socket| view(plane, caller, node, pane, size, socket)))
}

async fn view(plane: &'static Plane, caller: Caller, node: Arc<Node>, pane: Pane, size: Size, socket: Socket) {
    let access = caller.pane_access(plane, &node, &pane).clamp(Access::View, Access::Edit);
    let can_type = access == Access::Edit;
    let hub = plane
        .panes
        .hubs
        .lock()
        .entry(pane.id.clone())
        .or_insert_with(|| {
            let hub = Arc::new(Hub::default());
            spawn(source::run(plane, node.clone(), pane.id.clone(), hub.clone())).detach();
            hub
        })
        .clone();
    hub.record(|| Recorder::start(plane, &node, &pane.id, &caller.name));
    let viewer = hub.join(caller.name.clone(), size.wants(can_type));
    audit(plane, &caller, "pane.attach", Some(&node), &pane.id);
    plane.announce(Change::Panes);

    let (mut sender, mut receiver) = socket.inner.split();
    let unanswered_pings = AtomicU8::new(0);
    let listen = async {
        while let Some(Ok(message)) = receiver.next().await {
            unanswered_pings.store(0, Relaxed);
            match message {
                Message::Binary(keys) if can_type => hub.type_keys(viewer, &keys).await,
                Message::Text(text) => {
                    serde_json::from_str(&text)
                        .into_iter()
                        .for_each(|size: Size| hub.resize(viewer, size.wants(can_type)));
                }
                _ => {}
            }
        }
        false
    };
    let speak = async {
        let mut batch = Vec::new();
        while hub.take(viewer, &mut batch).await {
            if sender.send_all(&mut futures_util::stream::iter(batch.drain(..).map(Ok))).await.is_err() {
                break;
            }
        }
        false
    };
    // One slow timer, rather than one per message, keeps timers off a keystroke's path.
    let keep_alive = async {
        while unanswered_pings.load(Relaxed) < 3 {
            Timer::after(websocket::PING).await;
            unanswered_pings.fetch_add(1, Relaxed);
            hub.push(viewer, websocket::ping());
        }
        false
    };
    let revoked = async {
        caller.lost(plane, || caller.pane_access(plane, &node, &pane) >= access).await;
        true
    };
    let revoked = or(or(listen, speak), or(keep_alive, revoked)).await;
    hub.leave(viewer);
    plane.announce(Change::Panes);

    let goodbye = async {
        if revoked {
            let notice = Notice::Error { message: "your access to this terminal has ended".into() };
            sender.send(Message::text(serde_json::to_string(&notice).unwrap_or_default())).await?;
        }
        sender.close(None).await?;
        while receiver.next().await.transpose()?.is_some() {}
        Ok::<_, async_tungstenite::tungstenite::Error>(())
    };
    timeout(Duration::from_secs(10), goodbye).await;
}
