//! The records of the authority's state, and references to them.

use super::cbor::{Field, Raw, Reader, VERSION, Writer, require};
use super::envelope::Envelope;
use super::{Error, Id, MAXIMUM_SECONDS, Realm, TIME_ERROR_MS, kind};

/// What a grant allows. No action implies another.
pub mod action {
    /// Admit a deployment.
    pub const REGISTER: u64 = 13;
    /// Find services and request sessions.
    pub const CONNECT: u64 = 20;
    /// Register a deployment's service.
    pub const MANAGE: u64 = 26;
}

/// What a reserved key is.
pub mod class {
    /// An SSH host key, owned by its service.
    pub const HOST: u64 = 0;
    /// An SSH user key, owned by its member.
    pub const USER: u64 = 1;
    /// A service's own key, owned by its deployment.
    pub const SERVICE: u64 = 2;
}

/// `[kind, 1, network, incarnation, generation, predecessor, id, payload]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub kind: u64,
    pub realm: Realm,
    pub generation: u64,
    pub predecessor: Option<Id>,
    pub id: Id,
    pub payload: Raw<'a>,
}

impl<'a> Record<'a> {
    pub fn first(kind: u64, realm: Realm, id: Id, payload: &'a [u8]) -> Self {
        Self { kind, realm, generation: 1, predecessor: None, id, payload: Raw(payload) }
    }

    pub fn body<T: Field<'a>>(&self) -> Result<T, Error> {
        T::read(&mut Reader(self.payload.0))
    }
}

impl<'a> Field<'a> for Record<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        reader.expect_array(8)?;
        let kind = u64::read(reader)?;
        reader.expect(VERSION)?;
        let (realm, generation, predecessor) = (Realm::read(reader)?, u64::read(reader)?, Option::read(reader)?);
        require(generation > 0 && predecessor.is_some() == (generation > 1))?;
        Ok(Self { kind, realm, generation, predecessor, id: Id::read(reader)?, payload: Raw::read(reader)? })
    }

    fn write(&self, writer: &mut Writer) {
        writer.array(8);
        self.kind.write(writer);
        VERSION.write(writer);
        self.realm.write(writer);
        self.generation.write(writer);
        self.predecessor.write(writer);
        self.id.write(writer);
        self.payload.write(writer);
    }
}

array! {
    /// One exact generation of a record.
    #[derive(Copy)]
    struct Reference [] {
        kind: u64,
        id: Id,
        generation: u64,
        digest: Id,
    }
}

impl Reference {
    pub fn to(record: &[u8]) -> Result<Self, Error> {
        let Record { kind, id, generation, .. } = Record::decode(record)?;
        Ok(Self { kind, id, generation, digest: Id::digest(record) })
    }
}

/// At most 64 references, unique and sorted by kind and id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct References<'a>(pub Raw<'a>);

impl<'a> References<'a> {
    pub const MOST: usize = 64;
    pub const NONE: Self = Self(Raw(&[0x80]));

    pub fn iter(self) -> impl Iterator<Item = Reference> + use<'a> {
        self.0.items().filter_map(|item| Reference::decode(item).ok())
    }
}

impl<'a> Field<'a> for References<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        let mut items = reader.clone();
        let count = items.array()?;
        require(count <= Self::MOST as u64)?;
        let mut previous = None;
        for _ in 0..count {
            let Reference { kind, id, .. } = Reference::read(&mut items)?;
            require(previous.replace((kind, id)) < Some((kind, id)))?;
        }
        Raw::read(reader).map(Self)
    }

    fn write(&self, writer: &mut Writer) {
        self.0.write(writer);
    }
}

/// A name or purpose: 1 to 128 bytes, with nothing that could disguise it on a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label<'a>(pub &'a str);

impl Label<'_> {
    pub fn is_valid(self) -> bool {
        let disguises =
            |c| matches!(c, '\0'..' ' | '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        (1..=128).contains(&self.0.len()) && !self.0.chars().any(disguises)
    }
}

impl<'a> Field<'a> for Label<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
        let label = Self(Field::read(reader)?);
        require(label.is_valid()).map(|()| label)
    }

    fn write(&self, writer: &mut Writer) {
        self.0.write(writer);
    }
}

array! {
    #[derive(Copy)]
    struct Validity [] where is_not_empty {
        not_before: u64,
        expires: u64,
    }
}

impl Validity {
    /// Whether it holds at signed time `time`, whichever way that time errs.
    pub fn is_current(self, time: u64) -> bool {
        self.not_before.saturating_add(TIME_ERROR_MS) <= time && time.saturating_add(TIME_ERROR_MS) < self.expires
    }

    pub fn contains(self, inner: Self) -> bool {
        self.not_before <= inner.not_before && inner.expires <= self.expires
    }

    fn is_not_empty(&self) -> bool {
        self.not_before < self.expires
    }
}

array! {
    /// What a grant applies to.
    #[derive(Copy)]
    struct Scope [] where is_known {
        kind: u64,
        id: Id,
    }
}

impl Scope {
    /// Covers everything.
    pub const NETWORK: u64 = 0;
    pub const SERVICE: u64 = 3;
    pub const DEPLOYMENT: u64 = 5;

    fn is_known(&self) -> bool {
        matches!(self.kind, Self::NETWORK | Self::SERVICE | Self::DEPLOYMENT)
    }
}

array! {
    /// Kind 125, under the member's key.
    struct Member<'a> [] {
        name: Label<'a>,
        validity: Validity,
        revoked: bool,
    }
}

array! {
    /// Kind 102.
    struct Grant [] {
        subject: Id,
        action: u64,
        scope: Scope,
        validity: Validity,
        revoked: bool,
    }
}

array! {
    /// Kind 117, under the deployment's id: what is to run.
    struct Desired [] {
        command_sha256: Id,
        service: Id,
        endpoint: Id,
    }
}

array! {
    /// Kind 105, under the deployment's id. The operator signs the whole record.
    struct Consent<'a> [] {
        /// What members call the service.
        name: Label<'a>,
        /// The id of the node that it runs on.
        host: Label<'a>,
        operator: Id,
        service: Id,
        endpoint: Id,
        validity: Validity,
        /// The digest of the kind 117 record.
        desired: Id,
        pty: bool,
        auto_accept: bool,
    }
}

array! {
    /// Kind 129.
    struct Deployment [] {
        operator: Id,
        service: Id,
        desired: Reference,
        consent: Reference,
        registrar: Id,
        grant: Reference,
        withdrawn: bool,
    }
}

array! {
    /// What the operator signs to describe a service.
    struct Profile<'a> [kind::DOMAIN, VERSION, "AuthoritySshProfile"] where is_valid {
        realm: Realm,
        deployment: Id,
        service: Id,
        operator: Id,
        host_key: Id,
        command_sha256: Id,
        endpoint: Id,
        purpose: Label<'a>,
        maximum_seconds: u64,
        validity: Validity,
        desired: Reference,
        consent: Reference,
    }
}

impl<'a> Profile<'a> {
    /// Reads the profile in an envelope without checking its signature.
    pub fn within(envelope: &'a [u8]) -> Result<Self, Error> {
        Self::decode(Envelope::decode(envelope)?.payload)
    }

    fn is_valid(&self) -> bool {
        self.service != self.operator
            && self.host_key != self.service
            && self.host_key != self.operator
            && (self.desired.kind, self.desired.id) == (kind::DESIRED, self.deployment)
            && (self.consent.kind, self.consent.id) == (kind::CONSENT, self.deployment)
            && (1..=MAXIMUM_SECONDS).contains(&self.maximum_seconds)
    }
}

array! {
    /// Kind 132, under the service's key.
    struct Service<'a> [] {
        /// The profile in the operator's envelope.
        profile: &'a [u8],
        manager: Id,
        grant: Reference,
        withdrawn: bool,
    }
}

array! {
    /// Kind 133.
    struct Session<'a> [] {
        service: Id,
        service_ref: Reference,
        member: Id,
        user_key: Id,
        grant: Reference,
        purpose: Label<'a>,
        expires: u64,
        accepted: bool,
        revoked: bool,
        proof: &'a str,
        /// The digest of the intent that created it.
        intent: Id,
    }
}

array! {
    /// Kind 134, under the key. It is never changed or removed.
    struct Reservation [] {
        class: u64,
        key: Id,
        owner: Id,
    }
}
