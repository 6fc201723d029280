//! `limpet user` and `limpet token`.

use std::time::Duration;

use anyhow::Result;
use limpet_link::http::Method;
use serde_json::{Value, json};

use super::client::encode;
use super::output::{self, cell, parse_duration, say, warn};
use super::{Client, Globals, prompt};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Add a user, and print the link at which they choose a password
    #[command(after_help = "Example:\n  limpet user add ann && limpet user grant ann --tag north --access edit")]
    Add {
        name: String,
        #[arg(long)]
        admin: bool,
        /// Read the password from standard input, and make no link
        #[arg(long)]
        password_stdin: bool,
    },
    /// List users
    List,
    /// Print a one-time link that sets a user's password; with no name, the first admin's link
    Link { name: Option<String> },
    /// Make a user an admin or a member
    Role {
        name: String,
        #[arg(value_parser = ["admin", "member"], ignore_case = true)]
        role: String,
    },
    /// Lock a user out, and cut what they have open
    Disable { name: String },
    /// Let a disabled user back in
    Enable { name: String },
    /// Turn off one-time codes for a user who has lost their authenticator
    TotpOff { name: String },
    /// Remove a user with their tokens, grants and shares
    Delete { name: String },
    /// Let a member see or use a node, every node with a tag, or one terminal
    #[command(after_help = "Example:\n  limpet user grant ann --node gate-7 --access edit --ttl 2h")]
    Grant {
        name: String,
        #[command(flatten)]
        target: Target,
        #[arg(long, value_parser = ["view", "edit"], ignore_case = true, default_value = "view")]
        access: String,
        /// [default: for ever]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
    },
    /// List grants
    Grants { name: Option<String> },
    /// End a grant, and cut what rests on it
    Revoke {
        /// The id from `limpet user grants`
        grant: String,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Target {
    #[arg(long)]
    node: Option<String>,
    #[arg(long)]
    tag: Option<String>,
    #[arg(long)]
    pane: Option<String>,
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<()> {
    let change = async |name: String, change: Value, outcome: &str| {
        let user = client.send(Method::PATCH, &format!("/api/users/{}", encode(&name)), change).await?;
        report(globals, &user, &format!("{} {outcome}.", cell(&user["name"])), None)
    };
    match verb {
        Verb::Add { name, admin, password_stdin } => {
            let password = password_stdin.then(|| prompt::secret("Password")).transpose()?;
            let role = if admin { "admin" } else { "member" };
            let user = client.post("/api/users", json!({"name": name, "role": role, "password": password})).await?;
            let next = if password_stdin { "" } else { " Send them this link, which is good once, for three days:" };
            report(globals, &user, &format!("Added {}.{next}", cell(&user["name"])), Some("link"))
        }
        Verb::List => {
            let columns = [
                ("NAME", "name"),
                ("ROLE", "role"),
                ("DISABLED", "disabled"),
                ("PASSWORD", "hasPassword"),
                ("TOTP", "totp"),
                ("LAST SIGN-IN", "lastSignIn"),
            ];
            list(client, globals, "/api/users", columns, "No users. `limpet user link` makes the first admin.").await
        }
        Verb::Link { name } => {
            let link = client.post("/api/links", json!({"user": name})).await?;
            report(globals, &link, "This link is good once, for three days:", Some("url"))
        }
        Verb::Role { name, role } => change(name, json!({"role": role.to_lowercase()}), "has the new role").await,
        Verb::Disable { name } => change(name, json!({"disabled": true}), "is disabled").await,
        Verb::Enable { name } => change(name, json!({"disabled": false}), "is enabled").await,
        Verb::TotpOff { name } => change(name, json!({"totp": false}), "needs no one-time code now").await,
        Verb::Delete { name } => remove(client, "/api/users", &name, "Deleted").await,
        Verb::Grant { name, target: Target { node, tag, pane }, access, ttl } => {
            let (access, ttl) = (access.to_lowercase(), ttl.map(|ttl| ttl.as_secs()));
            let new = json!({"user": name, "node": node, "tag": tag, "pane": pane, "access": access, "ttl": ttl});
            let grant: Value = client.post("/api/grants", new).await?;
            let [id, user, kind, label] = ["id", "user", "kind", "label"].map(|name| cell(&grant[name]));
            report(globals, &grant, &format!("{user} may {access} {kind} {label} (grant {id})."), None)
        }
        Verb::Grants { name } => {
            let path = format!("/api/grants?user={}", encode(&name.unwrap_or_default()));
            let columns = [
                ("ID", "id"),
                ("USER", "user"),
                ("ACCESS", "access"),
                ("KIND", "kind"),
                ("TARGET", "label"),
                ("EXPIRES", "expiresAt"),
            ];
            list(client, globals, &path, columns, "No grants. Make one with `limpet user grant`.").await
        }
        Verb::Revoke { grant } => remove(client, "/api/grants", &grant, "Revoked").await,
    }
}

#[derive(clap::Subcommand)]
pub enum TokenVerb {
    /// Make a token with your rights, and print it
    #[command(after_help = "Example:\n  limpet token create backup-script --ttl 90d")]
    Create {
        /// What uses it
        name: String,
        /// [default: for ever]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// Make it for this user, with their rights
        #[arg(long)]
        user: Option<String>,
    },
    /// List tokens
    List,
    /// End a token, and cut what it has open
    Revoke {
        /// The id from `limpet token list`
        id: String,
    },
}

pub async fn token(client: &Client, globals: &Globals, verb: TokenVerb) -> Result<()> {
    match verb {
        TokenVerb::Create { name, ttl, user } => {
            let new = json!({"name": name, "ttl": ttl.map(|ttl| ttl.as_secs()), "user": user});
            report(globals, &client.post("/api/tokens", new).await?, "This token is shown only now:", Some("token"))
        }
        TokenVerb::List => {
            let columns =
                [("ID", "id"), ("USER", "user"), ("NAME", "name"), ("LAST USED", "lastUsed"), ("EXPIRES", "expiresAt")];
            list(client, globals, "/api/tokens", columns, "No tokens. Make one with `limpet token create`.").await
        }
        TokenVerb::Revoke { id } => {
            // A secret must not travel in a URL.
            anyhow::ensure!(!id.contains("lpt_"), "that is the token itself; give its id, from `limpet token list`");
            remove(client, "/api/tokens", &id, "Revoked").await
        }
    }
}

/// Prints the answer as JSON; or else a message, with one member alone on standard output for scripts.
pub fn report(globals: &Globals, answer: &Value, message: &str, member: Option<&str>) -> Result<()> {
    if globals.json {
        return output::json(answer);
    }
    warn(limpet_link::printable(message));
    if let Some(text) = member.and_then(|member| answer[member].as_str()) {
        say(limpet_link::printable(text));
    }
    Ok(())
}

/// Prints a listing. Each column is a heading and a member's name.
pub async fn list<const N: usize>(
    client: &Client,
    globals: &Globals,
    path: &str,
    columns: [(&str, &str); N],
    empty: &str,
) -> Result<()> {
    let rows: Vec<Value> = client.get(path).await?;
    if globals.json {
        return output::json(&rows);
    }
    let cells = rows.iter().map(|row| columns.map(|(_, member)| cell(&row[member])));
    output::table(columns.map(|(heading, _)| heading), cells, empty);
    Ok(())
}

pub async fn remove(client: &Client, collection: &str, id: &str, done: &str) -> Result<()> {
    client.delete::<()>(&format!("{collection}/{}", encode(id))).await?;
    warn(format_args!("{done} {}.", id.trim()));
    Ok(())
}
