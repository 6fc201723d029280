//! `limpet setup`: from a fresh VPS to a running service and a sign-in link.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use limpet_link::{Endpoint, files, timeout};
use serde_json::{Value, json};
use smol::Timer;

use crate::cli::output::{cell, say, warn};
use crate::cli::{Client, serve};

const UNIT: &str = include_str!("../../systemd/limpet.service");
/// The unit names the next three.
const BINARY: &str = "/usr/bin/limpet";
const OPTIONS: &str = "/etc/default/limpet";
const DATA_DIR: &str = "/var/lib/limpet";
const PACKAGED_UNIT: &str = "/lib/systemd/system/limpet.service";
const OWN_UNIT: &str = "/etc/systemd/system/limpet.service";
const PATIENCE: Duration = Duration::from_secs(30);

const EXAMPLES: &str = "Examples:
  limpet setup --domain plane.example.org --email ops@example.org
  limpet setup --public-url https://203.0.113.7
  limpet setup --public-url https://example.org/limpet --listen 127.0.0.1:8080    (behind a proxy)
  limpet setup                                  install this binary, and keep the settings";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A name that points here. Browsers get a certificate for it from Let's Encrypt, whose terms you accept
    #[arg(long, value_name = "NAME", conflicts_with = "public_url")]
    domain: Option<String>,
    /// Where Let's Encrypt may reach you
    #[arg(long, requires = "domain")]
    email: Option<String>,
    /// Where boards and browsers find the plane [default: this machine's address]
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// [default: 0.0.0.0:443]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// More options for `limpet serve`
    #[arg(last = true, value_name = "OPTION")]
    more: Vec<String>,
}

impl Args {
    /// The options for `limpet serve`, checked; `None` if none was given.
    fn serve_options(self) -> Result<Option<String>> {
        let mut words: Vec<String> = Vec::new();
        if let Some(domain) = self.domain {
            let url = if domain.contains("://") { domain } else { format!("https://{}", domain.trim()) };
            let url = Endpoint::parse(&url).map_err(anyhow::Error::msg)?;
            crate::acme::domain(&url)?;
            words.extend(["--tls".into(), "acme".into(), "--public-url".into(), url.web_url()]);
        }
        let named = [("--acme-email", self.email), ("--public-url", self.public_url), ("--listen", self.listen)];
        words.extend(named.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?.trim().into()])).flatten());
        words.extend(self.more);
        if words.is_empty() {
            return Ok(None);
        }
        if !words.iter().any(|word| word.starts_with("--listen")) {
            words.extend(["--listen".into(), "0.0.0.0:443".into()]);
        }
        let needs_quoting = |c: char| c.is_whitespace() || c.is_control() || "\"'\\$`".contains(c);
        if let Some(word) = words.iter().find(|word| word.contains(needs_quoting)) {
            bail!("{OPTIONS} cannot hold \"{word}\"; use a value with no spaces, quotes or $");
        }
        let command = ["limpet serve"].into_iter().chain(words.iter().map(String::as_str));
        serve::Args::try_parse_from(command).unwrap_or_else(|usage| usage.exit()).check()?;
        Ok(Some(words.join(" ")))
    }
}

pub async fn run(args: Args) -> Result<()> {
    let options = args.serve_options()?;
    ensure!(rustix::process::geteuid().is_root(), "setup installs a service; run it with sudo");
    ensure!(
        Path::new("/run/systemd/system").is_dir(),
        "this machine does not run systemd; start `limpet serve` from its init"
    );

    install(BINARY, &fs::read("/proc/self/exe")?, 0o755)?;
    if !Path::new(PACKAGED_UNIT).exists() {
        install(OWN_UNIT, UNIT.as_bytes(), 0o644)?;
    }
    if let Some(options) = options {
        let content = format!(
            "# Options for `limpet serve`. After a change: systemctl restart limpet\nLIMPET_OPTIONS=\"{options}\"\n"
        );
        if let Some(old) = fs::read(OPTIONS).ok().filter(|old| old != content.as_bytes()) {
            install(&format!("{OPTIONS}.old"), &old, 0o600)?;
        }
        install(OPTIONS, content.as_bytes(), 0o600)?;
    }
    for arguments in [&["daemon-reload"][..], &["enable", "--quiet", "limpet.service"], &["restart", "limpet.service"]]
    {
        let status = Command::new("systemctl").args(arguments).status().context("cannot run systemctl")?;
        ensure!(status.success(), "`systemctl {}` failed; `journalctl -u limpet` may say why", arguments.join(" "));
    }

    let client = Client::local(DATA_DIR.into())?;
    let answered = async {
        loop {
            match client.get::<Value>("/api/auth").await {
                Ok(state) => return state,
                Err(_) => Timer::after(Duration::from_millis(200)).await,
            };
        }
    };
    let state =
        timeout(PATIENCE, answered).await.context("the service did not start; `journalctl -u limpet` says why")?;
    if state["needsAdmin"] == true {
        warn("The plane is running. Open this link to become its first admin:");
        say(cell(&client.post::<Value>("/api/links", json!({})).await?["url"]));
    } else {
        warn("The plane is running. If you have lost your password, run `limpet user link NAME`.");
    }
    Ok(())
}

fn install(path: &str, content: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    let write = |path: &Path| {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        files::write_private(path, content)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    write(Path::new(path)).with_context(|| format!("cannot write {path}"))?;
    warn(format_args!("Wrote {path}"));
    Ok(())
}
