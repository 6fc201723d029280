//! What the board says about itself: fixed facts, and its health.

use std::env::consts::ARCH;
use std::path::Path;

use limpet_wire::stream::Health;

use crate::home::Home;

fn read(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

fn tidy(text: &str) -> String {
    text.trim_matches(['\0', '\n', '\t', ' ', '"', '\'', ':', '=']).chars().take(128).collect()
}

/// The value on the first line that starts with `name`.
fn field(text: &str, name: &str) -> String {
    tidy(text.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default())
}

pub fn hostname() -> String {
    let name = tidy(&rustix::system::uname().nodename().to_string_lossy());
    if name.is_empty() || name == "(none)" { "board".into() } else { name }
}

/// As Node.js spells it, which protocol 14 asks for.
pub fn arch() -> &'static str {
    match ARCH {
        "x86_64" => "x64",
        "x86" => "ia32",
        "aarch64" => "arm64",
        "mips" if cfg!(target_endian = "little") => "mipsel",
        other => other,
    }
}

pub fn model() -> String {
    let files = ["/tmp/sysinfo/model", "/proc/device-tree/model", "/sys/class/dmi/id/product_name"];
    let named = files.iter().map(|path| tidy(&read(path))).find(|model| !model.is_empty());
    named.unwrap_or_else(|| field(&read("/proc/cpuinfo"), "machine"))
}

pub fn firmware() -> String {
    let named = [("/etc/openwrt_release", "DISTRIB_DESCRIPTION="), ("/etc/os-release", "PRETTY_NAME=")];
    let named = named.iter().map(|(path, name)| field(&read(path), name)).find(|name| !name.is_empty());
    named.unwrap_or_else(|| format!("Linux {}", rustix::system::uname().release().to_string_lossy()))
}

pub fn boot_id() -> String {
    tidy(&read("/proc/sys/kernel/random/boot_id"))
}

pub fn health(home: &Home) -> Health {
    let now = limpet_link::now();
    let number = |text: &str| text.split(' ').next().and_then(|word| word.replace('.', "").parse().ok()).unwrap_or(0);
    let free_kib = |path: &Path| rustix::fs::statvfs(path).map_or(0, |disk| disk.f_bavail * disk.f_frsize / 1024);
    let memory = read("/proc/meminfo");
    let ram_kib = |name| number(&field(&memory, name));
    Health {
        uptime_s: (now.boot_ms / 1000) as u32,
        // The kernel prints two decimals.
        load: number(&read("/proc/loadavg")),
        ram_free_kib: ram_kib(if memory.contains("MemAvailable:") { "MemAvailable:" } else { "MemFree:" }),
        ram_total_kib: ram_kib("MemTotal:"),
        flash_free_kib: free_kib(&home.dir),
        tmp_free_kib: free_kib(Path::new("/tmp")),
        wall_s: now.wall_ms / 1000,
    }
}
