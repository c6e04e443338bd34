//! Giving memory back when the library is unloaded.
//!
//! Rust never drops statics, and those of the tokenizer and the thread pool hold about 350 KB. A host that reloads its
//! plugin would lose as much each time. So on Linux every block is on a list, and what is left at the end is freed.

#[cfg(target_os = "linux")]
pub mod heap;
#[cfg(target_os = "linux")]
mod spares;

use crate::error::Result;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Makes this thread's small allocations cheaper, until the result is dropped.
pub fn keep_spare_blocks() -> impl Sized {
    #[cfg(target_os = "linux")]
    spares::Room::new()
}

/// The number of leases, plus `CLOSED` once the statics are gone.
static STATE: AtomicUsize = AtomicUsize::new(0);
const CLOSED: usize = 1 << (usize::BITS - 1);

/// Keeps the statics alive. Every call and every handle has one, because a process's exit ends the library just as
/// unloading does, while other threads go on and late destructors still call it.
pub struct Lease(());

impl Lease {
    pub fn for_call() -> Result<Self> {
        let (state, lease) = (STATE.fetch_add(1, Ordering::Acquire), Self(()));
        ensure!(state & CLOSED == 0, Unavailable, "the process is exiting, and the library has shut down");
        Ok(lease)
    }

    /// Only within a call.
    pub fn for_handle() -> Self {
        STATE.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        STATE.fetch_sub(1, Ordering::Release);
    }
}

/// The loader calls it. A test program has users of the heap that hold no lease.
#[cfg(all(target_os = "linux", not(test)))]
#[used]
// SAFETY: the section holds pointers to functions without arguments.
#[unsafe(link_section = ".fini_array")]
static AT_THE_END: extern "C" fn() = {
    extern "C" fn close() {
        if STATE.compare_exchange(0, CLOSED, Ordering::Acquire, Ordering::Relaxed).is_ok() {
            // SAFETY: there is no call and no handle, hence no thread of ours, and no later call gets past its lease.
            unsafe { heap::HEAP.free_all() };
        }
    }
    close
};
