//! The authority's state in memory, and what running an entry does to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use limpet_wire::ssh::cbor::{Field, Sequence};
use limpet_wire::ssh::{
    Entry, Error, Evaluation, Head, Id, MAX_RESULT, Outcome, Permit, Point, Record, State, Statement, Trust, admit,
    evaluate, kind, prunable, state_digest,
};

/// A record's kind and id.
pub type Key = (u64, Id);

/// Encoded records with their digests.
#[derive(Clone, Default)]
pub struct Records(BTreeMap<Key, (Id, Arc<[u8]>)>);

impl Records {
    /// Reads records laid end to end.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut records = Self::default();
        Sequence(bytes).try_for_each(|record| records.insert(record).map(drop))?;
        Ok(records)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.values().flat_map(|(_, bytes)| bytes.iter().copied()).collect()
    }

    pub fn digest(&self) -> Id {
        state_digest(self.0.values().map(|(digest, _)| *digest))
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.keys().copied()
    }

    pub fn view(&self) -> &dyn State {
        self
    }

    pub fn insert(&mut self, bytes: &[u8]) -> Result<Key, Error> {
        let Record { kind, id, .. } = Record::decode(bytes)?;
        self.0.insert((kind, id), (Id::digest(bytes), bytes.into()));
        Ok((kind, id))
    }

    /// Stores what a command wrote, and returns the keys.
    pub fn apply(&mut self, permit: &Permit) -> Result<Vec<Key>, Error> {
        permit.written().map(|(_, bytes)| self.insert(bytes)).collect()
    }

    pub fn remove_sessions(&mut self) {
        self.0.retain(|(kind, _), _| *kind != kind::SESSION);
    }
}

impl State for Records {
    fn get(&self, kind: u64, id: &Id) -> Option<&[u8]> {
        self.0.get(&(kind, *id)).map(|(_, bytes)| &**bytes)
    }

    fn after(&self, kind: u64, id: Option<&Id>) -> Option<(Id, &[u8])> {
        let start = Bound::Excluded((kind, id.copied().unwrap_or(Id([0; 32]))));
        let ((found, id), (_, bytes)) = self.0.range((start, Bound::Unbounded)).next()?;
        (*found == kind).then_some((*id, bytes))
    }
}

/// Records, some of them ended by revocations that are not in the log.
pub struct Barred<'a>(pub &'a Records, pub &'a BTreeSet<Key>);

impl State for Barred<'_> {
    fn get(&self, kind: u64, id: &Id) -> Option<&[u8]> {
        self.0.get(kind, id)
    }

    fn after(&self, kind: u64, id: Option<&Id>) -> Option<(Id, &[u8])> {
        self.0.after(kind, id)
    }

    fn is_barred(&self, kind: u64, id: &Id) -> bool {
        self.1.contains(&(kind, *id))
    }
}

/// An entry that has been run, and is not yet part of the state.
pub struct Execution {
    pub entry: Vec<u8>,
    pub statement: Statement,
    pub outcome: Vec<u8>,
    pub records: Records,
    pub changed: Vec<Key>,
}

impl Execution {
    pub fn run(trust: &Trust, head: &Head, before: &Records, bytes: &[u8]) -> Result<Self, Error> {
        let entry = Entry::decode(bytes)?;
        let (intent, intent_digest) = &admit(entry.intent, trust, before, head)?;
        let (time, point, intent_digest) = (entry.time, Some(head.point), *intent_digest);
        let (outcome, _) = decide(Evaluation { trust, state: before, point, time, intent, intent_digest })?;
        let mut records = before.clone();
        let mut changed =
            Outcome::decode(&outcome)?.permit()?.map_or(Ok(Vec::new()), |permit| records.apply(&permit))?;
        if let Some(session) = prunable(&records, time) {
            records.0.remove(&(kind::SESSION, session));
            changed.push((kind::SESSION, session));
        }
        let statement = Statement {
            trust: trust.fingerprint(),
            point: Point { epoch: trust.epoch, height: entry.height, state: records.digest() },
            entry: Id::digest(bytes),
            intent: intent_digest,
            challenge: None,
            outcome: Id::digest(&outcome),
            time,
            lifetime: 0,
        };
        Ok(Self { entry: bytes.to_vec(), statement, outcome, records, changed })
    }
}

/// The encoded outcome, and the earliest end of the credentials behind it.
pub fn decide(evaluation: Evaluation) -> Result<(Vec<u8>, u64), Error> {
    evaluate(evaluation, &mut [0; MAX_RESULT]).map(|(outcome, ends)| (outcome.to_vec(), ends))
}
