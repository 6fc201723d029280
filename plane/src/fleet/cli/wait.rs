//! `limpet node wait`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use smol::Timer;

use super::Many;
use super::report::ProgressLine;
use crate::cli::client::node_path;
use crate::cli::output::{self, parse_duration, span, warn};
use crate::cli::{Client, Globals, nodes};
use crate::nodes::{NodeView, Status};

const EXAMPLES: &str = "Example:
  limpet exec router-7 --detach -- reboot && limpet node wait router-7 --new-boot";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true).args(["node", "tags", "all"]))]
pub struct Args {
    node: Option<String>,
    #[command(flatten)]
    many: Many,
    /// Wait until it has also booted again
    #[arg(long)]
    new_boot: bool,
    /// The same, where the old boot may be over already: its bootId from `limpet node show`
    #[arg(long, value_name = "BOOT_ID", conflicts_with_all = ["tags", "all"])]
    after_boot: Option<String>,
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

pub async fn run(client: &Client, globals: &Globals, args: Args) -> Result<()> {
    let (started, mut line) = (Instant::now(), ProgressLine::default());
    let mut nodes = match &args.node {
        Some(node) => vec![client.get::<NodeView>(&node_path(node, "")).await?],
        None => args.many.fetch(client).await?,
    };
    let old_boot = |node: &NodeView| args.after_boot.clone().or(node.boot_id.clone().filter(|_| args.new_boot));
    let mut awaited: std::collections::HashMap<_, _> =
        nodes.iter().map(|node| (node.id.clone(), (node.name.clone(), old_boot(node)))).collect();
    if let Some(node) = nodes.iter().find(|node| args.new_boot && node.profile == "plain") {
        bail!("{} does not report its boots; leave out --new-boot", node.name);
    }
    loop {
        for node in nodes.iter().filter(|node| node.status == Status::Online) {
            if awaited.get(&node.id).is_some_and(|(_, old)| old.is_none() || *old != node.boot_id) {
                awaited.remove(&node.id);
            }
        }
        if awaited.is_empty() {
            break;
        }
        let mut names: Vec<&str> = awaited.values().map(|(name, _)| name.as_str()).collect();
        names.sort();
        if started.elapsed() >= args.timeout {
            let how = if args.new_boot || args.after_boot.is_some() { " with a new boot" } else { "" };
            bail!("not online{how} after {}: {}", span(args.timeout), names.join(", "));
        }
        line.show(&format!("Waiting for {}", names.join(", ")));
        Timer::after(Duration::from_millis(if args.node.is_some() { 250 } else { 1000 })).await;
        let newer = match &args.node {
            Some(_) => client.get(&node_path(&nodes[0].id, "")).await.map(|node| vec![node]),
            None => nodes::fetch(client, None, &args.many.tags).await,
        };
        match newer {
            Err(error) if super::may_pass(&error) => {}
            newer => nodes = newer?,
        }
    }
    drop(line);
    match &nodes[..] {
        [node] if globals.json && args.node.is_some() => output::json(node)?,
        all if globals.json => output::json(&all)?,
        _ => warn(format_args!("Online after {}.", span(started.elapsed()))),
    }
    Ok(())
}
