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

/// musl's own allocator hands large blocks back to the kernel at once, which halves the speed of a copy.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
