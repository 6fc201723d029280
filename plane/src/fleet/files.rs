//! One file to or from a board over plain HTTP, for browsers and curl.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::Response;
use futures_util::StreamExt;
use hyper::body::Body as _;
use limpet_link::transfer::{self, Incoming, Outgoing, next_step, out_of_order};
use limpet_link::{Reset, Stream, timeout};
use limpet_wire::command::Command;
use limpet_wire::transfer::{Path as Name, Step};
use serde::{Deserialize, Serialize};
use smol::future::or;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::api::Routes;
use crate::nodes::Node;
use crate::people::{Access, Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json, Query};

/// How long either side may stall.
const PATIENCE: Duration = Duration::from_secs(120);
/// Files in /proc and /sys misstate their size, and claim no more than a page.
const LARGEST_PAGE: u64 = 64 * 1024;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(download, upload))
}

#[derive(Deserialize, IntoParams)]
struct Place {
    /// The file's path on the board. A relative one starts at the agent's home directory.
    path: String,
}

#[derive(Serialize, ToSchema)]
struct Uploaded {
    bytes: u64,
}

fn refused(reset: Reset) -> ApiError {
    ApiError::conflict(if reset.is_link_lost() { "NODE_OFFLINE" } else { "NODE_REFUSED" }, reset.0)
}

async fn patiently<T>(work: impl Future<Output = Result<T, Reset>>) -> Result<T, Reset> {
    timeout(PATIENCE, work).await.unwrap_or_else(|| Err(Reset("the copy stalled for two minutes".into())))
}

/// Fails once the caller may no longer use the node.
async fn revoked<T>(plane: &'static Plane, caller: &Caller, node: &Node) -> Result<T, Reset> {
    caller.lost(plane, || caller.access(plane, node) >= Access::Edit).await;
    Err(Reset("your access to this node has ended".into()))
}

/// The body breaks off before its last bytes unless the file's checksum holds.
#[utoipa::path(get, path = "/api/nodes/{node}/file", params(Place), responses((status = 200, content_type = "application/octet-stream")))]
async fn download(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Query(Place { path }): Query<Place>,
) -> ApiResult<Response> {
    let node: Arc<Node> = caller.node(plane, &node, Access::Edit)?;
    let get = |stream| Command::OpenGet { stream, path: path.as_str().into(), recursive: false };
    let stream = node.link()?.open_stream(get)?;
    audit(plane, &caller, "file.get", Some(&node), &path);
    let size = patiently(accept_file(&stream)).await.map_err(refused)?;

    let (parts, body) = smol::channel::bounded(1);
    crate::runtime::spawn(async move {
        let relay = async {
            let (mut file, mut held) = (Incoming::new(size), Vec::new());
            loop {
                let chunk = patiently(next_step(&stream)).await?;
                let sum = chunk.note();
                match sum {
                    Some(Step::Sum(sum)) => file.verify(sum)?,
                    _ => drop(file.data(&chunk)?),
                }
                let last = sum.is_some();
                let part = Ok(std::mem::replace(&mut held, chunk.bytes));
                patiently(async { parts.send(part).await.map_err(|_| Reset::link_lost()) }).await?;
                if last {
                    parts.close();
                    return patiently(transfer::acknowledge(&stream)).await;
                }
            }
        };
        if let Err(reset) = or(relay, revoked(plane, &caller, &node)).await {
            let _ = parts.force_send(Err(reset));
        }
    })
    .detach();

    let name = transfer::root_name(path.as_ref()).as_encoded_bytes().iter().map(|&byte| match byte {
        b'.' | b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    });
    let mut response = Response::builder()
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{}", name.collect::<String>()));
    if size > LARGEST_PAGE {
        response = response.header(header::CONTENT_LENGTH, size);
    }
    Ok(response.body(Body::from_stream(body)).map_err(anyhow::Error::from)?)
}

/// Accepts the offer of one file, and returns its size.
async fn accept_file(stream: &Stream) -> Result<u64, Reset> {
    if let Some(Step::Offer { directory: false, .. }) = next_step(stream).await?.note() {
        stream.note(&Step::Accept { entries: 0, offset: 0 }).await?;
        if let Some(Step::File { size, .. }) = next_step(stream).await?.note() {
            return Ok(size);
        }
    }
    Err(out_of_order().into())
}

/// Replaces the file atomically, and keeps its mode. A new file gets 0644.
#[utoipa::path(
    put,
    path = "/api/nodes/{node}/file",
    params(Place),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, body = Uploaded))
)]
async fn upload(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(node): Path<String>,
    Query(Place { path }): Query<Place>,
    body: Body,
) -> ApiResult<Json<Uploaded>> {
    let node = caller.node(plane, &node, Access::Edit)?;
    let bytes = body.size_hint().exact().ok_or_else(|| {
        ApiError::new(
            StatusCode::LENGTH_REQUIRED,
            "LENGTH_REQUIRED",
            "send Content-Length, so the board can check for room",
        )
    })?;
    let transfer = super::new_transfer_id();
    let stream =
        node.link()?.open_stream(|stream| Command::OpenPut { stream, path: path.as_str().into(), transfer })?;
    audit(plane, &caller, "file.put", Some(&node), &path);
    let relay = async {
        // With no name to take inside it, a directory at `path` is refused.
        let offer = Step::Offer { name: Name(b""), directory: false, bytes, fingerprint: 0 };
        patiently(transfer::offer(&stream, &offer)).await?;
        let mut file = patiently(Outgoing::begin(&stream, b"", bytes, 0o644)).await?;
        let mut parts = body.into_data_stream();
        let broke_off = |_| Reset("the upload broke off".into());
        while let Some(part) = patiently(async { parts.next().await.transpose().map_err(broke_off) }).await? {
            patiently(file.write(&part)).await?;
        }
        patiently(file.end()).await?;
        patiently(transfer::finish(&stream)).await
    };
    or(relay, revoked(plane, &caller, &node)).await.map_err(refused)?;
    Ok(Json(Uploaded { bytes }))
}
