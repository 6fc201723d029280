//! Updating many boards: one canary for each target, then the rest a few at a time, until one fails.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use base64ct::{Base64, Encoding};
use futures_util::StreamExt;
use limpet_wire::command::Command;
use limpet_wire::gate::version_order;
use limpet_wire::release::error;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::releases::{self, Release};
use crate::api::Routes;
use crate::nodes::{Link, Node, Status};
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::runtime::spawn;
use crate::server::{ApiError, ApiResult, Json};

const AT_ONCE: usize = 16;
/// Past the longest trial that a board gives a new version by default.
const RETURN_LIMIT: Duration = Duration::from_secs(25 * 60);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(start_rollout, show_rollout, stop_rollout))
}

/// One runs at a time. A restart of the plane ends it, and each board settles its own update.
#[derive(Default)]
pub struct Rollouts(Mutex<Option<Rollout>>);

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Rollout {
    pub id: String,
    pub version: String,
    pub state: RolloutState,
    /// In the order in which canaries are chosen.
    pub nodes: Vec<Progress>,
    /// No further node is started.
    #[serde(skip)]
    halted: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum RolloutState {
    Running,
    Done,
    Stopped,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    pub id: String,
    pub name: String,
    pub state: NodeState,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum NodeState {
    Waiting,
    Updating,
    Updated,
    /// It already runs this version or a later one.
    Current,
    Failed,
    Skipped,
}

/// Give exactly one of `nodes`, `tag` and `all`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewRollout {
    pub nodes: Vec<String>,
    pub tag: Option<String>,
    pub all: bool,
    /// The newest release unless given.
    pub version: Option<String>,
    /// Passed on to the node. Limpet's own agent keeps its panes, and so ignores it.
    pub force: bool,
}

impl Rollouts {
    pub fn latest(&self) -> Option<Rollout> {
        self.0.lock().clone()
    }

    fn edit<T: Default>(&self, edit: impl FnOnce(&mut Rollout) -> T) -> T {
        self.0.lock().as_mut().map(edit).unwrap_or_default()
    }
}

/// What to send a node, or why nothing is sent.
fn plan<'a>(node: &Node, release: &'a Release) -> Result<(Arc<Link>, &'a str), (NodeState, String)> {
    let identity = node.state().record.identity.clone();
    if version_order(&identity.agent_version) >= version_order(&release.version) {
        return Err((NodeState::Current, format!("already runs {}", identity.agent_version)));
    }
    let link = node.link_for_update().map_err(|error| (NodeState::Skipped, error.message))?;
    let target = target_of(node);
    let missing = || (NodeState::Skipped, format!("release {} has no agent for {target}", release.version));
    Ok((link, release.agents.get(&target).ok_or_else(missing)?))
}

/// A node of plain protocol 14 names only its architecture.
fn target_of(node: &Node) -> String {
    let identity = &node.state().record.identity;
    let cpu = match &*identity.arch {
        "x64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    };
    identity.target.clone().unwrap_or_else(|| format!("{cpu}-unknown-linux-musl"))
}

fn explain(refusal: &str, name: &str) -> String {
    let remedy = match refusal {
        error::NOT_SUPERVISED => "run `limpet-agent service install` on the board",
        error::SIGNATURE => "the board pins another publisher key, or none; `limpet-agent update` there shows it",
        error::DOWNLOAD => &format!("the board could not fetch or store it; `limpet node logs {name}` has the cause"),
        error::VERSION => "the file does not run on this board",
        _ => return refusal.into(),
    };
    format!("{refusal}: {remedy}")
}

async fn update(plane: &Plane, node: &Node, release: &Release, force: bool) -> (NodeState, Option<String>) {
    let (link, digest) = match plan(node, release) {
        Ok(planned) => planned,
        Err((state, why)) => return (state, Some(why)),
    };
    let from = node.state().record.identity.agent_version.clone();
    let url = format!("{}/api/downloads/{digest}", plane.public_url().web_url());
    let manifest = Base64::encode_string(release.signed.manifest.as_bytes());
    let answer = link.call(&Command::Update {
        version: release.version.as_str().into(),
        url: url.as_str().into(),
        sha256: digest.into(),
        force: force.then_some(true),
        manifest: Some(manifest.as_str().into()),
        signature: Some(release.signed.signature.as_str().into()),
    });
    let outcome = match answer.await {
        Ok(_) => limpet_link::timeout(RETURN_LIMIT, settled(plane, node, &link, &from))
            .await
            .unwrap_or_else(|| Err("the board has not come back within 25 minutes".into())),
        Err(error) => Err(explain(&error.to_string(), &node.name())),
    };
    (if outcome.is_ok() { NodeState::Updated } else { NodeState::Failed }, outcome.err())
}

/// Waits until the node is back, on a link other than `old`, with its update committed or rolled back.
async fn settled(plane: &Plane, node: &Node, old: &Arc<Link>, from: &str) -> Result<(), String> {
    loop {
        let changed = node.changed.listen();
        let (link, identity) = {
            let state = node.state();
            (state.link.clone().filter(|link| !Arc::ptr_eq(link, old)), state.record.identity.clone())
        };
        if let Some(link) = link {
            let last = identity.last_update;
            if identity.agent_version == from {
                let reason = last.and_then(|last| last.reason).unwrap_or_else(|| "it gave no reason".into());
                return Err(format!("back on {from}: {reason}"));
            } else if let Some(refusal) = &link.held {
                // No rescue is coming for the new version, so the board need not wait out the hold to roll back.
                node.disconnect(plane, refusal.clone());
            } else if last.is_none_or(|last| last.outcome != "pending") {
                return Ok(());
            }
        }
        changed.await;
    }
}

async fn roll_out(plane: &'static Plane, nodes: Vec<Arc<Node>>, release: Release, force: bool, caller: Caller) {
    let step = async |index: usize| {
        let node = &nodes[index];
        let starts = plane.rollouts.edit(|rollout| {
            rollout.nodes[index].state = if rollout.halted { NodeState::Skipped } else { NodeState::Updating };
            rollout.nodes[index].detail = rollout.halted.then(|| "the rollout was stopped".into());
            !rollout.halted
        });
        if !starts {
            return NodeState::Skipped;
        }
        let (state, detail) = update(plane, node, &release, force).await;
        if matches!(state, NodeState::Updated | NodeState::Failed) {
            let outcome = detail.as_deref().unwrap_or("committed");
            audit(plane, &caller, "node.update", Some(node), format_args!("to {}: {outcome}", release.version));
        }
        plane.rollouts.edit(|rollout| {
            rollout.halted |= state == NodeState::Failed;
            (rollout.nodes[index].state, rollout.nodes[index].detail) = (state, detail);
        });
        state
    };
    // A target's nodes go one by one until one of them has really been updated.
    let (mut proven, mut rest) = (HashSet::new(), Vec::new());
    for (index, node) in nodes.iter().enumerate() {
        if proven.contains(&target_of(node)) {
            rest.push(index);
        } else if step(index).await == NodeState::Updated {
            proven.insert(target_of(node));
        }
    }
    futures_util::stream::iter(rest).for_each_concurrent(AT_ONCE, async |index| _ = step(index).await).await;
    plane
        .rollouts
        .edit(|rollout| rollout.state = if rollout.halted { RolloutState::Stopped } else { RolloutState::Done });
}

fn choose(plane: &Plane, new: &NewRollout) -> ApiResult<Vec<Arc<Node>>> {
    let mut nodes = match (new.nodes.is_empty(), &new.tag, new.all) {
        (false, None, false) => {
            new.nodes.iter().map(|name| plane.nodes.find(name, |_| true)).collect::<ApiResult<_>>()?
        }
        (true, Some(_), false) | (true, None, true) => {
            let tag = new.tag.as_ref().map(|tag| tag.trim().to_lowercase());
            let mut nodes = plane.nodes.all();
            nodes.retain(|node| tag.as_ref().is_none_or(|tag| node.state().record.tags.contains(tag)));
            // Held nodes last: their trouble is no test of the release.
            nodes.sort_by_cached_key(|node| (node.status() == Status::Held, node.name().to_lowercase()));
            nodes
        }
        _ => return Err(ApiError::invalid("name nodes, or a tag, or all")),
    };
    let mut seen = HashSet::new();
    nodes.retain(|node| seen.insert(node.id.clone()));
    if nodes.is_empty() {
        return Err(ApiError::not_found("no node matches; `limpet nodes` lists them, with their tags"));
    }
    Ok(nodes)
}

/// Starts a rollout. The first node of each target, in the order given or by name, is its canary.
#[utoipa::path(post, path = "/api/updates/rollout", responses((status = 200, body = Rollout)))]
async fn start_rollout(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewRollout>,
) -> ApiResult<Json<Rollout>> {
    caller.admin()?;
    let (release, nodes) = (releases::find(plane, new.version.as_deref())?, choose(plane, &new)?);
    if release.agents.values().any(|digest| super::files::find(plane, digest).is_none()) {
        return Err(ApiError::not_found(
            "the release's files are gone from the plane; run `limpet release upload` again",
        ));
    }
    let waiting =
        |node: &Arc<Node>| Progress { id: node.id.clone(), name: node.name(), state: NodeState::Waiting, detail: None };
    let (version, state) = (release.version.clone(), RolloutState::Running);
    let rollout = Rollout {
        id: crate::keys::new_id(),
        version,
        state,
        nodes: nodes.iter().map(waiting).collect(),
        halted: false,
    };
    {
        let mut latest = plane.rollouts.0.lock();
        if latest.as_ref().is_some_and(|latest| latest.state == RolloutState::Running) {
            return Err(ApiError::conflict(
                "ROLLOUT_RUNNING",
                "a rollout is running; wait, or run `limpet update --stop`",
            ));
        }
        *latest = Some(rollout.clone());
    }
    audit(plane, &caller, "update.start", None, format_args!("{} nodes to {}", nodes.len(), release.version));
    spawn(roll_out(plane, nodes, release, new.force, caller)).detach();
    Ok(Json(rollout))
}

#[utoipa::path(get, path = "/api/updates/rollout", responses((status = 200, body = Rollout)))]
async fn show_rollout(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Rollout>> {
    caller.admin()?;
    plane.rollouts.latest().map(Json).ok_or_else(|| ApiError::not_found("no rollout has run since the plane started"))
}

/// Starts no further node. Those under way finish.
#[utoipa::path(delete, path = "/api/updates/rollout", responses((status = 200, body = Rollout)))]
async fn stop_rollout(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Rollout>> {
    caller.admin()?;
    plane.rollouts.edit(|rollout| rollout.halted = true);
    audit(plane, &caller, "update.stop", None, "");
    show_rollout(caller, State(plane)).await
}
