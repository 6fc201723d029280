//! Who may do what. Each command first checks capacity, since the refusal with the smallest code wins.

mod governance;
mod service;
mod session;

use super::cbor::Field;
use super::evaluate::Run;
use super::state::MAX_RESERVATIONS;
use super::{Command, Grant, Id, Member, Reference, Refusal, Reservation, Scope, Validity, kind};

type Ruling<T = ()> = Result<T, Refusal>;

fn demand(rule: bool, otherwise: Refusal) -> Ruling {
    if rule { Ok(()) } else { Err(otherwise) }
}

impl<'a> Run<'a> {
    pub(super) fn command(&mut self) -> Ruling {
        match self.input.intent.parameters.command {
            Command::Context { action, scope_kind, resource } => self.context(action, scope_kind, resource),
            Command::ServiceRegister { profile } => self.register(profile),
            Command::ServiceWithdraw { service, generation } => self.withdraw(service, generation),
            Command::ServiceGet { service } => self.get_service(service),
            Command::Services { network, after } => self.list_services(network, after),
            Command::GrantCreate { session, service, user_key, proof, purpose, expires } => {
                self.create_session(session, service, user_key, proof, purpose, expires)
            }
            Command::GrantAccept { session } => self.accept(session),
            Command::GrantRevoke { session } => self.revoke_session(session),
            Command::GrantGet { session } => self.own_session(&session).map(drop),
            Command::Authorise { service, session } => self.authorise(service, session),
            Command::Admit { member, name, validity } => self.admit(member, Member { name, validity, revoked: false }),
            Command::Issue { grant, subject, action, scope, validity } => {
                self.issue(grant, Grant { subject, action, scope, validity, revoked: false })
            }
            Command::Deploy { deployment, desired, consent } => self.deploy(deployment, desired, consent),
            Command::Revoke { id, kind } => self.revoke(kind, id),
        }
    }

    fn body<T: Field<'a>>(&mut self, kind: u64, id: &Id) -> Ruling<T> {
        Ok(self.depend(kind, id)?.1.body()?)
    }

    fn exists(&self, kind: u64, id: &Id) -> bool {
        self.input.state.get(kind, id).is_some()
    }

    fn has_room(&self, kind: u64, most: usize) -> Ruling {
        demand(self.input.state.all(kind).count() < most, Refusal::Capacity)
    }

    fn is_barred(&self, kind: u64, id: &Id) -> bool {
        self.input.state.is_barred(kind, id)
    }

    /// Relies on a credential's validity, which then bounds the result.
    fn is_current(&mut self, validity: Validity) -> bool {
        self.ends = self.ends.min(validity.expires);
        validity.is_current(self.input.time)
    }

    /// The caller acts by identity, as one of `keys`.
    fn caller_among(&self, keys: &[Id]) -> Ruling {
        let intent = self.input.intent;
        demand(intent.parameters.grant.is_none() && keys.contains(&intent.requester), Refusal::WrongCaller)
    }

    /// The caller acts under the grant that it names.
    fn caller_holds(&mut self, action: u64, scope_kind: u64, id: Id) -> Ruling<Reference> {
        let intent = self.input.intent;
        let grant = intent.parameters.grant.ok_or(Refusal::NoGrant)?;
        self.holds(&intent.requester, &grant, action, Scope { kind: scope_kind, id }).map(|()| grant)
    }

    fn holds(&mut self, subject: &Id, reference: &Reference, action: u64, scope: Scope) -> Ruling {
        self.live_member(subject)?;
        let (current, record) = self.depend(kind::GRANT, &reference.id).map_err(|_| Refusal::NoGrant)?;
        let grant: Grant = record.body()?;
        let holds = current == *reference
            && !grant.revoked
            && !self.is_barred(kind::GRANT, &reference.id)
            && (grant.subject, grant.action) == (*subject, action)
            && (grant.scope == scope || grant.scope.kind == Scope::NETWORK)
            && self.is_current(grant.validity);
        demand(holds, Refusal::NoGrant)
    }

    fn live_member(&mut self, key: &Id) -> Ruling {
        let member: Member = self.body(kind::MEMBER, key).map_err(|_| Refusal::NotMember)?;
        let live = !member.revoked && !self.is_barred(kind::MEMBER, key) && self.is_current(member.validity);
        demand(live, Refusal::NotMember)
    }

    /// Checks that a key has no other use or owner, and returns whether it is reserved already.
    fn free_key(&mut self, wanted: &Reservation) -> Ruling<bool> {
        let (key, trust) = (&wanted.key, self.input.trust);
        if let Ok(reservation) = self.body::<Reservation>(kind::RESERVATION, key) {
            return demand(reservation == *wanted, Refusal::KeyTaken).map(|()| true);
        }
        let has_role = trust.roots.contains(key) || trust.voters.contains(key) || self.exists(kind::MEMBER, key);
        demand(key.is_key() && !has_role, Refusal::KeyTaken).map(|()| false)
    }

    fn room_to_reserve(&self) -> Ruling {
        self.has_room(kind::RESERVATION, MAX_RESERVATIONS)
    }

    fn reserve(&mut self, wanted: Reservation) -> Ruling {
        if self.free_key(&wanted)? { Ok(()) } else { self.put(kind::RESERVATION, wanted.key, &|w| wanted.write(w)) }
    }
}
