//! A handshake for its own sake. It stops before `ready`, so on `limpet/1` it evicts nobody.

use std::task::Context;

use limpet_link::socket::{Outgoing, Session, drive};
use limpet_link::{now, random};
use limpet_wire::close::{self, Close};
use limpet_wire::link::{Entropy, Message};
use limpet_wire::node::{NodeLink, Step};
use limpet_wire::time::Now;

use crate::Result;
use crate::config::Config;

struct Probe<'a>(NodeLink<'a>);

/// Checks that the URL at `index` leads to this board's plane, and that the plane knows the board.
pub async fn probe(config: &Config, index: usize) -> Result {
    if config.plane_link_key.is_none() {
        return Err("this board has no link key from its plane yet; `limpet-agent run` gets one".into());
    }
    let dialed = super::dial(config, index).await?;
    let mut out = Outgoing::default();
    let opened = NodeLink::open(config.identity(dialed.node_key), &Entropy(random()), now(), &mut out);
    let mut probe = Probe(opened.map_err(|close| close.to_string())?);
    let (ended, goodbye) = drive(dialed.socket, &mut probe as &mut dyn Session, out).await;
    goodbye.await;
    if probe.0.is_established() { Ok(()) } else { Err(format!("{} was {ended}", config.route.urls[index])) }
}

impl Session for Probe<'_> {
    fn receive(&mut self, message: Message<'_>, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        match self.0.receive(message, now, None, out)? {
            Step::Established => Err(Close::new(close::NORMAL, "status probe")),
            _ => Ok(()),
        }
    }

    fn transmit(&mut self, _: &mut Context<'_>, _: &mut Outgoing) -> Result<(), Close> {
        Ok(())
    }

    fn deadline_ms(&self) -> u64 {
        self.0.deadline_ms()
    }

    fn tick(&mut self, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        self.0.tick(now, out).map(drop)
    }

    fn heard(&mut self, now: Now, _: u64) {
        self.0.heard(now);
    }
}
