//! Temporary names, under which a file or a tree grows until it can take its real one.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags};

const PREFIX: &str = ".limpet-part-";

pub fn is_temporary(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// A name that is removed, with all beneath it, unless it is placed.
pub struct Temporary {
    pub name: OsString,
    path: Option<PathBuf>,
}

impl Temporary {
    pub fn within(directory: &Path) -> Self {
        let name = OsString::from(format!("{PREFIX}{:016x}", u64::from_le_bytes(crate::random())));
        Self { path: Some(directory.join(&name)), name }
    }

    pub fn place(mut self, directory: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
        rustix::fs::renameat(directory, &self.name, directory, name)?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            remove(path);
        }
    }
}

/// Keeps `sweep` away while the descriptor is open. Call it before writing anything there.
pub fn claim(temporary: impl AsFd) {
    // A file system without locks refuses the sweeper's too.
    let _ = rustix::fs::flock(temporary, FlockOperation::NonBlockingLockExclusive);
}

/// Removes what a killed receiver or a power cut has left in a directory, so that it cannot fill the flash.
pub fn sweep(directory: &Path) {
    for child in fs::read_dir(directory).into_iter().flatten().flatten() {
        if !is_temporary(&child.file_name()) {
            continue;
        }
        let path = child.path();
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let Ok(file) = rustix::fs::open(&path, flags, Mode::empty()).map(File::from) else { continue };
        // An empty one may be so new that it has not been claimed yet.
        let filled = match fs::read_dir(&path) {
            Ok(mut children) => children.next().is_some(),
            Err(_) => file.metadata().is_ok_and(|metadata| metadata.len() > 0),
        };
        if filled && rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            remove(&path);
        }
    }
}

fn remove(path: &Path) {
    if fs::remove_file(path).is_err() {
        let _ = fs::remove_dir_all(path);
    }
}
