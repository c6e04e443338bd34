//! How far a load has come, and whether it is to go on.

use super::Loading;
use crate::host::{Result, this_thread};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Between two reports.
const INTERVAL: Duration = Duration::from_millis(20);

/// All the load's threads count on it, and the one that made it tells the host.
pub struct Meter<'a> {
    loading: &'a Loading,
    /// In bytes.
    total: usize,
    done: AtomicUsize,
    caller: usize,
    start: Instant,
    /// When the next report is due, in microseconds from the start.
    due: AtomicU64,
    is_stopped: AtomicBool,
}

impl<'a> Meter<'a> {
    pub fn new(loading: &'a Loading, total: usize) -> Self {
        let (done, due, is_stopped) = Default::default();
        Self { loading, total, done, caller: this_thread(), start: Instant::now(), due, is_stopped }
    }

    /// Counts work, and fails if the host wants no more.
    pub fn advance(&self, bytes: usize) -> Result {
        let done = self.done.fetch_add(bytes, Relaxed) + bytes;
        if this_thread() == self.caller && self.start.elapsed().as_micros() as u64 >= self.due.load(Relaxed) {
            self.report(done.min(self.total - 1));
        }
        self.check()
    }

    /// Only this report says that all is done.
    pub fn finish(&self) -> Result {
        self.report(self.total);
        self.check()
    }

    fn report(&self, done: usize) {
        if let Some(progress) = self.loading.progress.as_ref().filter(|_| self.check().is_ok()) {
            self.is_stopped.store(!progress(done, self.total), Relaxed);
            self.due.store((self.start.elapsed() + INTERVAL).as_micros() as u64, Relaxed);
        }
    }

    fn check(&self) -> Result {
        ensure!(!self.is_stopped.load(Relaxed), Cancelled, "the progress callback stopped {}", self.loading.call);
        self.loading.cancel.check()
    }
}
