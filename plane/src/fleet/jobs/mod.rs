//! Jobs: one command on many nodes, now or when they return.
//!
//! Each node of a job is a row in the store. It is marked `running`, durably, before its command is sent, and a row
//! that a restart finds so becomes `unknown`. That is why no command ever runs twice.

mod model;
mod routes;
mod run;
mod schedule;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use event_listener::Event;
pub use model::{Counts, JobState, JobView, NewJob, NodeResult, Outcome, Selection, Task, Undo};
use parking_lot::Mutex;
pub use routes::routes;
use smol::Timer;
use smol::lock::Semaphore;

use crate::plane::{Change, Plane};
use crate::runtime::{log, spawn};
use crate::store::{Store, Table};

const JOBS: &str = "jobs";
const RESULTS: &str = "job-results";
pub const DEFAULT_PARALLEL: u32 = 256;
pub const MAX_PARALLEL: u32 = 2000;
/// Beyond this, the job that finished longest ago is forgotten.
const MAX_FINISHED: usize = 200;
const ANNOUNCE_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Jobs {
    /// Oldest first.
    all: Mutex<Vec<Arc<Job>>>,
    /// By node id.
    queues: Mutex<HashMap<String, Queue>>,
    announcing: AtomicBool,
    syncs_started: AtomicU64,
    syncs_done: smol::lock::Mutex<u64>,
}

/// What waits for one node, in the order that it was asked for.
#[derive(Default)]
struct Queue {
    targets: VecDeque<Target>,
    draining: bool,
}

struct Job {
    id: String,
    view: Mutex<JobView>,
    slots: Arc<Semaphore>,
    /// Notified when its state changes, and when it is cancelled.
    changed: Event,
}

/// One node of one job, while it is unfinished.
struct Target {
    job: Arc<Job>,
    index: usize,
    row: NodeResult,
}

pub fn start(plane: &'static Plane) -> Result<()> {
    let mut views: Vec<JobView> = plane.store.table(JOBS).all()?;
    views.sort_by_key(|view| view.created_at);
    for view in views {
        let (view, rows) =
            if view.finished_at.is_none() { unfinished_rows(&plane.store, view)? } else { (view, Vec::new()) };
        let (job, targets) = plane.fleet.jobs.add(view, rows);
        schedule::resume(plane, job, targets);
    }
    spawn(schedule::watch_nodes(plane)).detach();
    Ok(())
}

/// Counts a job's rows afresh, and returns those that are not final.
fn unfinished_rows(store: &Store, mut view: JobView) -> Result<(JobView, Vec<(usize, NodeResult)>)> {
    let mut unfinished = Vec::new();
    view.counts = Counts::default();
    for index in 0..view.total as usize {
        let Some(row) = results(store).get(&row_id(&view.id, index))? else { continue };
        *view.counts.of(row.outcome) += 1;
        if matches!(row.outcome, Outcome::Waiting | Outcome::Running | Outcome::Queued) {
            unfinished.push((index, row));
        }
    }
    view.refresh();
    Ok((view, unfinished))
}

/// For a store restored from a backup: whatever was still to run then may have run since.
pub fn give_up_unfinished(store: &Store) -> Result<usize> {
    let mut given_up = 0;
    for view in store.table::<JobView>(JOBS).all()?.into_iter().filter(|view| view.finished_at.is_none()) {
        let (view, rows) = unfinished_rows(store, view)?;
        for (index, row) in rows {
            let row = row.because(Outcome::Unknown, "the plane was restored from a backup; it may have run since");
            results(store).put(&row_id(&view.id, index), &row)?;
            given_up += 1;
        }
        store.table(JOBS).put(&view.id.clone(), &unfinished_rows(store, view)?.0)?;
    }
    Ok(given_up)
}

fn results(store: &Store) -> Table<'_, NodeResult> {
    store.table(RESULTS)
}

fn row_id(job: &str, index: usize) -> String {
    format!("{job}/{index:06}")
}

impl Jobs {
    fn add(&self, view: JobView, rows: Vec<(usize, NodeResult)>) -> (Arc<Job>, Vec<Target>) {
        let slots = Arc::new(Semaphore::new(view.task.parallel.unwrap_or(DEFAULT_PARALLEL) as usize));
        let job = Arc::new(Job { id: view.id.clone(), view: Mutex::new(view), slots, changed: Event::new() });
        self.all.lock().push(job.clone());
        (job.clone(), rows.into_iter().map(|(index, row)| Target { job: job.clone(), index, row }).collect())
    }

    /// How many commands wait for their nodes to return.
    pub fn queued(&self) -> u64 {
        self.all.lock().iter().map(|job| u64::from(job.view.lock().counts.queued)).sum()
    }

    /// Makes earlier writes durable. All who wait together share one sync.
    async fn sync(&self, store: &Store) -> Result<()> {
        let before = self.syncs_started.load(Relaxed);
        let mut done = self.syncs_done.lock().await;
        if *done <= before {
            smol::future::yield_now().await;
            let this = self.syncs_started.fetch_add(1, Relaxed) + 1;
            store.sync().await?;
            *done = this;
        }
        Ok(())
    }

    fn forget_old(&self, store: &Store) -> Result<()> {
        let mut all = self.all.lock();
        let finished = || all.iter().enumerate().filter_map(|(at, job)| Some((job.view.lock().finished_at?, at)));
        let Some((_, oldest)) = finished().min().filter(|_| finished().count() > MAX_FINISHED) else { return Ok(()) };
        let (view, mut batch) = (all.remove(oldest).view(), store.batch());
        batch.remove(&store.rows, store.table::<JobView>(JOBS).key(&view.id));
        for index in 0..view.total as usize {
            batch.remove(&store.rows, results(store).key(&row_id(&view.id, index)));
        }
        Ok(batch.commit()?)
    }
}

/// Tells the console of a change, a few times a second at most.
fn announce(plane: &'static Plane) {
    if !plane.fleet.jobs.announcing.swap(true, Relaxed) {
        spawn(async {
            Timer::after(ANNOUNCE_EVERY).await;
            plane.fleet.jobs.announcing.store(false, Relaxed);
            plane.announce(Change::Jobs);
        })
        .detach();
    }
}

impl Job {
    fn view(&self) -> JobView {
        self.view.lock().clone()
    }

    async fn until(&self, holds: impl Fn(&JobView) -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds(&self.view.lock()) {
                return;
            }
            changed.await;
        }
    }
}

impl Target {
    /// Stores a new row for this node. The counts move even if the store fails, so that the job still ends.
    fn record(&mut self, plane: &'static Plane, row: NodeResult) -> Result<()> {
        let stored = results(&plane.store).put(&row_id(&self.job.id, self.index), &row);
        let mut view = self.job.view.lock();
        *view.counts.of(self.row.outcome) -= 1;
        *view.counts.of(row.outcome) += 1;
        self.row = row;
        let before = view.state;
        view.refresh();
        if view.state != before {
            self.job.changed.notify(usize::MAX);
        }
        announce(plane);
        if view.finished_at.is_some() {
            plane.store.table(JOBS).put(&view.id, &*view)?;
            drop(view);
            plane.fleet.jobs.forget_old(&plane.store)?;
        }
        stored
    }

    fn mark(&mut self, plane: &'static Plane, outcome: Outcome) -> Result<()> {
        self.record(plane, NodeResult { outcome, reason: None, ..self.row.clone() })
    }

    fn settle(mut self, plane: &'static Plane, row: NodeResult) {
        if let Err(error) = self.record(plane, row) {
            log(format_args!("cannot store a result of job {}: {error:#}", self.job.id));
        }
    }

    fn give_up(self, plane: &'static Plane, outcome: Outcome, reason: impl Into<String>) {
        let row = self.row.clone().because(outcome, reason);
        self.settle(plane, row);
    }
}
