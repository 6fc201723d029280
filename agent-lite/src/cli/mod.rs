//! The verbs that a person types on the board.

mod settings;
mod status;
mod upkeep;

use std::io::Write;
use std::path::Path;

use lexopt::{Arg, Parser, ValueExt};
use limpet_wire::PROTOCOL_VERSION;

use crate::home::Home;
use crate::{Result, agent, keeper, sys, undo, update};

const HELP: &str = "\
limpet-agent keeps this board linked to a Limpet plane.

  enroll JOIN [--name N]          join a plane, with the line from `limpet key create` (- reads it from stdin)
  enroll --server URL --key KEY   join any protocol 14 plane
      [--publisher KEY] [--proxy URL] [--panes keeper|tmux] [--insecure-http] [--force]
  run                             keep the link up, in the foreground
  status [--probe] [--json]       show the state; --probe also tries a handshake
  configure [--key KEY] [--server URL]... [--proxy URL|none] [--panes keeper|tmux]
  maintenance [on|off] [--json]   refuse new panes, or allow them again
  policy [--json]                 show what the plane may ask for
  policy set|allow|deny CLASS...  terminal, exec, files, forward, service, update, ssh
  policy forward TARGET...        where tunnels may lead: loopback, any, HOST[:PORT] or NETWORK/BITS[:PORT]
  policy reset
  service install|uninstall|start|stop|restart|status
                                  run the agent under systemd or procd
  update [pin KEY] [--json]       show the last update, or pin the key that must sign the next
  ssh consent --network FINGERPRINT --operator KEY --command PATH
      [--pty] [--auto-accept] [--max-seconds N] [--purpose TEXT] [--server PATH]
                                  allow leased SSH to one command, and print the offer to register
  ssh status|withdraw|fence       show the service, end it, or reopen it after a power cut in a session
  unenroll                        forget the plane and this board's keys
  version

State is in LIMPET_AGENT_HOME: /etc/limpet for root, else ~/.config/limpet-agent.";

pub enum Failure {
    Usage(String),
    Failed(String),
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Failed(message)
    }
}

impl From<lexopt::Error> for Failure {
    fn from(error: lexopt::Error) -> Self {
        Self::Usage(error.to_string())
    }
}

pub fn main() -> Result<(), Failure> {
    let mut parser = Parser::from_env();
    let verb = match parser.next()? {
        Some(Arg::Value(verb)) => verb.to_string_lossy().into(),
        Some(Arg::Long("version") | Arg::Short('V')) => "version".into(),
        Some(Arg::Long("help") | Arg::Short('h')) => "help".into(),
        Some(other) => return Err(other.unexpected().into()),
        None => return Err(Failure::Usage("a verb is needed, such as `status`".into())),
    };
    let verb: String = verb;
    match &*verb {
        "keeper" => return Ok(keeper::main(parser.raw_args()?.as_slice())?),
        "undo-timer" => return Ok(undo::main(Path::new(&parser.value()?))?),
        "update-guard" => {
            let (version, trial_ms) = (parser.value()?.string()?, parser.value()?.parse()?);
            return Ok(update::guard(&version, trial_ms, Path::new(&parser.value()?))?);
        }
        "update-try" => return Ok(update::start_candidate(&parser.value()?.string()?)?),
        _ => {}
    }
    if verb == "help" || parser.raw_args()?.as_slice().iter().any(|word| word == "--help" || word == "-h") {
        say(HELP);
        return Ok(());
    }
    match &*verb {
        "run" => {
            Arguments::read(parser, &[], &[], 0)?;
            let home = Home::locate()?;
            sys::complete_environment();
            Ok(agent::run(home)?)
        }
        "version" => {
            say(&format!("limpet-agent {} (node protocol v{PROTOCOL_VERSION})", crate::version()));
            Ok(())
        }
        "enroll" => settings::enroll(parser),
        "status" => status::status(parser),
        "configure" => settings::configure(parser),
        "maintenance" => settings::maintenance(parser),
        "policy" => settings::policy(parser),
        "service" => upkeep::service(parser),
        "update" => upkeep::update(parser),
        "ssh" => crate::ssh::command(parser),
        "unenroll" => settings::unenroll(parser),
        // Not repeated: it may be a join string, which holds a secret.
        _ => Err(Failure::Usage("there is no such verb".into())),
    }
}

/// Prints a line. A reader that has gone is no failure.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// What follows a verb.
#[derive(Default)]
pub struct Arguments {
    pub words: Vec<String>,
    options: Vec<(String, String)>,
}

impl Arguments {
    /// Takes the named flags and options with a value, and at most `most_words` other words.
    pub fn read(mut parser: Parser, flags: &[&str], valued: &[&str], most_words: usize) -> Result<Self, Failure> {
        let mut all = Self::default();
        while let Some(argument) = parser.next()? {
            match argument {
                Arg::Long(name) if flags.contains(&name) => all.options.push((name.into(), String::new())),
                Arg::Long(name) if valued.contains(&name) => {
                    all.options.push((name.into(), parser.value()?.to_string_lossy().into()));
                }
                Arg::Value(word) if all.words.len() < most_words => all.words.push(word.to_string_lossy().into()),
                Arg::Value(_) => return Err(Failure::Usage("there are too many arguments".into())),
                other => return Err(other.unexpected().into()),
            }
        }
        Ok(all)
    }

    pub fn all(&self, option: &str) -> Vec<String> {
        self.options.iter().filter(|(name, _)| name == option).map(|(_, value)| value.clone()).collect()
    }

    pub fn get(&self, option: &str) -> Option<String> {
        self.all(option).pop()
    }

    pub fn has(&self, option: &str) -> bool {
        self.get(option).is_some()
    }
}
