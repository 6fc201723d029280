use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::Domain;
use limpet_wire::ssh::*;

use crate::network::*;

fn floor(network: &Network) -> Floor {
    Floor::pinned(network.trust.fingerprint())
}

#[test]
fn only_a_quorums_answer_to_this_challenge_counts() {
    let (mut network, session) = Network::in_session();
    let (old, new) = (network.permit_for(session), network.permit_for(session));
    let check = |domain, statement: &Statement, seeds: &[u8]| {
        let answer = Answer { certificate: &certify(domain, statement, seeds), outcome: &new.outcome };
        let (floor, scratch) = (&mut floor(&network), &mut [0; MAX_RESULT]);
        answer.verify(&network.trust, &new.intent, new.statement.challenge, floor, scratch).map(drop)
    };
    assert_eq!(check(Domain::Read, &new.statement, &[5, 2, 4]), Ok(()));
    assert_eq!(check(Domain::Read, &new.statement, &[5, 2]), Err(Error::NoQuorum));
    assert_eq!(check(Domain::Record, &new.statement, &[5, 2, 4]), Err(Error::BadSignature));
    assert_eq!(check(Domain::Read, &old.statement, &[5, 2, 4]), Err(Error::Mismatch));
    assert_eq!(check(Domain::Read, &Statement { intent: tag(7), ..new.statement }, &[5, 2, 4]), Err(Error::Mismatch));
    assert_eq!(
        check(Domain::Read, &Statement { trust: tag(7), ..new.statement }, &[5, 2, 4]),
        Err(Error::ForeignNetwork)
    );
}

#[test]
fn a_signed_permit_must_follow_from_its_records() {
    let (mut network, session) = Network::in_session();
    let honest = network.permit_for(session);
    let forged = |alter: &dyn Fn(&mut Exchange)| {
        let mut exchange = honest.clone();
        alter(&mut exchange);
        exchange.statement.outcome = Id::digest(&exchange.outcome);
        exchange.verify(&network.trust, &mut floor(&network)).map(|verified| verified.permit.is_ok())
    };
    assert_eq!(forged(&|_| ()), Ok(true));
    assert_eq!(forged(&|exchange| exchange.statement.time += 60_000), Err(Error::Mismatch));
    assert_eq!(forged(&|exchange| exchange.statement.time += 55_000), Err(Error::Mismatch));
    assert_eq!(forged(&|exchange| exchange.statement.lifetime += 1), Err(Error::Mismatch));
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let (index, bit) = (random.usize(..honest.outcome.len()), 1 << random.u8(..8));
        assert_ne!(forged(&|exchange| exchange.outcome[index] ^= bit), Ok(true), "byte {index}");
    }
}

#[test]
fn floors_only_rise() {
    let (mut network, session) = Network::in_session();
    let (mut floor, old) = (floor(&network), network.permit_for(session));
    let mut fork = network.clone();
    let revocation = network.exchange(MEMBER, None, Command::GrantRevoke { session });
    revocation.verify(&network.trust, &mut floor).unwrap();
    let raised = floor.clone();
    assert_eq!(old.verify(&network.trust, &mut floor).err(), Some(Error::Rollback));

    // A later epoch, made from a state without the revocation.
    fork.trust = Trust { epoch: 1, predecessor: Some(network.trust.fingerprint()), ..network.trust.clone() };
    fork.point = fork.trust.origin().point;
    let mut moved = floor.clone();
    moved.enter(&fork.trust);
    assert_eq!(fork.permit_for(session).verify(&fork.trust, &mut moved).err(), Some(Error::Rollback));
    assert_eq!(revocation.verify(&network.trust, &mut moved).err(), Some(Error::Rollback));

    network.time -= 2001;
    assert_eq!(network.permit_for(session).verify(&network.trust, &mut floor).err(), Some(Error::Rollback));
    assert_eq!(floor, raised);
    network.time += 5000;
    assert!(network.permit_for(session).verify(&network.trust, &mut floor).unwrap().permit.is_err());
    assert_eq!(floor.time, network.time);
}

#[test]
fn a_lease_counts_from_its_challenge_and_takes_each_permit_once() {
    let (mut network, session) = Network::in_session();
    let mut floor = floor(&network);
    let mut renew = |lease: &mut Lease, elapsed: u64, delay: u64| {
        network.time = START + elapsed;
        let exchange = network.permit_for(session);
        lease.challenge(exchange.statement.challenge.unwrap(), 1000 + elapsed);
        assert_eq!(lease.next_challenge(), None);
        let verified = exchange.verify(&network.trust, &mut floor).unwrap();
        let deadline = lease.extend(&verified, 1000 + elapsed + delay);
        assert_eq!(lease.extend(&verified, 1000 + elapsed + delay), Err(Error::Mismatch));
        deadline
    };
    let lease = &mut Lease::new(1000);
    assert_eq!(renew(lease, 0, 10), Ok(5750));
    assert_eq!(lease.next_challenge(), Some(2750));
    assert_eq!(renew(lease, 1750, 2999), Ok(7500));
    assert_eq!(renew(lease, 5000, 1500), Err(Error::Late));
    assert_eq!((lease.deadline(), lease.is_ending()), (7500, false));

    let lease = &mut Lease::new(57_000);
    assert_eq!(renew(lease, 56_000, 10), Ok(61_000 - 1250 - 250));
    assert!(lease.is_ending());
    assert_eq!(renew(&mut Lease::new(61_000), 60_000, 10), Err(Error::Mismatch));
}

#[test]
fn a_claim_blocks_until_the_operator_fences_it() {
    let mut store = Requester::new(tag(1), &id(SERVICE));
    let early = seal(&encode(&store.expected_fence(id(SERVICE))), OPERATOR);
    store.claim(tag(20)).unwrap();
    let mut store = Requester::decode(&encode(&store)).unwrap();
    assert_eq!([store.claim(tag(20)), store.claim(tag(21))], [Err(Error::Unresolved); 2]);
    let fence = encode(&store.expected_fence(id(SERVICE)));
    assert_eq!(store.fence(&early, id(SERVICE), &id(OPERATOR)), Err(Error::WrongFence));
    assert_eq!(store.fence(&seal(&fence, MEMBER), id(SERVICE), &id(OPERATOR)), Err(Error::WrongFence));
    assert_eq!(store.fence(&seal(&fence, OPERATOR), id(SERVICE), &id(OPERATOR)), Ok(()));
    assert_eq!((store.generation, store.generation_id), (2, Id::digest(&fence)));
    assert_eq!([store.claim(tag(20)), store.claim(tag(21))], [Err(Error::Performed), Ok(())]);
    assert_eq!(store.fence(&seal(&fence, OPERATOR), id(SERVICE), &id(OPERATOR)), Err(Error::WrongFence));
    store.complete(&tag(21));
    assert_eq!([store.claim(tag(21)), store.claim(tag(22))], [Err(Error::Performed), Ok(())]);
}

#[test]
fn time_in_the_log_and_outside_it() {
    let head = Head { time: START, ..Network::governed().trust.origin() };
    let sign = |time, clock| {
        Witness { certified: head, signed: None }.sign(&Entry { time, ..head.successor(&[], 0) }, head, clock)
    };
    assert_eq!([sign(START + 1000, START), sign(START, START + 86_400_000)], [Ok(()); 2]);
    assert_eq!([sign(START + 1001, START), sign(START - 1, START)], [Err(Error::Clock), Err(Error::Stale)]);
    let read = |time, clock| check_read_time(time, &head, clock).is_ok();
    assert!(read(START, START + 1000) && read(START + 1000, START));
    assert!(!read(START, START + 1001) && !read(START + 1001, START) && !read(START - 1, START));
    assert_eq!(quorum_time([0, 11, 12, 13].into_iter()), Some(11));
    assert_eq!(quorum_time([u64::MAX, 11, 12].into_iter()), Some(11));
    assert_eq!(quorum_time([11, 12].into_iter()), None);
}
