//! Who gets a link, who is held, and who is refused.

use limpet_wire::close::{HANDSHAKE_REFUSED, NORMAL, REPAIR, TOO_LARGE, UPDATE_REQUIRED};
use limpet_wire::command::Command;
use limpet_wire::envelope::Signer;
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::{HANDSHAKE_DEADLINE_MS, Outbox, Profile};
use limpet_wire::plane::HOLD_MS;
use limpet_wire::stream::Frame;
use limpet_wire::{MAX_FRAME, MAX_PLAINTEXT};

use crate::world::{KEYS, PROFILES, Packet, SECOND, Saw, Setup, World};

fn exchange_frames(world: &mut World) {
    let mut buffer = [0; 8];
    let frame = Frame::End { id: 1 }.write(&mut buffer).unwrap();
    world.node_sends(frame);
    world.plane_sends(frame);
    world.round_trip();
}

#[test]
fn both_profiles_are_ready_after_three_crossings() {
    for profile in PROFILES {
        let setup = Setup::new(profile);
        let mut world = setup.dial();
        world.run(3 * setup.one_way_ms);
        assert_eq!(world.node.saw, [Saw::Established]);
        assert_eq!(world.plane.saw, [Saw::Ready(None)]);
        assert!(world.command_works());
        world.assert_open();
    }
}

#[test]
fn only_limpet1_has_streams_and_the_commands_that_open_them() {
    for profile in PROFILES {
        let (mut world, extended) = (Setup::new(profile).connect(), profile == Profile::Limpet1);
        let envelope = world.sign("open", &Command::OpenTcp { stream: 1, host: "localhost".into(), port: 80 });
        world.plane_sends(envelope.as_bytes());
        exchange_frames(&mut world);
        assert_eq!(world.node.saw[1], if extended { Saw::Command("open".into()) } else { Saw::Unsupported });
        assert_eq!(world.node.saw.contains(&Saw::Stream), extended);
        assert_eq!(world.plane.saw.contains(&Saw::Stream), extended);
    }
}

#[test]
fn a_stolen_bearer_without_the_link_key_never_becomes_ready() {
    let mut thief = Setup::new(Profile::Limpet1);
    thief.identity.link_pair = Some(KeyPair { public: thief.row.pin.unwrap(), secret: Key([9; 32]) });
    let world = thief.connect();
    world.plane.assert_closed(HANDSHAKE_REFUSED, "not proven");
    assert_eq!(world.plane.saw, []);

    // Nor by talking the plane down to the plain profile, where the public half is enough.
    thief.identity.profile = Profile::Plain;
    let world = thief.connect();
    world.plane.assert_closed(HANDSHAKE_REFUSED, "must answer the rekey");
    assert_eq!(world.plane.saw, []);

    // Nor by registering a key of its own.
    thief.identity.plane_link_key = None;
    let world = thief.connect();
    world.plane.assert_closed(HANDSHAKE_REFUSED, "already pins");
    assert_eq!(world.plane.saw, []);
}

#[test]
fn each_wrong_credential_is_refused_by_name() {
    type Mistake = fn(&mut Setup);
    let mistakes: [(Mistake, &str); 4] = [
        (|setup| setup.identity.node_id = "another", "nodeId mismatch"),
        (|setup| setup.identity.node_key = "another", "nodeKey does not verify"),
        (|setup| setup.identity.link_pair = Some(KeyPair::from_secret([9; 32])), "pub mismatch"),
        (|setup| setup.identity.plane_link_key = Some(KeyPair::from_secret([9; 32]).public), "binding undecryptable"),
    ];
    for (profile, (mistake, reason)) in PROFILES.into_iter().flat_map(|profile| mistakes.map(|each| (profile, each))) {
        let mut setup = Setup::new(profile);
        mistake(&mut setup);
        let world = setup.connect();
        world.plane.assert_closed(HANDSHAKE_REFUSED, reason);
        assert!(world.plane.saw.is_empty() && world.node.saw.is_empty());
    }
}

#[test]
fn a_plane_without_the_signing_key_runs_nothing() {
    let pinned_elsewhere = |profile| {
        let mut setup = Setup::new(profile);
        setup.identity.control = Signer::new(&[9; 32]).unwrap().public();
        setup.connect()
    };
    pinned_elsewhere(Profile::Limpet1).node.assert_closed(HANDSHAKE_REFUSED, "expected a rekey");
    let mut world = pinned_elsewhere(Profile::Plain);
    assert!(!world.command_works());
    assert_eq!(world.node.saw, [Saw::Established, Saw::Rejected("signature")]);
}

#[test]
fn a_limpet1_node_takes_no_command_from_a_plane_that_skips_the_rekey() {
    let mut setup = Setup::new(Profile::Limpet1);
    setup.row.profile = Profile::Plain;
    let mut world = setup.connect();
    assert!(!world.command_works());
    world.node.assert_closed(HANDSHAKE_REFUSED, "expected a rekey");
    assert_eq!(world.node.saw, []);
}

#[test]
fn a_legacy_row_sends_a_pinned_node_to_pair_again() {
    let mut setup = Setup::new(Profile::Plain);
    let node_pin = setup.row.pin.take().unwrap();
    setup.connect().plane.assert_closed(REPAIR, "re-pair");

    setup.identity.plane_link_key = None;
    let world = setup.connect();
    world.plane.assert_closed(NORMAL, "registered");
    assert_eq!(world.plane.saw, [Saw::Pin(node_pin.0)]);
    assert_eq!(world.node.saw, [Saw::Pin(KEYS.link.public.0)]);
}

#[test]
fn a_ready_in_clear_is_held_and_not_believed() {
    let mut setup = Setup::new(Profile::Plain);
    setup.row.pin = None;
    let mut world = setup.dial();
    world.up.play_back(&[Packet::Text(world.ready().into())]);
    world.run(SECOND);
    assert!(matches!(&world.plane.saw[..], [Saw::Ready(Some(hold))] if !hold.trust_identity));
}

#[test]
fn a_node_that_fails_a_gate_can_be_rescued_until_its_hold_ends() {
    for (profile, agent_version, protocol_version, reason) in [
        (Profile::Plain, "0.16.9", 14, "0.17.0 or newer"),
        (Profile::Limpet1, "0.9.0", 14, "0.17.0 or newer"),
        (Profile::Limpet1, "nightly", 14, "0.17.0 or newer"),
        (Profile::Limpet1, "0.17.0", 13, "protocol v14 required"),
        (Profile::Limpet1, "0.16.0", 13, "0.17.0 or newer"),
    ] {
        let mut world = Setup { agent_version, protocol_version, ..Setup::new(profile) }.connect();
        world.node_sends(br#"{"type":"maintenance","on":true,"changedAt":"2026-09-15T09:00:00.000Z"}"#);
        exchange_frames(&mut world);
        assert!(matches!(world.plane.saw[..], [Saw::Ready(Some(_))]), "a held node's events and streams are ignored");
        world.run(HOLD_MS - 2 * SECOND);
        assert!(world.command_works());
        world.assert_open();
        world.run(2 * SECOND);
        world.plane.assert_closed(UPDATE_REQUIRED, reason);
    }
}

#[test]
fn versions_compare_as_numbers() {
    for agent_version in ["0.17.0-rc1", "0.100.0", "1.0"] {
        let world = Setup { agent_version, ..Setup::new(Profile::Limpet1) }.connect();
        assert_eq!(world.plane.saw, [Saw::Ready(None)], "{agent_version}");
    }
}

#[test]
fn a_handshake_that_stalls_at_any_step_ends_on_time() {
    for delivered in 0..4 {
        let setup = Setup::new(Profile::Limpet1);
        let recording = setup.connect().up.recording;
        let mut world = setup.dial();
        world.up.play_back(&recording[..delivered]);
        world.run(120 * SECOND);
        assert_eq!(world.plane.assert_closed(HANDSHAKE_REFUSED, "deadline"), HANDSHAKE_DEADLINE_MS);
        assert!(world.node.closed.is_some());
    }
}

#[test]
fn plaintext_or_damage_ends_an_established_link() {
    for profile in PROFILES {
        let mut world = Setup::new(profile).connect();
        world.up.text("{}");
        world.down.text("{}");
        world.round_trip();
        world.plane.assert_closed(HANDSHAKE_REFUSED, "plaintext");
        world.node.assert_closed(HANDSHAKE_REFUSED, "plaintext");

        let mut world = Setup::new(profile).connect();
        world.up.binary(&[0; 40]);
        world.down.binary(&[0; 40]);
        world.round_trip();
        world.plane.assert_closed(HANDSHAKE_REFUSED, "would not open");
        world.node.assert_closed(HANDSHAKE_REFUSED, "broke");
    }
}

#[test]
fn the_frame_cap_counts_bytes_on_the_wire() {
    let mut world = Setup::new(Profile::Plain).connect();
    world.node_sends(&vec![b'x'; MAX_PLAINTEXT]);
    world.down.binary(&vec![0; MAX_FRAME + 1]);
    assert!(world.command_works());
    assert!(world.node.saw.contains(&Saw::Oversize));
    world.node_sends(&vec![b'x'; MAX_PLAINTEXT + 1]);
    world.round_trip();
    world.plane.assert_closed(TOO_LARGE, "1048576");
}
