//! Where a plane is, and how it is to be trusted.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use crate::http::Uri;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Security {
    /// `http://`
    Clear,
    /// `pinned://`: TLS, trusted by the plane's fingerprint.
    Pinned,
    /// `https://`: TLS, trusted by the system's certificate authorities.
    Authorities,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub security: Security,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// Empty, or a prefix such as `/limpet`.
    pub path: String,
}

impl Endpoint {
    /// `ws://` and `wss://` count as `http://` and `https://`.
    pub fn parse(url: &str) -> Result<Self, String> {
        let invalid = || format!("\"{}\" is not a URL such as https://plane.example.org", crate::printable(url));
        let uri: Uri = url.trim().parse().map_err(|_| invalid())?;
        let (security, default_port) = match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("http" | "ws") => (Security::Clear, 80),
            Some("https" | "wss") => (Security::Authorities, 443),
            Some("pinned") => (Security::Pinned, 443),
            _ => return Err(invalid()),
        };
        let (Some(authority), Some(host)) = (uri.authority(), uri.host().filter(|host| !host.is_empty())) else {
            return Err(invalid());
        };
        let port = if authority.as_str() == host { Some(default_port) } else { uri.port_u16() };
        // A comma would split a join string, and the rest would need quoting in a shell or a page.
        if url.trim().contains([',', '@', '?', '#', '\'', '"', ';', '$', '&', '(', ')', '\\', '|', '`', '<', '>']) {
            return Err(invalid());
        }
        let inside = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = inside.filter(|inside| inside.parse::<Ipv6Addr>().is_ok()).unwrap_or(host).to_ascii_lowercase();
        if host.contains(['[', ']']) {
            return Err(invalid());
        }
        Ok(Self { security, host, port: port.ok_or_else(invalid)?, path: uri.path().trim_end_matches('/').to_owned() })
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }

    /// `host:port`, always with the port.
    pub fn address(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// As in a `Host` header: without the scheme's usual port.
    pub fn authority(&self) -> String {
        let address = self.address();
        let usual = if self.security == Security::Clear { ":80" } else { ":443" };
        address.strip_suffix(usual).unwrap_or(&address).to_owned()
    }

    /// The URL as a browser spells it.
    pub fn web_url(&self) -> String {
        format!(
            "{}://{}{}",
            if self.security == Security::Clear { "http" } else { "https" },
            self.authority(),
            self.path
        )
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.security {
            Security::Pinned => write!(f, "pinned://{}{}", self.authority(), self.path),
            _ => f.write_str(&self.web_url()),
        }
    }
}
