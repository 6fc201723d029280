//! Setup keys, and the join strings that carry them.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use limpet_wire::enroll::Join;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::record::clean_tags;
use crate::api::Routes;
use crate::keys::{hash_secret, new_secret};
use crate::people::{Caller, audit};
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult, Json};
use crate::store::Table;
use crate::time::Time;

const DAY_S: u64 = 86_400;
/// How long a key is listed after it has expired.
const KEPT_S: u64 = 30 * DAY_S;
const MAX_TTL_S: u64 = 20 * 366 * DAY_S;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_keys, post_key)).routes(routes!(revoke_key))
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetupKey {
    pub id: String,
    /// Listed while the key can still be used.
    key: Option<String>,
    uses: u32,
    pub used: u32,
    created_at: Time,
    expires_at: Time,
    pub tags: Vec<String>,
    /// Boards that use it are pending until approved.
    pub approve: bool,
    revoked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum KeyState {
    Active,
    Used,
    Expired,
    Revoked,
}

#[derive(Serialize, ToSchema)]
pub struct KeyView {
    #[serde(flatten)]
    key: SetupKey,
    state: KeyState,
    /// For `limpet-agent enroll`.
    pub join: Option<String>,
    /// A line that installs and enrolls, once the plane has a release.
    install: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewKey {
    /// One unless given.
    pub uses: Option<u32>,
    /// Seconds; a day unless given.
    pub ttl: Option<u64>,
    pub tags: Vec<String>,
    pub approve: bool,
}

/// Rows are filed under the hash of the key.
pub(super) fn table(plane: &Plane) -> Table<'_, SetupKey> {
    plane.store.table("setup-keys")
}

impl SetupKey {
    pub fn state(&self) -> KeyState {
        match self {
            Self { revoked: true, .. } => KeyState::Revoked,
            _ if self.used >= self.uses => KeyState::Used,
            _ if self.expires_at <= Time::now() => KeyState::Expired,
            _ => KeyState::Active,
        }
    }

    fn row_id(&self) -> String {
        hash_secret(self.key.as_deref().unwrap_or_default())
    }

    fn view(mut self, plane: &Plane) -> KeyView {
        let state = self.state();
        self.key.take_if(|_| state != KeyState::Active);
        let urls = plane.settings.urls.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let join = |key: &String| Join { urls: &urls, setup_key: key, fingerprint: plane.keys.fingerprint }.to_string();
        let join = self.key.as_ref().map(join);
        KeyView {
            install: join.as_ref().and_then(|join| crate::updates::install_line(plane, join)),
            join,
            key: self,
            state,
        }
    }
}

pub fn create_key(plane: &Plane, new: NewKey) -> ApiResult<KeyView> {
    let (uses, ttl) = (new.uses.unwrap_or(1), new.ttl.unwrap_or(DAY_S));
    if uses == 0 || !(1..=MAX_TTL_S).contains(&ttl) {
        return Err(ApiError::invalid("a key needs at least one use, and a lifetime from 1 s to 20 years"));
    }
    let created_at = Time::now();
    let key = SetupKey {
        id: hex::encode(limpet_link::random::<6>()),
        key: Some(new_secret("nsk_")),
        uses,
        used: 0,
        created_at,
        expires_at: created_at.plus_seconds(ttl),
        tags: clean_tags(&new.tags)?,
        approve: new.approve,
        revoked: false,
    };
    table(plane).put(&key.row_id(), &key)?;
    Ok(key.view(plane))
}

#[utoipa::path(post, path = "/api/keys", responses((status = 201, body = KeyView)))]
async fn post_key(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Json(new): Json<NewKey>,
) -> ApiResult<(StatusCode, Json<KeyView>)> {
    caller.admin()?;
    let view = create_key(plane, new)?;
    audit(plane, &caller, "key.create", None, &view.key.id);
    plane.store.sync().await?;
    Ok((StatusCode::CREATED, Json(view)))
}

/// Newest first.
#[utoipa::path(get, path = "/api/keys", responses((status = 200, body = [KeyView])))]
async fn list_keys(caller: Caller, State(plane): State<&'static Plane>) -> ApiResult<Json<Vec<KeyView>>> {
    caller.admin()?;
    let (mut keys, stale): (Vec<_>, Vec<_>) =
        table(plane).all()?.into_iter().partition(|key| key.expires_at.plus_seconds(KEPT_S) > Time::now());
    stale.iter().try_for_each(|key| table(plane).remove(&key.row_id()))?;
    keys.sort_by_key(|key| std::cmp::Reverse(key.created_at));
    Ok(Json(keys.into_iter().map(|key| key.view(plane)).collect()))
}

/// Boards that have already used the key are not affected.
#[utoipa::path(delete, path = "/api/keys/{id}", responses((status = 200, body = KeyView)))]
async fn revoke_key(
    caller: Caller,
    State(plane): State<&'static Plane>,
    Path(id): Path<String>,
) -> ApiResult<Json<KeyView>> {
    caller.admin()?;
    let key = table(plane).all()?.into_iter().find(|key| key.id.eq_ignore_ascii_case(id.trim()));
    let key = SetupKey {
        revoked: true,
        ..key.ok_or_else(|| ApiError::not_found("no such key; `limpet key list` shows their ids"))?
    };
    table(plane).put(&key.row_id(), &key)?;
    audit(plane, &caller, "key.revoke", None, &key.id);
    plane.store.sync().await?;
    Ok(Json(key.view(plane)))
}
