//! One board's identity, and its dialing.

use std::time::Duration;

use limpet_link::http::{self, Method, StatusCode, header};
use limpet_link::socket::{self, Outgoing, Socket};
use limpet_link::{Dialer, Endpoint, now, random};
use limpet_wire::backoff::Backoff;
use limpet_wire::enroll::{Reply, Request};
use limpet_wire::envelope::{ControlKey, Signer};
use limpet_wire::json::{self, Json};
use limpet_wire::kx::{Key, KeyPair};
use limpet_wire::link::{Entropy, Profile};
use limpet_wire::node::{Identity, NodeLink};
use smol::Timer;

use crate::Result;
use crate::session::BoardSession;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Board {
    pub name: String,
    pub instance: u64,
    pub endpoint: Endpoint,
    dialer: Dialer,
    node_id: String,
    node_key: String,
    control: ControlKey,
    link_pair: KeyPair,
    plane_link_key: Key,
}

impl Board {
    pub async fn enroll(dialer: Dialer, endpoint: Endpoint, setup_key: String, number: usize) -> Result<Self> {
        let (name, link_pair) = (format!("load-{number}"), KeyPair::from_secret(random()));
        let public_key = Json(&Signer::new(&random()).ok_or("no P-256 scalar")?.public()).to_string();
        let link_key = link_pair.public.to_string();
        let request = Request {
            setup_key: setup_key.as_str().into(),
            name: name.as_str().into(),
            os: "linux".into(),
            arch: "mipsel".into(),
            hostname: name.as_str().into(),
            agent_version: VERSION.into(),
            public_key: public_key.as_str().into(),
            link_key: Some(link_key.as_str().into()),
            profile: Some(Profile::Limpet1.name().into()),
            name_is_default: Some(true),
        };
        let body = Json(&request).to_string();
        let post = http::request(Method::POST, &endpoint, "/api/nodes/enroll");
        let post = post.header(header::CONTENT_TYPE, "application/json");
        let mut conn = dialer.connect(&endpoint).await?;
        let response = http::send(&mut *conn, post, Some(body.as_bytes())).await?;
        let (status, body) = (response.head.status(), response.bytes(16 * 1024).await?);
        if status != StatusCode::CREATED {
            return Err(socket::refusal(status, &body).into());
        }
        let reply: Reply<'_> = json::parse(str::from_utf8(&body)?).ok_or("the enrollment reply is malformed")?;
        Ok(Self {
            name,
            instance: u32::from_le_bytes(random()).into(),
            endpoint,
            dialer,
            node_id: reply.node_id.to_string(),
            node_key: reply.node_key.to_string(),
            control: json::parse(&reply.control_key.to_string()).ok_or("the plane's key is malformed")?,
            link_pair,
            plane_link_key: reply.link_key,
        })
    }

    pub async fn stay_linked(self) {
        let mut backoff = Backoff::default();
        loop {
            if let Err(error) = self.link(&mut backoff).await {
                eprintln!("{}: {error}", self.name);
            }
            Timer::after(Duration::from_millis(backoff.next_delay_ms(u32::from_le_bytes(random())).into())).await;
        }
    }

    async fn link(&self, backoff: &mut Backoff) -> Result<()> {
        let get = http::request(Method::GET, &self.endpoint, "/ws/node");
        let get = get.header(header::AUTHORIZATION, format!("Bearer {}", self.node_key));
        let socket = Socket::upgrade(self.dialer.connect(&self.endpoint).await?, get).await?;
        let identity = Identity {
            node_id: &self.node_id,
            node_key: &self.node_key,
            profile: Profile::Limpet1,
            control: self.control,
            link_pair: Some(self.link_pair),
            plane_link_key: Some(self.plane_link_key),
        };
        let mut out = Outgoing::default();
        let link = NodeLink::open(identity, &Entropy(random()), now(), &mut out).map_err(|close| close.to_string())?;
        let mut session = BoardSession::new(self, link);
        let (ended, goodbye) = socket::drive(socket, &mut session, out).await;
        goodbye.await;
        if session.link.is_established() {
            backoff.reset();
        }
        Err(ended.to_string().into())
    }
}
