//! Backups of a running plane, on request and on a schedule.

mod archive;
mod restore;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
pub use archive::Draft;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
pub use restore::{Restored, restore};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::channel::Sender;
use smol::future::{or, pending};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiError, ApiResult, Json};
use crate::store::Table;
use crate::time::Time;

/// The longest wait after a failure, and between looks at the wall clock.
const RETRY_S: u64 = 600;
/// How long a download may stall while it holds a thread and a snapshot.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(download_backup)).routes(routes!(show_schedule, set_schedule))
}

#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Schedule {
    /// On the plane's host; a relative one starts at the data directory. `null` turns the schedule off.
    #[schema(value_type = Option<String>)]
    pub dir: Option<PathBuf>,
    /// Seconds.
    pub every: u64,
    /// How many backups stay in `dir`.
    pub keep: usize,
    #[schema(read_only)]
    pub last_at: Option<Time>,
    #[schema(read_only)]
    pub last_error: Option<String>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { dir: None, every: 86_400, keep: 7, last_at: None, last_error: None }
    }
}

fn table(plane: &Plane) -> Table<'_, Schedule> {
    plane.store.table("backup")
}

fn schedule(plane: &Plane) -> Result<Schedule> {
    Ok(table(plane).get("schedule")?.unwrap_or_default())
}

pub fn last_scheduled(plane: &Plane) -> Option<Time> {
    schedule(plane).ok()?.last_at
}

/// The time as part of a file's name. Later ones sort later.
fn stamp() -> String {
    Time::now().to_string().replace(['-', ':', '.'], "")
}

pub fn file_name() -> String {
    format!("limpet-{}.backup", stamp())
}

/// Whether a schedule wrote this file. One that a person has named is never removed.
fn is_scheduled(name: &str) -> bool {
    let stamp = name.strip_prefix("scheduled-limpet-").and_then(|rest| rest.strip_suffix("Z.backup"));
    stamp.is_some_and(|stamp| stamp.bytes().all(|byte| byte.is_ascii_digit() || byte == b'T'))
}

struct Parts(Sender<Result<Vec<u8>>>);

impl Write for Parts {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match smol::block_on(limpet_link::timeout(PATIENCE, self.0.send(Ok(bytes.to_vec())))) {
            Some(Ok(())) => Ok(bytes.len()),
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The plane's keys and a snapshot of its store. Whoever holds it can act as the plane.
#[utoipa::path(get, path = "/api/backup", responses((status = 200, content_type = "application/octet-stream")))]
async fn download_backup(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<impl IntoResponse> {
    caller.admin()?;
    audit(plane, &caller, "backup.download", None, "");
    let (parts, body) = smol::channel::bounded(2);
    smol::unblock(move || {
        if let Err(error) = archive::write(&plane.settings.data_dir, &plane.store, Parts(parts.clone())) {
            log(format_args!("a backup was not delivered: {error:#}"));
            let _ = parts.force_send(Err(error));
        }
    })
    .detach();
    let disposition = format!("attachment; filename=\"{}\"", file_name());
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (CACHE_CONTROL, "no-store")];
    Ok((headers, [(CONTENT_DISPOSITION, disposition)], Body::from_stream(body)))
}

#[utoipa::path(get, path = "/api/backup/schedule", responses((status = 200, body = Schedule)))]
async fn show_schedule(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Schedule>> {
    caller.admin()?;
    Ok(Json(schedule(plane)?))
}

/// Makes the first backup at once, so a schedule that cannot work is refused.
#[utoipa::path(put, path = "/api/backup/schedule", responses((status = 200, body = Schedule)))]
async fn set_schedule(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(mut new): Json<Schedule>,
) -> ApiResult<Json<Schedule>> {
    caller.admin()?;
    if new.every == 0 || new.keep == 0 {
        return Err(ApiError::invalid("the interval and the number to keep must be above zero"));
    }
    (new.last_at, new.last_error) = (None, None);
    if let Some(dir) = new.dir.clone() {
        back_up(plane, &dir, new.keep).await.map_err(|error| ApiError::invalid(format!("{error:#}")))?;
        new.last_at = Some(Time::now());
    }
    table(plane).put("schedule", &new)?;
    plane.fleet.configured.notify(usize::MAX);
    let detail = new.dir.as_ref().map_or("off".into(), |dir| format!("{} every {} s", dir.display(), new.every));
    audit(plane, &caller, "backup.schedule", None, detail);
    plane.store.sync().await?;
    Ok(Json(new))
}

async fn back_up(plane: &'static Plane, dir: &Path, keep: usize) -> Result<()> {
    let dir = plane.settings.data_dir.join(dir);
    let complaint = format!("the plane cannot write a backup to {}", dir.display());
    let write = move || {
        limpet_link::files::create_private_dir(&dir)?;
        let name = format!("scheduled-{}", file_name());
        let draft = Draft::new(&dir.join(&name))?;
        archive::write(&plane.settings.data_dir, &plane.store, &draft.file)?;
        draft.commit()?;
        let names = fs::read_dir(&dir)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut older: Vec<_> = names.filter(|other| is_scheduled(other) && *other != name).collect();
        older.sort();
        older.iter().rev().skip(keep - 1).try_for_each(|old| fs::remove_file(dir.join(old)))?;
        anyhow::Ok(())
    };
    smol::unblock(write).await.context(complaint)
}

pub async fn keep_schedule(plane: &'static Plane) {
    loop {
        let changed = plane.fleet.configured.listen();
        let next = async {
            let pause_s = next_turn(plane).await.unwrap_or_else(|error| {
                log(format_args!("the backup schedule is stuck: {error:#}"));
                Some(RETRY_S)
            });
            let Some(pause_s) = pause_s else { return pending().await };
            Timer::after(Duration::from_secs(pause_s.min(RETRY_S))).await;
        };
        or(changed, next).await;
    }
}

/// Makes a backup if one is due. Returns the seconds until the next, if there is a schedule.
async fn next_turn(plane: &'static Plane) -> Result<Option<u64>> {
    let mut plan = schedule(plane)?;
    let Some(dir) = &plan.dir else { return Ok(None) };
    let age_s = plan.last_at.filter(|&last| last <= Time::now()).map_or(u64::MAX, |last| last.elapsed().as_secs());
    if age_s < plan.every {
        return Ok(Some(plan.every - age_s));
    }
    plan.last_error = back_up(plane, dir, plan.keep).await.err().map(|error| format!("{error:#}"));
    match &plan.last_error {
        Some(error) => log(error),
        None => plan.last_at = Some(Time::now()),
    }
    table(plane).put("schedule", &plan)?;
    Ok(Some(plan.every))
}
