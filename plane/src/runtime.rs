//! The one executor. It runs on the main thread, so a keystroke crosses no threads; disk syncs and password hashes go
//! to `smol::unblock`.

use std::io;
use std::os::unix::net::UnixStream;

use smol::{Async, Executor, Task};

static EXECUTOR: Executor<'static> = Executor::new();

/// The task stops when its handle is dropped, unless it is detached.
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Task<T> {
    EXECUTOR.spawn(work)
}

pub fn run<T>(main: impl Future<Output = T>) -> T {
    limpet_link::block_on(EXECUTOR.run(main))
}

/// Takes over some signals, and lets a task wait for them.
pub struct Signals(Async<UnixStream>);

impl Signals {
    pub fn new(signals: &[i32]) -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        for &signal in signals {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(Self(Async::new(reader)?))
    }

    /// Interrupt, terminate and hang up.
    pub fn to_stop() -> io::Result<Self> {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
        Self::new(&[SIGINT, SIGTERM, SIGHUP])
    }

    pub async fn next(&self) {
        // Waiting first costs no system call when the task wakes for something else.
        while self.0.readable().await.is_ok() && rustix::io::read(&self.0, &mut [0; 32]).is_err() {}
    }
}

/// Writes one line of the plane's log to standard error. Boards' text may be in it.
pub fn log(message: impl std::fmt::Display) {
    let line = format!("{} {}\n", crate::time::Time::now(), limpet_link::printable(&message.to_string()));
    let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
}
