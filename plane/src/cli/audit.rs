//! `limpet audit` and `limpet recording`.

use std::io::{Write, stdout};

use anyhow::Result;
use limpet_link::http::{self, Method};
use limpet_link::socket;
use serde::Serialize;
use serde_json::json;

use super::client::encode;
use super::users::{list, remove, report};
use super::{Client, Globals};

#[derive(clap::Args, Serialize)]
#[command(after_help = "Example:\n  limpet audit --node router-7 --action pane")]
pub struct Args {
    #[arg(long)]
    node: Option<String>,
    #[arg(long)]
    user: Option<String>,
    /// An action, or its start: `pane` finds `pane.attach`
    #[arg(long)]
    action: Option<String>,
    /// Only entries older than the one with this id
    #[arg(long, value_name = "ID")]
    before: Option<u64>,
    #[arg(long, default_value_t = 100, value_name = "N")]
    limit: usize,
}

pub async fn run(client: &Client, globals: &Globals, args: Args) -> Result<()> {
    let columns = [
        ("ID", "id"),
        ("AT", "at"),
        ("USER", "user"),
        ("FROM", "address"),
        ("ACTION", "action"),
        ("NODE", "node"),
        ("DETAIL", "detail"),
    ];
    let path = format!("/api/audit?{}", serde_urlencoded::to_string(args)?);
    list(client, globals, &path, columns, "No audit entries match.").await
}

#[derive(clap::Subcommand)]
pub enum RecordingVerb {
    /// Record what terminals show, from their next attach
    On,
    /// Stop recording
    Off,
    /// List recordings
    List,
    /// Write a recording to standard output, as asciicast v2
    Get { id: String },
    /// Remove a recording
    Delete { id: String },
}

pub async fn recording(client: &Client, globals: &Globals, verb: RecordingVerb) -> Result<()> {
    let switch = async |enabled: bool, message: &str| {
        report(globals, &client.send(Method::PUT, "/api/recording", json!({"enabled": enabled})).await?, message, None)
    };
    match verb {
        RecordingVerb::On => switch(true, "Terminals are recorded from their next attach.").await,
        RecordingVerb::Off => switch(false, "Terminals are not recorded.").await,
        RecordingVerb::List => {
            let columns = [
                ("ID", "id"),
                ("STARTED", "startedAt"),
                ("NODE", "node"),
                ("USER", "user"),
                ("BYTES", "bytes"),
                ("LIVE", "live"),
                ("TRUNCATED", "truncated"),
            ];
            list(client, globals, "/api/recordings", columns, "No recordings. `limpet recording on` starts them.").await
        }
        RecordingVerb::Get { id } => {
            let (mut conn, request) = client.prepare(Method::GET, &format!("/api/recordings/{}", encode(&id))).await?;
            let mut reply = http::send(&mut *conn, request, None).await?;
            let (status, mut part) = (reply.head.status(), vec![0; 64 * 1024]);
            if !status.is_success() {
                return Err(socket::refusal(status, &reply.bytes(part.len()).await?).into());
            }
            while let length @ 1.. = reply.read(&mut part).await? {
                stdout().write_all(&part[..length])?;
            }
            Ok(stdout().flush()?)
        }
        RecordingVerb::Delete { id } => remove(client, "/api/recordings", &id, "Deleted").await,
    }
}
