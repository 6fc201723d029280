//! `limpet demo`: a plane and an agent on this machine.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use limpet_link::timeout;
use smol::process::{Command, Stdio};

use super::output::say;
use super::{Globals, serve};
use crate::nodes::{NewKey, Status, create_key};
use crate::plane::Plane;
use crate::runtime::Signals;

const NAME: &str = "demo";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: SocketAddr,
    /// Also run four voters and a service on /bin/sh, for `limpet ssh connect demo`
    #[arg(long)]
    ssh: bool,
}

pub async fn run(globals: &Globals, args: Args) -> Result<()> {
    let stop = Signals::to_stop()?;
    let plane = serve::start(globals, serve::Args::try_parse_from(["serve", "--listen", &args.listen.to_string()])?)?;
    let home = plane.settings.data_dir.join("demo-agent");
    enroll(plane, &home).await?;
    let mut changes = plane.watch();
    let mut running = agent(&home).arg("run").stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    let online = async {
        while plane.nodes.by_name(NAME).is_none_or(|node| node.status() != Status::Online) {
            let _ = changes.recv().await;
        }
    };
    let remedy = || format!("the demo's agent did not connect; remove {} and run `limpet demo` again", home.display());
    timeout(Duration::from_secs(30), online).await.with_context(remedy)?;
    let voters = if args.ssh { Some(crate::ssh::Demo::start(plane, NAME, || agent(&home)).await?) } else { None };

    let link = crate::people::demo_link(plane).map_err(anyhow::Error::msg)?;
    say(format_args!("Open the console, signed in: {link}"));
    let program = std::env::args().next().unwrap_or("limpet".into());
    let data_dir = globals.data_dir.as_ref().map(|dir| format!(" --data-dir {}", dir.display())).unwrap_or_default();
    say(format_args!(
        "This machine is enrolled as \"{NAME}\". In another terminal, try:\n\n  {program}{data_dir} shell {NAME}\n"
    ));
    if voters.is_some() {
        say(format_args!("Or, with a lease from its four voters:\n\n  {program}{data_dir} ssh connect {NAME}\n"));
    }
    say("Ctrl-C stops the demo.");
    stop.next().await;
    running.kill()?;
    plane.store.sync().await
}

async fn enroll(plane: &Plane, home: &Path) -> Result<()> {
    let mut command = agent(home);
    if plane.nodes.by_name(NAME).is_some() && home.join("config.json").exists() {
        // The address may differ from last time.
        command.args(["configure", "--server", &plane.public_url().to_string()]);
    } else {
        let _from_a_deleted_node = std::fs::remove_dir_all(home);
        let key = create_key(plane, NewKey::default()).map_err(|error| anyhow!("{error}"))?;
        command.args(["enroll", &key.join.unwrap_or_default(), "--name", NAME]);
    }
    let output = command.output().await.context("cannot run limpet-agent; put it beside limpet or on the PATH")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn agent(home: &Path) -> Command {
    let beside =
        std::env::current_exe().ok().map(|own| own.with_file_name("limpet-agent")).filter(|path| path.exists());
    let mut command = Command::new(beside.unwrap_or_else(|| PathBuf::from("limpet-agent")));
    command.env("LIMPET_AGENT_HOME", home).stdin(Stdio::null());
    command
}
