//! Both link state machines, against a peer that holds the right keys and says anything.
//!
//! The first byte picks the profile. Each line after it is one action, named by its first byte: `t` and `b` send the
//! rest as a text or binary message, `s` seals it, `j` signs it as an envelope's claims and seals that, `k` switches
//! to the rekeyed stream, and `w` waits a second for each byte.

use std::collections::HashSet;
use std::sync::LazyLock;

use base64ct::{Base64UrlUnpadded, Encoding};
use limpet_wire::envelope::Signer;
use limpet_wire::event::Event;
use limpet_wire::jti::JtiRing;
use limpet_wire::kx::{KeyPair, SessionKeys};
use limpet_wire::link::{Entropy, Message, Outbox, Profile};
use limpet_wire::node::{self, Identity, NodeLink};
use limpet_wire::plane::{self, PlaneKeys, PlaneLink, Row};
use limpet_wire::secretstream::{HEADROOM, Sealer, TAILROOM};
use limpet_wire::time::Now;
use p256::ecdsa::signature::hazmat::PrehashSigner;
use p256::ecdsa::{Signature, SigningKey};
use sha2::{Digest, Sha256};

const START: Now = Now { boot_ms: 0, wall_ms: 1_000_000 };
const ENTROPY: Entropy = Entropy([1; 96]);

struct Keys {
    plane: PlaneKeys,
    signing: SigningKey,
    node: KeyPair,
    /// Both ends draw the same entropy, so this is the ephemeral of each.
    ephemeral: KeyPair,
    first: SessionKeys,
    rekeyed: SessionKeys,
}

static KEYS: LazyLock<Keys> = LazyLock::new(|| {
    let [ephemeral, node, link] = [1, 2, 3].map(|byte| KeyPair::from_secret([byte; 32]));
    let first = SessionKeys::for_node(&ephemeral, &link.public).unwrap();
    let rekeyed = first.rekey_node(&ephemeral, &node, &ephemeral.public).unwrap();
    let plane = PlaneKeys { signer: Signer::new(&[4; 32]).unwrap(), link };
    Keys { plane, signing: SigningKey::from_slice(&[4; 32]).unwrap(), node, ephemeral, first, rekeyed }
});

struct Discard;

impl Outbox for Discard {
    fn text(&mut self, _: &str) {}
    fn binary(&mut self, _: &[u8]) {}
    fn ping(&mut self) {}
}

fn envelope(claims: &[u8]) -> Vec<u8> {
    let encode = |bytes: &[u8]| Base64UrlUnpadded::encode(bytes, &mut vec![0; bytes.len() * 2 + 4]).unwrap().to_owned();
    let signed = format!("{}.{}", encode(br#"{"alg":"ES256"}"#), encode(claims));
    let signature: Signature = KEYS.signing.sign_prehash(&Sha256::digest(&signed)).unwrap();
    format!(r#"{{"jws":"{signed}.{}"}}"#, encode(&signature.to_bytes())).into()
}

/// Plays a script until `deliver` returns false. It is given each action, whether the rekeyed stream is in use, the
/// time, and the action's message if it has one.
fn play(
    script: &[u8],
    direction: fn(&SessionKeys) -> [u8; 32],
    mut deliver: impl FnMut(u8, bool, Now, Option<Message<'_>>) -> bool,
) {
    let (mut sealer, mut rekeyed, mut now) = (Sealer::new(&direction(&KEYS.first), [5; 24]), false, START);
    for (&action, rest) in script.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first).take(16) {
        let mut bytes = if action == b'j' { envelope(rest) } else { rest.to_vec() };
        let message = match action {
            b't' => Some(Message::Text(&mut bytes)),
            b'b' => Some(Message::Binary(&mut bytes)),
            b's' | b'j' => {
                bytes = [&[0; HEADROOM][..], &bytes, &[0; TAILROOM]].concat();
                let start = sealer.seal(&mut bytes).unwrap();
                Some(Message::Binary(&mut bytes[start..]))
            }
            b'k' => {
                (sealer, rekeyed) = (Sealer::new(&direction(&KEYS.rekeyed), [6; 24]), true);
                None
            }
            _ => {
                let waited = rest.len() as u64 * 1000;
                now = Now { boot_ms: now.boot_ms + waited, wall_ms: now.wall_ms + waited };
                None
            }
        };
        if !deliver(action, rekeyed, now, message) {
            return;
        }
    }
}

fn profile(choice: u8) -> Profile {
    if choice & 1 == 1 { Profile::Limpet1 } else { Profile::Plain }
}

pub fn node_seeds() -> Vec<Vec<u8>> {
    let key = KEYS.ephemeral.public;
    let signed = |seq: u8, command: &str| {
        let claims = r#""iss":"subshell-control","aud":["node:n"],"iat":1000,"exp":1030"#;
        format!("j{{{claims},\"jti\":\"{seq}\",\"seq\":{seq},\"link\":\"{key}\",\"cmd\":{command}}}\n")
    };
    let (ok, ping) = ("s{\"t\":\"ok\"}\n", signed(2, r#"{"type":"ping"}"#));
    let rekey = signed(1, &format!(r#"{{"type":"rekey","nodeEph":"{key}","planeEph":"{key}"}}"#));
    let forged = String::from_utf8(envelope(b"{}")).unwrap();
    [
        format!("0{ok}{ping}{ping}wait a while, then\ns{forged}\n{}", signed(3, r#"{"type":"new"}"#)),
        format!("1{ok}{rekey}k\ns\x05\x01\n{ping}wait\ns\x00\x01\x00\x02hi"),
        format!("2bignored\nt{{\"t\":\"register-ok\",\"controlEncryptPublicKey\":\"{key}\"}}"),
    ]
    .map(Vec::from)
    .into()
}

pub fn check_node(input: &[u8]) -> bool {
    let Some((&choice, script)) = input.split_first() else { return false };
    let (profile, pinned) = (profile(choice), choice & 2 == 0);
    let identity = Identity {
        node_id: "n",
        node_key: "k",
        profile,
        control: KEYS.plane.signer.public(),
        link_pair: Some(KEYS.node),
        plane_link_key: pinned.then_some(KEYS.plane.link.public),
    };
    let Ok(mut link) = NodeLink::open(identity, &ENTROPY, START, &mut Discard) else { return false };
    let (mut ring, mut ran, mut paired) = (Box::<JtiRing>::default(), HashSet::new(), false);
    play(script, SessionKeys::plane_to_node, |action, rekeyed, now, message| {
        let Some(message) = message else { return link.tick(now, &mut Discard).is_ok() };
        match link.receive(message, now, Some(&mut ring), &mut Discard) {
            Ok(node::Step::Command(verified)) => {
                assert_eq!((action, rekeyed), (b'j', profile == Profile::Limpet1), "an unsigned or unbound command");
                assert!(ran.insert(verified.jti.to_string()) || rekeyed, "a jti ran twice");
                assert!(rekeyed || verified.command.is_none_or(|command| !command.is_extension()));
            }
            Ok(node::Step::Stream(_)) => assert!(rekeyed),
            Ok(node::Step::Paired(_)) => {
                assert!(!pinned && profile == Profile::Plain);
                paired = true;
            }
            Ok(_) => {}
            Err(_) => return false,
        }
        true
    });
    paired || !ran.is_empty()
}

pub fn plane_seeds() -> Vec<Vec<u8>> {
    let (ephemeral, node) = (KEYS.ephemeral.public, KEYS.node.public);
    let binding = r#"{"nodeId":"n","nodeKey":"k","protocolVersion":14}"#;
    let handshake = format!("t{{\"t\":\"kx\",\"eph\":\"{ephemeral}\",\"pub\":\"{node}\"}}\ns{binding}\n");
    let facts = r#""protocolVersion":14,"os":"linux","arch":"x64","hostname":"h","dataDir":"/","capabilities":[]"#;
    let ready = format!("{{\"type\":\"ready\",\"agentVersion\":\"0.17.0\",{facts}}}\n");
    let (result, beat) = ("{\"type\":\"result\",\"ref\":\"r\",\"ok\":true}\n", r#"{"type":"heartbeat","ts":"t"}"#);
    [
        format!("0{handshake}s{ready}s{result}wait\ns{beat}"),
        format!("1{handshake}s{result}k\ns{ready}s\x04\x7f\nwait\ns\x02\x01"),
        format!("2t{ready}t{result}t{beat}"),
        format!("2t{{\"t\":\"register\",\"pub\":\"{node}\"}}"),
    ]
    .map(Vec::from)
    .into()
}

pub fn check_plane(input: &[u8]) -> bool {
    let Some((&choice, script)) = input.split_first() else { return false };
    let profile = profile(choice);
    let pin = (choice & 3 != 2).then_some(KEYS.node.public);
    let bearer_hash = plane::hash_bearer("k".into());
    let row = Row { node_id: "n", bearer_hash, pin, profile, heartbeat_s: None, hold_ms: plane::HOLD_MS };
    let (mut link, mut held, mut registered) = (PlaneLink::new(&KEYS.plane, row, ENTROPY, START), None, false);
    play(script, SessionKeys::node_to_plane, |action, rekeyed, now, message| {
        let Some(message) = message else { return link.tick(now).is_ok() };
        match link.receive(message, now, &mut Discard) {
            Ok(plane::Step::Nothing) => {}
            Ok(plane::Step::Register(_)) => {
                assert!(pin.is_none());
                registered = true;
            }
            Ok(plane::Step::Ready(_, hold)) => {
                assert_eq!(action == b't', pin.is_none(), "plaintext on a pinned row");
                assert!(rekeyed || profile == Profile::Plain, "an unproven node");
                assert!(hold.is_some() || pin.is_some(), "a downgrade went live");
                assert!(held.replace(hold.is_some()).is_none(), "the gates ran twice");
            }
            Ok(plane::Step::Event(event)) => assert!(!held.unwrap() || matches!(event, Event::Result { .. })),
            Ok(plane::Step::Stream(_)) => assert!(rekeyed && held == Some(false)),
            Err(_) => return false,
        }
        true
    });
    registered || held.is_some()
}
