//! Many simulated boards in one process. Their enrollment, TLS, links, heartbeats and backoff are real; a command that
//! they are asked to run starts no process and exits 0.

mod board;
mod session;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use limpet_link::{Dialer, Endpoint};
use limpet_wire::enroll::Join;
use smol::{LocalExecutor, Timer};

use board::Board;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: limpet-load JOIN BOARDS SECONDS";
const ENROLLING_AT_ONCE: usize = 16;

fn main() -> ExitCode {
    let executor = LocalExecutor::new();
    let Err(error) = limpet_link::block_on(executor.run(run(&executor))) else { return ExitCode::SUCCESS };
    eprintln!("limpet-load: {error}");
    ExitCode::FAILURE
}

async fn run(executor: &LocalExecutor<'static>) -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [join, boards, seconds] = &arguments[..] else { return Err(USAGE.into()) };
    let (Ok(boards), Ok(seconds)) = (boards.parse::<usize>(), seconds.parse()) else { return Err(USAGE.into()) };
    let join = Join::parse(join).map_err(|flaw| format!("that is no join string: {flaw}"))?;
    let endpoint = Endpoint::parse(join.urls.split(',').next().unwrap_or_default())?;
    if !endpoint.is_loopback() {
        return Err(format!("{endpoint} is not on this machine; start a plane on 127.0.0.1").into());
    }
    let dialer = Dialer { pin: Some(join.fingerprint), ..Dialer::default() };

    let fleet = async {
        for first in (0..boards).step_by(ENROLLING_AT_ONCE) {
            let enroll = |number| Board::enroll(dialer.clone(), endpoint.clone(), join.setup_key.to_owned(), number);
            let batch: Vec<_> = (first..boards).take(ENROLLING_AT_ONCE).map(|n| executor.spawn(enroll(n))).collect();
            for board in batch {
                executor.spawn(board.await?.stay_linked()).detach();
            }
        }
        smol::future::pending().await
    };
    let time_up = async {
        Timer::after(Duration::from_secs(seconds)).await;
        Ok(())
    };
    smol::future::or(time_up, fleet).await
}
