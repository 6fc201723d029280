//! One copy between two places, carried on across lost links.

use std::cell::{Cell, RefCell};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use limpet_link::transfer::{self, Receiver, next_step, out_of_order, root_name};
use limpet_link::{Reset, Stream, timeout};
use limpet_wire::command::Command;
use limpet_wire::stream::{CANCELLED, Lane};
use limpet_wire::transfer::{Path as Name, Step};
use smol::Timer;
use smol::future::or;

use crate::cli::Client;

const RETRY_EVERY: Duration = Duration::from_millis(500);
/// How long a board has to confirm that it has cleaned up.
const WITHDRAWAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Remote {
    pub node: String,
    pub path: String,
}

#[derive(Clone)]
pub enum Route {
    Up(PathBuf, Remote),
    Down(Remote, PathBuf),
    Across(Remote, Remote),
}

#[derive(Default)]
pub struct Meter {
    pub done: AtomicU64,
    pub total: AtomicU64,
    pub stalled: AtomicBool,
}

/// What all the copies of one command share.
pub struct Copier<'a> {
    pub client: &'a Client,
    pub recursive: bool,
    /// How long a copy is tried again without getting further.
    pub patience: Duration,
    /// Closed to cancel them.
    pub stop: smol::channel::Receiver<()>,
}

struct Transfer<'a> {
    copier: &'a Copier<'a>,
    meter: &'a Meter,
    id: u64,
    receiver: RefCell<Option<Receiver>>,
    /// A node that is offline from the start is an error, not something to wait for.
    begun: Cell<bool>,
}

impl Copier<'_> {
    pub async fn copy(&self, route: &Route, meter: &Meter) -> Result<()> {
        let (receiver, begun) = Default::default();
        let copy = Transfer { copier: self, meter, id: crate::fleet::new_transfer_id(), receiver, begun };
        let (mut reached, mut since) = (None, Instant::now());
        loop {
            let Err(error) = copy.attempt(route).await else { return Ok(()) };
            let lost = error.downcast_ref().is_some_and(Reset::is_link_lost);
            if !copy.begun.get() || !(lost || super::may_pass(&error)) {
                return Err(error);
            }
            let done = Some(meter.done.load(Relaxed));
            if done != reached {
                (reached, since) = (done, Instant::now());
            }
            if since.elapsed() >= self.patience {
                bail!("gave up waiting to resume the copy: {error}");
            }
            meter.stalled.store(true, Relaxed);
            self.unless_stopped(async { Ok::<_, Reset>(Timer::after(RETRY_EVERY).await) }).await?;
        }
    }

    async fn unless_stopped<T, E: Into<anyhow::Error>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T> {
        let stopped = async {
            let _closed = self.stop.recv().await;
            Err(Reset(CANCELLED.into()).into())
        };
        or(stopped, async { work.await.map_err(Into::into) }).await
    }
}

impl Transfer<'_> {
    async fn attempt(&self, route: &Route) -> Result<()> {
        let Copier { client, recursive, .. } = *self.copier;
        let connect = async |remote: &Remote| self.copier.unless_stopped(client.streams(&remote.node)).await;
        let meter = self.meter;
        let progress = |done, total| meter.report(done, total);
        match route {
            Route::Up(source, target) => {
                let streams = connect(target).await?;
                let put = streams.open(|stream| Command::OpenPut { stream, path: target.text(), transfer: self.id })?;
                self.upload(&put, transfer::send(&put, source, recursive, &progress)).await
            }
            Route::Down(source, target) => {
                let streams = connect(source).await?;
                let get = streams.open(|stream| Command::OpenGet { stream, path: source.text(), recursive })?;
                let fresh = || Receiver::download(target.clone(), root_name(Path::new(&source.path)), recursive);
                let mut receiver = self.receiver.take().unwrap_or_else(fresh);
                self.begun.set(true);
                let received = self.copier.unless_stopped(receiver.run(&get, &progress)).await;
                self.receiver.replace(Some(receiver));
                received
            }
            Route::Across(source, target) => {
                let (from, to) = (connect(source).await?, connect(target).await?);
                let get = from.open(|stream| Command::OpenGet { stream, path: source.text(), recursive })?;
                let put = to.open(|stream| Command::OpenPut { stream, path: target.text(), transfer: self.id })?;
                self.upload(&put, self.relay(source, &get, &put)).await
            }
        }
    }

    async fn upload(&self, put: &Stream, sending: impl Future<Output = Result<(), Reset>>) -> Result<()> {
        self.begun.set(true);
        let sent = self.copier.unless_stopped(sending).await;
        if sent.as_ref().is_err_and(|error| !error.downcast_ref().is_some_and(Reset::is_link_lost)) {
            timeout(WITHDRAWAL, transfer::withdraw(put)).await;
        }
        sent
    }

    /// Joins one board's sender to another's receiver. The first has no more say in the root than in a download.
    async fn relay(&self, source: &Remote, get: &Stream, put: &Stream) -> Result<(), Reset> {
        let Some(Step::Offer { directory, bytes, fingerprint, .. }) = next_step(get).await?.note() else {
            return Err(out_of_order().into());
        };
        if directory && !self.copier.recursive {
            return Err(out_of_order().into());
        }
        let name = Name(root_name(Path::new(&source.path)).as_bytes());
        let (entries, offset) = transfer::offer(put, &Step::Offer { name, directory, bytes, fingerprint }).await?;
        get.note(&Step::Accept { entries, offset }).await?;
        let pass_on = async {
            loop {
                let chunk = next_step(get).await?;
                if chunk.note() == Some(Step::Done) {
                    return Ok(());
                }
                put.send(chunk.lane, &chunk.bytes).await?;
                let length = if chunk.lane == Lane::Data { chunk.bytes.len() as u64 } else { 0 };
                self.meter.report(self.meter.done.load(Relaxed) + length, bytes);
            }
        };
        or(pass_on, async { Err(put.aborted().await) }).await?;
        transfer::finish(put).await
    }
}

impl Remote {
    fn text(&self) -> limpet_wire::json::Text<'_> {
        self.path.as_str().into()
    }
}

impl Meter {
    fn report(&self, done: u64, total: u64) {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
        self.stalled.store(false, Relaxed);
    }
}
