//! Routes that each send a node one command.

use axum::extract::{Path, State};
use limpet_link::Endpoint;
use limpet_wire::answer::{self, AgentLog, AllowedDirs, Listing};
use limpet_wire::command::Command;
use limpet_wire::enroll::MAX_URLS;
use limpet_wire::event::{Logging, PaneReport, Runtime};
use limpet_wire::grid::Grid;
use limpet_wire::json::{self, FromJson, Lenient, List, Nullable, Positive, Text, ToJson, Value};
use limpet_wire::link::Profile;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{CallError, Data, Link};
use crate::api::Routes;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json, Query};

const MAX_LOG_READ: u64 = 204_800;
const MAX_ALLOWED_DIRS: usize = 64;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(read_log))
        .routes(routes!(list_files))
        .routes(routes!(service))
        .routes(routes!(set_log_level))
        .routes(routes!(set_allowed_dirs))
        .routes(routes!(set_urls))
        .routes(routes!(raw_command))
}

#[derive(Serialize, ToSchema)]
struct Answer {
    #[schema(value_type = Value)]
    data: Box<RawValue>,
}

/// Sends a command, and passes on only what the result's shape has room for.
async fn ask(link: &Link, command: &Command<'_>) -> ApiResult<Box<RawValue>> {
    fn shaped<'a, T: FromJson<'a> + ToJson>(data: &'a Data) -> Result<String, CallError> {
        Ok(json::Json(&data.parse::<T>()?).to_string())
    }
    let data = &link.call(command).await?;
    let text = match command {
        Command::PromptDeliver { .. } => shaped::<answer::PromptDelivered>(data),
        Command::Capture { .. } | Command::SetServerUrl { .. } | Command::Ping {} => shaped::<Text<'_>>(data),
        Command::Service { .. } => shaped::<Nullable<Text<'_>>>(data),
        Command::PaneSize { .. } => shaped::<Nullable<Grid>>(data),
        Command::PaneCursor { .. } => shaped::<Nullable<answer::Cursor>>(data),
        Command::LogRead { .. } => shaped::<answer::LogSlice<'_>>(data),
        Command::StatDir { .. } => shaped::<answer::DirStat<'_>>(data),
        Command::PathExists { .. } => shaped::<answer::Existence>(data),
        Command::FsLs { .. } | Command::ListFiles { .. } => shaped::<Listing<'_>>(data),
        Command::WriteFile { .. } => shaped::<answer::Written<'_>>(data),
        Command::RemovePaths { .. } => shaped::<answer::Removed>(data),
        Command::SetAllowedDirs { .. } => shaped::<AllowedDirs<'_>>(data),
        Command::AgentLogRead { .. } => shaped::<AgentLog<'_>>(data),
        Command::SetLogLevel { .. } => shaped::<bool>(data),
        Command::Probe { .. } => shaped::<List<'_, PaneReport<'_>>>(data),
        Command::Detect { .. } => shaped::<answer::Detection<'_>>(data),
        _ => Ok(Value::NULL.as_str().to_owned()),
    }?;
    Ok(RawValue::from_string(text).map_err(|_| CallError::Malformed)?)
}

#[derive(Deserialize, IntoParams)]
struct LogOffset {
    #[serde(default)]
    from: u64,
}

/// The agent's log: `{text, nextByte, size, truncated}`.
#[utoipa::path(get, path = "/api/nodes/{node}/logs", params(LogOffset), responses((status = 200, body = Object)))]
async fn read_log(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Query(LogOffset { from }): Query<LogOffset>,
) -> ApiResult<Json<Box<RawValue>>> {
    let link = caller.node(plane, &node, Access::Edit)?.link()?;
    Ok(Json(ask(&link, &Command::AgentLogRead { from, most: Positive(MAX_LOG_READ) }).await?))
}

#[derive(Deserialize, IntoParams)]
struct Directory {
    /// The home directory unless given.
    #[serde(default)]
    path: String,
}

/// One directory: `{path, parent, entries, truncated}`. A plain protocol 14 node lists only directories.
#[utoipa::path(get, path = "/api/nodes/{node}/files", params(Directory), responses((status = 200, body = Object)))]
async fn list_files(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Query(Directory { path }): Query<Directory>,
) -> ApiResult<Json<Box<RawValue>>> {
    let (link, path) = (caller.node(plane, &node, Access::Edit)?.link()?, Text::new(&path));
    let command = if link.profile == Profile::Plain { Command::FsLs { path } } else { Command::ListFiles { path } };
    Ok(Json(ask(&link, &command).await?))
}

#[derive(Deserialize, ToSchema)]
struct ServiceVerb {
    /// `start`, `stop`, `restart`, `install` or `uninstall`.
    verb: String,
    force: Option<bool>,
}

#[utoipa::path(post, path = "/api/nodes/{node}/service", responses((status = 200, body = Answer)))]
async fn service(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(ServiceVerb { verb, force }): Json<ServiceVerb>,
) -> ApiResult<Json<Answer>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let command = Command::Service { verb: Text::new(&verb), force };
    if !command.is_well_formed() {
        return Err(ApiError::invalid("verb must be start, stop, restart, install or uninstall"));
    }
    audit(plane, &caller, "node.service", Some(&node), &verb);
    Ok(Json(Answer { data: ask(&*node.link()?, &command).await? }))
}

#[derive(Deserialize, ToSchema)]
struct LogLevel {
    debug: bool,
}

#[utoipa::path(post, path = "/api/nodes/{node}/log-level", responses((status = 200, body = Answer)))]
async fn set_log_level(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(LogLevel { debug }): Json<LogLevel>,
) -> ApiResult<Json<Answer>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    audit(plane, &caller, "node.log-level", Some(&node), if debug { "debug" } else { "normal" });
    let data = ask(&*node.link()?, &Command::SetLogLevel { debug }).await?;
    // The node sends its runtime report only when it connects.
    node.update(plane, |record| {
        let report = record.identity.runtime.as_deref().and_then(json::parse::<Runtime<'_>>);
        let logging = Lenient(Some(Logging { debug, source: Text::new("setting") }));
        record.identity.runtime = report.map(|report| json::Json(&Runtime { logging, ..report }).to_string());
    })?;
    Ok(Json(Answer { data }))
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Dirs {
    /// Where terminals may start. Empty allows all.
    dirs: Vec<String>,
}

/// An offline node gets the list when it returns.
#[utoipa::path(post, path = "/api/nodes/{node}/allowed-dirs", responses((status = 200, body = Dirs)))]
async fn set_allowed_dirs(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(Dirs { dirs }): Json<Dirs>,
) -> ApiResult<Json<Dirs>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    let mut dirs: Vec<String> = dirs.iter().map(|dir| dir.trim().to_owned()).collect();
    // A node drops what it cannot use, and a list that ends up empty would allow everything.
    let usable = |dir: &String| {
        dir.starts_with('/') && dir.len() <= 1024 && !dir.split('/').any(|name| name == "." || name == "..")
    };
    if dirs.len() > MAX_ALLOWED_DIRS || !dirs.iter().all(usable) {
        return Err(ApiError::invalid("give at most 64 absolute directories, with no . or .. in them"));
    }
    if let Ok(link) = node.link() {
        let answer = send_allowed_dirs(&link, &dirs).await?;
        let stored = answer.parse::<AllowedDirs<'_>>()?.dirs.iter();
        let tidied: Vec<String> = stored.take(dirs.len()).map(|dir| dir.to_string()).filter(usable).collect();
        dirs = if tidied.is_empty() { dirs } else { tidied };
    }
    node.update(plane, |record| record.allowed_dirs = dirs.clone())?;
    audit(plane, &caller, "node.allowed-dirs", Some(&node), dirs.join(" "));
    plane.store.sync().await?;
    Ok(Json(Dirs { dirs }))
}

pub(super) fn send_allowed_dirs(link: &Link, dirs: &[String]) -> impl Future<Output = Result<Data, CallError>> + use<> {
    let dirs: Vec<_> = dirs.iter().map(|dir| Text::new(dir)).collect();
    link.call(&Command::SetAllowedDirs { dirs: List::Of(&dirs) })
}

#[derive(Deserialize, ToSchema)]
struct Urls {
    /// In the order to try. A plain protocol 14 node takes one, from its next start.
    urls: Vec<String>,
}

/// A `limpet/1` node keeps the new list only once it has connected by it.
#[utoipa::path(post, path = "/api/nodes/{node}/urls", responses((status = 200, body = Answer)))]
async fn set_urls(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(Urls { urls }): Json<Urls>,
) -> ApiResult<Json<Answer>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    let urls = urls.iter().map(|url| Ok(Endpoint::parse(url).map_err(ApiError::invalid)?.to_string()));
    let urls = urls.collect::<ApiResult<Vec<_>>>()?;
    let (link, texts) = (node.link()?, urls.iter().map(|url| Text::new(url)).collect::<Vec<_>>());
    let command = match (link.profile, texts.as_slice()) {
        (Profile::Plain, &[url]) => Command::SetServerUrl { url },
        (Profile::Limpet1, all) if (1..=MAX_URLS).contains(&all.len()) => {
            Command::SetServerUrls { urls: List::Of(all) }
        }
        _ => return Err(ApiError::invalid("give 1 to 8 URLs, or exactly one for a plain protocol 14 node")),
    };
    audit(plane, &caller, "node.urls", Some(&node), urls.join(" "));
    Ok(Json(Answer { data: ask(&link, &command).await? }))
}

/// Sends any protocol 14 command as it stands. A held node takes only `update`.
#[utoipa::path(post, path = "/api/nodes/{node}/command", request_body = Object, responses((status = 200, body = Answer)))]
async fn raw_command(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Json(body): Json<Box<RawValue>>,
) -> ApiResult<Json<Answer>> {
    let node = caller.node(plane, &node, Access::Admin)?;
    let command =
        json::parse(body.get()).filter(|command: &Command<'_>| command.is_well_formed() && !command.is_extension());
    let command =
        command.ok_or_else(|| ApiError::invalid("the body is no protocol 14 command; see docs/protocol.md"))?;
    let link = if matches!(command, Command::Update { .. }) { node.link_for_update() } else { node.link() }?;
    audit(plane, &caller, "node.command", Some(&node), command.name());
    Ok(Json(Answer { data: ask(&link, &command).await? }))
}
