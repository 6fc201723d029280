//! Recorded connections and commands, played again.

use limpet_wire::close::{HANDSHAKE_REFUSED, NORMAL};
use limpet_wire::command::Command;
use limpet_wire::envelope::LIFETIME_S;
use limpet_wire::jti::{CAPACITY, JtiRing};
use limpet_wire::link::Profile;

use crate::world::{PROFILES, SECOND, Saw, Setup, World};

fn deliver(world: &mut World, envelope: &str) {
    world.plane_sends(envelope.as_bytes());
    world.round_trip();
}

#[test]
fn a_recorded_node_fools_a_plain_plane_but_not_a_limpet1_one() {
    for (profile, fooled) in [(Profile::Plain, true), (Profile::Limpet1, false)] {
        let setup = Setup::new(profile);
        let mut world = Setup { seed: 2, ..setup }.dial();
        world.up.play_back(&setup.connect().up.recording);
        world.run(SECOND);
        assert_eq!(world.plane.saw == [Saw::Ready(None)], fooled);
        assert_eq!(world.plane.closed.is_none(), fooled);
    }
}

#[test]
fn a_recorded_plane_fools_no_node() {
    for profile in PROFILES {
        let mut recorded = Setup::new(profile).connect();
        assert!(recorded.command_works());
        let mut world = Setup { seed: 2, ..Setup::new(profile) }.dial();
        world.down.play_back(&recorded.down.recording);
        world.run(SECOND);
        world.node.assert_closed(HANDSHAKE_REFUSED, "would not open");
        assert_eq!(world.node.saw, []);
    }
}

#[test]
fn an_envelope_runs_once_on_its_own_link() {
    for profile in PROFILES {
        let mut world = Setup::new(profile).connect();
        let envelope = world.sign("once", &Command::Ping {});
        deliver(&mut world, &envelope);
        deliver(&mut world, &envelope);
        assert_eq!(world.node.saw[1], Saw::Command("once".into()));
        match profile {
            Profile::Plain => assert_eq!(world.node.saw[2..], [Saw::Rejected("replay")]),
            Profile::Limpet1 => drop(world.node.assert_closed(NORMAL, "seq")),
        }
    }
}

/// Whoever holds the plane's link key can seal, but cannot sign.
#[test]
fn an_envelope_does_not_run_again_on_the_next_link() {
    for profile in PROFILES {
        let mut first = Setup::new(profile).connect();
        let envelope = first.sign("once", &Command::Ping {});
        deliver(&mut first, &envelope);
        let mut second = Setup { seed: 2, ..Setup::new(profile) }.connect();
        second.ring = first.ring;
        deliver(&mut second, &envelope);
        match profile {
            Profile::Plain => assert_eq!(second.node.saw[1..], [Saw::Rejected("replay")]),
            Profile::Limpet1 => drop(second.node.assert_closed(NORMAL, "misaddressed")),
        }
    }
}

#[test]
fn seq_may_skip_but_not_fall() {
    for profile in PROFILES {
        let mut world = Setup::new(profile).connect();
        let [earlier, later] = ["earlier", "later"].map(|jti| world.sign(jti, &Command::Ping {}));
        deliver(&mut world, &later);
        deliver(&mut world, &earlier);
        assert_eq!(world.node.saw[1..], [Saw::Command("later".into())]);
        world.node.assert_closed(NORMAL, "seq");
    }
}

fn admit(ring: &mut JtiRing, number: usize, issued: u64, now: u64) -> bool {
    ring.admit(number.to_string().as_str().into(), issued, issued + LIFETIME_S, now)
}

#[test]
fn an_evicted_jti_never_runs_twice_and_new_ones_still_run() {
    let (mut ring, mut random) = (JtiRing::default(), fastrand::Rng::with_seed(1));
    // Five hundred commands a second, so that each is evicted long before it expires.
    let issued = |number: usize| 1000 + number as u64 / 500;
    for number in 0..3 * CAPACITY {
        let (now, earlier) = (issued(number), random.usize(..=number));
        assert!(admit(&mut ring, number, now, now), "{number} is new");
        assert!(!admit(&mut ring, earlier, issued(earlier), now), "{earlier} ran twice");
    }
}

#[test]
fn a_burst_past_the_rings_capacity_is_refused_only_until_the_next_second() {
    let mut ring = JtiRing::default();
    assert!((0..=CAPACITY).all(|number| admit(&mut ring, number, 1000, 1000)));
    assert!(!admit(&mut ring, 0, 1000, 1000));
    assert!(!admit(&mut ring, CAPACITY + 1, 1000, 1000));
    assert!(admit(&mut ring, CAPACITY + 2, 1001, 1001));
}
