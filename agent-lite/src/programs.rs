//! Finding programs, and the environment that they start in.

use std::path::Path;
use std::process::Command;

use limpet_wire::answer::{Detected, Detection};
use limpet_wire::command::DetectSpec;
use limpet_wire::json::{List, Map, Text};
use rustix::fs::Access;

use crate::home::variable;
use crate::{child, json};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where version managers and installers put programs, under the user's home.
const USER_DIRS: [&str; 6] =
    [".local/bin", ".cargo/bin", ".bun/bin", ".volta/bin", ".asdf/shims", ".local/share/mise/shims"];
const MAX_SPECS: usize = 64;

/// What a login would have set, for each variable that the init system did not.
pub fn missing_environment() -> Vec<(&'static str, String)> {
    let user = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&user));
    let field = |index| account.and_then(|line| line.split(':').nth(index));
    let name = field(0).unwrap_or(&user);
    let dir = field(5).filter(|dir| Path::new(dir).is_dir()).unwrap_or("/");
    let usable = |shell: &&str| is_executable(shell) && !shell.ends_with("/nologin") && !shell.ends_with("/false");
    let shell = field(6).filter(usable).unwrap_or("/bin/sh");
    let all = [("HOME", dir), ("SHELL", shell), ("USER", name), ("LOGNAME", name), ("PATH", USUAL_PATH)];
    // The kernel gives init `HOME=/`, and procd passes that on.
    let missing = all.into_iter().filter(|(name, _)| variable(name).is_none_or(|value| value == "/"));
    missing.map(|(name, value)| (name, value.into())).collect()
}

pub fn user_home() -> String {
    variable("HOME").unwrap_or_else(|| "/".into())
}

fn is_executable(path: &str) -> bool {
    Path::new(path).is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

fn search(path: &str, name: &str) -> Option<String> {
    let dirs = path.split(':').filter(|dir| dir.starts_with('/'));
    dirs.map(|dir| format!("{}/{name}", dir.trim_end_matches('/'))).find(|path| is_executable(path))
}

pub fn on_path(name: &str) -> Option<String> {
    if name.starts_with('/') {
        return is_executable(name).then(|| name.into());
    }
    search(&variable("PATH").unwrap_or_else(|| USUAL_PATH.into()), name)
}

/// The error is the protocol's `reason`.
pub async fn find(name: &str, env_override: &str, known_paths: &[String]) -> Result<String, &'static str> {
    let home = user_home();
    let under_home = |path: &str| format!("{}/{}", home.trim_end_matches('/'), path.trim_start_matches("~/"));
    if name.is_empty() {
        return Err("no-binary");
    }
    if let Some(chosen) = variable(env_override).filter(|chosen| chosen.contains('/')) {
        let chosen = if chosen.starts_with("~/") { under_home(&chosen) } else { chosen };
        return if chosen.starts_with('/') && is_executable(&chosen) { Ok(chosen) } else { Err("override-invalid") };
    }
    let known = || known_paths.iter().map(|path| under_home(path)).find(|path| is_executable(path));
    let installed = || USER_DIRS.iter().find_map(|dir| search(&under_home(dir), name));
    if let Some(path) = on_path(name).or_else(known).or_else(installed) {
        return Ok(path);
    }
    let mut login = Command::new(variable("SHELL").unwrap_or_default());
    let printed = child::output(login.args(["-l", "-c", "echo; echo \"$PATH\""]), 4).await;
    printed.ok().and_then(|printed| search(printed.stdout.lines().last()?, name)).ok_or("not-on-path")
}

/// The answer to `detect`.
pub async fn detect<'a>(specs: List<'a, DetectSpec<'a>>, env_names: List<'a, Text<'a>>) -> crate::Result<String> {
    if specs.iter().count() > MAX_SPECS {
        return Err(format!("at most {MAX_SPECS} programs can be detected at once"));
    }
    let mut tasks = Vec::new();
    for spec in specs.iter() {
        let (id, name, chosen) = (spec.id.to_string(), spec.binary_name.to_string(), spec.env_override.to_string());
        let known = crate::strings(spec.known_paths);
        let (report, reported) = smol::channel::bounded(1);
        crate::agent::spawn(async move {
            let _ = report.try_send(detect_one(&id, find(&name, &chosen, &known).await).await);
        });
        tasks.push(reported);
    }
    let mut results = Vec::new();
    for reported in tasks {
        results.extend(reported.recv().await);
    }
    let results: Vec<Detected<'_>> = results.iter().filter_map(|text| limpet_wire::json::parse(text)).collect();
    let set: Vec<_> = env_names.iter().filter_map(|name| Some((name, std::env::var(name.to_string()).ok()?))).collect();
    let env: Vec<_> = set.iter().map(|(name, value)| (*name, Text::new(value))).collect();
    Ok(json(&Detection { results: List::Of(&results), env: Map::Of(&env) }))
}

async fn detect_one(id: &str, found: Result<String, &str>) -> String {
    let version = match &found {
        Ok(path) => child::output(Command::new(path).arg("--version"), 4).await.ok().map(|printed| printed.stdout),
        Err(_) => None,
    };
    json(&Detected {
        id: id.into(),
        installed: found.is_ok(),
        path: found.as_deref().ok().map(Into::into),
        version: version.as_deref().filter(|version| !version.is_empty()).map(Into::into),
        reason: found.as_ref().err().map(|&reason| reason.into()),
    })
}
