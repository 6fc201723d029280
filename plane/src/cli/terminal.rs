//! The operator's own terminal, borrowed for an attach and always handed back.

use std::cell::Cell;
use std::io::{self, IsTerminal, Stdin, stdin, stdout};

use limpet_link::Watched;
use limpet_link::pump::with_buffer;
use limpet_wire::grid::Grid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Undoes what a full-screen program may have left on: the alternate screen, a scroll region, colours, a line-drawing
/// set, a hidden cursor, cursor and keypad modes, bracketed paste, and focus and mouse reports.
const RESET_MODES: &str = "\x1b[?1047l\x1b7\x1b[r\x1b8\x1b[m\x1b(B\x1b[?25h\x1b[?7h\x1b[?1l\x1b>\x1b[?2004l\x1b[?1004l\
                           \x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l";

pub struct Terminal {
    saved: Option<Termios>,
    /// `None` for a file, which is always ready. Its flags are left alone, since the parent shell shares them.
    input: Option<Watched<Stdin>>,
    shows_screen: Cell<bool>,
}

impl Terminal {
    pub fn size() -> Option<Grid> {
        let size = tcgetwinsize(stdout()).or_else(|_| tcgetwinsize(stdin())).ok()?;
        Some(Grid { cols: size.ws_col, rows: size.ws_row })
    }

    pub fn raw() -> io::Result<Self> {
        let saved = tcgetattr(stdin()).ok();
        if let Some(mut raw) = saved.clone() {
            raw.make_raw();
            tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(Self { saved, input: Watched::new(stdin()).ok(), shows_screen: Cell::new(false) })
    }

    pub fn is_interactive(&self) -> bool {
        self.saved.is_some()
    }

    /// The next keys. Empty at the end of input.
    pub async fn keys(&self) -> Vec<u8> {
        loop {
            if let Some(input) = &self.input {
                input.readable().await;
            }
            let read = with_buffer(|buffer| {
                let result = rustix::io::read(stdin(), &mut *buffer);
                match &self.input {
                    Some(input) if result == Ok(buffer.len()) => input.recheck(),
                    Some(input) => input.did_read(result, buffer.len()),
                    None => {}
                }
                result.map(|length| buffer[..length].to_vec())
            });
            match read {
                Err(Errno::INTR | Errno::AGAIN) => {}
                keys => return keys.unwrap_or_default(),
            }
        }
    }

    pub fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        let out = rustix::stdio::stdout();
        while !bytes.is_empty() {
            match rustix::io::write(out, bytes) {
                Ok(length) => bytes = &bytes[length..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&out, PollFlags::OUT)], None)),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Makes way for a replay. The first one scrolls the operator's own lines into the scrollback rather than erase them.
    pub fn clear(&self) -> io::Result<()> {
        if !stdout().is_terminal() {
            return Ok(());
        }
        let first = !self.shows_screen.replace(true);
        let rows = Self::size().filter(|_| first).map_or(0, |size| size.rows.saturating_sub(1));
        self.write(format!("{RESET_MODES}{}\x1b[H\x1b[J", "\n".repeat(rows.into())).as_bytes())
    }

    /// A line from Limpet itself, over the bottom row. The next replay removes it.
    pub fn status(&self, text: &str) {
        let line = match self.shows_screen.get() {
            true => format!("\x1b7\x1b[999;1H\x1b[0;7m\x1b[K limpet: {text} \x1b[m\x1b8"),
            false => format!("limpet: {text}\r\n"),
        };
        let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.shows_screen.get() {
            let _ = self.write(RESET_MODES.as_bytes());
        }
        if let Some(saved) = &self.saved {
            let _ = tcsetattr(stdin(), OptionalActions::Now, saved);
        }
    }
}
