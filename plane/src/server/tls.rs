//! Which certificate a client gets.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use futures_rustls::TlsAcceptor;
use limpet_link::tls::rustls::ServerConfig;
use limpet_link::tls::rustls::server::{ClientHello, ResolvesServerCert};
use limpet_link::tls::rustls::sign::CertifiedKey;
use limpet_link::tls::{PINNED_ALPN, provider};
use parking_lot::Mutex;
use rustls_acme::acme::ACME_TLS_ALPN_NAME;

use crate::keys::certified;
use crate::runtime::log;

/// Pinned clients always get the plane's own certificate, so nothing that befalls the browsers' one can affect them.
#[derive(Debug)]
pub struct Certificates {
    pub own: Arc<CertifiedKey>,
    pub for_browsers: Option<Arc<dyn ResolvesServerCert>>,
}

impl Certificates {
    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor> {
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![PINNED_ALPN.to_vec(), b"http/1.1".to_vec(), ACME_TLS_ALPN_NAME.to_vec()];
        // Boards never resume, and their bytes are metered.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let pinned = hello.alpn().is_some_and(|mut names| names.any(|name| name == PINNED_ALPN));
        let for_browsers = self.for_browsers.as_ref().filter(|_| !pinned).and_then(|source| source.resolve(hello));
        Some(for_browsers.unwrap_or_else(|| self.own.clone()))
    }
}

/// `--tls files`. They are read again when they change, since a restart would drop every board.
#[derive(Debug)]
pub struct CertificateFiles {
    paths: [PathBuf; 2],
    loaded: Mutex<([Option<SystemTime>; 2], Arc<CertifiedKey>)>,
}

impl CertificateFiles {
    pub fn open(chain: PathBuf, key: PathBuf) -> Result<Self> {
        let paths = [chain, key];
        Ok(Self { loaded: Mutex::new((Self::modified(&paths), Self::read(&paths)?)), paths })
    }

    fn modified(paths: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
        paths.each_ref().map(|path| path.metadata().and_then(|file| file.modified()).ok())
    }

    fn read([chain, key]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
        let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        certified(&read(chain)?, &read(key)?).context("--tls-cert and --tls-key must be a PEM chain and its key")
    }
}

impl ResolvesServerCert for CertificateFiles {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let ((seen, certificate), modified) = (&mut *self.loaded.lock(), Self::modified(&self.paths));
        if std::mem::replace(seen, modified) != modified {
            match Self::read(&self.paths) {
                Ok(renewed) => *certificate = renewed,
                Err(error) => log(format_args!("keeping the old certificate: {error:#}")),
            }
        }
        Some(certificate.clone())
    }
}
