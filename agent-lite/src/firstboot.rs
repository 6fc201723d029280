//! A service that starts before its board is enrolled: it waits for a join string, enrolls, and forgets the string.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use limpet_wire::backoff::Backoff;

use crate::config::Config;
use crate::enroll::{self, Enrollment, Failure};
use crate::home::{self, Home};
use crate::{agent, log, service, update};

const FILE: &str = "limpet.txt";
/// A Raspberry Pi's boot partition, which any computer can write to.
const BOOT_FOLDERS: [&str; 2] = ["/boot/firmware", "/boot"];
/// A refusal seldom passes by itself, and each try costs a metered link a handshake.
const REFUSED_WAIT_FACTOR: u64 = 10;
/// How often a board without a join string looks for one.
const LOOK_MS: u64 = 10_000;

/// Where whoever flashed the board left its settings.
enum Source {
    Uci,
    File(PathBuf),
}

impl Source {
    /// The first that holds a join string.
    fn find(home: &Home) -> Option<(Self, String)> {
        let mut sources = vec![Self::File(home.dir.join(FILE))];
        if service::is_machines_own(home) {
            sources.extend(BOOT_FOLDERS.map(|folder| Self::File(Path::new(folder).join(FILE))));
            sources.push(Self::Uci);
        }
        sources.into_iter().find_map(|source| source.get("join").map(|join| (source, join)))
    }

    fn get(&self, option: &str) -> Option<String> {
        let value = match self {
            Self::Uci => uci(&["get", &format!("limpet.agent.{option}")])?,
            Self::File(path) => setting(&String::from_utf8_lossy(&fs::read(path).ok()?), option)?.into(),
        };
        Some(value).filter(|value| !value.is_empty())
    }

    fn forget(&self) -> bool {
        match self {
            Self::Uci => uci(&["delete", "limpet.agent.join"]).and_then(|_| uci(&["commit", "limpet"])).is_some(),
            Self::File(path) => fs::remove_file(path).is_ok(),
        }
    }

    fn enroll(&self, home: &Home, join: &str) -> Result<String, Failure> {
        let mut enrollment = Enrollment { name: self.get("name"), suffix: unique_id(), ..Enrollment::default() };
        enrollment.set_join(join)?;
        enrollment.route.set_proxy(&self.get("proxy").unwrap_or_default())?;
        enrollment.publisher = self.get("publisher").map(|key| update::parse_publisher(&key)).transpose()?;
        Ok(agent::block_on(enrollment.run(home))?.config.name)
    }
}

fn uci(arguments: &[&str]) -> Option<String> {
    let done = Command::new("uci").arg("-q").args(arguments).stderr(Stdio::null()).output().ok()?;
    done.status.success().then(|| String::from_utf8_lossy(&done.stdout).trim().into())
}

/// Reads `name = value` lines, as any editor saves them. A join string may also stand alone.
fn setting<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.starts_with('#')).find_map(|line| {
        let (key, value) = line.split_once('=').unwrap_or(("join", line));
        let value = value.trim().trim_matches(['"', '\'']);
        (key.trim().eq_ignore_ascii_case(name) && !value.is_empty()).then_some(value)
    })
}

/// The board's serial number, or else the MAC address of its first real interface.
fn unique_id() -> Option<String> {
    let id_in = |path: &Path| {
        let id: String = fs::read_to_string(path).ok()?.chars().filter(char::is_ascii_alphanumeric).collect();
        id.contains(|digit| digit != '0').then_some(id)
    };
    let net = Path::new("/sys/class/net");
    let mut real = home::names_in(net).into_iter().map(|name| net.join(name)).filter(|at| at.join("device").exists());
    let serial = id_in(Path::new("/proc/device-tree/serial-number"));
    serial
        .map(|serial| serial.trim_start_matches('0').into())
        .or_else(|| real.find_map(|at| id_in(&at.join("address"))))
}

/// Returns once the board is enrolled, by a join string found here or by `limpet-agent enroll`.
pub fn settle(home: &Home) {
    let (mut backoff, mut complaint) = (Backoff::default(), String::new());
    while !Config::exists(home) {
        enroll::wait_for_entropy();
        let delay_ms = u64::from(backoff.next_delay_ms(u32::from_le_bytes(limpet_link::random())));
        let (cause, wait_ms) = match Source::find(home).map(|(source, join)| source.enroll(home, &join)) {
            Some(Ok(name)) => {
                log::info(&format!("enrolled as {name}"));
                break;
            }
            Some(Err(Failure::Retry(cause))) => (cause, delay_ms),
            Some(Err(Failure::Refused(cause))) => (cause, delay_ms * REFUSED_WAIT_FACTOR),
            None => ("waiting for `limpet-agent enroll JOIN`".into(), LOOK_MS),
        };
        if cause != complaint {
            log::warn(&format!("not enrolled: {cause}"));
            complaint = cause;
        }
        let until_ms = limpet_link::now().boot_ms + wait_ms;
        while limpet_link::now().boot_ms < until_ms && !Config::exists(home) {
            std::thread::sleep(Duration::from_millis(250));
        }
    }
    // Also at a later start, in case the power failed between enrolling and this.
    if Source::find(home).is_some_and(|(source, _)| !source.forget()) {
        log::warn("cannot erase the join string; remove it by hand, or revoke its key");
    }
}

#[cfg(test)]
mod tests {
    use super::setting;

    #[test]
    fn a_file_is_read_as_editors_save_it() {
        let text = "\u{feff}# join = no\r\n\r\n Join = \"limpet1,x\" \r\nPUBLISHER=RWab==\r\nname=\r\n";
        assert_eq!(setting(text, "join"), Some("limpet1,x"));
        assert_eq!(setting(text, "publisher"), Some("RWab=="));
        assert_eq!(setting(text, "name"), None);
        assert_eq!(setting("\nlimpet1,x\n", "join"), Some("limpet1,x"));
    }
}
