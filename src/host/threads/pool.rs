//! Workers of our own. A caller waits only for those that have joined its loop, never for one that is still waking up.

use super::lock;
use super::spawn::{Thread, spawn};
use crate::host::Result;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// Longer than the gaps between a call's loops, and a small part of a frame. After it, a thread sleeps.
const WATCH_TIME: Duration = Duration::from_micros(100);
/// Between one offer of the core to other threads and the next.
const SPINS: usize = 64;

/// The parts of `Shared::state`: how many workers are in the loop, whether more may join, and the loop's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 23;
const ROUND: u64 = OPEN << 1;

/// Gets a worker's number, from 1. It must not panic.
type Work<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// To a `Work`, which lasts while the loop is open or has a worker in it.
    work: AtomicPtr<()>,
    is_ending: AtomicBool,
    began: Signal,
    emptied: Signal,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    process: u32,
}

impl Pool {
    pub fn start(count: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), process: std::process::id() };
        for number in 1..=count {
            let shared = pool.shared.clone();
            let worker = spawn(Box::new(move || shared.serve(number)))
                .map_err(|cause| error!(OutOfMemory, "cannot start {count} threads ({cause}); lower max_threads"))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    /// Each worker that comes before `own` has ended does `work`. One caller at a time may be here.
    pub fn beside(&self, work: Work, own: impl FnOnce()) {
        let shared = &*self.shared;
        shared.work.store((&raw const work).cast_mut().cast(), SeqCst);
        shared.state.fetch_add(ROUND + OPEN, SeqCst);
        let _close = scopeguard::guard((), |()| {
            shared.state.fetch_and(!OPEN, SeqCst);
            shared.emptied.wait_until(|| shared.state.load(SeqCst) & INSIDE == 0);
        });
        shared.began.notify();
        own()
    }
}

impl Drop for Pool {
    /// A forked child has no workers, and may have inherited a lock of theirs.
    fn drop(&mut self) {
        let workers = std::mem::take(&mut self.workers);
        if self.process != std::process::id() {
            return std::mem::forget(workers);
        }
        self.shared.is_ending.store(true, SeqCst);
        self.shared.began.notify();
        drop(workers);
    }
}

impl Shared {
    fn serve(&self, number: usize) {
        let mut round = 0;
        loop {
            self.began.wait_until(|| self.state.load(SeqCst) / ROUND != round || self.is_ending.load(SeqCst));
            if self.is_ending.load(SeqCst) {
                return;
            }
            let joined = self.state.fetch_update(SeqCst, SeqCst, |state| (state & OPEN != 0).then_some(state + 1));
            round = joined.unwrap_or_else(|closed| closed) / ROUND;
            if joined.is_ok() {
                // SAFETY: `beside` stored it before it opened the loop, and stays until this worker has left.
                unsafe { (*self.work.load(SeqCst).cast::<Work>())(number) };
                if self.state.fetch_sub(1, SeqCst) & (OPEN | INSIDE) == 1 {
                    self.emptied.notify();
                }
            }
        }
    }
}

/// Costs a system call only if somebody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    fn wait_until(&self, is_ready: impl Fn() -> bool) {
        let mut began = None;
        loop {
            for _ in 0..SPINS {
                if is_ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            if began.get_or_insert_with(Instant::now).elapsed() > WATCH_TIME {
                break;
            }
            std::thread::yield_now();
        }
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.changed.wait_while(lock(&self.mutex), |()| !is_ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Call it after the change.
    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.changed.notify_all();
        }
    }
}
