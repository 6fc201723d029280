//! When a session must end, and when to ask for more. All times are the board's `CLOCK_BOOTTIME` in milliseconds.

use super::{Error, Id, LEASE_MS, Verified};

/// Covers the timer's latency and the kernel's killing of the namespace.
const MARGIN_MS: u64 = 250;
const RENEW_WITH_MS_LEFT: u64 = 3000;
const RETRY_MS: u64 = 250;

/// Call [`Lease::challenge`] whenever [`Lease::next_challenge`] falls due, then [`Lease::extend`] or
/// [`Lease::retry`] with the reply.
#[derive(Debug)]
pub struct Lease {
    deadline: u64,
    next_challenge: u64,
    /// The outstanding challenge's digest, and when it was made.
    challenge: Option<(Id, u64)>,
    ending: bool,
}

impl Lease {
    /// A lease that permits nothing yet. Its deadline bounds the wait for the first permit.
    pub fn new(now: u64) -> Self {
        Self { deadline: now + LEASE_MS, next_challenge: now, challenge: None, ending: false }
    }

    pub fn deadline(&self) -> u64 {
        self.deadline
    }

    /// Whether the deadline is the end of the session's own time, and not merely of one permit.
    pub fn is_ending(&self) -> bool {
        self.ending
    }

    /// None while a challenge awaits its reply.
    pub fn next_challenge(&self) -> Option<u64> {
        self.challenge.is_none().then_some(self.next_challenge)
    }

    /// `now` must be read before the challenge leaves.
    pub fn challenge(&mut self, digest: Id, now: u64) {
        self.challenge = Some((digest, now));
    }

    pub fn outstanding(&self) -> Option<Id> {
        self.challenge.map(|(digest, _)| digest)
    }

    /// Gives up on the outstanding challenge. The deadline stays.
    pub fn retry(&mut self, now: u64) {
        (self.challenge, self.next_challenge) = (None, now + RETRY_MS);
    }

    /// Consumes the challenge and returns the new deadline. Time counts from the challenge, so a permit gains nothing
    /// by being held back.
    pub fn extend(&mut self, verified: &Verified, now: u64) -> Result<u64, Error> {
        let statement = &verified.statement;
        let (_, asked) = self
            .challenge
            .take_if(|(digest, _)| statement.challenge == Some(*digest) && verified.permit.is_ok())
            .ok_or(Error::Mismatch)?;
        let deadline = (asked + statement.lifetime.min(LEASE_MS)).saturating_sub(MARGIN_MS);
        if now >= self.deadline.min(deadline) {
            return Err(Error::Late);
        }
        self.deadline = deadline;
        self.ending = statement.lifetime < LEASE_MS;
        self.next_challenge = deadline.saturating_sub(RENEW_WITH_MS_LEFT).max(now + 2 * RETRY_MS);
        Ok(deadline)
    }
}
