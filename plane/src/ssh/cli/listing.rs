//! The listings. All but the voters' health come from the certified state.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Subcommand;
use limpet_link::printable;
use limpet_wire::ssh::State;

use super::member::Member;
use crate::cli::Client;
use crate::cli::output::{self, say, span, table};
use crate::ssh::codec::wall_clock;
use crate::ssh::overview::Overview;

#[derive(Clone, Copy, Subcommand)]
pub enum Listing {
    /// List services
    Services,
    /// List sessions
    Sessions,
    /// List members
    Members,
    /// List grants
    Grants,
}

impl Listing {
    pub async fn print(self, member: &mut Member, json: bool) -> Result<()> {
        self.show(&member.state().await?.0, wall_clock(), json)
    }

    pub fn show(self, records: &dyn State, time: u64, json: bool) -> Result<()> {
        let Overview { services, sessions, members, grants, .. } =
            Overview::of_records(records, time, &BTreeSet::new());
        let left = |end: Option<u64>| match end.map(|end| end.saturating_sub(time)) {
            None => "never".into(),
            Some(0) => String::new(),
            Some(left) => format!("in {}", span(Duration::from_millis(left))),
        };
        match self {
            Self::Services if json => output::json(&services)?,
            Self::Sessions if json => output::json(&sessions)?,
            Self::Members if json => output::json(&members)?,
            Self::Grants if json => output::json(&grants)?,
            Self::Services => table(
                ["NAME", "KEY", "STATE", "OPERATOR", "ACCEPTS", "LONGEST", "EXPIRES", "PURPOSE"],
                services.into_iter().map(|row| {
                    let accepts = if row.auto_accept { "itself" } else { "operator" }.into();
                    let (key, longest) = (short(&row.key), format!("{}s", row.maximum_seconds));
                    [row.name, key, row.state, row.operator_name, accepts, longest, left(row.expires_at), row.purpose]
                }),
                "No services. `limpet-agent ssh consent` on a board makes one.",
            ),
            Self::Sessions => table(
                ["ID", "SERVICE", "MEMBER", "STATE", "EXPIRES"],
                sessions.into_iter().map(|row| {
                    let expires = if row.state == "revoked" { String::new() } else { left(Some(row.expires_at)) };
                    [short(&row.id), row.service_name, row.member_name, row.state, expires]
                }),
                "No sessions. `limpet ssh connect NODE` requests one.",
            ),
            Self::Members => table(
                ["NAME", "KEY", "STATE", "EXPIRES"],
                members.into_iter().map(|row| [row.name, row.key, row.state, left(row.expires_at)]),
                "No members. `limpet ssh admit` adds one.",
            ),
            Self::Grants => table(
                ["ID", "MEMBER", "RIGHT", "SCOPE", "STATE", "EXPIRES"],
                grants.into_iter().map(|row| {
                    [short(&row.id), row.member_name, row.right, short(&row.scope), row.state, left(row.expires_at)]
                }),
                "No grants. `limpet ssh grant` issues one.",
            ),
        }
        Ok(())
    }
}

pub async fn status(client: &Client, json: bool) -> Result<()> {
    let Overview { network, voters, .. } = client.get("/api/ssh").await?;
    if json {
        return output::json(&serde_json::json!({ "network": network, "voters": voters }));
    }
    let network = network.context("there is no SSH network yet: run `limpet ssh network create`")?;
    say(printable(&format!("network  {}", network.fingerprint)));
    say(printable(&format!("plane    {}", network.address)));
    say(printable(&format!("state    {}, at epoch {} and height {}", network.state, network.epoch, network.height))
        + "\n");
    let number = |value: Option<u64>| value.map(|value| value.to_string()).unwrap_or_default();
    let rows = voters.into_iter().map(|voter| {
        let state = if voter.online { "online" } else { "offline" }.into();
        let clock = voter.clock_offset_ms.map(|offset| format!("{offset:+} ms")).unwrap_or_default();
        [voter.key, state, number(voter.height), clock, number(voter.held_revocations)]
    });
    table(["VOTER", "STATE", "HEIGHT", "CLOCK", "HELD"], rows, "");
    Ok(())
}

fn short(id: &str) -> String {
    id.chars().take(12).collect()
}
