//! The files that protocol 14 expects under `dataDir`: each pane's meta file, and the logs of panes that have ended.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use limpet_wire::json::{self, Text};
use limpet_wire::json_struct;

use crate::home::{self, Home};
use crate::keeper::KEPT;
use crate::keeper::protocol::Slice;

pub const META: &str = ".meta.json";
pub const LOG: &str = ".log";

json_struct! {
    pub struct Meta<'a> {
        version "version": u32,
        id "subshellId": Text<'a>,
        cwd "cwd": Text<'a>,
        socket "socket": Text<'a>,
        harness_id "harnessId": Text<'a>,
        name "name": Text<'a>,
        started_at "startedAt": Text<'a>,
        tmux "tmux": bool,
    }
}

pub fn path(home: &Home, id: &str, kind: &str) -> PathBuf {
    home.data().join(format!("subshells/{id}{kind}"))
}

/// The panes that have a file of this kind, in order.
pub fn ids(home: &Home, kind: &str) -> Vec<String> {
    home::names_in(&home.data().join("subshells"))
        .iter()
        .filter_map(|name| Some(name.strip_suffix(kind)?.into()))
        .collect()
}

pub fn remove(home: &Home, id: &str, kind: &str) {
    let _ = fs::remove_file(path(home, id, kind));
}

/// A pane works without its files, so a full RAM disk stops no terminal.
pub fn save(home: &Home, id: &str, kind: &str, offset: u64, bytes: &[u8]) {
    let _ = crate::files::create_private(&path(home, id, kind)).and_then(|file| file.write_all_at(bytes, offset));
}

/// One member of a pane's meta file.
pub fn from_meta(home: &Home, id: &str, pick: fn(Meta<'_>) -> Option<Text<'_>>) -> Option<String> {
    Some(pick(json::parse(&fs::read_to_string(path(home, id, META)).ok()?)?)?.to_string())
}

/// Where `write_file` and `remove_paths` may act.
pub fn writable_roots(home: &Home) -> Vec<String> {
    let mut roots = vec![home.data().to_string_lossy().into()];
    roots.extend(ids(home, META).iter().filter_map(|id| from_meta(home, id, |meta| Some(meta.cwd))));
    roots
}

/// A log holds a pane's last [`KEPT`] bytes at their true offsets. The hole before them takes no memory.
pub fn read_log(home: &Home, id: &str, from: u64, most: u32) -> Slice {
    let read = || {
        let file = File::open(path(home, id, LOG)).ok()?;
        let size = file.metadata().ok()?.len();
        let from = from.clamp(size.saturating_sub(KEPT as u64), size);
        let mut bytes = vec![0; (size - from).min(most.into()) as usize];
        file.read_exact_at(&mut bytes, from).ok()?;
        Some(Slice { from, size, bytes })
    };
    read().unwrap_or_default()
}
