//! The arguments of `limpet ssh`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use limpet_wire::ssh::{Id, Label, MAXIMUM_SECONDS, QUORUM};

use super::govern::{Right, Target};
use super::listing::Listing;
use crate::cli::output::parse_duration;

#[derive(Args)]
pub struct Ssh {
    /// Your keys and what you have seen of the network [default: ~/.config/limpet/ssh]
    #[arg(long, env = "LIMPET_SSH_HOME", global = true, value_name = "DIR")]
    pub home: Option<PathBuf>,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Request a session on a node, and run OpenSSH over it
    Connect {
        #[command(flatten)]
        wish: Wish,
        /// Use a session that `request` made
        #[arg(long, conflicts_with = "seconds")]
        session: Option<String>,
        /// Do not show the time left
        #[arg(long, short)]
        quiet: bool,
    },
    /// Request a session, and print its id
    Request(Wish),
    /// Accept a session, as its service's operator
    Accept { session: String },
    /// End a session, member, grant or service for good
    Revoke {
        target: Target,
        /// Its id, or a member's or service's name
        id: String,
        #[command(flatten)]
        route: Route,
    },
    /// End a service for good, as its operator
    Withdraw {
        service: String,
        #[command(flatten)]
        route: Route,
    },
    /// Let a board that stopped during a session take new ones, as its operator
    Fence { service: String },
    /// Print your key, making one if need be
    Key,
    /// Pin a network by its fingerprint, and print your key
    Join { fingerprint: Id },
    /// Admit a member, as a root
    Admit {
        key: Id,
        #[arg(long, value_parser = label)]
        name: String,
        #[command(flatten)]
        term: Term,
    },
    /// Give a member rights, as a root
    Grant {
        member: String,
        #[arg(required = true)]
        rights: Vec<Right>,
        /// For this service only
        #[arg(long)]
        service: Option<String>,
        #[command(flatten)]
        term: Term,
    },
    /// Put a board's offer on the network, as its operator
    Register(Register),
    /// Create a network, or start its next epoch
    #[command(subcommand)]
    Network(NetworkVerb),
    /// Show the voters, as the plane sees them
    Status,
    #[command(flatten)]
    List(Listing),
}

#[derive(Args)]
pub struct Wish {
    /// A service's name or key, or its node's id
    pub node: String,
    /// How long the session may last [default: as long as the service allows]
    #[arg(long, value_parser = clap::value_parser!(u64).range(2..=MAXIMUM_SECONDS))]
    pub seconds: Option<u64>,
    /// An OpenSSH Ed25519 key [default: one made for you]
    #[arg(long, short, value_name = "FILE")]
    pub identity: Option<PathBuf>,
}

#[derive(Args)]
pub struct Term {
    /// Let it expire after this long, such as 90d [default: never]
    #[arg(long = "for", value_parser = parse_duration, value_name = "DURATION")]
    pub lasting: Option<Duration>,
}

#[derive(Args)]
pub struct Route {
    /// Only print the signed revocation, to hand to voters
    #[arg(long)]
    pub direct: bool,
}

#[derive(Args)]
pub struct Register {
    pub node: String,
    /// What `limpet-agent ssh consent` printed, or what `--sign-only` did
    pub offer: String,
    /// What members call the service [default: the node's name]
    #[arg(long, value_parser = label)]
    pub name: Option<String>,
    /// Refuse unless the command has this SHA-256
    #[arg(long)]
    pub sha256: Option<Id>,
    /// Print the signed service for holders of `register` and `manage` to submit
    #[arg(long)]
    pub sign_only: bool,
    #[command(flatten)]
    pub term: Term,
}

#[derive(Subcommand)]
pub enum NetworkVerb {
    /// Create the plane's network, with you as a root and a member with every right
    Create {
        /// Your name as a member
        #[arg(long, value_parser = label, default_value = "root")]
        name: String,
        /// A key from `limpet authority init`; give four
        #[arg(long, required = true, value_name = "KEY")]
        voter: Vec<Id>,
        /// Another root's key
        #[arg(long, value_name = "KEY")]
        root: Vec<Id>,
        /// Discard the plane's present network, such as the demo's
        #[arg(long)]
        replace: bool,
    },
    /// Start a new epoch, to replace voters or roots or to mend a split. It ends all sessions
    Epoch {
        /// All four of the new epoch's voters [default: the same]
        #[arg(long, value_name = "KEY")]
        voter: Vec<Id>,
        /// All of its roots [default: the same]
        #[arg(long, value_name = "KEY")]
        root: Vec<Id>,
        /// How many of the present voters must report their revocations
        #[arg(long, default_value_t = QUORUM)]
        reports: usize,
    },
}

fn label(text: &str) -> Result<String, &'static str> {
    Label(text.trim())
        .is_valid()
        .then(|| text.trim().into())
        .ok_or("expected 1 to 128 bytes, without control characters")
}
