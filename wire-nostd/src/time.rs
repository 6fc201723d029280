//! Time as callers pass it in, and as the protocol spells it.

use core::fmt::{self, Write};

use crate::json::ToJson;

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Milliseconds on a clock that never steps.
    pub boot_ms: u64,
    /// Unix milliseconds. On a board they may be decades off.
    pub wall_ms: u64,
}

/// Unix milliseconds, displayed as `2026-09-15T09:00:00.000Z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799_999;
        let all = self.0.min(END_OF_9999);
        let (mut day, ms) = ((all / 86_400_000) as u32, (all % 86_400_000) as u32);
        let leap =
            |year: u32| u32::from(year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400)));
        let (mut year, mut month) = (1970, 1);
        while day >= 365 + leap(year) {
            day -= 365 + leap(year);
            year += 1;
        }
        for length in [31, 28 + leap(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
            if day < length {
                break;
            }
            (day, month) = (day - length, month + 1);
        }
        let (hour, minute, second) = (ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60);
        write!(f, "{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{:03}Z", day + 1, ms % 1000)
    }
}

impl ToJson for Timestamp {
    fn write(&self, out: &mut dyn Write) -> fmt::Result {
        write!(out, "\"{self}\"")
    }
}
