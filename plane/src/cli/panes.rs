//! `limpet shell`, `attach`, `panes` and `kill`.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use limpet_link::DialError;
use limpet_link::socket::{Message, Socket};
use limpet_wire::grid::Grid;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use smol::Timer;
use smol::channel::{Receiver, Sender, bounded};
use smol::future::or;

use super::client::{encode, node_path};
use super::exec::exit_status;
use super::output::{self, span, warn, word};
use super::terminal::Terminal;
use super::{Client, Globals};
use crate::panes::{Notice, PaneState, PaneView};
use crate::runtime::Signals;
use crate::server::websocket::PING;

const REDIAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Shell {
    node: String,
    /// A program from `limpet program list` [default: the login shell]
    #[arg(long)]
    program: Option<String>,
    /// Where it starts [default: the home directory]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// A name for `limpet panes`
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    detach: DetachKey,
}

#[derive(clap::Args)]
pub struct Attach {
    /// An id from `limpet panes`, or its start
    pane: String,
    #[command(flatten)]
    detach: DetachKey,
}

#[derive(clap::Args)]
struct DetachKey {
    /// The key that leaves the terminal running: ctrl-] or the like
    #[arg(long, env = "LIMPET_DETACH_KEY", default_value = "ctrl-]", value_name = "KEY", value_parser = control_key)]
    detach_key: u8,
}

fn control_key(text: &str) -> Result<u8, &'static str> {
    match text.trim().to_ascii_uppercase().as_bytes() {
        [b'C', b'T', b'R', b'L', b'-' | b'+', key @ b'@'..=b'_'] | [b'^', key @ b'@'..=b'_'] => Ok(key - b'@'),
        _ => Err("expected ctrl- and one letter or any of @[\\]^_"),
    }
}

pub async fn list(client: &Client, globals: &Globals) -> Result<()> {
    let panes: Vec<PaneView> = client.get("/api/panes").await?;
    if globals.json {
        return output::json(&panes);
    }
    let rows = panes.into_iter().map(|pane| {
        let state = word(pane.state) + &pane.exit_code.map(|code| format!(" ({code})")).unwrap_or_default();
        [
            short(&pane.id),
            pane.node,
            state,
            pane.name,
            pane.owner,
            pane.viewers.to_string(),
            span(pane.created_at.elapsed()),
        ]
    });
    output::table(
        ["PANE", "NODE", "STATE", "NAME", "OWNER", "VIEWERS", "AGE"],
        rows,
        "No panes. `limpet shell NODE` opens one.",
    );
    Ok(())
}

fn short(id: &str) -> String {
    id.chars().take(8).collect()
}

pub async fn kill(client: &Client, pane: &str) -> Result<()> {
    client.delete(&format!("/api/panes/{}", encode(pane))).await
}

pub async fn shell(client: &Client, args: Shell) -> Result<ExitCode> {
    let Grid { cols, rows } = Terminal::size().unwrap_or(Grid::DEFAULT);
    let new = json!({"program": args.program, "cwd": args.cwd, "name": args.name, "cols": cols, "rows": rows});
    let pane: PaneView = client.post(&node_path(&args.node, "/panes"), new).await?;
    attach(client, Attach { pane: pane.id, detach: args.detach }).await
}

/// How an attach ended.
enum End {
    Exited(Option<i32>),
    Detached,
    Stopped,
    Failed(anyhow::Error),
}

pub async fn attach(client: &Client, Attach { pane, detach }: Attach) -> Result<ExitCode> {
    let socket = dial(client, &pane).await?;
    let (stop, resized) = (Signals::new(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT])?, Signals::new(&[SIGWINCH])?);
    let terminal = Terminal::raw()?;
    let (to_plane, unsent) = bounded(64);
    let resize = async {
        loop {
            resized.next().await;
            if let Some(Grid { cols, rows }) = Terminal::size() {
                let _ =
                    to_plane.send(Message::text(json!({"type": "size", "cols": cols, "rows": rows}).to_string())).await;
            }
        }
    };
    let stopped = async {
        stop.next().await;
        End::Stopped
    };
    let session = or(
        read_keys(&terminal, detach.detach_key, &to_plane),
        stay_attached(client, &pane, socket, &terminal, &unsent),
    );
    let end = or(session, or(resize, stopped)).await;
    drop(terminal);
    match end {
        End::Exited(None) => {
            Err(anyhow!("the pane ended without an exit status: it was killed, or the board restarted"))
        }
        End::Exited(code) => Ok(exit_status(code)),
        End::Failed(error) => Err(error),
        End::Detached | End::Stopped => {
            warn(format_args!("\nDetached. `limpet attach {}` returns to it.", short(&pane)));
            Ok(if matches!(end, End::Detached) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}

async fn dial(client: &Client, pane: &str) -> Result<Socket, DialError> {
    let size = Terminal::size().map(|Grid { cols, rows }| format!("?cols={cols}&rows={rows}")).unwrap_or_default();
    client.websocket(&format!("/api/panes/{}/attach{size}", encode(pane))).await
}

async fn read_keys(terminal: &Terminal, detach_key: u8, to_plane: &Sender<Message>) -> End {
    loop {
        let mut keys = terminal.keys().await;
        if keys.is_empty() {
            // Piped input has ended, but its output is still to come.
            return if terminal.is_interactive() { End::Stopped } else { std::future::pending().await };
        }
        let detach_at = keys.iter().position(|&key| key == detach_key).filter(|_| terminal.is_interactive());
        keys.truncate(detach_at.unwrap_or(keys.len()));
        if detach_at.is_some() {
            // One more turn lets the keys before it go out.
            let _ = to_plane.try_send(Message::binary(keys));
            smol::future::yield_now().await;
            return End::Detached;
        }
        let _ = to_plane.send(Message::binary(keys)).await;
    }
}

async fn stay_attached(
    client: &Client,
    pane: &str,
    mut socket: Socket,
    terminal: &Terminal,
    unsent: &Receiver<Message>,
) -> End {
    loop {
        if let Some(end) = converse(socket, terminal, unsent).await {
            return end;
        }
        terminal.status("the plane is unreachable; reattaching");
        let redial = async {
            loop {
                Timer::after(REDIAL).await;
                match dial(client, pane).await {
                    // A proxy answers 502 for a plane that is restarting.
                    Err(DialError::Unreachable(_) | DialError::Refused(500.., _)) => {}
                    dialed => return dialed,
                }
            }
        };
        // Keys typed blind could do harm if they ran later.
        let discard = async {
            loop {
                let _ = unsent.recv().await;
            }
        };
        socket = match or(redial, discard).await {
            Ok(socket) => socket,
            Err(error) => return End::Failed(error.into()),
        };
    }
}

/// `None` when the connection was lost.
async fn converse(socket: Socket, terminal: &Terminal, unsent: &Receiver<Message>) -> Option<End> {
    let (mut sender, mut receiver) = socket.inner.split();
    let heard = Cell::new(true);
    let speak = async {
        loop {
            sender.send(unsent.recv().await.ok()?).await.ok()?;
        }
    };
    let listen = async {
        loop {
            let message = receiver.next().await?.ok()?;
            heard.set(true);
            let is_flood = message.len() > 1024;
            let shown = match message {
                Message::Binary(bytes) => terminal.write(&bytes),
                Message::Text(text) => match serde_json::from_str(&text) {
                    Ok(Notice::Exit { exit_code }) => return Some(End::Exited(exit_code)),
                    Ok(Notice::Error { message }) => return Some(End::Failed(anyhow!(message))),
                    Ok(Notice::Replay) => terminal.clear(),
                    Ok(Notice::State { state: PaneState::Unreachable, .. }) => {
                        terminal.status("the node is unreachable; waiting for it");
                        Ok(())
                    }
                    _ => Ok(()),
                },
                _ => Ok(()),
            };
            if shown.is_err() {
                return Some(End::Stopped);
            }
            // A flood must leave room for Ctrl-C.
            if is_flood {
                smol::future::yield_now().await;
            }
        }
    };
    let silence = async {
        while heard.replace(false) {
            Timer::after(PING + PING / 2).await;
        }
        None
    };
    or(or(speak, listen), silence).await
}
