//! `limpet program`.

use anyhow::Result;
use limpet_link::http::Method;
use serde_json::{Map, Value, json};

use super::client::encode;
use super::output::{self, cell};
use super::{Client, Globals};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List programs
    List,
    /// Define a program, or replace its definition
    #[command(after_help = "Example:\n  limpet program set log -- logread -f\n  limpet shell router-7 --program log")]
    Set {
        id: String,
        /// May be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
        env: Vec<(String, String)>,
        #[arg(long)]
        disabled: bool,
        #[arg(last = true, required = true)]
        argv: Vec<String>,
    },
    /// Remove a program
    Remove { id: String },
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).ok_or("expected NAME=VALUE")
}

pub async fn run(client: &Client, globals: &Globals, verb: Verb) -> Result<()> {
    let path = |id: &str| format!("/api/programs/{}", encode(id));
    match verb {
        Verb::List => {}
        Verb::Set { id, env, disabled, argv } => {
            let env: Map<String, Value> = env.into_iter().map(|(name, value)| (name, value.into())).collect();
            let program = json!({"binary": argv[0], "args": argv[1..], "env": env, "enabled": !disabled});
            client.send::<Value>(Method::PUT, &path(&id), program).await?;
        }
        Verb::Remove { id } => client.delete(&path(&id)).await?,
    }
    let programs: Vec<Value> = client.get("/api/programs").await?;
    if globals.json {
        return output::json(&programs);
    }
    let rows = programs.iter().map(|program| ["id", "enabled", "binary", "args"].map(|name| cell(&program[name])));
    output::table(["ID", "ENABLED", "BINARY", "ARGUMENTS"], rows, "No programs.");
    Ok(())
}
