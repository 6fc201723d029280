//! `limpet node`.

use std::time::Duration;

use anyhow::{Context, Result};
use limpet_link::http::Method;
use limpet_link::printable;
use serde_json::{Value, json};

use super::client::node_path;
use super::output::{self, cell, parse_duration, say, warn};
use super::{Client, Globals, nodes};
use crate::nodes::{NodeView, Status};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show all that the plane knows of a node
    Show { node: String },
    /// Give a node a new name
    Rename { node: String, name: String },
    /// Add or remove tags
    #[command(after_help = "Example:\n  limpet node tag router-7 site-a --remove staging")]
    Tag {
        node: String,
        #[arg(value_name = "TAG", value_delimiter = ',')]
        add: Vec<String>,
        #[arg(long, value_name = "TAG", value_delimiter = ',')]
        remove: Vec<String>,
    },
    /// Set how often a node shows that it is alive; 0 restores the default of 30 s
    Heartbeat {
        node: String,
        #[arg(value_parser = parse_duration)]
        interval: Duration,
    },
    /// Print the agent's log
    Logs { node: String },
    /// Turn the agent's debug logging on or off
    Debug {
        node: String,
        #[arg(ignore_case = true)]
        switch: Switch,
    },
    /// Refuse new terminals, or take them again
    Maintenance {
        node: String,
        #[arg(ignore_case = true)]
        switch: Switch,
    },
    /// Control the agent's service
    Service {
        node: String,
        #[arg(value_parser = ["start", "stop", "restart", "install", "uninstall"])]
        verb: String,
        /// Even if that ends running panes
        #[arg(long)]
        force: bool,
    },
    /// Limit where terminals may start; with no directory, lift the limit
    AllowedDirs { node: String, dirs: Vec<String> },
    /// Change the addresses that a node dials
    Urls {
        node: String,
        #[arg(required = true)]
        urls: Vec<String>,
    },
    /// Ask a node which programs it has
    Programs { node: String },
    /// Send any protocol 14 command
    #[command(after_help = "Example:\n  limpet node command router-7 '{\"type\":\"fs_ls\",\"path\":\"/etc\"}'")]
    Command { node: String, command: String },
    /// Replace a node's bearer key
    RotateKey {
        node: String,
        /// End the old key at once, and print the new one for `limpet-agent configure --key`
        #[arg(long)]
        now: bool,
    },
    /// Let pending nodes in
    #[command(group = clap::ArgGroup::new("which").required(true).args(["nodes", "all", "tags"]))]
    Approve {
        nodes: Vec<String>,
        /// Every pending node
        #[arg(long)]
        all: bool,
        /// Every pending node with this tag
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
        /// Put one factory-reset board back into its old record
        #[arg(long, value_name = "OLD", conflicts_with_all = ["all", "tags"])]
        into: Option<String>,
    },
    /// Cut a node off at once, and keep its record
    Disable { node: String },
    /// Let a disabled node in again, and clear its clone flag
    Enable { node: String },
    /// Wait until a node is online
    Wait(crate::fleet::cli::wait::Args),
    /// Forget a node
    Delete { node: String },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<()> {
    let post = async |node: &str, route: &str, body: Value| client.post::<Value>(&node_path(node, route), body).await;
    let edit = async |node: &str, body: Value| client.send::<Value>(Method::PATCH, &node_path(node, ""), body).await;
    let (answer, print): (Value, fn(&Value)) = match verb {
        Verb::Show { node } => (client.get(&node_path(&node, "")).await?, |node| fields("", node)),
        Verb::Rename { node, name } => (edit(&node, json!({"name": name})).await?, summary),
        Verb::Tag { node, add, remove } => {
            let mut tags = client.get::<NodeView>(&node_path(&node, "")).await?.tags;
            tags.retain(|tag| !remove.iter().any(|gone| gone.trim().to_lowercase() == *tag));
            (edit(&node, json!({"tags": ([tags, add].concat())})).await?, summary)
        }
        Verb::Heartbeat { node, interval } => {
            (edit(&node, json!({"heartbeat": interval.as_millis().div_ceil(1000)})).await?, summary)
        }
        Verb::Logs { node } => (client.get(&node_path(&node, "/logs")).await?, log),
        Verb::Debug { node, switch } => {
            (post(&node, "/log-level", json!({"debug": switch == Switch::On})).await?, |_| {})
        }
        Verb::Maintenance { node, switch } => {
            (post(&node, "/maintenance", json!({"on": switch == Switch::On})).await?, summary)
        }
        Verb::Service { node, verb, force } => {
            (post(&node, "/service", json!({"verb": verb, "force": force})).await?, data)
        }
        Verb::AllowedDirs { node, dirs } => {
            (post(&node, "/allowed-dirs", json!({"dirs": dirs})).await?, |dirs| fields("", dirs))
        }
        Verb::Urls { node, urls } => (post(&node, "/urls", json!({"urls": urls})).await?, data),
        Verb::Programs { node } => (client.get(&node_path(&node, "/programs")).await?, programs),
        Verb::Command { node, command } => {
            let command = serde_json::from_str(&command).context("the command must be a JSON object")?;
            (post(&node, "/command", command).await?, data)
        }
        Verb::RotateKey { node, now } => (post(&node, "/rotate-key", json!({"now": now})).await?, |rotated| {
            warn(cell(&rotated["message"]));
            rotated["nodeKey"].as_str().into_iter().for_each(say);
        }),
        Verb::Approve { mut nodes, tags, into, .. } => {
            if nodes.is_empty() {
                nodes =
                    nodes::fetch(client, Some(Status::Pending), &tags).await?.into_iter().map(|node| node.id).collect();
            }
            anyhow::ensure!(into.is_none() || nodes.len() == 1, "--into takes exactly one pending node");
            let mut approved = Vec::new();
            for node in &nodes {
                approved.push(post(node, "/approve", json!({"into": into})).await?);
            }
            (approved.into(), |approved| warn(format_args!("Approved {}.", approved.as_array().map_or(0, Vec::len))))
        }
        Verb::Disable { node } => (post(&node, "/disable", json!({})).await?, summary),
        Verb::Enable { node } => (post(&node, "/enable", json!({})).await?, summary),
        Verb::Wait(args) => return crate::fleet::cli::wait::run(client, globals, args).await,
        Verb::Delete { node } => (client.delete(&node_path(&node, "")).await?, |_| warn("Deleted.")),
    };
    if globals.json {
        return output::json(&answer);
    }
    print(&answer);
    Ok(())
}

fn summary(node: &Value) {
    let maintenance = if node["maintenance"] == true { ", in maintenance" } else { "" };
    say(printable(&format!(
        "{}: {}{maintenance} [{}]",
        cell(&node["name"]),
        cell(&node["status"]),
        cell(&node["tags"])
    )));
}

fn fields(prefix: &str, value: &Value) {
    match value {
        Value::Object(members) => members.iter().for_each(|(name, member)| fields(&format!("{prefix}.{name}"), member)),
        Value::Null => {}
        value => say(printable(&format!("{:30} {}", prefix.trim_start_matches('.'), cell(value)))),
    }
}

fn data(answer: &Value) {
    match &answer["data"] {
        Value::String(text) => text.lines().map(printable).for_each(say),
        Value::Null => {}
        other => drop(output::json(other)),
    }
}

fn log(answer: &Value) {
    for line in cell(&answer["text"]).lines() {
        let entry = serde_json::from_str::<Value>(line).ok().filter(Value::is_object);
        let parts = entry.map(|entry| ["timestamp", "level", "message"].map(|name| cell(&entry[name])).join(" "));
        say(printable(parts.as_deref().unwrap_or(line)));
    }
}

fn programs(found: &Value) {
    let rows = found
        .as_array()
        .into_iter()
        .flatten()
        .map(|found| ["id", "installed", "path", "version", "reason"].map(|name| cell(&found[name])));
    output::table(["PROGRAM", "INSTALLED", "PATH", "VERSION", "REASON"], rows, "The node reported no programs.");
}
