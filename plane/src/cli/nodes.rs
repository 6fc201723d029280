//! `limpet nodes`.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use super::client::encode;
use super::output::{self, size, span, word};
use super::{Client, Globals};
use crate::nodes::{NodeView, Status};

const EXAMPLES: &str = "Examples:
  limpet nodes --status offline --sort seen
  limpet nodes --tag site-a --where 'flash<500K' --where model~archer";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[arg(long, ignore_case = true)]
    status: Option<Status>,
    /// Only nodes with this tag; may be repeated
    #[arg(long = "tag", value_name = "TAG", value_delimiter = ',')]
    tags: Vec<String>,
    /// FIELD<VALUE, FIELD>VALUE, FIELD=TEXT or FIELD~TEXT (contains), with the fields of --sort; may be repeated
    #[arg(long = "where", value_name = "TEST", value_parser = Test::parse)]
    tests: Vec<Test>,
    /// Smallest first
    #[arg(long, value_name = "FIELD", ignore_case = true)]
    sort: Option<Field>,
    #[arg(long)]
    reverse: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Field {
    Name,
    Model,
    Firmware,
    Version,
    Uptime,
    Load,
    Ram,
    Flash,
    Tmp,
    /// How far the clock is off, either way
    Clock,
    /// Time since the node was last heard
    Seen,
    /// Link bytes
    Bytes,
}

#[derive(Clone, PartialEq, PartialOrd)]
enum Reading {
    Number(f64),
    Text(String),
}

impl Field {
    fn read(self, node: &NodeView) -> Option<Reading> {
        let text = |text: &String| Reading::Text(text.to_lowercase());
        let health = node.health.as_ref();
        Some(Reading::Number(match self {
            Self::Name => return Some(text(&node.name)),
            Self::Model => return node.model.as_ref().map(text),
            Self::Firmware => return node.firmware.as_ref().map(text),
            Self::Version => return Some(text(&node.agent_version)),
            Self::Uptime => health?.uptime.into(),
            Self::Load => health?.load,
            Self::Ram => health?.ram_free as f64,
            Self::Flash => health?.flash_free as f64,
            Self::Tmp => health?.tmp_free as f64,
            Self::Clock => health?.clock_error.unsigned_abs() as f64,
            Self::Seen => node.last_seen?.elapsed().as_secs_f64(),
            Self::Bytes => node.link_bytes? as f64,
        }))
    }

    fn parse_value(self, text: &str) -> Result<Reading, String> {
        let text = text.trim().to_lowercase();
        Ok(match self {
            Self::Name | Self::Model | Self::Firmware | Self::Version => Reading::Text(text),
            Self::Uptime | Self::Clock | Self::Seen => Reading::Number(output::parse_duration(&text)?.as_secs_f64()),
            Self::Load | Self::Ram | Self::Flash | Self::Tmp | Self::Bytes => {
                let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
                let power = ["", "k", "m", "g"].iter().position(|prefix| unit.trim_end_matches(['i', 'b']) == *prefix);
                let amount = number
                    .trim()
                    .parse::<f64>()
                    .ok()
                    .zip(power)
                    .map(|(number, power)| number * 1024f64.powi(power as i32));
                Reading::Number(amount.ok_or("expected a number such as 1.5, 500K or 2M")?)
            }
        })
    }
}

#[derive(Clone)]
struct Test {
    field: Field,
    sign: u8,
    value: Reading,
}

impl Test {
    fn parse(text: &str) -> Result<Self, String> {
        let at = text.find(['<', '>', '=', '~']).ok_or("expected a test such as 'flash<500K' or model~archer")?;
        let field =
            Field::from_str(text[..at].trim(), true).map_err(|_| "no such field; --help lists them under --sort")?;
        Ok(Self { field, sign: text.as_bytes()[at], value: field.parse_value(&text[at + 1..])? })
    }

    fn holds(&self, node: &NodeView) -> bool {
        self.field.read(node).is_some_and(|reading| match (self.sign, &reading, &self.value) {
            (b'<', ..) => reading < self.value,
            (b'>', ..) => reading > self.value,
            (b'~', Reading::Text(text), Reading::Text(part)) => text.contains(part),
            _ => reading == self.value,
        })
    }
}

/// The nodes with all of `tags`, and with `status` if given.
pub async fn fetch(client: &Client, status: Option<Status>, tags: &[String]) -> Result<Vec<NodeView>> {
    let status = status.map(|status| format!("&status={}", word(status))).unwrap_or_default();
    client.get(&format!("/api/nodes?tag={}{status}", encode(&tags.join(",")))).await
}

pub async fn run(client: &Client, globals: &Globals, args: Args) -> Result<()> {
    let mut nodes = fetch(client, args.status, &args.tags).await?;
    nodes.retain(|node| args.tests.iter().all(|test| test.holds(node)));
    if let Some(field) = args.sort {
        let key = |node: &NodeView| field.read(node).ok_or(());
        nodes.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal));
    }
    if args.reverse {
        nodes.reverse();
    }
    if globals.json {
        return output::json(&nodes);
    }
    let heading = ["NAME", "STATUS", "MODEL", "VERSION", "UP", "LOAD", "RAM", "FLASH", "SEEN", "TAGS"];
    output::table(heading, nodes.iter().map(row), "No nodes match. `limpet key create` prints the line that adds one.");
    Ok(())
}

fn row(node: &NodeView) -> [String; 10] {
    let flags = [(node.maintenance, ", maintenance"), (node.clone, ", cloned")];
    let status = flags.into_iter().filter(|(set, _)| *set).fold(word(node.status), |status, (_, flag)| status + flag);
    let [up, load, ram, flash] = node.health.as_ref().map_or_else(Default::default, |health| {
        [
            span(Duration::from_secs(health.uptime.into())),
            format!("{:.2}", health.load),
            size(health.ram_free),
            size(health.flash_free),
        ]
    });
    let model = node.model.as_ref().filter(|model| !model.is_empty()).unwrap_or(&node.arch).chars().take(32).collect();
    let seen = node.last_seen.map_or("never".into(), |at| span(at.elapsed()));
    [node.name.clone(), status, model, node.agent_version.clone(), up, load, ram, flash, seen, node.tags.join(",")]
}
