//! Clocks that are wrong, jump or drift.

use limpet_wire::close::NORMAL;
use limpet_wire::command::Command;
use limpet_wire::link::{MAX_HEARTBEAT_S, Profile};

use crate::world::{DAY, SECOND, Saw, Setup, YEAR_2026, YEAR_2040};

#[test]
fn a_wrong_wall_clock_stops_plain_commands_and_no_others() {
    for wall_ms in [0, YEAR_2026 - 7 * SECOND, YEAR_2026 + 31 * SECOND, YEAR_2040] {
        for (profile, works) in [(Profile::Limpet1, true), (Profile::Plain, false)] {
            let mut setup = Setup::new(profile);
            setup.node_clock.wall_ms = wall_ms;
            let mut world = setup.connect();
            assert_eq!(world.command_works(), works, "{profile:?} at {wall_ms}");
            assert_eq!(world.node.saw.contains(&Saw::Rejected("claims")), !works);
            world.assert_open();
        }
    }
}

#[test]
fn a_plain_node_may_be_five_seconds_slow_or_nearly_thirty_fast() {
    for wall_ms in [YEAR_2026 - 5 * SECOND, YEAR_2026 + 29 * SECOND] {
        let mut setup = Setup::new(Profile::Plain);
        setup.node_clock.wall_ms = wall_ms;
        assert!(setup.connect().command_works());
    }
}

#[test]
fn either_wall_clock_may_jump_while_connected() {
    let (mut world, mut random) = (Setup::new(Profile::Limpet1).connect(), fastrand::Rng::with_seed(1));
    for _ in 0..50 {
        let clock = if random.bool() { &mut world.node.clock } else { &mut world.plane.clock };
        clock.wall_ms = random.u64(..YEAR_2040);
        world.run(random.u64(..100 * SECOND));
        assert!(world.command_works());
    }
    world.assert_open();
}

#[test]
fn commands_work_after_weeks_of_drift_in_either_direction() {
    for drift in [-500, 500] {
        let mut setup = Setup::new(Profile::Limpet1);
        (setup.node_clock.drift, setup.row.heartbeat_s) = (drift, Some(MAX_HEARTBEAT_S));
        let mut world = setup.connect();
        for _ in 0..3 {
            world.run(20 * DAY);
            assert!(world.command_works(), "{drift} ppm, day {}", world.time / DAY);
        }
        world.assert_open();
    }
}

#[test]
fn a_command_that_is_held_back_past_its_lifetime_forces_a_redial() {
    for (held_s, runs) in [(28, true), (31, false)] {
        let mut setup = Setup::new(Profile::Limpet1);
        setup.node_clock.wall_ms = 0;
        let mut world = setup.connect();
        let envelope = world.sign("late", &Command::Ping {});
        world.run(held_s * SECOND);
        world.plane_sends(envelope.as_bytes());
        world.round_trip();
        assert_eq!(world.node.saw.contains(&Saw::Command("late".into())), runs);
        if !runs {
            world.node.assert_closed(NORMAL, "expired");
        }
    }
}
