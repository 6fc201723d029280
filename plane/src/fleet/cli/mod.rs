//! The verbs that work on fleets, files, tunnels and backups.

mod backup;
mod configs;
mod copy;
mod cp;
mod exec;
mod job;
mod report;
mod tunnel;
pub mod wait;
mod webhook;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use limpet_link::DialError;

use crate::cli::{Client, Globals, nodes};
use crate::nodes::{NodeView, Status};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run a command on one node or many
    Exec(exec::Args),
    /// List, show and cancel commands that run on many nodes or wait for them
    #[command(subcommand)]
    Job(job::Verb),
    /// Copy files to or from nodes
    Cp(cp::Args),
    /// Make a port on a node, or behind it, a port here
    Forward(tunnel::Forward),
    /// Join standard input and output to a port on a node, as ssh's ProxyCommand
    Stdio(tunnel::Stdio),
    /// Print an OpenSSH configuration that reaches every node
    #[command(after_help = configs::SSH_EXAMPLES)]
    SshConfig(configs::Args),
    /// Print an Ansible inventory, with a group for each tag
    #[command(after_help = configs::INVENTORY_EXAMPLES)]
    Inventory(configs::Args),
    /// Have the plane call a URL when nodes go offline or return
    #[command(subcommand)]
    Webhook(webhook::Verb),
    /// Save the plane's keys and records while it runs
    Backup(backup::Backup),
    /// Make a data directory from a backup
    Restore(backup::Restore),
}

pub async fn run(globals: &Globals, verb: Verb) -> Result<ExitCode> {
    let client = || Client::new(globals);
    match verb {
        Verb::Exec(args) => return exec::run(&client()?, globals, args).await,
        Verb::Job(verb) => return job::run(&client()?, globals, verb).await,
        Verb::Cp(args) => return cp::run(&client()?, globals, args).await,
        Verb::Forward(args) => tunnel::forward(&client()?, globals, args).await,
        Verb::Stdio(args) => tunnel::stdio(&client()?, args).await,
        Verb::SshConfig(args) => configs::ssh_config(&client()?, globals, args).await,
        Verb::Inventory(args) => configs::inventory(&client()?, globals, args).await,
        Verb::Webhook(verb) => webhook::run(&client()?, globals, verb).await,
        Verb::Backup(args) => backup::backup(&client()?, globals, args).await,
        Verb::Restore(args) => backup::restore(globals, args),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// Chooses nodes by what they are rather than by name.
#[derive(clap::Args)]
pub struct Many {
    /// Every node with this tag; if repeated, with all of them
    #[arg(long = "tag", value_name = "TAG", value_delimiter = ',', value_parser = parse_tag)]
    tags: Vec<String>,
    /// Every node that is not pending or disabled
    #[arg(long, conflicts_with = "tags")]
    all: bool,
}

/// An unset shell variable must not select every node.
fn parse_tag(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|tag| !tag.is_empty()).ok_or("a tag cannot be empty")
}

impl Many {
    fn is_used(&self) -> bool {
        self.all || !self.tags.is_empty()
    }

    async fn fetch(&self, client: &Client) -> Result<Vec<NodeView>> {
        let nodes = admitted(client, &self.tags).await?;
        ensure!(!nodes.is_empty(), "no node matches; `limpet nodes` lists them with their tags");
        Ok(nodes)
    }
}

async fn admitted(client: &Client, tags: &[String]) -> Result<Vec<NodeView>> {
    let mut nodes = nodes::fetch(client, None, tags).await?;
    nodes.retain(|node| !matches!(node.status, Status::Pending | Status::Disabled));
    Ok(nodes)
}

/// Whether the plane, or the node behind it, is away for now.
fn may_pass(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(DialError::Unreachable(_) | DialError::Refused(409 | 502..=504, _)))
}

/// Ends the process as clap does for a mistake in the arguments.
fn usage(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{message}\n")).exit()
}
