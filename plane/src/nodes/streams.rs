//! The CLI's streams to a board. One WebSocket carries any number; the plane checks each, and joins it to a stream on
//! the node's link.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use limpet_link::socket::Socket;
use limpet_link::{Stream, pump};
use limpet_wire::command::Command;
use limpet_wire::json::{self, Json};
use limpet_wire::stream::{LINK_LOST, StreamId};
use smol::future::or;
use utoipa_axum::routes;

use super::Node;
use crate::api::Routes;
use crate::carrier::Carrier;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::runtime::spawn;
use crate::server::{ApiResult, Upgrade};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(streams))
}

/// A WebSocket whose text messages are `open_exec`, `open_get`, `open_put` or `open_tcp` commands, and whose binary
/// messages are the frames of their streams. docs/protocol.md has both.
#[utoipa::path(get, path = "/api/nodes/{node}/streams", responses((status = 101), (status = 409)))]
async fn streams(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    upgrade: ApiResult<Upgrade>,
) -> ApiResult<Response> {
    let node = caller.node(plane, &node, Access::Edit)?;
    node.link()?;
    Ok(upgrade?.then(move |socket| serve(plane, caller, node, socket)))
}

async fn serve(plane: &'static Plane, caller: Caller, node: Arc<Node>, socket: Socket) {
    let carrier = Carrier::new();
    let open = |text: &str| {
        let command: Command<'_> = json::parse(text)?;
        let (id, priority) = command.stream()?;
        let (action, detail) = describe(&command)?;
        let operator = match carrier.mux.accept(id, priority) {
            Ok(operator) => operator,
            Err(refusal) => return Some(Err((id, refusal))),
        };
        audit(plane, &caller, action, Some(&node), detail);
        match join(&node, command) {
            Ok(board) => spawn(async move { pump::bridge(&operator, &board).await }).detach(),
            Err(reason) => operator.reset(&reason),
        }
        Some(Ok(()))
    };
    or(carrier.run(socket, &open), caller.lost(plane, || caller.access(plane, &node) >= Access::Edit)).await;
}

fn join(node: &Node, command: Command<'_>) -> Result<Stream, String> {
    let link = node.link().map_err(|_| LINK_LOST)?;
    link.open_stream(|id| renumbered(command, id)).map_err(|error| error.to_string())
}

fn renumbered(mut command: Command<'_>, id: StreamId) -> Command<'_> {
    use Command::{OpenExec, OpenGet, OpenPut, OpenTcp};
    if let OpenExec { stream, .. } | OpenGet { stream, .. } | OpenPut { stream, .. } | OpenTcp { stream, .. } =
        &mut command
    {
        *stream = id;
    }
    command
}

/// The audit entry of each command that this route takes.
fn describe(command: &Command<'_>) -> Option<(&'static str, String)> {
    Some(match command {
        Command::OpenExec { argv, .. } => ("exec", Json(argv).to_string()),
        Command::OpenGet { path, .. } => ("file.get", path.to_string()),
        Command::OpenPut { path, .. } => ("file.put", path.to_string()),
        Command::OpenTcp { host, port, .. } => ("tunnel", format!("{host}:{port}")),
        _ => return None,
    })
}
