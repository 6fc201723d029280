//! The routes that start, show and cancel jobs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use limpet_link::timeout;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{Counts, JOBS, Job, JobState, JobView, MAX_PARALLEL, NewJob, NodeResult, Outcome, Selection, Task};
use super::{announce, results, row_id, schedule};
use crate::api::Routes;
use crate::nodes::{Admission, Node};
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json, Query};
use crate::time::Time;

const MAX_COMMAND: usize = 64 * 1024;
const MAX_SECONDS: u64 = 366 * 86_400;
const MAX_UNFINISHED_JOBS: usize = 2000;
const MAX_UNFINISHED_NODES: usize = 200_000;
const MAX_WAIT_MS: u64 = 25_000;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_job, list_jobs))
        .routes(routes!(show_job, cancel_job))
        .routes(routes!(job_results))
}

/// Starts a job, which runs on the plane whether or not anyone waits for it.
#[utoipa::path(post, path = "/api/jobs", responses((status = 201, body = JobView)))]
async fn create_job(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(NewJob { selection, task, unknown }): Json<NewJob>,
) -> ApiResult<(StatusCode, Json<JobView>)> {
    if let Some(member) = unknown.keys().next() {
        return Err(ApiError::invalid(format!("a job has no member {member:?}; /api/openapi.json lists them")));
    }
    check(&task).map_err(ApiError::invalid)?;
    let nodes = select(plane, &caller, &selection)?;
    let (jobs, created_at, total) = (&plane.fleet.jobs, Time::now(), nodes.len() as u32);
    let left: Vec<usize> = jobs.all.lock().iter().map(|job| job.view.lock().counts.unfinished() as usize).collect();
    if left.iter().filter(|&&nodes| nodes > 0).count() >= MAX_UNFINISHED_JOBS
        || left.iter().sum::<usize>() + nodes.len() > MAX_UNFINISHED_NODES
    {
        return Err(ApiError::conflict("TOO_MANY_JOBS", "too much is unfinished; cancel some of `limpet job list`"));
    }
    let view = JobView {
        id: hex::encode(limpet_link::random::<6>()),
        expires_at: task.queue.map(|seconds| created_at.plus_seconds(seconds)),
        task,
        owner: caller.name.clone(),
        created_at,
        finished_at: None,
        cancelled: false,
        state: JobState::Running,
        total,
        counts: Counts { waiting: total, ..Counts::default() },
    };
    let rows = nodes.iter().map(|node| NodeResult::new(node.name(), node.id.clone(), Outcome::Waiting));
    let (rows, mut batch): (Vec<_>, _) = (rows.enumerate().collect(), plane.store.batch());
    plane.store.table(JOBS).put_in(&mut batch, &view.id, &view)?;
    for (index, row) in &rows {
        results(&plane.store).put_in(&mut batch, &row_id(&view.id, *index), row)?;
    }
    batch.commit().map_err(anyhow::Error::from)?;
    let undo = view.task.undo.as_ref().map(|undo| format!(", undo {:?}", undo.argv)).unwrap_or_default();
    let detail = format!("{} on {total}: {:?}{undo}", view.id, view.task.argv);
    audit(plane, &caller, "job.create", nodes.first().filter(|_| total == 1).map(Arc::as_ref), detail);
    let (job, targets) = jobs.add(view, rows);
    schedule::launch(plane, job.clone(), targets);
    announce(plane);
    jobs.sync(&plane.store).await?;
    Ok((StatusCode::CREATED, Json(job.view())))
}

fn check(task: &Task) -> Result<(), &'static str> {
    let commands = || [Some(&task.argv), task.undo.as_ref().map(|undo| &undo.argv)].into_iter().flatten();
    let durations = [task.timeout, task.queue.map(|seconds| seconds as f64), task.undo.as_ref().map(|undo| undo.after)];
    let faults = [
        (commands().any(|argv| argv.first().is_none_or(String::is_empty)), "argv must name a program"),
        (commands().flatten().any(|word| word.contains('\0')), "argv cannot hold a NUL character"),
        (
            commands().flatten().map(|word| word.len() + 3).sum::<usize>() > MAX_COMMAND,
            "the command is over 64 KiB; copy a script to the nodes and run that",
        ),
        (task.parallel.is_some_and(|n| !(1..=MAX_PARALLEL).contains(&n)), "parallel must be from 1 to 2000"),
        (
            durations.into_iter().flatten().any(|seconds| seconds <= 0.0 || seconds > MAX_SECONDS as f64),
            "a timeout, queue or undo time must be above zero and at most a year",
        ),
    ];
    faults.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, fault)| Err(fault))
}

/// Each node once, by name. Tags and `all` pass over nodes that are pending or disabled.
fn select(plane: &Plane, caller: &Caller, Selection { nodes, tags, all }: &Selection) -> ApiResult<Vec<Arc<Node>>> {
    let tags: Vec<String> = tags.iter().map(|tag| tag.trim().to_lowercase()).collect();
    let mut chosen = nodes.iter().map(|node| caller.node(plane, node, Access::Edit)).collect::<ApiResult<Vec<_>>>()?;
    if *all || !tags.is_empty() {
        let matches = |node: &Arc<Node>| {
            let record = &node.state().record;
            record.admission == Admission::Approved && tags.iter().all(|tag| record.tags.contains(tag))
        };
        let tagged = plane.nodes.all().into_iter().filter(matches);
        chosen.extend(tagged.filter(|node| caller.access(plane, node) >= Access::Edit));
    } else if nodes.is_empty() {
        return Err(ApiError::invalid("say where to run it: nodes, tags or all"));
    }
    if chosen.is_empty() {
        let tagged = if tags.is_empty() { String::new() } else { format!(" tagged {}", tags.join(" and ")) };
        return Err(ApiError::not_found(format!(
            "there is no node{tagged} that you may use; `limpet nodes` lists them"
        )));
    }
    let by_name: BTreeMap<_, _> = chosen.into_iter().map(|node| (node.name().to_lowercase(), node)).collect();
    Ok(by_name.into_values().collect())
}

fn visible(plane: &Plane, caller: &Caller) -> Vec<Arc<Job>> {
    let admin = caller.admin().is_ok();
    plane
        .fleet
        .jobs
        .all
        .lock()
        .iter()
        .rev()
        .filter(|job| admin || job.view.lock().owner == caller.name)
        .cloned()
        .collect()
}

fn find(plane: &Plane, caller: &Caller, id: &str) -> ApiResult<Arc<Job>> {
    let job = visible(plane, caller).into_iter().find(|job| job.id.eq_ignore_ascii_case(id.trim()));
    job.ok_or_else(|| ApiError::not_found("no job has that id; `limpet job list` lists them"))
}

/// The caller's jobs, or for an admin everyone's, newest first.
#[utoipa::path(get, path = "/api/jobs", responses((status = 200, body = [JobView])))]
async fn list_jobs(caller: Caller, State(plane): State<&'static Plane>) -> Json<Vec<JobView>> {
    Json(visible(plane, &caller).iter().map(|job| job.view()).collect())
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
struct Wait {
    /// Holds the answer for up to this long, 25 s at most, while the job is running.
    #[serde(default)]
    wait_ms: u64,
}

#[utoipa::path(get, path = "/api/jobs/{id}", params(Wait), responses((status = 200, body = JobView)))]
async fn show_job(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
    Query(Wait { wait_ms }): Query<Wait>,
) -> ApiResult<Json<JobView>> {
    let job = find(plane, &caller, &id)?;
    timeout(Duration::from_millis(wait_ms.min(MAX_WAIT_MS)), job.until(|view| view.state != JobState::Running)).await;
    Ok(Json(job.view()))
}

/// Starts the job on no more nodes, and stops it where it runs, unless it is detached or has an undo.
#[utoipa::path(delete, path = "/api/jobs/{id}", responses((status = 200, body = JobView)))]
async fn cancel_job(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<Json<JobView>> {
    let job = find(plane, &caller, &id)?;
    if job.view.lock().finished_at.is_none() {
        job.view.lock().cancelled = true;
        plane.store.table(JOBS).put(&job.id, &job.view())?;
        audit(plane, &caller, "job.cancel", None, &job.id);
        job.changed.notify(usize::MAX);
        schedule::purge(plane, &job);
        plane.store.sync().await?;
        timeout(Duration::from_millis(MAX_WAIT_MS), job.until(|view| view.finished_at.is_some())).await;
    }
    Ok(Json(job.view()))
}

/// One result for each node, by name.
#[utoipa::path(get, path = "/api/jobs/{id}/results", responses((status = 200, body = [NodeResult])))]
async fn job_results(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<Response> {
    let JobView { id, total, .. } = find(plane, &caller, &id)?.view();
    let allowed = move |row: &NodeResult| {
        plane.nodes.by_id(&row.node_id).is_none_or(|node| caller.access(plane, &node) >= Access::Edit)
    };
    // Read as they are sent, since together they can be larger than the plane.
    let rows = (0..total as usize).filter_map(move |index| results(&plane.store).get(&row_id(&id, index)).transpose());
    let rows = rows.filter(move |row| row.as_ref().map_or(true, &allowed)).enumerate().map(|(at, row)| {
        let mut json = if at == 0 { Vec::new() } else { b",".to_vec() };
        serde_json::to_writer(&mut json, &row?)?;
        anyhow::Ok(json)
    });
    let parts = [Ok(b"[".to_vec())].into_iter().chain(rows).chain([Ok(b"]".to_vec())]);
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(futures_util::stream::iter(parts))).into_response())
}
