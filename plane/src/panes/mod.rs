//! Terminals on boards: what the plane records of them, and how viewers share one.

mod attach;
mod hub;
mod launch;
mod programs;
mod source;
mod tail;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use hub::Hub;
pub use hub::Notice;
pub use launch::{PaneView, kill, launch};
use limpet_wire::command::{Command, is_pane_id};
use limpet_wire::event::PaneReport;
use limpet_wire::json::{List, Text};
use limpet_wire::link::Profile;
use parking_lot::Mutex;
pub use programs::detect;
use serde::{Deserialize, Serialize};
pub use tail::Tails;
use utoipa::ToSchema;

use crate::api::Routes;
use crate::nodes::{Link, Node, note};
use crate::people::{Access, Caller};
use crate::plane::{Change, Plane};
use crate::runtime::spawn;
use crate::server::{ApiError, ApiResult};
use crate::store::Store;
use crate::time::Time;

const TABLE: &str = "panes";
/// The most running panes on one node.
const MAX_RUNNING: usize = 64;
/// A node's ended panes stay listed for a day, up to this many.
const MAX_ENDED: usize = 16;
const ENDED_KEPT_S: u64 = 86_400;

pub fn routes() -> Routes {
    Routes::new().merge(attach::routes()).merge(launch::routes()).merge(programs::routes())
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pane {
    pub id: String,
    pub node_id: String,
    pub program: String,
    pub name: String,
    pub owner: String,
    pub created_at: Time,
    pub state: PaneState,
    pub exit_code: Option<i32>,
    pub ended_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum PaneState {
    Running,
    Exited,
    /// Gone without an exit status, as after a reboot.
    Crashed,
    /// Running when last seen, on a node that is offline now. Never stored.
    Unreachable,
}

#[derive(Default)]
pub struct Panes {
    /// By node id. A node's reports can therefore touch only its own panes.
    rows: Mutex<HashMap<String, Vec<Pane>>>,
    /// By pane id, while it has viewers.
    hubs: Mutex<HashMap<String, Arc<Hub>>>,
}

impl Panes {
    pub fn load(store: &Store) -> Result<Self> {
        let panes = Self::default();
        for pane in store.table::<Pane>(TABLE).all()? {
            panes.rows.lock().entry(pane.node_id.clone()).or_default().push(pane);
        }
        Ok(panes)
    }

    pub fn all(&self) -> Vec<Pane> {
        self.rows.lock().values().flatten().cloned().collect()
    }

    pub fn by_id(&self, id: &str) -> Option<Pane> {
        self.rows.lock().values().flatten().find(|pane| pane.id == id).cloned()
    }

    fn of_node(&self, node_id: &str) -> Vec<Pane> {
        self.rows.lock().get(node_id).cloned().unwrap_or_default()
    }

    fn get(&self, node_id: &str, id: &str) -> Option<Pane> {
        self.rows.lock().get(node_id)?.iter().find(|pane| pane.id == id).cloned()
    }

    /// Finds a pane by its id or the start of it, if the caller has at least this access to it.
    pub fn find(&self, plane: &Plane, caller: &Caller, wanted: &str, needed: Access) -> ApiResult<(Pane, Arc<Node>)> {
        let wanted = wanted.trim().to_lowercase();
        let named: Vec<Pane> =
            self.rows.lock().values().flatten().filter(|pane| pane.id.starts_with(&wanted)).cloned().collect();
        let mut visible = named.into_iter().filter_map(|pane| {
            let node = plane.nodes.by_id(&pane.node_id)?;
            let access = caller.pane_access(plane, &node, &pane);
            (access > Access::None).then_some((pane, node, access))
        });
        match (visible.next(), visible.next()) {
            (Some((pane, node, access)), None) if access >= needed => Ok((pane, node)),
            (Some(_), None) => Err(ApiError::forbidden("you may only watch this pane; ask an admin")),
            (Some(_), Some(_)) => Err(ApiError::invalid("several panes' ids start so; give more of the id")),
            (None, _) => Err(ApiError::not_found("no such pane; `limpet panes` lists them")),
        }
    }

    fn put(&self, plane: &Plane, node: &Node, pane: Pane) -> Result<()> {
        let stored = plane.store.table(TABLE).put(&pane.id, &pane);
        let mut rows = self.rows.lock();
        let panes = rows.entry(node.id.clone()).or_default();
        panes.retain(|other| other.id != pane.id);
        panes.push(pane);
        drop(rows);
        node.changed.notify(usize::MAX);
        plane.announce(Change::Panes);
        stored
    }

    fn remove(&self, plane: &Plane, pane: &Pane) -> Result<()> {
        let mut rows = self.rows.lock();
        rows.entry(pane.node_id.clone()).or_default().retain(|other| other.id != pane.id);
        if rows.get(&pane.node_id).is_some_and(Vec::is_empty) {
            rows.remove(&pane.node_id);
        }
        plane.announce(Change::Panes);
        plane.store.table::<Pane>(TABLE).remove(&pane.id)
    }

    pub fn forget_node(&self, plane: &Plane, node_id: &str) -> Result<()> {
        self.of_node(node_id).iter().try_for_each(|pane| self.remove(plane, pane))
    }

    /// Records a death that the node reported.
    pub fn exited(&self, plane: &Plane, node: &Node, id: &str, code: Option<i32>) -> Result<()> {
        self.end(plane, node, id, if code.is_some() { PaneState::Exited } else { PaneState::Crashed }, code)
    }

    fn end(&self, plane: &Plane, node: &Node, id: &str, state: PaneState, exit_code: Option<i32>) -> Result<()> {
        let Some(pane) = self.get(&node.id, id).filter(|pane| pane.state != PaneState::Exited) else { return Ok(()) };
        self.put(plane, node, Pane { state, exit_code, ended_at: Some(Time::now()), ..pane })?;
        let mut ended: Vec<Pane> = self.of_node(&node.id).into_iter().filter(|pane| pane.ended_at.is_some()).collect();
        ended.sort_by_key(|pane| std::cmp::Reverse(pane.ended_at));
        ended.iter().skip(MAX_ENDED).try_for_each(|pane| self.remove(plane, pane))
    }

    /// Heals the rows from what the node says survives. A pane launched since `as_of` may be too new for the report.
    pub fn reconcile(&self, plane: &Plane, node: &Node, as_of: Time, report: List<'_, PaneReport<'_>>) -> Result<()> {
        let mut unreported = self.of_node(&node.id);
        for reported in report.iter().take(4 * MAX_RUNNING) {
            let id = reported.id.to_string();
            let known = unreported.iter().position(|pane| pane.id == id).map(|at| unreported.swap_remove(at));
            match (known, reported.alive) {
                (Some(pane), true) if pane.state == PaneState::Crashed => {
                    self.put(plane, node, Pane { state: PaneState::Running, ended_at: None, ..pane })?;
                }
                (None, true) => self.adopt(plane, node, id)?,
                (Some(pane), false) if pane.state == PaneState::Running => {
                    self.exited(plane, node, &id, reported.exit_code.0)?
                }
                _ => {}
            }
        }
        let mut gone = unreported.iter().filter(|pane| pane.state == PaneState::Running && pane.created_at < as_of);
        gone.try_for_each(|pane| self.exited(plane, node, &pane.id, None))
    }

    /// Lists a pane that the store has lost, as after a restore.
    fn adopt(&self, plane: &Plane, node: &Node, id: String) -> Result<()> {
        // A whole UUID, or it could shadow the start of another node's pane's id.
        let usable = id.len() == 36 && is_pane_id(&id) && self.running(&node.id).len() < MAX_RUNNING;
        if !usable || plane.store.table::<Pane>(TABLE).get(&id)?.is_some() {
            return Ok(());
        }
        self.put(plane, node, Pane::new(id, node, "unknown", "recovered", ""))
    }

    fn running(&self, node_id: &str) -> Vec<Pane> {
        self.of_node(node_id).into_iter().filter(|pane| pane.state == PaneState::Running).collect()
    }
}

impl Pane {
    fn new(id: String, node: &Node, program: &str, name: &str, owner: &str) -> Self {
        Self {
            id,
            node_id: node.id.clone(),
            program: program.into(),
            name: name.into(),
            owner: owner.into(),
            created_at: Time::now(),
            state: PaneState::Running,
            exit_code: None,
            ended_at: None,
        }
    }
}

/// Forgets panes that ended long ago, and asks plain nodes about their running ones. It skips offline nodes, whose
/// panes may well be alive; a `limpet/1` node reports every exit itself.
pub fn sweep(plane: &'static Plane) {
    for pane in plane.panes.all() {
        if pane.ended_at.is_some_and(|at| at.plus_seconds(ENDED_KEPT_S) < Time::now()) {
            note(plane.panes.remove(plane, &pane));
        }
    }
    let node_ids: Vec<String> = plane.panes.rows.lock().keys().cloned().collect();
    for node in node_ids.iter().filter_map(|id| plane.nodes.by_id(id)) {
        if let Some(link) = node.link().ok().filter(|link| link.profile == Profile::Plain) {
            spawn(async move { probe(plane, &node, &link).await }).detach();
        }
    }
}

async fn probe(plane: &Plane, node: &Node, link: &Link) {
    let running = plane.panes.running(&node.id);
    let ids: Vec<Text<'_>> = running.iter().map(|pane| Text::new(&pane.id)).collect();
    if ids.is_empty() {
        return;
    }
    let Ok(answer) = link.call(&Command::Probe { ids: List::Of(&ids) }).await else { return };
    let Ok(report) = answer.parse::<List<'_, PaneReport<'_>>>() else { return };
    for dead in report.iter().take(ids.len()).filter(|pane| !pane.alive) {
        note(plane.panes.exited(plane, node, &dead.id.to_string(), dead.exit_code.0));
    }
}
