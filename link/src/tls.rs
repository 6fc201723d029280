//! TLS for a client that has a pin or a CA bundle, but perhaps no clock.

use std::sync::Arc;
use std::time::Duration;

pub use futures_rustls::rustls;
use limpet_wire::enroll::Fingerprint;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::crypto::{CryptoProvider, GetRandomFailed, KeyProvider, SecureRandom, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::ring as algorithm;

/// The ALPN name by which a pinned client asks for the plane's own certificate.
pub const PINNED_ALPN: &[u8] = b"limpet-pinned/1";

const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt"];

/// The start of 2027: the build time when the build names none.
const SOURCE_AGE_S: u64 = 1_798_761_600;

#[expect(deprecated, reason = "the post-quantum provider does not fit a router")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Without a `pin`, the system's authorities decide. Without `trust_clock`, they judge as of the later of the build
/// time and the chain's newest `notBefore`.
pub(crate) fn client_config(pin: Option<Fingerprint>, trust_clock: bool) -> Result<ClientConfig, Error> {
    let mut provider = CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_CHACHA20_POLY1305_SHA256, cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519, kx_group::SECP256R1],
        signature_verification_algorithms: SIGNATURES,
        secure_random: &ClientOnly,
        key_provider: &ClientOnly,
    };
    if has_aes_instructions() {
        provider.cipher_suites.reverse();
    }
    let built = option_env!("SOURCE_DATE_EPOCH").and_then(|time| time.parse().ok()).unwrap_or(SOURCE_AGE_S);
    let time = FixedTime(if trust_clock { crate::now().wall_ms / 1000 } else { built });
    let verifier = Verifier { pin, trust_clock, algorithms: provider.signature_verification_algorithms };
    let mut config = ClientConfig::builder_with_details(Arc::new(provider), Arc::new(time))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = pin.map(|_| PINNED_ALPN.to_vec()).into_iter().chain([b"http/1.1".to_vec()]).collect();
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

/// What public authorities and the plane sign with. rustls's own list adds Ed25519, for 45 KB of a MIPS agent.
static SIGNATURES: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[
        algorithm::ECDSA_P256_SHA256,
        algorithm::ECDSA_P256_SHA384,
        algorithm::ECDSA_P384_SHA256,
        algorithm::ECDSA_P384_SHA384,
        algorithm::RSA_PKCS1_2048_8192_SHA256,
        algorithm::RSA_PKCS1_2048_8192_SHA384,
        algorithm::RSA_PKCS1_2048_8192_SHA512,
        algorithm::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
        algorithm::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
        algorithm::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
    ],
    mapping: &[
        (SignatureScheme::ECDSA_NISTP256_SHA256, &[algorithm::ECDSA_P256_SHA256]),
        (SignatureScheme::ECDSA_NISTP384_SHA384, &[algorithm::ECDSA_P384_SHA384]),
        (SignatureScheme::RSA_PSS_SHA256, &[algorithm::RSA_PSS_2048_8192_SHA256_LEGACY_KEY]),
        (SignatureScheme::RSA_PSS_SHA384, &[algorithm::RSA_PSS_2048_8192_SHA384_LEGACY_KEY]),
        (SignatureScheme::RSA_PSS_SHA512, &[algorithm::RSA_PSS_2048_8192_SHA512_LEGACY_KEY]),
        (SignatureScheme::RSA_PKCS1_SHA256, &[algorithm::RSA_PKCS1_2048_8192_SHA256]),
        (SignatureScheme::RSA_PKCS1_SHA384, &[algorithm::RSA_PKCS1_2048_8192_SHA384]),
        (SignatureScheme::RSA_PKCS1_SHA512, &[algorithm::RSA_PKCS1_2048_8192_SHA512]),
    ],
};

/// Keeps rustls's key loading and signing out of a program that has no certificate of its own.
#[derive(Debug)]
struct ClientOnly;

impl SecureRandom for ClientOnly {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), bytes).map_err(|_| GetRandomFailed)
    }
}

impl KeyProvider for ClientOnly {
    fn load_private_key(&self, _: PrivateKeyDer<'static>) -> Result<Arc<dyn rustls::sign::SigningKey>, Error> {
        Err(Error::General("a client has no key".into()))
    }
}

fn has_aes_instructions() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => { std::arch::is_x86_feature_detected!("aes") }
        target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
        _ => { false }
    }
}

#[derive(Debug)]
struct FixedTime(u64);

impl TimeProvider for FixedTime {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Duration::from_secs(self.0)))
    }
}

struct Verifier {
    pin: Option<Fingerprint>,
    trust_clock: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl std::fmt::Debug for Verifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Verifier")
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        mut time: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let certificate = ParsedCertificate::try_from(end_entity)?;
        if let Some(pin) = self.pin {
            let pinned = pin.matches_tls(&certificate.subject_public_key_info());
            return pinned
                .then(ServerCertVerified::assertion)
                .ok_or(CertificateError::ApplicationVerificationFailure.into());
        }
        // Read for each handshake and dropped after it, so that an idle board does not hold the bundle.
        let roots = system_roots();
        loop {
            let all = self.algorithms.all;
            match rustls::client::verify_server_cert_signed_by_trust_anchor(&certificate, &roots, chain, time, all) {
                Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. }))
                    if !self.trust_clock && not_before > time =>
                {
                    time = not_before;
                }
                verdict => break verdict?,
            }
        }
        rustls::client::verify_server_name(&certificate, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The authorities in `SSL_CERT_FILE`, or else in the system's bundle.
pub fn system_roots() -> RootCertStore {
    let named = std::env::var("SSL_CERT_FILE").ok();
    let bundle = named.as_deref().into_iter().chain(BUNDLES).find_map(|path| std::fs::read(path).ok());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bundle.unwrap_or_default()).flatten());
    roots
}
