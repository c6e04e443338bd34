//! The host's parallel-for.

use super::library::inlay_runtime_config;
use crate::abi::guard::call_host;
use crate::host::{ParallelFor, Result, in_range};
use std::ffi::c_void;

const MOST_THREADS: usize = 1024;

/// A part of a loop. It never waits for another, never throws, and leaves its thread's floating-point mode as it was.
/// It needs 128 KiB of stack.
pub type inlay_task = Option<unsafe extern "C" fn(data: *mut c_void, index: i32)>;

/// Calls `task(data, index)` for each index from 0 to `count - 1`, on any threads and in any order, and returns when
/// all those calls have. The library calls it on the thread that is inside your call, and it must return on that
/// thread. It must not throw. Calls on several threads may be in it at once.
pub type inlay_parallel_for =
    Option<unsafe extern "C-unwind" fn(user: *mut c_void, count: i32, task: inlay_task, data: *mut c_void)>;

type Task<'a> = &'a (dyn Fn() + Sync);

/// # Safety
/// The config's callback must keep to its type's comment until the runtime is destroyed.
pub unsafe fn parallel_for(config: &inlay_runtime_config) -> Result<Option<ParallelFor>> {
    /// Every task can do any part of the loop, so none needs its index.
    unsafe extern "C" fn run_task(data: *mut c_void, _index: i32) {
        // SAFETY: the host passes on the pointer that it got, while its parallel-for has not returned.
        unsafe { (*data.cast::<Task>())() }
    }
    let threads = in_range("config.parallel_for_threads", config.parallel_for_threads, 0, MOST_THREADS)?;
    let user = config.parallel_for_user.expose_provenance();
    Ok(config.parallel_for.map(|callback| ParallelFor {
        run: Box::new(move |count, task: Task| {
            let data = (&raw const task).cast_mut().cast();
            // SAFETY: the caller's promise, and `task` outlives the callback.
            call_host(|| unsafe { callback(user as *mut c_void, count as i32, Some(run_task), data) })
        }),
        threads: (threads > 0).then_some(threads),
    }))
}
