//! Members, grants and deployments. Roots govern directly: there is no delegation.

use super::{Ruling, demand};
use crate::ssh::cbor::Field;
use crate::ssh::envelope::{Domain, Envelope};
use crate::ssh::evaluate::Run;
use crate::ssh::state::{MAX_DEPLOYMENTS, MAX_GRANTS, MAX_MEMBERS};
use crate::ssh::{
    Consent, Deployment, Desired, Grant, Id, Member, Record, Reference, Refusal, Reservation, Scope, action, class,
    kind,
};

impl Run<'_> {
    /// Admitting a member again changes its name and validity, unless it was revoked.
    pub(super) fn admit(&mut self, key: Id, member: Member) -> Ruling {
        match self.body::<Member>(kind::MEMBER, &key) {
            Ok(previous) => demand(!previous.revoked, Refusal::NotMember)?,
            Err(_) => self.has_room(kind::MEMBER, MAX_MEMBERS)?,
        }
        self.caller_among(&self.input.trust.roots)?;
        let taken = self.exists(kind::RESERVATION, &key) || self.input.trust.voters.contains(&key);
        demand(key.is_key() && !taken, Refusal::KeyTaken)?;
        self.put(kind::MEMBER, key, &|w| member.write(w))
    }

    pub(super) fn issue(&mut self, id: Id, grant: Grant) -> Ruling {
        self.has_room(kind::GRANT, MAX_GRANTS)?;
        self.caller_among(&self.input.trust.roots)?;
        demand(!self.exists(kind::GRANT, &id), Refusal::Exists)?;
        self.live_member(&grant.subject)?;
        let meaningful = match (grant.action, grant.scope.kind) {
            (action::REGISTER | action::CONNECT | action::MANAGE, Scope::NETWORK) => {
                grant.scope.id == self.input.trust.realm.network
            }
            (action::CONNECT, Scope::SERVICE) | (action::REGISTER | action::MANAGE, Scope::DEPLOYMENT) => true,
            _ => false,
        };
        demand(meaningful, Refusal::Unknown)?;
        self.put(kind::GRANT, id, &|w| grant.write(w))
    }

    pub(super) fn deploy(&mut self, id: Id, desired_record: &[u8], signed_consent: &[u8]) -> Ruling {
        self.has_room(kind::DEPLOYMENT, MAX_DEPLOYMENTS)?;
        self.room_to_reserve()?;
        let grant = self.caller_holds(action::REGISTER, Scope::DEPLOYMENT, id)?;
        demand(!self.exists(kind::DEPLOYMENT, &id), Refusal::Exists)?;
        let (consent_record, operator) = Envelope::open(Domain::Record, signed_consent)?;
        let desired: Desired = self.import(kind::DESIRED, id, desired_record)?.body()?;
        let consent: Consent = self.import(kind::CONSENT, id, consent_record)?.body()?;
        let agrees = (consent.operator, consent.desired) == (operator, Id::digest(desired_record))
            && (consent.service, consent.endpoint) == (desired.service, desired.endpoint);
        demand(agrees, Refusal::BadProfile)?;
        demand(self.is_current(consent.validity), Refusal::ServiceExpired)?;
        self.live_member(&operator)?;
        self.reserve(Reservation { class: class::SERVICE, key: consent.service, owner: id })?;
        let deployment = Deployment {
            operator,
            service: consent.service,
            desired: Reference::to(desired_record)?,
            consent: Reference::to(consent_record)?,
            registrar: self.input.intent.requester,
            grant,
            withdrawn: false,
        };
        self.put(kind::DEPLOYMENT, id, &|w| deployment.write(w))
    }

    /// A root may end any of the three. A member may also end itself, and an operator its deployment.
    pub(super) fn revoke(&mut self, kind: u64, id: Id) -> Ruling {
        let by_root = self.caller_among(&self.input.trust.roots);
        match kind {
            kind::MEMBER => {
                let member: Member = self.body(kind, &id)?;
                by_root.or(self.caller_among(&[id]))?;
                demand(!member.revoked, Refusal::AlreadyDone)?;
                self.put(kind, id, &|w| Member { revoked: true, ..member }.write(w))
            }
            kind::GRANT => {
                let grant: Grant = self.body(kind, &id)?;
                by_root?;
                demand(!grant.revoked, Refusal::AlreadyDone)?;
                self.put(kind, id, &|w| Grant { revoked: true, ..grant }.write(w))
            }
            kind::DEPLOYMENT => {
                let deployment: Deployment = self.body(kind, &id)?;
                by_root.or(self.caller_among(&[deployment.operator]))?;
                demand(!deployment.withdrawn, Refusal::AlreadyDone)?;
                self.put(kind, id, &|w| Deployment { withdrawn: true, ..deployment }.write(w))
            }
            _ => Err(Refusal::Unknown),
        }
    }

    /// Writes a first-generation record that the command carries.
    fn import<'r>(&mut self, kind: u64, id: Id, bytes: &'r [u8]) -> Ruling<Record<'r>> {
        let record = Record::decode(bytes)?;
        demand(record == Record::first(kind, self.input.trust.realm, id, record.payload.0), Refusal::BadProfile)?;
        self.put(kind, id, &|w| record.payload.write(w)).map(|()| record)
    }
}
