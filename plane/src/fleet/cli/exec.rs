//! `limpet exec`. A plain command on one node is a stream; anything more is a job on the plane.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use smol::future::or;

use super::{Many, job, report};
use crate::cli::exec::{self, TIMED_OUT};
use crate::cli::output::{parse_duration, span, warn};
use crate::cli::{Client, Globals};
use crate::fleet::jobs::{DEFAULT_PARALLEL, JobView, MAX_PARALLEL, NewJob, Selection, Task, Undo};
use crate::runtime::Signals;

const EXAMPLES: &str = "Examples:
  limpet exec router-7 -- sh -c 'logread | tail'
  limpet exec --tag site-a --parallel 5 --max-fail 1 -- opkg upgrade dnsmasq
  limpet exec --all --queue 7d -- /etc/init.d/cron restart
  limpet exec router-7 --detach -- sysupgrade /tmp/image.bin
  limpet exec router-7 --undo 'cp /etc/network.good /etc/config/network; reload_config' -- reload_config";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("where").required(true).args(["nodes", "tags", "all"]))]
pub struct Args {
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    #[command(flatten)]
    many: Many,
    /// How many nodes run it at once
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PARALLEL)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PARALLEL)))]
    parallel: u32,
    /// Start on no more nodes once this many have failed; use it with a small --parallel
    #[arg(long, value_name = "N")]
    max_fail: Option<u32>,
    /// Stop the command on a node after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Run it on offline nodes when they return, if they do within this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    queue: Option<Duration>,
    /// Start it and leave: it outlives the link and the agent, and its output is dropped
    #[arg(long)]
    detach: bool,
    /// A shell command that the board runs by itself unless it makes a fresh link in time
    #[arg(long, value_name = "COMMAND")]
    undo: Option<String>,
    /// That time, counted from the command's start
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2m", requires = "undo")]
    undo_after: Duration,
    /// The program and its arguments. No shell reads them.
    #[arg(last = true, required = true)]
    argv: Vec<String>,
}

pub async fn run(client: &Client, globals: &Globals, args: Args) -> Result<ExitCode> {
    let Args { nodes, many: Many { tags, all }, argv, detach, undo_after, .. } = args;
    let single = nodes.len() == 1;
    if single && !(globals.json || detach || args.queue.is_some() || args.undo.is_some()) {
        return exec::one(client, &nodes[0], &argv, args.timeout).await;
    }
    let task = Task {
        argv,
        parallel: Some(args.parallel),
        max_fail: args.max_fail,
        timeout: args.timeout.map(|limit| limit.as_secs_f64()),
        queue: args.queue.map(|limit| limit.as_secs_f64().ceil() as u64),
        detach,
        undo: args
            .undo
            .map(|line| Undo { argv: vec!["sh".into(), "-c".into(), line], after: undo_after.as_secs_f64() }),
    };
    let stop = Signals::to_stop()?;
    let new = NewJob { selection: Selection { nodes, tags, all }, task, unknown: Default::default() };
    let started = client.post::<JobView>("/api/jobs", new).await.map_err(|error| match super::may_pass(&error) {
        true => error.context("see `limpet job list` before you try again"),
        false => error,
    })?;
    let interrupted = async {
        stop.next().await;
        Ok(None)
    };
    let view = match or(interrupted, async { job::follow(client, started.clone()).await.map(Some) }).await? {
        Some(view) => view,
        None => client.delete(&job::path(&started.id, "")).await?,
    };
    let results = job::print_results(client, globals, &view).await?;
    if view.task.undo.is_some() && !globals.json {
        warn(format_args!("A board that makes no fresh link within {} runs the undo command.", span(undo_after)));
    }
    Ok(match &results[..] {
        [only] if single && only.exit_code.is_some() => exec::exit_status(only.exit_code),
        [only] if single && only.timed_out() => ExitCode::from(TIMED_OUT),
        _ => report::status(&results),
    })
}
