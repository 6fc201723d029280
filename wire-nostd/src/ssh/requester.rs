//! What a requester must remember: floors that only rise, and on a board the claim that makes a session run once.

use super::cbor::{Field, Reader, VERSION, Writer};
use super::envelope::{Domain, Envelope};
use super::{Error, Id, Permit, Point, Statement, Trust, VOTER_SKEW_MS, kind};

array! {
    struct Seen [] {
        kind: u64,
        id: Id,
        generation: u64,
    }
}

array! {
    /// The newest that a requester has seen of its network.
    struct Floor [] {
        /// The fingerprint of the newest descriptor; at first, the one pinned out of band.
        trust: Id,
        point: Option<Point>,
        time: u64,
        /// The records most recently seen past their first generation, oldest first.
        generations: heapless::Vec<Seen, 16>,
    }
}

impl Floor {
    pub fn pinned(trust: Id) -> Self {
        Self { trust, point: None, time: 0, generations: heapless::Vec::new() }
    }

    /// The point that a read names, so that voters behind it refuse.
    pub fn point(&self, trust: &Trust) -> Point {
        self.point.unwrap_or(trust.origin().point)
    }

    /// Moves to a descriptor that [`super::Chain::follow`] reached from this floor's.
    pub fn enter(&mut self, trust: &Trust) {
        let fingerprint = trust.fingerprint();
        if self.trust != fingerprint {
            // Time starts afresh, so that a new epoch also mends a quorum whose clocks ran ahead.
            (self.trust, self.point, self.time) = (fingerprint, Some(trust.origin().point), 0);
        }
    }

    /// Takes in a certified result, or changes nothing if it is older than this floor.
    pub(super) fn raise(&mut self, statement: &Statement, permit: Option<&Permit>) -> Result<(), Error> {
        // A read's time may be off by the skew either way. An entry's may be old: its height orders it.
        let in_time = statement.challenge.is_none() || statement.time.saturating_add(2 * VOTER_SKEW_MS) >= self.time;
        if !in_time || statement.trust != self.trust || self.point.is_some_and(|floor| !statement.point.reaches(&floor))
        {
            return Err(Error::Rollback);
        }
        let mut generations = self.generations.clone();
        for (record, _) in permit.into_iter().flat_map(Permit::records) {
            let known = generations.iter().position(|seen| (seen.kind, seen.id) == (record.kind, record.id));
            if known.is_some_and(|index| generations.remove(index).generation > record.generation) {
                return Err(Error::Rollback);
            }
            if record.generation > 1 {
                if generations.is_full() {
                    generations.remove(0);
                }
                let _ = generations.push(Seen { kind: record.kind, id: record.id, generation: record.generation });
            }
        }
        (self.point, self.time, self.generations) = (Some(statement.point), self.time.max(statement.time), generations);
        Ok(())
    }
}

/// How far the newest session got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Complete,
    /// It may be running, or the board stopped before it could say.
    Claimed,
}

array! {
    /// A board's durable store.
    struct Requester [kind::REQUESTER, VERSION] {
        floor: Floor,
        /// Each fence opens the next generation, whose id is the fence's digest.
        generation: u64,
        generation_id: Id,
        /// The newest session. One is enough: a service's next session is accepted only after this one has ended.
        session: Option<Id>,
        effect: Effect,
    }
}

array! {
    /// The operator's word that an uncertain session may be left behind. It undoes nothing, and fits one state only.
    struct Fence [kind::FENCE, VERSION] {
        service: Id,
        generation: u64,
        generation_id: Id,
        session: Option<Id>,
    }
}

impl Requester {
    /// Only a new consent, with a new service key, makes a store.
    pub fn new(network: Id, service: &Id) -> Self {
        let floor = Floor::pinned(network);
        Self { floor, generation: 1, generation_id: Id::digest(&service.0), session: None, effect: Effect::Complete }
    }

    pub fn may_perform(&self, session: &Id) -> Result<(), Error> {
        match self.effect {
            Effect::Claimed => Err(Error::Unresolved),
            Effect::Complete if self.session == Some(*session) => Err(Error::Performed),
            Effect::Complete => Ok(()),
        }
    }

    /// The first half of `perform_once`. The store must be durable before the session starts.
    pub fn claim(&mut self, session: Id) -> Result<(), Error> {
        self.may_perform(&session)?;
        (self.session, self.effect) = (Some(session), Effect::Claimed);
        Ok(())
    }

    /// The second half, once every process of the session is known to be gone.
    pub fn complete(&mut self, session: &Id) {
        if self.session == Some(*session) {
            self.effect = Effect::Complete;
        }
    }

    /// What the operator must sign to fence the present generation.
    pub fn expected_fence(&self, service: Id) -> Fence {
        Fence { service, generation: self.generation, generation_id: self.generation_id, session: self.session }
    }

    pub fn fence(&mut self, signed: &[u8], service: Id, operator: &Id) -> Result<(), Error> {
        let (payload, signer) = Envelope::open(Domain::Record, signed)?;
        if signer != *operator || Fence::decode(payload)? != self.expected_fence(service) {
            return Err(Error::WrongFence);
        }
        self.open_generation(Id::digest(payload));
        Ok(())
    }

    /// Fences on the word of the board's own administrator.
    pub fn open_generation(&mut self, id: Id) {
        (self.generation, self.generation_id, self.effect) = (self.generation.saturating_add(1), id, Effect::Complete);
    }
}

impl Field<'_> for Effect {
    fn read(reader: &mut Reader) -> Result<Self, Error> {
        Ok(if bool::read(reader)? { Self::Claimed } else { Self::Complete })
    }

    fn write(&self, writer: &mut Writer) {
        (*self == Self::Claimed).write(writer);
    }
}
