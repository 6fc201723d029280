//! File streams, and the listing that a file browser shows.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use limpet_link::Stream;
use limpet_link::transfer::{self, Receiver};
use limpet_wire::answer::{Entry, Listing};
use limpet_wire::json::{List, Nullable};
use smol::channel::{Sender, bounded};

use crate::{Context, Result, json};

/// How long an upload that lost its link waits for its sender.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// Beyond this, the upload that has waited longest is dropped.
const MAX_WAITING: usize = 8;
const MAX_ENTRIES: usize = 2000;
/// Even with every byte escaped, a listing then fits one frame.
const MAX_LISTED_BYTES: usize = 128 * 1024;

struct Waiting {
    id: u64,
    /// Dropping it ends the task that waits for the expiry, so there are no more tasks than waiting uploads.
    expiry: Sender<()>,
    path: PathBuf,
    receiver: Receiver,
}

thread_local!(static WAITING: RefCell<Vec<Waiting>> = const { RefCell::new(Vec::new()) });

/// As with scp, a relative path starts at the home directory.
fn resolve(path: &str) -> PathBuf {
    let home = PathBuf::from(crate::programs::user_home());
    home.join(if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) })
}

pub async fn get(stream: Stream, path: String, recursive: bool) {
    if let Err(reset) = transfer::send(&stream, &resolve(&path), recursive, &|_, _| ()).await {
        stream.reset(&reset.0);
    }
}

/// It must outlive its link, since it keeps a partial upload for a resume.
pub async fn put(stream: Stream, path: String, id: u64) {
    let path = resolve(&path);
    let mut receiver = WAITING.with_borrow_mut(|waiting| match waiting.iter().position(|upload| upload.id == id) {
        Some(at) => waiting.remove(at).receiver,
        None => {
            // Someone has given up and started again, and needs the room.
            waiting.retain(|upload| upload.path != path);
            Receiver::upload(path.clone())
        }
    });
    let outcome = match receiver.run(&stream, &|_, _| ()).await {
        // The sender's end says that it has heard of the success.
        Ok(()) => stream.recv().await.map(drop),
        failure => failure,
    };
    drop(stream);
    if outcome.is_err_and(|reset| reset.is_link_lost()) {
        let (expiry, dropped) = bounded(1);
        WAITING.with_borrow_mut(|waiting| {
            if waiting.len() == MAX_WAITING {
                waiting.remove(0);
            }
            waiting.push(Waiting { id, expiry, path, receiver });
        });
        limpet_link::timeout(PATIENCE, dropped.recv()).await;
        drop(dropped);
        WAITING.with_borrow_mut(|waiting| waiting.retain(|upload| !upload.expiry.is_closed()));
    }
}

/// Removes the partial uploads that wait for a resume.
pub fn abandon() {
    WAITING.take();
}

pub fn list(path: &str) -> Result<String> {
    let real = fs::canonicalize(resolve(path)).context(path)?;
    let (mut found, mut listed_bytes, mut truncated) = (Vec::new(), 0, false);
    for child in fs::read_dir(&real).context(path)?.flatten() {
        let path = child.path();
        let Ok(metadata) = path.metadata().or_else(|_| child.metadata()) else { continue };
        listed_bytes += path.as_os_str().len() + child.file_name().len();
        truncated = found.len() == MAX_ENTRIES || listed_bytes > MAX_LISTED_BYTES;
        if truncated {
            break;
        }
        let kind = match (metadata.is_dir(), metadata.is_file()) {
            (true, _) => "dir",
            (_, true) => "file",
            _ => "other",
        };
        found.push((path.to_string_lossy().into_owned(), kind, metadata.len(), metadata.mode(), metadata.mtime()));
    }
    let mut entries = Vec::new();
    for &(ref path, kind, size, mode, modified) in &found {
        entries.push(Entry {
            name: path.rsplit('/').next().unwrap_or_default().into(),
            path: path.as_str().into(),
            kind: kind.into(),
            size: Some(size),
            mode: Some(mode & 0o7777),
            modified: Some(modified),
        });
    }
    let parent = real.parent().map(Path::to_string_lossy);
    Ok(json(&Listing {
        path: (*real.to_string_lossy()).into(),
        parent: Nullable(parent.as_deref().map(Into::into)),
        entries: List::Of(&entries),
        truncated,
    }))
}
