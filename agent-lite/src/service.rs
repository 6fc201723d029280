//! The agent as a service of systemd or procd.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use limpet_wire::event::{Logging, Runtime, Service};
use limpet_wire::json::{Lenient, Nullable, Text};
use limpet_wire::time::Timestamp;

use crate::agent::{self, Agent};
use crate::commands::Outcome;
use crate::home::{self, Home};
use crate::update::{self, install};
use crate::{Context, Result, child, config, json, log, programs, sys};

/// The definitions below start this file, with this home.
const BINARY: &str = "/usr/bin/limpet-agent";
const HOME: &str = "/etc/limpet";

const UNIT: &str = "limpet-agent.service";
const LOCAL_UNIT: &str = "/etc/systemd/system/limpet-agent.service";
const PACKAGED_UNIT: &str = "/lib/systemd/system/limpet-agent.service";
const INIT_SCRIPT: &str = "/etc/init.d/limpet-agent";

const SYSTEMD_FILES: &[(&str, &str, u32)] = &[(LOCAL_UNIT, include_str!("../../systemd/limpet-agent.service"), 0o644)];
const PROCD_FILES: &[(&str, &str, u32)] = &[
    ("/lib/upgrade/keep.d/limpet-agent", include_str!("../../openwrt/limpet-agent/files/limpet-agent.keep"), 0o644),
    ("/etc/config/limpet", include_str!("../../openwrt/limpet-agent/files/limpet.config"), 0o600),
    (INIT_SCRIPT, include_str!("../../openwrt/limpet-agent/files/limpet-agent.init"), 0o755),
];

/// Whether something restarts the agent when it exits. Any supervisor may say so by setting this variable.
pub fn is_supervised() -> bool {
    home::variable("LIMPET_AGENT_SUPERVISOR").is_some()
}

/// The machine's one service, and its first-boot settings, belong to root's usual home. Other agents leave them alone.
pub fn is_machines_own(home: &Home) -> bool {
    home.dir == Path::new(HOME)
}

#[derive(Clone, Copy, PartialEq)]
enum Manager {
    Systemd,
    Procd,
}

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

impl Manager {
    fn of(home: &Home) -> Option<Self> {
        let known = [("/run/systemd/system", Self::Systemd), ("/etc/rc.common", Self::Procd)];
        known.into_iter().find(|(sign, _)| is_machines_own(home) && exists(sign)).map(|(_, manager)| manager)
    }

    fn definition(self) -> Option<&'static str> {
        let places: &[&str] = if self == Self::Systemd { &[LOCAL_UNIT, PACKAGED_UNIT] } else { &[INIT_SCRIPT] };
        places.iter().copied().find(|path| exists(path))
    }

    fn is_enabled(self) -> bool {
        exists(match self {
            Self::Systemd => "/etc/systemd/system/multi-user.target.wants/limpet-agent.service",
            Self::Procd => "/etc/rc.d/S95limpet-agent",
        })
    }

    fn keeps_panes(self) -> bool {
        let unit = || fs::read_to_string(self.definition()?).ok();
        self == Self::Procd || unit().is_some_and(|unit| unit.lines().any(|line| line.trim() == "KillMode=process"))
    }

    fn words(self, verb: &str) -> Vec<&str> {
        if self == Self::Systemd { vec!["systemctl", verb, UNIT] } else { vec![INIT_SCRIPT, verb] }
    }

    async fn tell(self, verb: &str) -> Result {
        run(&self.words(verb)).await
    }

    /// For an order that ends this very process, which must answer first.
    fn tell_later(self, verb: &str) -> Result {
        let mut later = Command::new("sh");
        sys::detach(later.args(["-c", "sleep 1; exec \"$@\"", "sh"]).args(self.words(verb)));
        child::Process::spawn(&mut later).map(drop).context("cannot run sh")
    }
}

async fn run(words: &[&str]) -> Result {
    let done = child::output(Command::new(words[0]).args(&words[1..]), 60).await.context(words[0])?;
    if done.succeeded { Ok(()) } else { Err(format!("`{}` failed: {}", words.join(" "), done.stderr)) }
}

fn describe(home: &Home) -> Service<'static> {
    let manager = Manager::of(home);
    let definition = manager.and_then(Manager::definition);
    let pane_safety = match manager.filter(|_| definition.is_some()) {
        Some(manager) if manager.keeps_panes() => "keeps",
        Some(_) => "kills",
        None => "unknown",
    };
    Service {
        // Protocol 14 has no name for procd, and drops a report that holds one.
        manager: Nullable((manager == Some(Manager::Systemd)).then_some("systemd".into())),
        installed: definition.is_some(),
        state: if is_supervised() { "running" } else { "unknown" }.into(),
        definition_path: Nullable(definition.map(Text::new)),
        pid: Nullable(is_supervised().then(std::process::id)),
        enabled: Nullable(manager.map(Manager::is_enabled)),
        linger: Nullable(None),
        pane_safety: pane_safety.into(),
    }
}

/// Lends out the `runtime` member of `ready`.
pub fn with_runtime<T>(agent: &Agent, use_it: impl FnOnce(Runtime<'_>) -> T) -> T {
    let (home, service) = (&agent.home, describe(&agent.home));
    let paths = [home.dir.join(config::FILE), log::path(home), install::installed().unwrap_or_default()];
    let [config, log, binary] = paths.map(|path| path.to_string_lossy().into_owned());
    let (started_at, tmux) = (Timestamp(agent.started_ms).to_string(), programs::on_path("tmux"));
    let source = match agent.config().debug {
        _ if log::debug_is_forced() => "process env",
        Some(_) => "setting",
        None => "default",
    };
    let log_hint = Manager::of(home).map(|manager| match manager {
        Manager::Systemd => "journalctl -u limpet-agent",
        Manager::Procd => "logread -e limpet-agent",
    });
    use_it(Runtime {
        started_at: Text::new(&started_at),
        config_path: Text::new(&config),
        agent_log_path: Text::new(&log),
        binary_path: Text::new(&binary),
        supervised: is_supervised(),
        log_path: Nullable(None),
        log_hint: Nullable(log_hint.map(Text::new)),
        tmux_path: Nullable(tmux.as_deref().map(Text::new)),
        logging: Lenient(Some(Logging { debug: log::is_debug(), source: source.into() })),
        service,
    })
}

/// Protocol 14's `service` command.
pub async fn command(agent: &Agent, verb: &str, force: bool) -> Outcome {
    check(&agent.home, verb, force)?;
    if verb == "restart" {
        agent.stop("restart", || Ok(()));
        return Ok(None);
    }
    act(&agent.home, verb, true).await.map(|done| Some(json(&done.as_str())))
}

/// `limpet-agent service VERB`.
pub fn verb(home: &Home, verb: &str) -> Result<String> {
    if verb != "status" {
        let ends = child::signal_pipe(&[libc::SIGCHLD]).and_then(smol::Async::new).context("cannot catch signals")?;
        agent::serve_signals(ends, child::reap);
        return agent::block_on(act(home, verb, false));
    }
    let Some((manager, definition)) = Manager::of(home).and_then(|manager| Some((manager, manager.definition()?)))
    else {
        return Ok("no service is installed".into());
    };
    let at_boot = if manager.is_enabled() { "starts" } else { "does not start" };
    let now = if home.running().is_some() { "running" } else { "stopped, or not yet enrolled" };
    Ok(format!("{definition} {at_boot} at boot; the agent is {now}"))
}

/// The refusals of protocol 14's `service` command, in its order and words.
fn check(home: &Home, verb: &str, force: bool) -> Result {
    let service = describe(home);
    match verb {
        "restart" if !is_supervised() => Err("not supervised".into()),
        "start" | "stop" if !service.installed => Err("no service definition".into()),
        "stop" | "restart" | "uninstall" if !force && service.pane_safety != "keeps" => Err("kills panes".into()),
        _ => Ok(()),
    }
}

/// Carries out a verb, and says what was done. `from_plane` means that this process may be the service itself.
async fn act(home: &Home, verb: &str, from_plane: bool) -> Result<String> {
    let manager = Manager::of(home).ok_or(
        "a service needs root, the home /etc/limpet, and systemd or procd; under another supervisor, start \
         `limpet-agent run` with LIMPET_AGENT_SUPERVISOR set",
    )?;
    let stop = async || if from_plane { manager.tell_later("stop") } else { manager.tell("stop").await };
    match verb {
        "install" => {
            let replaced = install_binary(home).await?;
            define(manager).await?;
            manager.tell("enable").await?;
            manager.tell(if replaced && !from_plane { "restart" } else { "start" }).await?;
        }
        _ if manager.definition().is_none() => {
            return Err("no service is installed; run `limpet-agent service install`".into());
        }
        "uninstall" => {
            manager.tell("disable").await?;
            stop().await?;
            return Ok("the service is stopped, and will not start at boot".into());
        }
        "stop" => stop().await?,
        _ => manager.tell(verb).await?,
    }
    Ok(format!("service {verb}: done"))
}

/// Copies this program to where the service starts it, unless it came from there. Tells whether it did.
async fn install_binary(home: &Home) -> Result<bool> {
    let binary = Path::new(BINARY);
    if install::installed().is_some_and(|running| running == binary) {
        return Ok(false);
    }
    home.prepare_run()?;
    let stage = home.run.join("install");
    let candidate = stage.join(install::CANDIDATE);
    let copy = async {
        limpet_link::files::create_private_dir(&stage)
            .and_then(|()| fs::copy("/proc/self/exe", &candidate))
            .context(stage.display())?;
        install::fit(home, &candidate, binary).await?;
        install::commit(&candidate, binary, update::stamp().version)
    };
    let copied = copy.await;
    let _ = fs::remove_dir_all(&stage);
    copied.map(|()| true)
}

/// Writes what is missing. A package's files, and the owner's changes, stay.
async fn define(manager: Manager) -> Result {
    if manager.definition().is_some() {
        return Ok(());
    }
    let files = if manager == Manager::Systemd { SYSTEMD_FILES } else { PROCD_FILES };
    for (path, text, mode) in files.iter().filter(|(path, ..)| !exists(path)) {
        let write = |path: &Path| {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            limpet_link::files::write_private(path, text.as_bytes())?;
            fs::set_permissions(path, fs::Permissions::from_mode(*mode))
        };
        write(Path::new(path)).context(format_args!("cannot write {path}"))?;
    }
    if manager == Manager::Systemd { run(&["systemctl", "daemon-reload"]).await } else { Ok(()) }
}
