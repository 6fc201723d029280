//! The running agent: its state, its tasks and its signals.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::Read;
use std::path::PathBuf;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use limpet_link::{Mux, Packet};
use limpet_wire::MAX_PLAINTEXT;
use limpet_wire::event::Event;
use limpet_wire::json::ToJson;
use smol::{Async, LocalExecutor};

use crate::commands::Queue;
use crate::config::Config;
use crate::files::Uploads;
use crate::home::Home;
use crate::panes::Panes;
use crate::settings::Maintenance;
use crate::{Context, Result, child, enroll, firstboot, json, link, log, service, undo, update};

/// How long a link that is being closed may take to send what it holds.
const FLUSH_MS: u64 = 2000;

thread_local!(static EXECUTOR: &'static LocalExecutor<'static> = Box::leak(Box::default()));

/// Starts a task. Boxed, so that the executor's code is in the binary once.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    fn boxed(task: Pin<Box<dyn Future<Output = ()>>>) {
        EXECUTOR.with(|executor| executor.spawn(task).detach());
    }
    boxed(Box::pin(task));
}

/// Runs `work`, and all spawned tasks meanwhile.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    fn boxed(work: Pin<Box<dyn Future<Output = ()> + '_>>) {
        limpet_link::block_on(EXECUTOR.with(|executor| *executor).run(work));
    }
    let mut output = None;
    boxed(Box::pin(async { output = Some(work.await) }));
    output.expect("the work has finished")
}

pub struct Agent {
    pub home: Home,
    /// Random for each run, which is how the plane tells clones apart.
    pub instance: u64,
    pub started_ms: u64,
    pub queue: Queue,
    pub panes: Panes,
    pub uploads: Uploads,
    /// The undos whose commands have not finished, so that no link may cancel them yet.
    pub undos_in_flight: RefCell<Vec<PathBuf>>,
    config: RefCell<Rc<Config>>,
    link: RefCell<Option<Rc<Link>>>,
    told_maintenance: RefCell<Option<Maintenance>>,
    hang_up: Cell<Option<HangUp>>,
    link_task: Cell<Option<Waker>>,
    last_act: Cell<Option<LastAct>>,
}

type LastAct = Box<dyn FnOnce() -> Result>;

/// An established link.
pub struct Link {
    pub mux: Mux,
    pub url: String,
    pub node_key: String,
}

#[derive(Clone, Copy)]
pub struct HangUp {
    pub reason: &'static str,
    pub deadline_ms: u64,
}

impl Link {
    /// Sends an event once there is room. False means that the link has gone.
    pub async fn send(&self, event: &dyn ToJson) -> bool {
        let text = json(event);
        text.len() > MAX_PLAINTEXT || self.mux.send(Packet::new(text.as_bytes())).await
    }
}

/// `limpet-agent run`.
pub fn run(home: Home) -> Result {
    if service::is_supervised() {
        firstboot::settle(&home);
    }
    let config = Config::load(&home)?;
    home.prepare_run()?;
    // Other verbs signal whoever holds the lock, so the handlers come first.
    let signals = Signals::catch().context("cannot catch signals")?;
    let lock = home.lock()?;
    log::start(&home);
    log::set_debug(config.debug);
    log::info(&format!("limpet-agent {} starting as {}", crate::version(), config.name));
    enroll::wait_for_entropy();
    update::tidy(&home);
    let agent: &'static Agent = Box::leak(Box::new(Agent {
        // JavaScript reads 53 bits.
        instance: u64::from_le_bytes(limpet_link::random()) >> 11,
        started_ms: limpet_link::now().wall_ms,
        queue: Queue::new(),
        panes: Panes::default(),
        uploads: Uploads::new(&home),
        undos_in_flight: RefCell::default(),
        config: RefCell::new(Rc::new(config)),
        link: RefCell::default(),
        told_maintenance: RefCell::default(),
        hang_up: Cell::default(),
        link_task: Cell::default(),
        last_act: Cell::default(),
        home,
    }));
    undo::resume(agent);
    signals.serve(agent).context("cannot catch signals")?;
    spawn(agent.queue.serve(agent));
    let last_act = block_on(async {
        crate::panes::adopt(agent).await;
        link::keep_up(agent).await
    });
    agent.uploads.abandon();
    crate::transfer::abandon();
    drop(lock);
    last_act()
}

/// Starts a task that calls `handler` at each signal on a `signal_pipe`.
pub fn serve_signals(pipe: Async<std::os::unix::net::UnixStream>, handler: impl Fn() + 'static) {
    spawn(async move {
        while pipe.read_with(|mut pipe| pipe.read(&mut [0; 64])).await.is_ok() {
            handler();
        }
    });
}

type Handler = fn(&'static Agent);

struct Signals(Vec<(std::os::unix::net::UnixStream, Handler)>);

impl Signals {
    fn catch() -> std::io::Result<Self> {
        let handlers: [(&[i32], Handler); 4] = [
            (&[libc::SIGCHLD], |_| child::reap()),
            (&[libc::SIGTERM, libc::SIGINT], |agent| agent.stop("shutdown", || Ok(()))),
            (&[libc::SIGHUP], Agent::reload),
            (&[libc::SIGUSR1], |agent| spawn(agent.tell_maintenance(false))),
        ];
        let mut caught = Vec::new();
        for (signals, handler) in handlers {
            caught.push((child::signal_pipe(signals)?, handler));
        }
        Ok(Self(caught))
    }

    fn serve(self, agent: &'static Agent) -> std::io::Result<()> {
        for (pipe, handler) in self.0 {
            serve_signals(Async::new(pipe)?, move || handler(agent));
        }
        Ok(())
    }
}

impl Agent {
    pub fn config(&self) -> Rc<Config> {
        self.config.borrow().clone()
    }

    /// Changes the configuration, on flash first. It starts from the file, which `configure` may have changed.
    pub fn configure(&self, change: &mut dyn FnMut(&mut Config) -> Result) -> Result {
        let mut config = Config::load(&self.home)?;
        change(&mut config)?;
        config.save(&self.home)?;
        self.adopt(config);
        Ok(())
    }

    fn adopt(&self, config: Config) {
        log::set_debug(config.debug);
        self.config.replace(Rc::new(config));
    }

    fn reload(&'static self) {
        match Config::load(&self.home) {
            Ok(config) => self.adopt(config),
            Err(error) if Config::exists(&self.home) => log::warn(&error),
            Err(error) => return self.stop("shutdown", || Err(error)),
        }
        spawn(async {
            // The verb that signalled may have been run over this link, and its exit status is yet to be sent.
            child::sleep(if self.link().is_some() { 250 } else { 0 }).await;
            self.relink("reconfigured");
        });
    }

    pub fn link(&self) -> Option<Rc<Link>> {
        self.link.borrow().clone()
    }

    pub fn set_link(&self, link: Option<Rc<Link>>) {
        self.link.replace(link);
    }

    /// Sends what is queued, closes the link and dials again at once.
    pub fn relink(&self, reason: &'static str) {
        let asked = HangUp { reason, deadline_ms: limpet_link::now().boot_ms + FLUSH_MS };
        self.hang_up.set(self.hang_up.get().or(Some(asked)));
        self.link_task.take().into_iter().for_each(Waker::wake);
    }

    /// Sends what is queued, the running command's result included, closes the link and ends `run` with `last_act`.
    pub fn stop(&self, reason: &'static str, last_act: impl FnOnce() -> Result + 'static) {
        self.last_act.set(Some(Box::new(last_act)));
        self.relink(reason);
    }

    /// For the link's task alone, as are the next three.
    pub fn poll_hang_up(&self, context: &task::Context<'_>) -> Option<HangUp> {
        self.link_task.set(Some(context.waker().clone()));
        self.hang_up.get()
    }

    pub async fn hang_up_asked(&self) {
        poll_fn(|context| self.poll_hang_up(context).map_or(Poll::Pending, |_| Poll::Ready(()))).await;
    }

    pub fn take_hang_up(&self) -> bool {
        self.hang_up.take().is_some()
    }

    pub fn take_last_act(&self) -> Option<LastAct> {
        self.last_act.take()
    }

    /// The maintenance state, which the caller is about to tell the plane or has just heard from it.
    pub fn share_maintenance(&self) -> Option<Maintenance> {
        let state = Maintenance::load(&self.home);
        self.told_maintenance.replace(state.clone());
        state
    }

    /// Sends a `maintenance` event if the state is news, or `always`.
    pub async fn tell_maintenance(&self, always: bool) {
        let told = self.told_maintenance.borrow().clone();
        if let Some(link) = self.link()
            && let Some(state) = self.share_maintenance().filter(|state| always || Some(state) != told.as_ref())
        {
            link.send(&Event::Maintenance { on: state.on, changed_at: state.changed_at.as_str().into() }).await;
        }
    }
}
