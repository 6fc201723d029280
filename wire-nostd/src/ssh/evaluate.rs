//! The one function that decides every command, for voters and for the requesters that check them.

use super::answer::{Outcome, Permit};
use super::cbor::{Field, Raw, VERSION, Writer};
use super::command::ACTION;
use super::{Error, Id, Intent, Point, Record, Reference, References, Refusal, State, Trust, kind};

/// A command to decide, at a point of the log and a signed time.
#[derive(Clone, Copy)]
pub struct Evaluation<'a> {
    pub trust: &'a Trust,
    pub state: &'a dyn State,
    /// The head of the log before the command. Without it the intent's snapshot is not checked.
    pub point: Option<Point>,
    pub time: u64,
    pub intent: &'a Intent<'a>,
    pub intent_digest: Id,
}

/// Writes the encoded [`Outcome`] to `out`. Also returns the earliest end of the credentials that it relied on.
pub fn evaluate<'b>(evaluation: Evaluation, out: &'b mut [u8]) -> Result<(&'b [u8], u64), Error> {
    let mut run = Run::new(evaluation);
    let refusal = run.command().and_then(|()| run.check_snapshot()).err();
    let mut writer = Writer::new(out);
    writer.array(7);
    [kind::OUTCOME, VERSION].iter().for_each(|field| field.write(&mut writer));
    ACTION.write(&mut writer);
    u64::from(refusal.is_some()).write(&mut writer);
    refusal.map_or(0, Refusal::code).write(&mut writer);
    writer.wrapped(&|writer| run.write_value(refusal.is_none(), writer));
    refusal.write(&mut writer);
    Ok((writer.finish()?, if refusal.is_none() { run.ends } else { u64::MAX }))
}

/// Decides a signed revocation, whose permit writes the one record that it ends. Where in the log it was meant to go
/// is ignored, so that it can be handed to a voter directly.
pub fn evaluate_revocation<'b>(
    trust: &Trust,
    state: &dyn State,
    signed: &[u8],
    out: &'b mut [u8],
) -> Result<Result<Permit<'b>, Refusal>, Error> {
    let (intent, intent_digest) = Intent::open(signed, trust)?;
    if !intent.parameters.command.is_revocation() {
        return Err(Error::Mismatch);
    }
    let (outcome, _) =
        evaluate(Evaluation { trust, state, point: None, time: 0, intent: &intent, intent_digest }, out)?;
    Outcome::decode(outcome)?.permit()
}

/// Room for the records that one command writes.
const WRITTEN: usize = 2048;

/// What an evaluation has read and written so far. The rules themselves are in `rules.rs`.
pub(super) struct Run<'a> {
    pub input: Evaluation<'a>,
    /// Sorted by kind and id.
    read: heapless::Vec<(Reference, &'a [u8]), { References::MOST }>,
    written: heapless::Vec<u8, WRITTEN>,
    pub next: Option<Id>,
    pub ends: u64,
}

impl From<Error> for Refusal {
    /// Stored records always decode, so only those that a command carries can fail to.
    fn from(error: Error) -> Self {
        if error == Error::TooLarge { Self::Capacity } else { Self::BadProfile }
    }
}

impl<'a> Run<'a> {
    fn new(input: Evaluation<'a>) -> Self {
        Self { input, read: heapless::Vec::new(), written: heapless::Vec::new(), next: None, ends: u64::MAX }
    }

    /// Reads a record and makes it a dependency of the result.
    pub fn depend(&mut self, kind: u64, id: &Id) -> Result<(Reference, Record<'a>), Refusal> {
        let bytes = self.input.state.get(kind, id).ok_or(Refusal::Unknown)?;
        let reference = Reference::to(bytes)?;
        if let Err(index) = self.read.binary_search_by(|(other, _)| (other.kind, &other.id).cmp(&(kind, id))) {
            self.read.insert(index, (reference, bytes)).map_err(|_| Refusal::Capacity)?;
        }
        Ok((reference, Record::decode(bytes)?))
    }

    /// Writes the first generation of a record, or the next one.
    pub fn put(&mut self, kind: u64, id: Id, body: &dyn Fn(&mut Writer)) -> Result<(), Refusal> {
        let (mut payload, mut encoded) = ([0; WRITTEN], [0; WRITTEN]);
        let mut writer = Writer::new(&mut payload);
        body(&mut writer);
        let mut record = Record::first(kind, self.input.trust.realm, id, writer.finish()?);
        if let Ok((previous, _)) = self.depend(kind, &id) {
            (record.generation, record.predecessor) = (previous.generation + 1, Some(previous.digest));
        }
        self.written.extend_from_slice(record.encode(&mut encoded)?).map_err(|_| Refusal::Capacity)
    }

    fn check_snapshot(&self) -> Result<(), Refusal> {
        let Some(head) = self.input.point else { return Ok(()) };
        let snapshot = &self.input.intent.parameters.snapshot;
        let mut expected = 0;
        for reference in snapshot.references.iter() {
            expected += 1;
            if !self.read.iter().any(|(read, _)| *read == reference) {
                return Err(Refusal::StaleSnapshot);
            }
        }
        let floor = snapshot.point;
        if self.input.intent.mutation && (expected != self.read.len() || floor != head) {
            Err(Refusal::StaleSnapshot)
        } else if floor.epoch > head.epoch {
            Err(Refusal::WrongEpoch)
        } else if !head.reaches(&floor) {
            Err(Refusal::BelowFloor)
        } else {
            Ok(())
        }
    }

    /// Each list holds the records read, then those written.
    fn write_value(&self, permitted: bool, writer: &mut Writer) {
        writer.array(4 + u64::from(permitted));
        [kind::DOMAIN_RESULT, VERSION].iter().for_each(|field| field.write(writer));
        ACTION.write(writer);
        if !permitted {
            return writer.array(0);
        }
        writer.array(self.read.len() as u64);
        self.read.iter().for_each(|(reference, _)| reference.write(writer));
        writer.array(4);
        self.input.intent.parameters.command.name().write(writer);
        for domain in [true, false] {
            let records = self.read.iter().map(|(_, bytes)| *bytes).chain(super::cbor::Sequence(&self.written));
            let records =
                records.filter(|bytes| Record::decode(bytes).is_ok_and(|r| (r.kind >= kind::SERVICE) == domain));
            writer.array(records.clone().count() as u64);
            records.for_each(|bytes| Raw(bytes).write(writer));
        }
        self.next.write(writer);
    }
}

impl Point {
    /// Whether this is `floor` or a later point.
    pub fn reaches(&self, floor: &Self) -> bool {
        self == floor || (self.epoch, self.height) > (floor.epoch, floor.height)
    }
}
