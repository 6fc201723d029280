//! People: who is calling, what they may do, and the record of what they did.

mod account;
mod audit;
mod caller;
mod cast;
mod grants;
pub mod guard;
mod links;
mod password;
mod recordings;
mod rows;
pub mod sessions;
mod shares;
mod sign_in;
mod throttle;
mod tokens;
mod totp;
mod users;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use event_listener::Event;
use limpet_link::timeout;
use parking_lot::Mutex;

pub use self::audit::audit;
pub use self::caller::{Access, Caller};
pub use self::links::{demo_link, first_admin_link};
pub use self::recordings::Recorder;
use self::rows::Rows;
pub use self::sign_in::CODE_REQUIRED;
use crate::api::Routes;
use crate::plane::Plane;
use crate::server::{ApiError, ApiResult};
use crate::store::Store;
use crate::time::Time;

const DAY_S: u64 = 86_400;
/// Also bounds how late an expiry is noticed after the plane's clock jumps.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub fn routes() -> Routes {
    Routes::new()
        .merge(account::routes())
        .merge(audit::routes())
        .merge(grants::routes())
        .merge(links::routes())
        .merge(recordings::routes())
        .merge(shares::routes())
        .merge(sign_in::routes())
        .merge(tokens::routes())
        .merge(users::routes())
}

#[derive(clap::Args, Clone)]
#[group(id = "people")]
pub struct Options {
    /// How many audit entries to keep
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub audit_entries: u64,
    /// How many megabytes of terminal recordings to keep; one recording may take a sixteenth
    #[arg(long, value_name = "MB", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    pub recording_space: u32,
}

pub struct People {
    users: Rows<users::User>,
    sessions: Rows<sessions::Session>,
    tokens: Rows<tokens::Token>,
    links: Rows<links::Link>,
    grants: Rows<grants::Grant>,
    shares: Rows<shares::Share>,
    /// Notified when any of those changes.
    changed: Arc<Event>,
    throttle: Mutex<throttle::Throttle>,
    audit: audit::Log,
    recordings: recordings::Shelf,
}

impl People {
    pub fn load(store: &Store, settings: &crate::plane::Settings) -> Result<Self> {
        let changed = Arc::default();
        Ok(Self {
            users: Rows::load(store, &changed)?,
            sessions: Rows::load(store, &changed)?,
            tokens: Rows::load(store, &changed)?,
            links: Rows::load(store, &changed)?,
            grants: Rows::load(store, &changed)?,
            shares: Rows::load(store, &changed)?,
            changed,
            throttle: Mutex::default(),
            audit: audit::Log::open(store, settings.people.audit_entries)?,
            recordings: recordings::Shelf::open(store, &settings.data_dir, settings.people.recording_space)?,
        })
    }
}

/// Removes each row at the instant that it expires, which wakes every [`Caller::lost`].
pub async fn expire(plane: &'static Plane) {
    let People { sessions, tokens, links, grants, shares, changed, .. } = &plane.people;
    loop {
        let change = changed.listen();
        sessions.take_expired();
        tokens.take_expired();
        links.take_expired();
        grants::expire(plane);
        shares::expire(plane);
        let expiries = [
            sessions.next_expiry(),
            tokens.next_expiry(),
            links.next_expiry(),
            grants.next_expiry(),
            shares.next_expiry(),
        ];
        let waits = expiries.into_iter().flatten().map(|at| Duration::from_millis(at.0.saturating_sub(Time::now().0)));
        timeout(waits.fold(LONGEST_SLEEP, Duration::min), change).await;
    }
}

fn expiry(ttl: u64) -> ApiResult<Time> {
    if !(1..=20 * 366 * DAY_S).contains(&ttl) {
        return Err(ApiError::invalid("a lifetime must be from 1 s to 20 years"));
    }
    Ok(Time::now().plus_seconds(ttl))
}

/// A name for a row that is safe to list.
fn short_id() -> String {
    hex::encode(limpet_link::random::<6>())
}

/// A link into the console. The secret is in the fragment, which browsers never send, so no proxy logs it.
fn console_url(plane: &Plane, page: &str, secret: &str) -> String {
    format!("{}/#/{page}/{secret}", plane.public_url().web_url())
}
