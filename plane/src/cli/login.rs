//! `limpet login`, and the file that it saves.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use limpet_link::{Endpoint, Security, files};
use limpet_wire::enroll::Fingerprint;
use limpet_wire::kx::Key;
use serde::{Deserialize, Serialize};

use super::{Client, output, user_dir};

const FORMAT: u32 = 1;
const DIR_VARIABLE: &str = "LIMPET_CONFIG_DIR";

#[derive(clap::Args)]
pub struct Args {
    /// The plane's address
    url: String,
    /// The fingerprint that `limpet serve` printed, for a plane with a certificate of its own
    #[arg(long, allow_hyphen_values = true)]
    fingerprint: Option<String>,
    /// An API token
    #[arg(long, env = "LIMPET_TOKEN", hide_env_values = true)]
    token: String,
}

#[derive(Serialize, Deserialize)]
pub struct Login {
    version: u32,
    pub url: String,
    fingerprint: Option<String>,
    pub token: String,
}

impl Login {
    pub fn is_named() -> bool {
        std::env::var_os(DIR_VARIABLE).is_some()
    }

    fn dir() -> PathBuf {
        std::env::var_os(DIR_VARIABLE).map_or_else(|| user_dir("XDG_CONFIG_HOME", ".config"), PathBuf::from)
    }

    pub fn load() -> Result<Option<Self>> {
        let path = Self::dir().join("login.json");
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let login = serde_json::from_slice(&bytes).ok().filter(|login: &Self| login.version == FORMAT);
        login.map(Some).ok_or_else(|| anyhow!("{} is damaged; run `limpet login` again", path.display()))
    }

    pub fn pin(&self) -> Result<Option<Fingerprint>> {
        let parse = |text: &String| {
            Key::parse(text.trim()).map(Fingerprint).context("a fingerprint has 43 characters; copy it again")
        };
        self.fingerprint.as_ref().map(parse).transpose()
    }
}

pub async fn run(args: Args) -> Result<()> {
    let mut endpoint = Endpoint::parse(&args.url).map_err(anyhow::Error::msg)?;
    let clear = endpoint.security == Security::Clear;
    ensure!(
        !clear || endpoint.is_loopback(),
        "plain HTTP would send your credential in clear; use the plane's https:// URL"
    );
    if !clear && args.fingerprint.is_some() {
        endpoint.security = Security::Pinned;
    }
    let login = Login {
        version: FORMAT,
        url: endpoint.to_string(),
        fingerprint: args.fingerprint,
        token: args.token.trim().into(),
    };
    Client::remote(&login)?.get::<serde_json::Value>("/api/programs").await?;
    let dir = Login::dir();
    let content = serde_json::to_vec_pretty(&login)?;
    files::create_private_dir(&dir)
        .and_then(|()| files::write_private(&dir.join("login.json"), &content))
        .with_context(|| format!("cannot save the login in {}", dir.display()))?;
    output::warn(format_args!("Signed in to {}.", login.url));
    Ok(())
}
