//! One socket's life: the handshake, `ready`, then commands, stream frames and heartbeats.

use std::path::PathBuf;
use std::rc::Rc;
use std::task::{Context, Poll};

use limpet_link::socket::{self, Ended, Outgoing, drive};
use limpet_link::{Mux, Packet, now, random};
use limpet_wire::PROTOCOL_VERSION;
use limpet_wire::close::{self, Close};
use limpet_wire::envelope::Rejection;
use limpet_wire::event::{self, Board, Ready, ReadyTag, SelfInvoke};
use limpet_wire::json::{Lenient, List};
use limpet_wire::jti::JtiRing;
use limpet_wire::link::{Entropy, Message, Profile};
use limpet_wire::node::{NodeLink, Step};
use limpet_wire::stream::Frame;
use limpet_wire::time::Now;

use super::{Dialed, remember};
use crate::agent::{self, Agent, HangUp, Link};
use crate::config::Config;
use crate::policy::Policy;
use crate::{board, commands, json, log, panes, programs, service, sys, texts, undo, update};

/// How far the receive windows of all streams together may grow.
const WINDOW_BUDGET: u32 = 1 << 20;
/// About how long the commands that follow `ready` take.
const GREETING_MS: u64 = 250;
/// Past this in one heartbeat, the link is busy enough to keep spare buffers.
const BUSY_BYTES: u64 = 256 * 1024;
const BEATS_PER_HEALTH: u32 = 10;
const BEATS_PER_INVENTORY: u32 = 20;

struct Session<'a> {
    agent: &'static Agent,
    config: &'a Config,
    url_index: usize,
    wire: NodeLink<'a>,
    ring: Option<&'a mut JtiRing>,
    link: Rc<Link>,
    /// The undos whose commands had finished before this socket was dialed.
    settled_undos: Vec<PathBuf>,
    hang_up: Option<HangUp>,
    beats: u32,
    /// The link's byte count when it was first heard from after the last heartbeat.
    bytes_at_beat: Option<u64>,
}

/// Tells how the socket ended, and whether it had been established.
pub async fn run<'a>(
    agent: &'static Agent,
    config: &'a Config,
    url_index: usize,
    dialed: Dialed<'a>,
    ring: Option<&'a mut JtiRing>,
    settled_undos: Vec<PathBuf>,
) -> (Ended, bool) {
    let mut out = Outgoing::default();
    let (mut session, mut refusal);
    let mux = Mux::new(WINDOW_BUDGET);
    mux.set_round_trip(dialed.round_trip_ms);
    let link = Rc::new(Link { mux, url: config.route.urls[url_index].clone(), node_key: dialed.node_key.into() });
    let driven: &mut dyn socket::Session =
        match NodeLink::open(config.identity(dialed.node_key), &Entropy(random()), now(), &mut out) {
            Ok(wire) => {
                let link = link.clone();
                session = Session {
                    agent,
                    config,
                    url_index,
                    wire,
                    ring,
                    link,
                    settled_undos,
                    hang_up: None,
                    beats: 0,
                    bytes_at_beat: None,
                };
                &mut session
            }
            Err(close) => {
                refusal = Refusal(close);
                &mut refusal
            }
        };
    let (ended, goodbye) = drive(dialed.socket, driven, out).await;
    let established = agent.link().is_some();
    agent.set_link(None);
    link.mux.close();
    // Streams get their turn to clean up, even if the agent is about to exit.
    smol::future::zip(goodbye, crate::child::sleep(1)).await;
    (ended, established)
}

impl Session<'_> {
    fn send(&mut self, packet: Packet, out: &mut Outgoing) {
        if let Some(message) = packet.seal(|buffer| self.wire.seal(buffer)) {
            out.push(message);
        }
    }

    fn send_json(&mut self, text: &str, out: &mut Outgoing) {
        self.send(Packet::new(text.as_bytes()), out);
    }

    fn establish(&mut self, out: &mut Outgoing) {
        let (agent, config) = (self.agent, self.config);
        self.send_json(&ready(agent, config), out);
        self.send_json(&panes::report(agent), out);
        self.send_json(&json(&commands::Inventory), out);
        if config.profile == Profile::Limpet1 {
            self.send(Packet::frame(&Frame::Health(board::health(&agent.home))), out);
        }
        agent.set_link(Some(self.link.clone()));
        super::publish(&agent.home, true, &self.link.url);
        log::info(&format!("connected to {} ({})", self.link.url, config.profile.name()));
        agent::spawn(async {
            crate::child::sleep(GREETING_MS).await;
            sys::release_code();
        });
        self.settled_undos.drain(..).for_each(|file| undo::cancel(&file));
        if config.previous_key.is_some() && self.link.node_key == config.node_key {
            remember(agent, &|config| config.previous_key = None);
        }
        if config.url_on_trial && self.url_index == 0 {
            remember(agent, &|config| drop(config.set_urls(std::slice::from_ref(&self.link.url))));
        }
    }

    fn closing(&self) -> Result<(), Close> {
        self.hang_up.map_or(Ok(()), |asked| Err(Close::new(close::NORMAL, asked.reason)))
    }
}

impl socket::Session for Session<'_> {
    fn receive(&mut self, message: Message<'_>, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        match self.wire.receive(message, now, self.ring.as_deref_mut(), out)? {
            Step::Stream(frame) => return self.link.mux.receive(frame),
            Step::Command(verified) => {
                if let Some(answer) = commands::receive(self.agent, &self.link, &verified) {
                    self.send_json(&answer, out);
                }
            }
            Step::Rejected(rejection) => {
                log::warn(&format!("refused a command: {}", rejection.reason()));
                if let Rejection::Replay(jti) = rejection
                    && let Some(answer) = self.agent.queue.cached(jti)
                {
                    self.send_json(&answer, out);
                }
            }
            Step::Established => self.establish(out),
            Step::Paired(key) => remember(self.agent, &|config| config.plane_link_key = Some(key)),
            Step::Oversize => log::warn("dropped a frame of more than 1 MiB"),
            Step::Heartbeat | Step::Nothing => {}
        }
        Ok(())
    }

    fn transmit(&mut self, context: &mut Context<'_>, out: &mut Outgoing) -> Result<(), Close> {
        while !out.is_full() {
            let Some(packet) = self.link.mux.next(context) else { return self.closing() };
            self.send(packet, out);
        }
        Ok(())
    }

    fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<Close> {
        self.hang_up = self.agent.poll_hang_up(context);
        Poll::Pending
    }

    fn deadline_ms(&self) -> u64 {
        self.wire.deadline_ms().min(self.hang_up.map_or(u64::MAX, |asked| asked.deadline_ms))
    }

    fn tick(&mut self, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        self.closing()?;
        if !self.wire.tick(now, out)? {
            return Ok(());
        }
        (self.beats, self.bytes_at_beat) = (self.beats.wrapping_add(1), None);
        if self.config.profile == Profile::Plain && self.beats >= update::QUIET_BEATS {
            update::accepted();
        }
        match self.config.profile {
            Profile::Limpet1 if self.beats.is_multiple_of(BEATS_PER_HEALTH) => {
                self.send(Packet::frame(&Frame::Health(board::health(&self.agent.home))), out);
            }
            Profile::Plain if self.beats.is_multiple_of(BEATS_PER_INVENTORY) => {
                self.send_json(&json(&commands::Inventory), out);
            }
            _ => {}
        }
        if self.beats.is_multiple_of(BEATS_PER_HEALTH) {
            sys::release_code();
        }
        agent::spawn(self.agent.tell_maintenance(false));
        Ok(())
    }

    fn heard(&mut self, now: Now, total: u64) {
        self.wire.heard(now);
        sys::recycle(total - *self.bytes_at_beat.get_or_insert(total) > BUSY_BYTES);
    }
}

fn ready(agent: &Agent, config: &Config) -> String {
    let (hostname, data_dir, home_dir) = (board::hostname(), agent.home.data(), programs::user_home());
    let binary = update::install::installed().unwrap_or_default();
    let maintenance = agent.share_maintenance();
    let (model, firmware, target, boot_id) =
        (board::model(), board::firmware(), update::stamp().target, board::boot_id());
    let policy = Policy::load(&agent.home).map(|policy| policy.class_names()).unwrap_or_default();
    let urls = texts(&config.route.urls);
    let last_update = update::stored_record(&agent.home);
    let board = Board {
        model: model.as_str().into(),
        firmware: firmware.as_str().into(),
        target: target.into(),
        boot_id: boot_id.as_str().into(),
        instance: agent.instance,
        policy: List::Of(&policy),
        urls: List::Of(&urls),
        update: update::report(&last_update),
    };
    let (data_dir, binary) = (data_dir.to_string_lossy(), binary.to_string_lossy());
    let ready = Ready {
        kind: ReadyTag,
        agent_version: Some(crate::version().into()),
        protocol_version: PROTOCOL_VERSION,
        os: "linux".into(),
        arch: board::arch().into(),
        hostname: hostname.as_str().into(),
        data_dir: (*data_dir).into(),
        capabilities: List::Of(&["uploads".into()]),
        self_invoke: Some(SelfInvoke { command: (*binary).into(), args: List::Of(&[]) }),
        home_dir: Some(home_dir.as_str().into()),
        runtime: Lenient(None),
        maintenance: Lenient(
            maintenance
                .as_ref()
                .map(|state| event::Maintenance { on: state.on, changed_at: (*state.changed_at).into() }),
        ),
        board: Lenient((config.profile == Profile::Limpet1).then_some(board)),
    };
    service::with_runtime(agent, |runtime| json(&Ready { runtime: Lenient(Some(runtime)), ..ready }))
}

/// A session that only says why there cannot be one.
struct Refusal(Close);

impl socket::Session for Refusal {
    fn receive(&mut self, _: Message<'_>, _: Now, _: &mut Outgoing) -> Result<(), Close> {
        Err(self.0.clone())
    }

    fn transmit(&mut self, _: &mut Context<'_>, _: &mut Outgoing) -> Result<(), Close> {
        Err(self.0.clone())
    }

    fn deadline_ms(&self) -> u64 {
        0
    }

    fn tick(&mut self, _: Now, _: &mut Outgoing) -> Result<(), Close> {
        Err(self.0.clone())
    }

    fn heard(&mut self, _: Now, _: u64) {}
}
