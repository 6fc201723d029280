//! Starting, listing and ending panes.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use limpet_wire::command::{BINARY_PLACEHOLDER, Command, Preset, Resolve};
use limpet_wire::grid::Grid;
use limpet_wire::json::{List, Map, Nullable, Positive, Text};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::programs::{self, Program};
use super::{MAX_RUNNING, Pane, PaneState};
use crate::api::Routes;
use crate::keys::new_id;
use crate::nodes::{CallError, Data, Link, Node, note};
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_panes)).routes(routes!(launch)).routes(routes!(kill))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PaneView {
    pub id: String,
    /// The node's name.
    pub node: String,
    pub node_id: String,
    pub program: String,
    pub name: String,
    pub state: PaneState,
    pub exit_code: Option<i32>,
    pub created_at: Time,
    pub owner: String,
    pub viewers: usize,
}

impl PaneView {
    fn of(plane: &Plane, node: &Node, pane: Pane) -> Self {
        let Pane { id, node_id, program, name, owner, created_at, state, exit_code, .. } = pane;
        let state = if state == PaneState::Running && node.link().is_err() { PaneState::Unreachable } else { state };
        let viewers = plane.panes.hubs.lock().get(&id).map_or(0, |hub| hub.viewer_count());
        Self { id, node: node.name(), node_id, program, name, state, exit_code, created_at, owner, viewers }
    }
}

/// The panes that the caller may see, newest first.
#[utoipa::path(get, path = "/api/panes", responses((status = 200, body = [PaneView])))]
async fn list_panes(caller: Caller, State(plane): State<&'static Plane>) -> Json<Vec<PaneView>> {
    let visible = plane.panes.all().into_iter().filter_map(|pane| {
        let node = plane.nodes.by_id(&pane.node_id)?;
        (caller.pane_access(plane, &node, &pane) > Access::None).then(|| PaneView::of(plane, &node, pane))
    });
    let mut views: Vec<_> = visible.collect();
    views.sort_by_key(|view| std::cmp::Reverse(view.created_at));
    Json(views)
}

#[derive(Default, Deserialize, ToSchema)]
pub struct NewPane {
    /// The login shell unless given.
    program: Option<String>,
    /// The first allowed directory, or else the node's home, unless given.
    cwd: Option<String>,
    name: Option<String>,
    cols: Option<u16>,
    rows: Option<u16>,
}

#[utoipa::path(post, path = "/api/nodes/{node}/panes", responses((status = 201, body = PaneView), (status = 409)))]
pub async fn launch(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(new): Json<NewPane>,
) -> ApiResult<(StatusCode, Json<PaneView>)> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let link = node.link()?;
    let program = programs::launchable(plane, &node, &link, new.program.as_deref().unwrap_or(programs::SHELL)).await?;
    let record = node.state().record.clone();
    if record.in_maintenance() {
        let message = format!("{} is in maintenance; end that with `limpet node maintenance NODE off`", record.name);
        return Err(ApiError::conflict("NODE_IN_MAINTENANCE", message));
    }
    if plane.panes.running(&node.id).len() >= MAX_RUNNING {
        let message = format!("{} has {MAX_RUNNING} panes; end some with `limpet kill`", record.name);
        return Err(ApiError::conflict("TOO_MANY_PANES", message));
    }
    let cwd = new.cwd.or(record.allowed_dirs.into_iter().next()).or(record.identity.home_dir).unwrap_or("/".into());
    let name: String = new.name.as_deref().unwrap_or(&program.name).chars().take(64).collect();
    let pane = Pane::new(new_id(), &node, &program.id, &limpet_link::printable(&name), &caller.name);
    let size = |given: Option<u16>, default| given.filter(|&size| size > 0).unwrap_or(default).into();
    let grid = Grid::bounded(size(new.cols, Grid::DEFAULT.cols), size(new.rows, Grid::DEFAULT.rows));

    // The row comes first, since the pane's exit may overtake the result.
    let launched = send_launch(&link, &pane, &program, &cwd, grid);
    note(plane.panes.put(plane, &node, pane.clone()));
    audit(plane, &caller, "pane.launch", Some(&node), format_args!("{} {}", pane.id, program.id));
    match launched.await {
        Ok(_) => Ok((StatusCode::CREATED, Json(PaneView::of(plane, &node, pane)))),
        // The node's next report settles whether it started.
        Err(uncertain @ (CallError::Lost | CallError::TimedOut)) => Err(uncertain.into()),
        Err(refusal) => {
            if matches!(&refusal, CallError::Refused(error) if error.contains("binary missing")) {
                node.state().installed = None;
            }
            plane.panes.remove(plane, &pane)?;
            Err(refusal.into())
        }
    }
}

fn send_launch(
    link: &Link,
    pane: &Pane,
    program: &Program,
    cwd: &str,
    grid: Grid,
) -> impl Future<Output = Result<Data, CallError>> + use<> {
    let socket =
        format!("subshell-{}", hex::encode(&digest(&SHA1_FOR_LEGACY_USE_ONLY, pane.id.as_bytes()).as_ref()[..6]));
    let argv: Vec<_> =
        [BINARY_PLACEHOLDER].into_iter().chain(program.args.iter().map(String::as_str)).map(Text::new).collect();
    let env: Vec<_> = program.env.iter().map(|(name, value)| (Text::new(name), Text::new(value))).collect();
    link.call(&Command::Launch {
        id: Text::new(&pane.id),
        socket: Text::new(&socket),
        cwd: Text::new(cwd),
        harness_id: Text::new(&program.id),
        name: Text::new(&pane.name),
        env: Map::Of(&[]),
        argv: List::Of(&argv),
        resolve: Resolve {
            binary_name: Text::new(&program.binary),
            env_override: program.env_override.as_deref().map(Text::new),
            known_paths: Some(List::Of(&program.known_paths())),
        },
        preset: Preset {
            name: Text::new(&program.name),
            env: Map::Of(&env),
            flags: List::Of(&[]),
            settings: Nullable(None),
            config_isolation: false,
            description: None,
            restart_on_exit: None,
        },
        mcp: None,
        session: None,
        cols: Some(Positive(grid.cols.into())),
        rows: Some(Positive(grid.rows.into())),
        best_effort_log: None,
    })
}

/// Ends a running pane, or forgets one that has ended.
#[utoipa::path(delete, path = "/api/panes/{id}", responses((status = 204), (status = 409)))]
pub async fn kill(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    let (pane, node) = plane.panes.find(plane, &caller, &id, Access::Edit)?;
    if pane.state == PaneState::Running {
        node.link()?.call(&Command::Kill { id: Text::new(&pane.id) }).await?;
        plane.panes.end(plane, &node, &pane.id, PaneState::Exited, None)?;
    } else {
        plane.panes.remove(plane, &pane)?;
    }
    audit(plane, &caller, "pane.kill", Some(&node), &pane.id);
    Ok(StatusCode::NO_CONTENT)
}
