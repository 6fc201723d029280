//! Leased SSH: canonical CBOR, the records and messages made of it, and the evaluation of any command.

#[allow(dead_code)]
#[path = "../../wire-nostd/tests/ssh_rules/network.rs"]
mod network;

use std::sync::LazyLock;

use limpet_wire::ssh::cbor::{self, Field, Raw};
use limpet_wire::ssh::envelope::{Domain, Envelope};
use limpet_wire::ssh::*;
use network::*;

static IN_SESSION: LazyLock<(Network, Id)> = LazyLock::new(Network::in_session);
const CALLERS: [u8; 7] = [ROOT, OPERATOR, MANAGER, REGISTRAR, MEMBER, SERVICE, STRANGER];

pub fn record_seeds() -> Vec<Vec<u8>> {
    let (mut network, session) = IN_SESSION.clone();
    let permit = network.permit_for(session);
    let request = message::Request::Submit { intent: &permit.intent };
    let mut seeds = vec![
        postcard::to_slice(&request, &mut [0; MAX_REQUEST]).unwrap().to_vec(),
        seal(&encode(&network.trust), ROOT),
        certify(Domain::Read, &permit.statement, &[5, 2, 1]),
        encode(&network.trust),
        encode(&network.profile(SERVICE, HOST_KEY)),
        encode(&permit.statement),
        permit.intent,
        permit.outcome,
    ];
    for record in network.records.map.values() {
        seeds.extend([record.clone(), Record::decode(record).unwrap().payload.0.to_vec()]);
    }
    seeds
}

/// Whatever decodes has exactly one encoding.
pub fn check_record(input: &[u8]) -> bool {
    macro_rules! canonical {
        ($($type:ty),*) => {$(if let Ok(value) = <$type>::decode(input) {
            assert_eq!(value.encode(&mut vec![0; input.len()]), Ok(input), stringify!($type));
        })*};
    }
    canonical!(u64, &str, &[u8], Option<bool>, Envelope, Trust, Intent, Challenge, Entry, Statement, Outcome, Record);
    canonical!(Member, Grant, Consent, Desired, Deployment, Profile, Service, Session, Reservation);
    canonical!(Offer, Floor, Fence, Requester, message::Greeting, message::Report);

    if let Ok(Ok(permit)) = Outcome::decode(input).and_then(|outcome| outcome.permit()) {
        assert!(permit.written().count() <= permit.records().count());
    }
    if let Ok(pinned) = Chain(input).first()
        && let Ok(trust) = Chain(input).follow(&pinned)
    {
        assert_eq!(trust.voters.len(), VOTERS);
    }
    if let Ok(Some(frame)) = message::first_frame(input, 64) {
        assert!(frame.len() <= 64);
    }
    if let Some(key) = native::parse_public_key(input) {
        assert_eq!(native::public_key(&key), input);
    }
    if let Ok(text) = str::from_utf8(input)
        && let Ok(id) = text.parse::<Id>()
    {
        assert!(id.to_string().eq_ignore_ascii_case(text.trim()));
    }
    let valid = cbor::validate(input).is_ok();
    assert!(!valid || Raw(input).items().all(|item| cbor::validate(item).is_ok()));
    valid
        | postcard::from_bytes::<message::Request<'_>>(input).is_ok()
        | postcard::from_bytes::<message::Reply<'_>>(input).is_ok()
        | postcard::from_bytes::<message::Peer<'_>>(input).is_ok()
}

pub fn command_seeds() -> Vec<Vec<u8>> {
    let (mut network, session) = IN_SESSION.clone();
    let (service, scope) = (id(SERVICE), Scope { kind: Scope::NETWORK, id: tag(1) });
    let profile = &seal(&encode(&network.profile(SERVICE, HOST_KEY)), OPERATOR);
    let [desired, consent] =
        [kind::DESIRED, kind::CONSENT].map(|kind| network.records.map[&(kind, tag(SERVICE))].clone());
    [
        (ROOT, Command::Admit { member: id(STRANGER), name: Label("new"), validity: DAY }),
        (ROOT, Command::Issue { grant: tag(9), subject: id(MEMBER), action: action::MANAGE, scope, validity: DAY }),
        (ROOT, Command::Revoke { id: tag(MEMBER), kind: kind::GRANT }),
        (
            REGISTRAR,
            Command::Deploy { deployment: tag(SERVICE), desired: &desired, consent: &seal(&consent, OPERATOR) },
        ),
        (MANAGER, Command::ServiceRegister { profile }),
        (MANAGER, Command::ServiceWithdraw { service, generation: 1 }),
        (MEMBER, Command::Services { network: tag(1), after: None }),
        (MEMBER, network.creation(MEMBER, USER_KEY, 60_000)),
        (MEMBER, Command::GrantRevoke { session }),
        (OPERATOR, Command::GrantAccept { session }),
        (SERVICE, Command::Authorise { service, session }),
    ]
    .map(|(caller, command)| {
        [vec![CALLERS.iter().position(|&known| known == caller).unwrap() as u8], encode(&command)].concat()
    })
    .into()
}

/// A caller, then a command. The network itself checks that a requester reaches the voters' result.
pub fn check_command(input: &[u8]) -> bool {
    let Some((&choice, encoded)) = input.split_first().filter(|_| input.len() <= MAX_REQUEST / 2) else { return false };
    let Some(command) = Command::decode(encoded).ok().filter(|command| command.resource().is_ok()) else {
        return false;
    };
    let (caller, mut network) = (CALLERS[usize::from(choice) % CALLERS.len()], IN_SESSION.0.clone());
    let grant = network.reference(kind::GRANT, tag(caller)).filter(|_| choice < 0x80);
    let permitted = network.exchange(caller, grant, command).permit().is_ok();
    assert!(!permitted || caller != STRANGER, "a stranger may {}", command.name());
    true
}
