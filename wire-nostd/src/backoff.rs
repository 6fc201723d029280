//! How long a node waits before it dials again.

/// The longest wait.
pub const CAP_MS: u32 = 60_000;

/// Full jitter under a ceiling that doubles, so that a fleet which lost its plane does not return in step.
#[derive(Default)]
pub struct Backoff {
    attempt: u32,
}

impl Backoff {
    pub fn next_delay_ms(&mut self, random: u32) -> u32 {
        let ceiling = CAP_MS.min(1000 << self.attempt);
        self.attempt = (self.attempt + 1).min(6);
        random % ceiling
    }

    /// Call only once a link is established: a socket that opens and is then refused must keep backing off.
    pub fn reset(&mut self) {
        self.attempt = 0;
    }
}
