//! The agent's log: JSON lines in RAM, for the plane to read, and plain lines on standard error.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use limpet_wire::answer::AgentLog;
use limpet_wire::json::Object;
use limpet_wire::time::Timestamp;

use crate::home::{self, Home};
use crate::json;

/// The log is emptied rather than grow past this.
const MAX_BYTES: usize = 204_800;
pub const DEBUG_VARIABLE: &str = "LIMPET_DEBUG_LOGGING";

static FILE: OnceLock<PathBuf> = OnceLock::new();
static DEBUG: AtomicBool = AtomicBool::new(false);

pub fn path(home: &Home) -> PathBuf {
    home.run.join("agent.log")
}

pub fn start(home: &Home) {
    let _ = FILE.set(path(home));
}

pub fn debug_is_forced() -> bool {
    home::variable(DEBUG_VARIABLE).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}

pub fn set_debug(setting: Option<bool>) {
    DEBUG.store(debug_is_forced() || setting == Some(true), Ordering::Relaxed);
}

pub fn is_debug() -> bool {
    DEBUG.load(Ordering::Relaxed)
}

pub fn info(message: &str) {
    write("info", message);
}

pub fn warn(message: &str) {
    write("warn", message);
}

pub fn debug(message: std::fmt::Arguments<'_>) {
    if is_debug() {
        write("debug", &message.to_string());
    }
}

fn write(level: &str, message: &str) {
    let message = limpet_link::printable(&message[..message.floor_char_boundary(2000)]);
    let _ = std::io::stderr().write_all(format!("{level}: {message}\n").as_bytes());
    let Some(Ok(mut file)) = FILE.get().map(|path| File::options().append(true).create(true).mode(0o600).open(path))
    else {
        return;
    };
    let at = Timestamp(limpet_link::now().wall_ms);
    let line = json(&Object(&[("timestamp", &at), ("level", &level), ("message", &&*message)])) + "\n";
    if file.metadata().is_ok_and(|found| found.len() + line.len() as u64 > MAX_BYTES as u64) {
        let _ = file.set_len(0);
    }
    let _ = file.write_all(line.as_bytes());
}

/// The answer to `agent_log_read`.
pub fn read(path: &Path, from: u64, most: u64) -> String {
    let log = fs::read(path).unwrap_or_default();
    let size = log.len() as u64;
    if from > size {
        return json(&AgentLog { text: "".into(), next: 0, size, truncated: true });
    }
    let next = size.min(from + most.min(MAX_BYTES as u64));
    let text = String::from_utf8_lossy(&log[from as usize..next as usize]);
    json(&AgentLog { text: (*text).into(), next, size, truncated: false })
}
