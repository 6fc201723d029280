//! The releases that the plane holds. It checks their signatures to catch mistakes; boards check for themselves.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use limpet_wire::gate::version_order;
use limpet_wire::release::{self, MAX_MANIFEST, MAX_SIGNATURE, Manifest, PublisherKey};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{files, installer};
use crate::api::Routes;
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::store::Table;
use crate::time::Time;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(add_release)).routes(routes!(delete_release))
}

/// The exact text of a release's three small files.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signed {
    pub manifest: String,
    pub signature: String,
    pub publisher: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub version: String,
    pub commit: String,
    pub node_protocol: i64,
    /// Rust target to digest.
    pub agents: BTreeMap<String, String>,
    pub installer: String,
    pub signed: Signed,
    pub uploaded_at: Time,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseView {
    pub version: String,
    pub commit: String,
    pub node_protocol: i64,
    pub targets: Vec<String>,
    pub publisher: String,
    pub uploaded_at: Time,
}

impl Signed {
    pub fn verify(&self) -> Result<(Manifest<'_>, PublisherKey), &'static str> {
        if self.manifest.len() > MAX_MANIFEST || self.signature.len() > MAX_SIGNATURE {
            return Err("a manifest may have 16 KiB, and its signature 2 KiB");
        }
        let publisher = PublisherKey::parse(&self.publisher).ok_or("the publisher key is not a minisign public key")?;
        let manifest = Manifest::verified(&self.manifest, &self.signature, &publisher)
            .ok_or("the manifest is not an agent's, signed by that publisher key; run `limpet release sign` again")?;
        if manifest.agents().next().is_none() || !manifest.agents().all(|(target, _)| release::is_target(target)) {
            return Err("the manifest must list its agents as limpet-agent-TARGET");
        }
        Ok((manifest, publisher))
    }
}

impl ReleaseView {
    pub fn of(release: &Release) -> Self {
        Self {
            version: release.version.clone(),
            commit: release.commit.clone(),
            node_protocol: release.node_protocol,
            targets: release.agents.keys().cloned().collect(),
            publisher: release.signed.publisher.clone(),
            uploaded_at: release.uploaded_at,
        }
    }
}

fn table(plane: &Plane) -> Table<'_, Release> {
    plane.store.table("releases")
}

pub fn newest_first(plane: &Plane) -> anyhow::Result<Vec<Release>> {
    let mut releases = table(plane).all()?;
    releases.sort_by_key(|release| Reverse(version_order(&release.version)));
    Ok(releases)
}

/// The newest, unless a version is named.
pub fn find(plane: &Plane, version: Option<&str>) -> ApiResult<Release> {
    let version = version.map(|version| version.trim().trim_start_matches(['v', 'V']));
    let found = newest_first(plane)?.into_iter().find(|release| version.is_none_or(|named| named == release.version));
    found.ok_or_else(|| match version {
        Some(_) => ApiError::not_found("the plane has no such release; `limpet release list` shows them"),
        None => ApiError::not_found("the plane has no release; run `limpet release upload` first"),
    })
}

/// Adds a release whose agents are already uploaded, or replaces the one of that version.
#[utoipa::path(post, path = "/api/releases", responses((status = 201, body = ReleaseView)))]
async fn add_release(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(signed): Json<Signed>,
) -> ApiResult<(StatusCode, Json<ReleaseView>)> {
    caller.admin()?;
    let (manifest, publisher) = signed.verify().map_err(ApiError::invalid)?;
    if let Some((target, _)) = manifest.agents().find(|(_, digest)| files::find(plane, digest).is_none()) {
        return Err(ApiError::invalid(format!("the agent for {target} is missing; run `limpet release upload` again")));
    }
    let release = Release {
        version: manifest.version.to_string(),
        commit: manifest.commit.to_string(),
        node_protocol: manifest.node_protocol,
        agents: manifest.agents().map(|(target, digest)| (target.into(), digest.into())).collect(),
        installer: files::store(plane, installer::script(&manifest, &publisher).into()).await?,
        signed: Signed { publisher: publisher.to_string(), ..signed },
        uploaded_at: Time::now(),
    };
    table(plane).put(&release.version, &release)?;
    audit(plane, &caller, "release.upload", None, &release.version);
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(ReleaseView::of(&release))))
}

/// Also removes every file that no release needs.
#[utoipa::path(delete, path = "/api/releases/{version}", responses((status = 200, body = ReleaseView)))]
async fn delete_release(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(version): Path<String>,
) -> ApiResult<Json<ReleaseView>> {
    caller.admin()?;
    let release = find(plane, Some(&version))?;
    table(plane).remove(&release.version)?;
    audit(plane, &caller, "release.delete", None, &release.version);
    plane.store.sync().await?;
    let kept = table(plane).all()?;
    let needed: Vec<_> = kept.iter().flat_map(|kept| kept.agents.values().chain([&kept.installer])).collect();
    for file in std::fs::read_dir(files::folder(plane)).into_iter().flatten().flatten() {
        if !needed.iter().any(|digest| file.file_name() == digest.as_str()) {
            let _left_for_next_time = std::fs::remove_file(file.path());
        }
    }
    Ok(Json(ReleaseView::of(&release)))
}
