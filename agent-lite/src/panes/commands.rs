//! Protocol 14's pane commands.

use std::cell::Cell;
use std::rc::Rc;

use base64ct::{Base64, Encoding};
use limpet_wire::answer::{Cursor, LogSlice, PromptDelivered};
use limpet_wire::command::{Command, UNSUPPORTED};
use limpet_wire::event::PaneReport;
use limpet_wire::grid::Grid;
use limpet_wire::json::{List, Nullable, Text};

use super::pump::{Errand, Tail};
use super::records::{self, META};
use super::{Pane, checked_id};
use crate::agent::{Agent, Link};
use crate::commands::Outcome;
use crate::keeper::protocol::{Request, Slice, Status};
use crate::{Result, child, json};

const MAX_TAILS: usize = 256;
const MAX_HISTORY: u64 = 2000;
const MAX_PROBE_BYTES: usize = 983_040;
/// `prompt_deliver` holds up the queue while it waits.
const MAX_SETTLE_MS: u64 = 120_000;

pub async fn execute(agent: &'static Agent, link: &Rc<Link>, command: Command<'_>) -> Outcome {
    let live = |id| agent.panes.live(&checked_id(id)?);
    match command {
        Command::Launch { .. } => Box::pin(super::launch::launch(agent, command)).await?,
        Command::Terminate { id } => kill(agent, &*live(id)?).await,
        Command::Kill { id } => {
            if let Some(pane) = agent.panes.find(&checked_id(id)?) {
                kill(agent, &pane).await;
            }
        }
        Command::Input { id, data } => drop(live(id)?.keeper.ask(Request::Type(data.to_string().as_bytes())).await?),
        Command::Resize { id, cols, rows } => live(id)?.resize(Grid::bounded(cols.0, rows.0)).await?,
        Command::TailStart { id, sub_id, from } => {
            let (sub_id, pane, link) = (sub_id.to_string(), checked_id(id)?, link.clone());
            start_tail(agent, Tail { sub_id, pane, link, next: Cell::new(from) }).await?;
        }
        Command::TailStop { sub_id } => agent.panes.tails.borrow_mut().retain(|tail| sub_id != tail.sub_id.as_str()),
        _ => return look(agent, command).await.map(Some),
    }
    Ok(None)
}

/// The commands that answer with data.
async fn look(agent: &Agent, command: Command<'_>) -> Result<String> {
    Ok(match command {
        Command::Capture { id, lines } => {
            let pane = agent.panes.live(&checked_id(id)?)?;
            json(&capture(&pane, lines.map_or(0, |lines| lines.0.min(MAX_HISTORY) as u32)).await?.as_str())
        }
        Command::PaneSize { id } => json(&Nullable(status(agent, &checked_id(id)?).await.map(|status| status.grid))),
        Command::PaneCursor { id } => {
            let cursor = status(agent, &checked_id(id)?).await.map(|status| status.cursor);
            json(&Nullable(cursor.map(|(x, y)| Cursor { x, y })))
        }
        Command::LogRead { id, from, most } => {
            let slice = read_log(agent, &checked_id(id)?, from, most.0.try_into().unwrap_or(u32::MAX)).await;
            let (base64, next) = (Base64::encode_string(&slice.bytes), slice.from + slice.bytes.len() as u64);
            json(&LogSlice { base64: base64.as_str().into(), next, size: slice.size })
        }
        Command::PromptDeliver { id, text, settle_ms, poll_ms } => {
            let delivered = deliver(agent, &checked_id(id)?, text, settle_ms.0.min(MAX_SETTLE_MS), poll_ms.0).await;
            json(&PromptDelivered { delivered: delivered.is_some() })
        }
        Command::Probe { ids } => probe(agent, ids).await?,
        _ => return Err(UNSUPPORTED.into()),
    })
}

/// No `exit` event follows, and the meta file stays until the next report.
async fn kill(agent: &Agent, pane: &Pane) {
    let meta = std::fs::read(records::path(&agent.home, &pane.id, META));
    pane.end(None);
    pane.retire(agent).await;
    if let Ok(meta) = meta {
        records::save(&agent.home, &pane.id, META, 0, &meta);
    }
}

async fn status(agent: &Agent, id: &str) -> Option<Status> {
    agent.panes.live(id).ok()?.keeper.status().await.ok()
}

async fn capture(pane: &Pane, history: u32) -> Result<String> {
    Ok(String::from_utf8_lossy(&pane.keeper.screen(Request::Capture(history)).await?.1).into())
}

async fn read_log(agent: &Agent, id: &str, from: u64, most: u32) -> Slice {
    if let Some(pane) = agent.panes.find(id)
        && let Ok(slice) = pane.keeper.read(from, most).await
    {
        return slice;
    }
    records::read_log(&agent.home, id, from, most)
}

async fn start_tail(agent: &Agent, tail: Tail) -> Result {
    let (tails, tail) = (&agent.panes.tails, Rc::new(tail));
    tails.borrow_mut().retain(|other| other.sub_id != tail.sub_id && !other.link.mux.is_closed());
    if tails.borrow().len() >= MAX_TAILS {
        return Err(format!("this board already has {MAX_TAILS} tails; stop some first"));
    }
    tails.borrow_mut().push(tail.clone());
    let told = match agent.panes.live(&tail.pane) {
        Ok(pane) => pane.errands.send(Errand::TailsChanged).await.is_ok(),
        Err(_) => false,
    };
    if !told {
        let log = read_log(agent, &tail.pane, tail.next.get(), u32::MAX).await;
        tail.deliver(log.from, &log.bytes).await;
        // Without a log, it waits for a launch.
        tails.borrow_mut().retain(|other| log.size == 0 || !Rc::ptr_eq(other, &tail));
    }
    Ok(())
}

async fn deliver(agent: &Agent, id: &str, text: Text<'_>, settle_ms: u64, poll_ms: u64) -> Option<()> {
    let deadline_ms = limpet_link::now().boot_ms + settle_ms;
    while status(agent, id).await?.blank {
        let left = deadline_ms.checked_sub(limpet_link::now().boot_ms).filter(|left| *left > 0)?;
        child::sleep(poll_ms.min(left)).await;
    }
    let pane = agent.panes.live(id).ok()?;
    for keys in [text.to_string().as_bytes(), b"\r"] {
        pane.keeper.ask(Request::Type(keys)).await.ok()?;
    }
    Some(())
}

async fn probe<'a>(agent: &Agent, asked: List<'a, Text<'a>>) -> Result<String> {
    let (mut found, mut captured) = (Vec::new(), 0);
    for id in asked.iter() {
        let (id, mut details) = (checked_id(id)?, [None, None, None]);
        if let Ok(pane) = agent.panes.live(&id)
            && let Ok(status) = pane.keeper.status().await
        {
            let screen = if captured <= MAX_PROBE_BYTES { capture(&pane, 0).await.ok() } else { None };
            captured += screen.as_ref().map_or(0, String::len);
            details = [Some(status.title), foreground(&pane, status.foreground).await, screen];
        }
        found.push((id, details));
    }
    let answer = |with_captures: bool| {
        let mut rows = Vec::new();
        for (id, details) in &found {
            let [title, command, capture] = details.each_ref().map(|detail| detail.as_deref().map(Text::new));
            rows.push(PaneReport { title, command, capture: capture.filter(|_| with_captures), ..agent.panes.row(id) });
        }
        json(&List::Of(&rows))
    };
    Ok(Some(answer(true)).filter(|whole| whole.len() <= MAX_PROBE_BYTES).unwrap_or_else(|| answer(false)))
}

/// The name of the program that has the terminal.
async fn foreground(pane: &Pane, pid: Option<i32>) -> Option<String> {
    match &pane.tmux {
        Some(tmux) => Some(tmux.probe().await.ok()?.command),
        None => Some(std::fs::read_to_string(format!("/proc/{}/comm", pid?)).ok()?.trim().into()),
    }
}
