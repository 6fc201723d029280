//! `limpet backup` and `limpet restore`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use limpet_link::http::{self, Method};
use limpet_link::{printable, socket};
use serde_json::json;
use smol::future::or;

use crate::cli::output::{self, parse_duration, say, size, span, warn};
use crate::cli::{Client, Globals};
use crate::fleet::backup::{self, Draft, Schedule};
use crate::runtime::Signals;

const EXAMPLES: &str = "Examples:
  limpet backup plane.backup
  limpet backup --every 1d --keep 14 /mnt/elsewhere/limpet

A backup holds the plane's keys: whoever has it can act as the plane.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Backup {
    /// A file or directory here [default: a dated name]. With --every, a directory on the plane's host [default: backups, in its data directory]
    path: Option<PathBuf>,
    /// Have the plane make one now and then this often
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    every: Option<Duration>,
    /// How many scheduled backups to keep
    #[arg(long, default_value_t = 7, value_name = "N", requires = "every")]
    keep: usize,
    /// Show the schedule and how the last backup went
    #[arg(long, conflicts_with_all = ["path", "every"])]
    status: bool,
    /// End the schedule
    #[arg(long, conflicts_with_all = ["path", "every", "status"])]
    off: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  limpet restore plane.backup && limpet serve --public-url https://spare.example.org"
)]
pub struct Restore {
    file: PathBuf,
    /// Set aside the plane that the data directory holds
    #[arg(long)]
    force: bool,
}

pub async fn backup(client: &Client, globals: &Globals, args: Backup) -> Result<()> {
    let set = async |schedule: Schedule| client.send(Method::PUT, "/api/backup/schedule", schedule).await;
    let schedule: Schedule = match args.every {
        Some(every) => {
            let dir = Some(args.path.unwrap_or("backups".into()));
            set(Schedule { dir, every: every.as_secs(), keep: args.keep, ..Schedule::default() }).await?
        }
        None if args.off => set(Schedule::default()).await?,
        None if args.status => client.get("/api/backup/schedule").await?,
        None => return save(client, globals, args.path.unwrap_or_else(|| backup::file_name().into())).await,
    };
    if globals.json {
        return output::json(&schedule);
    }
    let Schedule { dir: Some(dir), every, keep, last_at, last_error } = schedule else {
        say("No backups are scheduled.");
        return Ok(());
    };
    let every = humantime::format_duration(Duration::from_secs(every));
    let last = last_at.map(|at| format!(" The last is {} old.", span(at.elapsed()))).unwrap_or_default();
    say(printable(&format!("A backup goes to {} every {every}, and {keep} are kept.{last}", dir.display())));
    last_error.map_or(Ok(()), |error| Err(anyhow::anyhow!(error)))
}

async fn save(client: &Client, globals: &Globals, path: PathBuf) -> Result<()> {
    let path = if path.is_dir() { path.join(backup::file_name()) } else { path };
    let stop = Signals::to_stop()?;
    let interrupted = async {
        stop.next().await;
        anyhow::bail!("cancelled")
    };
    let bytes =
        or(interrupted, download(client, &path)).await.with_context(|| format!("cannot save {}", path.display()))?;
    if globals.json {
        return output::json(&json!({"path": path.to_string_lossy(), "bytes": bytes}));
    }
    warn(format_args!("Saved {}. It holds the plane's keys: keep it secret, and off the plane's host.", size(bytes)));
    say(path.display());
    Ok(())
}

async fn download(client: &Client, path: &Path) -> Result<u64> {
    let (mut conn, request) = client.prepare(Method::GET, "/api/backup").await?;
    let mut reply = http::send(&mut *conn, request, None).await?;
    let status = reply.head.status();
    if !status.is_success() {
        return Err(socket::refusal(status, &reply.bytes(64 * 1024).await?).into());
    }
    let (mut draft, mut buffer, mut bytes) = (Draft::new(path)?, vec![0; 64 * 1024], 0);
    while let length @ 1.. = reply.read(&mut buffer).await.context("the plane broke off; see its log")? {
        draft.file.write_all(&buffer[..length])?;
        bytes += length as u64;
    }
    draft.commit().map(|()| bytes)
}

pub fn restore(globals: &Globals, Restore { file, force }: Restore) -> Result<()> {
    let data_dir = globals.data_dir();
    let backup::Restored { set_aside, given_up } = backup::restore(&file, &data_dir, force)?;
    if globals.json {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let set_aside = set_aside.as_deref().map(text);
        return output::json(&json!({"dataDir": text(&data_dir), "setAside": set_aside, "unknownCommands": given_up}));
    }
    if let Some(aside) = set_aside {
        warn(format_args!("The plane that was there is now in {}.", aside.display()));
    }
    if given_up > 0 {
        warn(format_args!("Unfinished commands may have run since, so they are unknown and will not run: {given_up}."));
    }
    warn("Nodes disabled, and keys, tokens or grants revoked, since the backup are valid again: repeat those steps.");
    say(format_args!("Restored to {}. Start `limpet serve` at an address that the boards know.", data_dir.display()));
    Ok(())
}
