//! Protocol 14's file commands, and the path policy that confines them.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use base64ct::{Base64, Encoding};
use limpet_link::files::create_private_dir;
use limpet_wire::answer::{DirStat, Entry, Listing, Removed, Written};
use limpet_wire::json::{List, Nullable};
use limpet_wire::link::Uuid;

use crate::home::{self, Home};
use crate::{Context, Result, json};

const MAX_ENTRIES: usize = 1000;
const MAX_UPLOAD: u64 = 25 << 20;
/// Beyond this, the upload that has waited longest is dropped.
const MAX_OPEN_UPLOADS: usize = 16;

fn climbs(path: &str) -> bool {
    !path.starts_with('/') || path.split('/').any(|name| name == "..")
}

/// Whether `path` is at or under a root, however links lead, and is no link itself.
pub fn is_under(path: &str, roots: &[String]) -> bool {
    let tidy: PathBuf = Path::new(path).components().collect();
    if climbs(path) || tidy.is_symlink() {
        return false;
    }
    let existing = tidy.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
    let Some(Ok(real)) = existing.map(Path::canonicalize) else { return false };
    roots.iter().any(|root| fs::canonicalize(root).is_ok_and(|root| real.starts_with(root)))
}

fn confine(path: &str, roots: &[String]) -> Result {
    if is_under(path, roots) { Ok(()) } else { Err(format!("path refused: {path}")) }
}

fn coded(error: &io::Error, path: &str) -> String {
    let code = if error.kind() == ErrorKind::PermissionDenied { "EACCES" } else { "ENOENT" };
    format!("{code}: {path}")
}

pub fn stat_dir(path: &str) -> Result<String> {
    let real = fs::canonicalize(path).map_err(|error| coded(&error, path))?;
    if !real.is_dir() {
        return Err(format!("ENOTDIR: {path}"));
    }
    Ok(json(&DirStat { path: (*real.to_string_lossy()).into(), is_directory: true }))
}

pub fn list_dirs(path: &str) -> Result<String> {
    if climbs(path) {
        return Err(format!("EINVAL: {path}"));
    }
    let real = fs::canonicalize(path).map_err(|error| coded(&error, path))?;
    let listing = real.is_dir().then(|| fs::read_dir(&real)).transpose().map_err(|error| coded(&error, path))?;
    let paths = listing.into_iter().flatten().flatten().filter_map(|entry| {
        let (name, path) = (entry.file_name().into_string().ok()?, entry.path());
        (!name.starts_with('.') && path.is_dir()).then(|| (name, path.to_string_lossy().into_owned()))
    });
    let found: Vec<(String, String)> = paths.take(MAX_ENTRIES + 1).collect();
    let mut entries = Vec::new();
    for (name, path) in found.iter().take(MAX_ENTRIES) {
        let (name, path) = (name.as_str().into(), path.as_str().into());
        entries.push(Entry { name, path, kind: "dir".into(), size: None, mode: None, modified: None });
    }
    let parent = real.parent().map(Path::to_string_lossy);
    Ok(json(&Listing {
        path: (*real.to_string_lossy()).into(),
        parent: Nullable(parent.as_deref().map(Into::into)),
        entries: List::Of(&entries),
        truncated: found.len() > MAX_ENTRIES,
    }))
}

pub fn remove(paths: &[String], roots: &[String]) -> Result<String> {
    paths.iter().try_for_each(|path| confine(path, roots))?;
    Ok(json(&Removed { removed: paths.iter().filter(|path| fs::remove_file(path).is_ok()).count() as u32 }))
}

/// A new private file. Whatever was at the path, a planted link included, is removed rather than written through.
pub fn create_private(path: &Path) -> io::Result<File> {
    path.parent().map(create_private_dir).transpose()?;
    let _ = fs::remove_file(path);
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// The `write_file` streams that are open. They outlive links.
pub struct Uploads {
    open: RefCell<Vec<Upload>>,
    /// Holds a link to each part file, so that the next agent can remove what a crash leaves.
    register: PathBuf,
}

struct Upload {
    path: String,
    part: PathBuf,
    entry: PathBuf,
    file: File,
    next_chunk: u64,
    received: u64,
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.part);
        let _ = fs::remove_file(&self.entry);
    }
}

impl Uploads {
    pub fn new(home: &Home) -> Self {
        let register = home.run.join("uploads");
        for entry in home::names_in(&register).iter().map(|name| register.join(name)) {
            let _ = fs::read_link(&entry).and_then(fs::remove_file);
            let _ = fs::remove_file(entry);
        }
        Self { open: RefCell::default(), register }
    }

    pub fn write(&self, path: &str, base64: &str, chunk: u64, last: bool, roots: &[String]) -> Result<String> {
        let bytes = Base64::decode_vec(base64).context("chunk_b64")?;
        let mut open = self.open.borrow_mut();
        let mut upload = if chunk == 0 {
            confine(path, roots)?;
            open.retain(|upload| upload.path != path);
            Upload::start(path, &self.register)?
        } else {
            let at = open.iter().position(|upload| upload.path == path && upload.next_chunk == chunk);
            open.remove(at.ok_or_else(|| format!("write_file chunk {chunk} has no open stream"))?)
        };
        upload.next_chunk += 1;
        upload.received += bytes.len() as u64;
        if upload.received > MAX_UPLOAD {
            return Err(format!("an upload holds at most 25 MiB: {path}"));
        }
        upload.file.write_all(&bytes).context(path)?;
        let answer = json(&Written { path: path.into(), received: upload.received });
        if last {
            confine(path, roots)?;
            upload.file.sync_all().and_then(|()| fs::rename(&upload.part, path)).context(path)?;
        } else {
            if open.len() == MAX_OPEN_UPLOADS {
                open.remove(0);
            }
            open.push(upload);
        }
        Ok(answer)
    }

    /// Removes the part files of unfinished uploads.
    pub fn abandon(&self) {
        self.open.take();
    }
}

impl Upload {
    fn start(path: &str, register: &Path) -> Result<Self> {
        let target = Path::new(path);
        let name = target.file_name().filter(|_| !target.is_dir()).ok_or_else(|| format!("EISDIR: {path}"))?;
        let part = target.with_file_name(format!(".{}.part", name.display()));
        let file = create_private(&part).context(path)?;
        let entry = register.join(Uuid(limpet_link::random()).to_string());
        let _ = create_private_dir(register).and_then(|()| symlink(&part, &entry));
        Ok(Self { path: path.into(), part, entry, file, next_chunk: 0, received: 0 })
    }
}
