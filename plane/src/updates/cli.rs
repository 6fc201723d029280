//! `limpet release` and `limpet update`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use limpet_link::http::Method;
use limpet_link::printable;
use serde_json::json;
use smol::Timer;

use super::releases::ReleaseView;
use super::rollout::{NewRollout, NodeState, Rollout, RolloutState};
use super::{Overview, publish};
use crate::cli::client::encode;
use crate::cli::output::{self, say, warn, word};
use crate::cli::{Client, Globals, user_dir};

const ROLLOUT: &str = "/api/updates/rollout";

#[derive(clap::Subcommand)]
pub enum Release {
    /// Make a publisher key, and print its public half; keep it off the plane's host
    Keygen(KeyFile),
    /// Write and sign the manifest of the agents in a folder
    #[command(after_help = "Example:\n  make dist && limpet release sign dist && limpet release upload dist")]
    Sign {
        #[command(flatten)]
        contents: Contents,
        #[command(flatten)]
        key: KeyFile,
    },
    /// Write the manifest alone, for minisign to sign
    Manifest(Contents),
    /// Give a signed folder to the plane
    Upload {
        #[arg(default_value = "dist")]
        folder: PathBuf,
    },
    /// List the plane's releases
    List,
    /// Remove a release from the plane
    Delete {
        #[arg(id = "release", value_name = "VERSION")]
        version: String,
    },
}

#[derive(clap::Args)]
pub struct KeyFile {
    /// The secret key's file [default: ~/.config/limpet/publisher.key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Contents {
    /// Holds TARGET/limpet-agent for each target
    #[arg(default_value = "dist")]
    folder: PathBuf,
    /// The source revision to record
    #[arg(long, default_value = "unknown")]
    commit: String,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
#[command(after_help = "Examples:\n  limpet update router-7\n  limpet update --tag site-a --version 0.18.0")]
pub struct Update {
    #[arg(group = "which", value_name = "NODE")]
    nodes: Vec<String>,
    /// Every node with this tag
    #[arg(long, group = "which")]
    tag: Option<String>,
    /// Every node
    #[arg(long, group = "which")]
    all: bool,
    /// Follow the rollout that is running, or show the last
    #[arg(long, group = "which")]
    watch: bool,
    /// Start no further node of the running rollout
    #[arg(long, group = "which")]
    stop: bool,
    /// The release [default: the newest]
    #[arg(long = "version", value_name = "VERSION", conflicts_with_all = ["watch", "stop"])]
    release: Option<String>,
}

impl KeyFile {
    fn path(self) -> PathBuf {
        self.key.unwrap_or_else(|| user_dir("XDG_CONFIG_HOME", ".config").join("publisher.key"))
    }
}

pub async fn release(globals: &Globals, verb: Release) -> Result<()> {
    let (done, summary) = match verb {
        Release::Keygen(key) => {
            let path = key.path();
            let public = publish::keygen(&path)?.to_string();
            if !globals.json {
                say(&public);
            }
            let summary = format!("The secret key is in {}. Back it up: boards accept no other.", path.display());
            (json!({"publisher": public, "file": path}), summary)
        }
        Release::Sign { contents: Contents { folder, commit }, key } => {
            let version = publish::sign(&folder, &key.path(), &commit)?;
            (json!({"version": version}), format!("Signed {version}. Next: limpet release upload {}", folder.display()))
        }
        Release::Manifest(Contents { folder, commit }) => {
            let (version, _) = publish::write_manifest(&folder, &commit)?;
            (json!({"version": version}), format!("Wrote {}.", folder.join(publish::MANIFEST).display()))
        }
        Release::Upload { folder } => {
            let release = upload(&Client::new(globals)?, &folder).await?;
            let summary = format!("Uploaded {} for {}.", release.version, release.targets.join(", "));
            (json!(release), summary)
        }
        Release::Delete { version } => {
            let path = format!("/api/releases/{}", encode(&version));
            let release: ReleaseView = Client::new(globals)?.delete(&path).await?;
            (json!(release), format!("Deleted {}.", release.version))
        }
        Release::List => return list(globals).await,
    };
    if globals.json {
        return output::json(&done);
    }
    warn(printable(&summary));
    Ok(())
}

async fn upload(client: &Client, folder: &Path) -> Result<ReleaseView> {
    let signed = publish::read_signed(folder)?;
    let (manifest, _) = signed.verify().map_err(|cause| anyhow!(cause))?;
    for (target, digest) in manifest.agents() {
        let agent = publish::read(&publish::agent_path(folder, target), std::fs::read)?;
        client.call::<()>(Method::PUT, &format!("/api/downloads/{}", encode(digest)), Some(agent)).await?;
    }
    client.post("/api/releases", &signed).await
}

async fn list(globals: &Globals) -> Result<()> {
    let Overview { releases, .. } = Client::new(globals)?.get("/api/updates").await?;
    if globals.json {
        return output::json(&releases);
    }
    let row = |release: ReleaseView| {
        let targets: Vec<_> = release.targets.iter().map(|target| target.replace("-unknown-linux", "")).collect();
        [release.version, release.uploaded_at.to_string(), release.publisher, targets.join(",")]
    };
    let empty = "No releases. Publish one with `limpet release sign` and `limpet release upload`.";
    output::table(["VERSION", "UPLOADED", "PUBLISHER", "TARGETS"], releases.into_iter().map(row), empty);
    Ok(())
}

pub async fn update(client: &Client, globals: &Globals, args: Update) -> Result<()> {
    let Update { nodes, tag, all, watch, stop, release } = args;
    if stop {
        let rollout: Rollout = client.delete(ROLLOUT).await?;
        warn("No further node will start. `limpet update --watch` follows those under way.");
        return if globals.json { output::json(&rollout) } else { Ok(()) };
    }
    let mut rollout: Rollout = match watch {
        true => client.get(ROLLOUT).await?,
        false => client.post(ROLLOUT, NewRollout { nodes, tag, all, version: release, force: false }).await?,
    };
    let (id, mut shown) = (rollout.id.clone(), vec![NodeState::Waiting; rollout.nodes.len()]);
    loop {
        ensure!(rollout.id == id, "the rollout has ended and another has begun; `limpet nodes` shows the versions");
        for (node, shown) in rollout.nodes.iter().zip(&mut shown) {
            if std::mem::replace(shown, node.state) != node.state && !globals.json {
                let detail = node.detail.clone().unwrap_or_else(|| format!("to {}", rollout.version));
                say(printable(&format!("{}  {}  {detail}", node.name, word(node.state))));
            }
        }
        if rollout.state != RolloutState::Running {
            break;
        }
        Timer::after(Duration::from_millis(250 + rollout.nodes.len() as u64)).await;
        rollout = client.get(ROLLOUT).await?;
    }
    if globals.json {
        output::json(&rollout)?;
    }
    let behind = shown.iter().filter(|state| !matches!(state, NodeState::Updated | NodeState::Current)).count();
    ensure!(behind == 0, "{behind} of {} nodes did not reach {}", shown.len(), rollout.version);
    Ok(())
}
