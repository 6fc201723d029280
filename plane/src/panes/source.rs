//! Keeps a hub fed from its pane, across lost links, until the pane ends or the last viewer leaves.

use std::sync::Arc;

use limpet_wire::command::Command;
use limpet_wire::json::Text;
use limpet_wire::link::Profile;
use limpet_wire::stream::{Lane, Note};
use smol::future::or;

use super::hub::{Hub, Notice, Request};
use super::{PaneState, probe, tail};
use crate::nodes::{Link, Node, note};
use crate::plane::Plane;

pub(super) async fn run(plane: &'static Plane, node: Arc<Node>, id: String, hub: Arc<Hub>) {
    or(hub.deserted(), async { hub.finish(&follow(plane, &node, &id, &hub).await) }).await;
    plane.panes.hubs.lock().remove(&id);
}

async fn follow(plane: &Plane, node: &Node, id: &str, hub: &Hub) -> Notice {
    let running = || plane.panes.get(&node.id, id).is_some_and(|pane| pane.state == PaneState::Running);
    while running() {
        let changed = node.changed.listen();
        let Ok(link) = node.link() else {
            hub.set_unreachable(true);
            changed.await;
            continue;
        };
        drop(changed);
        hub.set_unreachable(false);
        let ended = async {
            loop {
                let changed = node.changed.listen();
                if !running() {
                    return;
                }
                changed.await;
            }
        };
        let outcome = match link.profile {
            Profile::Limpet1 => {
                stream(&link, id, hub).await.map(|code| note(plane.panes.exited(plane, node, id, code)))
            }
            Profile::Plain => tail::follow(&link, id, hub, ended).await,
        };
        match outcome {
            Ok(()) => {}
            Err(_) if link.is_closed() => hub.resync(),
            Err(message) => {
                probe(plane, node, &link).await;
                if running() {
                    return Notice::Error { message };
                }
            }
        }
    }
    if let Some(link) = node.link().ok().filter(|_| hub.someone_lacks_the_screen())
        && let Ok(bytes) = tail::last_output(&link, id).await
    {
        hub.last_words(bytes.into());
    }
    Notice::Exit { exit_code: plane.panes.get(&node.id, id).and_then(|pane| pane.exit_code) }
}

/// The fast path: after one signed command, keys and output are bare frames. Returns the exit status.
async fn stream(link: &Link, id: &str, hub: &Hub) -> Result<Option<i32>, String> {
    let stream =
        link.open_stream(|stream| Command::OpenPane { stream, id: Text::new(id) }).map_err(|e| e.to_string())?;
    let requests = async {
        loop {
            let sent = match hub.request().await {
                Request::Keys(keys) => stream.send(Lane::Data, &keys).await,
                Request::Fit(grid) => stream.note(&Note::Fit(grid)).await,
                Request::Replay => stream.note(&Note::Replay).await,
            };
            if sent.is_err() {
                // The last output and the exit status may still be unread.
                return std::future::pending().await;
            }
        }
    };
    let output = async {
        loop {
            hub.room().await;
            let chunk = stream.recv().await.map_err(|reset| reset.0)?.ok_or("the node closed the pane's stream")?;
            match (chunk.lane, chunk.note()) {
                (Lane::Data, _) => hub.output(chunk.bytes.into()),
                (Lane::Screen, _) => hub.screen(chunk.bytes.into()),
                (_, Some(Note::Sized(grid))) => hub.sized(grid),
                (_, Some(Note::Replayed)) => hub.replayed(),
                (_, Some(Note::Exit(code))) => return Ok(code),
                _ => {}
            }
        }
    };
    or(requests, output).await
}
