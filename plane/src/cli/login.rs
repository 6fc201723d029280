//! `limpet login`, and the file that it saves.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use limpet_link::{DialError, Endpoint, Security, files, printable};
use limpet_wire::enroll::Fingerprint;
use limpet_wire::kx::Key;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Client, output, prompt, user_dir};
use crate::people::CODE_REQUIRED;

const FORMAT: u32 = 1;
const DIR_VARIABLE: &str = "LIMPET_CONFIG_DIR";

#[derive(clap::Args)]
pub struct Args {
    /// The plane's address
    url: String,
    /// The fingerprint that `limpet serve` printed, for a plane with a certificate of its own
    #[arg(long, allow_hyphen_values = true)]
    fingerprint: Option<String>,
    /// Your name on the plane; asked for unless given
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// An API token, in place of a password
    #[arg(long, env = "LIMPET_TOKEN", hide_env_values = true)]
    token: Option<String>,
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

    pub fn dir() -> PathBuf {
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
    let mut login = Login {
        version: FORMAT,
        url: endpoint.to_string(),
        fingerprint: args.fingerprint,
        token: args.token.unwrap_or_default().trim().into(),
    };
    if login.token.is_empty() {
        login.token = ask_for_token(&login, args.user).await?;
    }
    let me: Value = Client::remote(&login)?.get("/api/me").await?;
    let dir = Login::dir();
    let content = serde_json::to_vec_pretty(&login)?;
    files::create_private_dir(&dir)
        .and_then(|()| files::write_private(&dir.join("login.json"), &content))
        .with_context(|| format!("cannot save the login in {}", dir.display()))?;
    output::warn(format_args!("Signed in to {} as {}.", login.url, printable(&output::cell(&me["name"]))));
    Ok(())
}

async fn ask_for_token(login: &Login, name: Option<String>) -> Result<String> {
    // A wrong address or certificate is reported before any question.
    let client = Client::remote(login)?;
    client.get::<Value>("/api/auth").await?;
    let name = name.map_or_else(|| prompt::line("Name"), Ok)?;
    let label = format!("limpet login on {}", rustix::system::uname().nodename().to_string_lossy());
    let mut offer = json!({"name": name, "password": prompt::secret("Password")?, "label": label});
    let issued: Value = match client.post("/api/auth/token", &offer).await {
        Err(refusal) if refusal.to_string().contains(CODE_REQUIRED) => {
            offer["code"] = prompt::line("One-time code")?.into();
            client.post("/api/auth/token", &offer).await?
        }
        answer => answer?,
    };
    Ok(output::cell(&issued["token"]))
}

pub async fn logout() -> Result<()> {
    let login = Login::load()?.context("no login is saved here")?;
    match Client::remote(&login)?.post::<()>("/api/auth/sign-out", ()).await {
        Err(error) if !matches!(error.downcast_ref(), Some(DialError::Refused(401, _))) => return Err(error),
        _revoked_now_or_earlier => std::fs::remove_file(Login::dir().join("login.json"))?,
    }
    output::warn(format_args!("Signed out of {}.", login.url));
    Ok(())
}
