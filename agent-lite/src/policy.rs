//! The board's own list of what a plane may ask for. No command changes it, and it is read afresh for each one.

use std::net::{IpAddr, SocketAddr};

use limpet_wire::command::Command;
use limpet_wire::json::{self, List, Text, ToJson};
use limpet_wire::json_struct;
use limpet_wire::policy::Class;

use crate::home::{FORMAT, Home};
use crate::{Result, strings, texts};

pub const FILE: &str = "policy.json";

json_struct! {
    struct Stored<'a> {
        version "version": u32,
        allow "allow": List<'a, Text<'a>>,
        forward "forward": Option<List<'a, Text<'a>>>,
    }
}

pub struct Policy {
    pub classes: Vec<Class>,
    /// Where a tunnel may lead. See [`Target`].
    pub forward: Vec<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { classes: Class::ALL.into(), forward: vec!["loopback".into()] }
    }
}

impl Policy {
    /// While the file is damaged, every class is refused.
    pub fn load(home: &Home) -> Result<Self> {
        let Some(text) = home.read(FILE)? else { return Ok(Self::default()) };
        let stored = json::parse(&text).filter(|stored: &Stored<'_>| stored.version == FORMAT).ok_or_else(|| {
            format!("{} is damaged; run `limpet-agent policy reset` on the board", home.dir.join(FILE).display())
        })?;
        let classes = strings(stored.allow).iter().filter_map(|name| Class::parse(name)).collect();
        Ok(Self { classes, forward: stored.forward.map_or(Self::default().forward, strings) })
    }

    pub fn class_names(&self) -> Vec<Text<'static>> {
        Class::ALL.into_iter().filter(|class| self.classes.contains(class)).map(|class| class.name().into()).collect()
    }

    pub fn summary(&self) -> String {
        let names: Vec<String> = self.class_names().iter().map(Text::to_string).collect();
        if names.is_empty() { "none".into() } else { names.join(" ") }
    }

    pub fn with_json<T>(&self, take: impl FnOnce(&dyn ToJson) -> T) -> T {
        let (allow, forward) = (self.class_names(), texts(&self.forward));
        take(&Stored { version: FORMAT, allow: List::Of(&allow), forward: Some(List::Of(&forward)) })
    }

    pub fn check(home: &Home, command: &Command<'_>) -> Result {
        match Class::of(command) {
            Some(class) if !Self::load(home)?.classes.contains(&class) => {
                Err(format!("refused by the board's policy; run `limpet-agent policy allow {class}` on the board"))
            }
            _ => Ok(()),
        }
    }

    /// Whether a tunnel may go to `address`, which `host` resolved to.
    pub fn may_forward(&self, host: &str, address: SocketAddr) -> bool {
        self.forward.iter().filter_map(|rule| Target::parse(rule)).any(|target| target.covers(host, address))
    }
}

/// `any`, `loopback`, a name, an address or a network, with an optional `:PORT`. IPv6 with a port takes brackets.
pub struct Target<'a> {
    hosts: Hosts<'a>,
    port: Option<u16>,
}

enum Hosts<'a> {
    Any,
    Loopback,
    Name(&'a str),
    Network { first: u128, host_bits: u32 },
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl<'a> Target<'a> {
    pub fn parse(rule: &'a str) -> Option<Self> {
        let (host, port) = match rule.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port.parse().ok()?)),
            _ => (rule, None),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let (address, prefix) = host.split_once('/').map_or((host, None), |(address, prefix)| (address, Some(prefix)));
        let in_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let hosts = match (host, address.parse::<IpAddr>()) {
            ("any", _) => Hosts::Any,
            ("loopback", _) => Hosts::Loopback,
            (_, Ok(address)) => {
                let width: u32 = if address.is_ipv4() { 32 } else { 128 };
                let host_bits = width.checked_sub(prefix.map_or(Some(width), |prefix| prefix.parse().ok())?)?;
                Hosts::Network { first: bits(address), host_bits }
            }
            _ if host.chars().all(in_name) && host.contains(|c: char| c.is_ascii_alphabetic()) => Hosts::Name(host),
            _ => return None,
        };
        Some(Self { hosts, port })
    }

    fn covers(&self, host: &str, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.port.is_none_or(|port| port == address.port())
            && match self.hosts {
                Hosts::Any => true,
                Hosts::Loopback => ip.is_loopback(),
                Hosts::Name(name) => name.eq_ignore_ascii_case(host),
                Hosts::Network { first, host_bits } => (first ^ bits(ip)).checked_shr(host_bits).unwrap_or(0) == 0,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forward_targets() {
        for (rule, address, covered) in [
            ("loopback", "127.0.0.2:80", true),
            ("loopback", "[::ffff:127.0.0.1]:80", true),
            ("loopback", "192.0.2.1:80", false),
            ("loopback:22", "[::1]:80", false),
            ("any:80", "192.0.2.1:80", true),
            ("192.0.2.0/25", "192.0.2.127:1", true),
            ("192.0.2.0/25", "192.0.2.128:1", false),
            ("192.0.2.7:443", "192.0.2.7:443", true),
            ("0.0.0.0/0", "[2001:db8::1]:1", false),
            ("2001:db8::/32", "[2001:db8::1]:1", true),
            ("[2001:db8::1]:22", "[2001:db8::1]:23", false),
            ("camera.lan", "192.0.2.1:80", true),
            ("printer.lan", "192.0.2.1:80", false),
        ] {
            assert_eq!(Target::parse(rule).unwrap().covers("Camera.lan", address.parse().unwrap()), covered, "{rule}");
        }
        for rule in ["", "192.0.2.0/33", "192.0.2", "host:port", "a b", "any:65536"] {
            assert!(Target::parse(rule).is_none(), "{rule}");
        }
    }
}
