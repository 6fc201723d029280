//! `limpet cp`.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use limpet_link::DialError;
use smol::future::{or, pending};

use super::configs::aliases;
use super::copy::{Copier, Meter, Remote, Route};
use super::report::{self, ProgressLine, bar};
use super::{Many, usage};
use crate::cli::output::{self, parse_duration, size};
use crate::cli::{Client, Globals};
use crate::fleet::jobs::{NodeResult, Outcome};
use crate::runtime::Signals;

const EXAMPLES: &str = "Examples:
  limpet cp image.bin router-7:/tmp/
  limpet cp -r router-7:/etc/config saved
  limpet cp --tag site-a hosts :/etc/hosts
  limpet cp --all :/etc/config/network saved/      (to saved/NODE/network)";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Copy directories, with all that is in them
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    #[command(flatten)]
    many: Many,
    /// How many nodes are served at once
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=200))]
    parallel: u16,
    /// How long to wait for a lost link, to resume
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    retry: Duration,
    /// The sources, then the destination. Each is a path here, NODE:PATH, or with --tag or --all, :PATH
    #[arg(required = true, num_args = 2.., value_name = "PLACE")]
    places: Vec<OsString>,
}

#[derive(Clone)]
enum Place {
    Here(PathBuf),
    There(Remote),
}

/// All the copies of one node.
struct Errand {
    result: NodeResult,
    /// Made here first, for what the node sends.
    folder: Option<PathBuf>,
    copies: Vec<(Route, Meter)>,
}

impl Place {
    /// As with scp, a colon before any slash names a node, so `./a:b` is a file here.
    fn parse(text: &OsStr) -> Self {
        match text.to_str().and_then(|text| text.split_once(':')) {
            Some((node, path)) if !node.contains('/') => Self::There(Remote { node: node.into(), path: path.into() }),
            _ => Self::Here(text.into()),
        }
    }

    fn node(&self) -> Option<&str> {
        if let Self::There(remote) = self { Some(&remote.node) } else { None }
    }

    /// Fills in the node that `:PATH` leaves open.
    fn on(&self, node: &str) -> Self {
        match self {
            Self::There(Remote { node: open, path }) if open.is_empty() => {
                Self::There(Remote { node: node.into(), path: path.clone() })
            }
            other => other.clone(),
        }
    }
}

fn route(source: Place, target: Place) -> (Route, Meter) {
    let route = match (source, target) {
        (Place::Here(source), Place::There(target)) => Route::Up(source, target),
        (Place::There(source), Place::Here(target)) => Route::Down(source, target),
        (Place::There(source), Place::There(target)) => Route::Across(source, target),
        (Place::Here(_), Place::Here(_)) => usage("one side must be NODE:PATH, or with --tag or --all, :PATH"),
    };
    (route, Meter::default())
}

async fn plan(client: &Client, args: &Args) -> Result<Vec<Errand>> {
    let mut sources: Vec<_> = args.places.iter().map(|text| Place::parse(text)).collect();
    let Some(mut target) = sources.pop() else { usage("name a source and a destination") };
    let open = |place: &Place| place.node() == Some("");
    let gathers = sources.iter().any(open);
    if args.many.is_used() != (gathers || open(&target)) {
        usage("--tag and --all go with a path on the nodes, written :PATH, as in `limpet cp --all hosts :/etc/hosts`");
    }
    if gathers && target.node().is_some() {
        usage("files from many nodes go to a directory here");
    }
    // Several sources must not each replace the one before.
    match &mut target {
        Place::There(Remote { path, .. }) if sources.len() > 1 && !path.is_empty() => path.push_str("/."),
        Place::Here(path) if sources.len() > 1 && !gathers && sources[0].node().is_some() => {
            ensure!(path.is_dir(), "{} is not a directory; create it first", path.display());
        }
        _ => {}
    }
    if !args.many.is_used() {
        let node = target.node().or(sources[0].node()).unwrap_or_default();
        let result = NodeResult::new(node.into(), String::new(), Outcome::Ok);
        let copies = sources.iter().map(|source| route(source.clone(), target.clone())).collect();
        return Ok(vec![Errand { result, folder: None, copies }]);
    }
    let nodes = args.many.fetch(client).await?;
    let errands = nodes.iter().zip(aliases(&nodes)).map(|(node, alias)| {
        let folder = if let Place::Here(path) = &target { Some(path.join(alias)) } else { None };
        let target = folder.clone().map_or_else(|| target.on(&node.id), Place::Here);
        let copies = sources.iter().map(|source| route(source.on(&node.id), target.clone())).collect();
        Errand { result: NodeResult::new(node.name.clone(), node.id.clone(), Outcome::Ok), folder, copies }
    });
    Ok(errands.collect())
}

impl Errand {
    async fn run(&self, copier: &Copier<'_>) -> NodeResult {
        let folder = self.folder.as_deref().filter(|folder| !folder.exists());
        let copies = async {
            let create = |folder: &Path| {
                std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
            };
            folder.map(create).transpose()?;
            for (route, meter) in &self.copies {
                copier.copy(route, meter).await?;
            }
            anyhow::Ok(())
        };
        let Err(error) = copies.await else { return self.result.clone() };
        let _kept_unless_empty = folder.map(std::fs::remove_dir);
        match error.downcast_ref() {
            // Without the node's name in it, the offline ones form one group.
            Some(DialError::Refused(409, message)) => {
                let why = message.strip_prefix(&self.result.node).filter(|_| !self.result.node_id.is_empty());
                self.result.clone().because(Outcome::Offline, why.map_or(message.clone(), |why| format!("it{why}")))
            }
            _ => self.result.clone().because(Outcome::Failed, format!("{error:#}")),
        }
    }
}

pub async fn run(client: &Client, globals: &Globals, args: Args) -> Result<ExitCode> {
    let errands = plan(client, &args).await?;
    let (signals, (cancel, stop)) = (Signals::to_stop()?, smol::channel::bounded(1));
    let copier = Copier { client, recursive: args.recursive, patience: args.retry, stop };
    let (started, finished) = (Instant::now(), Cell::new(0));
    let work =
        futures_util::stream::iter(&errands).map(|errand| errand.run(&copier)).buffer_unordered(args.parallel.into());
    let work = work.inspect(|_| finished.set(finished.get() + 1)).collect::<Vec<_>>();
    let cancel = async {
        signals.next().await;
        cancel.close();
        pending().await
    };
    let mut results = or(or(cancel, work), ProgressLine::follow(|| progress(&errands, finished.get(), started))).await;
    results.sort_by_cached_key(|result| result.node.to_lowercase());
    match &results[..] {
        _ if globals.json => output::json(&results)?,
        _ if args.many.is_used() => report::grouped(&results),
        [NodeResult { reason: Some(reason), .. }] => bail!("{reason}"),
        _ => {}
    }
    Ok(report::status(&results))
}

fn progress(errands: &[Errand], finished: u64, started: Instant) -> String {
    let meters = || errands.iter().flat_map(|errand| &errand.copies).map(|(_, meter)| meter);
    let done = meters().fold(0u64, |sum, meter| sum.saturating_add(meter.done.load(Relaxed)));
    let total = meters().fold(0u64, |sum, meter| sum.saturating_add(meter.total.load(Relaxed)));
    let rate = size((done as f64 / started.elapsed().as_secs_f64()) as u64);
    let stalled = if meters().any(|meter| meter.stalled.load(Relaxed)) { ", waiting for a lost link" } else { "" };
    match errands.len() as u64 {
        1 => format!("{} {} of {}, {rate}/s{stalled}", bar(done, total), size(done), size(total)),
        nodes => format!("{} {finished} of {nodes} nodes, {}, {rate}/s{stalled}", bar(finished, nodes), size(done)),
    }
}
