//! `limpet share`.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::output::{self, cell, parse_duration};
use super::users::{list, remove, report};
use super::{Client, Globals};

#[derive(clap::Args)]
#[group(skip)]
#[command(subcommand_negates_reqs = true, after_help = "Example:\n  limpet share router-7 --ttl 5m")]
pub struct Args {
    #[command(subcommand)]
    verb: Option<Verb>,
    /// Start a shell there, which is closed when the share ends
    #[arg(required_unless_present = "pane", conflicts_with = "pane")]
    node: Option<String>,
    /// Share a terminal that is already running
    #[arg(long)]
    pane: Option<String>,
    /// Let the guest watch, but not type
    #[arg(long)]
    view: bool,
    #[arg(long, default_value = "15m", value_name = "DURATION", value_parser = parse_duration)]
    ttl: Duration,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List shares
    List,
    /// End a share, and cut its guests off
    Revoke { id: String },
}

pub async fn run(client: &Client, globals: &Globals, Args { verb, node, pane, view, ttl }: Args) -> Result<()> {
    match verb {
        None => {
            let (access, may) = if view { ("view", "watch") } else { ("edit", "type in") };
            let new = json!({"node": node, "pane": pane, "access": access, "ttl": ttl.as_secs()});
            let share: Value = client.post("/api/shares", new).await?;
            let [id, pane] = ["id", "pane"].map(|name| cell(&share[name]));
            let message =
                format!("For {}, anyone with this link may {may} pane {pane} (share {id}):", output::span(ttl));
            report(globals, &share, &message, Some("url"))
        }
        Some(Verb::List) => {
            let columns = [
                ("ID", "id"),
                ("NODE", "node"),
                ("PANE", "pane"),
                ("ACCESS", "access"),
                ("BY", "createdBy"),
                ("EXPIRES", "expiresAt"),
            ];
            list(client, globals, "/api/shares", columns, "No shares. Make one with `limpet share NODE`.").await
        }
        Some(Verb::Revoke { id }) => remove(client, "/api/shares", &id, "Revoked").await,
    }
}
