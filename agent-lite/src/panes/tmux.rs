//! Panes that run in tmux. A keeper taps each through `pipe-pane`, so keys and output take the usual path.

use std::path::PathBuf;
use std::process::Command;

use limpet_wire::grid::Grid;
use rustix::process::{Pid, PidfdFlags, Signal};
use smol::Async;
use smol::future::{or, pending};

use super::client::Keeper;
use super::launch::Program;
use crate::child::{self, sleep};
use crate::home::Home;
use crate::{Context, Result, sys};

const CALL_LIMIT_S: u64 = 15;
const EXIT_WATCH_MS: u64 = 2000;

pub struct Tmux {
    /// Sockets live in the run directory, so that agents with different homes share no server.
    directory: PathBuf,
    socket: String,
    session: String,
}

pub struct Found {
    pub exit: Option<Option<i32>>,
    pub pid: Option<Pid>,
    pub command: String,
}

/// tmux takes a final semicolon for the end of a command.
fn literal(word: &str) -> String {
    word.strip_suffix(';').map_or_else(|| word.into(), |start| format!("{start}\\;"))
}

/// For an argument in which tmux expands formats.
fn unformatted(text: &str) -> String {
    text.replace('#', "##")
}

impl Tmux {
    pub fn new(home: &Home, socket: String, id: &str) -> Self {
        Self { directory: home.run.clone(), socket, session: id.into() }
    }

    fn target(&self) -> String {
        format!("={}:", self.session)
    }

    /// Runs commands in one call, and returns what they print.
    async fn run(&self, commands: &[&[&str]]) -> Result<String> {
        let mut tmux = Command::new("tmux");
        tmux.env("TMUX_TMPDIR", &self.directory).env_remove("TMUX").current_dir("/");
        tmux.args(["-u", "-f", "/dev/null", "-L", &self.socket]);
        for (index, words) in commands.iter().enumerate() {
            tmux.args((index > 0).then_some(";")).args(words.iter().map(|word| literal(word)));
        }
        let output = child::output(sys::detach(&mut tmux), CALL_LIMIT_S).await.context("cannot run tmux")?;
        if output.succeeded { Ok(output.stdout) } else { Err(format!("tmux: {}", output.stderr)) }
    }

    pub async fn start(&self, program: &Program, keeper: &Keeper) -> Result {
        if self.socket.is_empty() || self.socket.contains('/') || self.socket.starts_with('.') {
            return Err("invalid tmux socket name".into());
        }
        let (cols, rows, target) = (program.grid.cols.to_string(), program.grid.rows.to_string(), self.target());
        let cwd = unformatted(&program.cwd);
        let env: Vec<String> = program.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let mut session = vec!["new-session", "-d", "-s", &self.session, "-c", &cwd, "-x", &cols, "-y", &rows];
        session.extend(["--", "env", "-i"].into_iter().chain(env.iter().chain(&program.argv).map(String::as_str)));
        let socket = keeper.0.to_string_lossy().replace('\'', r"'\''");
        let tap = format!("exec /proc/{}/exe keeper '{socket}' {cols} {rows}", std::process::id());
        // In one call, tmux reads nothing from the program before the pipe is in place.
        self.run(&[
            &session,
            &["set-option", "-w", "-t", &target, "remain-on-exit", "on"],
            &["pipe-pane", "-IO", "-t", &target, &unformatted(&tap).replace('%', "%%")],
        ])
        .await?;
        for _ in 0..1000 {
            if keeper.is_listening() {
                return Ok(());
            }
            sleep(5).await;
        }
        self.kill().await;
        Err("tmux did not start the pane's keeper".into())
    }

    pub async fn resize(&self, grid: Grid) -> Result {
        let (cols, rows) = (grid.cols.to_string(), grid.rows.to_string());
        self.run(&[&["resize-window", "-t", &self.target(), "-x", &cols, "-y", &rows]]).await.map(drop)
    }

    pub async fn kill(&self) {
        let _already_gone = self.run(&[&["kill-session", "-t", &self.target()]]).await;
    }

    pub async fn probe(&self) -> Result<Found> {
        let format = "#{pane_dead}:#{pane_dead_status}:#{pane_dead_signal}:#{pane_pid}:#{pid}:#{pane_current_command}";
        let line = self.run(&[&["list-panes", "-t", &self.target(), "-F", format]]).await?;
        let mut fields = line.lines().next().unwrap_or_default().splitn(6, ':');
        let [dead, status, signal, pid, server] =
            [(); 5].map(|()| fields.next().and_then(|field| field.parse::<i32>().ok()));
        // The terminal may close before tmux has the status.
        let code = status.or(signal.map(|signal| 128 + signal));
        if let (Some(1), None, Some(server)) = (dead, code, server.and_then(Pid::from_raw)) {
            // tmux 3.3 now and then misses the SIGCHLD, and would never collect the status.
            let _server_gone = rustix::process::kill_process(server, Signal::CHILD);
        }
        let pid = pid.and_then(Pid::from_raw);
        let is_gone = pid.is_none_or(|pid| rustix::process::test_kill_process(pid).is_err());
        let exit = (dead == Some(1) && (code.is_some() || is_gone)).then_some(code);
        Ok(Found { exit, pid, command: fields.next().unwrap_or_default().into() })
    }

    /// Waits for the program's end. Two failed probes in a row count as one, with no status.
    pub async fn exit(&self) -> Option<i32> {
        let mut failed_before = false;
        loop {
            let pid = match self.probe().await {
                Ok(Found { exit: Some(code), .. }) if code.is_some() || failed_before => return code,
                Ok(Found { exit: None, pid, .. }) => pid,
                _ if failed_before => return None,
                _ => None,
            };
            failed_before = pid.is_none();
            or(sleep(EXIT_WATCH_MS), death(pid)).await;
        }
    }
}

/// Spares the wait for the next probe, on a kernel that has pidfds.
async fn death(pid: Option<Pid>) {
    match pid.map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).map(Async::new)) {
        Some(Ok(Ok(process))) => drop(process.readable().await),
        Some(Err(rustix::io::Errno::SRCH)) => {}
        _ => pending().await,
    }
    sleep(20).await;
}
