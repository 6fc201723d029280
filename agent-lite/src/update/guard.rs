//! The old binary, standing guard over the new one's trial. It keeps the service's pid, so the init system sees one
//! unbroken run.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use limpet_wire::link::Profile;
use rustix::process::{Pid, Signal};

use super::install::{self, BINARY_VARIABLE, CANDIDATE};
use super::{GUARD_VARIABLE, QUIET_MS, REFUSED_STATUS, record, staging};
use crate::home::{self, Home};
use crate::{Context, Result, child, log};

const TRIAL_MS: u64 = 5 * 60_000;
const STARTS: u32 = 3;
/// A version that falls over at its first commands must not commit.
const SETTLE_MS: u64 = 2000;
const STOP_MS: u64 = 5000;

/// Becomes the guard, which closes every descriptor and frees the agent's memory. It returns only if that fails.
pub fn hand_over(version: &str, profile: Profile) -> Result {
    let usual_ms = if profile == Profile::Plain { QUIET_MS + TRIAL_MS } else { TRIAL_MS };
    let asked_s = home::variable("LIMPET_AGENT_TRIAL_SECONDS").and_then(|text| text.trim().parse::<u32>().ok());
    let trial_ms = asked_s.map_or(usual_ms, |seconds| u64::from(seconds) * 1000);
    let binary = install::installed().ok_or("the agent's own file is gone")?;
    let mut guard = child::myself("update-guard");
    guard.args([version, &trial_ms.to_string()]).arg(binary).stderr(Stdio::inherit());
    Err(guard.exec()).context("cannot start the update's guard")
}

/// Tries the staged binary, commits it or not, and becomes whichever version is then installed.
pub fn guard(version: &str, trial_ms: u64, binary: &Path) -> Result {
    let home = &Home::locate()?;
    log::start(home);
    let candidate = staging(home).join(CANDIDATE);
    log::info(&format!("update to {version}: on trial"));
    let (accepted, stopping) = (flag(&[Signal::USR1])?, flag(&[Signal::TERM, Signal::INT])?);
    // The agent reloads its settings at SIGHUP, which must not end its guard.
    flag(&[Signal::HUP])?;

    let mut trial = Trial { candidate: &candidate, binary, running: None };
    let outcome = trial.await_verdict(trial_ms, &accepted, &stopping).and_then(|()| {
        log::info(&format!("update to {version}: accepted, committing"));
        install::commit(&candidate, binary, version)
    });
    trial.stop();
    let _ = fs::remove_dir_all(staging(home));
    match outcome {
        Ok(()) => log::info(&format!("update to {version}: committed")),
        Err(reason) => {
            log::warn(&format!("update to {version}: rolled back: {reason}"));
            let _ = record(home, version, Some(&reason));
        }
    }
    if stopping.load(Ordering::Relaxed) {
        return Ok(());
    }
    Err(Command::new(binary).arg("run").env_remove(BINARY_VARIABLE).exec()).context(binary.display())
}

/// Becomes the candidate, having tied its life to the guard's. If the guard is killed, the init system restarts the
/// old version, and must not find the new one in its place.
pub fn start_candidate(candidate: &str) -> Result {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow the guard")?;
    Err(Command::new(candidate).arg("run").exec()).context(candidate)
}

struct Trial<'a> {
    candidate: &'a Path,
    binary: &'a Path,
    running: Option<Child>,
}

impl Trial<'_> {
    /// `Ok` once the plane has accepted the candidate.
    fn await_verdict(&mut self, trial_ms: u64, accepted: &AtomicBool, stopping: &AtomicBool) -> Result {
        let deadline = limpet_link::now().boot_ms + trial_ms;
        let mut last = None;
        for _ in 0..STARTS {
            let mut command = child::myself("update-try");
            command.arg(self.candidate).env(GUARD_VARIABLE, std::process::id().to_string()).stderr(Stdio::inherit());
            command.env(BINARY_VARIABLE, self.binary);
            let running = self.running.insert(command.spawn().context("cannot start the new version")?);
            let is_called = || accepted.load(Ordering::Relaxed) || stopping.load(Ordering::Relaxed);
            wait_until(deadline, || has_ended(running) || is_called());
            if accepted.load(Ordering::Relaxed) {
                wait_until(limpet_link::now().boot_ms + SETTLE_MS, || has_ended(running));
            }
            match running.try_wait().ok().flatten() {
                Some(status) if status.code() == Some(REFUSED_STATUS) => {
                    return Err("the plane refused the new version (4406)".into());
                }
                Some(status) => last = child::code(status),
                None if stopping.load(Ordering::Relaxed) => return Err("the service was stopped".into()),
                None if accepted.load(Ordering::Relaxed) => return Ok(()),
                None => return Err(format!("the new version was not accepted within {} s", trial_ms / 1000)),
            }
            accepted.store(false, Ordering::Relaxed);
        }
        Err(format!("the new version exited {STARTS} times, last with status {}", last.unwrap_or(-1)))
    }

    fn stop(self) {
        let Some(mut running) = self.running else { return };
        if !has_ended(&mut running) {
            let _ = rustix::process::kill_process(Pid::from_child(&running), Signal::TERM);
            wait_until(limpet_link::now().boot_ms + STOP_MS, || has_ended(&mut running));
        }
        let _ = running.kill().and_then(|()| running.wait());
    }
}

fn has_ended(child: &mut Child) -> bool {
    !matches!(child.try_wait(), Ok(None))
}

fn wait_until(deadline_ms: u64, mut done: impl FnMut() -> bool) {
    while !done() && limpet_link::now().boot_ms < deadline_ms {
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn flag(signals: &[Signal]) -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in signals {
        signal_hook::flag::register(signal.as_raw(), flag.clone()).context("cannot watch for signals")?;
    }
    Ok(flag)
}
