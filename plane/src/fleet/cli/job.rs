//! `limpet job`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use smol::Timer;

use super::report::{self, ProgressLine, bar, tally};
use crate::cli::client::encode;
use crate::cli::output::{self, span, warn, word};
use crate::cli::{Client, Globals};
use crate::fleet::jobs::{JobState, JobView, NodeResult};

/// How long a plane that restarts under a job is waited for.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List jobs, newest first
    List,
    /// Print each node's outcome and output
    Show { job: String },
    /// Start a job on no more nodes, and stop it where it runs
    Cancel { job: String },
}

pub fn path(id: &str, rest: &str) -> String {
    format!("/api/jobs/{}{rest}", encode(id))
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<ExitCode> {
    match verb {
        Verb::List => {
            let jobs: Vec<JobView> = client.get("/api/jobs").await?;
            if globals.json {
                output::json(&jobs)?;
            } else {
                let empty = "No jobs. `limpet exec --all -- COMMAND` makes one.";
                output::table(["ID", "STATE", "AGE", "OWNER", "NODES", "COMMAND"], jobs.into_iter().map(row), empty);
            }
        }
        Verb::Show { job } => drop(print_results(client, globals, &client.get(&path(&job, "")).await?).await?),
        Verb::Cancel { job } => match client.delete::<JobView>(&path(&job, "")).await? {
            view if globals.json => output::json(&view)?,
            view => warn(format_args!("Job {} is {}: {}.", view.id, word(view.state), tally(view.counts))),
        },
    }
    Ok(ExitCode::SUCCESS)
}

fn row(job: JobView) -> [String; 6] {
    let command = job.task.argv.join(" ").chars().take(60).collect();
    [job.id, word(job.state), span(job.created_at.elapsed()), job.owner, tally(job.counts), command]
}

/// Waits until all that is left of a job, if anything, is queued.
pub async fn follow(client: &Client, mut view: JobView) -> Result<JobView> {
    let (mut line, mut answered) = (ProgressLine::default(), Instant::now());
    while view.state == JobState::Running {
        match client.get(&path(&view.id, &format!("?waitMs={}", POLL.as_millis()))).await {
            Ok(newer) => (view, answered) = (newer, Instant::now()),
            Err(error) if super::may_pass(&error) && answered.elapsed() < PATIENCE => drop(Timer::after(POLL).await),
            Err(error) => return Err(error).context(format!("`limpet job show {}` will tell how it went", view.id)),
        }
        let settled = view.total.saturating_sub(view.counts.waiting + view.counts.running);
        line.show(&format!("{} of {}: {}", bar(settled.into(), view.total.into()), view.total, tally(view.counts)));
    }
    Ok(view)
}

pub async fn print_results(client: &Client, globals: &Globals, view: &JobView) -> Result<Vec<NodeResult>> {
    let results: Vec<NodeResult> = client.get(&path(&view.id, "/results")).await?;
    if globals.json {
        output::json(&results)?;
    } else {
        report::grouped(&results);
    }
    if let Some(end) = view.expires_at.filter(|_| view.counts.queued > 0) {
        warn(format_args!("Queued until {end}. See `limpet job show {0}` or `limpet job cancel {0}`.", view.id));
    }
    Ok(results)
}
