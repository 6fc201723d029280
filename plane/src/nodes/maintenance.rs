//! Maintenance can be switched at the plane or on the board. The later switch wins.

use std::sync::Arc;

use axum::extract::{Path, State};
use limpet_wire::command::Command;
use limpet_wire::event;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::record::Maintenance;
use super::{Link, Node, NodeView, note};
use crate::api::Routes;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiResult, Json};
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(set_maintenance))
}

#[derive(Deserialize, ToSchema)]
struct Switch {
    on: bool,
}

/// A node in maintenance takes no new terminals. An offline node learns of the change when it returns.
#[utoipa::path(post, path = "/api/nodes/{node}/maintenance", responses((status = 200, body = NodeView)))]
async fn set_maintenance(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(Switch { on }): Json<Switch>,
) -> ApiResult<Json<NodeView>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let ours = Maintenance { on, changed_at: Time::now() };
    if let Ok(link) = node.link() {
        send(&link, ours).await?;
    }
    node.update(plane, |record| record.maintenance = Some(ours))?;
    audit(plane, &caller, "node.maintenance", Some(&node), if on { "on" } else { "off" });
    plane.store.sync().await?;
    Ok(Json(NodeView::of(&node, caller.access(plane, &node))))
}

pub(super) fn reconcile(plane: &Plane, node: &Arc<Node>, link: &Link, reported: Option<event::Maintenance<'_>>) {
    let theirs = reported.and_then(|reported| {
        Some(Maintenance { on: reported.on, changed_at: Time::parse(reported.changed_at.as_plain()?)? })
    });
    let ours = node.state().record.maintenance;
    match (ours, theirs) {
        (Some(ours), Some(theirs)) if ours.changed_at == theirs.changed_at => {}
        (_, Some(theirs)) if ours.is_none_or(|ours| theirs.changed_at > ours.changed_at) => {
            let adopted = Maintenance { changed_at: theirs.changed_at.min(Time::now()), ..theirs };
            note(node.update(plane, |record| record.maintenance = Some(adopted)));
        }
        (Some(ours), _) => drop(send(link, ours)),
        (None, _) => {}
    }
}

fn send(
    link: &Link,
    Maintenance { on, changed_at }: Maintenance,
) -> impl Future<Output = Result<super::Data, super::CallError>> + use<> {
    link.call(&Command::SetMaintenance { on, changed_at: changed_at.to_string().as_str().into() })
}
