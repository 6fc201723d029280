//! Finding, registering and withdrawing services.

use super::{Ruling, demand};
use crate::ssh::cbor::Field;
use crate::ssh::envelope::{Domain, Envelope};
use crate::ssh::evaluate::Run;
use crate::ssh::{
    Consent, Deployment, Desired, Id, Profile, Reference, Refusal, Reservation, Scope, Service, action, class, kind,
};

const PAGE: usize = 16;

impl<'a> Run<'a> {
    pub(super) fn context(&mut self, action: u64, scope_kind: u64, resource: Id) -> Ruling {
        match (action, scope_kind) {
            (action::CONNECT, Scope::NETWORK) => demand(resource == self.input.trust.realm.network, Refusal::Unknown)?,
            (action::CONNECT, Scope::SERVICE) => {}
            (action::MANAGE, Scope::DEPLOYMENT) => _ = self.admitted_deployment(&resource)?,
            _ => return Err(Refusal::Unknown),
        }
        self.caller_holds(action, scope_kind, resource).map(drop)
    }

    pub(super) fn register(&mut self, signed: &[u8]) -> Ruling {
        self.room_to_reserve()?;
        let (payload, signer) = Envelope::open(Domain::Record, signed)?;
        let profile = Profile::decode(payload)?;
        demand(signer == profile.operator && profile.realm == self.input.trust.realm, Refusal::BadProfile)?;
        let grant = self.caller_holds(action::MANAGE, Scope::DEPLOYMENT, profile.deployment)?;
        self.live_deployment(&profile)?;
        demand(!self.exists(kind::SERVICE, &profile.service), Refusal::Exists)?;
        self.reserve(Reservation { class: class::HOST, key: profile.host_key, owner: profile.service })?;
        let service = Service { profile: signed, manager: self.input.intent.requester, grant, withdrawn: false };
        self.put(kind::SERVICE, profile.service, &|w| service.write(w))
    }

    pub(super) fn withdraw(&mut self, key: Id, generation: u64) -> Ruling {
        let (reference, service, profile) = self.service(&key)?;
        self.caller_among(&[profile.operator, key])?;
        demand(!service.withdrawn, Refusal::AlreadyDone)?;
        demand(generation == reference.generation, Refusal::WrongGeneration)?;
        self.put(kind::SERVICE, key, &|w| Service { withdrawn: true, ..service }.write(w))
    }

    pub(super) fn get_service(&mut self, key: Id) -> Ruling {
        if self.input.intent.parameters.grant.is_some() {
            self.caller_holds(action::CONNECT, Scope::SERVICE, key)?;
            return self.live_service(&key).map(drop);
        }
        let (_, service, profile) = self.service(&key)?;
        self.caller_among(&[profile.operator, key, service.manager])?;
        self.depend(kind::CONSENT, &profile.deployment).map(drop)
    }

    pub(super) fn list_services(&mut self, network: Id, mut after: Option<Id>) -> Ruling {
        self.context(action::CONNECT, Scope::NETWORK, network)?;
        for _ in 0..PAGE {
            let Some((key, _)) = self.input.state.after(kind::SERVICE, after.as_ref()) else { return Ok(()) };
            let (_, _, profile) = self.service(&key)?;
            self.depend(kind::CONSENT, &profile.deployment)?;
            after = Some(key);
        }
        self.next = after.filter(|last| self.input.state.continues(kind::SERVICE, last));
        Ok(())
    }

    pub(super) fn service(&mut self, key: &Id) -> Ruling<(Reference, Service<'a>, Profile<'a>)> {
        let (reference, record) = self.depend(kind::SERVICE, key)?;
        let service: Service = record.body()?;
        let profile = Profile::within(service.profile)?;
        Ok((reference, service, profile))
    }

    pub(super) fn live_service(&mut self, key: &Id) -> Ruling<(Reference, Profile<'a>)> {
        let (reference, service, profile) = self.service(key)?;
        demand(!service.withdrawn && !self.is_barred(kind::SERVICE, key), Refusal::Withdrawn)?;
        self.live_deployment(&profile)?;
        let scope = Scope { kind: Scope::DEPLOYMENT, id: profile.deployment };
        self.holds(&service.manager, &service.grant, action::MANAGE, scope)?;
        Ok((reference, profile))
    }

    fn live_deployment(&mut self, profile: &Profile) -> Ruling {
        let deployment = self.admitted_deployment(&profile.deployment)?;
        let desired: Desired = self.body(kind::DESIRED, &profile.deployment)?;
        let consent: Consent = self.body(kind::CONSENT, &profile.deployment)?;
        let agrees = (deployment.operator, deployment.service) == (profile.operator, profile.service)
            && (deployment.desired, deployment.consent) == (profile.desired, profile.consent)
            && (desired.command_sha256, consent.endpoint) == (profile.command_sha256, profile.endpoint)
            && consent.validity.contains(profile.validity);
        demand(agrees, Refusal::BadProfile)?;
        demand(self.is_current(profile.validity), Refusal::ServiceExpired)?;
        self.live_member(&profile.operator)
    }

    fn admitted_deployment(&mut self, id: &Id) -> Ruling<Deployment> {
        let deployment: Deployment = self.body(kind::DEPLOYMENT, id)?;
        demand(!deployment.withdrawn && !self.is_barred(kind::DEPLOYMENT, id), Refusal::Withdrawn)?;
        let scope = Scope { kind: Scope::DEPLOYMENT, id: *id };
        self.holds(&deployment.registrar, &deployment.grant, action::REGISTER, scope)?;
        Ok(deployment)
    }
}
