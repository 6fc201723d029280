//! Keeping a link to the plane: dialing, backing off, and acting on how each link ends.

mod probe;
mod session;

use std::time::Instant;

use limpet_link::http::{self, Method, header};
use limpet_link::socket::{Ended, Socket};
use limpet_link::{DialError, random};
use limpet_wire::backoff::Backoff;
use limpet_wire::close::{self, Reaction};
use limpet_wire::json::{self, Text};
use limpet_wire::json_struct;
use limpet_wire::jti::JtiRing;
use limpet_wire::kx::KeyPair;
use limpet_wire::link::Profile;
use smol::future::or;

pub use self::probe::probe;
use crate::agent::Agent;
use crate::config::Config;
use crate::home::{FORMAT, Home};
use crate::{Result, child, log, update};

json_struct! {
    /// What the running agent leaves in RAM for `status`.
    pub struct State<'a> {
        version "version": u32,
        connected "connected": bool,
        /// The URL, or what went wrong.
        detail "detail": Text<'a>,
    }
}

const STATE: &str = "link.json";

/// Whether the running agent is connected, and where or why not.
pub fn state(home: &Home) -> (bool, String) {
    let text = std::fs::read_to_string(home.run.join(STATE)).unwrap_or_default();
    json::parse(&text)
        .map_or((false, "starting".into()), |state: State<'_>| (state.connected, state.detail.to_string()))
}

fn publish(home: &Home, connected: bool, detail: &str) {
    let state = crate::json(&State { version: FORMAT, connected, detail: detail.into() });
    let _ = limpet_link::files::write_private(&home.run.join(STATE), state.as_bytes());
}

/// An upgraded socket, and how it was reached.
struct Dialed<'a> {
    socket: Socket,
    node_key: &'a str,
    round_trip_ms: u64,
}

/// Dials the URL at `index`, with the previous key if the plane does not know the newest.
async fn dial(config: &Config, index: usize) -> Result<Dialed<'_>> {
    let given = config.socket_url.as_ref().filter(|_| index + 1 == config.route.urls.len());
    let endpoint = config.route.endpoint(given.unwrap_or(&config.route.urls[index]))?;
    let mut keys = std::iter::once(&config.node_key).chain(&config.previous_key).peekable();
    while let Some(node_key) = keys.next() {
        let conn = config.route.dialer(&endpoint).connect(&endpoint).await.map_err(|error| error.to_string())?;
        let request = http::request(Method::GET, &endpoint, if given.is_some() { "" } else { "/ws/node" });
        let started = Instant::now();
        let error = match Socket::upgrade(conn, request.header(header::AUTHORIZATION, format!("Bearer {node_key}")))
            .await
        {
            Ok(socket) => return Ok(Dialed { socket, node_key, round_trip_ms: started.elapsed().as_millis() as u64 }),
            Err(DialError::Refused(401, _)) if keys.peek().is_some() => continue,
            Err(error) => error,
        };
        return Err(match error {
            DialError::Refused(401, said) => format!(
                "{endpoint} does not know this board's key (401: {said}); \
                 run `limpet-agent configure --key` with a new one, or enroll again"
            ),
            DialError::Refused(status, said) => format!("{endpoint} refused the link ({status}): {said}"),
            other => other.to_string(),
        });
    }
    Err("this board has no key".into())
}

/// Dials until the agent is to stop, and returns what it should do last.
pub async fn keep_up(agent: &'static Agent) -> Box<dyn FnOnce() -> Result> {
    let (mut backoff, mut ring, mut complaints) = (Backoff::default(), None, Vec::new());
    publish(&agent.home, false, "connecting");
    loop {
        let outcome = try_each_url(agent, &mut ring, &mut complaints).await;
        if outcome == Round::Served {
            backoff.reset();
        }
        let delay_ms = backoff.next_delay_ms(u32::from_le_bytes(random()));
        or(agent.hang_up_asked(), child::sleep(delay_ms.into())).await;
        agent.take_hang_up();
        if let Some(last_act) = agent.take_last_act() {
            return last_act;
        }
    }
}

#[derive(PartialEq)]
enum Round {
    Served,
    Failed,
}

async fn try_each_url(agent: &'static Agent, ring: &mut Option<Box<JtiRing>>, complaints: &mut Vec<String>) -> Round {
    let mut complain = |complaint: String, after_link: bool| {
        publish(&agent.home, false, &complaint);
        // A day without a network must not fill the log with one line.
        if after_link || complaints.len() > 32 {
            *complaints = Vec::new();
        }
        if !complaints.contains(&complaint) {
            log::warn(&complaint);
            complaints.push(complaint);
        }
    };
    if let Err(error) = make_link_pair(agent) {
        complain(error, false);
    }
    let config = agent.config();
    if config.profile == Profile::Plain {
        ring.get_or_insert_with(new_ring);
    }
    for (index, url) in config.route.urls.iter().enumerate() {
        let undos = agent.undos_in_flight.borrow().clone();
        let mut settled_undos = crate::undo::armed(&agent.home);
        settled_undos.retain(|undo| !undos.contains(undo));
        let interrupted = async {
            agent.hang_up_asked().await;
            None
        };
        let dialed = match or(interrupted, Box::pin(async { Some(dial(&config, index).await) })).await {
            Some(Ok(dialed)) => dialed,
            Some(Err(error)) => {
                complain(error, false);
                continue;
            }
            None => break,
        };
        let (ended, established) =
            session::run(agent, &config, index, dialed, ring.as_deref_mut(), settled_undos).await;
        let account = format!("the link to {url} ended, {ended}");
        complain(account.clone(), established);
        let code = if let Ended::ByPeer(close) = &ended { close.code } else { close::NORMAL };
        match Reaction::to(code, config.profile, established) {
            Reaction::Redial => {}
            Reaction::DropPin => remember(agent, &|config| config.plane_link_key = None),
            Reaction::RollBackAndExit => {
                update::refused();
                agent.stop("shutdown", || Err(account + "; update the agent"));
            }
            Reaction::Exit => agent.stop("shutdown", || Err(account + "; another agent uses this board's identity")),
        }
        if established {
            // Clones that came straight back would evict each other without end.
            return if code == close::SUPERSEDED { Round::Failed } else { Round::Served };
        }
    }
    Round::Failed
}

// Built on the stack, which `limpet/1` boards should not pay for.
#[inline(never)]
fn new_ring() -> Box<JtiRing> {
    Box::default()
}

/// A node from before encrypted links stores a key pair, and only then claims it.
fn make_link_pair(agent: &Agent) -> Result {
    let config = agent.config();
    if config.link_pair.is_some() || config.plane_link_key.is_some() {
        return Ok(());
    }
    agent.configure(&mut |config| {
        config.link_pair = Some(KeyPair::from_secret(random()));
        Ok(())
    })
}

/// Stores a change that the link has brought. A failure only means that it is made again later.
fn remember(agent: &Agent, change: &dyn Fn(&mut Config)) {
    let stored = agent.configure(&mut |config| {
        change(config);
        Ok(())
    });
    stored.unwrap_or_else(|error| log::warn(&error));
}
