//! Heartbeats, silence, and the way back.

use limpet_wire::backoff::{Backoff, CAP_MS};
use limpet_wire::close::NORMAL;
use limpet_wire::link::{DEFAULT_HEARTBEAT_S, PLAIN_HEARTBEAT_S, Profile};

use crate::world::{DAY, HOUR, PROFILES, SECOND, Setup};

#[test]
fn an_idle_link_stays_up_even_over_a_satellite() {
    for profile in PROFILES {
        let mut world = Setup { one_way_ms: 1500, ..Setup::new(profile) }.connect();
        world.run(HOUR);
        assert!(world.command_works());
        world.assert_open();
    }
}

#[test]
fn both_ends_notice_silence_within_three_heartbeats() {
    let mut random = fastrand::Rng::with_seed(1);
    for (profile, chosen, heartbeat_s) in [
        (Profile::Plain, None, PLAIN_HEARTBEAT_S),
        (Profile::Plain, Some(600), PLAIN_HEARTBEAT_S),
        (Profile::Limpet1, None, DEFAULT_HEARTBEAT_S),
        (Profile::Limpet1, Some(1), 1),
        (Profile::Limpet1, Some(600), 600),
    ] {
        for _ in 0..8 {
            let (mut setup, heartbeat) = (Setup::new(profile), u64::from(heartbeat_s) * SECOND);
            setup.row.heartbeat_s = chosen;
            let mut world = setup.connect();
            world.run(random.u64(..5 * heartbeat));
            let cut_at = world.time;
            (world.up.cut, world.down.cut) = (true, true);
            world.run(3 * heartbeat);
            for closed_at in [world.node.assert_closed(NORMAL, "heard"), world.plane.assert_closed(NORMAL, "heard")] {
                assert!(closed_at > cut_at + heartbeat, "one late heartbeat must not end a link");
            }
        }
    }
}

#[test]
fn a_path_that_fails_in_one_direction_ends_on_both_sides() {
    for (profile, upward) in PROFILES.into_iter().flat_map(|profile| [(profile, true), (profile, false)]) {
        let mut world = Setup::new(profile).connect();
        (world.up.cut, world.down.cut) = (upward, !upward);
        world.run(6 * u64::from(DEFAULT_HEARTBEAT_S) * SECOND);
        world.node.assert_closed(NORMAL, "heard");
        world.plane.assert_closed(NORMAL, "heard");
    }
}

#[test]
fn the_heartbeat_can_change_at_any_moment() {
    let (mut world, mut random) = (Setup::new(Profile::Limpet1).connect(), fastrand::Rng::with_seed(2));
    for _ in 0..40 {
        let seconds = random.choice([1, 2, 30, 3600]).unwrap();
        world.plane.link.set_heartbeat(Some(seconds), world.plane.clock.read(world.time), &mut world.down);
        let (sent, beats) = (world.up.recording.len(), random.usize(1..20));
        world.run(beats as u64 * u64::from(seconds) * SECOND + random.u64(..SECOND));
        world.assert_open();
        assert!((world.up.recording.len() - sent).abs_diff(beats) <= 1);
    }
}

/// When a node dials after it has lost its link at time zero.
fn dial_times(random: &mut fastrand::Rng) -> impl Iterator<Item = u64> {
    let (mut backoff, mut time) = (Backoff::default(), 0);
    std::iter::repeat_with(move || {
        time += u64::from(backoff.next_delay_ms(random.u32(..)));
        time
    })
}

#[test]
fn a_node_is_back_within_a_minute_of_a_day_without_network() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (failures, back_at) = dial_times(&mut random).enumerate().find(|(_, time)| *time >= DAY).unwrap();
        assert!(back_at - DAY < 60 * SECOND);
        assert!(failures < 3200, "{failures} dials in a day is more than one each 27 s");
    }
}

#[test]
fn a_fleet_does_not_return_in_step() {
    let (mut random, boards, outage) = (fastrand::Rng::with_seed(3), 10_000, 300 * SECOND);
    let mut per_second = [0; CAP_MS as usize / 1000];
    for _ in 0..boards {
        let back_at = dial_times(&mut random).find(|time| *time >= outage).unwrap();
        per_second[((back_at - outage) / SECOND) as usize] += 1;
    }
    assert!(per_second.iter().all(|dials| *dials < boards / 20), "{per_second:?}");
}

#[test]
fn backoff_starts_over_once_a_link_is_established() {
    let mut backoff = Backoff::default();
    assert_eq!((0..100).map(|_| backoff.next_delay_ms(CAP_MS - 1)).last(), Some(CAP_MS - 1));
    backoff.reset();
    assert!(backoff.next_delay_ms(CAP_MS - 1) < 1000);
}
