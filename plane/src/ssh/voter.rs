//! One voter: its key, its replica, and its answer to each message. It does no networking.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use limpet_link::random;
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::Domain;
use limpet_wire::ssh::message::{Greeting, Peer, Report, Status};
use limpet_wire::ssh::{
    Challenge, Entry, Error, Evaluation, Id, Intent, MAX_RESULT, Refusal, SigningKey, Statement, check_read_time,
    evaluate_revocation, kind,
};

use super::codec::{frame, seal, wall_clock};
use super::records::{Barred, Key, Records, decide};
use super::replica::Replica;

const KEYSPACE: &str = "voter.1";
/// The key lives in the store, so that a voter that has lost the record of its votes cannot vote again.
const SEED: &[u8] = b"seed";
const HELD: &[u8] = b"H";

pub struct Voter {
    key: SigningKey,
    database: Database,
    table: Keyspace,
    pub replica: Replica,
    /// What revocations that are not in the log have ended.
    held: BTreeSet<Key>,
}

impl Voter {
    /// Opens the voter in `directory`. Only `create` makes a key.
    pub fn open(directory: &Path, create: bool) -> Result<Self> {
        let path = directory.join("voter");
        let missing = || format!("{} holds no voter: run `limpet authority init`", directory.display());
        ensure!(create || path.exists(), missing());
        let database = match Database::builder(path).cache_size(256 << 10).worker_threads(1).open() {
            Err(fjall::Error::Locked) => bail!("the voter in {} is already running", directory.display()),
            opened => opened?,
        };
        let table = database.keyspace(KEYSPACE, KeyspaceCreateOptions::default)?;
        if create && !table.contains_key(SEED)? {
            table.insert(SEED, random::<32>())?;
            database.persist(PersistMode::SyncAll)?;
        }
        let key = SigningKey::try_from(&*table.get(SEED)?.with_context(missing)?).map_err(|_| Error::Malformed)?;
        let held = table.prefix(HELD).map(|item| Ok(postcard::from_bytes(&item.key()?[HELD.len()..])?));
        let held = held.collect::<Result<_>>()?;
        Ok(Self { key, replica: Replica::open(database.clone())?, database, table, held })
    }

    pub fn id(&self) -> Id {
        Id::of(&self.key)
    }

    pub fn status(&self) -> Status<'_> {
        let signed = self.replica.log.as_ref().and_then(|log| log.signed.as_ref());
        Status {
            position: self.replica.position(),
            signed: signed.map(|signed| signed.entry.as_slice()),
            clock: wall_clock(),
            held: self.held.len() as u64,
        }
    }

    /// The framed replies to one message from the plane. An error ends the connection.
    pub fn answer(&mut self, message: Peer, pinned: &Id) -> Result<Vec<u8>> {
        let (id, signed) = match message {
            Peer::Nonce(subject) => {
                return Ok(frame(&Peer::Hello(&seal(Domain::Record, &Greeting { subject }, &self.key)?)));
            }
            Peer::Ask => return Ok(frame(&Peer::Status(self.status()))),
            Peer::Fetch(position) => {
                return Ok([self.replica.history(position)?.0, frame(&Peer::Status(self.status()))].concat());
            }
            Peer::Epoch { chain, records } => {
                self.keep_revocations_missing_from(&Records::parse(records)?)?;
                return self.advance(None, |replica| replica.enter(chain, records, pinned));
            }
            Peer::Certified { entry, certificate } => {
                return self.advance(Some(entry), |replica| replica.adopt(entry, certificate).map(drop));
            }
            Peer::Propose { id, entry } => (id, self.vote(entry)),
            Peer::Read { id, time, intent, challenge } => (id, self.read(time, intent, challenge)),
            Peer::Report { id, nonce } => (id, self.report(nonce)),
            Peer::Declined { reason, .. } => bail!("the plane says: {}", limpet_link::printable(reason)),
            Peer::Hello(_) | Peer::Status(_) | Peer::Signed { .. } => bail!(Error::Malformed),
        };
        Ok(match signed {
            Ok((envelope, body)) => frame(&Peer::Signed { id, envelope: &envelope, body: &body }),
            Err(error) => {
                [frame(&Peer::Declined { id, reason: &error.to_string() }), frame(&Peer::Status(self.status()))]
                    .concat()
            }
        })
    }

    /// Takes a signed revocation from outside the log. From now on no read relies on what it ends.
    pub fn hold(&mut self, signed: &[u8]) -> Result<()> {
        match self.target(signed)? {
            Ok(key) => {
                self.held.insert(key);
                self.table.insert(held_key(key)?, signed)?;
                Ok(self.database.persist(PersistMode::SyncData)?)
            }
            Err(Refusal::AlreadyDone) => Ok(()),
            Err(refusal) => Err(refusal.into()),
        }
    }

    fn vote(&mut self, entry: &[u8]) -> Result<(Vec<u8>, Vec<u8>)> {
        let execution = self.replica.sign(entry, wall_clock())?;
        Ok((seal(Domain::Record, &execution.statement, &self.key)?, execution.outcome.clone()))
    }

    fn read(&self, time: u64, intent: &[u8], challenge: &[u8]) -> Result<(Vec<u8>, Vec<u8>)> {
        let log = self.replica.log()?;
        let (trust, tip) = (&log.trust, log.witness.tip());
        check_read_time(time, &tip, wall_clock())?;
        let (intent, intent_digest) = Intent::open(intent, trust)?;
        let (challenge, challenge_digest) = Challenge::open(challenge, &intent, &intent_digest)?;
        let state = &Barred(log.tip(), &self.held);
        let (outcome, ends) =
            decide(Evaluation { trust, state, point: Some(tip.point), time, intent: &intent, intent_digest })?;
        let statement = Statement {
            trust: trust.fingerprint(),
            point: tip.point,
            entry: tip.entry,
            intent: intent_digest,
            challenge: Some(challenge_digest),
            outcome: Id::digest(&outcome),
            time,
            lifetime: Statement::lifetime(time, ends, challenge.duration),
        };
        Ok((seal(Domain::Read, &statement, &self.key)?, outcome))
    }

    fn report(&self, nonce: Id) -> Result<(Vec<u8>, Vec<u8>)> {
        let mut revocations = self.signed_revocation(None).unwrap_or_default();
        for item in self.table.prefix(HELD) {
            revocations.extend_from_slice(&item.value()?);
        }
        let report = Report { nonce, certified: self.replica.log()?.head(), revocations: Id::digest(&revocations) };
        Ok((seal(Domain::Record, &report, &self.key)?, revocations))
    }

    /// Moves the replica on. A revocation that this voter signed is kept even if its entry loses to `winner`.
    fn advance(&mut self, winner: Option<&[u8]>, step: impl FnOnce(&mut Replica) -> Result<()>) -> Result<Vec<u8>> {
        if let Some(revocation) = self.signed_revocation(winner) {
            self.hold(&revocation)?;
        }
        step(&mut self.replica)?;
        let records = self.replica.log()?.records.view();
        let pruned = |(kind, id): &Key| *kind == kind::SESSION && records.get(*kind, id).is_none();
        let ended: Vec<_> =
            self.held.iter().copied().filter(|key| pruned(key) || records.is_ended(key.0, &key.1)).collect();
        for key in ended {
            self.table.remove(held_key(key)?)?;
            self.held.remove(&key);
        }
        Ok(Vec::new())
    }

    /// A root may have made an epoch just before a revocation was certified.
    fn keep_revocations_missing_from(&mut self, genesis: &Records) -> Result<()> {
        let Some(log) = &self.replica.log else { return Ok(()) };
        for (kind, id) in log.records.keys().filter(|(kind, _)| *kind != kind::SESSION) {
            if log.records.view().is_ended(kind, &id)
                && !genesis.view().is_ended(kind, &id)
                && self.held.insert((kind, id))
            {
                self.table.insert(held_key((kind, id))?, [])?;
            }
        }
        Ok(())
    }

    /// The valid revocation in the entry that this voter has signed, unless that entry is `except`.
    fn signed_revocation(&self, except: Option<&[u8]>) -> Option<Vec<u8>> {
        let signed = self.replica.log.as_ref()?.signed.as_ref().filter(|signed| Some(&*signed.entry) != except)?;
        let intent = Entry::decode(&signed.entry).ok()?.intent;
        matches!(self.target(intent), Ok(Ok(_))).then(|| intent.to_vec())
    }

    fn target(&self, signed: &[u8]) -> Result<Result<Key, Refusal>> {
        let (log, mut outcome) = (self.replica.log()?, [0; MAX_RESULT]);
        let ruling = evaluate_revocation(&log.trust, &log.records, signed, &mut outcome)?;
        Ok(ruling.and_then(|permit| {
            permit.written().map(|(record, _)| (record.kind, record.id)).next().ok_or(Refusal::Unknown)
        }))
    }
}

fn held_key(key: Key) -> Result<Vec<u8>> {
    Ok(postcard::to_extend(&key, HELD.to_vec())?)
}
