//! The link's cryptography against the system's libsodium, which a Python child process calls for us.
#![cfg(target_arch = "x86_64")]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use fastrand::Rng;
use limpet_wire::kx::{Key, KeyPair, SessionKeys};
use limpet_wire::secretstream::{HEADER, HEADROOM, OVERHEAD, Opener, Sealer, TAILROOM};

/// Each line calls one function. Arguments are `state`, `null`, `=HEX` (bytes), `?N` (N bytes of output) or a number.
/// The answer is the return value, then each output in hex.
const BRIDGE: &str = r#"
import ctypes, sys
sodium = ctypes.CDLL("libsodium.so.23")
assert sodium.sodium_init() >= 0
named = {"state": ctypes.create_string_buffer(64), "null": None}
for line in sys.stdin:
    name, *words = line.split()
    outputs = {at: ctypes.create_string_buffer(int(w[1:])) for at, w in enumerate(words) if w[0] == "?"}
    def argument(at, word):
        if at in outputs: return outputs[at]
        if word in named: return named[word]
        return bytes.fromhex(word[1:]) if word[0] == "=" else ctypes.c_ulonglong(int(word))
    status = getattr(sodium, name)(*(argument(*pair) for pair in enumerate(words)))
    print(status, *(output.raw.hex() for output in outputs.values()), sep=",", flush=True)
"#;
const STREAM: &str = "crypto_secretstream_xchacha20poly1305";

struct Sodium {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Sodium {
    fn start() -> Self {
        let mut python = Command::new("python3");
        let mut child = python.args(["-c", BRIDGE]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// The outputs, or `None` when libsodium refuses.
    fn call<const N: usize>(&mut self, line: String) -> Option<[Vec<u8>; N]> {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        let mut answer = String::new();
        assert!(self.answers.read_line(&mut answer).unwrap() > 0, "this test needs python3 and libsodium23");
        let mut parts = answer.trim_end().split(',');
        (parts.next() == Some("0")).then(|| std::array::from_fn(|_| hex::decode(parts.next().unwrap()).unwrap()))
    }

    /// The receiving key, then the sending key, as `role` computes them.
    fn session(&mut self, role: &str, own: &KeyPair, peer: &Key) -> Option<[Vec<u8>; 2]> {
        let [public, secret, peer] = [own.public, own.secret, *peer].map(|key| hex::encode(key.0));
        self.call(format!("crypto_kx_{role}_session_keys ?32 ?32 ={public} ={secret} ={peer}"))
    }

    fn start_pushing(&mut self, key: &[u8; 32]) -> Vec<u8> {
        let [header] = self.call(format!("{STREAM}_init_push state ?{HEADER} ={}", hex::encode(key))).unwrap();
        header
    }

    fn push(&mut self, text: &[u8], tag: u8) -> Vec<u8> {
        let (length, text) = (text.len(), hex::encode(text));
        let line = format!("{STREAM}_push state ?{} null ={text} {length} null 0 {tag}", length + OVERHEAD);
        let [sealed] = self.call(line).unwrap();
        sealed
    }
}

impl Drop for Sodium {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _status = self.child.wait();
    }
}

fn random<const N: usize>(rng: &mut Rng) -> [u8; N] {
    std::array::from_fn(|_| rng.u8(..))
}

fn texts(rng: &mut Rng) -> impl Iterator<Item = Vec<u8>> {
    (0..=600).chain([4095, 4096, 4097, 65_537]).map(|length| (0..length).map(|_| rng.u8(..)).collect())
}

#[test]
fn both_roles_derive_libsodiums_keys() {
    let (mut sodium, mut rng) = (Sodium::start(), Rng::with_seed(1));
    for _ in 0..32 {
        let [node, plane] = [(); 2].map(|()| KeyPair::from_secret(random(&mut rng)));
        let public = sodium.call(format!("crypto_scalarmult_base ?32 ={}", hex::encode(node.secret.0)));
        assert_eq!(public.unwrap(), [node.public.0]);
        let ours = SessionKeys::for_node(&node, &plane.public).unwrap();
        assert_eq!(
            sodium.session("client", &node, &plane.public).unwrap(),
            [ours.plane_to_node(), ours.node_to_plane()]
        );
        // Any 32 bytes are a public key, with the top bit set or not.
        let stranger = Key(random(&mut rng));
        let ours = SessionKeys::for_plane(&plane, &stranger).unwrap();
        assert_eq!(sodium.session("server", &plane, &stranger).unwrap(), [ours.node_to_plane(), ours.plane_to_node()]);
    }
}

#[test]
fn low_order_points_are_refused_by_both() {
    let (mut sodium, own) = (Sodium::start(), KeyPair::from_secret([7; 32]));
    let keys = SessionKeys::for_node(&own, &own.public).unwrap();
    for point in [
        "0000000000000000000000000000000000000000000000000000000000000000",
        "0100000000000000000000000000000000000000000000000000000000000000",
        "e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
        "5f9c95bca3508c24b1d0b1559c83ef5b04445cc4581c8e86d8224eddd09f1157",
        "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff",
    ] {
        let weak = Key(hex::decode(point).unwrap().try_into().unwrap());
        assert!(sodium.session("server", &own, &weak).is_none());
        assert!(SessionKeys::for_plane(&own, &weak).is_none() && SessionKeys::for_node(&own, &weak).is_none());
        assert!(keys.rekey_node(&own, &own, &weak).is_none() && keys.rekey_plane(&own, &own.public, &weak).is_none());
    }
}

#[test]
fn libsodium_opens_every_length_that_we_seal() {
    let (mut sodium, mut rng) = (Sodium::start(), Rng::with_seed(2));
    let key = random(&mut rng);
    let mut sealer = Sealer::new(&key, random(&mut rng));
    for (index, text) in texts(&mut rng).enumerate() {
        let mut buffer = [&[0; HEADROOM][..], &text, &[0; TAILROOM]].concat();
        let start = sealer.seal(&mut buffer).unwrap();
        let (header, sealed) = buffer[start..].split_at(if index == 0 { HEADER } else { 0 });
        if index == 0 {
            sodium
                .call::<0>(format!("{STREAM}_init_pull state ={} ={}", hex::encode(header), hex::encode(key)))
                .unwrap();
        }
        let line =
            format!("{STREAM}_pull state ?{} null ?1 ={} {} null 0", text.len(), hex::encode(sealed), sealed.len());
        assert_eq!(sodium.call(line), Some([text, vec![0]]));
    }
}

#[test]
fn we_open_every_length_and_tag_that_libsodium_seals() {
    let (mut sodium, mut rng) = (Sodium::start(), Rng::with_seed(3));
    let key = random(&mut rng);
    let (mut opener, mut message) = (Opener::new(&key), sodium.start_pushing(&key));
    for (text, tag) in texts(&mut rng).zip([0, 0, 1, 0, 2, 0, 3].into_iter().cycle()) {
        message.extend(sodium.push(&text, tag));
        assert_eq!(opener.open(&mut message).as_deref(), Some(&text[..]));
        message.clear();
    }
}

#[test]
fn no_changed_or_shortened_message_opens() {
    let (mut sodium, key) = (Sodium::start(), [9; 32]);
    let message = [sodium.start_pushing(&key), sodium.push(b"a message of 21 bytes", 0)].concat();
    assert!(Opener::new(&key).open(&mut message.clone()).is_some());
    for bit in 0..message.len() * 8 {
        let mut changed = message.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        assert!(Opener::new(&key).open(&mut changed).is_none(), "bit {bit}");
        assert!(Opener::new(&key).open(&mut message[..bit / 8].to_vec()).is_none());
    }
}
