//! The published vectors for leased SSH's encodings and signatures.

use base64ct::{Base64UrlUnpadded, Encoding};
use ed25519_dalek::Signer;
use limpet_wire::ssh::cbor::{self, Field, Raw, Writer};
use limpet_wire::ssh::envelope::{self, Domain, Envelope, Signature};
use limpet_wire::ssh::{Chain, Error, Id, Label, Realm, Reference, References, SigningKey, Trust, native};

fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

fn written(write: impl Fn(&mut Writer)) -> Vec<u8> {
    let mut buffer = vec![0; 300_000];
    let mut writer = Writer::new(&mut buffer);
    write(&mut writer);
    writer.finish().unwrap().to_vec()
}

fn write_scope(w: &mut Writer) {
    w.array(4);
    [0x10, 0x11, 0x12].iter().for_each(|&byte| Id([byte; 32]).write(w));
    0.write(w);
}

fn vote() -> Vec<u8> {
    written(|w| {
        w.array(6);
        [11, 1].iter().for_each(|n| n.write(w));
        write_scope(w);
        [1, 0].iter().for_each(|n| n.write(w));
        Id([0x13; 32]).write(w);
    })
}

#[test]
fn valid_encodings() {
    let numbers = [(0, "00"), (23, "17"), (24, "1818"), (255, "18ff"), (256, "190100"), (65536, "1a00010000")];
    for (number, text) in numbers.into_iter().chain([(u64::MAX, "1bffffffffffffffff")]) {
        assert_eq!(hex::encode(written(|w| number.write(w))), text);
        assert_eq!(u64::decode(&hex::decode(text).unwrap()), Ok(number));
    }
    assert_eq!(<&[u8]>::decode(&[0x40]), Ok(&[][..]));
    assert_eq!(<&str>::decode(&[0x61, 0x41]), Ok("A"));
    let array = written(|w| {
        w.array(3);
        1.write(w);
        false.write(w);
        None::<u64>.write(w);
    });
    assert_eq!(hex::encode(&array), "8301f4f6");
    assert_eq!(cbor::validate(&array), Ok(()));
}

#[test]
fn invalid_encodings() {
    let invalid =
        ["1801", "5800", "9fff", "a0", "c000", "f90000", "20", "f7", "61ff", "0000", "8200", "1b00", "991001"];
    for text in invalid.into_iter().chain([""]) {
        assert_eq!(cbor::validate(&hex::decode(text).unwrap()), Err(Error::Malformed), "{text}");
    }
}

#[test]
fn limits_are_exact() {
    let nested = |depth| [vec![0x81u8; depth], vec![0]].concat();
    let text = |length| written(|w| "x".repeat(length).as_str().write(w));
    let array = |items| [written(|w| w.array(items as u64)), vec![0; items]].concat();
    let record = |length: usize| written(|w| vec![0; length - 5].as_slice().write(w));
    let cases = [(&nested as &dyn Fn(usize) -> Vec<u8>, 16), (&text, 1024), (&array, 4096), (&record, 262_144)];
    for (make, limit) in cases {
        assert_eq!(cbor::validate(&make(limit)), Ok(()), "{limit}");
        assert_eq!(cbor::validate(&make(limit + 1)), Err(Error::Malformed), "{limit}");
    }
    assert_eq!(Id([1; 32]).encode(&mut [0; 33]), Err(Error::TooLarge));
}

#[test]
fn ids_references_and_labels() {
    assert!(Id::decode(&written(|w| Id([0; 32]).write(w))).is_err());
    assert_eq!(format!(" {}\r\n", "AB".repeat(32)).parse(), Ok(Id([0xab; 32])));
    for bad in ["ab".repeat(31), "ab".repeat(33), "xy".repeat(32), "00".repeat(32), "é".repeat(32)] {
        assert_eq!(bad.parse::<Id>(), Err(Error::NotAnId));
    }
    let list = |ids: &[u8]| {
        let bytes = written(|w| {
            w.array(ids.len() as u64);
            ids.iter()
                .for_each(|&id| Reference { kind: 1, id: Id([id; 32]), generation: 1, digest: Id([1; 32]) }.write(w));
        });
        References::decode(&bytes).is_ok()
    };
    assert!(list(&[1, 2]) && !list(&[2, 1]) && !list(&[1, 1]));
    assert!(list(&Vec::from_iter(1..=64)) && !list(&Vec::from_iter(1..=65)));
    assert!(Label("réparer ✓").is_valid() && Label(&"x".repeat(128)).is_valid());
    for bad in ["", "a\n", "\x1b[2J", "\u{85}", "\u{202e}", "\u{2066}", &"x".repeat(129)] {
        assert!(!Label(bad).is_valid(), "{bad:?}");
    }
}

#[test]
fn digests_and_signatures() {
    assert_eq!(Id::of(&key(5)).to_string(), "6e7a1cdd29b0b78fd13af4c5598feff4ef2a97166e3ca6f2e4fbfccd80505bf1");
    assert_eq!(vote().len(), 143);
    assert_eq!(Id::digest(&vote()).to_string(), "53054ff7b755ff96509c1fab4eea3b928eec48bd59d592bd95fdb72bfa0402b6");
    assert_eq!(
        hex::encode(envelope::sign(Domain::Record, &vote(), &key(5)).unwrap()),
        "709abffb4b43708dc9d08a16b51b67515ad6a7cb75f8a3fd316e4b3ef300950b\
         630bf5d5c870fa2f8ef1aaf536f103399ac1e91065ac3b66524f0a67865a5706"
    );
    let result = written(|w| {
        let ids = |w: &mut Writer, bytes: &[u8]| bytes.iter().for_each(|&byte| Id([byte; 32]).write(w));
        let numbers = |w: &mut Writer, numbers: &[u64]| numbers.iter().for_each(|n| n.write(w));
        w.array(23);
        numbers(w, &[23, 1]);
        write_scope(w);
        3.write(w);
        ids(w, &[0x1e, 0x1f, 0x20, 0x21]);
        [5, 2].iter().for_each(|&seed| Id::of(&key(seed)).write(w));
        "ReadPage".write(w);
        ids(w, &[0x22]);
        numbers(w, &[2, 1, 2048]);
        ids(w, &[0x23, 0x24]);
        numbers(w, &[2, 1_791_570_000_000, 1_791_570_005_000]);
        ids(w, &[0x25, 0x26, 0x27]);
    });
    assert_eq!((result.len(), cbor::validate(&result)), (549, Ok(())));
    assert_eq!(Id::digest(&result).to_string(), "6510c22c627a61213f243e7784a719fd3c7d2581fe02f98db7926dc7b464e9ec");
}

#[test]
fn certificates() {
    let voters = [5, 2, 1, 4].map(|seed| Id::of(&key(seed)));
    let check = |seeds: &[u8], payload: &[u8], sign: &dyn Fn(&SigningKey) -> [u8; 64]| {
        let bytes: Vec<_> = seeds.iter().map(|&seed| (Id::of(&key(seed)), sign(&key(seed)))).collect();
        let signatures = bytes.iter().map(|(key, bytes)| Signature { key: *key, bytes }).collect();
        let envelope = Envelope { payload, signatures };
        Envelope::open_quorum(Domain::Record, &written(|w| envelope.write(w)), &voters).map(drop)
    };
    let honest = |key: &SigningKey| envelope::sign(Domain::Record, &vote(), key).unwrap();
    assert_eq!(check(&[5, 2, 1], &vote(), &honest), Ok(()));
    assert_eq!(check(&[5, 2, 1, 4], &vote(), &honest), Ok(()));
    assert_eq!(check(&[5, 2], &vote(), &honest), Err(Error::NoQuorum));
    assert_eq!(check(&[5, 2, 2], &vote(), &honest), Err(Error::Malformed));
    assert_eq!(check(&[2, 5, 1], &vote(), &honest), Err(Error::Malformed));
    assert_eq!(check(&[5, 2, 1, 3], &vote(), &honest), Err(Error::NoQuorum));
    assert_eq!(check(&[5, 2, 1], &vote()[1..], &honest), Err(Error::BadSignature));
    assert_eq!(check(&[5, 2, 1], &vote(), &|key| key.sign(&vote()).to_bytes()), Err(Error::BadSignature));
    let read = |key: &SigningKey| envelope::sign(Domain::Read, &vote(), key).unwrap();
    assert_eq!(check(&[5, 2, 1], &vote(), &read), Err(Error::BadSignature));
    let last_bad = |signer: &SigningKey| if *signer == key(4) { read(signer) } else { honest(signer) };
    assert_eq!(check(&[5, 2, 1, 4], &vote(), &last_bad), Err(Error::BadSignature));
}

#[test]
fn a_weak_key_signs_nothing() {
    // With the identity as both key and R, and s = 0, the verification equation holds for every message.
    let mut signature = [0; 64];
    signature[0] = 1;
    let identity = Id(signature[..32].try_into().unwrap());
    let envelope =
        Envelope { payload: &[0], signatures: [Signature { key: identity, bytes: &signature }].into_iter().collect() };
    assert_eq!(Envelope::open(Domain::Record, &written(|w| envelope.write(w))), Err(Error::BadSignature));
    assert!(!identity.is_key());
}

/// `ssh-keygen -Y check-novalidate` accepts this object. The end-to-end tests make theirs with `ssh-keygen -Y sign`.
#[test]
fn proof_of_possession() {
    let (network, member, native_key) = (Id([0x11; 32]), Id([0x22; 32]), Id::of(&key(7)));
    let signature = "2e4276830305deeca463af40eff99f9b80c4094171f9574dadc0c8d3cda63e85\
                     766f5355af0a93d2ad0e7b4906b944cd62e236979f24b9192f4be4d70439c00c";
    let string = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let typed = |bytes: &[u8]| string(&[string(b"ssh-ed25519"), string(bytes)].concat());
    let binding = [string(b"HyperNetSshKey1"), string(b""), string(b"sha512")].concat();
    let object =
        [b"SSHSIG\0\0\0\x01".to_vec(), typed(&native_key.0), binding, typed(&hex::decode(signature).unwrap())].concat();
    let text = |object: &[u8]| Base64UrlUnpadded::encode(object, &mut [0; 400]).unwrap().to_owned();
    let accepts = |text: &str| native::verify_proof(text, &network, &member, &native_key).is_some();
    assert_eq!((object.len(), text(&object).len()), (185, 247));
    assert!(accepts(&text(&object)));
    assert!(!accepts(&(text(&object) + "=")) && !accepts(&text(&[&object[..], &[0]].concat())));
    for index in 0..object.len() {
        let mut altered = object.clone();
        altered[index] ^= 1;
        assert!(!accepts(&text(&altered)) && !accepts(&text(&object[..index])), "byte {index}");
    }
    assert!(native::verify_proof(&text(&object), &member, &network, &native_key).is_none());
}

#[test]
fn only_a_root_starts_an_epoch() {
    let first = Trust {
        realm: Realm { network: Id([1; 32]), incarnation: Id([2; 32]) },
        epoch: 0,
        predecessor: None,
        voters: [5, 2, 1, 4].map(|seed| Id::of(&key(seed))).into_iter().collect(),
        roots: [Id::of(&key(9))].into_iter().collect(),
        genesis: Id([3; 32]),
    };
    let roots = [Id::of(&key(8))].into_iter().collect();
    let second = Trust { epoch: 1, predecessor: Some(first.fingerprint()), roots, ..first.clone() };
    let link = |trust: &Trust, seed| {
        envelope::seal(Domain::Record, &written(|w| trust.write(w)), &key(seed), &mut [0; 2000]).unwrap().to_vec()
    };
    let follow = |next: &Trust, seed, pin: &Trust| {
        Chain(&[link(&first, 9), link(next, seed)].concat()).follow(&pin.fingerprint())
    };
    assert_eq!(follow(&second, 9, &first), Ok(second.clone()));
    assert_eq!(follow(&second, 9, &second), Ok(second.clone()));
    assert_eq!(follow(&second, 8, &first), Err(Error::ForeignNetwork));
    assert_eq!(follow(&Trust { epoch: 2, ..second.clone() }, 9, &first), Err(Error::ForeignNetwork));
    assert_eq!(
        follow(&Trust { predecessor: Some(Id([4; 32])), ..second.clone() }, 9, &first),
        Err(Error::ForeignNetwork)
    );
    assert_eq!(Chain(&link(&first, 9)).follow(&second.fingerprint()), Err(Error::ForeignNetwork));
}

#[test]
fn whatever_decodes_has_one_encoding() {
    fn rewrite(item: &[u8], w: &mut Writer) {
        match item[0] >> 5 {
            0 => u64::decode(item).unwrap().write(w),
            2 => <&[u8]>::decode(item).unwrap().write(w),
            3 => <&str>::decode(item).unwrap().write(w),
            4 => {
                w.array(Raw(item).items().count() as u64);
                Raw(item).items().for_each(|inner| rewrite(inner, w));
            }
            _ => Option::<bool>::decode(item).unwrap().write(w),
        }
    }
    let (mut random, vote, mut accepted) = (fastrand::Rng::with_seed(7), vote(), 0);
    for _ in 0..5000 {
        let mut bytes = vote.clone();
        for _ in 0..random.usize(1..4) {
            let index = random.usize(..bytes.len());
            if random.bool() { bytes[index] = random.u8(..) } else { bytes.insert(index, random.u8(..)) }
        }
        if cbor::validate(&bytes).is_ok() {
            accepted += 1;
            assert_eq!(written(|w| rewrite(&bytes, w)), bytes);
        }
    }
    assert!((100..4900).contains(&accepted), "{accepted}");
}
