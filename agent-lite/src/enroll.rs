//! Enrollment: trading a setup key for a place on a plane.

use std::time::Duration;

use limpet_link::http::{self, Method, StatusCode, header};
use limpet_link::{DialError, Endpoint, random};
use limpet_wire::enroll::{Join, Refusal, Reply, Request};
use limpet_wire::envelope::{ControlKey, Signer};
use limpet_wire::json::{self, Object, Text};
use limpet_wire::json_struct;
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::Profile;
use limpet_wire::release::PublisherKey;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::config::{self, Config, Route};
use crate::home::{FORMAT, Home};
use crate::{Context, Result, board, log, update};

pub const IDENTITY: &str = "identity.json";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Enrollment {
    /// With a fingerprint, the pair will speak `limpet/1`.
    pub route: Route,
    pub setup_key: String,
    pub name: Option<String>,
    /// Added to the hostname when there is no name, to tell apart boards flashed from one image.
    pub suffix: Option<String>,
    pub publisher: Option<PublisherKey>,
    pub tmux: bool,
}

pub enum Failure {
    /// The same enrollment may yet succeed.
    Retry(String),
    Refused(String),
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Refused(message)
    }
}

impl From<Failure> for String {
    fn from((Failure::Retry(message) | Failure::Refused(message)): Failure) -> Self {
        message
    }
}

pub struct Enrolled {
    pub config: Config,
    /// An operator has yet to approve the board.
    pub pending: bool,
}

json_struct! {
    struct Identity<'a> {
        version "version": u32,
        public "publicJwk": Text<'a>,
        private "privateJwk": Text<'a>,
        /// Here only until it is enrolled, so that a repeated request is the same request.
        link_pair "encryptKeyPair": Option<KeyPair>,
    }
}

impl Enrollment {
    /// Takes a join string as pasted: quoted, or broken over lines.
    pub fn set_join(&mut self, pasted: &str) -> Result {
        let text: String = pasted.chars().filter(|c| !c.is_whitespace() && !"'\"\u{feff}".contains(*c)).collect();
        let join = Join::parse(&text)
            .map_err(|cause| format!("that is not a join string: {cause}; copy it again from `limpet key create`"))?;
        (self.route.fingerprint, self.setup_key) = (Some(join.fingerprint), join.setup_key.into());
        self.route.set_urls(&join.urls.split(',').map(Into::into).collect::<Vec<_>>())
    }

    pub async fn run(&self, home: &Home) -> Result<Enrolled, Failure> {
        wait_for_entropy();
        let stored = load_identity(home)?;
        let identity: Identity<'_> = json::parse(&stored).ok_or_else(|| format!("cannot read {IDENTITY}"))?;
        let link_pair = identity.link_pair.unwrap_or_else(|| KeyPair::from_secret(random()));
        // Stored first: a key that the plane knows must never be lost, and a full disk must not spend the setup key.
        home.store(IDENTITY, &Identity { link_pair: Some(link_pair), ..identity }).map_err(Failure::Retry)?;
        let (hostname, joined) = (board::hostname(), self.route.fingerprint.is_some());
        let usual_name = self.suffix.as_ref().map_or_else(|| hostname.clone(), |suffix| format!("{hostname}-{suffix}"));
        let name = self.name.as_deref().unwrap_or(&usual_name);
        let request = crate::json(&Request {
            setup_key: self.setup_key.trim().into(),
            name: name.into(),
            os: "linux".into(),
            arch: board::arch().into(),
            hostname: hostname.as_str().into(),
            agent_version: crate::version().into(),
            public_key: identity.public,
            link_key: Some(link_pair.public.to_string().as_str().into()),
            profile: joined.then(|| Profile::Limpet1.name().into()),
            name_is_default: (joined && self.name.is_none()).then_some(true),
        });
        let mut first_failure = None;
        for url in &self.route.urls {
            let endpoint = self.route.endpoint(url)?;
            let failure = match self.post(&endpoint, &request).await {
                Ok(reply) => {
                    let enrolled = self.accept(&reply, &endpoint, name, link_pair)?;
                    self.publisher
                        .iter()
                        .try_for_each(|key| update::pin_publisher(home, key))
                        .map_err(Failure::Retry)?;
                    enrolled.config.save(home).map_err(Failure::Retry)?;
                    let _harmless_if_left = home.store(IDENTITY, &Identity { link_pair: None, ..identity });
                    return Ok(enrolled);
                }
                Err(DialError::Refused(400 | 401 | 409, message)) => return Err(Failure::Refused(message)),
                Err(DialError::Untrusted(message)) => Failure::Refused(message),
                Err(other) => Failure::Retry(other.to_string()),
            };
            first_failure.get_or_insert(failure);
        }
        Err(first_failure.unwrap_or_else(|| Failure::Refused("no URL was given".into())))
    }

    async fn post(&self, endpoint: &Endpoint, body: &str) -> Result<String, DialError> {
        let mut conn = self.route.dialer(endpoint).connect(endpoint).await?;
        let request = http::request(Method::POST, endpoint, "/api/nodes/enroll");
        let exchange = async {
            let request = request.header(header::CONTENT_TYPE, "application/json");
            let reply = http::send(&mut *conn, request, Some(body.as_bytes())).await?;
            Ok((reply.head.status(), reply.bytes(64 * 1024).await?))
        };
        let answer = limpet_link::timeout(PATIENCE, exchange).await.unwrap_or(Err(std::io::ErrorKind::TimedOut.into()));
        let (status, body) = answer.map_err(|error: std::io::Error| {
            DialError::Unreachable(format!("{endpoint} did not answer: {error}; check the URL, then try again"))
        })?;
        let text = String::from_utf8_lossy(&body);
        if status == StatusCode::CREATED {
            return Ok(text.into());
        }
        let Some(Refusal { code, message }) = json::parse(&text) else {
            return Err(limpet_link::socket::refusal(status, &body));
        };
        // Our own plane names the remedy after a semicolon.
        let remedy = match &*code.to_string() {
            _ if message.chars().any(|letter| letter == ';') => "",
            "SETUP_KEY_INVALID" => "; check it for typos, or make a new one with `limpet key create`",
            "SETUP_KEY_CONSUMED" | "SETUP_KEY_EXPIRED" => "; make a new one with `limpet key create`",
            "NODE_NAME_TAKEN" => "; choose another with --name",
            _ => "",
        };
        Err(DialError::Refused(status.as_u16(), format!("the plane refused to enroll this board: {message}{remedy}")))
    }

    fn accept(&self, reply: &str, endpoint: &Endpoint, name: &str, link_pair: KeyPair) -> Result<Enrolled> {
        let incomplete = || format!("the reply from {endpoint} is no enrollment; check that the URL is the plane's");
        let reply: Reply<'_> = json::parse(reply).ok_or_else(incomplete)?;
        let control: ControlKey = json::parse(&reply.control_key.to_string()).ok_or_else(incomplete)?;
        let profile = match self.route.fingerprint {
            None => Profile::Plain,
            Some(fingerprint) if fingerprint.matches_keys(&control, &reply.link_key) => Profile::Limpet1,
            Some(_) => {
                let remedy = "copy the join string again from `limpet key create` on that plane";
                return Err(format!("the keys of {endpoint} do not match the pinned fingerprint; {remedy}"));
            }
        };
        let mut route = self.route.clone();
        // The service will not have this shell's environment.
        route.proxy = route.dialer(endpoint).proxy;
        let socket_url = reply.ws_url.map(|url| url.to_string());
        let config = Config {
            profile,
            name: reply.name.unwrap_or(name.into()).to_string(),
            url_on_trial: false,
            socket_url: socket_url.filter(|url| profile == Profile::Plain && route.endpoint(url).is_ok()),
            route,
            node_id: reply.node_id.to_string(),
            node_key: config::checked_key(&reply.node_key.to_string()).map_err(|_| incomplete())?,
            previous_key: None,
            control,
            link_pair: Some(link_pair),
            plane_link_key: Some(reply.link_key),
            tmux: self.tmux,
            debug: None,
        };
        Ok(Enrolled { config, pending: reply.pending == Some(true) })
    }
}

/// The text of the identity file, or of a new one. A damaged file is set aside, and the caller told.
fn load_identity(home: &Home) -> Result<String> {
    let Some(text) = home.read(IDENTITY)? else { return Ok(new_identity()) };
    let reason = match json::parse::<Identity<'_>>(&text) {
        Some(identity) if json::parse::<ControlKey>(&identity.public.to_string()).is_some() => return Ok(text),
        Some(_) => "key",
        None => "json",
    };
    let path = home.dir.join(IDENTITY);
    let mut aside = path.with_added_extension(format!("corrupt-{reason}"));
    while aside.exists() {
        aside.add_extension("1");
    }
    std::fs::rename(&path, &aside).context(format_args!("{} is damaged and cannot be set aside", path.display()))?;
    Err(format!("the key file was damaged and is now {}; restore it, or enroll again for new keys", aside.display()))
}

fn new_identity() -> String {
    loop {
        let secret = random();
        let Some(public) = Signer::new(&secret).map(|signer| signer.public()) else { continue };
        let [x, y] = public.coordinates();
        let private = Object(&[("kty", &"EC"), ("crv", &"P-256"), ("x", &x), ("y", &y), ("d", &Key(secret))]);
        let (public, private) = (crate::json(&public), crate::json(&private));
        let (public, private) = (public.as_str().into(), private.as_str().into());
        return crate::json(&Identity { version: FORMAT, public, private, link_pair: None });
    }
}

/// Early in boot the kernel may have no randomness yet. Better to wait, and say so, than to make a weak key.
pub fn wait_for_entropy() {
    let is_unseeded = || getrandom(&mut [0; 1], GetRandomFlags::NONBLOCK) == Err(rustix::io::Errno::AGAIN);
    if is_unseeded() {
        log::warn("the kernel's random generator is not yet seeded; waiting for it");
        random::<1>();
        log::info("the kernel's random generator is seeded");
    }
}
