//! The memory of which commands have been seen.

use sha2::{Digest, Sha256};

use crate::json::Text;

pub const CAPACITY: usize = 2048;

/// The last 2,048 `jti`s, and a horizon over live ones that had to make room.
#[derive(Default)]
pub struct JtiRing {
    seen: heapless::Deque<(u64, Lifetime), CAPACITY>,
    evicted: Lifetime,
}

#[derive(Clone, Copy, Default)]
struct Lifetime {
    issued: u32,
    expires: u32,
}

impl JtiRing {
    /// Records a command, and tells whether it is certainly new. Times are Unix seconds.
    pub fn admit(&mut self, jti: Text<'_>, issued: u64, expires: u64, now: u64) -> bool {
        let seconds = |time: u64| u32::try_from(time).unwrap_or(u32::MAX);
        let lifetime = Lifetime { issued: seconds(issued), expires: seconds(expires) };
        // Only signed commands get here, so 64 bits of hash are plenty; a collision would refuse, never repeat.
        let hash = jti.chars().fold(Sha256::new(), |hash, letter| hash.chain_update(u32::from(letter).to_le_bytes()));
        let name = hash.finalize().iter().take(8).fold(0, |name, &byte| name << 8 | u64::from(byte));
        let may_have_been_evicted = lifetime.issued <= self.evicted.issued && lifetime.expires <= self.evicted.expires;
        if may_have_been_evicted || self.seen.iter().any(|(seen, _)| *seen == name) {
            return false;
        }
        if self.seen.is_full()
            && let Some((_, oldest)) = self.seen.pop_front()
            && oldest.expires > seconds(now)
        {
            self.evicted.issued = self.evicted.issued.max(oldest.issued);
            self.evicted.expires = self.evicted.expires.max(oldest.expires);
        }
        self.seen.push_back((name, lifetime)).is_ok()
    }
}
