//! Requesting, accepting, revoking and authorising sessions.

use super::{Ruling, demand};
use crate::ssh::cbor::Field;
use crate::ssh::evaluate::Run;
use crate::ssh::state::{MAX_KEYS_PER_MEMBER, MAX_OPEN_SESSIONS, MAX_OPEN_SESSIONS_PER_MEMBER, MAX_UNEXPIRED_SESSIONS};
use crate::ssh::{
    Id, Label, Profile, Refusal, Reservation, Scope, Session, TIME_ERROR_MS, Validity, action, class, kind, native,
};

impl<'a> Run<'a> {
    pub(super) fn create_session(
        &mut self,
        id: Id,
        service: Id,
        user_key: Id,
        proof: &str,
        purpose: Label,
        expires: u64,
    ) -> Ruling {
        let (member, time, trust) = (self.input.intent.requester, self.input.time, self.input.trust);
        self.room_for_session(&member)?;
        let grant = self.caller_holds(action::CONNECT, Scope::SERVICE, service)?;
        let (service_ref, profile) = self.live_service(&service)?;
        demand(!self.exists(kind::SESSION, &id) && id.names_session(trust.epoch, expires), Refusal::Exists)?;
        self.free_key(&Reservation { class: class::USER, key: user_key, owner: member })?;
        native::verify_proof(proof, &trust.realm.network, &member, &user_key).ok_or(Refusal::BadProof)?;
        demand(purpose == profile.purpose, Refusal::WrongPurpose)?;
        let latest = self.ends.min(time.saturating_add(1000 * profile.maximum_seconds));
        demand(time.saturating_add(TIME_ERROR_MS) < expires && expires <= latest, Refusal::BadExpiry)?;
        let session = Session {
            service,
            service_ref,
            member,
            user_key,
            grant,
            purpose,
            expires,
            accepted: false,
            revoked: false,
            proof,
            intent: self.input.intent_digest,
        };
        self.put(kind::SESSION, id, &|w| session.write(w))
    }

    pub(super) fn accept(&mut self, id: Id) -> Ruling {
        let session: Session = self.body(kind::SESSION, &id)?;
        if !self.exists(kind::RESERVATION, &session.user_key) {
            self.room_to_reserve()?;
            let reservations = self.input.state.bodies::<Reservation>(kind::RESERVATION);
            let owned = reservations.filter(|(_, reservation)| reservation.owner == session.member).count();
            demand(owned < MAX_KEYS_PER_MEMBER, Refusal::Capacity)?;
        }
        let profile = self.live_session(&id, &session)?;
        self.caller_among(&[profile.operator, profile.service])?;
        demand(!session.accepted, Refusal::AlreadyDone)?;
        self.reserve(Reservation { class: class::USER, key: session.user_key, owner: session.member })?;
        let busy = self.unexpired().any(|other| other.service == session.service && other.accepted && !other.revoked);
        demand(!busy, Refusal::Busy)?;
        self.put(kind::SESSION, id, &|w| Session { accepted: true, ..session }.write(w))
    }

    pub(super) fn revoke_session(&mut self, id: Id) -> Ruling {
        let session = self.own_session(&id)?;
        demand(!session.revoked, Refusal::AlreadyDone)?;
        self.put(kind::SESSION, id, &|w| Session { revoked: true, ..session }.write(w))
    }

    pub(super) fn authorise(&mut self, service: Id, id: Id) -> Ruling {
        self.caller_among(&[service])?;
        let session: Session = self.body(kind::SESSION, &id)?;
        demand(session.service == service, Refusal::WrongCaller)?;
        self.live_session(&id, &session)?;
        demand(session.accepted, Refusal::NotAccepted)?;
        let reserved =
            self.free_key(&Reservation { class: class::USER, key: session.user_key, owner: session.member })?;
        demand(reserved, Refusal::KeyTaken)
    }

    /// A session of which the caller is the member, the operator or the service.
    pub(super) fn own_session(&mut self, id: &Id) -> Ruling<Session<'a>> {
        let session: Session = self.body(kind::SESSION, id)?;
        let (_, _, profile) = self.service(&session.service)?;
        self.caller_among(&[session.member, profile.operator, session.service]).map(|()| session)
    }

    fn live_session(&mut self, id: &Id, session: &Session) -> Ruling<Profile<'a>> {
        let (service_ref, profile) = self.live_service(&session.service)?;
        demand(!session.revoked && !self.is_barred(kind::SESSION, id), Refusal::Revoked)?;
        demand((session.service_ref, session.purpose) == (service_ref, profile.purpose), Refusal::WrongPurpose)?;
        let current = self.is_current(Validity { not_before: 0, expires: session.expires });
        demand(current && session.expires <= profile.validity.expires, Refusal::Expired)?;
        let scope = Scope { kind: Scope::SERVICE, id: session.service };
        self.holds(&session.member, &session.grant, action::CONNECT, scope).map(|()| profile)
    }

    fn room_for_session(&self, member: &Id) -> Ruling {
        let (mut all, mut open, mut own) = (0, 0, 0);
        for session in self.unexpired() {
            all += 1;
            open += usize::from(!session.revoked);
            own += usize::from(!session.revoked && session.member == *member);
        }
        let room = all < MAX_UNEXPIRED_SESSIONS && open < MAX_OPEN_SESSIONS && own < MAX_OPEN_SESSIONS_PER_MEMBER;
        demand(room, Refusal::Capacity)
    }

    fn unexpired(&self) -> impl Iterator<Item = Session<'a>> {
        let sessions = self.input.state.bodies::<Session>(kind::SESSION);
        sessions.map(|(_, session)| session).filter(|session| session.expires > self.input.time)
    }
}
