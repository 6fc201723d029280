//! A live progress line, and many nodes' results with the identical ones grouped.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write, stderr};
use std::process::ExitCode;
use std::time::Duration;

use limpet_link::printable;
use smol::Timer;

use crate::cli::output::{say, warn};
use crate::fleet::jobs::{Counts, NodeResult, Outcome};

const REDRAW: Duration = Duration::from_millis(200);
/// A group that succeeded names this many of its nodes. One that did not names them all.
const NAMES_SHOWN: usize = 20;

/// The last line of standard error, if that is a terminal. It is erased when dropped.
#[derive(Default)]
pub struct ProgressLine {
    shown: bool,
}

impl ProgressLine {
    pub fn show(&mut self, text: &str) {
        if stderr().is_terminal() {
            let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| usize::from(size.ws_col));
            let text: String = printable(text).chars().take(columns.checked_sub(1).unwrap_or(79)).collect();
            self.shown = stderr().write_all(format!("\r{text}\x1b[K").as_bytes()).is_ok();
        }
    }

    /// Redraws the line for as long as it is awaited.
    pub async fn follow<T>(mut text: impl FnMut() -> String) -> T {
        let mut line = Self::default();
        loop {
            Timer::after(REDRAW).await;
            line.show(&text());
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.shown {
            let _ = stderr().write_all(b"\r\x1b[K");
        }
    }
}

pub fn bar(done: u64, total: u64) -> String {
    let percent = (u128::from(done) * 100).checked_div(total.into()).unwrap_or(0).min(100) as usize;
    format!("[{:20}] {percent:3}%", "#".repeat(percent / 5))
}

/// Such as `3 ok, 1 offline`.
pub fn tally(mut counts: Counts) -> String {
    use Outcome::{Failed, Offline, Ok, Queued, Running, Unknown, Waiting};
    let parts = [Ok, Failed, Unknown, Offline, Queued, Running, Waiting].map(|outcome| (*counts.of(outcome), outcome));
    let parts =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, outcome)| format!("{count} {}", outcome.name()));
    parts.collect::<Vec<_>>().join(", ")
}

/// What went wrong comes last, where it is seen.
pub fn grouped(results: &[NodeResult]) {
    let (mut groups, mut counts) = (BTreeMap::<_, Vec<&str>>::new(), Counts::default());
    for result in results {
        let NodeResult { node, outcome, exit_code, stdout, stderr, truncated, reason, .. } = result;
        groups.entry((*outcome, *exit_code, reason, stdout, stderr, *truncated)).or_default().push(node);
        *counts.of(*outcome) += 1;
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|((outcome, ..), names)| (*outcome, std::cmp::Reverse(names.len()), names[0]));
    for ((outcome, exit_code, reason, stdout, stderr, truncated), names) in groups {
        let shown = if outcome == Outcome::Ok { names.len().min(NAMES_SHOWN) } else { names.len() };
        let more = if shown < names.len() { format!(" and {} more", names.len() - shown) } else { String::new() };
        let why = reason.clone().or(exit_code.filter(|&code| code != 0).map(|code| format!("exit {code}")));
        let why = why.map(|why| format!(" ({why})")).unwrap_or_default();
        let mut lines = vec![printable(&format!(
            "== {} {}{why}: {}{more}",
            names.len(),
            outcome.name(),
            names[..shown].join(", ")
        ))];
        // The margin keeps a board's output from passing for a heading.
        for (margin, text) in [("   ", stdout), ("!  ", stderr)] {
            let safe = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
            lines.extend(text.lines().map(|line| format!("{margin}{}", safe(line))));
        }
        lines.extend(truncated.then(|| "!  (more output was left out)".into()));
        say(lines.join("\n"));
    }
    warn(tally(counts));
}

/// Success only if every node succeeded or is queued.
pub fn status(results: &[NodeResult]) -> ExitCode {
    let good = results.iter().all(|result| matches!(result.outcome, Outcome::Ok | Outcome::Queued));
    if good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
