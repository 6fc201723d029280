//! `limpet key`.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::client::encode;
use super::output::{self, cell, parse_duration, say, warn};
use super::{Client, Globals};
use crate::nodes::NewKey;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Make a setup key, and print the line to paste on a board
    #[command(after_help = "Example:\n  limpet key create --uses 50 --ttl 30d --tag site-a --approve")]
    Create {
        /// How many boards may use it
        #[arg(long, default_value_t = 1, value_name = "N")]
        uses: u32,
        #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = parse_duration)]
        ttl: Duration,
        /// A tag for each board that uses it; may be repeated
        #[arg(long = "tag", value_name = "TAG", value_delimiter = ',')]
        tags: Vec<String>,
        /// Keep each board pending until `limpet node approve`
        #[arg(long)]
        approve: bool,
    },
    /// List setup keys
    List,
    /// End a key; boards that have used it are not affected
    Revoke {
        /// The id from `limpet key list`, or the key itself
        key: String,
    },
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<()> {
    match verb {
        Verb::Create { uses, ttl, tags, approve } => {
            let key: Value =
                client.post("/api/keys", NewKey { uses: Some(uses), ttl: Some(ttl.as_secs()), tags, approve }).await?;
            if globals.json {
                return output::json(&key);
            }
            warn(format_args!("Paste this on the board (uses: {uses}, expires in {}):", output::span(ttl)));
            say(format_args!("limpet-agent enroll {}", cell(&key["join"])));
            if let Some(line) = key["install"].as_str() {
                warn(format_args!("\nOr this, as root, on a board that has no agent yet:\n{line}"));
            }
        }
        Verb::List => {
            let keys: Vec<Value> = client.get("/api/keys").await?;
            if globals.json {
                return output::json(&keys);
            }
            let rows = keys.iter().map(|key| {
                ["id", "state", "used", "uses", "expiresAt", "tags", "approve"].map(|name| cell(&key[name]))
            });
            let empty = "No setup keys. Make one with `limpet key create`.";
            output::table(["ID", "STATE", "USED", "USES", "EXPIRES", "TAGS", "APPROVE"], rows, empty);
        }
        Verb::Revoke { key } => {
            // A secret must not travel in a URL.
            let keys: Vec<Value> = client.get("/api/keys").await?;
            let id = keys.iter().find(|listed| listed["key"] == key.trim()).map(|listed| cell(&listed["id"]));
            let id = id.unwrap_or(if key.contains("nsk_") { "unknown".into() } else { key });
            let key: Value = client.delete(&format!("/api/keys/{}", encode(&id))).await?;
            if globals.json {
                return output::json(&key);
            }
            warn(format_args!("Revoked {id}."));
        }
    }
    Ok(())
}
