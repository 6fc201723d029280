//! Questions at the terminal. From a pipe, each answer is one line, and nothing is asked.

use std::io::{IsTerminal, Write, stderr, stdin};

use anyhow::{Result, ensure};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};

const INTERRUPT: u8 = 3;

pub fn line(label: &str) -> Result<String> {
    if stdin().is_terminal() {
        write!(stderr(), "{label}: ")?;
    }
    let mut answer = String::new();
    ensure!(stdin().read_line(&mut answer)? > 0, "standard input ended before the {}", label.to_lowercase());
    Ok(answer.trim_end_matches(['\r', '\n']).to_owned())
}

/// Like [`line`], with no echo.
pub fn secret(label: &str) -> Result<String> {
    let Ok(usual) = tcgetattr(stdin()) else { return line(label) };
    let mut quiet = usual.clone();
    // Ctrl-C would kill the process with echo still off. As the end of a line, it is seen below.
    quiet.local_modes -= LocalModes::ECHO | LocalModes::ISIG;
    quiet.special_codes[SpecialCodeIndex::VEOL] = INTERRUPT;
    tcsetattr(stdin(), OptionalActions::Now, &quiet)?;
    let _ = write!(stderr(), "{label}: ");
    let mut typed = vec![0; 4096];
    let read = rustix::io::read(stdin(), &mut typed[..]);
    tcsetattr(stdin(), OptionalActions::Now, &usual)?;
    writeln!(stderr())?;
    let answer = str::from_utf8(&typed[..read?])?.strip_suffix('\n');
    answer.map(Into::into).ok_or_else(|| anyhow::anyhow!("cancelled"))
}
