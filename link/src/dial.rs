//! Opening a connection to a plane: name lookup, an optional HTTP proxy, and TLS.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use base64ct::{Base64, Encoding};
use limpet_wire::enroll::Fingerprint;
use smol::Async;
use smol::io::{AsyncRead, AsyncWrite};

use crate::http::{self, Request};
use crate::tls::rustls::pki_types::ServerName;
use crate::tls::rustls::{CertificateError, Error as TlsError};
use crate::{Endpoint, ReadAhead, Security, timeout, tls};

const ADDRESS_TIMEOUT: Duration = Duration::from_secs(8);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// A connection of any kind.
pub type Conn = Box<dyn Io>;

/// Each message names the cause and the remedy.
#[derive(Debug)]
pub enum DialError {
    /// Trying again may help.
    Unreachable(String),
    /// Whoever answered is not the plane that was asked for.
    Untrusted(String),
    /// The plane answered with this HTTP status and message.
    Refused(u16, String),
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unreachable(message) | Self::Untrusted(message) | Self::Refused(_, message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for DialError {}

#[derive(Clone, Default)]
pub struct Dialer {
    /// Needed for a `pinned://` endpoint.
    pub pin: Option<Fingerprint>,
    /// `http://[user:password@]host:port`
    pub proxy: Option<String>,
    /// Whether certificate dates are checked against this machine's clock. Never on a board.
    pub trust_clock: bool,
}

impl Dialer {
    /// The proxy that the usual environment variables name for this endpoint.
    pub fn proxy_from_env(endpoint: &Endpoint) -> Option<String> {
        let read =
            |names: [&str; 2]| names.into_iter().find_map(|name| std::env::var(name).ok()).filter(|v| !v.is_empty());
        let covers = |entry: &str| {
            let rest = endpoint.host.strip_suffix(entry.trim().trim_start_matches('.'));
            entry.trim() == "*" || rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let exempt =
            endpoint.is_loopback() || read(["no_proxy", "NO_PROXY"]).is_some_and(|all| all.split(',').any(covers));
        let names = if endpoint.security == Security::Clear {
            ["http_proxy", "HTTP_PROXY"]
        } else {
            ["https_proxy", "HTTPS_PROXY"]
        };
        read(names).filter(|_| !exempt)
    }

    /// Resolves the name afresh and tries each address.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<Conn, DialError> {
        let unreachable = |cause: &dyn fmt::Display| {
            let remedy = "check the address, the network and that `limpet serve` is running";
            DialError::Unreachable(format!("cannot reach the plane at {endpoint}: {cause}; {remedy}"))
        };
        let tcp = match &self.proxy {
            Some(proxy) => through_proxy(proxy, endpoint).await?,
            None => Self::tcp(&endpoint.host, endpoint.port).await.map_err(|error| unreachable(&error))?,
        };
        let tcp = tcp.into_inner().and_then(ReadAhead::new).map_err(|error| unreachable(&error))?;
        let pin = match (endpoint.security, self.pin) {
            (Security::Clear, _) => return Ok(Box::new(tcp)),
            (Security::Authorities, _) => None,
            (Security::Pinned, Some(pin)) => Some(pin),
            (Security::Pinned, None) => {
                return Err(DialError::Untrusted(format!(
                    "{endpoint} needs the plane's fingerprint; use a join string"
                )));
            }
        };
        let config = tls::client_config(pin, self.trust_clock).map_err(|error| unreachable(&error))?;
        let name = ServerName::try_from(endpoint.host.clone()).map_err(|error| unreachable(&error))?;
        let handshake = futures_rustls::TlsConnector::from(Arc::new(config)).connect(name, tcp);
        let error = match timeout(HANDSHAKE_TIMEOUT, handshake).await {
            Some(Ok(stream)) => return Ok(Box::new(stream)),
            Some(Err(error)) => error,
            None => return Err(unreachable(&"no answer to the TLS handshake")),
        };
        Err(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(TlsError::InvalidCertificate(CertificateError::ApplicationVerificationFailure)) => {
                let remedy = "copy the join string again from `limpet key create` on that plane";
                DialError::Untrusted(format!("the key of {endpoint} does not match the pinned fingerprint; {remedy}"))
            }
            Some(TlsError::InvalidCertificate(cause)) => {
                let remedy = "install the CA bundle, name one in SSL_CERT_FILE, or use a pinned:// address";
                DialError::Untrusted(format!("the certificate of {endpoint} is not trusted ({cause}); {remedy}"))
            }
            _ => unreachable(&format_args!("TLS failed ({error})")),
        })
    }

    /// A TCP connection to the first address of `host` that answers.
    pub async fn tcp(host: &str, port: u16) -> io::Result<Async<TcpStream>> {
        let addresses = match host.parse::<IpAddr>() {
            Ok(address) => vec![SocketAddr::new(address, port)],
            Err(_) => {
                let name = (host.to_owned(), port);
                smol::unblock(move || name.to_socket_addrs()).await?.collect()
            }
        };
        let mut failure = io::ErrorKind::NotFound.into();
        for address in addresses {
            match timeout(ADDRESS_TIMEOUT, Async::<TcpStream>::connect(address)).await {
                Some(Ok(stream)) => {
                    tune(stream.get_ref());
                    return Ok(stream);
                }
                Some(Err(error)) => failure = error,
                None => failure = io::ErrorKind::TimedOut.into(),
            }
        }
        Err(failure)
    }
}

/// Sends small writes at once, and leaves little queued in the kernel, where a keystroke could not overtake it.
pub fn tune(stream: &TcpStream) {
    // An old kernel without these options still carries the link.
    let _ = stream.set_nodelay(true);
    let _ = socket2::SockRef::from(stream).set_tcp_notsent_lowat(16 * 1024);
}

async fn through_proxy(proxy: &str, endpoint: &Endpoint) -> Result<Async<TcpStream>, DialError> {
    let proxy = proxy.trim().trim_start_matches("http://");
    let (credentials, address) = proxy.rsplit_once('@').map_or((None, proxy), |(user, address)| (Some(user), address));
    let failed = |cause: &dyn fmt::Display| {
        DialError::Unreachable(format!("the proxy {address} failed: {cause}; check its address, user and password"))
    };
    let proxy = Endpoint::parse(&format!("http://{address}")).map_err(|error| failed(&error))?;
    let mut tcp = Dialer::tcp(&proxy.host, proxy.port).await.map_err(|error| failed(&error))?;
    let mut request = Request::connect(endpoint.address()).header("host", endpoint.address());
    if let Some(credentials) = credentials {
        let credentials: Vec<u8> = percent_encoding::percent_decode_str(credentials).collect();
        request = request.header("proxy-authorization", format!("Basic {}", Base64::encode_string(&credentials)));
    }
    let answer = timeout(HANDSHAKE_TIMEOUT, http::send(&mut tcp, request, None)).await;
    let status = answer.ok_or_else(|| failed(&"no answer"))?.map_err(|error| failed(&error))?.head.status();
    if status.is_success() { Ok(tcp) } else { Err(failed(&status)) }
}
