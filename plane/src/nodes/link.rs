//! A node's socket as the rest of the plane sees it: commands in call order, their results, and streams.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::task::AtomicWaker;
use limpet_link::{Mux, Stream, now, printable, timeout};
use limpet_wire::close::Close;
use limpet_wire::command::{Command, UNSUPPORTED};
use limpet_wire::json::{self, FromJson, Json};
use limpet_wire::link::Profile;
use limpet_wire::stream::{Frame, StreamId};
use parking_lot::Mutex;
use smol::channel::{Sender, bounded};

use crate::panes::Tails;
use crate::server::ApiError;
use crate::time::Time;

/// The most commands that may await their results from one node.
const MAX_CALLS: usize = 1024;
/// Base64 adds a third, and the envelope must still fit a frame.
const MAX_COMMAND: usize = limpet_wire::MAX_PLAINTEXT / 4 * 3 - 1024;

pub struct Link {
    pub profile: Profile,
    /// Why the node is held, and the close that ends the hold.
    pub held: Option<Close>,
    pub connected_at: Time,
    /// Names this run of the agent.
    pub(super) instance: Option<u64>,
    pub last_heard_ms: AtomicU64,
    /// WebSocket bytes in both directions.
    pub bytes: AtomicU64,
    pub tails: Tails,
    pub(super) mux: Mux,
    queue: Mutex<Queue>,
    session: AtomicWaker,
}

#[derive(Default)]
struct Queue {
    /// Oldest first; the unsent ones are at the back.
    calls: VecDeque<Call>,
    unsent: usize,
    heartbeat: Option<Option<u32>>,
    stop: Option<Close>,
}

struct Call {
    jti: String,
    /// Taken when it is sent.
    command: Option<String>,
    deadline_ms: u64,
    reply: Reply,
}

enum Reply {
    Caller(Sender<Result<Data, CallError>>),
    /// A refusal resets this stream.
    Stream(StreamId),
}

#[derive(Debug)]
pub enum CallError {
    /// The command was not sent.
    NotSent(&'static str),
    /// The link went, or the deadline passed; the command may have run.
    Lost,
    TimedOut,
    /// The node's own error.
    Refused(String),
    Malformed,
}

/// A result's `data`, as JSON text: `null` where there was none.
pub struct Data(pub String);

impl Data {
    pub fn parse<'a, T: FromJson<'a>>(&'a self) -> Result<T, CallError> {
        json::parse(&self.0).ok_or(CallError::Malformed)
    }
}

impl Link {
    pub(super) fn new(profile: Profile, held: Option<Close>, instance: Option<u64>, mux: Mux) -> Arc<Self> {
        let connected_at = Time::now();
        let (last_heard_ms, bytes, tails) = (connected_at.0.into(), 0.into(), Tails::default());
        let (queue, session) = Default::default();
        Arc::new(Self { profile, held, connected_at, instance, last_heard_ms, bytes, tails, mux, queue, session })
    }

    /// Queues the command at once, so commands leave in the order of these calls; the future only waits for the
    /// result, and may be dropped.
    pub fn call(&self, command: &Command<'_>) -> impl Future<Output = Result<Data, CallError>> + Send + use<> {
        let (sender, receiver) = bounded(1);
        let queued = self.enqueue(command, Reply::Caller(sender));
        let limit = Duration::from_millis(command.deadline_ms());
        async move {
            queued?;
            timeout(limit, receiver.recv()).await.ok_or(CallError::TimedOut)?.map_err(|_| CallError::Lost)?
        }
    }

    /// Opens a stream with the command that `name` makes for its id. The stream can be used at once; if the node
    /// refuses, it is reset with the reason.
    pub fn open_stream<'a>(&self, name: impl Fn(StreamId) -> Command<'a>) -> Result<Stream, CallError> {
        let (_, priority) = name(0).stream().ok_or(CallError::NotSent("that command opens no stream"))?;
        let stream = self.mux.open(priority).map_err(|reset| match reset.is_link_lost() {
            true => CallError::NotSent("the node has just gone offline"),
            false => CallError::NotSent("the node has too many open streams; close some first"),
        })?;
        self.enqueue(&name(stream.id()), Reply::Stream(stream.id()))
            .inspect_err(|_| self.abort(stream.id(), "unsent"))?;
        Ok(stream)
    }

    fn enqueue(&self, command: &Command<'_>, reply: Reply) -> Result<(), CallError> {
        let (text, now_ms) = (Json(command).to_string(), now().boot_ms);
        let mut queue = self.queue.lock();
        if queue.calls.len() >= MAX_CALLS {
            queue.calls.retain(|call| call.command.is_some() || call.deadline_ms > now_ms);
        }
        let refusal = [
            (queue.stop.is_some(), "the node has just gone offline"),
            (self.held.is_some() && !matches!(command, Command::Update { .. }), "the node is held for an update"),
            (command.is_extension() && self.profile == Profile::Plain, "this needs a node enrolled with a join string"),
            (text.len() > MAX_COMMAND, "the command is too long for one frame"),
            (queue.calls.len() >= MAX_CALLS, "the node has too many unanswered commands; try again shortly"),
        ];
        if let Some((_, why)) = refusal.into_iter().find(|(applies, _)| *applies) {
            return Err(CallError::NotSent(why));
        }
        let deadline_ms = now_ms.saturating_add(command.deadline_ms());
        queue.calls.push_back(Call { jti: crate::keys::new_id(), command: Some(text), deadline_ms, reply });
        queue.unsent += 1;
        self.session.wake();
        Ok(())
    }

    /// The `jti` and text of the next command to sign. One whose caller has been told of a timeout is never sent.
    pub(super) fn next_command(&self, now_ms: u64) -> Option<(String, String)> {
        let mut queue = self.queue.lock();
        while queue.unsent > 0 {
            let at = queue.calls.len() - queue.unsent;
            queue.unsent -= 1;
            let call = &mut queue.calls[at];
            if call.deadline_ms > now_ms || matches!(call.reply, Reply::Stream(_)) {
                return Some((call.jti.clone(), call.command.take()?));
            }
            queue.calls.remove(at);
        }
        None
    }

    /// Hands a result to its caller, and tells whether it had one on this connection.
    pub(super) fn settle(&self, jti: json::Text<'_>, outcome: Result<Data, String>) -> bool {
        let mut queue = self.queue.lock();
        let at = queue.calls.iter().position(|call| call.command.is_none() && jti == call.jti.as_str());
        let Some(call) = at.and_then(|at| queue.calls.remove(at)) else { return false };
        if queue.calls.is_empty() {
            queue.calls.shrink_to(4);
        }
        match (call.reply, outcome) {
            (Reply::Caller(caller), outcome) => drop(caller.try_send(outcome.map_err(CallError::Refused))),
            (Reply::Stream(id), Err(reason)) => self.abort(id, &reason),
            (Reply::Stream(_), Ok(_)) => {}
        }
        true
    }

    fn abort(&self, id: StreamId, reason: &str) {
        let _a_reset_is_never_refused = self.mux.receive(Frame::Reset { id, reason });
    }

    pub(super) fn set_heartbeat(&self, seconds: Option<u32>) {
        self.queue.lock().heartbeat = Some(seconds);
        self.session.wake();
    }

    pub(super) fn take_heartbeat(&self) -> Option<Option<u32>> {
        self.queue.lock().heartbeat.take()
    }

    /// Fails every call and stream at once, and has the session send `close`.
    pub(super) fn stop(&self, close: Close) {
        let mut queue = self.queue.lock();
        queue.stop.get_or_insert(close);
        (queue.calls, queue.unsent) = (VecDeque::new(), 0);
        self.mux.close();
        self.tails.end_all();
        self.session.wake();
    }

    pub(super) fn poll_stop(&self, cx: &Context<'_>) -> Poll<Close> {
        self.session.register(cx.waker());
        self.queue.lock().stop.clone().map_or(Poll::Pending, Poll::Ready)
    }

    pub fn is_closed(&self) -> bool {
        self.mux.is_closed()
    }
}

impl std::fmt::Display for CallError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotSent(why) => f.write_str(why),
            Self::Lost => f.write_str("the node's link was lost before it answered; the command may have run"),
            Self::TimedOut => f.write_str("the node did not answer in time; the command may have run"),
            Self::Refused(error) if error == UNSUPPORTED => {
                f.write_str("unsupported: update this node's agent by hand")
            }
            Self::Refused(error) => f.write_str(&printable(&error.chars().take(1024).collect::<String>())),
            Self::Malformed => f.write_str("the node's answer was malformed"),
        }
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        let (status, code) = match error {
            CallError::NotSent(_) => (StatusCode::CONFLICT, "NOT_SENT"),
            CallError::Lost => (StatusCode::CONFLICT, "NODE_OFFLINE"),
            CallError::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "NODE_TIMEOUT"),
            CallError::Refused(_) => (StatusCode::CONFLICT, "NODE_REFUSED"),
            CallError::Malformed => (StatusCode::BAD_GATEWAY, "NODE_ANSWER_MALFORMED"),
        };
        Self::new(status, code, error.to_string())
    }
}
