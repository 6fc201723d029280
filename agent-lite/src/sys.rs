//! The agent's only `unsafe` code.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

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

/// musl hands large blocks back to the kernel at once, so a busy link would spend half its time on page faults. While
/// [`recycle`] is on, a few freed blocks of the sizes that TLS records and stream frames have are kept instead.
struct Recycler;

#[global_allocator]
static ALLOCATOR: Recycler = Recycler;
static RECYCLING: AtomicBool = AtomicBool::new(false);
static SPARE: [[AtomicPtr<u8>; 8]; 3] = [const { [const { AtomicPtr::new(null_mut()) }; 8] }; 3];
const BLOCKS: [Layout; 3] =
    [Layout::new::<[u64; 17 * 128]>(), Layout::new::<[u64; 34 * 128]>(), Layout::new::<[u64; 68 * 128]>()];

/// The spare blocks for a layout, and the layout that such blocks really have.
fn spares(layout: Layout) -> (&'static [AtomicPtr<u8>], Layout) {
    let fits =
        |block: &Layout| (block.size() / 2..=block.size()).contains(&layout.size()) && layout.align() <= block.align();
    BLOCKS.iter().position(fits).map_or((&[], layout), |class| (&SPARE[class], BLOCKS[class]))
}

// SAFETY: `spares` maps a layout to the same, no smaller, system layout every time, and the atomic swaps give each
// spare block one owner. The system allocator does the rest.
unsafe impl GlobalAlloc for Recycler {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (slots, layout) = spares(layout);
        let spare = slots.iter().map(|slot| slot.swap(null_mut(), AcqRel)).find(|block| !block.is_null());
        spare.unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(spares(layout).1) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (slots, layout) = spares(layout);
        let keep = |slot: &AtomicPtr<u8>| slot.compare_exchange(null_mut(), block, AcqRel, Relaxed).is_ok();
        if !(RECYCLING.load(Relaxed) && slots.iter().any(keep)) {
            unsafe { System.dealloc(block, layout) };
        }
    }
}

pub fn recycle(on: bool) {
    if RECYCLING.swap(on, Relaxed) && !on {
        for (slots, layout) in SPARE.iter().zip(BLOCKS) {
            for block in slots.iter().map(|slot| slot.swap(null_mut(), AcqRel)).filter(|block| !block.is_null()) {
                // SAFETY: the swap took the block, which the system allocated with this layout.
                unsafe { System.dealloc(block, layout) };
            }
        }
    }
}
