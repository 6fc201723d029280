//! When each node of a job gets its turn.

use std::sync::Arc;
use std::time::Duration;

use async_broadcast::RecvError;
use smol::Timer;
use smol::future::or;

use super::{Job, JobView, Outcome, Target, run};
use crate::nodes::{Link, Node, Status};
use crate::plane::{Change, Plane};
use crate::runtime::spawn;
use crate::time::Time;

/// The wall clock may be set while a job waits.
const EXPIRY_CHECK: Duration = Duration::from_secs(60);

/// Starts a new job.
pub fn launch(plane: &'static Plane, job: Arc<Job>, targets: Vec<Target>) {
    let mut ready = Vec::new();
    for target in targets {
        // A job that can wait does not overtake those that already do.
        let behind = || plane.fleet.jobs.queues.lock().contains_key(&target.row.node_id);
        if online(plane, &target.row.node_id).is_none() || (job.view.lock().expires_at.is_some() && behind()) {
            defer(plane, target, false);
        } else {
            ready.push(target);
        }
    }
    expire_in_time(plane, job);
    spawn(async move {
        for target in ready {
            let slot = target.job.slots.acquire_arc().await;
            spawn(async move {
                take_turn(plane, target).await;
                drop(slot);
            })
            .detach();
        }
    })
    .detach();
}

/// Takes up a job after a restart.
pub fn resume(plane: &'static Plane, job: Arc<Job>, targets: Vec<Target>) {
    let (running, rest): (Vec<_>, Vec<_>) = targets.into_iter().partition(|it| it.row.outcome == Outcome::Running);
    for target in running {
        target.give_up(plane, Outcome::Unknown, "the plane restarted while it ran");
    }
    for target in rest {
        if job.view.lock().expires_at.is_some() {
            defer(plane, target, false);
        } else {
            target.give_up(plane, Outcome::Failed, "not run: the plane restarted first");
        }
    }
    expire_in_time(plane, job);
}

fn online(plane: &Plane, id: &str) -> Option<(Arc<Node>, Arc<Link>)> {
    let node = plane.nodes.by_id(id)?;
    let link = node.link().ok().filter(|link| !link.is_closed())?;
    Some((node, link))
}

/// Why a job starts on no more nodes.
fn halted(view: &JobView) -> Option<String> {
    let failures = view.counts.failed + view.counts.unknown;
    match view.task.max_fail {
        _ if view.cancelled => Some("not run: the job was cancelled".into()),
        Some(most) if failures >= most.max(1) => Some(format!("not run: the job reached --max-fail {most}")),
        _ => None,
    }
}

/// Ends a target that is not to run, or gives it back.
fn screen(plane: &'static Plane, target: Target) -> Option<Target> {
    let view = target.job.view.lock();
    let expired = target.row.outcome == Outcome::Queued && view.expires_at.is_some_and(|end| end <= Time::now());
    let (outcome, reason) = match halted(&view) {
        Some(reason) => (Outcome::Failed, reason),
        None if expired => (Outcome::Offline, "not run: the node did not return in time".into()),
        None if plane.nodes.by_id(&target.row.node_id).is_none() => {
            (Outcome::Offline, "not run: the node was deleted".into())
        }
        None => {
            drop(view);
            return Some(target);
        }
    };
    drop(view);
    target.give_up(plane, outcome, reason);
    None
}

async fn take_turn(plane: &'static Plane, target: Target) {
    let Some(target) = screen(plane, target) else { return };
    let Some((node, link)) = online(plane, &target.row.node_id) else { return defer(plane, target, true) };
    let job = target.job.clone();
    if let Some(unsent) = run::run(plane, target, &node, &link).await {
        defer(plane, unsent, true);
    }
    if halted(&job.view.lock()).is_some() && job.view.lock().counts.queued > 0 {
        purge(plane, &job);
    }
}

/// For a node that cannot take its command now. One whose turn had come goes back `in_front`.
fn defer(plane: &'static Plane, mut target: Target, in_front: bool) {
    let id = target.row.node_id.clone();
    if target.job.view.lock().expires_at.is_none() {
        let why = match plane.nodes.by_id(&id).map(|node| node.status()) {
            Some(Status::Held) => "held for an update",
            Some(Status::Pending) => "pending approval",
            Some(Status::Disabled) => "disabled",
            _ => "offline",
        };
        return target.give_up(plane, Outcome::Offline, format!("not run: the node is {why}"));
    }
    if target.row.outcome != Outcome::Queued && target.mark(plane, Outcome::Queued).is_err() {
        return target.give_up(plane, Outcome::Failed, "not run: the plane cannot write to its store");
    }
    let Some(target) = screen(plane, target) else { return };
    {
        let mut queues = plane.fleet.jobs.queues.lock();
        let targets = &mut queues.entry(id.clone()).or_default().targets;
        if in_front { targets.push_front(target) } else { targets.push_back(target) }
    }
    drain(plane, id);
}

/// Ends those of a job's queued targets that are no longer to run.
pub fn purge(plane: &'static Plane, job: &Arc<Job>) {
    plane.fleet.jobs.queues.lock().retain(|_, queue| {
        let kept = queue.targets.drain(..).filter_map(|target| match Arc::ptr_eq(&target.job, job) {
            true => screen(plane, target),
            false => Some(target),
        });
        queue.targets = kept.collect();
        queue.draining || !queue.targets.is_empty()
    });
}

fn expire_in_time(plane: &'static Plane, job: Arc<Job>) {
    let JobView { expires_at: Some(end), finished_at: None, .. } = job.view() else { return };
    spawn(async move {
        let expiry = async {
            while let left @ 1.. = end.0.saturating_sub(Time::now().0) {
                Timer::after(EXPIRY_CHECK.min(Duration::from_millis(left))).await;
            }
            purge(plane, &job);
        };
        or(job.until(|view| view.finished_at.is_some()), expiry).await;
    })
    .detach();
}

/// Runs what waits for a node, one at a time, for as long as the node is there.
fn drain(plane: &'static Plane, id: String) {
    let queues = &plane.fleet.jobs.queues;
    // A deleted node's queue is drained too, which ends its targets.
    let can_drain = move |id: &str| online(plane, id).is_some() || plane.nodes.by_id(id).is_none();
    match queues.lock().get_mut(&id) {
        Some(queue) if !queue.draining && can_drain(&id) => queue.draining = true,
        _ => return,
    }
    let next = move || {
        let mut queues = queues.lock();
        let queue = queues.get_mut(&id)?;
        let target = can_drain(&id).then(|| queue.targets.pop_front()).flatten();
        queue.draining = target.is_some();
        if !queue.draining && queue.targets.is_empty() {
            queues.remove(&id);
        }
        target
    };
    spawn(async move {
        while let Some(target) = next() {
            let _slot = target.job.slots.acquire_arc().await;
            take_turn(plane, target).await;
        }
    })
    .detach();
}

pub async fn watch_nodes(plane: &'static Plane) {
    let mut changes = plane.watch();
    loop {
        match changes.recv().await {
            Ok(Change::Node(id)) => drain(plane, id),
            Ok(_) => {}
            Err(RecvError::Overflowed(_)) => {
                let ids: Vec<String> = plane.fleet.jobs.queues.lock().keys().cloned().collect();
                ids.into_iter().for_each(|id| drain(plane, id));
            }
            Err(RecvError::Closed) => return,
        }
    }
}
