//! The command that a board runs by itself unless a fresh link succeeds in time.
//!
//! Each undo is a file, and a timer process that outlives the agent. Whoever removes the file decides: the timer, which
//! then runs the command, or the agent, which thereby cancels it. After a reboot the agent starts the timer afresh.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use limpet_wire::command::Undo;
use limpet_wire::json::{self, Object};
use limpet_wire::json_struct;
use limpet_wire::link::Uuid;
use rustix::fs::FlockOperation;

use crate::agent::{Agent, spawn};
use crate::child::{self, Process};
use crate::home::{self, FORMAT, Home};
use crate::{Context, Result, log, programs, strings, sys};

/// A network change often takes hold just after its command returns, and the link must prove itself after that.
pub const SETTLE_MS: u64 = 2000;
const PREFIX: &str = "undo-";
const MAX_ARMED: usize = 16;

json_struct! {
    struct Stored<'a> {
        version "version": u32,
        undo "undo": Undo<'a>,
    }
}

/// The file of each undo that is waiting.
pub fn armed(home: &Home) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for dir in [&home.dir, &home.run] {
        let names = home::names_in(dir).into_iter().filter(|name| name.starts_with(PREFIX) && name.ends_with(".json"));
        files.extend(names.map(|name| dir.join(name)));
    }
    files
}

pub fn arm(home: &Home, undo: Undo<'_>) -> Result<PathBuf> {
    let program = undo.argv.iter().next().unwrap_or_default().to_string();
    if !program.contains('/') && programs::on_path(&program).is_none() {
        return Err(format!("the undo command \"{program}\" was not found, so nothing was run"));
    }
    if armed(home).len() >= MAX_ARMED {
        return Err(format!("{MAX_ARMED} undo commands are already waiting, so nothing was run"));
    }
    let name = format!("{PREFIX}{}.json", Uuid(limpet_link::random()));
    let content = crate::json(&Object(&[("version", &FORMAT), ("undo", &undo)]));
    // On flash it also survives a reboot.
    let mut places = [&home.dir, &home.run].into_iter().map(|dir| dir.join(&name));
    let file = places.find(|file| limpet_link::files::write_private(file, content.as_bytes()).is_ok());
    let file = file.ok_or("there is no room to store the undo command, so nothing was run")?;
    start_timer(&file).inspect_err(|_| cancel(&file))?;
    Ok(file)
}

pub fn cancel(file: &Path) {
    if fs::remove_file(file).is_ok() {
        sync_removal(file);
        log::info("cancelled an undo command");
    }
}

fn sync_removal(file: &Path) {
    let _ = file.parent().map(|dir| File::open(dir).and_then(|dir| dir.sync_all()));
}

/// Starts the timers that a reboot ended, and goes on waiting for commands that an earlier run of the agent started.
pub fn resume(agent: &'static Agent) {
    for file in armed(&agent.home) {
        start_timer(&file).unwrap_or_else(|error| log::warn(&error));
        let Ok(pid) = fs::read_to_string(pid_file(agent, &file)) else { continue };
        agent.undos_in_flight.borrow_mut().push(file.clone());
        spawn(async move {
            while fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z ")) {
                child::sleep(250).await;
            }
            prove_link(agent, &file, SETTLE_MS).await;
        });
    }
}

/// No link cancels the undo while its command runs, even after a restart of the agent.
pub fn hold(agent: &Agent, file: &Path, pid: u32) {
    agent.undos_in_flight.borrow_mut().push(file.into());
    let _a_full_ram_disk = fs::write(pid_file(agent, file), pid.to_string());
}

/// Call once the command has ended. The next link cancels the undo.
pub async fn prove_link(agent: &Agent, file: &Path, settle_ms: u64) {
    child::sleep(settle_ms).await;
    agent.undos_in_flight.borrow_mut().retain(|other| other != file);
    let _ = fs::remove_file(pid_file(agent, file));
    agent.relink("proving the link");
}

fn pid_file(agent: &Agent, file: &Path) -> PathBuf {
    agent.home.run.join(file.file_name().unwrap_or_default()).with_extension("pid")
}

fn start_timer(file: &Path) -> Result {
    let mut timer = child::myself("undo-timer");
    timer.arg(file).current_dir(programs::user_home());
    Process::spawn(sys::detach(&mut timer)).map(drop).context("cannot start the undo timer")
}

/// `undo-timer FILE`.
pub fn main(path: &Path) -> Result {
    let _ = rustix::thread::set_name(c"limpet-undo");
    sys::close_inherited();
    let file = File::open(path).context(path.display())?;
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).context("a timer is already running")?;
    let text = std::io::read_to_string(&file).context(path.display())?;
    let stored = json::parse(&text).filter(|stored: &Stored<'_>| stored.version == FORMAT);
    let undo = stored.ok_or("the undo file is damaged")?.undo;
    let deadline_ms = limpet_link::now().boot_ms.saturating_add(undo.after_ms.0);
    while let left @ 1.. = deadline_ms.saturating_sub(limpet_link::now().boot_ms)
        && path.exists()
    {
        std::thread::sleep(Duration::from_millis(left.min(1000)));
    }
    let argv = strings(undo.argv);
    let (Ok(()), [program, arguments @ ..]) = (fs::remove_file(path), &argv[..]) else { return Ok(()) };
    // An undo that reboots must not be found again.
    sync_removal(path);
    log::start(&Home::locate()?);
    log::warn(&format!("no fresh link in time: running the undo command {program}"));
    let error = format!("cannot run {program}: {}", Command::new(program).args(arguments).exec());
    log::warn(&error);
    Err(error)
}
