//! What may be launched in a pane, and whether a node has it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use limpet_wire::answer::Detection;
use limpet_wire::command::{Command, DetectSpec};
use limpet_wire::json::{self, List, Text};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::nodes::{Link, Node};
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::time::Time;

const TABLE: &str = "programs";
pub const SHELL: &str = "shell";
const MAX_PROGRAMS: usize = 64;
/// How long a node's answer to `detect` opens the launch gate.
const DETECTION_TTL: Duration = Duration::from_secs(600);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_programs))
        .routes(routes!(put_program, delete_program))
        .routes(routes!(node_programs))
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Program {
    pub id: String,
    pub name: String,
    /// Looked up on the node's `PATH`.
    pub binary: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// A variable on the node that may name the binary instead.
    pub env_override: Option<String>,
    /// Other places to look, under the node's home.
    pub known_paths: Vec<String>,
    pub enabled: bool,
    pub built_in: bool,
}

impl Default for Program {
    fn default() -> Self {
        let (id, name, binary, args, env, env_override, known_paths) = Default::default();
        Self { id, name, binary, args, env, env_override, known_paths, enabled: true, built_in: false }
    }
}

/// The login shell first.
fn all(plane: &Plane) -> ApiResult<Vec<Program>> {
    let shell = Program {
        id: SHELL.into(),
        name: "Login shell".into(),
        binary: "sh".into(),
        args: vec!["-l".into()],
        env_override: Some("SHELL".into()),
        built_in: true,
        ..Program::default()
    };
    Ok([shell].into_iter().chain(plane.store.table(TABLE).all()?).collect())
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    id: String,
    installed: bool,
    path: Option<String>,
    version: Option<String>,
    reason: Option<String>,
}

/// Asks the node which programs it has, and remembers the answer.
pub fn detect(
    plane: &'static Plane,
    node: Arc<Node>,
    link: &Link,
) -> impl Future<Output = ApiResult<Vec<Found>>> + use<> {
    let asked = all(plane).map(|programs| {
        let paths: Vec<Vec<Text<'_>>> = programs.iter().map(|program| program.known_paths()).collect();
        let specs = programs.iter().zip(&paths).map(|(program, paths)| DetectSpec {
            id: Text::new(&program.id),
            binary_name: Text::new(&program.binary),
            env_override: Text::new(program.env_override.as_deref().unwrap_or_default()),
            known_paths: List::Of(paths),
        });
        link.call(&Command::Detect { specs: List::Of(&specs.collect::<Vec<_>>()), env_names: List::Of(&[]) })
    });
    async move {
        let answer = asked?.await?;
        let clip = |text: Text<'_>| limpet_link::printable(&text.chars().take(256).collect::<String>());
        let results = answer.parse::<Detection<'_>>()?.results.iter().take(MAX_PROGRAMS + 1);
        let found = results.map(|found| Found {
            id: clip(found.id),
            installed: found.installed,
            path: found.path.map(clip),
            version: found.version.map(clip),
            reason: found.reason.map(clip),
        });
        let found: Vec<Found> = found.collect();
        node.state().installed =
            Some((Time::now(), found.iter().filter(|f| f.installed).map(|f| f.id.clone()).collect()));
        Ok(found)
    }
}

/// The launch gate: the program is enabled, and the node has found it within the last ten minutes. Every node has a
/// shell, so the built-in program does not wait for that.
pub(super) async fn launchable(plane: &'static Plane, node: &Arc<Node>, link: &Link, id: &str) -> ApiResult<Program> {
    let program = all(plane)?.into_iter().find(|program| program.enabled && program.id.eq_ignore_ascii_case(id));
    let program =
        program.ok_or_else(|| ApiError::not_found("no such program is enabled; `limpet program list` shows them"))?;
    let found = || {
        node.state()
            .installed
            .as_ref()
            .is_some_and(|(at, ids)| at.elapsed() < DETECTION_TTL && ids.contains(&program.id))
    };
    if !program.built_in && !found() {
        detect(plane, node.clone(), link).await?;
        if !found() {
            let message = format!("{} was not found on {}; install it there", program.binary, node.name());
            return Err(ApiError::conflict("PROGRAM_NOT_INSTALLED", message));
        }
    }
    Ok(program)
}

impl Program {
    pub(super) fn known_paths(&self) -> Vec<Text<'_>> {
        self.known_paths.iter().map(|path| Text::new(path)).collect()
    }
}

/// A program's environment may hold secrets, so only admins see it.
#[utoipa::path(get, path = "/api/programs", responses((status = 200, body = [Program])))]
async fn list_programs(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Vec<Program>>> {
    let mut programs = all(plane)?;
    if caller.admin().is_err() {
        programs.iter_mut().for_each(|program| program.env.clear());
    }
    Ok(Json(programs))
}

#[utoipa::path(put, path = "/api/programs/{id}", responses((status = 200, body = Program)))]
async fn put_program(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
    Json(program): Json<Program>,
) -> ApiResult<Json<Program>> {
    caller.admin()?;
    let id = id.to_lowercase();
    let word = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let variable = |name: &String| word(name) && name.starts_with(|first: char| !first.is_ascii_digit());
    let rules = [
        (
            id != SHELL && id.len() <= 64 && id.split('-').all(word),
            "an id is up to 64 letters, digits, - or _, and not \"shell\"",
        ),
        (!program.binary.trim().is_empty(), "binary must name the program's file"),
        (program.env.keys().chain(&program.env_override).all(variable), "a variable's name is letters, digits and _"),
        (json::Json(&List::Of(&program.known_paths())).to_string().len() < 4096, "knownPaths is too long"),
        (all(plane)?.iter().filter(|other| other.id != id).count() <= MAX_PROGRAMS, "there may be at most 64 programs"),
    ];
    if let Some((_, rule)) = rules.into_iter().find(|(holds, _)| !holds) {
        return Err(ApiError::invalid(rule));
    }
    let name = if program.name.trim().is_empty() { id.clone() } else { program.name.clone() };
    let program = Program { id, name, binary: program.binary.trim().into(), built_in: false, ..program };
    plane.store.table(TABLE).put(&program.id, &program)?;
    plane.nodes.all().iter().for_each(|node| node.state().installed = None);
    audit(plane, &caller, "program.put", None, &program.id);
    plane.store.sync().await?;
    Ok(Json(program))
}

#[utoipa::path(delete, path = "/api/programs/{id}", responses((status = 204)))]
async fn delete_program(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    caller.admin()?;
    let table = plane.store.table::<Program>(TABLE);
    let program =
        table.get(&id.to_lowercase())?.ok_or_else(|| ApiError::not_found("no such program can be removed"))?;
    table.remove(&program.id)?;
    audit(plane, &caller, "program.delete", None, &program.id);
    plane.store.sync().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Asks the node now.
#[utoipa::path(get, path = "/api/nodes/{node}/programs", responses((status = 200, body = [Found])))]
async fn node_programs(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
) -> ApiResult<Json<Vec<Found>>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let link = node.link()?;
    Ok(Json(detect(plane, node, &link).await?))
}
