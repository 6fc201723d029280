//! Jobs and their results, as the store keeps them and the API shows them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::time::Time;

pub const TIMED_OUT: &str = "stopped at the timeout";

/// What to run, and how. Durations are seconds.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Task {
    pub argv: Vec<String>,
    /// How many nodes run it at once.
    pub parallel: Option<u32>,
    /// Once this many nodes have failed or are unknown, it starts on no more.
    pub max_fail: Option<u32>,
    pub timeout: Option<f64>,
    /// How long to wait for nodes that are offline.
    pub queue: Option<u64>,
    pub detach: bool,
    pub undo: Option<Undo>,
}

/// What a board runs by itself unless it makes a fresh link within `after` seconds.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Undo {
    pub argv: Vec<String>,
    pub after: f64,
}

/// Which nodes are meant: those named, and those that have every one of `tags`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Selection {
    pub nodes: Vec<String>,
    pub tags: Vec<String>,
    pub all: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewJob {
    #[serde(flatten)]
    pub selection: Selection,
    #[serde(flatten)]
    pub task: Task,
    /// A misspelt `maxFail` or `undo` must not be ignored.
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobView {
    pub id: String,
    #[serde(flatten)]
    pub task: Task,
    pub owner: String,
    pub created_at: Time,
    /// When nodes that have not returned are given up.
    pub expires_at: Option<Time>,
    pub finished_at: Option<Time>,
    pub cancelled: bool,
    pub state: JobState,
    pub total: u32,
    pub counts: Counts,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum JobState {
    Running,
    /// All that is left waits for nodes to return.
    Queued,
    Done,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Ok,
    Queued,
    Waiting,
    Running,
    Offline,
    Failed,
    /// The command may or may not have run. It is never sent again.
    Unknown,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub waiting: u32,
    pub running: u32,
    pub ok: u32,
    pub failed: u32,
    pub offline: u32,
    pub queued: u32,
    pub unknown: u32,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeResult {
    pub node: String,
    pub node_id: String,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// Whether output was left out.
    pub truncated: bool,
    /// Why there is no exit code. It starts with "not run" if the command was never sent.
    pub reason: Option<String>,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        ["ok", "queued", "waiting", "running", "offline", "failed", "unknown"][self as usize]
    }
}

impl Counts {
    pub fn of(&mut self, outcome: Outcome) -> &mut u32 {
        match outcome {
            Outcome::Waiting => &mut self.waiting,
            Outcome::Running => &mut self.running,
            Outcome::Ok => &mut self.ok,
            Outcome::Failed => &mut self.failed,
            Outcome::Offline => &mut self.offline,
            Outcome::Queued => &mut self.queued,
            Outcome::Unknown => &mut self.unknown,
        }
    }

    pub fn unfinished(&self) -> u32 {
        self.waiting + self.running + self.queued
    }
}

impl JobView {
    /// Brings `state` and `finished_at` in line with the counts.
    pub fn refresh(&mut self) {
        self.state = match self.counts.unfinished() {
            0 if self.cancelled => JobState::Cancelled,
            0 => JobState::Done,
            left if left == self.counts.queued => JobState::Queued,
            _ => JobState::Running,
        };
        if self.counts.unfinished() == 0 {
            self.finished_at.get_or_insert_with(Time::now);
        }
    }
}

impl NodeResult {
    pub fn new(node: String, node_id: String, outcome: Outcome) -> Self {
        let (stdout, stderr) = Default::default();
        Self { node, node_id, outcome, exit_code: None, stdout, stderr, truncated: false, reason: None }
    }

    pub fn timed_out(&self) -> bool {
        self.reason.as_deref() == Some(TIMED_OUT)
    }

    pub fn because(self, outcome: Outcome, reason: impl Into<String>) -> Self {
        Self { outcome, reason: Some(reason.into()), ..self }
    }
}
