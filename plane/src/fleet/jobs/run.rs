//! One command on one node.

use std::time::Duration;

use limpet_link::{Reset, Stream};
use limpet_wire::command::{Command, Undo};
use limpet_wire::json::{List, Positive, Text};
use limpet_wire::stream::{CANCELLED, Lane, Note};
use smol::Timer;
use smol::future::{or, pending};

use super::{JobView, NodeResult, Outcome, Target, Task};
use crate::nodes::{CallError, Link, Node};
use crate::people::{Access, Caller};
use crate::plane::Plane;

/// The output that a job keeps is shared out among its nodes, within these limits for each of the two streams.
const JOB_OUTPUT: usize = 32 << 20;
const LEAST_OUTPUT: usize = 8 << 10;
const MOST_OUTPUT: usize = 1 << 20;
/// How long after its timeout a board may take to report it.
const TIMEOUT_GRACE: Duration = Duration::from_secs(15);

/// Settles the target, or gives it back if the link went before the command could be sent.
pub async fn run(plane: &'static Plane, mut target: Target, node: &Node, link: &Link) -> Option<Target> {
    let job = target.job.clone();
    let JobView { task, owner, total, .. } = job.view();
    // Days may have passed since the job was allowed.
    let owner = Caller::named(plane, &owner, None);
    if owner.access(plane, node) < Access::Edit {
        target.give_up(plane, Outcome::Failed, "not run: the job's owner may no longer use this node");
        return None;
    }
    if target.mark(plane, Outcome::Running).is_err() || plane.fleet.jobs.sync(&plane.store).await.is_err() {
        target.give_up(plane, Outcome::Failed, "not run: the plane cannot write to its store");
        return None;
    }
    if job.view.lock().cancelled {
        target.give_up(plane, Outcome::Failed, "not run: the job was cancelled");
        return None;
    }
    let stream = match open(link, &task) {
        Ok(stream) => stream,
        Err(_) if link.is_closed() => return Some(target),
        Err(error) => {
            target.give_up(plane, Outcome::Failed, format!("not run: {error}"));
            return None;
        }
    };
    stream.end();

    let mut output =
        Output { room: (JOB_OUTPUT / total as usize).clamp(LEAST_OUTPUT, MOST_OUTPUT), ..Output::default() };
    let overdue = async {
        let Some(timeout) = task.timeout else { return pending().await };
        Timer::after(Duration::from_secs_f64(timeout) + TIMEOUT_GRACE).await;
        "the node did not answer by the timeout"
    };
    let cancelled = async {
        job.until(|view| view.cancelled).await;
        "the job was cancelled while it ran"
    };
    let revoked = async {
        owner.lost(plane, || owner.access(plane, node) >= Access::Edit).await;
        "the job's owner lost access to this node while it ran"
    };
    let ending =
        or(async { Ok(output.collect(&stream).await) }, async { Err(or(overdue, or(cancelled, revoked)).await) });
    let row = target.row.clone();
    let mut row = match ending.await {
        Ok(Ok(Note::Exit(Some(code)))) => {
            NodeResult { outcome: if code == 0 { Outcome::Ok } else { Outcome::Failed }, exit_code: Some(code), ..row }
        }
        Ok(Ok(Note::Detached)) => row.because(Outcome::Ok, "detached"),
        Ok(Ok(Note::TimedOut)) => row.because(Outcome::Failed, super::model::TIMED_OUT),
        Ok(Ok(_)) => row.because(Outcome::Unknown, "the node gave no exit status"),
        Ok(Err(reset)) if reset.is_link_lost() || reset.0 == CANCELLED => {
            row.because(Outcome::Unknown, "the link was lost while it ran")
        }
        Ok(Err(refusal)) => row.because(Outcome::Failed, refusal.0),
        Err(reason) => row.because(Outcome::Unknown, reason),
    };
    [row.stdout, row.stderr] = output.kept.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    row.truncated = output.truncated;
    target.settle(plane, row);
    None
}

fn open(link: &Link, task: &Task) -> Result<Stream, CallError> {
    fn texts(strings: &[String]) -> Vec<Text<'_>> {
        strings.iter().map(|string| Text::new(string)).collect()
    }
    let ms = |seconds: f64| Positive((seconds * 1000.0).ceil() as u64);
    let (argv, undo) = (texts(&task.argv), task.undo.as_ref().map(|undo| (texts(&undo.argv), ms(undo.after))));
    link.open_stream(|stream| Command::OpenExec {
        stream,
        argv: List::Of(&argv),
        timeout_ms: task.timeout.map(ms),
        detach: task.detach.then_some(true),
        undo: undo.as_ref().map(|(argv, after_ms)| Undo { argv: List::Of(argv), after_ms: *after_ms }),
    })
}

#[derive(Default)]
struct Output {
    room: usize,
    /// Standard output, then standard error.
    kept: [Vec<u8>; 2],
    truncated: bool,
}

impl Output {
    /// Reads up to the note that says how the command ended.
    async fn collect(&mut self, stream: &Stream) -> Result<Note, Reset> {
        while let Some(chunk) = stream.recv().await? {
            if let Some(last) = chunk.note() {
                return Ok(last);
            }
            let kept = &mut self.kept[usize::from(chunk.lane == Lane::Stderr)];
            let length = chunk.bytes.len().min(self.room - kept.len());
            kept.extend_from_slice(&chunk.bytes[..length]);
            self.truncated |= length < chunk.bytes.len();
        }
        Ok(Note::Exit(None))
    }
}
