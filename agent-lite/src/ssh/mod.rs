//! Leased SSH on the board.
//!
//! The agent only carries bytes. For each session it starts a warden, which starts the supervisor as PID 1 of a new
//! namespace, which starts the SSH server.

mod channel;
mod consent;
mod jail;
mod store;
mod streams;
mod supervisor;
mod timer;
mod warden;

use std::borrow::Cow;

use limpet_wire::ssh::{Error, Refusal};
pub use streams::serve;

use crate::Context;
use crate::cli::{Arguments, Failure};
use crate::home::Home;

const NO_NAMESPACES: &str = "leased SSH needs PID and mount namespaces, which this kernel does not give";

/// `limpet-agent ssh VERB`. Call it while the process has one thread.
pub fn command(mut parser: lexopt::Parser) -> crate::Result<(), Failure> {
    let verb = parser.value().unwrap_or("status".into());
    let done = if verb == "unprivileged" {
        jail::run_unprivileged(parser.raw_args()?)
    } else {
        in_store(&verb.to_string_lossy(), parser)?
    };
    done.map_err(|reason| Failure::Failed(reason.0.into()))
}

/// The verbs that work in the service's directory.
fn in_store(verb: &str, parser: lexopt::Parser) -> crate::Result<Result, Failure> {
    let home = Home::locate()?;
    let directory = home.dir.join(store::DIRECTORY);
    if verb == "consent" {
        let terms = consent::Terms::parse(parser)?;
        limpet_link::files::create_private_dir(&directory)
            .and_then(|()| std::env::set_current_dir(&directory))
            .context(directory.display())?;
        return Ok(consent::consent(&terms));
    }
    let is_internal = matches!(verb, "warden" | "supervisor");
    let word = Arguments::read(parser, &[], &[], is_internal.into())?.words.pop().unwrap_or_default();
    let entered = std::env::set_current_dir(&directory).is_ok();
    Ok(match verb {
        "warden" => warden::run(&word, entered),
        "supervisor" | "status" | "withdraw" | "fence" if !entered => Err(store::NO_CONSENT.into()),
        "supervisor" => supervisor::run(&home, &word),
        "status" => consent::status(),
        "withdraw" => consent::withdraw(),
        "fence" => consent::fence(),
        _ => return Err(Failure::Usage("the ssh verbs are consent, status, withdraw and fence".into())),
    })
}

/// One line for a person, on the board or at the far end of a session.
struct Reason(Cow<'static, str>);

type Result<T = ()> = std::result::Result<T, Reason>;

impl From<&'static str> for Reason {
    fn from(text: &'static str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Reason {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        error.message().into()
    }
}

impl From<Refusal> for Reason {
    fn from(refusal: Refusal) -> Self {
        refusal.message().into()
    }
}

/// Milliseconds of `CLOCK_BOOTTIME`. A clock that cannot be read is past every deadline.
fn boot_time() -> u64 {
    match limpet_link::now().boot_ms {
        0 => u64::MAX / 2,
        now => now,
    }
}
