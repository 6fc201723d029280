//! Panes: programs on terminals that outlive their viewers, the link and the agent.

mod client;
mod commands;
mod launch;
mod pump;
mod records;
mod tmux;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use limpet_wire::command::is_pane_id;
use limpet_wire::event::{Event, PaneReport};
use limpet_wire::grid::Grid;
use limpet_wire::json::{List, Nullable, Text};
use limpet_wire::link::Profile;
use limpet_wire::time::Timestamp;
use smol::channel::{self, Receiver, Sender};
use smol::future::or;
use smol::lock::Mutex;

use self::client::{Keeper, Loan};
pub use self::commands::execute;
pub use self::pump::serve;
use self::pump::{Errand, Pump, Tail};
pub use self::records::writable_roots;
use self::records::{LOG, META};
use self::tmux::Tmux;
use crate::agent::{Agent, spawn};
use crate::home::{self, Home};
use crate::keeper::KEPT;
use crate::keeper::protocol::Request;
use crate::{Result, json};

/// How many ended panes keep their exit status and their log.
const MAX_ENDED: usize = 8;

#[derive(Default)]
pub struct Panes {
    all: RefCell<Vec<Rc<Pane>>>,
    ended: RefCell<VecDeque<(String, Option<i32>)>>,
    /// Some may wait for a pane that is yet to be launched.
    tails: RefCell<Vec<Rc<Tail>>>,
}

struct Pane {
    id: String,
    keeper: Keeper,
    tmux: Option<Tmux>,
    /// Set once the program has ended. The pane stays until a plane has been told.
    exit: Cell<Option<Option<i32>>>,
    errands: Sender<Errand>,
    loan: RefCell<Option<Rc<Loan>>>,
    /// Carries nothing: it closes when the pane is over, and that stops whatever still holds the terminal.
    over: (Sender<()>, Receiver<()>),
    retired: Mutex<bool>,
}

pub fn checked_id(id: Text<'_>) -> Result<String> {
    Some(id.to_string()).filter(|id| is_pane_id(id)).ok_or_else(|| "invalid subshell id".into())
}

fn keeper(home: &Home, id: &str) -> Keeper {
    Keeper(home.run.join("panes").join(id))
}

impl Panes {
    fn find(&self, id: &str) -> Option<Rc<Pane>> {
        self.all.borrow().iter().find(|pane| pane.id == id).cloned()
    }

    fn live(&self, id: &str) -> Result<Rc<Pane>> {
        self.find(id).filter(|pane| pane.exit.get().is_none()).ok_or_else(|| format!("no pane {id} is running"))
    }

    /// `None` unless the pane is known to have ended.
    fn exit(&self, id: &str) -> Option<Option<i32>> {
        let remembered = || self.ended.borrow().iter().find(|(ended, _)| ended == id).map(|(_, code)| *code);
        self.find(id).map_or_else(remembered, |pane| pane.exit.get())
    }

    fn row<'a>(&self, id: &'a str) -> PaneReport<'a> {
        let (alive, exit_code) = (self.live(id).is_ok(), Nullable(self.exit(id).flatten()));
        PaneReport { id: id.into(), alive, exit_code, title: None, command: None, capture: None }
    }
}

/// Takes over the panes of an earlier agent.
pub async fn adopt(agent: &'static Agent) {
    let home = &agent.home;
    for id in home::names_in(&home.run.join("panes")) {
        let socket = records::from_meta(home, &id, |meta| meta.tmux.then_some(meta.socket));
        let tmux = socket.map(|socket| Tmux::new(home, socket, &id));
        let mut exit = keeper(home, &id)
            .status()
            .await
            .map_or_else(|_| (!keeper(home, &id).is_listening()).then_some(None), |status| status.exit);
        if let Some(tmux) = &tmux {
            exit = tmux.probe().await.ok().and_then(|found| found.exit).or(exit);
        }
        watch(agent, id, tmux, exit);
    }
    let logs = records::ids(home, LOG).into_iter().filter(|id| agent.panes.find(id).is_none());
    logs.skip(MAX_ENDED).for_each(|id| records::remove(home, &id, LOG));
}

/// Lists a pane and starts its task, which lasts as long as its program.
fn watch(agent: &'static Agent, id: String, tmux: Option<Tmux>, exit: Option<Option<i32>>) {
    let (errands, inbox) = channel::bounded(8);
    let (keeper, exit, over) = (keeper(&agent.home, &id), Cell::new(exit), channel::bounded(1));
    let pane =
        Rc::new(Pane { id, keeper, tmux, exit, errands, loan: RefCell::default(), over, retired: Mutex::new(false) });
    agent.panes.all.borrow_mut().push(pane.clone());
    if pane.exit.get().is_some() {
        pane.over.0.close();
        return;
    }
    spawn(async move {
        let program_ends = async {
            let code = match &pane.tmux {
                Some(tmux) => Box::pin(tmux.exit()).await,
                None => pane.keeper.exit().await,
            };
            let _ = pane.errands.send(Errand::Finish(code)).await;
            smol::future::pending().await
        };
        let pumping = async { Some(Pump::new(&agent.panes, &pane, inbox).run().await) };
        let killed = async { pane.over.1.recv().await.ok().map(|()| None) };
        let Some(code) = or(killed, or(pumping, program_ends)).await else { return };
        pane.end(code);
        // Without a link, the keeper holds the status for the next report.
        let Some(link) = agent.link() else { return };
        Box::pin(pane.retire(agent)).await;
        agent.tell_maintenance(false).await;
        let at = Timestamp(limpet_link::now().wall_ms).to_string();
        link.send(&Event::Exit { id: pane.id.as_str().into(), code: Nullable(code), at: at.as_str().into() }).await;
    });
}

/// The `subshells_report` event. Ended panes are forgotten once it has named them.
pub fn report(agent: &'static Agent) -> String {
    let (panes, mut ids) = (&agent.panes, records::ids(&agent.home, META));
    for id in ids.iter().filter(|id| panes.find(id).is_none()) {
        records::remove(&agent.home, id, META);
    }
    for pane in panes.all.borrow().iter().cloned() {
        home::insert_sorted(&mut ids, pane.id.clone());
        if pane.exit.get().is_some() {
            spawn(async move { pane.retire(agent).await });
        }
    }
    // An `exit` event may have gone into a link that was already dead.
    if agent.config().profile == Profile::Limpet1 {
        panes.ended.borrow().iter().for_each(|(id, _)| home::insert_sorted(&mut ids, id.clone()));
    }
    panes.tails.take();
    let rows: Vec<_> = ids.iter().map(|id| panes.row(id)).collect();
    json(&Event::SubshellsReport { panes: List::Of(&rows) })
}

impl Pane {
    fn end(&self, code: Option<i32>) {
        self.exit.set(self.exit.get().or(Some(code)));
        self.loan.take();
        self.over.0.close();
    }

    /// Saves the log, closes the terminal, which hangs up on whatever still runs there, and forgets the pane.
    async fn retire(&self, agent: &Agent) {
        let mut retired = self.retired.lock().await;
        if std::mem::replace(&mut retired, true) {
            return;
        }
        let (home, panes) = (&agent.home, &agent.panes);
        if let Ok(log) = self.keeper.read(0, u32::MAX).await {
            let unkept = log.bytes.len().saturating_sub(KEPT);
            records::save(home, &self.id, LOG, log.from + unkept as u64, &log.bytes[unkept..]);
        }
        if let Some(tmux) = &self.tmux {
            tmux.kill().await;
        }
        let _ = self.keeper.ask(Request::Close).await;
        let _ = std::fs::remove_file(&self.keeper.0);
        records::remove(home, &self.id, META);
        panes.all.borrow_mut().retain(|pane| pane.id != self.id);
        panes.tails.borrow_mut().retain(|tail| tail.pane != self.id);
        let mut ended = panes.ended.borrow_mut();
        ended.push_back((self.id.clone(), self.exit.get().flatten()));
        if ended.len() > MAX_ENDED
            && let Some((oldest, _)) = ended.pop_front()
        {
            [LOG, META].iter().for_each(|kind| records::remove(home, &oldest, kind));
        }
    }

    async fn resize(&self, grid: Grid) -> Result {
        self.keeper.ask(Request::Resize(grid)).await?;
        match &self.tmux {
            Some(tmux) => Box::pin(tmux.resize(grid)).await,
            None => Ok(()),
        }
    }
}
