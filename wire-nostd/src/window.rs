//! Credit for one direction of one stream.
//!
//! A sender may send while it has any credit, so it overdraws by at most one frame. The receiver sizes its window to
//! what its reader takes in a few round trips: large on a long fast path, small behind a slow reader or a slow link.

use crate::stream::{MAX_CHUNK, Priority};

const MIN_WINDOW: u32 = 16 * 1024;
const MAX_WINDOW: u32 = 16 << 20;
const MIN_CHUNK: usize = 2048;
/// Charged per frame, so that tiny frames cannot pile up for free.
const FRAME_COST: u32 = 64;

fn initial(priority: Priority) -> u32 {
    match priority {
        Priority::Interactive => 32 * 1024,
        Priority::Bulk => 64 * 1024,
    }
}

fn cost(length: usize) -> u32 {
    length.min(MAX_CHUNK) as u32 + FRAME_COST
}

pub struct SendCredit {
    credit: i64,
    chunk: usize,
}

impl SendCredit {
    pub fn new(priority: Priority) -> Self {
        Self { credit: initial(priority).into(), chunk: initial(priority) as usize / 8 }
    }

    /// How many bytes the next frame should carry, or `None` while the sender must wait. Frames shrink with the
    /// window, so on a slow link none holds up a keystroke for long.
    pub fn chunk(&self) -> Option<usize> {
        (self.credit > 0).then_some(self.chunk)
    }

    pub fn spend(&mut self, length: usize) {
        self.credit -= i64::from(cost(length));
    }

    pub fn grant(&mut self, bytes: u32) {
        self.credit = self.credit.saturating_add(bytes.into());
        self.chunk = (bytes as usize / 4).clamp(MIN_CHUNK, MAX_CHUNK);
    }
}

pub struct ReceiveWindow {
    size: u32,
    /// Credit that the sender holds, as far as this end knows.
    granted: i64,
    queued: u32,
    /// The share of the link's budget that this window has taken to grow.
    borrowed: u32,
    target_ms: u64,
    round_started_ms: u64,
    round_consumed: u32,
}

impl ReceiveWindow {
    pub fn new(priority: Priority, round_trip_ms: u32, now_ms: u64) -> Self {
        let size = initial(priority);
        let target_ms = (3 * u64::from(round_trip_ms)).clamp(200, 5000);
        Self {
            size,
            granted: size.into(),
            queued: 0,
            borrowed: 0,
            target_ms,
            round_started_ms: now_ms,
            round_consumed: 0,
        }
    }

    /// Counts an arriving frame. False means that the sender had no credit.
    pub fn receive(&mut self, length: usize) -> bool {
        let allowed = self.granted > 0;
        if allowed {
            self.granted -= i64::from(cost(length));
            self.queued += cost(length);
        }
        allowed
    }

    /// Counts a frame that the reader has taken, and returns the credit to send, if it is time for that.
    /// Windows grow out of `budget`, which all streams of a link share.
    pub fn consume(&mut self, length: usize, now_ms: u64, budget: &mut u32) -> Option<u32> {
        self.queued = self.queued.saturating_sub(cost(length));
        self.round_consumed += cost(length);
        if self.round_consumed >= self.size {
            let elapsed = now_ms.saturating_sub(self.round_started_ms).max(1);
            let size = u64::from(self.size);
            let wanted = (u64::from(self.round_consumed) * self.target_ms / elapsed).clamp(size / 2, size * 4);
            self.resize((wanted as u32).clamp(MIN_WINDOW, MAX_WINDOW), budget);
            (self.round_started_ms, self.round_consumed) = (now_ms, 0);
        }
        let credit = u32::try_from(i64::from(self.size) - self.granted - i64::from(self.queued)).ok()?;
        (credit >= self.size / 4).then(|| {
            self.granted += i64::from(credit);
            credit
        })
    }

    /// What goes back to the budget when the stream ends.
    pub fn borrowed(&self) -> u32 {
        self.borrowed
    }

    fn resize(&mut self, wanted: u32, budget: &mut u32) {
        if wanted > self.size {
            // Never the whole budget, so that a stream which stalls leaves room for others to grow.
            let growth = (wanted - self.size).min(*budget / 2);
            (self.size, self.borrowed, *budget) = (self.size + growth, self.borrowed + growth, *budget - growth);
        } else {
            let returned = (self.size - wanted).min(self.borrowed);
            (self.size, self.borrowed, *budget) = (wanted, self.borrowed - returned, *budget + returned);
        }
    }
}
