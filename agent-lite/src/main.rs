//! `limpet-agent`: the one binary on a board.

mod agent;
mod board;
mod child;
mod cli;
mod commands;
mod config;
mod enroll;
mod exec;
mod files;
mod firstboot;
mod home;
mod keeper;
mod link;
mod log;
mod panes;
mod policy;
mod programs;
mod service;
mod settings;
mod ssh;
mod sys;
mod tcp;
mod transfer;
mod undo;
mod update;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use limpet_wire::json::{Json, List, Text, ToJson};

/// An error is one line for a person, which names the cause and, where there is one, the remedy.
pub type Result<T = (), E = String> = std::result::Result<T, E>;

pub trait Context<T> {
    /// Says what was being attempted.
    fn context(self, attempt: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, attempt: impl Display) -> Result<T> {
        self.map_err(|error| explain(&attempt, &error))
    }
}

fn explain(attempt: &dyn Display, error: &dyn Display) -> String {
    format!("{attempt}: {error}")
}

pub fn json(value: &dyn ToJson) -> String {
    Json(value).to_string()
}

pub fn texts(strings: &[String]) -> Vec<Text<'_>> {
    strings.iter().map(|string| Text::new(string)).collect()
}

pub fn strings<'a>(list: List<'a, Text<'a>>) -> Vec<String> {
    list.iter().map(|text| text.to_string()).collect()
}

pub fn version() -> &'static str {
    update::stamp().version
}

fn main() -> ExitCode {
    let (status, message) = match cli::main() {
        Ok(()) => return ExitCode::SUCCESS,
        Err(cli::Failure::Failed(message)) => (1, message),
        Err(cli::Failure::Usage(message)) => (2, format!("{message}; see `limpet-agent help`")),
    };
    let _ = writeln!(std::io::stderr(), "limpet-agent: {}", limpet_link::printable(&message));
    ExitCode::from(status)
}
