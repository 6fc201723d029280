//! The main thread's wait, for the descriptors on a keystroke's path.
//!
//! smol's reactor re-arms each descriptor and a timer on every wait, and often hands the event from its own thread to
//! ours: about ten system calls and a thread switch for each key, in each of three processes. Here a descriptor is
//! registered once, edge-triggered, and a key costs one wait, one read and one write. Timers and all other descriptors
//! stay with smol, whose thread wakes this one.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use smol::future::poll_fn;

use crate::mux::Wakers;

const READ: EventFlags = EventFlags::IN.union(EventFlags::RDHUP).union(EventFlags::ET);
const BELL: u64 = u64::MAX;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const ASLEEP: u8 = 2;

static REACTOR: LazyLock<Arc<Reactor>> = LazyLock::new(|| Arc::new(Reactor::new().expect("the kernel gives no epoll")));

struct Reactor {
    epoll: OwnedFd,
    /// Rung by other threads.
    bell: OwnedFd,
    state: AtomicU8,
    /// By descriptor.
    entries: Mutex<Vec<Entry>>,
}

#[derive(Default)]
struct Entry {
    readable: bool,
    /// The end of input raises no further edge, so it stays readable.
    hung_up: bool,
    awaits_room: bool,
    readers: Wakers,
    writers: Wakers,
}

/// Runs a program's main future. Exactly one thread must be in here while any [`Watched`] is in use, and only that
/// thread may use one.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let (mut work, waker) = (pin!(work), Waker::from(REACTOR.clone()));
    loop {
        REACTOR.state.store(RUNNING, SeqCst);
        if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        REACTOR.wait();
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == ASLEEP {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

impl Reactor {
    fn new() -> io::Result<Self> {
        let (epoll, bell) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        // Every ring is an edge, so the bell is never read.
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), READ)?;
        Ok(Self { epoll, bell, state: RUNNING.into(), entries: Mutex::default() })
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sleeps only if nothing is ready to run.
    fn wait(&self) {
        let idle = self.state.compare_exchange(RUNNING, ASLEEP, SeqCst, SeqCst).is_ok();
        let mut space = [MaybeUninit::uninit(); 64];
        let waited = epoll::wait(&self.epoll, &mut space, (!idle).then_some(&Timespec::default()));
        self.state.store(RUNNING, SeqCst);
        let mut entries = self.entries();
        for event in waited.iter().flat_map(|(events, _)| events.iter()) {
            let (flags, key) = (event.flags, event.data.u64());
            let Some(entry) = usize::try_from(key).ok().and_then(|at| entries.get_mut(at)) else { continue };
            entry.hung_up |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            if entry.hung_up || flags.contains(EventFlags::IN) {
                entry.readable = true;
                entry.readers.wake();
            }
            if entry.hung_up || flags.contains(EventFlags::OUT) {
                entry.writers.wake();
            }
        }
    }
}

/// A descriptor that [`block_on`] waits for. Its flags are left as they are.
pub struct Watched<T: AsFd>(T);

impl<T: AsFd> Watched<T> {
    pub fn new(io: T) -> io::Result<Self> {
        let at = io.as_fd().as_raw_fd() as usize;
        epoll::add(&REACTOR.epoll, &io, EventData::new_u64(at as u64), READ)?;
        let mut entries = REACTOR.entries();
        let length = entries.len().max(at + 1);
        entries.resize_with(length, Entry::default);
        Ok(Self(io))
    }

    fn with<R>(&self, act: impl FnOnce(&mut Entry) -> R) -> R {
        act(&mut REACTOR.entries()[self.as_fd().as_raw_fd() as usize])
    }

    fn listen_for(&self, flags: EventFlags) {
        let key = EventData::new_u64(self.as_fd().as_raw_fd() as u64);
        let _registered_in_new = epoll::modify(&REACTOR.epoll, self, key, flags);
    }

    /// Ready from the arrival of input until [`Watched::did_read`] finds it all taken.
    pub fn poll_readable(&self, cx: &Context<'_>) -> Poll<()> {
        self.with(|entry| if entry.readable { Poll::Ready(()) } else { entry.readers.wait(cx) })
    }

    pub async fn readable(&self) {
        poll_fn(|cx| self.poll_readable(cx)).await;
    }

    /// Call after each read. One that returned less than was `asked` for has taken all there is.
    pub fn did_read(&self, result: Result<usize, Errno>, asked: usize) {
        match result {
            Err(Errno::AGAIN) => self.with(|entry| (entry.readable, entry.hung_up) = (false, false)),
            Ok(length) if length < asked => self.with(|entry| entry.readable = entry.hung_up),
            _ => {}
        }
    }

    /// Asks the kernel afresh, for a descriptor that is only read, where a read cannot be tried because it might block.
    pub fn recheck(&self) {
        self.with(|entry| entry.readable = false);
        self.listen_for(READ);
    }

    /// `write` must not block.
    pub fn poll_write(&self, cx: &Context<'_>, write: impl Fn() -> Result<usize, Errno>) -> Poll<io::Result<usize>> {
        let written = rustix::io::retry_on_intr(write);
        let blocked = written == Err(Errno::AGAIN);
        // Room is asked for only while it is needed: ptys and Unix sockets report it after every write.
        if self.with(|entry| std::mem::replace(&mut entry.awaits_room, blocked)) != blocked {
            self.listen_for(if blocked { READ | EventFlags::OUT } else { READ });
            self.with(|entry| entry.writers.wake());
        }
        if blocked { self.with(|entry| entry.writers.wait(cx)) } else { Poll::Ready(written.map_err(Into::into)) }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[poll_fn(|cx| self.poll_write(cx, || rustix::io::write(self, bytes))).await?..];
        }
        Ok(())
    }
}

impl<T: AsFd> AsFd for Watched<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        let _ = epoll::delete(&REACTOR.epoll, &*self);
        // Dropped outside the lock, since a waker may be the last owner of a task.
        drop(self.with(std::mem::take));
    }
}
