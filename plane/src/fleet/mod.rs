//! Work on many boards at once, and keeping the plane itself in view: jobs, files, metrics, the webhook and backups.

mod backup;
pub mod cli;
mod files;
mod jobs;
mod metrics;
mod webhook;

use anyhow::Result;
use event_listener::Event;

use crate::api::Routes;
use crate::plane::Plane;
use crate::runtime::spawn;

#[derive(Default)]
pub struct Fleet {
    jobs: jobs::Jobs,
    /// Notified when the webhook or the backup schedule is set.
    configured: Event,
}

pub fn routes() -> Routes {
    Routes::new()
        .merge(backup::routes())
        .merge(files::routes())
        .merge(jobs::routes())
        .merge(metrics::routes())
        .merge(webhook::routes())
}

/// Takes up what the last run of the plane left, and starts the tasks that never end.
pub fn start(plane: &'static Plane) -> Result<()> {
    jobs::start(plane)?;
    spawn(webhook::watch(plane)).detach();
    spawn(backup::keep_schedule(plane)).detach();
    Ok(())
}

/// It has 53 bits, so that it survives any JSON reader.
fn new_transfer_id() -> u64 {
    u64::from_le_bytes(limpet_link::random()) >> 11
}
