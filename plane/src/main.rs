//! `limpet`: the plane, and the operator's command line.

mod api;
mod carrier;
mod cli;
mod console;
mod events;
mod keys;
mod nodes;
mod panes;
mod people;
mod plane;
mod runtime;
mod server;
mod store;
mod time;

fn main() -> std::process::ExitCode {
    cli::main()
}
