//! Puts a binary on flash so that a power cut leaves the old file or the new.
//!
//! Replacing a file needs room for both, and a keeper that runs the old one pins its space. So where flash is short the
//! agent is stored packed: a shell header and a gzip stream, which unpacks into RAM. Nothing runs from that file, and
//! two of them fit in 2 MB.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{STAGING, can_run_from_ram};
use crate::child::Process;
use crate::home::{self, Home};
use crate::{Context, Result};

pub const CANDIDATE: &str = "limpet-agent";
/// Names the installed file to a process that runs from a copy in RAM.
pub const BINARY_VARIABLE: &str = "LIMPET_AGENT_BINARY";
const UNPACKED: &str = "unpacked";
/// Left over for the file system's own records, and for the agent's settings.
const MARGIN: u64 = 48 << 10;

/// The file that starts this agent.
pub fn installed() -> Option<PathBuf> {
    let running = std::env::current_exe().ok()?;
    // Every command that the agent starts inherits the variable, and may be another copy of the agent.
    let is_copy = [UNPACKED, STAGING].iter().any(|name| folder(&running).ends_with(name));
    let named = home::variable(BINARY_VARIABLE).filter(|_| is_copy);
    Some(named.map_or(running, PathBuf::from)).filter(|path| path.exists())
}

pub fn free_bytes(at: &Path) -> u64 {
    rustix::fs::statvfs(at).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
}

/// Whether this is what `limpet-agent version` prints for `version`.
pub fn names_version(printed: &str, version: &str) -> bool {
    printed.split(' ').nth(1) == Some(version)
}

fn packed(candidate: &Path) -> PathBuf {
    candidate.with_extension("packed")
}

fn draft(binary: &Path) -> PathBuf {
    binary.with_added_extension("new")
}

fn folder(binary: &Path) -> &Path {
    binary.parent().unwrap_or(binary)
}

/// Checks that `candidate` can replace `binary`, and packs it if that is wise.
pub async fn fit(home: &Home, candidate: &Path, binary: &Path) -> Result {
    let size = |path: &Path| path.metadata().map_or(u64::MAX / 4, |found| found.len());
    let (plain, free) = (size(candidate), free_bytes(folder(binary)));
    // A plain file must leave room for the next update, even if keepers still pin this one then.
    let packs = free < 3 * plain && can_run_from_ram(home) && pack(home, candidate).await.is_ok();
    if !packs {
        let _ = fs::remove_file(packed(candidate));
    }
    let needed = if packs { size(&packed(candidate)) } else { plain } + MARGIN;
    if free < needed {
        let (place, free, needed) = (folder(binary).display(), free >> 10, needed >> 10);
        return Err(format!("{place} has {free} KiB free and needs {needed}; make room, and close old terminals"));
    }
    rustix::fs::access(folder(binary), rustix::fs::Access::WRITE_OK).context(folder(binary).display())
}

async fn pack(home: &Home, candidate: &Path) -> io::Result<()> {
    let dir = home.run.join(UNPACKED).to_string_lossy().replace('\'', r"'\''");
    let name = u64::from_le_bytes(limpet_link::random());
    let header = format!(
        r#"#!/bin/sh
# Limpet's agent, packed for small flash (format 1). It unpacks itself into RAM once for each boot.
dir='{dir}'; ram=$dir/{name:x}
[ -x "$ram" ] || (umask 077; mkdir -p "$dir" && tail -n +7 "$0" | gzip -dc >"$ram.$$" && chmod 700 "$ram.$$" &&
    mv "$ram.$$" "$ram") || {{ rm -f "$ram.$$"; exit 1; }}
{BINARY_VARIABLE}=$0 exec "$ram" "$@"
"#
    );
    let mut file = File::create(packed(candidate))?;
    file.write_all(header.as_bytes())?;
    let mut gzip = Process::spawn(Command::new("gzip").arg("-9").stdin(File::open(candidate)?).stdout(file))?;
    if gzip.wait().await == Some(0) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
}

/// Replaces `binary` with the form of `candidate` that `fit` chose, once the copy on flash has been seen to run.
pub fn commit(candidate: &Path, binary: &Path, version: &str) -> Result {
    let draft = draft(binary);
    let write = || {
        let mut source = File::open(packed(candidate)).or_else(|_| File::open(candidate))?;
        let mut file = File::create(&draft)?;
        io::copy(&mut source, &mut file)?;
        file.set_permissions(fs::Permissions::from_mode(0o755))?;
        file.sync_all()?;
        drop(file);
        let printed = Command::new(&draft).arg("version").output()?.stdout;
        if !names_version(&String::from_utf8_lossy(&printed), version) {
            return Err(io::Error::other("the copy does not run"));
        }
        fs::rename(&draft, binary)?;
        File::open(folder(binary))?.sync_all()
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).context(format_args!("cannot write {}", binary.display()))
}

/// Removes a draft that a power cut left, and other versions' unpacked copies.
pub fn tidy(home: &Home) {
    if let Some(draft) = installed().map(|binary| draft(&binary)).filter(|draft| draft.exists()) {
        let _ = fs::remove_file(draft);
    }
    let (dir, running) = (home.run.join(UNPACKED), std::env::current_exe().unwrap_or_default());
    for name in home::names_in(&dir).iter().filter(|name| !name.contains('.') && !running.ends_with(name)) {
        let _ = fs::remove_file(dir.join(name));
    }
}
