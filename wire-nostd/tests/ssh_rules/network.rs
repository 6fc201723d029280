//! A network in memory, with one service and one member. Every result goes through a requester's checks.

use std::collections::BTreeMap;
use std::ops::Bound;

use base64ct::{Base64UrlUnpadded, Encoding};
use ed25519_dalek::Signer;
use limpet_wire::ssh::cbor::{Field, Raw};
use limpet_wire::ssh::envelope::{self, Domain, Envelope, Signature};
use limpet_wire::ssh::*;
use sha2::{Digest, Sha512};

// Seeds of keys.
pub const ROOT: u8 = 10;
pub const OPERATOR: u8 = 11;
pub const MANAGER: u8 = 12;
pub const REGISTRAR: u8 = 13;
pub const MEMBER: u8 = 14;
pub const SERVICE: u8 = 15;
pub const HOST_KEY: u8 = 16;
pub const USER_KEY: u8 = 17;
pub const STRANGER: u8 = 18;
pub const VOTER: u8 = 5;

pub const START: u64 = 1_800_000_000_000;
pub const DAY: Validity = Validity { not_before: START - 10_000, expires: START + 86_400_000 };
pub const PURPOSE: Label = Label("repair");

pub fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

pub fn id(seed: u8) -> Id {
    Id::of(&key(seed))
}

/// The id of the one grant that a key holds, and of a service's deployment.
pub fn tag(seed: u8) -> Id {
    Id([seed; 32])
}

pub fn encode<'a>(value: &impl Field<'a>) -> Vec<u8> {
    value.encode(&mut [0; MAX_REQUEST]).unwrap().to_vec()
}

pub fn seal(payload: &[u8], seed: u8) -> Vec<u8> {
    envelope::seal(Domain::Record, payload, &key(seed), &mut [0; MAX_REQUEST]).unwrap().to_vec()
}

pub fn certify(domain: Domain, statement: &Statement, seeds: &[u8]) -> Vec<u8> {
    let payload = &encode(statement);
    let signed: Vec<_> = seeds.iter().map(|&s| (id(s), envelope::sign(domain, payload, &key(s)).unwrap())).collect();
    encode(&Envelope {
        payload,
        signatures: signed.iter().map(|(key, bytes)| Signature { key: *key, bytes }).collect(),
    })
}

#[derive(Clone, Default)]
pub struct Records {
    pub map: BTreeMap<(u64, Id), Vec<u8>>,
    pub barred: Option<(u64, Id)>,
}

impl State for Records {
    fn get(&self, kind: u64, id: &Id) -> Option<&[u8]> {
        self.map.get(&(kind, *id)).map(Vec::as_slice)
    }

    fn after(&self, kind: u64, id: Option<&Id>) -> Option<(Id, &[u8])> {
        let from = Bound::Excluded((kind, id.copied().unwrap_or(Id([0; 32]))));
        let ((found, id), bytes) = self.map.range((from, Bound::Unbounded)).next()?;
        (*found == kind).then_some((*id, bytes))
    }

    fn is_barred(&self, kind: u64, id: &Id) -> bool {
        self.barred == Some((kind, *id))
    }
}

#[derive(Clone)]
pub struct Network {
    pub trust: Trust,
    pub records: Records,
    pub point: Point,
    pub time: u64,
    /// Changes with every session and challenge.
    pub counter: u128,
}

/// One command's request and answer.
#[derive(Clone)]
pub struct Exchange {
    pub intent: Vec<u8>,
    pub statement: Statement,
    pub outcome: Vec<u8>,
}

impl Exchange {
    pub fn permit(&self) -> Result<Permit<'_>, Refusal> {
        Outcome::decode(&self.outcome).unwrap().permit().unwrap()
    }

    pub fn verify(&self, trust: &Trust, floor: &mut Floor) -> Result<Verified<'_>, Error> {
        let domain = if self.statement.challenge.is_some() { Domain::Read } else { Domain::Record };
        let certificate = certify(domain, &self.statement, &[5, 2, 1]).leak();
        let answer = Answer { certificate, outcome: &self.outcome };
        answer.verify(trust, &self.intent, self.statement.challenge, floor, &mut [0; MAX_RESULT])
    }
}

impl Network {
    /// With members and grants, but no service.
    pub fn governed() -> Self {
        let trust = Trust {
            realm: Realm { network: tag(1), incarnation: tag(2) },
            epoch: 0,
            predecessor: None,
            voters: [5, 2, 1, 4].map(id).into_iter().collect(),
            roots: [id(ROOT)].into_iter().collect(),
            genesis: state_digest([].into_iter()),
        };
        let mut network =
            Self { point: trust.origin().point, trust, records: Records::default(), time: START, counter: 0 };
        for member in [OPERATOR, MANAGER, REGISTRAR, MEMBER] {
            network.admit(member).unwrap();
        }
        for (member, action) in [(MANAGER, action::MANAGE), (REGISTRAR, action::REGISTER), (MEMBER, action::CONNECT)] {
            network.issue(member, action, Scope { kind: Scope::NETWORK, id: tag(1) }).unwrap();
        }
        network
    }

    pub fn new() -> Self {
        let mut network = Self::governed();
        network.deploy(SERVICE).unwrap();
        network.register(&network.profile(SERVICE, HOST_KEY), OPERATOR).unwrap();
        network
    }

    /// With one accepted session.
    pub fn in_session() -> (Self, Id) {
        let mut network = Self::new();
        let session = network.request(60_000).unwrap();
        network.act(OPERATOR, Command::GrantAccept { session }).unwrap();
        (network, session)
    }

    pub fn admit(&mut self, member: u8) -> Result<(), Refusal> {
        self.act(ROOT, Command::Admit { member: id(member), name: Label("someone"), validity: DAY })
    }

    pub fn issue(&mut self, member: u8, action: u64, scope: Scope) -> Result<(), Refusal> {
        self.act(ROOT, Command::Issue { grant: tag(member), subject: id(member), action, scope, validity: DAY })
    }

    pub fn deploy(&mut self, service: u8) -> Result<(), Refusal> {
        self.deploy_altered(service, OPERATOR, |_| ())
    }

    pub fn deploy_altered(&mut self, seed: u8, signer: u8, alter: fn(&mut Consent)) -> Result<(), Refusal> {
        let (deployment, service, endpoint) = (tag(seed), id(seed), tag(3));
        let record = |kind, body: Vec<u8>| encode(&Record::first(kind, self.trust.realm, deployment, &body));
        let desired = &record(kind::DESIRED, encode(&Desired { command_sha256: tag(4), service, endpoint }));
        let mut consent = Consent {
            name: Label("router"),
            host: Label("node"),
            operator: id(OPERATOR),
            service,
            endpoint,
            validity: DAY,
            desired: Id::digest(desired),
            pty: true,
            auto_accept: false,
        };
        alter(&mut consent);
        let consent = &seal(&record(kind::CONSENT, encode(&consent)), signer);
        self.granted(REGISTRAR, Command::Deploy { deployment, desired, consent })
    }

    pub fn profile(&self, service: u8, host_key: u8) -> Profile<'static> {
        Profile {
            realm: self.trust.realm,
            deployment: tag(service),
            service: id(service),
            operator: id(OPERATOR),
            host_key: id(host_key),
            command_sha256: tag(4),
            endpoint: tag(3),
            purpose: PURPOSE,
            maximum_seconds: 300,
            validity: DAY,
            desired: self.reference(kind::DESIRED, tag(service)).unwrap(),
            consent: self.reference(kind::CONSENT, tag(service)).unwrap(),
        }
    }

    pub fn register(&mut self, profile: &Profile, signer: u8) -> Result<(), Refusal> {
        self.granted(MANAGER, Command::ServiceRegister { profile: &seal(&encode(profile), signer) })
    }

    pub fn request(&mut self, lasting: u64) -> Result<Id, Refusal> {
        let command = self.creation(MEMBER, USER_KEY, lasting);
        self.granted(MEMBER, command).map(|()| command.resource().unwrap())
    }

    pub fn creation(&mut self, member: u8, user_key: u8, lasting: u64) -> Command<'static> {
        self.counter += 1;
        let expires = self.time + lasting;
        let session = Id::session(self.counter.to_be_bytes(), self.trust.epoch, expires);
        let binding: &[u8] = b"\0\0\0\x0fHyperNetSshKey1\0\0\0\0\0\0\0\x06sha512";
        let hash = Sha512::digest(native::proof_message(&tag(1), &id(member), &id(user_key)));
        let signature = key(user_key).sign(&[b"SSHSIG", binding, b"\0\0\0\x40", &hash].concat()).to_bytes();
        let typed: &[u8] = b"\0\0\0\x53\0\0\0\x0bssh-ed25519\0\0\0\x40";
        let object =
            [b"SSHSIG\0\0\0\x01\0\0\0\x33", &native::public_key(&id(user_key))[..], binding, typed, &signature];
        let proof = Base64UrlUnpadded::encode(&object.concat(), vec![0; 247].leak()).unwrap();
        Command::GrantCreate { session, service: id(SERVICE), user_key: id(user_key), proof, purpose: PURPOSE, expires }
    }

    pub fn authorise(&mut self, session: Id) -> Result<(), Refusal> {
        self.permit_for(session).permit().map(drop)
    }

    pub fn permit_for(&mut self, session: Id) -> Exchange {
        self.exchange(SERVICE, None, Command::Authorise { service: id(SERVICE), session })
    }

    pub fn reference(&self, kind: u64, id: Id) -> Option<Reference> {
        self.records.get(kind, &id).map(|record| Reference::to(record).unwrap())
    }

    /// Runs a command by identity.
    pub fn act(&mut self, caller: u8, command: Command) -> Result<(), Refusal> {
        self.exchange(caller, None, command).permit().map(drop)
    }

    /// Runs a command under the caller's grant.
    pub fn granted(&mut self, caller: u8, command: Command) -> Result<(), Refusal> {
        self.exchange(caller, self.reference(kind::GRANT, tag(caller)), command).permit().map(drop)
    }

    pub fn intent(&self, caller: u8, grant: Option<Reference>, command: Command, snapshot: Snapshot) -> Vec<u8> {
        encode(&Intent::new(self.trust.realm, id(caller), Parameters { grant, command, snapshot }).unwrap())
    }

    pub fn exchange(&mut self, caller: u8, grant: Option<Reference>, command: Command) -> Exchange {
        let snapshot = |references| Snapshot { point: self.point, references };
        let trial = self.decide(&self.intent(caller, grant, command, snapshot(References::NONE)), None);
        let references = trial.permit().map_or(References::NONE, |permit| permit.references);
        let mut exchange = self.decide(&self.intent(caller, grant, command, snapshot(references)), Some(self.point));
        self.counter += 1;
        if command.is_mutation() {
            for (record, bytes) in exchange.permit().iter().flat_map(Permit::written) {
                self.records.map.insert((record.kind, record.id), bytes.to_vec());
            }
            if let Some(session) = prunable(&self.records, self.time) {
                self.records.map.remove(&(kind::SESSION, session));
            }
            self.point.height += 1;
            exchange.statement.point = self.point;
        } else {
            exchange.statement.challenge = Some(Id::sha256(&self.counter.to_be_bytes()));
        }
        exchange.verify(&self.trust, &mut Floor::pinned(self.trust.fingerprint())).expect("the requester disagrees");
        exchange
    }

    pub fn decide(&self, bytes: &[u8], point: Option<Point>) -> Exchange {
        let (intent, intent_digest, time) = (&Intent::decode(bytes).unwrap(), Id::digest(bytes), self.time);
        let evaluation = Evaluation { trust: &self.trust, state: &self.records, point, time, intent, intent_digest };
        let mut buffer = [0; MAX_RESULT];
        let (outcome, ends) = evaluate(evaluation, &mut buffer).unwrap();
        let statement = Statement {
            trust: self.trust.fingerprint(),
            point: self.point,
            entry: tag(9),
            intent: intent_digest,
            challenge: None,
            outcome: Id::digest(outcome),
            time,
            lifetime: Statement::lifetime(time, ends, LEASE_MS),
        };
        Exchange { intent: bytes.to_vec(), statement, outcome: outcome.to_vec() }
    }

    /// Adds `count` copies of a record under other ids.
    pub fn multiply(&mut self, kind: u64, id: Id, count: u32) {
        let original = self.records.map[&(kind, id)].clone();
        let Raw(payload) = Record::decode(&original).unwrap().payload;
        for index in 0..count {
            let id = Id::sha256(&index.to_be_bytes());
            self.records.map.insert((kind, id), encode(&Record::first(kind, self.trust.realm, id, payload)));
        }
    }
}
