//! `limpet demo --ssh`: four voters, a member and a service, all on this machine and set up as a person would.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::{Command as Mutation, Label, Offer, VOTERS, kind};
use smol::Timer;
use smol::process::{Child, Command, Stdio};

use super::cli::govern::{Registration, is_active, validity};
use super::cli::home::Home;
use super::cli::member::Member;
use super::cli::{network, socket};
use super::codec::{from_token, within};
use super::overview::describe;
use super::routes::voter_address;
use crate::cli::Client;
use crate::plane::Plane;

/// The voters stop when it is dropped.
pub struct Demo(#[expect(dead_code)] Vec<Child>);

pub fn directory(data_dir: &Path) -> PathBuf {
    data_dir.join("ssh-demo")
}

pub fn member_home(data_dir: &Path) -> PathBuf {
    directory(data_dir).join("member")
}

impl Demo {
    /// Gives the node called `name`, whose agent `agent` runs, a service that accepts by itself.
    pub async fn start(plane: &Plane, name: &str, agent: impl Fn() -> Command) -> Result<Self> {
        let data_dir = &plane.settings.data_dir;
        let (client, home) = (Client::local(data_dir.clone())?, member_home(data_dir));
        let directories: Vec<_> = (1..=VOTERS).map(|n| directory(data_dir).join(format!("voter-{n}"))).collect();
        if plane.ssh.lock().await.replica.log.is_none() {
            let _from_another_store = std::fs::remove_dir_all(directory(data_dir));
            let voters = directories.iter().map(|voter| super::authority::init(voter)).collect::<Result<Vec<_>>>()?;
            network::create(Home::create(&home)?, socket(&client).await?, Label(name), &voters, &[], false).await?;
        }
        let home = Home::open(&home)
            .ok()
            .context("this plane has an SSH network of its own: give the demo another --data-dir")?;
        let (fingerprint, operator) = (home.floor()?.trust.to_string(), home.id().to_string());

        let start = |directory| {
            let mut voter = Command::new(std::env::current_exe()?);
            voter.args(["authority", "run", "--plane", &voter_address(plane), "--network", &fingerprint, "--data-dir"]);
            voter.arg(directory).stdin(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn()
        };
        let voters = Self(directories.iter().map(start).collect::<Result<_, _>>()?);
        let seated = async {
            while plane.ssh.lock().await.live().count() < VOTERS {
                Timer::after(Duration::from_millis(20)).await;
            }
            Ok(())
        };
        within(Duration::from_secs(30), seated).await.context("the demo's voters did not connect")?;

        // A new service each time, since the last run may have been killed in a session, or /bin/sh upgraded since.
        let member = &mut Member::connect(home, socket(&client).await?).await?;
        let (records, _) = member.state().await?;
        let is_old = |key: &_| {
            is_active(&records, kind::SERVICE, key)
                && describe(&records, key).is_some_and(|(_, consent)| consent.name.0 == name)
        };
        let old: Vec<_> = records.view().all(kind::SERVICE).map(|(key, _)| key).filter(is_old).collect();
        for service in old {
            member.run(Mutation::ServiceWithdraw { service, generation: 1 }).await?;
        }
        agent().args(["ssh", "withdraw"]).output().await?;
        let terms =
            ["--network", &fingerprint, "--operator", &operator, "--command", "/bin/sh", "--pty", "--auto-accept"];
        let consent = agent().args(["ssh", "consent", "--purpose", "demo"]).args(terms).output().await?;
        ensure!(consent.status.success(), "{}", String::from_utf8_lossy(&consent.stderr).trim());
        let offer = from_token(
            Offer::PREFIX,
            String::from_utf8(consent.stdout)?.split_whitespace().last().unwrap_or_default(),
        )?;
        let node = plane.nodes.by_name(name).context("the demo's node is gone")?;
        let registration =
            Registration::sign(member, &Offer::decode(&offer)?, Label(name), &node.id, validity(None)).await?;
        registration.submit(member).await.map(|_| voters)
    }
}
