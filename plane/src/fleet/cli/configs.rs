//! `limpet ssh-config` and `limpet inventory`. A board chooses its own name, so none is written as it stands.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::{admitted, parse_tag};
use crate::cli::output::{self, say};
use crate::cli::{Client, Globals};
use crate::nodes::NodeView;

pub const SSH_EXAMPLES: &str = "Example:
  limpet ssh-config > ~/.ssh/limpet.conf      (and put `Include limpet.conf` first in ~/.ssh/config)
  ssh router-7";
pub const INVENTORY_EXAMPLES: &str = "Example:
  limpet inventory > hosts.ini
  ansible -i hosts.ini site_a -m raw -a uptime";

/// Every host is also known by this ending.
const DOMAIN: &str = ".limpet";

#[derive(clap::Args)]
pub struct Args {
    /// Only nodes with this tag; may be repeated
    #[arg(long = "tag", value_name = "TAG", value_delimiter = ',', value_parser = parse_tag)]
    tags: Vec<String>,
    /// The account on the boards
    #[arg(long, default_value = "root", value_parser = parse_user)]
    user: String,
    /// Where the boards' SSH servers listen, on their loopback
    #[arg(long, default_value_t = 22)]
    port: u16,
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-_.".contains(letter)
}

fn parse_user(text: &str) -> Result<String, &'static str> {
    let plain = !text.is_empty() && text.chars().all(is_plain);
    plain.then(|| text.into()).ok_or("expected letters, digits and any of -_.")
}

/// For each node, a name that is its alone and is safe in a file name, a command line or a configuration.
pub fn aliases(nodes: &[NodeView]) -> Vec<String> {
    let tidy = |node: &NodeView| node.name.replace(|letter| !is_plain(letter), "-").trim_matches(['-', '.']).to_owned();
    let mut uses = HashMap::<_, u32>::new();
    nodes.iter().for_each(|node| *uses.entry(tidy(node).to_lowercase()).or_default() += 1);
    let alias = |node: &NodeView| {
        let (tidy, lower) = (tidy(node), tidy(node).to_lowercase());
        // Ids are the fallback, so a name that could be one, or another's long form, is not used.
        let mimics = lower.ends_with(DOMAIN)
            || (lower.len() == node.id.len()
                && lower.matches('-').count() == 4
                && lower.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit()));
        let usable = !tidy.is_empty() && !mimics && (tidy == node.name || uses[&lower] == 1);
        if usable { tidy } else { node.id.replace(|letter| !is_plain(letter), "-") }
    };
    nodes.iter().map(alias).collect()
}

/// The nodes' ids and tags by host name. A board that calls itself github.com must not get that host's traffic.
async fn hosts(client: &Client, args: &Args) -> Result<Vec<(String, NodeView)>> {
    // Among all nodes, so that a host's name does not depend on the filter.
    let nodes = admitted(client, &[]).await?;
    let host = |alias: String| {
        let reserved = ["localhost", "all", "ungrouped", "limpet"].contains(&alias.to_lowercase().as_str());
        if reserved || alias.contains('.') { alias + DOMAIN } else { alias }
    };
    let mut hosts: Vec<_> = aliases(&nodes).into_iter().map(host).zip(nodes).collect();
    hosts.retain(|(_, node)| args.tags.iter().all(|tag| node.tags.contains(&tag.to_lowercase())));
    ensure!(hosts.iter().all(|(_, node)| node.id.chars().all(is_plain)), "the plane sent a malformed node id");
    Ok(hosts)
}

fn shell_word(word: &str) -> String {
    let plain = word.chars().all(|letter| is_plain(letter) || "/=:".contains(letter));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// This program, aimed at the plane that it is aimed at now. ssh puts the node's id in place of `%h`.
fn proxy_command(globals: &Globals, port: u16) -> Result<String> {
    let text = |path| Ok::<_, std::io::Error>(std::path::absolute(path)?.to_string_lossy().into_owned());
    let mut words = vec![text(std::env::current_exe().context("cannot tell where limpet is")?)?];
    if let Some(dir) = &globals.data_dir {
        words.extend(["--data-dir".into(), text(dir.clone())?]);
    } else if let Some(dir) = std::env::var_os("LIMPET_CONFIG_DIR").filter(|dir| !dir.is_empty()) {
        words.splice(..0, ["env".into(), format!("LIMPET_CONFIG_DIR={}", text(dir.into())?)]);
    }
    let words: Vec<_> = words.iter().map(|word| shell_word(word).replace('%', "%%")).collect();
    Ok(format!("{} stdio %h 127.0.0.1:{port}", words.join(" ")))
}

pub async fn ssh_config(client: &Client, globals: &Globals, args: Args) -> Result<()> {
    let (hosts, proxy, user) = (hosts(client, &args).await?, proxy_command(globals, args.port)?, &args.user);
    if globals.json {
        let entry = |(host, node): &(String, NodeView)| json!({"host": host, "node": node.name, "hostName": node.id, "user": user, "proxyCommand": proxy});
        return output::json(&hosts.iter().map(entry).collect::<Vec<_>>());
    }
    say("# From `limpet ssh-config`. Host keys are kept under each node's id, so they outlive a rename.");
    for (host, NodeView { id, .. }) in hosts {
        let long = if host.ends_with(DOMAIN) { String::new() } else { format!(" {host}{DOMAIN}") };
        say(format_args!("\nHost {host}{long}\n    HostName {id}\n    User {user}\n    ProxyCommand {proxy}"));
    }
    Ok(())
}

/// INI, or with `--json` what Ansible's YAML reader takes.
pub async fn inventory(client: &Client, globals: &Globals, args: Args) -> Result<()> {
    let hosts = hosts(client, &args).await?;
    let option = format!("-o {}", shell_word(&format!("ProxyCommand={}", proxy_command(globals, args.port)?)));
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for (host, node) in &hosts {
        for tag in &node.tags {
            let group = tag.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            let usable = group.starts_with(char::is_alphabetic) && !["all", "ungrouped", "limpet"].contains(&&*group);
            groups.entry(if usable { group } else { format!("tag_{group}") }).or_default().push(host);
        }
    }
    if globals.json {
        let group = |members: Vec<&str>| json!({"hosts": members.into_iter().map(|host| (host.into(), json!({}))).collect::<Map<_, _>>()});
        let mut children: Map<_, _> = groups.into_iter().map(|(name, members)| (name, group(members))).collect();
        let hosts: Map<_, Value> =
            hosts.iter().map(|(host, node)| (host.clone(), json!({"ansible_host": node.id}))).collect();
        let vars = json!({"ansible_user": args.user, "ansible_ssh_common_args": option});
        children.insert("limpet".into(), json!({"hosts": hosts, "vars": vars}));
        return output::json(&json!({"all": {"children": children}}));
    }
    say("# From `limpet inventory`.\n[limpet]");
    hosts.iter().for_each(|(host, node)| say(format_args!("{host} ansible_host={}", node.id)));
    say(format_args!("\n[limpet:vars]\nansible_user={}\nansible_ssh_common_args={option}", args.user));
    groups.iter().for_each(|(name, members)| say(format_args!("\n[{name}]\n{}", members.join("\n"))));
    Ok(())
}
