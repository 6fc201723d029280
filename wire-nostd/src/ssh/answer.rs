//! What voters sign, and how a requester checks it.

use super::cbor::{Field, Raw, VERSION};
use super::command::ACTION;
use super::envelope::{Domain, Envelope};
use super::{
    Error, Evaluation, Floor, Head, Id, Intent, Point, Record, References, Refusal, State, TIME_ERROR_MS, Trust,
    evaluate, kind,
};

array! {
    /// A voter's word on one command. For a mutation, signing it is the vote for its entry.
    struct Statement [kind::STATEMENT, VERSION] {
        /// The fingerprint of the epoch's descriptor.
        trust: Id,
        /// The head of the log once the command has run.
        point: Point,
        /// The digest of the entry at that head.
        entry: Id,
        intent: Id,
        /// Null for a mutation, which can run at one height only.
        challenge: Option<Id>,
        outcome: Id,
        time: u64,
        /// For how many milliseconds the outcome may be acted on.
        lifetime: u64,
    }
}

impl Statement {
    /// The lifetime of a result whose credentials run out at `ends`.
    pub fn lifetime(time: u64, ends: u64, duration: u64) -> u64 {
        duration.min(ends.saturating_sub(time.saturating_add(TIME_ERROR_MS)))
    }

    /// Decodes a statement that a quorum of this epoch signed.
    pub fn certified(domain: Domain, certificate: &[u8], trust: &Trust) -> Result<Self, Error> {
        let statement = Self::decode(Envelope::open_quorum(domain, certificate, &trust.voters)?)?;
        if statement.trust == trust.fingerprint() { Ok(statement) } else { Err(Error::ForeignNetwork) }
    }

    pub fn head(&self) -> Head {
        Head { point: self.point, entry: self.entry, time: self.time }
    }
}

array! {
    struct Outcome<'a> [kind::OUTCOME, VERSION, ACTION] {
        /// 0 permits, 1 refuses.
        disposition: u64,
        code: u64,
        value: &'a [u8],
        refusal: Option<Refusal>,
    }
}

impl<'a> Outcome<'a> {
    pub fn permit(&self) -> Result<Result<Permit<'a>, Refusal>, Error> {
        match self.refusal {
            Some(refusal) => Ok(Err(refusal)),
            None => Permit::decode(self.value).map(Ok),
        }
    }
}

array! {
    struct Permit<'a> [kind::DOMAIN_RESULT, VERSION, ACTION] {
        /// Everything that the command depended on.
        references: References<'a>,
        enclosure: Enclosure<'a>,
    }
}

array! {
    struct Enclosure<'a> [] {
        command: &'a str,
        domain: Raw<'a>,
        governance: Raw<'a>,
        next: Option<Id>,
    }
}

impl<'a> Permit<'a> {
    /// Every enclosed record. A record that the command wrote comes after its predecessor.
    pub fn records(&self) -> impl Iterator<Item = (Record<'a>, &'a [u8])> + use<'a> {
        let items = self.enclosure.governance.items().chain(self.enclosure.domain.items());
        items.filter_map(|bytes| Some((Record::decode(bytes).ok()?, bytes)))
    }

    /// The records that the command wrote.
    pub fn written(&self) -> impl Iterator<Item = (Record<'a>, &'a [u8])> {
        self.records().filter(|(_, bytes)| !self.refers_to(bytes))
    }

    /// The payload of an enclosed record, as the command left it.
    pub fn body<T: Field<'a>>(&self, kind: u64, id: &Id) -> Result<T, Error> {
        self.newest(kind, id).ok_or(Error::Mismatch)?.body()
    }

    fn newest(&self, kind: u64, id: &Id) -> Option<Record<'a>> {
        self.records().map(|(record, _)| record).filter(|record| (record.kind, &record.id) == (kind, id)).last()
    }

    fn refers_to(&self, record: &[u8]) -> bool {
        let digest = Id::digest(record);
        self.references.iter().any(|reference| reference.digest == digest)
    }
}

/// The state before a command, as far as its permit shows it.
struct Enclosed<'a> {
    records: heapless::Vec<(u64, Id, &'a [u8]), { References::MOST }>,
    continues: bool,
}

impl State for Enclosed<'_> {
    fn get(&self, kind: u64, id: &Id) -> Option<&[u8]> {
        self.records.iter().find(|record| (record.0, &record.1) == (kind, id)).map(|record| record.2)
    }

    fn after(&self, kind: u64, id: Option<&Id>) -> Option<(Id, &[u8])> {
        self.records.iter().find(|record| record.0 == kind && Some(&record.1) > id).map(|record| (record.1, record.2))
    }

    fn continues(&self, _: u64, _: &Id) -> bool {
        self.continues
    }
}

/// An outcome and its statement in a quorum's envelope, as the plane delivers them. Nothing in it is trusted yet.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Answer<'a> {
    pub certificate: &'a [u8],
    pub outcome: &'a [u8],
}

/// An answer that passed every check.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verified<'a> {
    pub statement: Statement,
    pub permit: Result<Permit<'a>, Refusal>,
    /// The earliest end of the credentials behind a permit.
    pub ends: u64,
}

impl<'a> Answer<'a> {
    /// Checks that a quorum gave this answer to the encoded `intent` and to the challenge with that digest, that the
    /// enclosed records lead to the same outcome, and that it is no older than `floor`, which then rises.
    /// `scratch` must be as long as the outcome.
    pub fn verify(
        self,
        trust: &Trust,
        intent: &[u8],
        challenge: Option<Id>,
        floor: &mut Floor,
        scratch: &mut [u8],
    ) -> Result<Verified<'a>, Error> {
        let (intent_digest, intent) = (Id::digest(intent), Intent::decode(intent)?);
        let domain = if intent.mutation { Domain::Record } else { Domain::Read };
        let statement = Statement::certified(domain, self.certificate, trust)?;
        let answers = (statement.intent, statement.challenge) == (intent_digest, challenge)
            && challenge.is_none() == intent.mutation
            && statement.outcome == Id::digest(self.outcome);
        if !answers {
            return Err(Error::Mismatch);
        }
        let permit = Outcome::decode(self.outcome)?.permit()?;
        let mut ends = u64::MAX;
        if let Ok(permit) = &permit {
            let read = permit.records().filter(|(_, bytes)| permit.refers_to(bytes)).take(References::MOST);
            let records = read.map(|(record, bytes)| (record.kind, record.id, bytes)).collect();
            let state = &Enclosed { records, continues: permit.enclosure.next.is_some() };
            let point = Some(if intent.mutation { intent.parameters.snapshot.point } else { statement.point });
            let evaluation = Evaluation { trust, state, point, time: statement.time, intent: &intent, intent_digest };
            let (outcome, credentials_end) = evaluate(evaluation, scratch).map_err(|_| Error::Mismatch)?;
            ends = credentials_end;
            if outcome != self.outcome
                || statement.lifetime > Statement::lifetime(statement.time, ends, super::LEASE_MS)
            {
                return Err(Error::Mismatch);
            }
        }
        floor.raise(&statement, permit.as_ref().ok())?;
        Ok(Verified { statement, permit, ends })
    }
}
