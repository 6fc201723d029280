//! Where a copy's entries land. Every entry is made relative to an open directory and no symlink is followed below
//! the path that the user named, so nothing that a sender says can lead out of it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use limpet_wire::transfer;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use super::staging::{self, Temporary};
use super::{MAX_DEPTH, Result, failed};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Dropping it removes whatever is not yet in place.
pub struct Destination {
    /// Where the root of the copy ends up.
    root: PathBuf,
    /// The directory that holds the root, then the chain of directories down to the latest entry.
    chain: Vec<Level>,
    file: Option<Growing>,
    /// A new tree's temporary name and its mode.
    staged: Option<(Temporary, u32)>,
}

struct Level {
    directory: OwnedFd,
    path: PathBuf,
}

struct Growing {
    file: File,
    path: PathBuf,
    mode: u32,
    temporary: Option<Temporary>,
    replaced: Option<Stat>,
}

impl Destination {
    /// As with `cp`, a copy to an existing directory goes into it, under `name`.
    pub fn new(path: &Path, name: &OsStr, directory: bool, bytes: u64) -> Result<Self> {
        let mut root = match fs::canonicalize(path) {
            Ok(real) => real,
            Err(_) if path.is_symlink() => return Err(format!("{} is a link to no regular file", path.display())),
            Err(_) => Path::new(".").join(path),
        };
        if root.is_dir() {
            if transfer::Path(name.as_bytes()).names().is_none_or(|names| names.count() > 1) {
                return Err(unsafe_name());
            }
            root.extend(Some(name).filter(|name| !name.is_empty()));
        } else if path.as_os_str().as_bytes().ends_with(b"/.")
            || (!directory && path.as_os_str().as_bytes().ends_with(b"/"))
        {
            return Err(format!("{} is not a directory; create it first", path.display()));
        }
        let parent = root.parent().unwrap_or(&root).to_owned();
        let holder = rustix::fs::open(&parent, DIRECTORY, Mode::empty()).map_err(|e| failed("write to", &parent, e))?;
        let filled = if directory && root.is_dir() { &root } else { &parent };
        staging::sweep(filled);
        check_room(filled, bytes)?;
        Ok(Self { root, chain: vec![Level { directory: holder, path: parent }], file: None, staged: None })
    }

    pub fn directory(&mut self, path: transfer::Path<'_>, mode: u32) -> Result<()> {
        let (name, path) = self.enter(path)?;
        // The owner can always write, or the directory could be neither filled nor cleaned up.
        let directory = self.open_directory(&name, &path, mode & 0o777 | 0o700).map_err(|error| match error {
            Errno::NOTDIR | Errno::LOOP => format!("{} is in the way of a directory; move it", path.display()),
            error => failed("write", &path, error),
        })?;
        self.chain.push(Level { directory, path });
        Ok(())
    }

    fn open_directory(&mut self, name: &OsStr, path: &Path, mode: u32) -> rustix::io::Result<OwnedFd> {
        let parent = self.parent();
        let open =
            |name: &OsStr| rustix::fs::openat(&parent.directory, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty());
        if self.staged.is_none() {
            match open(name) {
                Err(Errno::NOENT) => {}
                existing => return existing.inspect(|_| staging::sweep(path)),
            }
        }
        let temporary = (self.chain.len() == 1).then(|| Temporary::within(&parent.path));
        let name = temporary.as_ref().map_or(name, |temporary| &temporary.name);
        rustix::fs::mkdirat(&parent.directory, name, Mode::RWXU)?;
        let directory = open(name)?;
        match temporary {
            Some(temporary) => {
                staging::claim(&directory);
                self.staged = Some((temporary, mode));
            }
            None => set_mode(&directory, mode),
        }
        Ok(directory)
    }

    pub fn symlink(&mut self, path: transfer::Path<'_>, target: transfer::Path<'_>) -> Result<()> {
        let (name, path) = self.enter(path)?;
        self.replaceable(&name, &path)?;
        let parent = self.parent();
        let temporary = Temporary::within(&parent.path);
        rustix::fs::symlinkat(OsStr::from_bytes(target.0), &parent.directory, &temporary.name)
            .and_then(|()| temporary.place(&parent.directory, &name))
            .map_err(|error| failed("write", &path, error))
    }

    pub fn begin_file(&mut self, path: transfer::Path<'_>, mode: u32) -> Result<()> {
        let (name, path) = self.enter(path)?;
        let replaced = self.replaceable(&name, &path)?;
        let parent = self.parent();
        let temporary = self.staged.is_none().then(|| Temporary::within(&parent.path));
        let name = temporary.as_ref().map_or(&name, |temporary| &temporary.name);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&parent.directory, name, flags, Mode::RUSR | Mode::WUSR)
            .map_err(|error| failed("write", &path, error))?;
        staging::claim(&file);
        self.file = Some(Growing { file: file.into(), path, mode: mode & 0o777, temporary, replaced });
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Growing { file, path, .. } = self.file.as_mut().ok_or_else(super::out_of_order)?;
        file.write_all(bytes).map_err(|error| failed("write", path, error))
    }

    pub async fn end_file(&mut self) -> Result<()> {
        let Growing { mut file, path, mode, temporary, replaced } = self.file.take().ok_or_else(super::out_of_order)?;
        if let Some(old) = &replaced {
            // Only root can give a file away. For anyone else the copy is theirs, as it is with any editor.
            let _ = rustix::fs::fchown(&file, Some(Uid::from_raw(old.st_uid)), Some(Gid::from_raw(old.st_gid)));
        }
        set_mode(&file, replaced.map_or(mode, |old| old.st_mode));
        if replaced.is_some() {
            // Otherwise a power cut could leave neither the old contents nor the new.
            let synced = smol::unblock(move || file.sync_all().map(|()| file)).await;
            file = synced.map_err(|error| failed("write", &path, error))?;
        }
        if let (Some(temporary), Some(name)) = (temporary, path.file_name()) {
            temporary.place(&self.parent().directory, name).map_err(|error| failed("replace", &path, error))?;
        }
        drop(file);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if let (Some((temporary, mode)), [parent, top, ..]) = (self.staged.take(), &self.chain[..]) {
            set_mode(&top.directory, mode);
            let placed = temporary.place(&parent.directory, self.root.file_name().unwrap_or_default());
            placed.map_err(|error| failed("write", &self.root, error))?;
        }
        Ok(())
    }

    /// Cuts the chain back to the entry's parent, which must be on it. Returns the entry's name and full path.
    fn enter(&mut self, path: transfer::Path<'_>) -> Result<(OsString, PathBuf)> {
        let depth = path.names().ok_or_else(unsafe_name)?.count();
        let mut full = self.root.clone();
        full.extend(Some(OsStr::from_bytes(path.0)).filter(|path| !path.is_empty()));
        let parent = self.chain.get(depth).filter(|_| depth <= MAX_DEPTH).ok_or_else(unsafe_name)?;
        if depth > 0 && full.parent() != Some(&parent.path) {
            return Err(unsafe_name());
        }
        self.chain.truncate(depth + 1);
        Ok((full.file_name().unwrap_or(OsStr::new(".")).into(), full))
    }

    fn parent(&self) -> &Level {
        &self.chain[self.chain.len() - 1]
    }

    /// The file that a name holds now, if any. A rename would destroy a device, so that is refused.
    fn replaceable(&self, name: &OsStr, path: &Path) -> Result<Option<Stat>> {
        if self.staged.is_some() {
            return Ok(None);
        }
        match rustix::fs::statat(&self.parent().directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(failed("write", path, error)),
            Ok(old) => match FileType::from_raw_mode(old.st_mode) {
                FileType::RegularFile => Ok(Some(old)),
                FileType::Symlink => Ok(None),
                _ => Err(format!("{} exists and is not a regular file, so it is not replaced", path.display())),
            },
        }
    }
}

fn set_mode(file: impl std::os::fd::AsFd, mode: u32) {
    // FAT has no modes, and a copy to a memory stick should still work.
    let _ = rustix::fs::fchmod(file, Mode::from_raw_mode(mode));
}

fn check_room(directory: &Path, bytes: u64) -> Result<()> {
    let volume = rustix::fs::statvfs(directory).map_err(|e| failed("write to", directory, e))?;
    let free = volume.f_bavail.saturating_mul(volume.f_frsize);
    // A file system with no size of its own, such as ramfs, reports no blocks at all.
    if volume.f_blocks > 0 && bytes > free {
        let (needed, free, directory) = (bytes.div_ceil(1024), free / 1024, directory.display());
        return Err(format!(
            "not enough free space in {directory}: the copy needs {needed} KiB and {free} KiB are free"
        ));
    }
    Ok(())
}

fn unsafe_name() -> String {
    "the sender used a name that leads out of the destination".into()
}
