//! A pane's fast path. While anyone watches, one task reads the borrowed terminal and fans out to streams and tails.

use std::cell::Cell;
use std::rc::Rc;

use base64ct::{Base64, Encoding};
use limpet_link::pump::{with_buffer, write_all};
use limpet_link::{Reset, Stream};
use limpet_wire::event::Event;
use limpet_wire::grid::Grid;
use limpet_wire::stream::{Lane, MAX_CHUNK, Note};
use rustix::io::Errno;
use smol::channel::Receiver;
use smol::future::{or, pending, yield_now};

use super::client::Loan;
use super::{Pane, Panes, records};
use crate::agent::{Agent, Link};
use crate::keeper::protocol::Request;
use crate::{Result, exec, log};

/// A terminal buffers far less. Anything beyond comes from a process that the ended program left behind.
const LAST_WORDS: u64 = 512 * 1024;

/// Less than this from an idle terminal is an echo, and is sent without looking for more.
const ECHO: usize = 16;

/// Work that must fall between two reads of the terminal.
pub enum Errand {
    Replay(Rc<Stream>),
    Fit(Rc<Stream>, Grid),
    Leave(Rc<Stream>),
    TailsChanged,
    Finish(Option<i32>),
}

/// A protocol 14 subscription, served as `output` events.
pub struct Tail {
    pub sub_id: String,
    pub pane: String,
    pub link: Rc<Link>,
    pub next: Cell<u64>,
}

impl Tail {
    /// Sends what is new to this tail of the bytes at `offset`.
    pub async fn deliver(&self, offset: u64, bytes: &[u8]) {
        let (from, to) = (self.next.get().max(offset), offset + bytes.len() as u64);
        if from < to {
            self.next.set(to);
            let base64 = Base64::encode_string(&bytes[(from - offset) as usize..]);
            let (id, sub_id) = (self.pane.as_str().into(), self.sub_id.as_str().into());
            self.link.send(&Event::Output { id, sub_id, from, to, base64: base64.as_str().into() }).await;
        }
    }
}

pub struct Pump<'a> {
    panes: &'a Panes,
    pane: &'a Pane,
    inbox: Receiver<Errand>,
    streams: Vec<Rc<Stream>>,
    /// How much output has been read.
    offset: u64,
    /// How much has been copied since the keeper was last nudged, and how much should be.
    unnudged: usize,
    nudge_at: usize,
    terminal: Terminal,
}

#[derive(Clone, Copy, PartialEq)]
enum Terminal {
    MayHaveMore,
    Empty,
    Closed,
}

impl<'a> Pump<'a> {
    pub fn new(panes: &'a Panes, pane: &'a Pane, inbox: Receiver<Errand>) -> Self {
        Self { panes, pane, inbox, streams: Vec::new(), offset: 0, unnudged: 0, nudge_at: 0, terminal: Terminal::Empty }
    }

    /// Returns the program's exit status, once its last output has been passed on.
    pub async fn run(&mut self) -> Option<i32> {
        let mut errand = Some(Errand::TailsChanged);
        loop {
            match errand {
                Some(Errand::Finish(code)) => {
                    Box::pin(self.finish()).await;
                    return code;
                }
                Some(errand) => {
                    Box::pin(self.attend(errand)).await.unwrap_or_else(|error| log::debug(format_args!("{error}")))
                }
                None => self.pass_on().await,
            }
            if self.streams.is_empty() && self.tails().is_empty() {
                self.pane.loan.take();
            }
            errand = or(async { self.inbox.recv().await.ok() }, async {
                self.output_can_move().await;
                None
            })
            .await;
        }
    }

    fn loan(&self) -> Option<Rc<Loan>> {
        self.pane.loan.borrow().clone()
    }

    fn tails(&self) -> Vec<Rc<Tail>> {
        let all = self.panes.tails.borrow();
        all.iter().filter(|tail| tail.pane == self.pane.id && !tail.link.mux.is_closed()).cloned().collect()
    }

    async fn output_can_move(&self) {
        match (self.loan(), self.terminal) {
            (Some(loan), Terminal::Empty) => loan.terminal.readable().await,
            (Some(_), Terminal::MayHaveMore) => yield_now().await,
            _ => pending().await,
        }
        self.room().await;
    }

    /// The slowest stream sets the pace, so a slow link holds back the program and fills no memory.
    async fn room(&self) -> usize {
        let mut least = MAX_CHUNK;
        for stream in &self.streams {
            least = stream.room().await.map_or(least, |room| room.min(least));
        }
        least
    }

    /// Reads one batch, and gives it to every stream, the keeper and every tail.
    async fn pass_on(&mut self) {
        let Some(loan) = self.loan() else { return };
        let (room, tails, offset) = (self.room().await, self.tails(), self.offset);
        let (copied, batch) = with_buffer(|buffer| {
            let length = self.read_batch(&loan, &mut buffer[..room]);
            let batch = &buffer[..length];
            if batch.is_empty() {
                return (0, Vec::new());
            }
            self.streams.iter().for_each(|stream| stream.push(Lane::Data, batch));
            self.offset += length as u64;
            self.unnudged += length;
            let copied = rustix::io::write(&loan.copy, batch).unwrap_or(0);
            if copied == length && tails.is_empty() { (0, Vec::new()) } else { (copied, batch.to_vec()) }
        });
        if copied < batch.len() || self.unnudged >= self.nudge_at {
            self.unnudged = 0;
            loan.nudge();
        }
        // This fails only if the keeper has died, which ends the pane.
        let _ = write_all(&loan.copy, &batch[copied..]).await;
        // A tail that is behind has just started, and catches up through its errand.
        for tail in tails.iter().filter(|tail| tail.next.get() >= offset) {
            tail.deliver(offset, &batch).await;
        }
    }

    /// A terminal gives at most 4 KiB at a time.
    fn read_batch(&mut self, loan: &Loan, buffer: &mut [u8]) -> usize {
        let (mut length, was_idle) = (0, self.terminal == Terminal::Empty);
        self.terminal = Terminal::MayHaveMore;
        while length < buffer.len() && self.terminal == Terminal::MayHaveMore {
            let result = rustix::io::read(&loan.terminal, &mut buffer[length..]);
            let enough = if was_idle && length == 0 { ECHO } else { 0 };
            loan.terminal.did_read(result, enough);
            match result {
                Ok(read @ 1..) if read < enough => (length, self.terminal) = (read, Terminal::Empty),
                Ok(read @ 1..) => length += read,
                Err(Errno::AGAIN | Errno::INTR) => self.terminal = Terminal::Empty,
                Ok(0) | Err(_) => self.terminal = Terminal::Closed,
            }
        }
        length
    }

    async fn borrow(&mut self) -> Result {
        if self.loan().is_none() {
            let (loan, offset) = self.pane.keeper.borrow().await?;
            self.nudge_at = rustix::pipe::fcntl_getpipe_size(&loan.copy).unwrap_or(4096) / 2;
            (self.offset, self.unnudged, self.terminal) = (offset, 0, Terminal::Empty);
            self.pane.loan.replace(Some(Rc::new(loan)));
        }
        Ok(())
    }

    async fn attend(&mut self, errand: Errand) -> Result {
        match errand {
            Errand::Replay(stream) => self.replay(&stream).await.inspect_err(|error| stream.reset(error))?,
            Errand::Fit(stream, grid) => {
                let grid = Grid::bounded(grid.cols.into(), grid.rows.into());
                let real = match self.pane.resize(grid).await {
                    Ok(()) => grid,
                    Err(_) => self.pane.keeper.status().await?.grid,
                };
                let _ = stream.note(&Note::Sized(real)).await;
            }
            Errand::Leave(stream) => self.streams.retain(|other| !Rc::ptr_eq(other, &stream)),
            Errand::TailsChanged | Errand::Finish(_) => {
                for tail in self.tails() {
                    self.borrow().await?;
                    if tail.next.get() < self.offset {
                        let missed = self.pane.keeper.read(tail.next.get(), u32::MAX).await?;
                        tail.deliver(missed.from, &missed.bytes).await;
                    }
                }
            }
        }
        Ok(())
    }

    async fn replay(&mut self, stream: &Rc<Stream>) -> Result {
        self.borrow().await?;
        let (grid, screen) = self.pane.keeper.screen(Request::Replay).await?;
        send_screen(stream, grid, &screen).await.map_err(|reset| reset.0)?;
        if !self.streams.iter().any(|other| Rc::ptr_eq(other, stream)) {
            self.streams.push(stream.clone());
        }
        Ok(())
    }

    async fn finish(&mut self) {
        while let Ok(errand) = self.inbox.try_recv() {
            let _ = self.attend(errand).await;
        }
        let enough = self.offset + LAST_WORDS;
        self.terminal = Terminal::MayHaveMore;
        while self.loan().is_some() && self.terminal == Terminal::MayHaveMore && self.offset < enough {
            self.pass_on().await;
        }
        self.streams.clear();
    }
}

async fn send_screen(stream: &Stream, grid: Grid, screen: &[u8]) -> Result<(), Reset> {
    stream.note(&Note::Sized(grid)).await?;
    stream.send(Lane::Screen, screen).await?;
    stream.note(&Note::Replayed).await
}

/// `open_pane`: takes keys and notes from the stream, and ends it with the exit status.
pub async fn serve(agent: &'static Agent, id: String, stream: Stream) {
    let (stream, mut asked_for_screen) = (Rc::new(stream), false);
    let pane = agent.panes.find(&id);
    if let Some(pane) = &pane {
        let over = async { pane.over.1.recv().await.is_err() };
        let left = async {
            or(async { drop(stream.aborted().await) }, listen(pane, &stream, &mut asked_for_screen)).await;
            false
        };
        if !or(over, left).await {
            stream.end();
            return drop(pane.errands.send(Errand::Leave(stream)).await);
        }
    }
    let Some(code) = pane.as_ref().map_or_else(|| agent.panes.exit(&id), |pane| pane.exit.get()) else {
        return stream.reset(&format!("no pane {id} is running"));
    };
    // A program may end before its first viewer has arrived, who still wants to know what it said.
    if !asked_for_screen {
        let held = match &pane {
            Some(pane) => pane.keeper.read(0, u32::MAX).await.ok(),
            None => None,
        };
        let log = held.unwrap_or_else(|| records::read_log(&agent.home, &id, 0, u32::MAX));
        let _ = send_screen(&stream, Grid::DEFAULT, &log.bytes).await;
    }
    exec::finish(&stream, Note::Exit(code)).await;
}

async fn listen(pane: &Pane, stream: &Rc<Stream>, asked_for_screen: &mut bool) {
    while let Ok(Some(chunk)) = stream.recv().await {
        let loan = pane.loan.borrow().clone();
        match (chunk.lane, chunk.note(), loan) {
            (Lane::Data, _, Some(loan)) => drop(loan.terminal.write_all(&chunk.bytes).await),
            (Lane::Data, _, None) => drop(Box::pin(pane.keeper.ask(Request::Type(&chunk.bytes))).await),
            (_, Some(Note::Fit(grid)), _) => drop(pane.errands.send(Errand::Fit(stream.clone(), grid)).await),
            (_, Some(Note::Replay), _) => {
                *asked_for_screen |= pane.errands.send(Errand::Replay(stream.clone())).await.is_ok()
            }
            _ => {}
        }
    }
}
