//! Admitting, granting, registering and revoking.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use limpet_link::{printable, random};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::Domain;
use limpet_wire::ssh::message::Notice;
use limpet_wire::ssh::{
    Chain, Command, Consent, Desired, Error, Fence, Id, Intent, Label, MAX_REQUEST, Offer, Profile, Record, Reference,
    References, Scope, Snapshot, State, Validity, action, kind,
};
use serde::{Deserialize, Serialize};

use super::home::Home;
use super::member::{Member, parse};
use crate::ssh::codec::{NEVER, REVOCATION_PREFIX, deployment_of, encode, seal, to_token, wall_clock};
use crate::ssh::overview::describe;
use crate::ssh::protocol::{Ask, Tell};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Right {
    /// Request sessions
    Connect,
    /// Admit a board's deployment
    Register,
    /// Register a deployment's service
    Manage,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    /// One session; for its member or operator
    Session,
    /// A member, with all that rests on its grants; for a root or that member
    Member,
    /// One grant; for a root
    Grant,
    /// A service's deployment; for a root or its operator
    Service,
}

/// What an operator signs to put a service on the network.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    desired: Vec<u8>,
    consent: Vec<u8>,
    profile: Vec<u8>,
}

pub fn validity(lasting: Option<Duration>) -> Validity {
    let end = |lasting: Duration| (u128::from(wall_clock()) + lasting.as_millis()).min(NEVER.into()) as u64;
    Validity { not_before: 0, expires: lasting.map_or(NEVER, end) }
}

pub async fn admit(member: &mut Member, key: Id, name: Label<'_>, validity: Validity) -> Result<()> {
    let (records, _) = member.state().await?;
    let taken = resolve(&records, kind::MEMBER, name.0)
        .is_ok_and(|other| other != key && !records.view().is_ended(kind::MEMBER, &other));
    ensure!(!taken, "another member is called {}: choose another --name", name.0);
    member.run(Command::Admit { member: key, name, validity }).await.map(drop)
}

pub async fn grant(
    member: &mut Member,
    subject: Id,
    right: Right,
    service: Option<Id>,
    validity: Validity,
) -> Result<Id> {
    let action = match right {
        Right::Connect => action::CONNECT,
        Right::Register => action::REGISTER,
        Right::Manage => action::MANAGE,
    };
    let scope = match service {
        None => Scope { kind: Scope::NETWORK, id: member.trust.realm.network },
        Some(id) if right == Right::Connect => Scope { kind: Scope::SERVICE, id },
        Some(service) => Scope { kind: Scope::DEPLOYMENT, id: deployment_of(&service) },
    };
    let grant = Id(random());
    member.run(Command::Issue { grant, subject, action, scope, validity }).await.map(|_| grant)
}

impl Registration {
    pub const PREFIX: &str = "service_";

    /// Signs the board's offer as its operator. `host` is the node's id.
    pub async fn sign(
        member: &mut Member,
        offer: &Offer<'_>,
        name: Label<'_>,
        host: &str,
        validity: Validity,
    ) -> Result<Self> {
        let (me, realm, &Offer { service, command_sha256, .. }) = (member.home.id(), member.trust.realm, offer);
        ensure!(offer.operator == me, "the board consented to the operator {}, and this key is {me}", offer.operator);
        let pinned = Chain(&member.chain).follow(&offer.network);
        ensure!(pinned.is_ok_and(|trust| trust == member.trust), "the board consented to another network");
        let (records, _) = member.state().await?;
        ensure!(records.get(kind::SERVICE, &service).is_none(), "this offer has been registered already");
        let rival =
            resolve(&records, kind::SERVICE, name.0).ok().filter(|other| is_active(&records, kind::SERVICE, other));
        ensure!(
            rival.is_none(),
            "a service is called {0} already: run `limpet ssh withdraw {0}`, or choose another --name",
            name.0
        );

        let (deployment, endpoint) = (deployment_of(&service), Id::sha256(host.as_bytes()));
        let record = |kind, body: Vec<u8>| encode(&Record::first(kind, realm, deployment, &body));
        let desired = record(kind::DESIRED, encode(&Desired { command_sha256, service, endpoint })?)?;
        // An earlier attempt may have got as far as the deployment.
        let consent = records.view().body(kind::CONSENT, &deployment).unwrap_or(Consent {
            name,
            host: Label(host),
            operator: me,
            service,
            endpoint,
            validity,
            desired: Id::digest(&desired),
            pty: offer.pty,
            auto_accept: offer.auto_accept,
        });
        let consent_record = record(kind::CONSENT, encode(&consent)?)?;
        let profile = Profile {
            realm,
            deployment,
            service,
            operator: me,
            host_key: offer.host_key,
            command_sha256,
            endpoint,
            purpose: offer.purpose,
            maximum_seconds: offer.maximum_seconds,
            validity: consent.validity,
            desired: Reference::to(&desired)?,
            consent: Reference::to(&consent_record)?,
        };
        let key = &member.home.key;
        let consent = seal(Domain::Record, &Record::decode(&consent_record)?, key)?;
        Ok(Self { desired, consent, profile: seal(Domain::Record, &profile, key)? })
    }

    pub fn command_sha256(&self) -> Result<Id> {
        Ok(Profile::within(&self.profile)?.command_sha256)
    }

    /// Takes the registrar's step unless it has been taken, then the manager's. Returns the service's key.
    pub async fn submit(&self, member: &mut Member) -> Result<Id> {
        let Profile { deployment, service, .. } = Profile::within(&self.profile)?;
        if member.state().await?.0.get(kind::DEPLOYMENT, &deployment).is_none() {
            let deploy = Command::Deploy { deployment, desired: &self.desired, consent: &self.consent };
            member.run(deploy).await.context("cannot admit the deployment, which takes the `register` right")?;
        }
        let registered = member.run(Command::ServiceRegister { profile: &self.profile }).await;
        registered
            .context("the deployment is admitted, but not its service, which takes the `manage` right")
            .map(|_| service)
    }
}

impl Target {
    pub fn kind(self) -> u64 {
        match self {
            Self::Session => kind::SESSION,
            Self::Member => kind::MEMBER,
            Self::Grant => kind::GRANT,
            Self::Service => kind::SERVICE,
        }
    }

    pub fn revocation(self, id: Id) -> Command<'static> {
        match self {
            Self::Session => Command::GrantRevoke { session: id },
            Self::Service => Command::Revoke { id: deployment_of(&id), kind: kind::DEPLOYMENT },
            Self::Member | Self::Grant => Command::Revoke { id, kind: self.kind() },
        }
    }
}

/// A signed revocation that a voter takes from anyone's hand.
pub fn direct_revocation(home: &Home, command: Command) -> Result<String> {
    let trust = home.trust()?;
    let snapshot = Snapshot { point: trust.origin().point, references: References::NONE };
    Ok(to_token(REVOCATION_PREFIX, Intent::seal(&trust, &home.key, command, (None, snapshot), &mut [0; MAX_REQUEST])?))
}

/// Lets a board that stopped during a session take new ones. Returns that session, if there was one.
pub async fn fence(member: &mut Member, service: Id) -> Result<Option<Id>> {
    let (fence, unresolved) = board_store(member, service, &[]).await?;
    if !unresolved {
        return Ok(None);
    }
    ensure!(fence.service == service, Error::Mismatch);
    board_store(member, service, &seal(Domain::Record, &fence, &member.home.key)?).await.map(|_| fence.session)
}

async fn board_store(member: &mut Member, service: Id, signed: &[u8]) -> Result<(Fence, bool)> {
    match parse(&member.ask(&Ask::Fence { service, signed }).await?)? {
        Tell::Notice(Notice::Store { fence, unresolved }) => Ok((Fence::decode(fence)?, unresolved)),
        Tell::Notice(Notice::Ended { reason, .. }) => bail!("the board says: {}", printable(reason)),
        _ => bail!(Error::Mismatch),
    }
}

/// Finds a record in the certified state by its id, the first eight or more digits of that, or its name.
pub async fn lookup(member: &mut Member, kind: u64, text: &str) -> Result<Id> {
    match text.parse() {
        Ok(id) => Ok(id),
        Err(_) => resolve(&member.state().await?.0, kind, text),
    }
}

fn resolve(records: &dyn State, kind: u64, text: &str) -> Result<Id> {
    let (text, digits) = (text.trim(), text.trim().to_ascii_lowercase());
    let is_named = |id: &Id| match kind {
        kind::MEMBER => records
            .body(kind, id)
            .is_some_and(|member: limpet_wire::ssh::Member| member.name.0.eq_ignore_ascii_case(text)),
        kind::SERVICE => describe(records, id).is_some_and(|(_, consent)| is_called(&consent, text)),
        _ => false,
    };
    let ids = records.all(kind).map(|(id, _)| id);
    let mut found: Vec<_> =
        ids.filter(|id| is_named(id) || digits.len() >= 8 && id.to_string().starts_with(&digits)).collect();
    if found.iter().any(|id| is_active(records, kind, id)) {
        found.retain(|id| is_active(records, kind, id));
    }
    let listing = match kind {
        kind::SESSION => "sessions",
        kind::MEMBER => "members",
        kind::GRANT => "grants",
        _ => "services",
    };
    match found[..] {
        [id] => Ok(id),
        [] => bail!("nothing in `limpet ssh {listing}` matches {text:?}"),
        _ => bail!("several in `limpet ssh {listing}` match {text:?}: give the full id"),
    }
}

/// Whether the operator's consent gives the service this name or node id.
pub fn is_called(consent: &Consent, name: &str) -> bool {
    consent.name.0.eq_ignore_ascii_case(name) || consent.host.0 == name
}

pub fn is_active(records: &dyn State, kind: u64, id: &Id) -> bool {
    let is_over = |(profile, _): (Profile, _)| {
        records.is_ended(kind::DEPLOYMENT, &profile.deployment) || profile.validity.expires <= wall_clock()
    };
    !(records.is_ended(kind, id) || kind == kind::SERVICE && describe(records, id).is_some_and(is_over))
}
