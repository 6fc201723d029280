//! Settings that both the plane and the board change: the allowed directories and maintenance.

use std::os::unix::fs::MetadataExt;

use limpet_wire::answer::AllowedDirs;
use limpet_wire::event;
use limpet_wire::json::{self, List, Object};
use limpet_wire::time::Timestamp;

use crate::home::{self, FORMAT, Home};
use crate::{Result, strings, texts};

pub const ALLOWED_DIRS: &str = "allowed-dirs.json";
pub const MAINTENANCE: &str = "maintenance.json";
const MAX_DIRS: usize = 64;

/// Empty means anywhere.
pub fn allowed_dirs(home: &Home) -> Vec<String> {
    let text = home.read(ALLOWED_DIRS).ok().flatten().unwrap_or_default();
    json::parse(&text).map(|stored: AllowedDirs<'_>| strings(stored.dirs)).unwrap_or_default()
}

/// Returns the list as stored.
pub fn set_allowed_dirs(home: &Home, asked: &[String]) -> Result<Vec<String>> {
    let mut tidy = Vec::new();
    for dir in asked.iter().map(|dir| dir.trim()).filter(|dir| dir.starts_with('/')) {
        let names: Vec<&str> = dir.split('/').filter(|name| !name.is_empty()).collect();
        if !names.iter().any(|name| matches!(*name, "." | "..")) {
            home::insert_sorted(&mut tidy, format!("/{}", names.join("/")));
        }
    }
    let mut dirs: Vec<String> = Vec::new();
    for dir in tidy {
        if dirs.len() < MAX_DIRS && !dirs.iter().any(|outer| std::path::Path::new(&dir).starts_with(outer)) {
            dirs.push(dir);
        }
    }
    // The plane sends this after every `ready`, mostly empty.
    if dirs != allowed_dirs(home) {
        home.store(ALLOWED_DIRS, &Object(&[("version", &FORMAT), ("dirs", &List::Of(&texts(&dirs)))]))?;
    }
    Ok(dirs)
}

#[derive(Clone, PartialEq)]
pub struct Maintenance {
    pub on: bool,
    pub changed_at: String,
}

impl Maintenance {
    /// A file that cannot be read means on.
    pub fn load(home: &Home) -> Option<Self> {
        let text = home.read(MAINTENANCE).transpose()?.unwrap_or_default();
        if let Some(event::Maintenance { on, changed_at }) = json::parse(&text) {
            return Some(Self { on, changed_at: changed_at.to_string() });
        }
        let modified_s = home.dir.join(MAINTENANCE).metadata().ok()?.mtime();
        Some(Self { on: true, changed_at: Timestamp((modified_s.max(0) as u64).saturating_mul(1000)).to_string() })
    }

    pub fn save(&self, home: &Home) -> Result {
        home.store(MAINTENANCE, &Object(&[("version", &FORMAT), ("on", &self.on), ("changedAt", &&*self.changed_at)]))
    }
}

/// The stamp for a change made on the board. The plane goes by the later stamp, so on a board whose clock is behind it
/// is the last one with a digit raised.
pub fn stamp_after(last: &str, wall_ms: u64) -> String {
    let now = Timestamp(wall_ms).to_string();
    if last.len() != now.len() || last < now.as_str() {
        return now;
    }
    let mut pairs = last.bytes().zip(*b"0000-00-00T00:59:59.999Z");
    let raisable = pairs.rposition(|(digit, highest)| digit.is_ascii_digit() && digit < highest);
    raisable.map_or(now, |at| format!("{}{}{}", &last[..at], char::from(last.as_bytes()[at] + 1), &last[at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::stamp_after;

    #[test]
    fn a_change_is_stamped_after_the_last_whatever_the_clock_says() {
        assert_eq!(stamp_after("1970-01-01T00:00:00.000Z", 1000), "1970-01-01T00:00:01.000Z");
        assert_eq!(stamp_after("", 1000), "1970-01-01T00:00:01.000Z");
        assert_eq!(stamp_after("2026-09-15T09:00:00.000Z", 1000), "2026-09-15T09:00:00.001Z");
        assert_eq!(stamp_after("2026-09-15T09:00:59.999Z", 1000), "2026-09-15T09:01:59.999Z");
    }
}
