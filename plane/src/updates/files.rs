//! The files of releases, stored and served under their SHA-256. Whoever knows a digest may fetch that file, so a
//! board shows no credential to a plane whose certificate it cannot yet check.

use std::path::PathBuf;

use anyhow::Context;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use limpet_link::files::{create_private_dir, write_private};
use limpet_wire::release::MAX_BINARY;
use smol::io::AsyncReadExt;
use tower_service::Service;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::people::Caller;
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult};

const PIECE: usize = 32 << 10;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_download, put_download))
}

/// What a TLS port answers in plain HTTP. BusyBox's wget has no TLS that rustls accepts, and digests make it needless.
pub fn downloads_only(whole: Router) -> Router {
    Router::new().fallback(move |mut request: Request| {
        let mut whole = whole.clone();
        async move {
            if request.method() != Method::GET || !request.uri().path().starts_with("/api/downloads/") {
                return ApiError::invalid("this port speaks TLS; use https://").into_response();
            }
            request.headers_mut().clear();
            whole.call(request).await.into_response()
        }
    })
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

pub fn folder(plane: &Plane) -> PathBuf {
    plane.settings.data_dir.join("releases")
}

/// The stored file with this digest.
pub fn find(plane: &Plane, digest: &str) -> Option<PathBuf> {
    let is_digest = digest.len() == 64 && digest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_digest.then(|| folder(plane).join(digest)).filter(|path| path.exists())
}

/// Returns the digest.
pub async fn store(plane: &Plane, content: Bytes) -> anyhow::Result<String> {
    let folder = folder(plane);
    smol::unblock(move || {
        let digest = sha256(&content);
        let written = create_private_dir(&folder).and_then(|()| write_private(&folder.join(&digest), &content));
        written.map(|()| digest).with_context(|| format!("cannot write in {}", folder.display()))
    })
    .await
}

/// Stores a file for a release that is about to be posted.
#[utoipa::path(put, path = "/api/downloads/{sha256}", request_body(content_type = "application/octet-stream"), responses((status = 204)))]
async fn put_download(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(digest): Path<String>,
    request: Request,
) -> ApiResult<StatusCode> {
    caller.admin()?;
    let body = axum::body::to_bytes(request.into_body(), MAX_BINARY as usize).await;
    let content = body.map_err(|_| ApiError::invalid("the upload broke off, or is over 300 MiB"))?;
    if store(plane, content).await? != digest {
        return Err(ApiError::invalid("the file is not the one in the manifest; sign the release again"));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// An agent or an installer. No credential is needed.
#[utoipa::path(get, path = "/api/downloads/{sha256}", security(()), responses((status = 200, content_type = "application/octet-stream")))]
async fn get_download(State(plane): State<&'static Plane>, Path(digest): Path<String>) -> ApiResult<Response> {
    let path = find(plane, &digest).ok_or_else(|| ApiError::not_found("no such file; its release may be deleted"))?;
    let file = std::fs::File::open(&path).context("cannot open a release's file")?;
    let length = file.metadata().context("cannot measure a release's file")?.len();
    let pieces = futures_util::stream::try_unfold(smol::Unblock::with_capacity(PIECE, file), async |mut file| {
        let mut piece = vec![0; PIECE];
        let read = file.read(&mut piece).await?;
        piece.truncate(read);
        std::io::Result::Ok((read > 0).then_some((piece, file)))
    });
    let headers = [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(pieces)).into_response())
}
