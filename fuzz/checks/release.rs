//! Release manifests, minisign's files, and the stamp in an agent's binary.

use std::sync::LazyLock;

use base64ct::{Base64, Encoding};
use limpet_wire::json;
use limpet_wire::release::{self, Manifest, PublisherKey, PublisherSecret, Stamp};

const MANIFEST: &str = concat!(
    r#"{"component":"cli-node","version":"0.18.0","nodeProtocol":14,"minNodeVersion":"0.17.0","commit":"c","#,
    r#""assets":{"limpet-agent-mips":"aa"}}"#
);

static PUBLISHER: LazyLock<(PublisherSecret, String)> = LazyLock::new(|| {
    let (secret, mut signature) = (PublisherSecret::new([1; 8], &[2; 32]), String::new());
    secret.sign(MANIFEST.as_bytes(), "a comment", &mut signature).unwrap();
    (secret, signature)
});

pub fn seeds() -> Vec<Vec<u8>> {
    let (secret, signature) = &*PUBLISHER;
    let wrapped = Base64::encode(signature.as_bytes(), &mut [0; 1024]).unwrap().to_owned();
    let stamped = "\x7fELF limpet-agent-stamp/1 0.17.0 mips-unknown-linux-musl\n";
    [MANIFEST, signature, &wrapped, &secret.to_string(), &secret.public().to_string(), stamped].map(Vec::from).into()
}

pub fn check(input: &[u8]) -> bool {
    let stamp =
        Stamp::find(input).inspect(|stamp| assert!(!format!("{}{}", stamp.version, stamp.target).contains('/')));
    let Ok(text) = str::from_utf8(input) else { return stamp.is_some() };
    let (publisher, signature) = (PUBLISHER.0.public(), &PUBLISHER.1);

    let key = PublisherKey::parse(text).inspect(|key| assert_eq!(PublisherKey::parse(&key.to_string()), Some(*key)));
    let secret = PublisherSecret::parse(text).inspect(|secret| assert_eq!(secret.public().to_string().len(), 56));
    let signs = Manifest::verified(MANIFEST, text, &publisher).is_some();
    if signs {
        let mut unwrapped = [0; release::MAX_SIGNATURE];
        let file = String::from_utf8_lossy(Base64::decode(text.trim(), &mut unwrapped).unwrap_or(input)).into_owned();
        assert!(signature.lines().skip(1).all(|line| file.contains(line)), "a second signature: {file}");
    }
    let manifest = json::parse::<Manifest<'_>>(text).inspect(|manifest| {
        assert_eq!(Manifest::verified(text, signature, &publisher).is_some(), text == MANIFEST);
        let running = Stamp { version: "0.17.0", target: "mips" };
        assert!(manifest.agents().all(|(_, digest)| manifest.admits(running, "0.17.0", digest).is_err()));
    });
    stamp.is_some() || key.is_some() || secret.is_some() || signs || manifest.is_some()
}
