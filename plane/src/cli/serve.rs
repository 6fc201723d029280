//! `limpet serve`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limpet_link::{Endpoint, Security};
use limpet_wire::enroll::MAX_URLS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Globals;
use super::output::{parse_duration, say};
use crate::plane::{Plane, Settings};
use crate::runtime::{Signals, spawn};
use crate::server::{self, CertificateFiles, Certificates, Site};
use crate::{acme, api, people, webproxy};

const EXAMPLES: &str = "Examples:
  limpet serve
  limpet serve --listen 0.0.0.0:443 --public-url https://plane.example.org
  limpet serve --listen 127.0.0.1:8080 --public-url https://example.org/limpet    (behind a proxy)";

#[derive(clap::Parser)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[arg(long, default_value = "0.0.0.0:8443", value_name = "ADDR")]
    pub listen: SocketAddr,
    /// Where boards and browsers find the plane; repeat it to give boards spare addresses [default: this machine's address]
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    public_url: Vec<Endpoint>,
    /// [default: off on loopback, pinned elsewhere]
    #[arg(long, ignore_case = true)]
    tls: Option<Tls>,
    /// The certificate chain for `--tls files`, in PEM
    #[arg(long, value_name = "FILE", required_if_eq("tls", "files"), requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long an outdated node stays connected for a rescue
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    hold: Duration,
    #[command(flatten)]
    acme: acme::Options,
    #[command(flatten)]
    web: webproxy::Options,
    #[command(flatten)]
    people: people::Options,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Tls {
    /// The plane's own certificate, which boards pin
    Pinned,
    /// That for boards, and one from Let's Encrypt for browsers
    Acme,
    /// That for boards, and --tls-cert for browsers
    Files,
    /// Plain HTTP, for loopback or behind a proxy
    Off,
}

impl Args {
    fn tls(&self) -> Tls {
        let default = if self.listen.ip().is_loopback() && self.tls_cert.is_none() { Tls::Off } else { Tls::Pinned };
        self.tls.unwrap_or(default)
    }

    /// What clap cannot check.
    pub fn check(&self) -> Result<()> {
        ensure!(self.public_url.len() <= MAX_URLS, "give at most {MAX_URLS} --public-url");
        ensure!(
            self.tls() == Tls::Off || self.public_url.first().is_none_or(|url| url.security != Security::Clear),
            "this plane speaks TLS; start --public-url with https://, or add --tls off"
        );
        if self.tls == Some(Tls::Acme) {
            acme::domain(self.public_url.first().context("--tls acme needs --public-url https://NAME")?)?;
            ensure!(
                self.web.web_domain.is_none(),
                "ACME gives no wildcard; use --web-domain with --tls files or a proxy"
            );
        }
        Ok(())
    }
}

pub async fn run(globals: &Globals, args: Args) -> Result<()> {
    let stop = Signals::to_stop()?;
    let plane = start(globals, args)?;
    if let Some(link) = people::first_admin_link(plane).map_err(anyhow::Error::msg)? {
        say(format_args!("Become the first admin at {link}"));
    }
    say("Add a board with `limpet key create`.");
    stop.next().await;
    plane.store.sync().await
}

/// Opens the plane and starts serving it.
pub fn start(globals: &Globals, args: Args) -> Result<&'static Plane> {
    args.check()?;
    let tls = args.tls();
    let files = args.tls_cert.zip(args.tls_key).map(|(chain, key)| CertificateFiles::open(chain, key)).transpose()?;
    // One descriptor per board.
    let most = getrlimit(Resource::Nofile).maximum;
    let _keep_the_present_limit = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let listener = server::bind(args.listen)?;
    let address = listener.get_ref().local_addr()?;
    let urls = board_urls(args.public_url, address, tls);
    let plane = Plane::open(Settings {
        data_dir: globals.data_dir(),
        urls,
        hold: args.hold,
        people: args.people,
        web: args.web,
    })?;
    let for_browsers = match tls {
        Tls::Acme => Some(acme::start(&args.acme, plane.public_url(), plane.settings.data_dir.join("acme"))?),
        _ => files.map(|files| Arc::new(files) as _),
    };
    let certificates = Arc::new(Certificates { own: plane.keys.certificate.clone(), for_browsers });
    let acceptor = (tls != Tls::Off).then(|| certificates.acceptor()).transpose()?;
    plane.web.origins.listener.get_or_init(|| (address.ip(), acceptor.clone()));
    let site = Site { router: api::router(plane), tls: acceptor, prefix: &plane.public_url().path };
    let local = server::bind_local(&plane.settings.data_dir).context("cannot make the data directory's socket")?;
    spawn(server::serve_local(local, Site { prefix: "", ..site.clone() })).detach();
    spawn(server::serve(listener, site)).detach();
    say(format_args!("Listening on {address}, as {}", plane.public_url().web_url()));
    say(format_args!("Fingerprint: {}", plane.keys.fingerprint));
    Ok(plane)
}

/// Where the plane ends TLS itself, boards pin it.
fn board_urls(mut urls: Vec<Endpoint>, address: SocketAddr, tls: Tls) -> Vec<Endpoint> {
    if urls.is_empty() {
        let host = if address.ip().is_unspecified() { own_address() } else { address.ip() };
        let security = if tls == Tls::Off { Security::Clear } else { Security::Pinned };
        urls.push(Endpoint { security, host: host.to_string(), port: address.port(), path: String::new() });
    }
    if tls != Tls::Off {
        urls.iter_mut()
            .filter(|url| url.security == Security::Authorities)
            .for_each(|url| url.security = Security::Pinned);
    }
    urls
}

/// The address that the default route would send from. Connecting a UDP socket sends nothing.
fn own_address() -> IpAddr {
    let route = UdpSocket::bind("0.0.0.0:0")
        .and_then(|socket| socket.connect("192.0.2.1:9").and_then(|()| socket.local_addr()));
    route.map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip())
}
