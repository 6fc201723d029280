//! The entries of a copy's source, parents first. Memory grows with depth alone.

use std::fs::{self, Metadata, ReadDir};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::staging::is_temporary;
use super::{MAX_DEPTH, Result, failed};

pub struct Entry {
    pub path: PathBuf,
    pub metadata: Metadata,
    root_length: usize,
}

impl Entry {
    /// The path below the root of the copy.
    pub fn relative(&self) -> &[u8] {
        let below = &self.path.as_os_str().as_bytes()[self.root_length..];
        below.strip_prefix(b"/").unwrap_or(below)
    }
}

pub struct Walk {
    root: Option<Entry>,
    root_length: usize,
    open: Vec<(PathBuf, ReadDir)>,
}

impl Walk {
    /// Only the root is followed if it is a symlink.
    pub fn new(root: &Path, recursive: bool) -> Result<Self> {
        let metadata = fs::metadata(root).map_err(|error| failed("read", root, error))?;
        if metadata.is_dir() && !recursive {
            return Err(format!("{} is a directory; add -r to copy it", root.display()));
        }
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(format!("{} is not a file or a directory; pipe it through `limpet exec`", root.display()));
        }
        let root_length = root.as_os_str().len();
        Ok(Self { root: Some(Entry { path: root.into(), metadata, root_length }), root_length, open: Vec::new() })
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let entry = match self.root.take() {
            Some(root) => Some(root),
            None => self.next_child()?,
        };
        if let Some(Entry { path, .. }) = entry.as_ref().filter(|entry| entry.metadata.is_dir()) {
            if self.open.len() == MAX_DEPTH {
                return Err(format!("{} is over {MAX_DEPTH} directories deep", path.display()));
            }
            self.open.push((path.clone(), fs::read_dir(path).map_err(|error| failed("read", path, error))?));
        }
        Ok(entry)
    }

    fn next_child(&mut self) -> Result<Option<Entry>> {
        while let Some((directory, children)) = self.open.last_mut() {
            let Some(child) = children.next() else {
                self.open.pop();
                continue;
            };
            let child = child.map_err(|error| failed("read", directory, error))?;
            let metadata = match child.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other.map_err(|error| failed("read", &child.path(), error))?,
            };
            let copyable = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
            if copyable && !is_temporary(&child.file_name()) {
                return Ok(Some(Entry { path: child.path(), metadata, root_length: self.root_length }));
            }
        }
        Ok(None)
    }
}
