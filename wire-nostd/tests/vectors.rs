//! Holds `crypto_kx` and secretstream to bytes that libsodium produced.

use limpet_wire::kx::{Key, KeyPair, SessionKeys};
use limpet_wire::secretstream::{HEADER, HEADROOM, Opener, Sealer, TAILROOM};

const EPHEMERAL_SECRET: &str = "cb2f5160fc1f7e05a55ef49d340b48da2e5a78099d53393351cd579dd42503d6";
const EPHEMERAL_PUBLIC: &str = "0e0216223f147143d32615a91189c288c1728cba3cc5f9f621b1026e03d83129";
const PLANE_SECRET: &str = "277d1c932cf8350251109639a74a3a0607afefa14eaf5739b472543649aec7bb";
const PLANE_PUBLIC: &str = "zANM_NZD59QZ_FNZQ_WvlCJNpjhsrl6I2vNBZ-nYTQo";
const PLANE_TO_NODE: &str = "749519c68059bce69f7cfcc7b387a3de1a1e8237d110991323bf62870115731a";
const NODE_TO_PLANE: &str = "62c8f4fa81800abd0577d99918d129b65deb789af8c8351f391feb0cbf238604";

/// The start of a stream under `PLANE_TO_NODE`, whose header is the bytes 0 to 23.
const STREAM: [(&str, &str); 2] = [
    (r#"{"t":"ok"}"#, "606ae32ca58731e5fc2c3524e925f1d747468b7a3c961ce4e3f59a"),
    ("second", "3e00c9404ded62dc62a59699624aac11dab696664fca9c"),
];

fn bytes(text: &str) -> [u8; 32] {
    hex::decode(text).unwrap().try_into().unwrap()
}

fn header() -> [u8; HEADER] {
    std::array::from_fn(|at| at as u8)
}

fn messages() -> [Vec<u8>; 2] {
    let [first, second] = STREAM.map(|(_, sealed)| hex::decode(sealed).unwrap());
    [[&header()[..], &first].concat(), second]
}

fn opener() -> Opener {
    Opener::new(&bytes(PLANE_TO_NODE))
}

#[test]
fn public_keys_match() {
    assert_eq!(KeyPair::from_secret(bytes(EPHEMERAL_SECRET)).public.0, bytes(EPHEMERAL_PUBLIC));
    assert_eq!(KeyPair::from_secret(bytes(PLANE_SECRET)).public.to_string(), PLANE_PUBLIC);
}

#[test]
fn both_ends_derive_the_same_session_keys() {
    let node =
        SessionKeys::for_node(&KeyPair::from_secret(bytes(EPHEMERAL_SECRET)), &Key::parse(PLANE_PUBLIC).unwrap());
    let plane = SessionKeys::for_plane(&KeyPair::from_secret(bytes(PLANE_SECRET)), &Key(bytes(EPHEMERAL_PUBLIC)));
    for keys in [node.unwrap(), plane.unwrap()] {
        assert_eq!(keys.plane_to_node(), bytes(PLANE_TO_NODE));
        assert_eq!(keys.node_to_plane(), bytes(NODE_TO_PLANE));
    }
}

#[test]
fn low_order_points_are_refused_in_every_exchange() {
    let (ours, sound) = (KeyPair::from_secret(bytes(PLANE_SECRET)), Key(bytes(EPHEMERAL_PUBLIC)));
    let first = SessionKeys::for_plane(&ours, &sound).unwrap();
    for point in [
        "0000000000000000000000000000000000000000000000000000000000000000",
        "0100000000000000000000000000000000000000000000000000000000000000",
        "e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
        "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
    ] {
        let weak = Key(bytes(point));
        assert!(SessionKeys::for_node(&ours, &weak).is_none());
        assert!(SessionKeys::for_plane(&ours, &weak).is_none());
        assert!(first.rekey_node(&ours, &ours, &weak).is_none());
        assert!(first.rekey_plane(&ours, &weak, &sound).is_none());
        assert!(first.rekey_plane(&ours, &sound, &weak).is_none());
    }
}

#[test]
fn sealing_gives_libsodiums_bytes() {
    let mut sealer = Sealer::new(&bytes(PLANE_TO_NODE), header());
    for ((plaintext, _), expected) in STREAM.iter().zip(messages()) {
        let mut buffer = [&[0; HEADROOM][..], plaintext.as_bytes(), &[0; TAILROOM]].concat();
        let start = sealer.seal(&mut buffer).unwrap();
        assert_eq!(buffer[start..], expected);
    }
}

#[test]
fn libsodiums_bytes_open() {
    let mut opener = opener();
    for ((plaintext, _), mut message) in STREAM.iter().zip(messages()) {
        assert_eq!(opener.open(&mut message).unwrap(), plaintext.as_bytes());
    }
}

#[test]
fn no_flipped_bit_and_no_truncation_opens() {
    let [first, _] = messages();
    for bit in 0..first.len() * 8 {
        let mut damaged = first.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(opener().open(&mut damaged).is_none(), "bit {bit}");
    }
    for length in 0..first.len() {
        assert!(opener().open(&mut first.clone()[..length]).is_none(), "length {length}");
    }
}

#[test]
fn messages_open_only_once_and_in_order() {
    let [first, second] = messages();
    assert!(opener().open(&mut [&header()[..], &second].concat()).is_none());
    let mut opener = opener();
    assert!(opener.open(&mut first.clone()).is_some());
    assert!(opener.open(&mut second.clone()).is_some());
    assert!(opener.open(&mut second.clone()).is_none());
}
