//! The agent's only `unsafe` code.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Makes a command outlive the agent: it gets a session of its own and, under procd, leaves the service's cgroup,
/// which procd kills as a whole.
pub fn detach(command: &mut Command) -> &mut Command {
    let under_procd = std::env::var_os("LIMPET_AGENT_SUPERVISOR").is_some_and(|name| name == "procd");
    let root_cgroup =
        under_procd.then(|| File::options().write(true).open("/sys/fs/cgroup/cgroup.procs").ok()).flatten();
    let leave = move || {
        if let Some(members) = &root_cgroup {
            let _ = rustix::io::write(members, b"0");
        }
        rustix::process::setsid()?;
        heed_signals();
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes only async-signal-safe system calls, and allocates nothing.
    unsafe { command.pre_exec(leave) }
}

/// Starts a command as the leader of a new session on this terminal.
pub fn spawn_on_terminal(command: &mut Command, terminal: OwnedFd) -> io::Result<Child> {
    let take_terminal = || {
        rustix::process::setsid()?;
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        Ok(())
    };
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    // SAFETY: as in `detach`.
    unsafe { command.pre_exec(take_terminal) }.spawn()
}

/// A shell starts background jobs with some signals ignored, and that is inherited: Ctrl-C would do nothing in a pane.
fn heed_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Closes what the agent itself inherited and passed on, such as an init script's lock. Call it before opening anything.
pub fn close_inherited() {
    let open = crate::home::names_in(std::path::Path::new("/proc/self/fd"));
    for descriptor in open.iter().filter_map(|name| name.parse().ok()).filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
}

/// Unmaps the program's code, which comes back from the page cache as it is needed. An idle agent runs little of it,
/// and a kernel that is short of memory holds on to mapped code longer than to other cached pages.
pub fn release_code() {
    let here = release_code as fn() as usize;
    let own_code = |line: &str| {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        // A packer such as UPX leaves code in anonymous memory, which has no inode and would be lost.
        (range.contains(&here) && fields.next()? == "r-xp" && fields.nth(2)? != "0").then_some(range)
    };
    if let Some(code) = std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().find_map(own_code) {
        // SAFETY: the mapping is a file's and is never written, so each page reads the same when it is mapped again.
        unsafe { libc::madvise(code.start as *mut libc::c_void, code.len(), libc::MADV_DONTNEED) };
    }
}

/// Sets the variables that an init system leaves out. Call it before any thread starts.
pub fn complete_environment() {
    for (name, value) in crate::programs::missing_environment() {
        // SAFETY: the process has one thread, so nothing reads the environment meanwhile.
        unsafe { std::env::set_var(name, value) };
    }
}

/// rustix asks `dlsym` for newer libc functions, and makes the system call itself when it gets none. musl's MIPS
/// `dlsym` is assembly that only position-independent code may call, and crashes here. In a static binary it would
/// find nothing anyway.
#[cfg(all(target_arch = "mips", target_feature = "crt-static"))]
// SAFETY: this has the C signature, and null is the answer for a missing symbol.
#[unsafe(no_mangle)]
extern "C" fn dlsym(_: *mut libc::c_void, _: *const libc::c_char) -> *mut libc::c_void {
    std::ptr::null_mut()
}

/// Enters new user, PID or mount namespaces.
pub fn unshare(namespaces: rustix::thread::UnshareFlags) -> io::Result<()> {
    let flags = namespaces.difference(rustix::thread::UnshareFlags::FILES);
    // SAFETY: only a descriptor table of its own could break another thread's descriptors, and that flag is cleared.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}
