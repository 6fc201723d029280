//! What a simulated board says on its link.

use std::task::Context;

use limpet_link::Packet;
use limpet_link::socket::{Outgoing, Session};

use limpet_wire::PROTOCOL_VERSION;
use limpet_wire::close::Close;
use limpet_wire::command::{Command, UNSUPPORTED};
use limpet_wire::envelope::Verified;
use limpet_wire::event::{self, Answer, Event, Ready, ReadyTag};
use limpet_wire::json::{Json, Lenient, List, ToJson};
use limpet_wire::link::Message;
use limpet_wire::node::{NodeLink, Step};
use limpet_wire::stream::{Frame, Health, Lane, Note};
use limpet_wire::time::Now;

use crate::board::{Board, VERSION};

pub struct BoardSession<'a> {
    pub link: NodeLink<'a>,
    board: &'a Board,
}

impl<'a> BoardSession<'a> {
    pub fn new(board: &'a Board, link: NodeLink<'a>) -> Self {
        Self { link, board }
    }

    fn send(&mut self, packet: Packet, out: &mut Outgoing) {
        if let Some(message) = packet.seal(|buffer| self.link.seal(buffer)) {
            out.push(message);
        }
    }

    fn send_json(&mut self, event: &dyn ToJson, out: &mut Outgoing) {
        self.send(Packet::new(Json(event).to_string().as_bytes()), out);
    }

    fn greet(&mut self, out: &mut Outgoing) {
        let (name, url) = (self.board.name.as_str().into(), self.board.endpoint.to_string());
        let board = event::Board {
            model: "Simulated board".into(),
            firmware: "OpenWrt 24.10.0 r28427-6df0e3d02a".into(),
            target: "mipsel-unknown-linux-musl".into(),
            boot_id: name,
            instance: self.board.instance,
            policy: List::Of(&["terminal", "exec", "files", "forward", "service", "update", "ssh"].map(Into::into)),
            urls: List::Of(&[url.as_str().into()]),
            update: None,
        };
        let ready = Ready {
            kind: ReadyTag,
            agent_version: Some(VERSION.into()),
            protocol_version: PROTOCOL_VERSION,
            os: "linux".into(),
            arch: "mipsel".into(),
            hostname: name,
            data_dir: "/var/run/limpet/data".into(),
            capabilities: List::Of(&[]),
            self_invoke: None,
            home_dir: Some("/root".into()),
            runtime: Lenient(None),
            maintenance: Lenient(None),
            board: Lenient(Some(board)),
        };
        self.send_json(&ready, out);
        self.send_json(&Event::SubshellsReport { panes: List::Of(&[]) }, out);
    }

    fn obey(&mut self, verified: Verified<'_>, out: &mut Outgoing) {
        let outcome = match verified.command {
            Some(Command::Ping {} | Command::SetAllowedDirs { .. } | Command::OpenExec { .. }) => Ok(None),
            _ => Err(UNSUPPORTED),
        };
        self.send_json(&Answer { reference: verified.jti, outcome }, out);
        if let Some(Command::OpenExec { stream: id, .. }) = verified.command {
            let bytes = &postcard::to_allocvec(&Note::Exit(Some(0))).unwrap_or_default();
            self.send(Packet::frame(&Frame::Data { id, lane: Lane::Control, bytes }), out);
            self.send(Packet::frame(&Frame::End { id }), out);
        }
    }
}

impl Session for BoardSession<'_> {
    fn receive(&mut self, message: Message<'_>, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        match self.link.receive(message, now, None, out)? {
            Step::Established => self.greet(out),
            Step::Command(verified) => self.obey(verified, out),
            _ => {}
        }
        Ok(())
    }

    fn transmit(&mut self, _: &mut Context<'_>, _: &mut Outgoing) -> Result<(), Close> {
        Ok(())
    }

    fn deadline_ms(&self) -> u64 {
        self.link.deadline_ms()
    }

    /// Reports health with every heartbeat, which is the most that an agent does.
    fn tick(&mut self, now: Now, out: &mut Outgoing) -> Result<(), Close> {
        if self.link.tick(now, out)? {
            let (uptime_s, wall_s) = ((now.boot_ms / 1000) as u32, now.wall_ms / 1000);
            self.send(Packet::frame(&Frame::Health(Health { uptime_s, wall_s, ..Health::default() })), out);
        }
        Ok(())
    }

    fn heard(&mut self, now: Now, _total: u64) {
        self.link.heard(now);
    }
}
