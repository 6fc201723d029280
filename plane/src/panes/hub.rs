//! The viewers of one pane: one source of output, fanned out.
//!
//! The source runs at the pace of the fastest viewer. One that falls far behind is skipped until it has caught up, and
//! then gets the screen afresh, so a stalled viewer costs neither memory nor anyone else's latency.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use limpet_link::socket::{Bytes, Message};
use limpet_wire::grid::{self, Grid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol::future::poll_fn;

use crate::people::Recorder;

pub const MAX_VIEWERS: usize = 32;
/// The source waits while every viewer has this much queued, and viewers wait while this much input is.
const PACE: usize = 32 * 1024;
/// A viewer with this much queued is skipped.
const LAG: usize = 1 << 20;
/// A viewer with this much queued, replays and notices included, is dropped.
const LIMIT: usize = 4 << 20;

/// What the plane tells a viewer, as text messages.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Notice {
    /// Reset the terminal; the screen follows.
    Replay,
    Grid(Grid),
    Presence {
        viewers: Vec<Present>,
    },
    State {
        state: super::PaneState,
        can_type: bool,
    },
    Exit {
        exit_code: Option<i32>,
    },
    Error {
        message: String,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Present {
    name: String,
    can_type: bool,
}

/// What the hub asks of its source.
pub enum Request {
    Fit(Grid),
    Replay,
    Keys(Vec<u8>),
}

#[derive(Default)]
pub struct Hub(Mutex<State>);

#[derive(Default)]
struct State {
    viewers: Vec<Viewer>,
    next_id: u64,
    /// The last grid asked for, and the last that the pane confirmed.
    fitted: Option<Grid>,
    confirmed: Option<Grid>,
    keys: Vec<u8>,
    unreachable: bool,
    finished: bool,
    source: Option<Waker>,
    recorder: Option<Recorder>,
}

struct Viewer {
    id: u64,
    name: String,
    wants: grid::Viewer,
    phase: Phase,
    queue: VecDeque<Message>,
    queued: usize,
    task: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Needs the screen, once its queue is short.
    Waiting,
    Requested,
    Replaying,
    Live,
    Dropped,
}

impl Viewer {
    fn push(&mut self, message: Message) {
        if self.queued > LIMIT {
            (self.phase, self.queue) = (Phase::Dropped, VecDeque::new());
        } else {
            self.queued += message.len() + 64;
            self.queue.push_back(message);
        }
        wake(&mut self.task);
    }

    fn tell(&mut self, notice: &Notice) {
        self.push(Message::text(serde_json::to_string(notice).unwrap_or_default()));
    }

    fn tell_state(&mut self, unreachable: bool) {
        let state = if unreachable { super::PaneState::Unreachable } else { super::PaneState::Running };
        self.tell(&Notice::State { state, can_type: self.wants.can_type });
    }
}

fn wake(task: &mut Option<Waker>) {
    if let Some(task) = task.take() {
        task.wake();
    }
}

impl State {
    fn viewer(&mut self, id: u64) -> Option<&mut Viewer> {
        self.viewers.iter_mut().find(|viewer| viewer.id == id)
    }

    fn in_phase(&mut self, phase: Phase) -> impl Iterator<Item = &mut Viewer> {
        self.viewers.iter_mut().filter(move |viewer| viewer.phase == phase)
    }

    fn tell_all(&mut self, notice: &Notice) {
        self.viewers.iter_mut().for_each(|viewer| viewer.tell(notice));
    }

    fn tell_presence(&mut self) {
        let present = |viewer: &Viewer| Present { name: viewer.name.clone(), can_type: viewer.wants.can_type };
        self.tell_all(&Notice::Presence { viewers: self.viewers.iter().map(present).collect() });
    }

    fn next_request(&mut self) -> Option<Request> {
        let wanted = grid::shared(self.viewers.iter().map(|viewer| viewer.wants));
        if let Some(grid) = wanted.filter(|_| wanted != self.fitted) {
            self.fitted = wanted;
            return Some(Request::Fit(grid));
        }
        if self.viewers.iter().any(|viewer| matches!(viewer.phase, Phase::Requested | Phase::Replaying)) {
            // Keys wait for the first screen, or their output could scroll by before anyone is watching.
            self.in_phase(Phase::Live).next()?;
        } else {
            let ready = self.in_phase(Phase::Waiting).filter(|viewer| viewer.queued < PACE);
            if ready.map(|viewer| viewer.phase = Phase::Requested).count() > 0 {
                return Some(Request::Replay);
            }
        }
        if self.keys.len() >= PACE {
            self.viewers.iter_mut().for_each(|viewer| wake(&mut viewer.task));
        }
        (!self.keys.is_empty()).then(|| Request::Keys(std::mem::take(&mut self.keys)))
    }
}

/// The viewers' side.
impl Hub {
    pub fn join(&self, name: String, wants: grid::Viewer) -> u64 {
        let mut state = self.0.lock();
        state.next_id += 1;
        let (id, queue) = (state.next_id, VecDeque::new());
        let mut viewer = Viewer { id, name, wants, phase: Phase::Waiting, queue, queued: 0, task: None };
        viewer.tell_state(state.unreachable);
        state.viewers.push(viewer);
        wake(&mut state.source);
        id
    }

    /// Starts a recording unless one is running.
    pub fn record(&self, start: impl FnOnce() -> Option<Recorder>) {
        let state = &mut *self.0.lock();
        if !state.recorder.as_ref().is_some_and(Recorder::is_running) {
            state.recorder = start();
            state.recorder.iter_mut().zip(state.confirmed).for_each(|(recorder, grid)| recorder.resize(grid));
        }
    }

    pub fn leave(&self, id: u64) {
        let mut state = self.0.lock();
        state.viewers.retain(|viewer| viewer.id != id);
        state.tell_presence();
        wake(&mut state.source);
    }

    pub fn viewer_count(&self) -> usize {
        self.0.lock().viewers.len()
    }

    pub fn resize(&self, id: u64, wants: grid::Viewer) {
        let mut state = self.0.lock();
        if let Some(viewer) = state.viewer(id) {
            viewer.wants = wants;
        }
        wake(&mut state.source);
    }

    /// Keys typed at an unreachable pane are dropped: run minutes later, they could do harm.
    pub async fn type_keys(&self, id: u64, keys: &[u8]) {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            if state.unreachable || state.finished {
                return Poll::Ready(());
            }
            if state.keys.len() >= PACE {
                state.viewer(id).into_iter().for_each(|viewer| viewer.task = Some(cx.waker().clone()));
                return Poll::Pending;
            }
            state.keys.extend_from_slice(keys);
            wake(&mut state.source);
            Poll::Ready(())
        })
        .await;
    }

    pub fn push(&self, id: u64, message: Message) {
        self.0.lock().viewer(id).into_iter().for_each(|viewer| viewer.push(message.clone()));
    }

    /// Moves the viewer's next messages into `batch`. False when there will be no more.
    pub async fn take(&self, id: u64, batch: &mut Vec<Message>) -> bool {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            let finished = state.finished;
            let Some(viewer) = state.viewer(id).filter(|viewer| viewer.phase != Phase::Dropped) else {
                return Poll::Ready(false);
            };
            let before = viewer.queued;
            while before - viewer.queued < PACE
                && let Some(message) = viewer.queue.pop_front()
            {
                viewer.queued -= message.len() + 64;
                batch.push(message);
            }
            if batch.is_empty() && !finished {
                viewer.task = Some(cx.waker().clone());
                return Poll::Pending;
            }
            if before >= PACE {
                wake(&mut state.source);
            }
            Poll::Ready(!batch.is_empty())
        })
        .await
    }
}

/// The source's side. All of it is called from one task.
impl Hub {
    async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            ready(&mut state).map_or_else(
                || {
                    state.source = Some(cx.waker().clone());
                    Poll::Pending
                },
                Poll::Ready,
            )
        })
        .await
    }

    pub async fn request(&self) -> Request {
        self.until(State::next_request).await
    }

    pub async fn deserted(&self) {
        self.until(|state| state.viewers.is_empty().then_some(())).await;
    }

    /// Waits until some viewer can take more, or needs the screen that is queued behind this output.
    pub async fn room(&self) {
        let has_room = |viewer: &Viewer| viewer.phase == Phase::Requested || viewer.queued < PACE;
        self.until(|state| state.viewers.iter().any(has_room).then_some(())).await;
    }

    pub fn output(&self, bytes: Bytes) {
        let mut state = self.0.lock();
        state.recorder.iter_mut().for_each(|recorder| recorder.output(&bytes));
        for viewer in state.in_phase(Phase::Live) {
            match viewer.queued < LAG {
                true => viewer.push(Message::Binary(bytes.clone())),
                false => viewer.phase = Phase::Waiting,
            }
        }
    }

    /// The pane's real size, which is the only size that viewers are ever told.
    pub fn sized(&self, grid: Grid) {
        let mut state = self.0.lock();
        if state.confirmed.replace(grid) != Some(grid) {
            state.recorder.iter_mut().for_each(|recorder| recorder.resize(grid));
            state.in_phase(Phase::Live).for_each(|viewer| viewer.tell(&Notice::Grid(grid)));
        }
    }

    /// Part of the screen, for the viewers that asked for it.
    pub fn screen(&self, bytes: Bytes) {
        let mut state = self.0.lock();
        let (grid, starts) = (state.confirmed, state.in_phase(Phase::Requested).next().is_some());
        state.recorder.iter_mut().for_each(|recorder| recorder.screen(starts, &bytes));
        for viewer in state.in_phase(Phase::Requested) {
            grid.into_iter().for_each(|grid| viewer.tell(&Notice::Grid(grid)));
            viewer.tell(&Notice::Replay);
            viewer.phase = Phase::Replaying;
        }
        state
            .in_phase(Phase::Replaying)
            .filter(|_| !bytes.is_empty())
            .for_each(|viewer| viewer.push(Message::Binary(bytes.clone())));
    }

    pub fn replayed(&self) {
        self.screen(Bytes::new());
        let mut state = self.0.lock();
        state.in_phase(Phase::Replaying).for_each(|viewer| viewer.phase = Phase::Live);
        state.tell_presence();
        wake(&mut state.source);
    }

    /// Those who were watching need the screen afresh.
    pub fn missed_output(&self) {
        let mut state = self.0.lock();
        state.in_phase(Phase::Live).for_each(|viewer| viewer.phase = Phase::Waiting);
        wake(&mut state.source);
    }

    /// The source was lost, along with whatever had been asked of it.
    pub fn resync(&self) {
        let mut state = self.0.lock();
        state
            .viewers
            .iter_mut()
            .filter(|viewer| viewer.phase != Phase::Dropped)
            .for_each(|viewer| viewer.phase = Phase::Waiting);
        (state.fitted, state.confirmed) = (None, None);
        wake(&mut state.source);
    }

    pub fn set_unreachable(&self, unreachable: bool) {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.unreachable, unreachable) != unreachable {
            state.keys.clear();
            state.viewers.iter_mut().for_each(|viewer| viewer.tell_state(unreachable));
        }
    }

    pub fn someone_lacks_the_screen(&self) -> bool {
        self.0.lock().viewers.iter().any(|viewer| matches!(viewer.phase, Phase::Waiting | Phase::Requested))
    }

    /// Shows a dead pane's last output to those who never saw its screen.
    pub fn last_words(&self, bytes: Bytes) {
        self.0.lock().in_phase(Phase::Waiting).for_each(|viewer| viewer.phase = Phase::Requested);
        self.screen(bytes);
    }

    pub fn finish(&self, notice: &Notice) {
        let mut state = self.0.lock();
        state.tell_all(notice);
        state.finished = true;
    }
}
