//! `launch`: checking a request, and starting its program under a keeper or tmux.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use limpet_wire::command::{BINARY_PLACEHOLDER, Command, UNSUPPORTED};
use limpet_wire::grid::Grid;
use limpet_wire::time::Timestamp;

use super::records::{self, LOG, META, Meta};
use super::tmux::Tmux;
use crate::agent::Agent;
use crate::child::{self, Process};
use crate::home::FORMAT;
use crate::settings::{self, Maintenance};
use crate::{Context, Result, files, json, programs, strings, sys};

const MAX_PANES: usize = 128;
/// All that a pane inherits.
const INHERITED: [&str; 9] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "LANG", "LC_ALL", "CLAUDE_PATH"];

pub struct Program {
    pub argv: Vec<String>,
    /// Later entries win.
    pub env: Vec<(String, String)>,
    pub cwd: String,
    pub grid: Grid,
}

pub async fn launch(agent: &'static Agent, command: Command<'_>) -> Result {
    let Command::Launch { id, socket, cwd, harness_id, name, env, argv, resolve, preset, mcp, cols, rows, .. } =
        command
    else {
        return Err(UNSUPPORTED.into());
    };
    let (home, id) = (&agent.home, super::checked_id(id)?);
    if Maintenance::load(home).is_some_and(|state| state.on) {
        agent.tell_maintenance(true).await;
        return Err("in maintenance".into());
    }
    let grid = cols.zip(rows).map_or(Grid::DEFAULT, |(cols, rows)| Grid::bounded(cols.0, rows.0));
    let mut program = Program { argv: strings(argv), env: Vec::new(), cwd: cwd.to_string(), grid };
    let allowed = settings::allowed_dirs(home);
    if !allowed.is_empty() && !files::is_under(&program.cwd, &allowed) {
        return Err(format!("directory is outside this node's allowed directories: {cwd}"));
    }
    if program.argv.iter().any(|word| word == BINARY_PLACEHOLDER) {
        let (binary, chosen) = (resolve.binary_name.to_string(), resolve.env_override.unwrap_or_default().to_string());
        let found = programs::find(&binary, &chosen, &resolve.known_paths.map(strings).unwrap_or_default()).await;
        let path = found.map_err(|_| format!("harness binary missing: {harness_id}"))?;
        program.argv.iter_mut().filter(|word| *word == BINARY_PLACEHOLDER).for_each(|word| word.clone_from(&path));
    }
    let uses_tmux = agent.config().tmux;
    program.env.push(("TERM".into(), if uses_tmux { "screen-256color" } else { "xterm-256color" }.into()));
    program.env.extend(INHERITED.iter().filter_map(|&name| Some((name.into(), std::env::var(name).ok()?))));
    for layer in [Some(env), Some(preset.env), mcp.and_then(|mcp| mcp.env)].into_iter().flatten() {
        program.env.extend(layer.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    }
    program.check()?;
    make_way(agent, &id).await?;
    if let Some(mcp) = mcp {
        let path = mcp.path.to_string();
        if !files::is_under(&path, &[home.data().to_string_lossy().into()]) {
            return Err("mcp path refused".into());
        }
        let file = files::create_private(Path::new(&path));
        file.and_then(|mut file| file.write_all(mcp.content.to_string().as_bytes())).context(&path)?;
    }

    let started_at = Timestamp(limpet_link::now().wall_ms).to_string();
    let (version, started_at) = (FORMAT, started_at.as_str().into());
    let meta = Meta { version, id: id.as_str().into(), cwd, socket, harness_id, name, started_at, tmux: uses_tmux };
    records::save(home, &id, META, 0, json(&meta).as_bytes());
    let (keeper, tmux) = (super::keeper(home, &id), uses_tmux.then(|| Tmux::new(home, socket.to_string(), &id)));
    let started = match &tmux {
        Some(tmux) => tmux.start(&program, &keeper).await,
        None => program.start_under_keeper(&keeper.0).await,
    };
    match started {
        Ok(()) => super::watch(agent, id, tmux, None),
        Err(_) => {
            records::remove(home, &id, META);
            let _ = std::fs::remove_file(&keeper.0);
        }
    }
    started
}

/// An id may be used again once its pane has ended.
async fn make_way(agent: &Agent, id: &str) -> Result {
    match agent.panes.find(id) {
        Some(pane) if pane.exit.get().is_none() => return Err(format!("pane {id} is already running")),
        Some(pane) => pane.retire(agent).await,
        None => {}
    }
    if agent.panes.all.borrow().len() >= MAX_PANES {
        return Err(format!("this board already has {MAX_PANES} panes; close some first"));
    }
    agent.panes.ended.borrow_mut().retain(|(ended, _)| ended != id);
    records::remove(&agent.home, id, LOG);
    agent.home.prepare_run()
}

impl Program {
    fn check(&self) -> Result {
        let is_name = |name: &str| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if let Some((name, _)) = self.env.iter().find(|(name, _)| !is_name(name)) {
            return Err(format!("\"{name}\" cannot be the name of an environment variable"));
        }
        if self.argv.is_empty() {
            return Err("there is no program to run".into());
        }
        files::stat_dir(&self.cwd).map(drop)
    }

    async fn start_under_keeper(&self, socket: &Path) -> Result {
        let mut keeper = child::myself("keeper");
        keeper.arg(socket).args([self.grid.cols.to_string(), self.grid.rows.to_string()]).args(&self.argv);
        keeper.env_clear().envs(self.env.iter().cloned()).current_dir(&self.cwd).stderr(Stdio::piped());
        let mut keeper = Process::spawn(sys::detach(&mut keeper)).context("cannot start the pane's keeper")?;
        let [_, _, complaints] = keeper.pipes();
        let complaint = child::read_text(complaints, 1024).await;
        if complaint.is_empty() { Ok(()) } else { Err(complaint.trim_start_matches("limpet-agent: ").into()) }
    }
}
