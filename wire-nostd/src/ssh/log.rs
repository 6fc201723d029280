//! The witnessed log. An untrusted sequencer proposes entries, and a voter signs at most one for each height, on top
//! of a certified parent. Any two quorums share an honest voter, so no height gets two certificates.

use super::cbor::VERSION;
use super::{Error, Id, Intent, Point, QUORUM, Reservation, State, Trust, VOTER_SKEW_MS, VOTERS, class, kind};

array! {
    #[derive(Copy)]
    struct Entry<'a> [kind::ENTRY, VERSION] {
        height: u64,
        /// The digest of the previous entry, or of the epoch's descriptor.
        parent: Id,
        time: u64,
        /// A mutation in its requester's envelope.
        intent: &'a [u8],
    }
}

array! {
    /// The log as one entry left it.
    #[derive(Copy, Hash)]
    struct Head [] {
        point: Point,
        entry: Id,
        time: u64,
    }
}

impl Head {
    /// The entry that puts `intent` next.
    pub fn successor<'a>(&self, intent: &'a [u8], time: u64) -> Entry<'a> {
        Entry { height: self.point.height + 1, parent: self.entry, time: time.max(self.time), intent }
    }

    pub fn precedes(&self, entry: &Entry) -> bool {
        *entry == self.successor(entry.intent, entry.time)
    }
}

/// What a voter has committed itself to. It must be durable before a signature leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Witness {
    pub certified: Head,
    /// The successor that it has signed, while no certificate for that height has come.
    pub signed: Option<Head>,
}

impl Witness {
    /// Takes `entry`, whose execution gave `head`, as this height's one vote. Signing the same one again is harmless.
    pub fn sign(&mut self, entry: &Entry, head: Head, clock: u64) -> Result<(), Error> {
        if !self.certified.precedes(entry) {
            return Err(Error::Stale);
        }
        match self.signed {
            Some(signed) if signed == head => {}
            Some(_) => return Err(Error::AlreadySigned),
            // Age never refuses an entry, or one proposed just before an outage could not be finished after it.
            None if entry.time > clock.saturating_add(VOTER_SKEW_MS) => return Err(Error::Clock),
            None => self.signed = Some(head),
        }
        Ok(())
    }

    /// Takes an entry that a quorum signed, in place of any that this voter signed itself.
    pub fn adopt(&mut self, entry: &Entry, head: Head) -> Result<(), Error> {
        if !self.certified.precedes(entry) {
            return Err(Error::Stale);
        }
        *self = Self { certified: head, signed: None };
        Ok(())
    }

    /// Where reads are answered from. It must include the signed entry: a certificate for that may exist and be
    /// withheld, and the entry may be a revocation.
    pub fn tip(&self) -> Head {
        self.signed.unwrap_or(self.certified)
    }
}

/// Checks that a signed intent may be logged after `head`, even if only to be refused. It must be a known key's, and
/// name that head, so a sequencer can log nothing of its own and nothing twice.
pub fn admit<'a>(signed: &'a [u8], trust: &Trust, state: &dyn State, head: &Head) -> Result<(Intent<'a>, Id), Error> {
    let (intent, digest) = Intent::open(signed, trust)?;
    let key = &intent.requester;
    let is_service = state.body(kind::RESERVATION, key).is_some_and(|held: Reservation| held.class == class::SERVICE);
    if !intent.mutation {
        Err(Error::Mismatch)
    } else if !(is_service || trust.roots.contains(key) || state.get(kind::MEMBER, key).is_some()) {
        Err(Error::UnknownRequester)
    } else if intent.parameters.snapshot.point != head.point {
        Err(Error::Stale)
    } else {
        Ok((intent, digest))
    }
}

/// A read's time must be fresh, and no earlier than the entry that it is answered from.
pub fn check_read_time(time: u64, tip: &Head, clock: u64) -> Result<(), Error> {
    if time >= tip.time && time.abs_diff(clock) <= VOTER_SKEW_MS { Ok(()) } else { Err(Error::Clock) }
}

/// The time that a sequencer proposes: the latest that a quorum of the voters' `clocks` has reached. Neither its own
/// clock nor one voter's can then put an entry out of the others' reach.
pub fn quorum_time(clocks: impl Iterator<Item = u64>) -> Option<u64> {
    let mut clocks: heapless::Vec<u64, VOTERS> = clocks.take(VOTERS).collect();
    clocks.sort_unstable();
    clocks.len().checked_sub(QUORUM).map(|index| clocks[index])
}

/// The entry that a sequencer must finish before it proposes another, given what each voter within reach has signed.
///
/// `own` is the sequencer's durable record of its last proposal. The voters' heads cannot stand in for it: one may be
/// down whenever the sequencer starts, and a few such restarts split the voters two against two.
pub fn unfinished<T: PartialEq + Copy>(own: Option<T>, signed: &[Option<T>]) -> Result<Option<T>, Error> {
    if signed.len() < QUORUM {
        return Err(Error::NoQuorum);
    }
    let votes = |entry: &T| signed.iter().filter(|other| other.as_ref() == Some(entry)).count();
    Ok(own.or_else(|| signed.iter().flatten().copied().max_by_key(votes)))
}
