//! What the CLI prints. Every cell and field goes through `printable`, since much of it is a board's text.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::time::Duration;

use anyhow::Result;
use limpet_link::printable;
use serde::Serialize;

/// One line on standard output. A closed pipe, as with `| head`, is no error.
pub fn say(line: impl Display) {
    let _ = stdout().write_all(format!("{line}\n").as_bytes());
}

/// One line on standard error.
pub fn warn(line: impl Display) {
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn json(value: &impl Serialize) -> Result<()> {
    // JSON need not escape the C1 controls, but some terminals obey them.
    let text = serde_json::to_string_pretty(value)?;
    let escape = |letter: char| format!("\\u{:04x}", u32::from(letter));
    let pieces = text.split_inclusive(|letter| ('\u{7f}'..='\u{9f}').contains(&letter));
    say(pieces.fold(String::new(), |mut safe, piece| {
        safe.push_str(piece);
        if piece.ends_with(|letter| ('\u{7f}'..='\u{9f}').contains(&letter)) {
            let last = safe.pop().map(escape).unwrap_or_default();
            safe.push_str(&last);
        }
        safe
    }));
    Ok(())
}

/// Aligned columns under a heading, or `empty` on standard error if there are no rows.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>, empty: &str) {
    let rows = [heading.map(String::from)].into_iter().chain(rows);
    let rows: Vec<[String; N]> = rows.map(|row| row.map(|cell| printable(&cell))).collect();
    if rows.len() == 1 {
        return warn(empty);
    }
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<String> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    say(rows.iter().map(line).collect::<Vec<_>>().join("\n"));
}

/// A JSON value as one cell.
pub fn cell(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => String::new(),
        serde_json::Value::String(text) => text.clone(),
        serde_json::Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// The name that an enum has in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).map(|value| cell(&value)).unwrap_or_default()
}

/// Such as `3d` or `40s`.
pub fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (unit, letter) =
        [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(unit, _)| seconds >= *unit).unwrap_or((1, 's'));
    format!("{}{letter}", seconds / unit)
}

/// Such as `1.5M`, in powers of 1,024.
pub fn size(bytes: u64) -> String {
    let power = (bytes.checked_ilog(1024).unwrap_or(0) as usize).min(4);
    let amount = bytes as f64 / 1024f64.powi(power as i32);
    format!("{amount:.*}{}", usize::from(power > 0 && amount < 10.0), ["B", "K", "M", "G", "T"][power])
}

/// A duration as people type it: `90`, `15m`, `7d`, `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().map(Duration::from_secs);
    seconds
        .or_else(|_| humantime::parse_duration(&text))
        .map_err(|_| "expected a duration such as 90s, 15m, 12h or 7d".into())
}
