//! Signed releases, the installer that they make possible, and rolling them out.

pub mod cli;
mod files;
mod installer;
mod publish;
mod releases;
mod rollout;

use axum::extract::State;
pub use files::downloads_only;
pub use installer::install_line;
use limpet_wire::gate::version_order;
use limpet_wire::json::Text;
use limpet_wire::release::Report;
pub use rollout::Rollouts;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use self::releases::ReleaseView;
use self::rollout::Rollout;
use crate::api::Routes;
use crate::nodes::{Node, Status};
use crate::people::Caller;
use crate::plane::Plane;
use crate::server::{ApiResult, Json};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(overview)).merge(files::routes()).merge(releases::routes()).merge(rollout::routes())
}

/// A board's own account of its last update.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LastUpdate {
    from: String,
    to: String,
    /// `pending`, `committed` or `failed`.
    outcome: String,
    reason: Option<String>,
}

impl LastUpdate {
    pub fn new(report: Report<'_>, clip: impl Fn(Text<'_>, usize) -> String) -> Self {
        let reason = report.reason.map(|reason| clip(reason, 256));
        Self { from: clip(report.from, 32), to: clip(report.to, 32), outcome: clip(report.outcome, 16), reason }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = UpdatesOverview)]
struct Overview {
    /// Newest first.
    releases: Vec<ReleaseView>,
    /// The held and the outdated, by name.
    nodes: Vec<Behind>,
    /// The one that is running, or else the last since the plane started.
    rollout: Option<Rollout>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Behind {
    id: String,
    name: String,
    status: Status,
    version: String,
    target: Option<String>,
    outdated: bool,
    last_update: Option<LastUpdate>,
}

#[utoipa::path(get, path = "/api/updates", responses((status = 200, body = Overview)))]
async fn overview(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Overview>> {
    caller.admin()?;
    let releases: Vec<_> = releases::newest_first(plane)?.iter().map(ReleaseView::of).collect();
    let newest = releases.first().map(|release| version_order(&release.version));
    let behind = |node: &Node| {
        let state = node.state();
        let (status, identity) = (state.status(), &state.record.identity);
        let outdated = newest > Some(version_order(&identity.agent_version));
        (outdated || status == Status::Held).then(|| Behind {
            id: node.id.clone(),
            name: state.record.name.clone(),
            status,
            version: identity.agent_version.clone(),
            target: identity.target.clone(),
            outdated,
            last_update: identity.last_update.clone(),
        })
    };
    let mut nodes: Vec<_> = plane.nodes.all().iter().filter_map(|node| behind(node)).collect();
    nodes.sort_by_cached_key(|node| node.name.to_lowercase());
    Ok(Json(Overview { releases, nodes, rollout: plane.rollouts.latest() }))
}
