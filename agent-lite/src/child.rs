//! Child processes, waited for through SIGCHLD so that no thread is needed.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use smol::{Async, Timer, future};

thread_local! {
    static WAITING: RefCell<Vec<(u32, Waker)>> = const { RefCell::new(Vec::new()) };
    static ABANDONED: RefCell<Vec<Child>> = const { RefCell::new(Vec::new()) };
}

/// A socket that becomes readable at each of these signals.
pub fn signal_pipe(signals: &[i32]) -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for &signal in signals {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

/// Call at each SIGCHLD.
pub fn reap() {
    ABANDONED.with_borrow_mut(|children| children.retain_mut(|child| matches!(child.try_wait(), Ok(None))));
    WAITING.take().into_iter().for_each(|(_, waker)| waker.wake());
}

/// The status as a shell reports it.
pub fn code(status: ExitStatus) -> Option<i32> {
    status.code().or(status.signal().map(|signal| 128 + signal))
}

/// This very program, even if its file has since been replaced.
pub fn myself(verb: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("limpet-agent").arg(verb).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// A child that runs on if this is dropped, and leaves no zombie.
pub struct Process(Option<Child>);

/// The agent's end of a child's standard stream.
pub type Pipe = Async<std::fs::File>;

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(|child| Self(Some(child)))
    }

    pub fn id(&self) -> u32 {
        self.0.as_ref().map_or(0, Child::id)
    }

    /// Standard input, output and error, each if it was piped.
    pub fn pipes(&mut self) -> [Option<Pipe>; 3] {
        let Some(child) = &mut self.0 else { return [None, None, None] };
        let (input, output, errors) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let ends: [Option<OwnedFd>; 3] = [input.map(Into::into), output.map(Into::into), errors.map(Into::into)];
        ends.map(|end| Async::new(end?.into()).ok())
    }

    pub async fn wait(&mut self) -> Option<i32> {
        let child = self.0.as_mut()?;
        poll_fn(|context| match child.try_wait() {
            Ok(None) => {
                WAITING.with_borrow_mut(|waiting| {
                    waiting.retain(|(id, _)| *id != child.id());
                    waiting.push((child.id(), context.waker().clone()));
                });
                Poll::Pending
            }
            ended => Poll::Ready(ended.ok().flatten().and_then(code)),
        })
        .await
    }

    /// For a child that leads its own process group.
    pub fn kill_group(&self) {
        if let Some(child) = &self.0 {
            let _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take()
            && matches!(child.try_wait(), Ok(None))
        {
            ABANDONED.with_borrow_mut(|children| children.push(child));
        }
    }
}

/// Reads a pipe to its end, or to `most` bytes.
pub async fn read_text(pipe: Option<Pipe>, most: usize) -> String {
    let (mut bytes, mut length) = (vec![0; most], 0);
    while let Some(pipe) = &pipe
        && let Ok(read @ 1..) = pipe.read_with(|file| Ok(rustix::io::read(file, &mut bytes[length..])?)).await
    {
        length += read;
    }
    String::from_utf8_lossy(&bytes[..length]).trim().into()
}

pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a short command for the first 4 KiB of what it prints. It is killed at the time limit.
pub async fn output(command: &mut Command, limit_s: u64) -> io::Result<Output> {
    let mut process = Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let [_, stdout, stderr] = process.pipes();
    let finish = async {
        let (stdout, stderr) = future::zip(read_text(stdout, 4096), read_text(stderr, 4096)).await;
        Some(Output { succeeded: process.wait().await == Some(0), stdout, stderr })
    };
    let output = limpet_link::timeout(Duration::from_secs(limit_s), finish).await.flatten();
    if let (None, Some(child)) = (&output, &mut process.0) {
        let _ = child.kill();
    }
    output.ok_or(io::ErrorKind::TimedOut.into())
}

pub async fn sleep(ms: u64) {
    Timer::after(Duration::from_millis(ms)).await;
}
