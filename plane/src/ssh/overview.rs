//! The state as people see it: in the console, and in the command line's listings.

use std::collections::BTreeSet;

use limpet_wire::ssh::{
    Consent, Grant, Id, Member, Profile, QUORUM, Scope, Service, Session, State, TIME_ERROR_MS, VOTERS, action, kind,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::codec::{NEVER, openssh_key, wall_clock};
use super::sequencer::Inner;

/// Times are Unix milliseconds. Keys and ids are hexadecimal.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = SshOverview)]
pub struct Overview {
    pub network: Option<NetworkRow>,
    pub voters: Vec<VoterRow>,
    pub members: Vec<MemberRow>,
    pub grants: Vec<GrantRow>,
    pub services: Vec<ServiceRow>,
    /// The latest expiry first.
    pub sessions: Vec<SessionRow>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = SshNetwork)]
pub struct NetworkRow {
    pub fingerprint: String,
    pub epoch: u64,
    pub height: u64,
    pub time: u64,
    pub roots: Vec<String>,
    /// What a voter is given as `--plane`.
    pub address: String,
    /// `ok`, `degraded`, `no-quorum` or `split`.
    pub state: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SshVoter)]
pub struct VoterRow {
    pub key: String,
    pub online: bool,
    pub height: Option<u64>,
    /// Its clock, less the plane's.
    pub clock_offset_ms: Option<i64>,
    /// Revocations that it heeds and the log lacks.
    pub held_revocations: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SshMember)]
pub struct MemberRow {
    pub key: String,
    pub name: String,
    pub expires_at: Option<u64>,
    /// `active`, `expired` or `revoked`.
    pub state: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SshGrant)]
pub struct GrantRow {
    pub id: String,
    pub member: String,
    pub member_name: String,
    /// `connect`, `manage` or `register`.
    pub right: String,
    /// `network`, or the id of a service or deployment.
    pub scope: String,
    pub expires_at: Option<u64>,
    /// `active`, `expired` or `revoked`.
    pub state: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SshService)]
pub struct ServiceRow {
    pub key: String,
    pub name: String,
    pub node: String,
    pub operator: String,
    pub operator_name: String,
    pub purpose: String,
    pub command_sha256: String,
    pub host_key: String,
    pub maximum_seconds: u64,
    pub pty: bool,
    pub auto_accept: bool,
    pub expires_at: Option<u64>,
    /// `active`, `expired` or `withdrawn`.
    pub state: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SshSession)]
pub struct SessionRow {
    pub id: String,
    pub service: String,
    pub service_name: String,
    pub node: String,
    pub member: String,
    pub member_name: String,
    pub purpose: String,
    pub expires_at: u64,
    /// `requested`, `accepted`, `running`, `revoked` or `expired`.
    pub state: String,
}

impl Overview {
    pub fn of_plane(inner: &Inner, running: &BTreeSet<Id>, address: String) -> Self {
        let Some(log) = &inner.replica.log else { return Self::default() };
        let time = inner.time().unwrap_or_else(|_| wall_clock());
        let state = match inner.live().count() {
            _ if inner.is_split() => "split",
            VOTERS => "ok",
            QUORUM => "degraded",
            _ => "no-quorum",
        };
        let network = NetworkRow {
            fingerprint: log.trust.fingerprint().to_string(),
            epoch: log.trust.epoch,
            height: log.head().point.height,
            time,
            roots: log.trust.roots.iter().map(Id::to_string).collect(),
            address,
            state: state.into(),
        };
        let voter = |key: &Id| {
            let seat = inner.seats.get(key);
            VoterRow {
                key: key.to_string(),
                online: seat.is_some_and(|seat| seat.live),
                height: seat.and_then(|seat| Some(seat.position?.1)),
                clock_offset_ms: seat.and_then(|seat| seat.clock()?.checked_signed_diff(wall_clock())),
                held_revocations: seat.map(|seat| seat.held),
            }
        };
        let voters = log.trust.voters.iter().map(voter).collect();
        Self { network: Some(network), voters, ..Self::of_records(&log.records, time, running) }
    }

    pub fn of_records(records: &dyn State, time: u64, running: &BTreeSet<Id>) -> Self {
        let name = |key: &Id| records.body(kind::MEMBER, key).map_or_else(String::new, |m: Member| m.name.0.into());
        let is_over = |expires: u64| expires <= time.saturating_add(TIME_ERROR_MS);
        let state = |ended: bool, word: &str, expires| {
            String::from(if ended {
                word
            } else if is_over(expires) {
                "expired"
            } else {
                "active"
            })
        };
        let finite = |expires: u64| (expires < NEVER).then_some(expires);
        let members = records.bodies(kind::MEMBER).map(|(key, member): (_, Member)| MemberRow {
            key: key.to_string(),
            name: member.name.0.into(),
            expires_at: finite(member.validity.expires),
            state: state(member.revoked, "revoked", member.validity.expires),
        });
        let grants = records.bodies(kind::GRANT).map(|(id, grant): (_, Grant)| GrantRow {
            id: id.to_string(),
            member: grant.subject.to_string(),
            member_name: name(&grant.subject),
            right: String::from(match grant.action {
                action::CONNECT => "connect",
                action::MANAGE => "manage",
                _ => "register",
            }),
            scope: if grant.scope.kind == Scope::NETWORK { "network".into() } else { grant.scope.id.to_string() },
            expires_at: finite(grant.validity.expires),
            state: state(grant.revoked, "revoked", grant.validity.expires),
        });
        let services = records.all(kind::SERVICE).filter_map(|(key, _)| {
            let (profile, consent) = describe(records, &key)?;
            Some(ServiceRow {
                key: key.to_string(),
                name: consent.name.0.into(),
                node: consent.host.0.into(),
                operator: profile.operator.to_string(),
                operator_name: name(&profile.operator),
                purpose: profile.purpose.0.into(),
                command_sha256: profile.command_sha256.to_string(),
                host_key: openssh_key(&profile.host_key),
                maximum_seconds: profile.maximum_seconds,
                pty: consent.pty,
                auto_accept: consent.auto_accept,
                expires_at: finite(profile.validity.expires),
                state: state(is_withdrawn(records, &profile), "withdrawn", profile.validity.expires),
            })
        });
        let sessions = records.bodies(kind::SESSION).filter_map(|(id, session): (_, Session)| {
            let (_, consent) = describe(records, &session.service)?;
            Some(SessionRow {
                id: id.to_string(),
                service: session.service.to_string(),
                service_name: consent.name.0.into(),
                node: consent.host.0.into(),
                member: session.member.to_string(),
                member_name: name(&session.member),
                purpose: session.purpose.0.into(),
                expires_at: session.expires,
                state: String::from(match session {
                    Session { revoked: true, .. } => "revoked",
                    _ if is_over(session.expires) => "expired",
                    _ if running.contains(&id) => "running",
                    Session { accepted: true, .. } => "accepted",
                    _ => "requested",
                }),
            })
        });
        let mut overview = Self {
            members: members.collect(),
            grants: grants.collect(),
            services: services.collect(),
            sessions: sessions.collect(),
            ..Self::default()
        };
        overview.members.sort_by(|a, b| a.name.cmp(&b.name));
        overview.grants.sort_by(|a, b| (&a.member_name, &a.right).cmp(&(&b.member_name, &b.right)));
        overview.services.sort_by(|a, b| a.name.cmp(&b.name));
        overview.sessions.sort_by_key(|session| std::cmp::Reverse(session.expires_at));
        overview
    }
}

/// A registered service's profile and consent.
pub fn describe<'s>(records: &'s dyn State, service: &Id) -> Option<(Profile<'s>, Consent<'s>)> {
    let profile = Profile::within(records.body::<Service>(kind::SERVICE, service)?.profile).ok()?;
    let consent = records.body(kind::CONSENT, &profile.deployment)?;
    Some((profile, consent))
}

pub fn is_withdrawn(records: &dyn State, profile: &Profile) -> bool {
    records.is_ended(kind::SERVICE, &profile.service) || records.is_ended(kind::DEPLOYMENT, &profile.deployment)
}
