//! Clocks, randomness and other small services that both programs need.

use std::time::Duration;

use limpet_wire::time::Now;
use ring::rand::{SecureRandom, SystemRandom};
use rustix::time::{ClockId, DynamicClockId, clock_gettime_dynamic};
use smol::Timer;

/// The one place that reads clocks. `SystemTime::now` panics on a 32-bit board whose clock is past 2038; here a wall
/// clock that cannot be read is zero.
pub fn now() -> Now {
    let read = |clock| {
        let time = clock_gettime_dynamic(clock).ok()?;
        Some(u64::try_from(time.tv_sec).ok()? * 1000 + time.tv_nsec as u64 / 1_000_000)
    };
    let wall_ms = read(DynamicClockId::Known(ClockId::Realtime)).unwrap_or(0);
    Now { boot_ms: read(DynamicClockId::Boottime).unwrap_or(0), wall_ms }
}

/// Blocks until the kernel's generator is seeded.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives no random bytes");
    bytes
}

/// `None` when the time runs out first.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        Timer::after(limit).await;
        None
    };
    smol::future::or(async { Some(work.await) }, expiry).await
}

/// Another party's text as one line that cannot steer a terminal or reorder its neighbours.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { '\u{fffd}' } else { c }).collect()
}
