//! The view of the authority's state that evaluation needs, and the state's bounds.

use sha2::{Digest, Sha256};

use super::cbor::Field;
use super::{Deployment, Grant, Id, Member, Record, Service, Session, kind};

pub(super) const MAX_MEMBERS: usize = 1024;
pub(super) const MAX_GRANTS: usize = 4096;
pub(super) const MAX_DEPLOYMENTS: usize = 1024;
pub(super) const MAX_RESERVATIONS: usize = 4096;
pub(super) const MAX_KEYS_PER_MEMBER: usize = 16;
pub(super) const MAX_OPEN_SESSIONS: usize = 256;
pub(super) const MAX_OPEN_SESSIONS_PER_MEMBER: usize = 32;
/// Unexpired sessions, open or revoked. Their records must stay, or their ids could be used again.
pub(super) const MAX_UNEXPIRED_SESSIONS: usize = 768;
const KEPT_EXPIRED_SESSIONS: usize = 256;

/// Encoded records by kind and id. A voter has them all; a requester has those that a result encloses.
pub trait State {
    fn get(&self, kind: u64, id: &Id) -> Option<&[u8]>;

    /// The record of this kind with the least id greater than `id`.
    fn after(&self, kind: u64, id: Option<&Id>) -> Option<(Id, &[u8])>;

    /// Whether [`State::after`] would find a record in the whole state.
    fn continues(&self, kind: u64, id: &Id) -> bool {
        self.after(kind, Some(id)).is_some()
    }

    /// Whether a revocation that is not in the log ends this record. Only reads may heed one, since every voter must
    /// execute the log alike.
    fn is_barred(&self, _kind: u64, _id: &Id) -> bool {
        false
    }
}

impl dyn State + '_ {
    /// Every record of a kind, in order of id.
    pub fn all(&self, kind: u64) -> impl Iterator<Item = (Id, &[u8])> {
        core::iter::successors(self.after(kind, None), move |(id, _)| self.after(kind, Some(id)))
    }

    /// The id and payload of every record of a kind.
    pub fn bodies<'s, T: Field<'s>>(&'s self, kind: u64) -> impl Iterator<Item = (Id, T)> {
        self.all(kind).filter_map(|(id, record)| Some((id, Record::decode(record).ok()?.body().ok()?)))
    }

    /// Whether a record has been revoked or withdrawn.
    pub fn is_ended(&self, kind: u64, id: &Id) -> bool {
        let ended = match kind {
            kind::MEMBER => self.body(kind, id).map(|member: Member| member.revoked),
            kind::GRANT => self.body(kind, id).map(|grant: Grant| grant.revoked),
            kind::DEPLOYMENT => self.body(kind, id).map(|deployment: Deployment| deployment.withdrawn),
            kind::SERVICE => self.body(kind, id).map(|service: Service| service.withdrawn),
            kind::SESSION => self.body(kind, id).map(|session: Session| session.revoked),
            _ => None,
        };
        ended == Some(true)
    }

    pub fn body<'s, T: Field<'s>>(&'s self, kind: u64, id: &Id) -> Option<T> {
        Record::decode(self.get(kind, id)?).ok()?.body().ok()
    }
}

/// The session to drop after an entry at `time`: the oldest, once too many have expired. An entry adds at most one
/// session, so dropping one keeps the total bounded.
pub fn prunable(state: &dyn State, time: u64) -> Option<Id> {
    let (mut expired, mut oldest) = (0, (u64::MAX, None));
    for (id, session) in state.bodies::<Session>(kind::SESSION).filter(|(_, session)| session.expires <= time) {
        expired += 1;
        oldest = oldest.min((session.expires, Some(id)));
    }
    oldest.1.filter(|_| expired > KEPT_EXPIRED_SESSIONS)
}

/// The digest of a state, from the digests of its records in order of kind and id.
pub fn state_digest(records: impl Iterator<Item = Id>) -> Id {
    let hash = records.fold(Sha256::new_with_prefix(b"Limpet/StateDigest/1\0"), |hash, id| hash.chain_update(id.0));
    Id(hash.finalize().into())
}
