//! `open_exec`: one command, with its standard streams and its exit status.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use limpet_link::{Stream, pump};
use limpet_wire::command::Undo;
use limpet_wire::stream::{Lane, Note};
use smol::future::{self, or, pending, zip};

use crate::agent::{Agent, spawn};
use crate::child::{Pipe, Process, sleep};
use crate::{Result, programs, sys, undo};

/// How long output is awaited from what an ended command has left running, where the wait cannot be open.
const LINGER_MS: u64 = 1000;

struct Exec {
    stream: Stream,
    timeout_ms: Option<u64>,
    detach: bool,
    /// The undo's file, and how long to let the command settle.
    undo: Option<(PathBuf, u64)>,
}

pub fn start(
    agent: &'static Agent,
    argv: &[String],
    timeout_ms: Option<u64>,
    detach: bool,
    undo: Option<Undo<'_>>,
    stream: Stream,
) -> Result {
    let [program, arguments @ ..] = argv else { return Err("there is no command to run".into()) };
    let mut command = Command::new(program);
    let standard = if detach { Stdio::null } else { Stdio::piped };
    command.args(arguments).stdin(standard()).stdout(standard()).stderr(standard());
    command.current_dir(
        Some(programs::user_home()).filter(|dir| std::path::Path::new(dir).is_dir()).unwrap_or("/".into()),
    );
    if detach || undo.is_some() {
        sys::detach(&mut command);
    } else {
        command.process_group(0);
    }
    command.env_remove("LIMPET_AGENT_SUPERVISOR");
    let undo = match undo {
        Some(undo) => Some((undo::arm(&agent.home, undo)?, undo::SETTLE_MS.min(undo.after_ms.0 / 4))),
        None => None,
    };
    match Process::spawn(&mut command) {
        Ok(process) => {
            undo.iter().for_each(|(file, _)| undo::hold(agent, file, process.id()));
            spawn(Exec { stream, timeout_ms, detach, undo }.serve(agent, process));
        }
        Err(error) => {
            undo.inspect(|(file, _)| undo::cancel(file));
            let (code, cause) = match error.kind() {
                ErrorKind::NotFound => (127, "command not found".into()),
                _ => (126, error.to_string()),
            };
            let line = format!("limpet-agent: {program}: {cause}\n");
            spawn(async move {
                let _ = stream.send(Lane::Stderr, line.as_bytes()).await;
                finish(&stream, Note::Exit(Some(code))).await;
            });
        }
    }
    Ok(())
}

pub async fn finish(stream: &Stream, last: Note) {
    let _ = stream.note(&last).await;
    stream.end();
}

impl Exec {
    async fn serve(self, agent: &'static Agent, mut process: Process) {
        if self.detach {
            finish(&self.stream, Note::Detached).await;
        }
        let last = self.watch(&mut process).await;
        if !matches!(last, Some(Note::Exit(_))) {
            process.kill_group();
        }
        let tell = async {
            if let Some(last) = last.filter(|_| !self.detach) {
                finish(&self.stream, last).await;
            }
        };
        let prove_link = async {
            if let Some((file, settle_ms)) = &self.undo {
                undo::prove_link(agent, file, *settle_ms).await;
            }
        };
        zip(tell, prove_link).await;
    }

    /// Carries the standard streams until the command is over. `None` if the operator has left first.
    async fn watch(&self, process: &mut Process) -> Option<Note> {
        let [stdin, stdout, stderr] = process.pipes();
        let stream = &self.stream;
        let (drained, all_drained) = smol::channel::bounded::<()>(1);
        let carry = async {
            let input = async {
                // A command may close its input early, and still has its say.
                if let Some(stdin) = stdin {
                    let _ = pump::receive_into(stream, &stdin).await;
                }
            };
            let output = async {
                zip(self.relay(stdout, Lane::Data), self.relay(stderr, Lane::Stderr)).await;
                drop(drained);
            };
            zip(input, output).await;
            pending().await
        };
        let end = async {
            let code = process.wait().await;
            let linger = async { if self.undo.is_some() { sleep(LINGER_MS).await } else { pending().await } };
            or(async { all_drained.recv().await.unwrap_or(()) }, linger).await;
            Some(Note::Exit(code))
        };
        let timeout = async {
            let Some(limit_ms) = self.timeout_ms else { return pending().await };
            sleep(limit_ms).await;
            Some(Note::TimedOut)
        };
        let left = async {
            if self.detach || self.undo.is_some() {
                pending::<()>().await;
            }
            stream.aborted().await;
            None
        };
        or(or(left, carry), or(end, timeout)).await
    }

    async fn relay(&self, pipe: Option<Pipe>, lane: Lane) {
        let Some(pipe) = pipe else { return };
        if pump::send_from(&pipe, &self.stream, lane).await.is_err() && self.undo.is_some() {
            // The command must finish its change with nobody listening.
            while let Ok(1..) =
                pipe.read_with(|pipe| Ok(pump::with_buffer(|spare| rustix::io::read(pipe, spare))?)).await
            {
                future::yield_now().await;
            }
        }
    }
}
