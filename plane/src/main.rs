//! `limpet`: the plane, and the operator's command line.

mod acme;
mod api;
mod carrier;
mod cli;
mod console;
mod events;
mod fleet;
mod keys;
mod nodes;
mod panes;
mod people;
mod plane;
mod runtime;
mod server;
mod setup;
mod ssh;
mod store;
mod time;
mod updates;
mod webproxy;

fn main() -> std::process::ExitCode {
    cli::main()
}
