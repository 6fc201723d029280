//! What the store keeps of a node.

use limpet_wire::event::{Ready, Runtime};
use limpet_wire::json::{Json, List, Text};
use limpet_wire::link::Profile;
use serde::{Deserialize, Serialize};

use crate::server::{ApiError, ApiResult};
use crate::time::Time;
use crate::updates::LastUpdate;

const MAX_TAGS: usize = 32;
const MAX_RUNTIME: usize = 8192;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    pub id: String,
    pub name: String,
    pub tags: Vec<String>,
    pub admission: Admission,
    pub created_at: Time,
    /// As of the start or the end of the last link. `None` until the first.
    pub last_seen: Option<Time>,
    pub credentials: Credentials,
    pub identity: Identity,
    pub allowed_dirs: Vec<String>,
    pub maintenance: Option<Maintenance>,
    pub heartbeat: Option<u32>,
    /// Two boards have been seen with these credentials.
    pub clone: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Admission {
    #[default]
    Approved,
    Pending,
    Disabled,
}

/// What ties a board to its record. Bearer keys are stored as hashes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Credentials {
    /// The id that the board knows itself by. It differs from the record's once a reset board is approved back into it.
    pub node_id: String,
    pub limpet1: bool,
    pub bearer: String,
    /// Delivered over the link, and replaces `bearer` once it has connected.
    pub next_bearer: Option<String>,
    pub retired_bearer: Option<String>,
    pub link_key: Option<String>,
    pub identity_key: String,
    pub setup_key_id: String,
}

/// What the board says of itself. All of it is the board's text, cut to size.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Identity {
    pub os: String,
    pub arch: String,
    pub hostname: String,
    pub agent_version: String,
    pub protocol_version: Option<i64>,
    pub data_dir: String,
    pub home_dir: Option<String>,
    /// The runtime report, as JSON text.
    pub runtime: Option<String>,
    pub model: Option<String>,
    pub firmware: Option<String>,
    pub target: Option<String>,
    pub boot_id: Option<String>,
    pub policy: Option<Vec<String>>,
    pub urls: Vec<String>,
    pub last_update: Option<LastUpdate>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Maintenance {
    pub on: bool,
    pub changed_at: Time,
}

impl Record {
    pub fn profile(&self) -> Profile {
        if self.credentials.limpet1 { Profile::Limpet1 } else { Profile::Plain }
    }

    pub fn in_maintenance(&self) -> bool {
        self.maintenance.is_some_and(|maintenance| maintenance.on)
    }

    /// The keys, besides its id, that the record is looked up by.
    pub(super) fn aliases(&self) -> Vec<String> {
        let Credentials { bearer, next_bearer, retired_bearer, link_key, setup_key_id, .. } = &self.credentials;
        let bearers = [Some(bearer), next_bearer.as_ref(), retired_bearer.as_ref()].into_iter().flatten().cloned();
        let unconfirmed = link_key.as_ref().filter(|_| self.last_seen.is_none());
        bearers
            .chain([name_alias(&self.name)])
            .chain(unconfirmed.map(|key| enrollment_alias(setup_key_id, key)))
            .collect()
    }
}

pub(super) fn name_alias(name: &str) -> String {
    format!("name:{}", name.trim().to_lowercase())
}

/// Finds an enrollment whose reply may have been lost.
pub(super) fn enrollment_alias(setup_key_id: &str, link_key: &str) -> String {
    format!("enrolled:{setup_key_id}:{link_key}")
}

impl Identity {
    pub(super) fn from_ready(ready: &Ready<'_>) -> Self {
        let list = |list: List<'_, Text<'_>>| list.iter().take(16).map(|item| clip(item, 256)).collect::<Vec<_>>();
        let board = ready.board.0;
        Self {
            os: clip(ready.os, 32),
            arch: clip(ready.arch, 64),
            hostname: clip(ready.hostname, 128),
            agent_version: clip(ready.agent_version.unwrap_or_default(), 32),
            protocol_version: Some(ready.protocol_version),
            data_dir: clip(ready.data_dir, 1024),
            home_dir: ready.home_dir.map(|dir| clip(dir, 1024)),
            runtime: ready
                .runtime
                .0
                .and_then(Runtime::checked)
                .map(|runtime| Json(&runtime).to_string())
                .filter(|json| json.len() <= MAX_RUNTIME),
            model: board.map(|board| clip(board.model, 128)),
            firmware: board.map(|board| clip(board.firmware, 128)),
            target: board.map(|board| clip(board.target, 64)),
            boot_id: board.map(|board| clip(board.boot_id, 64)),
            policy: board.map(|board| list(board.policy)),
            last_update: board.and_then(|board| board.update).map(|report| LastUpdate::new(report, clip)),
            urls: board.map(|board| list(board.urls)).unwrap_or_default(),
        }
    }
}

pub(super) fn clip(text: Text<'_>, most: usize) -> String {
    limpet_link::printable(&text.chars().take(most).collect::<String>())
}

/// Drops control characters, collapses white space, and keeps 64 code points. `None` if nothing is left.
pub(super) fn clean_name(name: &str) -> Option<String> {
    let kept: String = name.chars().filter(|letter| letter.is_whitespace() || !letter.is_control()).collect();
    let name: String = kept.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(64).collect();
    Some(limpet_link::printable(name.trim_end())).filter(|name| !name.is_empty())
}

/// Lower case, sorted, and each once.
pub fn clean_tags(tags: &[String]) -> ApiResult<Vec<String>> {
    let mut tags: Vec<String> = tags.iter().map(|tag| tag.trim().to_lowercase()).collect();
    tags.sort();
    tags.dedup();
    let legal = |letter: char| letter.is_alphanumeric() || "-_.:=/".contains(letter);
    match tags.iter().find(|tag| !(1..=64).contains(&tag.len()) || !tag.chars().all(legal)) {
        Some(tag) => {
            Err(ApiError::invalid(format!("the tag {tag:?} must be 1 to 64 letters, digits or any of -_.:=/")))
        }
        None if tags.len() > MAX_TAGS => Err(ApiError::invalid(format!("a node takes at most {MAX_TAGS} tags"))),
        None => Ok(tags),
    }
}
