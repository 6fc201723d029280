//! Which certificate a client gets.

use std::sync::Arc;

use anyhow::Result;
use futures_rustls::TlsAcceptor;
use limpet_link::tls::rustls::ServerConfig;
use limpet_link::tls::rustls::server::{ClientHello, ResolvesServerCert};
use limpet_link::tls::rustls::sign::CertifiedKey;
use limpet_link::tls::{PINNED_ALPN, provider};
use parking_lot::Mutex;

/// Pinned clients always get the plane's own certificate, so nothing that befalls the browsers' one can affect them.
#[derive(Debug)]
pub struct Certificates {
    pub own: Arc<CertifiedKey>,
    pub for_browsers: Mutex<Option<Arc<CertifiedKey>>>,
    pub acme: Option<Arc<dyn ResolvesServerCert>>,
}

impl Certificates {
    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor> {
        let challenge = self.acme.as_ref().map(|_| rustls_acme::acme::ACME_TLS_ALPN_NAME.to_vec());
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![PINNED_ALPN.to_vec(), b"http/1.1".to_vec()];
        config.alpn_protocols.extend(challenge);
        // Boards never resume, and their bytes are metered.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let pinned = hello.alpn().is_some_and(|mut names| names.any(|name| name == PINNED_ALPN));
        if let Some(certificate) = self.acme.as_ref().filter(|_| !pinned).and_then(|acme| acme.resolve(hello)) {
            return Some(certificate);
        }
        Some(self.for_browsers.lock().clone().filter(|_| !pinned).unwrap_or_else(|| self.own.clone()))
    }
}
