//! Boards: their records, their live links, and the routes that enroll and manage them.

mod admission;
mod connect;
mod enroll;
mod link;
mod listing;
mod maintenance;
mod operations;
mod record;
mod session;
mod setup_keys;
mod streams;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use axum::http::StatusCode;
pub(crate) use connect::note;
use event_listener::Event;
use limpet_wire::close::Close;
use limpet_wire::stream::Health;
pub use link::{CallError, Data, Link};
pub use listing::{NodeView, Status};
use parking_lot::{Mutex, MutexGuard};
pub use record::{Admission, Record, clean_tags};
pub use setup_keys::{NewKey, create_key};

use crate::api::Routes;
use crate::plane::{Change, Plane};
use crate::server::{ApiError, ApiResult};
use crate::store::Store;
use crate::time::Time;

const TABLE: &str = "nodes";

pub fn routes() -> Routes {
    Routes::new()
        .merge(admission::routes())
        .merge(connect::routes())
        .merge(enroll::routes())
        .merge(listing::routes())
        .merge(maintenance::routes())
        .merge(operations::routes())
        .merge(setup_keys::routes())
        .merge(streams::routes())
}

/// Every node, in memory. The store is written only when a record changes.
pub struct Nodes(Mutex<Index>);

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Node>>,
    /// By each of [`Record::aliases`].
    by_alias: HashMap<String, Arc<Node>>,
}

pub struct Node {
    pub id: String,
    state: Mutex<State>,
    /// Notified when the node's link or record, or one of its panes, changes.
    pub changed: Event,
}

pub struct State {
    pub record: Record,
    /// The socket, even if the node is held or pending. [`Node::link`] gives one that takes commands.
    pub link: Option<Arc<Link>>,
    /// Recent samples, oldest first.
    pub health: VecDeque<(Time, Health)>,
    /// Runs of the agent that lost their link to another run. One that comes back is a clone.
    evicted: VecDeque<u64>,
    /// The programs that the last `detect` found, and when.
    pub installed: Option<(Time, Vec<String>)>,
}

impl Nodes {
    pub fn load(store: &Store) -> Result<Self> {
        let nodes = Self(Mutex::default());
        for record in store.table(TABLE).all()? {
            nodes.insert(record);
        }
        Ok(nodes)
    }

    fn insert(&self, record: Record) -> Arc<Node> {
        let (id, aliases) = (record.id.clone(), record.aliases());
        let state = State { record, link: None, health: VecDeque::new(), evicted: VecDeque::new(), installed: None };
        let node = Arc::new(Node { id: id.clone(), state: Mutex::new(state), changed: Event::new() });
        self.reindex(&node, &[], aliases);
        self.0.lock().by_id.insert(id, node.clone());
        node
    }

    fn reindex(&self, node: &Arc<Node>, before: &[String], after: Vec<String>) {
        let mut index = self.0.lock();
        for alias in before {
            if index.by_alias.get(alias).is_some_and(|owner| Arc::ptr_eq(owner, node)) {
                index.by_alias.remove(alias);
            }
        }
        index.by_alias.extend(after.into_iter().map(|alias| (alias, node.clone())));
    }

    pub fn all(&self) -> Vec<Arc<Node>> {
        self.0.lock().by_id.values().cloned().collect()
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<Node>> {
        self.0.lock().by_id.get(id).cloned()
    }

    /// Letter case does not matter.
    pub fn by_name(&self, name: &str) -> Option<Arc<Node>> {
        self.by_alias(&record::name_alias(name))
    }

    fn by_alias(&self, alias: &str) -> Option<Arc<Node>> {
        self.0.lock().by_alias.get(alias).cloned()
    }

    /// Finds a node by id or name among those that are `visible`, or suggests the nearest name.
    pub fn find(&self, wanted: &str, visible: impl Fn(&Node) -> bool) -> ApiResult<Arc<Node>> {
        if let Some(node) = self.by_id(wanted).or_else(|| self.by_name(wanted)).filter(|node| visible(node)) {
            return Ok(node);
        }
        let wanted: String = wanted.chars().take(64).collect();
        let distance = |name: &String| strsim::osa_distance(&name.to_lowercase(), &wanted.to_lowercase());
        let names = self.all().into_iter().filter(|node| visible(node)).map(|node| node.name());
        let remedy = match names.min_by_key(distance).filter(|name| distance(name) <= 1 + wanted.len() / 3) {
            Some(name) => format!("did you mean \"{name}\"?"),
            None => "`limpet nodes` lists them".to_owned(),
        };
        Err(ApiError::new(StatusCode::NOT_FOUND, "NODE_NOT_FOUND", format!("no node is called \"{wanted}\"; {remedy}")))
    }
}

impl Node {
    /// Never hold it across an await, or while locking another node.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn name(&self) -> String {
        self.state().record.name.clone()
    }

    pub fn status(&self) -> Status {
        self.state().status()
    }

    /// The link of a node that is online.
    pub fn link(&self) -> ApiResult<Arc<Link>> {
        let state = self.state();
        let why = match (state.status(), &state.link) {
            (Status::Online, Some(link)) => return Ok(link.clone()),
            (Status::Held, _) => "held for an update; run `limpet update` on it",
            (Status::Pending, _) => "pending; run `limpet node approve` on it",
            (Status::Disabled, _) => "disabled; run `limpet node enable` on it",
            _ => "offline; `limpet node wait` waits for it",
        };
        Err(ApiError::conflict("NODE_OFFLINE", format!("{} is {why}", state.record.name)))
    }

    /// The link of a node that is online or held.
    pub fn link_for_update(&self) -> ApiResult<Arc<Link>> {
        let socket = self.state().link.clone();
        socket.filter(|_| self.status() == Status::Held).map_or_else(|| self.link(), Ok)
    }

    /// Edits the record, and stores it if that changed anything. Follow with `store.sync()` before acknowledging.
    pub fn update<T>(self: &Arc<Self>, plane: &Plane, edit: impl FnOnce(&mut Record) -> T) -> Result<T> {
        let mut state = self.state();
        let mut record = state.record.clone();
        let outcome = edit(&mut record);
        // A link may report once more after its node was deleted.
        if record != state.record && plane.nodes.by_id(&self.id).is_some() {
            plane.store.table(TABLE).put(&self.id, &record)?;
            plane.nodes.reindex(self, &state.record.aliases(), record.aliases());
            state.record = record;
            drop(state);
            self.announce(plane);
        }
        Ok(outcome)
    }

    pub fn announce(&self, plane: &Plane) {
        self.changed.notify(usize::MAX);
        plane.announce(Change::Node(self.id.clone()));
    }

    /// Ends the node's socket, live or held.
    pub fn disconnect(&self, plane: &Plane, close: Close) {
        let link = self.state().link.take();
        if let Some(link) = link {
            link.stop(close);
            self.announce(plane);
        }
    }

    fn delete(self: &Arc<Self>, plane: &Plane, close: Close) -> Result<()> {
        plane.store.table::<Record>(TABLE).remove(&self.id)?;
        plane.nodes.0.lock().by_id.remove(&self.id);
        plane.nodes.reindex(self, &self.state().record.aliases(), Vec::new());
        self.disconnect(plane, close);
        plane.panes.forget_node(plane, &self.id)?;
        self.announce(plane);
        Ok(())
    }
}

impl State {
    pub fn status(&self) -> Status {
        match (self.record.admission, &self.link) {
            (Admission::Pending, _) => Status::Pending,
            (Admission::Disabled, _) => Status::Disabled,
            (Admission::Approved, Some(link)) if link.held.is_some() => Status::Held,
            (Admission::Approved, Some(_)) => Status::Online,
            (Admission::Approved, None) => Status::Offline,
        }
    }
}
