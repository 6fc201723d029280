//! Recordings of what terminals show, as asciicast files. Keys are not recorded, so a password that is not echoed
//! stays out.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path as FilePath, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use limpet_wire::grid::Grid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol::io::AsyncReadExt;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::cast::Cast;
use super::{Caller, audit, short_id};
use crate::api::Routes;
use crate::nodes::Node;
use crate::plane::Plane;
use crate::runtime::log;
use crate::server::{ApiError, ApiResult, Json};
use crate::store::{Store, Table};
use crate::time::Time;

const MAX_RECORDINGS: usize = 5000;

pub fn routes() -> Routes {
    let routes = Routes::new().routes(routes!(show_recording_switch, set_recording_switch));
    routes.routes(routes!(list_recordings)).routes(routes!(play_recording, delete_recording))
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Recording {
    id: String,
    pane: String,
    node: String,
    /// The first viewer.
    user: String,
    started_at: Time,
    seconds: f64,
    bytes: u64,
    /// It reached its size limit, or the disk was full.
    truncated: bool,
    live: bool,
}

pub struct Shelf {
    folder: PathBuf,
    space: u64,
    held: Mutex<Held>,
}

struct Held {
    enabled: bool,
    by_id: BTreeMap<String, Recording>,
    bytes: u64,
}

fn table(store: &Store) -> Table<'_, Recording> {
    store.table("recordings")
}

fn switch(store: &Store) -> Table<'_, RecordingSwitch> {
    store.table("recording")
}

impl Shelf {
    pub fn open(store: &Store, data_dir: &FilePath, megabytes: u32) -> Result<Self> {
        let enabled = switch(store).get("switch")?.is_some_and(|switch| switch.enabled);
        let held = Mutex::new(Held { enabled, by_id: BTreeMap::new(), bytes: 0 });
        let shelf = Self { folder: data_dir.join("recordings"), space: u64::from(megabytes) << 20, held };
        for mut recording in table(store).all()? {
            // The file has the truth about a recording that a crash cut short. A restored backup has no files.
            let Ok(file) = fs::metadata(shelf.path(&recording.id)) else {
                table(store).remove(&recording.id)?;
                continue;
            };
            if std::mem::take(&mut recording.live) {
                let quiet = file.modified()?.elapsed().unwrap_or_default();
                recording.seconds = recording.started_at.elapsed().saturating_sub(quiet).as_secs_f64();
            }
            let mut held = shelf.held.lock();
            held.bytes += file.len();
            held.by_id.insert(recording.id.clone(), Recording { bytes: file.len(), ..recording });
        }
        Ok(shelf)
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.cast"))
    }

    fn remove(&self, store: &Store, held: &mut Held, id: &str) -> Result<()> {
        held.bytes -= held.by_id.remove(id).map_or(0, |recording| recording.bytes);
        let _already_gone = fs::remove_file(self.path(id));
        table(store).remove(id)
    }

    /// Removes the oldest finished recordings until `more` bytes fit.
    fn make_room(&self, store: &Store, held: &mut Held, more: u64) -> Result<()> {
        while held.bytes + more > self.space || held.by_id.len() > MAX_RECORDINGS {
            let oldest =
                held.by_id.values().filter(|recording| !recording.live).min_by_key(|recording| recording.started_at);
            let id = oldest.context("live recordings fill --recording-space")?.id.clone();
            self.remove(store, held, &id)?;
        }
        Ok(())
    }
}

/// Records one pane until it is dropped.
pub struct Recorder {
    plane: &'static Plane,
    id: String,
    /// `None` once the recording has been cut short.
    file: Option<File>,
    started: Instant,
    cast: Cast,
    /// It waits for the first size.
    has_header: bool,
}

impl Recorder {
    /// `None` unless recording is on.
    pub fn start(plane: &'static Plane, node: &Node, pane: &str, user: &str) -> Option<Self> {
        let shelf = &plane.people.recordings;
        if !shelf.held.lock().enabled {
            return None;
        }
        let (id, node, started_at) = (short_id(), node.name(), Time::now());
        let (pane, user) = (pane.into(), user.into());
        let recording = Recording {
            id: id.clone(),
            pane,
            node,
            user,
            started_at,
            seconds: 0.0,
            bytes: 0,
            truncated: false,
            live: true,
        };
        let create = || -> Result<File> {
            table(&plane.store).put(&id, &recording)?;
            limpet_link::files::create_private_dir(&shelf.folder)?;
            Ok(OpenOptions::new().write(true).create_new(true).mode(0o600).open(shelf.path(&id))?)
        };
        let file = create().inspect_err(|error| log(format_args!("cannot record a terminal: {error:#}"))).ok()?;
        shelf.held.lock().by_id.insert(id.clone(), recording);
        Some(Self { plane, id, file: Some(file), started: Instant::now(), cast: Cast::default(), has_header: false })
    }

    pub fn is_running(&self) -> bool {
        self.file.is_some()
    }

    pub fn output(&mut self, bytes: &[u8]) {
        if !self.has_header {
            self.resize(Grid::DEFAULT);
        }
        if self.is_running() && !bytes.is_empty() {
            let line = self.cast.output(self.started.elapsed().as_secs_f64(), bytes);
            self.write(&line);
        }
    }

    /// Part of a redrawing of the whole screen, which `starts` with a reset.
    pub fn screen(&mut self, starts: bool, bytes: &[u8]) {
        self.output(if starts { b"\x1bc" } else { b"" });
        self.output(bytes);
    }

    pub fn resize(&mut self, Grid { cols, rows }: Grid) {
        let line = match std::mem::replace(&mut self.has_header, true) {
            false => Cast::header(cols, rows, Time::now().0 / 1000),
            true => Cast::resize(self.started.elapsed().as_secs_f64(), cols, rows),
        };
        self.write(&line);
    }

    fn write(&mut self, line: &str) {
        let (shelf, length) = (&self.plane.people.recordings, line.len() as u64);
        let held = &mut *shelf.held.lock();
        let Some(mut file) = self.file.take().filter(|_| held.enabled) else { return };
        let fits = held.by_id.get(&self.id).is_some_and(|recording| recording.bytes + length <= shelf.space / 16);
        let written =
            fits && shelf.make_room(&self.plane.store, held, length).is_ok() && file.write_all(line.as_bytes()).is_ok();
        let Some(recording) = held.by_id.get_mut(&self.id) else { return };
        if written {
            (recording.bytes, recording.seconds) = (recording.bytes + length, self.started.elapsed().as_secs_f64());
            held.bytes += length;
            self.file = Some(file);
        } else {
            recording.truncated = true;
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some(recording) = self.plane.people.recordings.held.lock().by_id.get_mut(&self.id) {
            recording.live = false;
            let _mended_at_the_next_start = table(&self.plane.store).put(&self.id, recording);
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RecordingSwitch {
    enabled: bool,
}

#[utoipa::path(get, path = "/api/recording", responses((status = 200, body = RecordingSwitch)))]
async fn show_recording_switch(
    caller: Caller,
    State(plane): State<&'static Plane>,
) -> ApiResult<Json<RecordingSwitch>> {
    caller.admin()?;
    Ok(Json(RecordingSwitch { enabled: plane.people.recordings.held.lock().enabled }))
}

/// Turning it on affects terminals from their next attach. Turning it off acts at once.
#[utoipa::path(put, path = "/api/recording", responses((status = 200, body = RecordingSwitch)))]
async fn set_recording_switch(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(wanted): Json<RecordingSwitch>,
) -> ApiResult<Json<RecordingSwitch>> {
    caller.admin()?;
    switch(&plane.store).put("switch", &wanted)?;
    plane.people.recordings.held.lock().enabled = wanted.enabled;
    audit(plane, &caller, "recording.switch", None, if wanted.enabled { "on" } else { "off" });
    plane.store.sync().await?;
    Ok(Json(wanted))
}

/// Newest first.
#[utoipa::path(get, path = "/api/recordings", responses((status = 200, body = [Recording])))]
async fn list_recordings(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Vec<Recording>>> {
    caller.admin()?;
    let mut all: Vec<_> = plane.people.recordings.held.lock().by_id.values().cloned().collect();
    all.sort_by_key(|recording| std::cmp::Reverse(recording.started_at));
    Ok(Json(all))
}

fn find(plane: &Plane, id: &str) -> ApiResult<Recording> {
    let recording = plane.people.recordings.held.lock().by_id.get(&id.trim().to_lowercase()).cloned();
    recording.ok_or_else(|| ApiError::not_found("no such recording; `limpet recording list` shows their ids"))
}

/// Asciicast v2, as far as it has been written.
#[utoipa::path(get, path = "/api/recordings/{id}", responses((status = 200, content_type = "application/x-asciicast")))]
async fn play_recording(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<Response> {
    caller.admin()?;
    let Recording { id, bytes, .. } = find(plane, &id)?;
    let file = smol::fs::File::open(plane.people.recordings.path(&id)).await.context("cannot open a recording")?;
    audit(plane, &caller, "recording.play", None, &id);
    let chunks = futures_util::stream::try_unfold(file.take(bytes), |mut file| async move {
        let mut chunk = vec![0; 64 * 1024];
        let length = file.read(&mut chunk).await?;
        chunk.truncate(length);
        std::io::Result::Ok((length > 0).then(|| (Bytes::from(chunk), file)))
    });
    let saved_as = format!("attachment; filename=\"{id}.cast\"");
    let headers = [(header::CONTENT_TYPE, "application/x-asciicast"), (header::CONTENT_DISPOSITION, &saved_as)];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

#[utoipa::path(delete, path = "/api/recordings/{id}", responses((status = 204)))]
async fn delete_recording(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    caller.admin()?;
    let (shelf, recording) = (&plane.people.recordings, find(plane, &id)?);
    if recording.live {
        return Err(ApiError::conflict("RECORDING_LIVE", "that terminal is still being recorded; close it first"));
    }
    shelf.remove(&plane.store, &mut shelf.held.lock(), &recording.id)?;
    audit(plane, &caller, "recording.delete", None, format_args!("{} of {}", recording.id, recording.node));
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}
