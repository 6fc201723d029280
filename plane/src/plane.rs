//! The state that every part of a running plane shares.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use async_broadcast::{InactiveReceiver, Receiver, Sender};
use limpet_link::{Endpoint, Security, files};
use smol::Timer;

use crate::keys::Keys;
use crate::nodes::Nodes;
use crate::panes::Panes;
use crate::people::{self, People};
use crate::runtime::spawn;
use crate::store::Store;
use crate::webproxy::{self, Web};

const SWEEP: Duration = Duration::from_secs(60);

/// Lives as long as the process, so tasks and handlers hold it as `&'static Plane`.
pub struct Plane {
    pub settings: Settings,
    pub keys: Keys,
    pub fleet: crate::fleet::Fleet,
    pub store: Store,
    pub nodes: Nodes,
    pub panes: Panes,
    pub ssh: crate::ssh::Sequencer,
    pub people: People,
    pub web: Web,
    pub rollouts: crate::updates::Rollouts,
    changes: (Sender<Change>, InactiveReceiver<Change>),
}

pub struct Settings {
    pub data_dir: PathBuf,
    /// Where boards dial, in order. There is at least one, and browsers use the first.
    pub urls: Vec<Endpoint>,
    /// How long a node that fails a gate stays connected for a rescue.
    pub hold: Duration,
    pub people: people::Options,
    pub web: webproxy::Options,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The node with this id was added, changed or deleted.
    Node(String),
    Panes,
    Jobs,
    /// Someone's role or grants changed.
    Rights,
}

impl Plane {
    pub fn open(settings: Settings) -> Result<&'static Self> {
        let dir = &settings.data_dir;
        files::create_private_dir(dir)
            .with_context(|| format!("cannot create {}; name another folder with --data-dir", dir.display()))?;
        let keys = Keys::open(dir, !dir.join("store").exists())?;
        let store = Store::open(&dir.join("store"))?;
        let (nodes, panes) = (Nodes::load(&store)?, Panes::load(&store)?);
        let (people, web) = (People::load(&store, &settings)?, Web::default());
        let ssh = crate::ssh::Sequencer::open(store.database.clone())?;
        let (mut sender, receiver) = async_broadcast::broadcast(1024);
        sender.set_overflow(true);
        let changes = (sender, receiver.deactivate());
        let plane: &Self = Box::leak(Box::new(Self {
            settings,
            fleet: Default::default(),
            keys,
            store,
            nodes,
            panes,
            ssh,
            people,
            web,
            rollouts: Default::default(),
            changes,
        }));
        spawn(people::expire(plane)).detach();
        spawn(async {
            loop {
                Timer::after(SWEEP).await;
                crate::panes::sweep(plane);
            }
        })
        .detach();
        crate::fleet::start(plane)?;
        Ok(plane)
    }

    pub fn announce(&self, change: Change) {
        let _nobody_watching = self.changes.0.try_broadcast(change);
    }

    /// Changes from now on. A watcher that falls 1,024 behind gets `Overflowed`, and must look afresh.
    pub fn watch(&self) -> Receiver<Change> {
        self.changes.0.new_receiver()
    }

    pub fn public_url(&self) -> &Endpoint {
        &self.settings.urls[0]
    }

    /// Whether browsers reach the plane over TLS, its own or a proxy's.
    pub fn is_https(&self) -> bool {
        self.public_url().security != Security::Clear
    }
}
