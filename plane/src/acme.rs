//! A certificate for browsers from an ACME authority, proved by TLS-ALPN-01 on the plane's own port.
//!
//! Boards ask for the pinned certificate and never reach this code, so a failure here cannot affect them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use limpet_link::tls::rustls::ClientConfig;
use limpet_link::tls::rustls::server::{ClientHello, ResolvesServerCert};
use limpet_link::tls::rustls::sign::CertifiedKey;
use limpet_link::{Endpoint, files, timeout, tls};
use parking_lot::Mutex;
use rustls_acme::acme::LETS_ENCRYPT_PRODUCTION_DIRECTORY;
use rustls_acme::{AccountCache, AcmeConfig, CertCache, EventOk, ResolvesServerCertAcme};
use smol::stream::StreamExt;

use crate::runtime::{log, spawn};

/// The library would wait for ever on a silent connection, so it is started afresh after this long with no news.
const AFRESH: Duration = Duration::from_secs(6 * 3600);

#[derive(clap::Args, Clone)]
#[group(id = "acme")]
pub struct Options {
    /// With --tls acme: where the authority sends warnings
    #[arg(long, value_name = "EMAIL")]
    pub acme_email: Option<String>,
    /// With --tls acme: the authority [default: Let's Encrypt]
    #[arg(long, value_name = "URL")]
    pub acme_directory: Option<String>,
}

pub fn domain(public: &Endpoint) -> Result<&str> {
    let remedy = "give one, as in --public-url https://plane.example.org, or use --tls pinned";
    ensure!(public.host.parse::<std::net::IpAddr>().is_err(), "ACME needs a domain name, not an address; {remedy}");
    Ok(&public.host)
}

/// Orders a certificate for the public URL's name and renews it for as long as the plane runs. The resolver answers
/// challenges, and has nothing for others until the first certificate arrives.
pub fn start(options: &Options, public: &Endpoint, folder: PathBuf) -> Result<Arc<dyn ResolvesServerCert>> {
    let domain = domain(public)?.to_owned();
    files::create_private_dir(&folder)?;
    let client = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(tls::system_roots())
        .with_no_client_auth();
    let (client, options, name) = (Arc::new(client), options.clone(), domain.clone());
    let fresh = move || {
        AcmeConfig::new_with_client_config([&name], client.clone())
            .directory(options.acme_directory.as_deref().unwrap_or(LETS_ENCRYPT_PRODUCTION_DIRECTORY))
            .contact(options.acme_email.iter().map(|email| format!("mailto:{}", email.trim())))
            .cache(Folder(folder.clone()))
            .state()
    };
    let resolver = Arc::new(Current::default());
    let current = resolver.clone();
    spawn(async move {
        loop {
            let mut state = fresh();
            *current.0.lock() = Some(state.resolver());
            while let Some(Some(event)) = timeout(AFRESH, state.next()).await {
                match event {
                    Ok(EventOk::DeployedNewCert) => log(format_args!("ACME: got a certificate for {domain}")),
                    Ok(_) => {}
                    Err(error) => log(format_args!(
                        "ACME: no new certificate for {domain} yet ({error}); check that the name points here and \
                         that port 443 is open. Boards are not affected"
                    )),
                }
            }
        }
    })
    .detach();
    Ok(resolver)
}

#[derive(Debug, Default)]
struct Current(Mutex<Option<Arc<ResolvesServerCertAcme>>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().as_ref()?.resolve(hello)
    }
}

/// The library's own cache writes keys world-readable, and a power cut can leave half a file.
struct Folder(PathBuf);

impl Folder {
    fn path(&self, kind: &str, names: &[String], directory: &str) -> PathBuf {
        let name = crate::keys::hash_secret(&format!("{} {directory}", names.join(" ")));
        self.0.join(format!("{kind}-v1-{}", &name[..16]))
    }
}

/// It does not yield, so no browser arrives between a fresh start and its certificate.
fn load(path: PathBuf) -> io::Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

async fn store(path: PathBuf, content: &[u8]) -> io::Result<()> {
    let content = content.to_vec();
    smol::unblock(move || files::write_private(&path, &content)).await
}

#[async_trait::async_trait]
impl CertCache for Folder {
    type EC = io::Error;

    async fn load_cert(&self, domains: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        load(self.path("certificate", domains, directory))
    }

    async fn store_cert(&self, domains: &[String], directory: &str, certificate: &[u8]) -> io::Result<()> {
        store(self.path("certificate", domains, directory), certificate).await
    }
}

#[async_trait::async_trait]
impl AccountCache for Folder {
    type EA = io::Error;

    async fn load_account(&self, contact: &[String], directory: &str) -> io::Result<Option<Vec<u8>>> {
        load(self.path("account", contact, directory))
    }

    async fn store_account(&self, contact: &[String], directory: &str, account: &[u8]) -> io::Result<()> {
        store(self.path("account", contact, directory), account).await
    }
}
