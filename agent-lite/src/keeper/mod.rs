//! The keeper: a process for each pane, which holds its terminal and its screen while agents come and go.
//!
//! While someone watches the pane, the agent borrows the terminal and the keeper sleeps, so a keystroke passes through
//! no extra process.

mod output;
pub mod protocol;
mod repaint;
mod screen;

use std::ffi::OsString;
use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command};

use limpet_wire::grid::Grid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};

pub use self::output::KEPT;
use self::output::Output;
use self::protocol::{Reply, Request, Status};
use crate::{Context, Result, child, sys};

/// Typed bytes that the program has not yet read.
const MAX_UNREAD: usize = 1 << 20;
/// A larger pipe wakes the keeper less often during a flood.
const PIPE_SIZE: usize = 256 * 1024;
/// How often a keeper checks that an agent could still find it.
const ORPHAN_CHECK: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

struct Keeper {
    terminal: OwnedFd,
    /// `None` when tmux runs the program, and `terminal` is the socket of its `pipe-pane`.
    program: Option<Child>,
    at_end: bool,
    exit: Option<Option<i32>>,
    output: Output,
    unread: Vec<u8>,
    loan: Option<Loan>,
    watcher: Option<UnixStream>,
}

struct Loan {
    borrower: UnixStream,
    copy: OwnedFd,
}

/// `keeper SOCKET COLS ROWS [PROGRAM ARG…]`. Standard error closes once the keeper serves, or else says why not.
pub fn main(arguments: &[OsString]) -> Result {
    let [socket, cols, rows, argv @ ..] = arguments else { return Err("only the agent starts a keeper".into()) };
    let number = |text: &OsString| text.to_str().and_then(|text| text.parse().ok()).unwrap_or(0);
    let (socket, grid) = (Path::new(socket), Grid::bounded(number(cols), number(rows)));
    let _ = rustix::thread::set_name(c"limpet-keeper");
    sys::close_inherited();
    let deaths = child::signal_pipe(&[libc::SIGCHLD]).context("cannot watch the program")?;
    let _ = std::fs::remove_file(socket);
    let listener = protocol::by_short_name(socket, UnixListener::bind).context("cannot make the pane's socket")?;
    let (terminal, program) = match argv {
        [] => (rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0).context("no pipe from tmux")?, None),
        [program, arguments @ ..] => {
            let (terminal, far_end) = open_terminal(grid).context("cannot open a pty; is /dev/pts mounted?")?;
            let started = sys::spawn_on_terminal(Command::new(program).args(arguments), far_end);
            (terminal, Some(started.context(format_args!("cannot run {}", program.display()))?))
        }
    };
    rustix::io::ioctl_fionbio(&terminal, true).context("cannot set up the terminal")?;
    let _ = std::env::set_current_dir("/");
    rustix::stdio::dup2_stderr(io::stdout()).context("cannot let go of the agent")?;
    let (output, unread) = (Output::new(grid), Vec::new());
    let mut keeper = Keeper { terminal, program, at_end: false, exit: None, output, unread, loan: None, watcher: None };
    keeper.serve(socket, &listener, &deaths).context("the keeper failed")
}

fn open_terminal(grid: Grid) -> io::Result<(OwnedFd, OwnedFd)> {
    let terminal = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    rustix::pty::unlockpt(&terminal)?;
    let name = rustix::pty::ptsname(&terminal, Vec::new())?;
    let far_end = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    set_size(&terminal, grid)?;
    // So that erasing takes back a whole character. A terminal works without it.
    if let Ok(mut modes) = rustix::termios::tcgetattr(&far_end) {
        modes.input_modes |= InputModes::IUTF8;
        let _ = rustix::termios::tcsetattr(&far_end, OptionalActions::Now, &modes);
    }
    Ok((terminal, far_end))
}

fn set_size(terminal: &OwnedFd, grid: Grid) -> rustix::io::Result<()> {
    rustix::termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: grid.rows, ws_col: grid.cols, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

impl Keeper {
    fn serve(&mut self, socket: &Path, listener: &UnixListener, mut deaths: &UnixStream) -> io::Result<()> {
        loop {
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::IN, self.reads_terminal());
            wanted.set(PollFlags::OUT, !self.unread.is_empty());
            // A hung-up terminal is always ready, so an unwanted one must stay out of the set.
            let idle = || PollFd::new(listener, PollFlags::empty());
            let mut set = [
                PollFd::new(listener, PollFlags::IN),
                PollFd::from_borrowed_fd(deaths.as_fd(), PollFlags::IN),
                if wanted.is_empty() { idle() } else { PollFd::new(&self.terminal, wanted) },
                self.loan.as_ref().map_or_else(idle, |loan| PollFd::new(&loan.borrower, PollFlags::IN)),
            ];
            match poll(&mut set, Some(&ORPHAN_CHECK)) {
                Ok(0) if !socket.exists() => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let [called, died, terminal, nudged] = set.map(|entry| entry.revents());
            if !nudged.is_empty() {
                let returned =
                    self.loan.as_mut().is_some_and(|loan| !matches!(loan.borrower.read(&mut [0; 64]), Ok(1..)));
                self.catch_up();
                self.loan.take_if(|_| returned);
            }
            if terminal.contains(PollFlags::HUP) {
                self.unread.clear();
            }
            if !terminal.is_empty() {
                self.write_unread();
                self.catch_up();
            }
            if !died.is_empty() {
                let _ = deaths.read(&mut [0; 64]);
                self.exit = self.program.as_mut().and_then(|program| program.try_wait().ok()?).map(child::code);
            }
            if !called.is_empty()
                && let Ok((caller, _)) = listener.accept()
                && let Ok(false) = self.answer(caller, socket)
            {
                return Ok(());
            }
            if let Some(code) = self.exit
                && let Some(mut watcher) = self.watcher.take()
            {
                let _ = watcher.write_all(&protocol::encode(&Reply::Exited(code)));
            }
        }
    }

    fn reads_terminal(&self) -> bool {
        self.loan.is_none() && !self.at_end
    }

    /// Reads what waits, from the borrower's copy or else from the terminal.
    fn catch_up(&mut self) {
        if let Some(loan) = &self.loan {
            let enough = self.output.size() + PIPE_SIZE as u64;
            while self.output.size() < enough && matches!(self.output.read_from(loan.copy.as_fd()), Ok(1..)) {}
        }
        let enough = self.output.size() + KEPT as u64;
        while self.reads_terminal() && self.output.size() < enough {
            match self.output.read_from(self.terminal.as_fd()) {
                Ok(1..) => {}
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(0) | Err(_) => self.at_end = true,
            }
        }
        if self.at_end && self.program.is_none() {
            self.exit = Some(None);
        }
    }

    fn write_unread(&mut self) {
        if self.unread.is_empty() {
            return;
        }
        match rustix::io::write(&self.terminal, &self.unread) {
            Ok(written) if written < self.unread.len() => drop(self.unread.drain(..written)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.unread = Vec::new(),
        }
    }

    /// Tells whether to go on.
    fn answer(&mut self, mut caller: UnixStream, socket: &Path) -> io::Result<bool> {
        for direction in [Timeout::Recv, Timeout::Send] {
            let _ = set_socket_timeout(&caller, direction, Some(std::time::Duration::from_secs(5)));
        }
        let mut header = [0; protocol::HEADER];
        caller.read_exact(&mut header)?;
        let mut body = protocol::body(header)?;
        caller.read_exact(&mut body)?;
        let request = postcard::from_bytes(&body).map_err(|_| io::ErrorKind::InvalidData)?;
        self.catch_up();
        let reply = match request {
            Request::Watch => {
                self.watcher = Some(caller);
                return Ok(true);
            }
            Request::Borrow => return self.lend(caller).map(|()| true),
            Request::Type(_) if self.exit.is_some() => Reply::Refused("the pane's program has ended".into()),
            Request::Type(bytes) if self.unread.len() + bytes.len() > MAX_UNREAD => {
                Reply::Refused("the pane's program is not reading its input".into())
            }
            Request::Type(bytes) => {
                self.unread.extend_from_slice(bytes);
                self.write_unread();
                Reply::Done
            }
            Request::Resize(grid) => {
                self.output.screen().resize(grid);
                // Under tmux this is no pty, and the agent resizes the window.
                let _ = set_size(&self.terminal, grid);
                Reply::Done
            }
            Request::Status => Reply::Status(self.status()),
            Request::Replay => Reply::Screen { grid: self.output.screen().grid(), bytes: self.output.replay() },
            Request::Capture(history) => {
                Reply::Screen { grid: self.output.screen().grid(), bytes: self.output.capture(history as usize).into() }
            }
            Request::Read { from, most } => Reply::Log(self.output.slice(from, most as usize)),
            Request::Close => {
                let _ = std::fs::remove_file(socket);
                let _ = caller.write_all(&protocol::encode(&Reply::Done));
                return Ok(false);
            }
        };
        caller.write_all(&protocol::encode(&reply)).map(|()| true)
    }

    fn lend(&mut self, borrower: UnixStream) -> io::Result<()> {
        let (copy, copy_writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let _ = rustix::pipe::fcntl_setpipe_size(&copy, PIPE_SIZE);
        let descriptors = [self.terminal.as_fd(), copy_writer.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let reply = protocol::encode(&Reply::Lent { offset: self.output.size() });
        rustix::net::sendmsg(&borrower, &[IoSlice::new(&reply)], &mut control, SendFlags::NOSIGNAL)?;
        self.loan = Some(Loan { borrower, copy });
        Ok(())
    }

    fn status(&mut self) -> Status {
        let foreground = rustix::termios::tcgetpgrp(&self.terminal).ok().map(|pid| pid.as_raw_nonzero().get());
        let screen = self.output.screen();
        let (grid, cursor, blank, title) = (screen.grid(), screen.cursor(), screen.is_blank(), screen.title().into());
        Status { grid, cursor, blank, title, foreground, exit: self.exit }
    }
}
