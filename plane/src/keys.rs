//! The plane's own keys, made on first use and never replaced: every board has pinned them.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use base64ct::{Base64UrlUnpadded, Encoding};
use limpet_link::tls::rustls::pki_types::pem::PemObject;
use limpet_link::tls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use limpet_link::tls::rustls::server::ParsedCertificate;
use limpet_link::tls::rustls::sign::CertifiedKey;
use limpet_link::{files, random};
use limpet_wire::enroll::Fingerprint;
use limpet_wire::envelope::Signer;
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::Uuid;
use limpet_wire::plane::PlaneKeys;
use serde::{Deserialize, Serialize};

pub const FILE: &str = "keys.json";
const FORMAT: u32 = 1;

pub struct Keys {
    pub wire: PlaneKeys,
    pub certificate: Arc<CertifiedKey>,
    pub fingerprint: Fingerprint,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: u32,
    signing_key: String,
    link_key: String,
    tls_key: String,
    tls_certificate: String,
}

impl Keys {
    /// Keys are made only when `fresh`: a store without its keys is a loss to be reported, not papered over.
    pub fn open(data_dir: &Path, fresh: bool) -> Result<Self> {
        let path = data_dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && fresh => {
                let bytes = serde_json::to_vec_pretty(&Stored::generate()?)?;
                files::write_private(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
                Ok(bytes)
            }
            read => read,
        };
        bytes.map_err(Into::into).and_then(|bytes| Self::parse(&bytes)).map_err(|cause| {
            let remedy = "restore it from a backup, since new keys would strand every enrolled board";
            anyhow!("cannot read the plane's keys in {} ({cause}); {remedy}", path.display())
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        // serde's own message could quote a key.
        let stored: Stored =
            serde_json::from_slice(bytes).map_err(|error| anyhow!("damaged at line {}", error.line()))?;
        ensure!(stored.version == FORMAT, "format {} needs a newer limpet", stored.version);
        let signer = Key::parse(&stored.signing_key).and_then(|key| Signer::new(&key.0)).context("bad signingKey")?;
        let link = KeyPair::from_secret(Key::parse(&stored.link_key).context("bad linkKey")?.0);
        let certificate = certified(stored.tls_certificate.as_bytes(), stored.tls_key.as_bytes())?;
        let public = ParsedCertificate::try_from(certificate.end_entity_cert()?)?.subject_public_key_info();
        let fingerprint = Fingerprint::new(&public, &signer.public(), &link.public);
        Ok(Self { wire: PlaneKeys { signer, link }, certificate, fingerprint })
    }
}

impl Stored {
    fn generate() -> Result<Self> {
        let signing_key = std::iter::repeat_with(random).find(|secret| Signer::new(secret).is_some());
        let tls_key = rcgen::KeyPair::generate()?;
        let mut names = rcgen::CertificateParams::new(["limpet".to_owned()])?;
        names.distinguished_name.push(rcgen::DnType::CommonName, "Limpet plane");
        Ok(Self {
            version: FORMAT,
            signing_key: Key(signing_key.context("no signing key")?).to_string(),
            link_key: Key(random()).to_string(),
            tls_certificate: names.self_signed(&tls_key)?.pem(),
            tls_key: tls_key.serialize_pem(),
        })
    }
}

/// A certificate chain and its key, both in PEM.
pub fn certified(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().context("bad certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("no private key in PEM form")?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &limpet_link::tls::provider())?))
}

/// `prefix` and 24 random bytes.
pub fn new_secret(prefix: &str) -> String {
    format!("{prefix}{}", Base64UrlUnpadded::encode_string(&random::<24>()))
}

/// What the store keeps in place of a secret.
pub fn hash_secret(secret: &str) -> String {
    limpet_wire::plane::hash_bearer(secret.into()).to_string()
}

pub fn new_id() -> String {
    Uuid(random()).to_string()
}
