//! Creating a network, and moving it to a new epoch.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use limpet_link::random;
use limpet_wire::ssh::cbor::{Field, Sequence};
use limpet_wire::ssh::envelope::{Domain, Envelope};
use limpet_wire::ssh::message::Report;
use limpet_wire::ssh::{
    Error, Floor, Grant, Id, Label, MAX_RESULT, Realm, Record, Scope, Trust, VOTERS, Validity, action,
    evaluate_revocation, kind,
};

use super::home::Home;
use super::member::{Member, ask, parse};
use crate::ssh::codec::{NEVER, encode, seal};
use crate::ssh::protocol::{Ask, Tell};
use crate::ssh::records::Records;
use crate::ssh::socket::Socket;

/// A new network's chain and first records. Its creator is a root, and a member with every right.
fn found(home: &Home, name: Label, voters: &[Id], roots: &[Id]) -> Result<(Trust, Vec<u8>, Records)> {
    let (realm, me) = (Realm { network: Id(random()), incarnation: Id(random()) }, home.id());
    let (validity, mut records) = (Validity { not_before: 0, expires: NEVER }, Records::default());
    let mut add = |kind, id, body: Vec<u8>| records.insert(&encode(&Record::first(kind, realm, id, &body))?);
    add(kind::MEMBER, me, encode(&limpet_wire::ssh::Member { name, validity, revoked: false })?)?;
    for action in [action::REGISTER, action::CONNECT, action::MANAGE] {
        let scope = Scope { kind: Scope::NETWORK, id: realm.network };
        add(kind::GRANT, Id(random()), encode(&Grant { subject: me, action, scope, validity, revoked: false })?)?;
    }
    let trust = descriptor(realm, None, voters, &[roots, &[me]].concat(), &records)?;
    let chain = seal(Domain::Record, &trust, &home.key)?;
    Ok((trust, chain, records))
}

/// Returns the fingerprint, and the plane's address for voters.
pub async fn create(
    home: Home,
    mut plane: Socket,
    name: Label<'_>,
    voters: &[Id],
    roots: &[Id],
    replace: bool,
) -> Result<(Id, String)> {
    ensure!(!home.has_joined(), "{} belongs to a network already: choose another --home", home.directory.display());
    let (trust, chain, records) = found(&home, name, voters, roots)?;
    let address = publish(&mut plane, &chain, &records, replace).await?;
    home.pin(Floor::pinned(trust.fingerprint()), &chain)?;
    Ok((trust.fingerprint(), address))
}

/// Starts the next epoch from the certified state, with every revocation that a voter reports beyond it.
///
/// Two honest voters signed each certified revocation, so three reports include one of them. A voter that is ahead of
/// the state that the plane shows does not count, since the plane may be hiding what it has.
pub async fn next_epoch(member: &mut Member, voters: &[Id], roots: &[Id], needed: usize) -> Result<(Id, String)> {
    let (old, nonce) = (member.trust.clone(), Id(random()));
    ensure!(old.roots.contains(&member.home.id()), "only a root can start an epoch");
    let reply = member.ask(&Ask::Reports { nonce }).await?;
    let Tell::Reports(reports) = parse(&reply)? else { bail!(Error::Mismatch) };
    let (mut records, point) = member.state().await?;
    let mut heard = BTreeSet::new();
    for (signed, revocations) in reports {
        let Ok((payload, voter)) = Envelope::open(Domain::Record, signed) else { continue };
        let Ok(report) = Report::decode(payload) else { continue };
        if !old.voters.contains(&voter) || (report.nonce, report.revocations) != (nonce, Id::digest(revocations)) {
            continue;
        }
        heard.extend(point.reaches(&report.certified.point).then_some(voter));
        for revocation in Sequence(revocations) {
            if let Ok(Ok(permit)) = evaluate_revocation(&old, &records, revocation, &mut [0; MAX_RESULT]) {
                records.apply(&permit)?;
            }
        }
    }
    ensure!(
        heard.len() >= needed,
        "only {0} voters reported, so a revocation could be lost: bring more back, or take that risk with --reports {0}",
        heard.len()
    );
    records.remove_sessions();
    let (voters, roots) =
        (if voters.is_empty() { &old.voters } else { voters }, if roots.is_empty() { &old.roots } else { roots });
    let trust = descriptor(old.realm, Some(&old), voters, roots, &records)?;
    let chain = [member.chain.clone(), seal(Domain::Record, &trust, &member.home.key)?].concat();
    let address = publish(&mut member.plane, &chain, &records, false).await?;
    let mut floor = member.home.floor()?;
    floor.enter(&trust);
    member.home.raise(&floor, &chain).map(|()| (trust.fingerprint(), address))
}

async fn publish(plane: &mut Socket, chain: &[u8], records: &Records, replace: bool) -> Result<String> {
    match parse(&ask(plane, &Ask::Publish { chain, records: &records.to_bytes(), replace }).await?)? {
        Tell::Published(address) => Ok(limpet_link::printable(address)),
        _ => bail!(Error::Mismatch),
    }
}

fn descriptor(realm: Realm, previous: Option<&Trust>, voters: &[Id], roots: &[Id], records: &Records) -> Result<Trust> {
    let (voters, roots) = (BTreeSet::from_iter(voters.iter().copied()), BTreeSet::from_iter(roots.iter().copied()));
    ensure!(voters.len() == VOTERS, "give four different --voter keys, each from `limpet authority init`");
    if let Some(mistyped) = voters.union(&roots).find(|key| !key.is_key()) {
        bail!("{mistyped} is not a key: copy it again");
    }
    ensure!(roots.len() <= 16 && roots.is_disjoint(&voters), "there can be at most 16 roots, and no voter can be one");
    Ok(Trust {
        realm,
        epoch: previous.map_or(0, |previous| previous.epoch + 1),
        predecessor: previous.map(Trust::fingerprint),
        voters: voters.into_iter().collect(),
        roots: roots.into_iter().collect(),
        genesis: records.digest(),
    })
}
