//! The kernel timer that ends a session, whatever the rest of the supervisor is doing.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use signal_hook::low_level::exit;

use super::{Result, boot_time};
use crate::Context;

/// The supervisor's exit status when its lease runs out.
pub const EXPIRED: i32 = 124;

pub struct Timer {
    timer: Arc<OwnedFd>,
    deadline: u64,
}

impl Timer {
    /// Starts a thread that calls `_exit` for the process at `deadline`, in milliseconds of `CLOCK_BOOTTIME`. That clock counts
    /// time spent suspended.
    pub fn start(deadline: u64) -> Result<Self> {
        let timer = Arc::new(timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC).context("timerfd")?);
        let mut this = Self { timer: timer.clone(), deadline };
        this.move_to(deadline);
        let wait = move || {
            // Expiry and error end alike.
            let _ = rustix::io::retry_on_intr(|| rustix::io::read(&*timer, &mut [0; 8]));
            exit(EXPIRED)
        };
        std::thread::Builder::new().stack_size(64 << 10).spawn::<_, ()>(wait).context("thread")?;
        Ok(this)
    }

    pub fn move_to(&mut self, deadline: u64) {
        let it_value = Timespec { tv_sec: (deadline / 1000) as i64, tv_nsec: (deadline % 1000 * 1_000_000) as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let armed = timerfd_settime(&*self.timer, TimerfdTimerFlags::ABSTIME, &once);
        // Re-arming erases an expiry that the thread has not read yet, so the old deadline is checked after it.
        if armed.is_err() || boot_time() >= self.deadline {
            exit(EXPIRED);
        }
        self.deadline = deadline;
    }
}
