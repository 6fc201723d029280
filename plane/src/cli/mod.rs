//! The operator's command line. Every verb but `serve` and `demo` is a client of the API.

mod audit;
pub mod client;
mod demo;
pub mod exec;
mod keys;
pub mod login;
mod node;
pub mod nodes;
pub mod output;
mod panes;
mod programs;
mod prompt;
pub mod serve;
mod share;
mod terminal;
mod users;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
pub use client::Client;

const EXAMPLES: &str = "Examples:
  limpet demo                       try it, with this machine as the board
  limpet serve                      run a plane
  limpet key create                 print the line that enrolls a board
  limpet shell router-7             open a terminal; Ctrl-] detaches
  limpet exec router-7 -- uptime    run one command";

/// Terminals, commands, files and tunnels for boards behind NAT.
#[derive(Parser)]
#[command(name = "limpet", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Globals {
    /// The plane's state [default: /var/lib/limpet for root, else ~/.local/share/limpet]
    #[arg(long, env = "LIMPET_DATA_DIR", global = true, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Print JSON alone on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

impl Globals {
    pub fn data_dir(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(|| match rustix::process::geteuid().is_root() {
            true => "/var/lib/limpet".into(),
            false => user_dir("XDG_DATA_HOME", ".local/share"),
        })
    }
}

/// Limpet's folder below an XDG base directory.
pub fn user_dir(variable: &str, default: &str) -> PathBuf {
    let named = std::env::var_os(variable).filter(|dir| !dir.is_empty()).map(PathBuf::from);
    named.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(default)).join("limpet")
}

#[derive(Subcommand)]
enum Verb {
    /// Run a loopback plane with this machine enrolled as `demo`
    Demo(demo::Args),
    /// Run the plane
    Serve(serve::Args),
    /// Install the plane as a systemd service, and print a sign-in link
    Setup(crate::setup::Args),
    /// Use a plane on another machine
    Login(login::Args),
    /// Revoke the saved login
    Logout,
    /// Make, list and revoke setup keys
    #[command(subcommand)]
    Key(keys::Verb),
    /// List nodes
    Nodes(nodes::Args),
    /// Inspect or change one node
    #[command(subcommand)]
    Node(node::Verb),
    /// Open a terminal on a node
    Shell(panes::Shell),
    /// List terminals
    Panes,
    /// Join a terminal
    Attach(panes::Attach),
    /// End a terminal
    Kill { pane: String },
    #[command(flatten)]
    Fleet(crate::fleet::cli::Verb),
    /// Define what terminals may run besides the login shell
    #[command(subcommand)]
    Program(programs::Verb),
    /// Make a link that opens one terminal with no account
    Share(share::Args),
    /// Add users, and grant them access
    #[command(subcommand)]
    User(users::Verb),
    /// Make, list and revoke API tokens
    #[command(subcommand)]
    Token(users::TokenVerb),
    /// Show who did what, newest first
    Audit(audit::Args),
    /// Record terminals, and fetch the recordings
    #[command(subcommand)]
    Recording(audit::RecordingVerb),
    /// Leased SSH: sessions that three of four voters must keep alive
    Ssh(crate::ssh::Ssh),
    /// Run one of leased SSH's four voters
    #[command(subcommand)]
    Authority(crate::ssh::AuthorityCommand),
    /// Sign agents, and give them to the plane
    #[command(subcommand)]
    Release(crate::updates::cli::Release),
    /// Roll a release out, to a canary first
    Update(crate::updates::cli::Update),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let Cli { globals, verb } = Cli::parse();
    crate::runtime::run(run(&globals, verb)).unwrap_or_else(|error| {
        output::warn(format_args!("limpet: {}", limpet_link::printable(&format!("{error:#}"))));
        ExitCode::FAILURE
    })
}

async fn run(globals: &Globals, verb: Verb) -> Result<ExitCode> {
    let client = || Client::new(globals);
    match verb {
        Verb::Shell(args) => return panes::shell(&client()?, args).await,
        Verb::Attach(args) => return panes::attach(&client()?, args).await,
        Verb::Ssh(args) => return args.run(globals).await,
        Verb::Authority(verb) => verb.run(globals).await,
        Verb::Fleet(verb) => return crate::fleet::cli::run(globals, verb).await,
        Verb::Demo(args) => demo::run(globals, args).await,
        Verb::Serve(args) => serve::run(globals, args).await,
        Verb::Login(args) => login::run(args).await,
        Verb::Key(verb) => keys::run(&client()?, globals, verb).await,
        Verb::Nodes(args) => nodes::run(&client()?, globals, args).await,
        Verb::Node(verb) => node::run(&client()?, globals, verb).await,
        Verb::Panes => panes::list(&client()?, globals).await,
        Verb::Kill { pane } => panes::kill(&client()?, &pane).await,
        Verb::Program(verb) => programs::run(&client()?, globals, verb).await,
        Verb::Setup(args) => crate::setup::run(args).await,
        Verb::Logout => login::logout().await,
        Verb::Share(args) => share::run(&client()?, globals, args).await,
        Verb::User(verb) => users::run(&client()?, globals, verb).await,
        Verb::Token(verb) => users::token(&client()?, globals, verb).await,
        Verb::Audit(args) => audit::run(&client()?, globals, args).await,
        Verb::Recording(verb) => audit::recording(&client()?, globals, verb).await,
        Verb::Release(verb) => crate::updates::cli::release(globals, verb).await,
        Verb::Update(args) => crate::updates::cli::update(&client()?, globals, args).await,
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "limpet", &mut script);
            output::say(String::from_utf8_lossy(&script));
            Ok(())
        }
    }
    .map(|()| ExitCode::SUCCESS)
}
