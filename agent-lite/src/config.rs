//! `config.json`: what enrollment gave this board, and how it reaches its plane.

use limpet_link::{Dialer, Endpoint, Security};
use limpet_wire::enroll::{Fingerprint, MAX_URLS};
use limpet_wire::envelope::ControlKey;
use limpet_wire::json::{self, List, Text, Value};
use limpet_wire::json_struct;
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::Profile;
use limpet_wire::node::Identity;

use crate::home::{FORMAT, Home};
use crate::{Result, programs, strings, texts};

pub const FILE: &str = "config.json";

json_struct! {
    struct Stored<'a> {
        version "version": u32,
        profile "profile": Text<'a>,
        name "name": Text<'a>,
        server_url "serverUrl": Text<'a>,
        urls "urls": Option<List<'a, Text<'a>>>,
        url_on_trial "urlOnTrial": Option<bool>,
        socket_url "nodeWsUrl": Option<Text<'a>>,
        fingerprint "fingerprint": Option<Key>,
        proxy "proxy": Option<Text<'a>>,
        insecure_http "insecureHttp": Option<bool>,
        node_id "nodeId": Text<'a>,
        node_key "nodeKey": Text<'a>,
        previous_key "previousNodeKey": Option<Text<'a>>,
        control "controlPublicKey": Text<'a>,
        link_pair "encryptKeyPair": Option<KeyPair>,
        plane_link_key "controlEncryptPublicKey": Option<Key>,
        panes "panes": Option<Text<'a>>,
        debug "debugLogging": Option<bool>,
    }
}

/// The ways to a plane.
#[derive(Clone, Default)]
pub struct Route {
    /// In the order to try.
    pub urls: Vec<String>,
    pub fingerprint: Option<Fingerprint>,
    pub proxy: Option<String>,
    pub insecure_http: bool,
}

#[derive(Clone)]
pub struct Config {
    pub profile: Profile,
    pub name: String,
    pub route: Route,
    /// The first URL has never connected. The others go once it has.
    pub url_on_trial: bool,
    /// Where a protocol 14 plane said that its WebSocket is. It stands for the last URL, which is the enrolled one.
    pub socket_url: Option<String>,
    pub node_id: String,
    pub node_key: String,
    /// Kept through a rotation, until `node_key` has connected.
    pub previous_key: Option<String>,
    pub control: ControlKey,
    pub link_pair: Option<KeyPair>,
    pub plane_link_key: Option<Key>,
    pub tmux: bool,
    pub debug: Option<bool>,
}

impl Route {
    /// Reads a URL, and checks that the node's key would be safe on the way there.
    pub fn endpoint(&self, url: &str) -> Result<Endpoint> {
        let endpoint = Endpoint::parse(url)?;
        match endpoint.security {
            Security::Clear if !endpoint.is_loopback() && !self.insecure_http => Err(format!(
                "{endpoint} would carry this board's key in clear; use TLS, or enroll with --insecure-http"
            )),
            Security::Pinned if self.fingerprint.is_none() => {
                Err(format!("{endpoint} needs the plane's fingerprint; enroll with a join string"))
            }
            _ => Ok(endpoint),
        }
    }

    pub fn set_urls(&mut self, urls: &[String]) -> Result {
        if !(1..=MAX_URLS).contains(&urls.len()) {
            return Err(format!("a board keeps 1 to {MAX_URLS} URLs"));
        }
        let mut tidy = Vec::new();
        for url in urls {
            tidy.push(self.endpoint(url)?.to_string());
        }
        self.urls = tidy;
        Ok(())
    }

    /// `none` clears it.
    pub fn set_proxy(&mut self, proxy: &str) -> Result {
        let proxy = Some(proxy.trim()).filter(|proxy| !proxy.is_empty() && !proxy.eq_ignore_ascii_case("none"));
        let is_usable = |proxy: &str| {
            let rest = proxy.trim_start_matches("http://");
            !rest.contains("://") && Endpoint::parse(&format!("http://{}", without_password(rest))).is_ok()
        };
        if !proxy.is_none_or(is_usable) {
            return Err("the proxy must look like http://[user:password@]host:port".into());
        }
        self.proxy = proxy.map(Into::into);
        Ok(())
    }

    pub fn dialer(&self, endpoint: &Endpoint) -> Dialer {
        let proxy = self.proxy.clone().or_else(|| Dialer::proxy_from_env(endpoint));
        Dialer { pin: self.fingerprint, proxy, trust_clock: false }
    }
}

pub fn without_password(proxy: &str) -> &str {
    proxy.rsplit('@').next().unwrap_or_default()
}

/// Reads the name of a pane backend, and tells whether it is tmux.
pub fn wants_tmux(backend: &str) -> Result<bool> {
    match &*backend.trim().to_ascii_lowercase() {
        "keeper" => Ok(false),
        "tmux" if programs::on_path("tmux").is_some() => Ok(true),
        "tmux" => Err("tmux is not on the PATH; install it, or use `--panes keeper`, which needs nothing".into()),
        _ => Err(format!("\"{backend}\" is no pane backend; use keeper or tmux")),
    }
}

/// A bearer key goes into a header.
pub fn checked_key(key: &str) -> Result<String> {
    let key = key.trim();
    if !(8..=256).contains(&key.len()) || !key.bytes().all(|byte| byte.is_ascii_graphic()) || key.starts_with("nsk_") {
        return Err("that is not a node key; `limpet node rotate-key --now` on the plane prints one".into());
    }
    Ok(key.into())
}

impl Config {
    pub fn exists(home: &Home) -> bool {
        home.dir.join(FILE).exists()
    }

    pub fn load(home: &Home) -> Result<Self> {
        let path = home.dir.join(FILE);
        let path = path.display();
        let missing = || format!("this board is not enrolled (no {path}); run `limpet-agent enroll JOIN`");
        let text = home.read(FILE)?.ok_or_else(missing)?;
        if let Some(version) = Value::parse(&text).and_then(|value| value.get::<u32>("version")).filter(|v| *v > FORMAT)
        {
            return Err(format!("{path} has format {version}, which is newer than this agent; install a newer agent"));
        }
        json::parse(&text).and_then(Self::from_stored).ok_or_else(|| {
            format!("{path} is damaged; restore it from a backup, or run `limpet-agent enroll --force JOIN`")
        })
    }

    fn from_stored(stored: Stored<'_>) -> Option<Self> {
        let owned = |text: Option<Text<'_>>| text.map(|text| text.to_string());
        let mut urls = stored.urls.map(strings).unwrap_or_default();
        if urls.first().is_none_or(|first| stored.server_url != first.as_str()) {
            urls.insert(0, stored.server_url.to_string());
        }
        let (fingerprint, insecure_http) = (stored.fingerprint.map(Fingerprint), stored.insecure_http == Some(true));
        Some(Self {
            profile: Profile::parse(&stored.profile.to_string())?,
            name: stored.name.to_string(),
            route: Route { urls, fingerprint, proxy: owned(stored.proxy), insecure_http },
            url_on_trial: stored.url_on_trial == Some(true),
            socket_url: owned(stored.socket_url),
            node_id: stored.node_id.to_string(),
            node_key: stored.node_key.to_string(),
            previous_key: owned(stored.previous_key),
            control: json::parse(&stored.control.to_string())?,
            link_pair: stored.link_pair,
            plane_link_key: stored.plane_link_key,
            tmux: stored.panes.is_some_and(|backend| backend == "tmux"),
            debug: stored.debug,
        })
    }

    pub fn save(&self, home: &Home) -> Result {
        let (urls, control) = (texts(&self.route.urls), crate::json(&self.control));
        let stored = Stored {
            version: FORMAT,
            profile: self.profile.name().into(),
            name: self.name.as_str().into(),
            server_url: urls.first().copied().unwrap_or_default(),
            urls: Some(List::Of(&urls)),
            url_on_trial: self.url_on_trial.then_some(true),
            socket_url: self.socket_url.as_deref().map(Into::into),
            fingerprint: self.route.fingerprint.map(|fingerprint| fingerprint.0),
            proxy: self.route.proxy.as_deref().map(Into::into),
            insecure_http: self.route.insecure_http.then_some(true),
            node_id: self.node_id.as_str().into(),
            node_key: self.node_key.as_str().into(),
            previous_key: self.previous_key.as_deref().map(Into::into),
            control: control.as_str().into(),
            link_pair: self.link_pair,
            plane_link_key: self.plane_link_key,
            panes: Some(self.backend().into()),
            debug: self.debug,
        };
        home.store(FILE, &stored)
    }

    pub fn backend(&self) -> &'static str {
        if self.tmux { "tmux" } else { "keeper" }
    }

    pub fn set_urls(&mut self, urls: &[String]) -> Result {
        self.route.set_urls(urls)?;
        (self.url_on_trial, self.socket_url) = (false, None);
        Ok(())
    }

    /// Puts a URL first, and keeps the old ones to fall back on until it has connected.
    pub fn try_url(&mut self, url: &str) -> Result<String> {
        let url = self.route.endpoint(url)?.to_string();
        if std::mem::take(&mut self.url_on_trial) {
            self.route.urls.remove(0);
        }
        if self.route.urls != [url.as_str()] {
            self.route.urls.insert(0, url.clone());
            self.url_on_trial = true;
        }
        Ok(url)
    }

    pub fn identity<'a>(&'a self, node_key: &'a str) -> Identity<'a> {
        let Self { profile, control, link_pair, plane_link_key, .. } = *self;
        Identity { node_id: &self.node_id, node_key, profile, control, link_pair, plane_link_key }
    }
}
