use limpet_wire::ssh::Refusal::*;
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::*;

use crate::network::*;

#[test]
fn a_session_advances_one_generation_at_a_time() {
    let mut network = Network::new();
    let session = network.request(60_000).unwrap();
    assert_eq!(network.authorise(session), Err(NotAccepted));
    for (caller, command) in [(SERVICE, Command::GrantAccept { session }), (MEMBER, Command::GrantRevoke { session })] {
        let before = network.reference(kind::SESSION, session).unwrap();
        assert_eq!(network.act(caller, command), Ok(()));
        let after = Record::decode(network.records.get(kind::SESSION, &session).unwrap()).unwrap();
        assert_eq!((after.generation, after.predecessor), (before.generation + 1, Some(before.digest)));
        assert_eq!(network.act(caller, command), Err(AlreadyDone));
        assert_eq!(network.authorise(session), if caller == SERVICE { Ok(()) } else { Err(Revoked) });
    }
}

#[test]
fn governance() {
    let mut network = Network::governed();
    let everywhere = Scope { kind: Scope::NETWORK, id: tag(1) };
    let admit = Command::Admit { member: id(STRANGER), name: Label("x"), validity: DAY };
    assert_eq!(network.act(OPERATOR, admit), Err(WrongCaller));
    assert_eq!(network.admit(VOTER), Err(KeyTaken));
    assert_eq!(network.issue(STRANGER, action::CONNECT, everywhere), Err(NotMember));
    assert_eq!(network.issue(MEMBER, action::CONNECT, everywhere), Err(Exists));
    assert_eq!(network.issue(OPERATOR, 21, everywhere), Err(Unknown));
    assert_eq!(network.issue(OPERATOR, action::MANAGE, Scope { kind: Scope::SERVICE, id: tag(1) }), Err(Unknown));
    let issue = Command::Issue { grant: tag(99), subject: id(MEMBER), action: 13, scope: everywhere, validity: DAY };
    assert_eq!(network.act(MEMBER, issue), Err(WrongCaller));
    assert_eq!(network.act(MANAGER, Command::Revoke { id: tag(MEMBER), kind: kind::GRANT }), Err(WrongCaller));
    let leave = Command::Revoke { id: id(MEMBER), kind: kind::MEMBER };
    assert_eq!(network.act(MANAGER, leave), Err(WrongCaller));
    assert_eq!(network.act(MEMBER, leave), Ok(()));
    assert_eq!(network.admit(MEMBER), Err(NotMember));

    assert_eq!(network.deploy_altered(SERVICE, MANAGER, |_| ()), Err(BadProfile));
    assert_eq!(network.deploy_altered(SERVICE, OPERATOR, |c| c.desired = tag(7)), Err(BadProfile));
    assert_eq!(network.deploy_altered(SERVICE, OPERATOR, |c| c.endpoint = tag(7)), Err(BadProfile));
    assert_eq!(network.deploy_altered(SERVICE, OPERATOR, |c| c.validity.expires = START), Err(ServiceExpired));
    assert_eq!(network.deploy_altered(SERVICE, STRANGER, |c| c.operator = id(STRANGER)), Err(NotMember));
    assert_eq!(network.deploy(MANAGER), Err(KeyTaken));
    assert_eq!(network.deploy(SERVICE), Ok(()));
    assert_eq!(network.deploy(SERVICE), Err(Exists));
}

#[test]
fn context() {
    let mut network = Network::new();
    let context = |action, scope_kind, resource| Command::Context { action, scope_kind, resource };
    assert_eq!(network.granted(MEMBER, context(20, 0, tag(1))), Ok(()));
    assert_eq!(network.granted(MEMBER, context(20, 3, id(SERVICE))), Ok(()));
    assert_eq!(network.granted(MANAGER, context(26, 5, tag(SERVICE))), Ok(()));
    assert_eq!(network.granted(MEMBER, context(20, 0, tag(2))), Err(Unknown));
    assert_eq!(network.granted(REGISTRAR, context(13, 5, tag(SERVICE))), Err(Unknown));
    assert_eq!(network.granted(MEMBER, context(26, 5, tag(SERVICE))), Err(NoGrant));
    let borrowed = network.reference(kind::GRANT, tag(MEMBER));
    assert_eq!(network.exchange(MANAGER, borrowed, context(20, 0, tag(1))).permit(), Err(NoGrant));
    network.issue(OPERATOR, action::CONNECT, Scope { kind: Scope::SERVICE, id: id(SERVICE) }).unwrap();
    assert_eq!(network.granted(OPERATOR, context(20, 3, id(SERVICE))), Ok(()));
    assert_eq!(network.granted(OPERATOR, context(20, 3, id(STRANGER))), Err(NoGrant));
    assert_eq!(network.granted(OPERATOR, Command::Services { network: tag(1), after: None }), Err(NoGrant));
    network.act(OPERATOR, Command::Revoke { id: tag(SERVICE), kind: kind::DEPLOYMENT }).unwrap();
    assert_eq!(network.granted(MANAGER, context(26, 5, tag(SERVICE))), Err(Withdrawn));
}

#[test]
fn registration() {
    let mut network = Network::new();
    assert_eq!(network.register(&network.profile(SERVICE, 31), OPERATOR), Err(Exists));
    network.deploy(30).unwrap();
    let good = network.profile(30, 31);
    assert_eq!(network.register(&good, MANAGER), Err(BadProfile));
    assert_eq!(network.register(&Profile { operator: id(MANAGER), ..good }, MANAGER), Err(BadProfile));
    for bad in [
        Profile { service: id(32), ..good },
        Profile { command_sha256: tag(7), ..good },
        Profile { endpoint: tag(7), ..good },
        Profile { realm: Realm { incarnation: tag(7), ..good.realm }, ..good },
        Profile { consent: Reference { digest: tag(7), ..good.consent }, ..good },
        Profile { validity: Validity { expires: DAY.expires + 1, ..DAY }, ..good },
    ] {
        assert_eq!(network.register(&bad, OPERATOR), Err(BadProfile), "{bad:?}");
    }
    for malformed in [
        Profile { maximum_seconds: 0, ..good },
        Profile { maximum_seconds: 301, ..good },
        Profile { host_key: good.service, ..good },
        Profile { desired: good.consent, ..good },
        Profile { validity: Validity { not_before: DAY.expires, ..DAY }, ..good },
    ] {
        assert_eq!(Profile::decode(&encode(&malformed)), Err(Error::Malformed));
    }
    network.act(OPERATOR, Command::ServiceWithdraw { service: id(SERVICE), generation: 1 }).unwrap();
    for taken in [HOST_KEY, SERVICE, MEMBER, ROOT, VOTER] {
        assert_eq!(network.register(&network.profile(30, taken), OPERATOR), Err(KeyTaken), "{taken}");
    }
    assert_eq!(
        network.granted(MEMBER, Command::ServiceRegister { profile: &seal(&encode(&good), OPERATOR) }),
        Err(NoGrant)
    );
    assert_eq!(network.register(&good, OPERATOR), Ok(()));
}

#[test]
fn withdrawal_and_inspection() {
    let (mut network, session) = Network::in_session();
    let (service, get) = (id(SERVICE), Command::ServiceGet { service: id(SERVICE) });
    assert_eq!(network.granted(MEMBER, get), Ok(()));
    assert_eq!(network.act(MEMBER, get), Err(WrongCaller));
    assert_eq!(network.act(MANAGER, Command::GrantGet { session }), Err(WrongCaller));
    assert_eq!(network.granted(MEMBER, Command::GrantGet { session }), Err(WrongCaller));
    assert_eq!(network.act(MEMBER, Command::GrantGet { session: tag(7) }), Err(Unknown));
    assert_eq!(network.act(MANAGER, Command::GrantRevoke { session }), Err(WrongCaller));
    assert_eq!(network.act(MANAGER, Command::ServiceWithdraw { service, generation: 1 }), Err(WrongCaller));
    assert_eq!(network.act(OPERATOR, Command::ServiceWithdraw { service, generation: 2 }), Err(WrongGeneration));
    network.clone().act(SERVICE, Command::ServiceWithdraw { service, generation: 1 }).unwrap();

    network.time = DAY.expires + 1;
    assert_eq!(network.act(OPERATOR, Command::ServiceWithdraw { service, generation: 1 }), Ok(()));
    assert_eq!(network.act(OPERATOR, Command::ServiceWithdraw { service, generation: 2 }), Err(AlreadyDone));
    assert_eq!(network.act(OPERATOR, Command::GrantRevoke { session }), Ok(()));
    for caller in [OPERATOR, SERVICE, MANAGER] {
        assert_eq!(network.act(caller, get), Ok(()));
    }
    for caller in [OPERATOR, SERVICE, MEMBER] {
        assert_eq!(network.act(caller, Command::GrantGet { session }), Ok(()));
    }
    network.time = START;
    assert_eq!(network.granted(MEMBER, get), Err(Withdrawn));
}

#[test]
fn services_come_sixteen_to_a_page() {
    let mut network = Network::new();
    for seed in 40..57 {
        network.deploy(seed).unwrap();
        network.register(&network.profile(seed, seed + 100), OPERATOR).unwrap();
    }
    network.act(OPERATOR, Command::ServiceWithdraw { service: id(SERVICE), generation: 1 }).unwrap();
    let mut page = |after| {
        let grant = network.reference(kind::GRANT, tag(MEMBER));
        let exchange = network.exchange(MEMBER, grant, Command::Services { network: tag(1), after });
        let permit = exchange.permit().unwrap();
        let services = permit.records().filter(|(record, _)| record.kind == kind::SERVICE);
        (services.map(|(record, _)| record.id).collect::<Vec<_>>(), permit.enclosure.next)
    };
    let mut all: Vec<_> = (40..57).chain([SERVICE]).map(id).collect();
    all.sort();
    assert_eq!(page(None), (all[..16].to_vec(), Some(all[15])));
    assert_eq!(page(Some(all[15])), (all[16..].to_vec(), None));
    assert_eq!(page(Some(all[1])), (all[2..].to_vec(), None));
}

#[test]
fn creation() {
    let mut network = Network::new();
    for (lasting, ruling) in [(1250, Err(BadExpiry)), (1251, Ok(())), (300_000, Ok(())), (300_001, Err(BadExpiry))] {
        assert_eq!(network.request(lasting).map(drop), ruling, "{lasting}");
    }
    let good = network.creation(MEMBER, USER_KEY, 9000);
    let Command::GrantCreate { session, service, user_key, proof, purpose, expires } = good else { unreachable!() };
    let create =
        |session, user_key, purpose| Command::GrantCreate { session, service, user_key, proof, purpose, expires };
    assert_eq!(network.granted(MEMBER, create(session, user_key, Label("other"))), Err(WrongPurpose));
    assert_eq!(network.granted(MEMBER, create(session, id(STRANGER), purpose)), Err(BadProof));
    assert_eq!(network.granted(MEMBER, create(Id::session([1; 16], 0, expires + 1), user_key, purpose)), Err(Exists));
    assert_eq!(network.granted(MEMBER, create(Id::session([1; 16], 1, expires), user_key, purpose)), Err(Exists));
    assert_eq!(network.act(MEMBER, good), Err(NoGrant));
    assert_eq!(network.granted(MANAGER, good), Err(NoGrant));
    assert_eq!(network.granted(MEMBER, good), Ok(()));
    assert_eq!(network.granted(MEMBER, good), Err(Exists));
    let anothers_proof = network.creation(MANAGER, USER_KEY, 9000);
    assert_eq!(network.granted(MEMBER, anothers_proof), Err(BadProof));
    for taken in [HOST_KEY, SERVICE, MEMBER, OPERATOR, ROOT, VOTER] {
        let command = network.creation(MEMBER, taken, 9000);
        assert_eq!(network.granted(MEMBER, command), Err(KeyTaken), "{taken}");
    }
    network.time = DAY.expires - 5000;
    assert_eq!(network.request(5001), Err(BadExpiry));
    assert!(network.request(5000).is_ok());
}

#[test]
fn acceptance() {
    let mut network = Network::new();
    network.issue(OPERATOR, action::CONNECT, Scope { kind: Scope::NETWORK, id: tag(1) }).unwrap();
    let rival = network.creation(OPERATOR, USER_KEY, 60_000);
    network.granted(OPERATOR, rival).unwrap();
    let [first, second, third] = [10_000, 60_000, 60_000].map(|lasting| network.request(lasting).unwrap());
    let accept = |session| Command::GrantAccept { session };
    assert_eq!(network.act(MEMBER, accept(first)), Err(WrongCaller));
    assert_eq!(network.act(OPERATOR, accept(first)), Ok(()));
    assert_eq!(network.act(OPERATOR, Command::Authorise { service: id(SERVICE), session: first }), Err(WrongCaller));
    assert_eq!(network.act(STRANGER, Command::Authorise { service: id(STRANGER), session: first }), Err(WrongCaller));
    network.time += 9999;
    assert_eq!(network.act(OPERATOR, accept(second)), Err(Busy));
    network.time += 1;
    assert_eq!(network.act(OPERATOR, accept(second)), Ok(()));
    network.act(SERVICE, Command::GrantRevoke { session: third }).unwrap();
    network.act(SERVICE, Command::GrantRevoke { session: second }).unwrap();
    assert_eq!(network.act(OPERATOR, accept(third)), Err(Revoked));
    // The reservation outlives the sessions that made it.
    assert_eq!(network.act(OPERATOR, accept(rival.resource().unwrap())), Err(KeyTaken));
    assert_eq!(network.admit(USER_KEY), Err(KeyTaken));
    assert_eq!(network.deploy(USER_KEY), Err(KeyTaken));
}

#[test]
fn every_credential_is_rechecked_logged_or_handed_over() {
    let (network, session) = Network::in_session();
    let revoke = |kind, id| (ROOT, Command::Revoke { id, kind });
    let mut cases = vec![
        ((MEMBER, Command::GrantRevoke { session }), Revoked),
        ((OPERATOR, Command::ServiceWithdraw { service: id(SERVICE), generation: 1 }), Withdrawn),
        (revoke(kind::DEPLOYMENT, tag(SERVICE)), Withdrawn),
    ];
    cases.extend([MEMBER, MANAGER, REGISTRAR].map(|seed| (revoke(kind::GRANT, tag(seed)), NoGrant)));
    cases.extend([MEMBER, MANAGER, REGISTRAR, OPERATOR].map(|seed| (revoke(kind::MEMBER, id(seed)), NotMember)));
    for ((caller, command), refusal) in cases {
        let mut logged = network.clone();
        logged.act(caller, command).unwrap();
        assert_eq!(logged.authorise(session), Err(refusal), "{command:?}");

        let (mut direct, mut out) = (network.clone(), [0; MAX_RESULT]);
        let snapshot = || Snapshot { point: network.trust.origin().point, references: References::NONE };
        let signed = |caller| seal(&network.intent(caller, None, command, snapshot()), caller);
        assert_eq!(
            evaluate_revocation(&network.trust, &network.records, &signed(STRANGER), &mut out),
            Ok(Err(WrongCaller))
        );
        let permit = evaluate_revocation(&network.trust, &network.records, &signed(caller), &mut out).unwrap().unwrap();
        direct.records.barred = permit.written().map(|(record, _)| (record.kind, record.id)).next();
        assert_eq!(direct.authorise(session), Err(refusal), "{command:?}");
    }
}

#[test]
fn a_permit_ends_before_its_session() {
    let (mut network, session) = Network::in_session();
    for (left, lifetime) in [(60_000, 5000), (6250, 5000), (6249, 4999), (1251, 1)] {
        network.time = START + 60_000 - left;
        let exchange = network.permit_for(session);
        assert_eq!((exchange.permit().is_ok(), exchange.statement.lifetime), (true, lifetime));
    }
    network.time += 1;
    assert_eq!(network.authorise(session), Err(Expired));
}

#[test]
fn snapshots() {
    let (network, session) = Network::in_session();
    let head = network.point;
    let code = |command, point, references| {
        let intent = network.intent(MEMBER, None, command, Snapshot { point, references });
        Outcome::decode(&network.decide(&intent, Some(head)).outcome).unwrap().code
    };
    let (read, write) = (Command::GrantGet { session }, Command::GrantRevoke { session });
    let (exact, more) = (network.clone().exchange(MEMBER, None, read), network.clone().permit_for(session));
    let (exact, more) = (exact.permit().unwrap().references, more.permit().unwrap().references);
    let earlier = Point { height: head.height - 1, ..head };
    assert_eq!(
        [code(write, head, exact), code(write, head, References::NONE), code(write, earlier, exact)],
        [0, 12, 12]
    );
    assert_eq!([code(read, earlier, exact), code(read, head, References::NONE), code(read, head, more)], [0, 0, 12]);
    assert_eq!(code(read, Point { height: head.height + 1, ..head }, exact), 21);
    assert_eq!(code(read, Point { state: tag(7), ..head }, exact), 21);
    assert_eq!(code(read, Point { epoch: 1, ..head }, exact), 37);
    assert_eq!(code(Command::GrantGet { session: tag(7) }, Point { epoch: 1, ..head }, more), 3);
}

#[test]
fn the_log_admits_only_a_known_keys_mutation_at_its_head() {
    let (network, session) = Network::in_session();
    let head = Head { point: network.point, entry: tag(9), time: START };
    let check = |caller, signer, command, point| {
        let intent = network.intent(caller, None, command, Snapshot { point, references: References::NONE });
        admit(&seal(&intent, signer), &network.trust, &network.records, &head).map(drop)
    };
    let write = Command::GrantRevoke { session };
    for known in [ROOT, MEMBER, SERVICE] {
        assert_eq!(check(known, known, write, head.point), Ok(()));
    }
    assert_eq!(check(STRANGER, STRANGER, write, head.point), Err(Error::UnknownRequester));
    assert_eq!(check(USER_KEY, USER_KEY, write, head.point), Err(Error::UnknownRequester));
    assert_eq!(check(MEMBER, STRANGER, write, head.point), Err(Error::BadSignature));
    assert_eq!(check(MEMBER, MEMBER, write, network.trust.origin().point), Err(Error::Stale));
    assert_eq!(check(MEMBER, MEMBER, Command::GrantGet { session }, head.point), Err(Error::Mismatch));
}

#[test]
fn finished_sessions_are_pruned_but_never_reusable() {
    let mut network = Network::new();
    let first = network.creation(MEMBER, USER_KEY, 2000);
    let session = first.resource().unwrap();
    network.granted(MEMBER, first).unwrap();
    network.act(SERVICE, Command::GrantAccept { session }).unwrap();
    network.time += 2000;
    let second = network.request(2000).unwrap();
    network.multiply(kind::SESSION, second, 254);
    for _ in 0..10 {
        network.time += 2000;
        network.request(2000).unwrap();
    }
    assert_eq!((&network.records as &dyn State).all(kind::SESSION).count(), 257);
    assert_eq!(network.reference(kind::SESSION, session), None);
    assert_eq!(network.granted(MEMBER, first), Err(BadExpiry));
    assert!(network.reference(kind::RESERVATION, id(USER_KEY)).is_some());
}

#[test]
fn capacity_never_blocks_a_revocation() {
    let (mut network, session) = Network::in_session();
    network.multiply(kind::SESSION, session, 30);
    assert!(network.request(9000).is_ok());
    assert_eq!(network.request(9000), Err(Capacity));
    assert_eq!(network.act(MEMBER, Command::GrantRevoke { session }), Ok(()));

    let command = network.creation(MEMBER, 33, 9000);
    network.granted(MEMBER, command).unwrap();
    network.multiply(kind::RESERVATION, id(USER_KEY), 15);
    assert_eq!(network.act(SERVICE, Command::GrantAccept { session: command.resource().unwrap() }), Err(Capacity));
    network.multiply(kind::RESERVATION, id(HOST_KEY), 4093);
    assert_eq!(network.deploy(34), Err(Capacity));
}
