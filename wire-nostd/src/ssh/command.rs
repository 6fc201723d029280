//! Commands, and the intents and challenges that carry them.

use super::cbor::{Field, Reader, VERSION, Writer, require};
use super::envelope::{self, Domain, Envelope};
use super::{
    Error, Id, LEASE_MS, Label, MAX_REQUEST, Profile, Realm, Reference, References, Scope, SigningKey, Trust, Validity,
    kind,
};

pub(super) const ACTION: &str = "AuthorityDomain";

macro_rules! commands {
    ($($(#[$meta:meta])* $variant:ident = $name:literal { $($field:ident: $type:ty),* })*) => {
        /// The ten SSH commands, and four that govern the network.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Command<'a> {
            $($(#[$meta])* $variant { $($field: $type),* },)*
        }

        impl Command<'_> {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)*
                }
            }
        }

        impl<'a> Field<'a> for Command<'a> {
            fn read(reader: &mut Reader<'a>) -> Result<Self, Error> {
                let items = reader.array()?;
                match <&str>::read(reader)? {
                    $($name if items == 1 $(+ <$type as Field>::ITEMS)* => {
                        Ok(Self::$variant { $($field: Field::read(reader)?),* })
                    })*
                    _ => Err(Error::Malformed),
                }
            }

            fn write(&self, writer: &mut Writer) {
                match self {
                    $(Self::$variant { $($field),* } => {
                        writer.array(1 $(+ <$type as Field>::ITEMS)*);
                        $name.write(writer);
                        $($field.write(writer);)*
                    })*
                }
            }
        }
    };
}

commands! {
    /// Shows that the caller holds a grant.
    Context = "SshContext" { action: u64, scope_kind: u64, resource: Id }
    ServiceRegister = "SshServiceRegister" { profile: &'a [u8] }
    ServiceWithdraw = "SshServiceWithdraw" { service: Id, generation: u64 }
    ServiceGet = "SshServiceGet" { service: Id }
    Services = "SshServices" { network: Id, after: Option<Id> }
    GrantCreate = "SshGrantCreate" {
        session: Id, service: Id, user_key: Id, proof: &'a str, purpose: Label<'a>, expires: u64
    }
    GrantAccept = "SshGrantAccept" { session: Id }
    GrantRevoke = "SshGrantRevoke" { session: Id }
    GrantGet = "SshGrantGet" { session: Id }
    Authorise = "SshAuthorise" { service: Id, session: Id }

    /// A root admits a member.
    Admit = "Admit" { member: Id, name: Label<'a>, validity: Validity }
    /// A root issues a grant.
    Issue = "Issue" { grant: Id, subject: Id, action: u64, scope: Scope, validity: Validity }
    /// A registrar admits a kind 117 record, with a kind 105 record in the operator's envelope.
    Deploy = "Deploy" { deployment: Id, desired: &'a [u8], consent: &'a [u8] }
    /// Ends a member, grant or deployment for good.
    Revoke = "Revoke" { id: Id, kind: u64 }
}

impl Command<'_> {
    /// Mutations go through the log. Voters answer the rest directly.
    pub fn is_mutation(&self) -> bool {
        !matches!(
            self,
            Self::Context { .. }
                | Self::ServiceGet { .. }
                | Self::Services { .. }
                | Self::GrantGet { .. }
                | Self::Authorise { .. }
        )
    }

    pub fn resource(&self) -> Result<Id, Error> {
        Ok(match *self {
            Self::ServiceRegister { profile } => Profile::within(profile)?.service,
            Self::Context { resource: id, .. }
            | Self::ServiceWithdraw { service: id, .. }
            | Self::ServiceGet { service: id }
            | Self::Services { network: id, .. }
            | Self::GrantCreate { session: id, .. }
            | Self::GrantAccept { session: id }
            | Self::GrantRevoke { session: id }
            | Self::GrantGet { session: id }
            | Self::Authorise { session: id, .. }
            | Self::Admit { member: id, .. }
            | Self::Issue { grant: id, .. }
            | Self::Deploy { deployment: id, .. }
            | Self::Revoke { id, .. } => id,
        })
    }

    pub fn is_revocation(&self) -> bool {
        matches!(self, Self::ServiceWithdraw { .. } | Self::GrantRevoke { .. } | Self::Revoke { .. })
    }
}

array! {
    /// A place in the log.
    #[derive(Copy, Hash)]
    struct Point [] {
        epoch: u64,
        height: u64,
        state: Id,
    }
}

array! {
    /// For a mutation, the exact head of the log and every record that it depends on. For a read, the requester's
    /// floor and any of those records.
    struct Snapshot<'a> [] {
        point: Point,
        references: References<'a>,
    }
}

array! {
    struct Parameters<'a> [kind::DOMAIN, VERSION, ACTION] {
        /// Null for a caller who acts by identity.
        grant: Option<Reference>,
        command: Command<'a>,
        snapshot: Snapshot<'a>,
    }
}

array! {
    /// What a requester signs.
    struct Intent<'a> [kind::INTENT, VERSION] where repeats_its_command {
        realm: Realm,
        requester: Id,
        resource: Id,
        mutation: bool,
        parameters: Parameters<'a>,
    }
}

impl<'a> Intent<'a> {
    pub fn new(realm: Realm, requester: Id, parameters: Parameters<'a>) -> Result<Self, Error> {
        let (resource, mutation) = (parameters.command.resource()?, parameters.command.is_mutation());
        Ok(Self { realm, requester, resource, mutation, parameters })
    }

    /// Signs `command`. The plane may suggest the grant and snapshot: a bad suggestion only gets it refused.
    pub fn seal<'b>(
        trust: &Trust,
        key: &SigningKey,
        command: Command<'a>,
        (grant, snapshot): (Option<Reference>, Snapshot<'a>),
        out: &'b mut [u8],
    ) -> Result<&'b [u8], Error> {
        let intent = Self::new(trust.realm, Id::of(key), Parameters { grant, command, snapshot })?;
        envelope::seal(Domain::Record, intent.encode(&mut [0; MAX_REQUEST / 2])?, key, out)
    }

    /// Decodes an intent that its requester signed for this network, and returns it with its digest.
    pub fn open(envelope: &'a [u8], trust: &Trust) -> Result<(Self, Id), Error> {
        require(envelope.len() <= MAX_REQUEST / 2).map_err(|_| Error::TooLarge)?;
        let (payload, signer) = Envelope::open(Domain::Record, envelope)?;
        let intent = Self::decode(payload)?;
        if signer != intent.requester {
            return Err(Error::BadSignature);
        }
        if intent.realm != trust.realm {
            return Err(Error::ForeignNetwork);
        }
        Ok((intent, Id::digest(payload)))
    }

    fn repeats_its_command(&self) -> bool {
        let command = &self.parameters.command;
        command.resource() == Ok(self.resource) && command.is_mutation() == self.mutation
    }
}

array! {
    /// Makes the answer to a read fresh. It holds no wall time, since a board has none.
    struct Challenge [kind::CHALLENGE, VERSION] where is_short {
        realm: Realm,
        recipient: Id,
        nonce: Id,
        intent: Id,
        duration: u64,
    }
}

impl Challenge {
    /// Signs a challenge for an encoded read, and returns it with its digest.
    pub fn seal<'b>(
        trust: &Trust,
        key: &SigningKey,
        intent: &[u8],
        nonce: Id,
        out: &'b mut [u8],
    ) -> Result<(&'b [u8], Id), Error> {
        let challenge =
            Self { realm: trust.realm, recipient: Id::of(key), nonce, intent: Id::digest(intent), duration: LEASE_MS };
        let mut buffer = [0; 256];
        let payload = challenge.encode(&mut buffer)?;
        Ok((envelope::seal(Domain::Record, payload, key, out)?, Id::digest(payload)))
    }

    /// Decodes the requester's own challenge for a read, and returns it with its digest.
    pub fn open(envelope: &[u8], intent: &Intent, intent_digest: &Id) -> Result<(Self, Id), Error> {
        let (payload, signer) = Envelope::open(Domain::Record, envelope)?;
        let challenge = Self::decode(payload)?;
        let matches = !intent.mutation
            && signer == intent.requester
            && (challenge.realm, challenge.recipient, challenge.intent) == (intent.realm, signer, *intent_digest);
        if matches { Ok((challenge, Id::digest(payload))) } else { Err(Error::Mismatch) }
    }

    fn is_short(&self) -> bool {
        (1..=LEASE_MS).contains(&self.duration)
    }
}
