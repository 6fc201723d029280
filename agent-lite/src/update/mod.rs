//! Signed updates that cannot strand a board.
//!
//! The running agent checks and stages the new binary (`prepare`), then becomes its guard (`guard`). The installed
//! file is not touched until the new binary has been accepted by the plane, so a crash or a power cut before then
//! leaves the old version in place.
//!
//! What passes between the two versions is frozen: the new one runs as `run`, with `LIMPET_AGENT_GUARD` set to its
//! parent's pid; it sends that parent SIGUSR1 once accepted, and exits with status 46 when refused with 4406.

mod guard;
pub mod install;
mod prepare;
mod stamp;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

pub use guard::{guard, start_candidate};
use limpet_wire::json::{self, Text};
use limpet_wire::json_struct;
use limpet_wire::release::{PublisherKey, Report};
pub use prepare::command;
use rustix::fs::StatVfsMountFlags;
use rustix::process::{Pid, Signal};
pub use stamp::stamp;

use crate::Result;
use crate::home::{self, FORMAT, Home};

const RECORD: &str = "update.json";
const PUBLISHER: &str = "publisher.json";
const STAGING: &str = "update";
const GUARD_VARIABLE: &str = "LIMPET_AGENT_GUARD";
const REFUSED_STATUS: i32 = 46;
/// A plane of plain protocol 14 need send no command, so this long on one link is acceptance too. It is longer than
/// the ten minutes for which a plane holds a node that it has refused.
const QUIET_MS: u64 = 15 * 60_000;
/// The same, in that protocol's heartbeats of 15 s.
pub const QUIET_BEATS: u32 = (QUIET_MS / 15_000) as u32;

json_struct! {
    /// The last update. It is written before the trial, and again only to say why it failed.
    struct Record<'a> {
        version "version": u32,
        from "from": Text<'a>,
        to "to": Text<'a>,
        reason "reason": Option<Text<'a>>,
    }

    struct Pinned<'a> {
        version "version": u32,
        key "key": Text<'a>,
    }
}

fn record(home: &Home, to: &str, reason: Option<&str>) -> Result {
    let (from, to) = (stamp().version.into(), to.into());
    home.store(RECORD, &Record { version: FORMAT, from, to, reason: reason.map(Text::new) })
}

/// The text that `report` reads.
pub fn stored_record(home: &Home) -> String {
    home.read(RECORD).ok().flatten().unwrap_or_default()
}

/// The outcome follows from which version is running, so no power cut can leave it wrong.
pub fn report(stored: &str) -> Option<Report<'_>> {
    let Record { from, to, reason, .. } = json::parse(stored)?;
    let (outcome, reason) = match stamp().version {
        running if to == running => (if guard_pid().is_some() { "pending" } else { "committed" }, None),
        running if from == running => ("failed", reason.or(Some("the board restarted before it committed".into()))),
        _ => return None,
    };
    Some(Report { from, to, outcome: outcome.into(), reason })
}

/// The key pinned on this board, or else the one pinned when the agent was built.
pub fn publisher(home: &Home) -> Option<PublisherKey> {
    match home.read(PUBLISHER).ok()? {
        Some(text) => PublisherKey::parse(json::parse::<Pinned<'_>>(&text)?.key.as_plain()?),
        None => PublisherKey::parse(option_env!("LIMPET_PUBLISHER_KEY")?),
    }
}

/// `text` is the key's line, or the name of its file.
pub fn parse_publisher(text: &str) -> Result<PublisherKey> {
    let key = PublisherKey::parse(text).or_else(|| PublisherKey::parse(&fs::read_to_string(text).ok()?));
    key.ok_or_else(|| "that is not a publisher key; give the line from `limpet release keygen`, which starts RW".into())
}

pub fn pin_publisher(home: &Home, key: &PublisherKey) -> Result {
    home.store(PUBLISHER, &Pinned { version: FORMAT, key: Text::new(&key.to_string()) })
}

/// Where a new binary waits and is tried: in RAM, unless that is mounted noexec.
fn staging(home: &Home) -> PathBuf {
    (if can_run_from_ram(home) { &home.run } else { &home.dir }).join(STAGING)
}

fn can_run_from_ram(home: &Home) -> bool {
    rustix::fs::statvfs(&home.run).is_ok_and(|disk| !disk.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// The guard, while this process is on trial.
fn guard_pid() -> Option<Pid> {
    let named = Pid::from_raw(home::variable(GUARD_VARIABLE)?.parse().ok()?);
    named.filter(|_| named == rustix::process::getppid())
}

/// Gives back the room that an earlier update took. Call it with the agent's lock held.
pub fn tidy(home: &Home) {
    if guard_pid().is_none() {
        let _ = fs::remove_dir_all(staging(home));
        install::tidy(home);
    }
}

/// The plane has accepted this version: it sent a verified command other than `rekey` and `update`.
pub fn accepted() {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !TOLD.swap(true, Ordering::Relaxed)
        && let Some(guard) = guard_pid()
    {
        let _ = rustix::process::kill_process(guard, Signal::USR1);
    }
}

/// The plane closed the link with 4406. On trial, that ends the process.
pub fn refused() {
    if guard_pid().is_some() {
        std::process::exit(REFUSED_STATUS);
    }
}
