//! `limpet webhook`.

use std::time::Duration;

use anyhow::Result;
use limpet_link::http::Method;
use limpet_link::printable;

use crate::cli::output::{self, parse_duration, say};
use crate::cli::{Client, Globals};
use crate::fleet::webhook::Webhook;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Post JSON to this URL
    #[command(after_help = "Example:\n  limpet webhook set https://chat.example.org/hooks/SECRET --after 5m")]
    Set {
        url: String,
        /// How long a node must have been gone, or back [default: 1m]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        after: Option<Duration>,
    },
    /// Show where it posts
    Show,
    /// Post a test message now
    Test,
    /// Stop posting
    Off,
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<()> {
    let set = async |webhook: Webhook| client.send(Method::PUT, "/api/webhook", webhook).await;
    let lead = if matches!(verb, Verb::Test) { "The test was delivered. " } else { "" };
    let webhook: Webhook = match verb {
        Verb::Set { url, after } => set(Webhook { url: Some(url), after: after.map(|after| after.as_secs()) }).await?,
        Verb::Show => client.get("/api/webhook").await?,
        Verb::Test => client.post("/api/webhook/test", ()).await?,
        Verb::Off => set(Webhook::default()).await?,
    };
    match webhook {
        _ if globals.json => output::json(&webhook)?,
        Webhook { url: Some(url), after: Some(after) } => {
            say(printable(&format!("{lead}Changes that last {after} s are posted to {url}.")));
        }
        _ => say("There is no webhook."),
    }
    Ok(())
}
