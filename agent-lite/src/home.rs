//! Where the agent keeps things: settings in its home, on flash, and all else in its run directory, in RAM.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, path};

use limpet_link::files::{create_private_dir, write_private};
use limpet_wire::json::ToJson;
use rustix::fs::{Access, FlockOperation};
use rustix::process::{Flock, FlockType, Pid, Signal};

use crate::{Context, Result, json};

/// The marker in every file that the agent stores.
pub const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Home {
    pub dir: PathBuf,
    pub run: PathBuf,
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Home {
    pub fn locate() -> Result<Self> {
        let user = rustix::process::geteuid();
        let dir = match (variable("LIMPET_AGENT_HOME"), variable("HOME")) {
            (Some(dir), _) => dir,
            (None, _) if user.is_root() => "/etc/limpet".into(),
            (None, Some(home)) => home + "/.config/limpet-agent",
            (None, None) => return Err("neither LIMPET_AGENT_HOME nor HOME is set; set one".into()),
        };
        let dir: PathBuf = path::absolute(&dir).context(&dir)?.components().collect();
        let run = match variable("LIMPET_AGENT_RUN_DIR") {
            Some(run) => path::absolute(&run).context(&run)?,
            None => {
                let places: &[&str] = if user.is_root() { &["/run", "/var/run"] } else { &["/dev/shm"] };
                let place = places.iter().find(|place| rustix::fs::access(**place, Access::WRITE_OK).is_ok());
                // FNV-1a, which must never change: a new agent finds the old one's keepers by this name.
                let named = [dir.as_os_str().as_encoded_bytes(), &user.as_raw().to_le_bytes()].concat();
                let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
                let hash = named.iter().fold(0xcbf2_9ce4_8422_2325, step);
                format!("{}/limpet-{hash:016x}", place.unwrap_or(&"/tmp")).into()
            }
        };
        Ok(Self { dir, run })
    }

    /// The protocol's `dataDir`: the one place where a plane may always write.
    pub fn data(&self) -> PathBuf {
        self.run.join("data")
    }

    /// Makes the run directory, and checks that nobody else made it first.
    pub fn prepare_run(&self) -> Result {
        let remedy = "set LIMPET_AGENT_RUN_DIR to a private directory in RAM";
        let run = self.run.display();
        let found = create_private_dir(&self.run).and_then(|()| fs::symlink_metadata(&self.run));
        let found = found.map_err(|error| format!("cannot make {run}: {error}; {remedy}"))?;
        if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o022 != 0 {
            return Err(format!("{run} is not this user's own directory; remove it, or {remedy}"));
        }
        ["data/subshells", "panes"].iter().try_for_each(|name| create_private_dir(&self.run.join(name)).context(&run))
    }

    /// Held by `run` for as long as the file stays open.
    pub fn lock(&self) -> Result<File> {
        let path = self.run.join("daemon.lock");
        let file = File::options().append(true).create(true).mode(0o600).open(&path).context(path.display())?;
        if rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
            let pid = self.running().map_or(0, |pid| pid.as_raw_nonzero().get());
            return Err(format!("an agent for {} is already running, as process {pid}", self.dir.display()));
        }
        Ok(file)
    }

    /// The process that holds the lock. That process must not ask: closing the file would release its lock.
    pub fn running(&self) -> Option<Pid> {
        let file = File::open(self.run.join("daemon.lock")).ok()?;
        (file.metadata().ok()?.uid() == rustix::process::geteuid().as_raw()).then_some(())?;
        rustix::process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).ok()??.pid
    }

    /// Signals the running agent, and tells whether there is one.
    pub fn signal(&self, signal: Signal) -> bool {
        self.running().is_some_and(|pid| rustix::process::kill_process(pid, signal).is_ok())
    }

    /// A file of the home, or `None` if there is none.
    pub fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.dir.join(name);
        match fs::read(&path) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(format!("cannot read {}: {error}; run as the user who owns it", path.display())),
        }
    }

    /// Replaces a file of the home atomically, unless it already says the same.
    pub fn store(&self, name: &str, content: &dyn ToJson) -> Result {
        let (path, text) = (self.dir.join(name), json(content) + "\n");
        let written = create_private_dir(&self.dir).and_then(|()| write_private(&path, text.as_bytes()));
        written.map_err(|error| format!("cannot write {}: {error}; make it writable, with some room", path.display()))
    }

    pub fn remove(&self, name: &str) -> Result {
        let path = self.dir.join(name);
        match fs::remove_file(&path) {
            Err(error) if path.exists() => Err(format!("cannot remove {}: {error}", path.display())),
            _ => Ok(()),
        }
    }
}

/// The names in a directory, in order.
pub fn names_in(dir: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        insert_sorted(&mut names, entry.file_name().to_string_lossy().into());
    }
    names
}

/// Keeps a short list in order and free of repeats, in far less code than a sort.
pub fn insert_sorted(list: &mut Vec<String>, item: String) {
    if let Err(at) = list.binary_search(&item) {
        list.insert(at, item);
    }
}
