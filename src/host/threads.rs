//! An engine's worker threads, which end before its destroy call returns.
//!
//! A thread-local with a destructor pins the library in memory for as long as its thread lives. The tokenizer and
//! the GEMM crate both have such, so they run only here, never on a host's thread.

use super::{Hazard, Mode, Result};
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use std::mem::ManuallyDrop;

/// NVRTC recurses deeply, and the CPU attention keeps its tiles on the stack.
const STACK_BYTES: usize = 16 << 20;
/// What a host's debugger and profiler show. Linux keeps 15 bytes.
const NAME: &std::ffi::CStr = c"inlay-worker";

pub struct Threads {
    pool: ManuallyDrop<ThreadPool>,
    workers: Vec<os::Thread>,
    process: u32,
}

impl Threads {
    /// Starts as many threads as there are cores, but at most `limit`. They compute in `mode`.
    pub fn new(limit: usize, mode: Mode) -> Result<Self> {
        static FIRST_POOL: Hazard = Hazard::new("creating the first engine");
        FIRST_POOL.once(|| {
            Self::start(1, mode)?.pool.install(|| {
                // Looking for work sets up the queues' statics, and a product those of the GEMM crate.
                rayon::yield_now();
                first_product();
            });
            Ok(())
        })?;
        Self::start(limit, mode)
    }

    fn start(limit: usize, mode: Mode) -> Result<Self> {
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(limit);
        let mut workers = Vec::new();
        let built = ThreadPoolBuilder::new()
            .num_threads(count)
            .start_handler(move |_| mode.set())
            .spawn_handler(|worker| os::spawn(worker).map(|thread| workers.push(thread)))
            .build();
        match built {
            Ok(pool) => Ok(Self { pool: ManuallyDrop::new(pool), workers, process: std::process::id() }),
            Err(cause) => {
                workers.into_iter().for_each(os::join);
                Err(error!(OutOfMemory, "cannot start {count} threads ({cause}); lower max_threads"))
            }
        }
    }

    /// The pool, unless this is a forked child, where waiting for its threads would hang.
    pub fn pool(&self) -> Result<&ThreadPool> {
        ensure!(
            self.process == std::process::id(),
            InvalidHandle,
            "the engine was created before this process was forked; create one in the child"
        );
        Ok(&self.pool)
    }
}

/// Large enough for the GEMM crate to look at the CPU's caches, which it does once.
fn first_product() {
    const SIDE: usize = 8;
    let (zeros, mut result, stride) = ([0f32; SIDE * SIDE], [0f32; SIDE * SIDE], SIDE as isize);
    // SAFETY: all three matrices are dense squares of that side.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            SIDE, SIDE, SIDE, result.as_mut_ptr(), 1, stride, false, zeros.as_ptr(), 1, stride,
            zeros.as_ptr(), 1, stride, 1.0, 1.0, false, false, false, gemm::Parallelism::None,
        )
    };
}

impl Drop for Threads {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the pool is dropped once, here, and not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.pool) };
            self.workers.drain(..).for_each(os::join);
        }
    }
}

/// `std::thread::spawn` would register a thread-local destructor on the host's thread.
#[cfg(unix)]
mod os {
    use super::{STACK_BYTES, ThreadBuilder};
    use std::{ffi::c_void, io, mem::MaybeUninit, ptr};

    pub struct Thread(usize);

    pub fn spawn(worker: ThreadBuilder) -> io::Result<Thread> {
        extern "C" fn run(worker: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` hands this thread the only pointer to the box.
            let worker = unsafe { Box::from_raw(worker.cast::<ThreadBuilder>()) };
            #[cfg(target_os = "linux")]
            // SAFETY: the name ends in a NUL, and the thread is this one.
            unsafe {
                libc::pthread_setname_np(libc::pthread_self(), super::NAME.as_ptr())
            };
            worker.run();
            ptr::null_mut()
        }
        let worker = Box::into_raw(Box::new(worker));
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before use, `thread` is read only on success, and the box is
        // taken back only when no thread received it.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
            let code =
                without_signals(|| libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, worker.cast()));
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            if code != 0 {
                drop(Box::from_raw(worker));
                return Err(io::Error::from_raw_os_error(code));
            }
            Ok(Thread(thread.assume_init() as usize))
        }
    }

    /// A thread starts with its creator's mask, so that it never takes a signal that was meant for the host. Those of
    /// its own faults stay open: blocked, they would end the process without the host's crash handler.
    fn without_signals<T>(create: impl FnOnce() -> T) -> T {
        let (mut blocked, mut own) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is filled before it is read, and only this thread's mask changes, until it is put back.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS] {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), own.as_mut_ptr());
            let result = create();
            libc::pthread_sigmask(libc::SIG_SETMASK, own.as_ptr(), ptr::null_mut());
            result
        }
    }

    pub fn join(thread: Thread) {
        // SAFETY: the id is of a joinable thread, and taking `Thread` by value joins it once.
        unsafe { libc::pthread_join(thread.0 as libc::pthread_t, ptr::null_mut()) };
    }
}

#[cfg(not(unix))]
mod os {
    use super::{NAME, STACK_BYTES, ThreadBuilder};

    pub type Thread = std::thread::JoinHandle<()>;

    pub fn spawn(worker: ThreadBuilder) -> std::io::Result<Thread> {
        std::thread::Builder::new().name(NAME.to_string_lossy().into()).stack_size(STACK_BYTES).spawn(|| worker.run())
    }

    pub fn join(thread: Thread) {
        // A worker's panics are delivered to the call that it served.
        let _ = thread.join();
    }
}
