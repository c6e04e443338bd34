//! Starting a thread that leaves nothing behind in the host's, and takes none of its signals.

use crate::host::{Mode, Result};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use os::{Thread, spawn};

/// NVRTC and chat templates recurse deeply.
const STACK_BYTES: usize = 16 << 20;
/// What a host's debugger and profiler show. Linux keeps 15 bytes.
const NAME: &std::ffi::CStr = c"inlay-worker";

/// It must not panic.
type Body<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Waits while a thread of its own does `work`, which may need a deep stack and leave thread-locals behind. `purpose`
/// ends the sentence "cannot start a thread to".
///
/// Another stack on the host's thread would not do: the thread-locals would stay, and the garbage collectors of Mono and
/// IL2CPP scan from the stack pointer of a thread that they stop.
pub fn apart<T: Send>(purpose: &str, work: impl FnOnce() -> T + Send) -> Result<T> {
    let mut outcome = None;
    let body: Body = Box::new(|| {
        Mode::STANDARD.set();
        outcome = Some(catch_unwind(AssertUnwindSafe(work)));
    });
    // SAFETY: the thread is joined in the same statement, before anything that it borrows ends.
    spawn(unsafe { std::mem::transmute::<Body, Body<'static>>(body) })
        .map(drop)
        .map_err(|cause| error!(OutOfMemory, "cannot start a thread to {purpose} ({cause}); free some memory"))?;
    Ok(outcome.expect("the thread has ended").unwrap_or_else(|cause| resume_unwind(cause)))
}

/// `std::thread::spawn` would register a thread-local destructor on the host's thread.
#[cfg(unix)]
mod os {
    use super::{Body, STACK_BYTES};
    use std::{ffi::c_void, io, mem::MaybeUninit, ptr};

    /// Dropping it waits for its end.
    pub struct Thread(usize);

    pub fn spawn(body: Body<'static>) -> io::Result<Thread> {
        extern "C" fn run(body: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` hands this thread the only pointer to the box.
            let body = unsafe { Box::from_raw(body.cast::<Body>()) };
            #[cfg(target_os = "linux")]
            // SAFETY: the name ends in a NUL, and the thread is this one.
            unsafe {
                libc::pthread_setname_np(libc::pthread_self(), super::NAME.as_ptr())
            };
            body();
            ptr::null_mut()
        }
        let body = Box::into_raw(Box::new(body));
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before use, `thread` is read only on success, and the box is
        // taken back only when no thread received it.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
            let code =
                without_signals(|| libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, body.cast()));
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            if code != 0 {
                drop(Box::from_raw(body));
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

    impl Drop for Thread {
        fn drop(&mut self) {
            // SAFETY: the id is of a joinable thread, which is joined only here.
            unsafe { libc::pthread_join(self.0 as libc::pthread_t, ptr::null_mut()) };
        }
    }
}

#[cfg(not(unix))]
mod os {
    use super::{Body, NAME, STACK_BYTES};
    use std::thread::{Builder, JoinHandle};

    /// Dropping it waits for its end.
    pub struct Thread(Option<JoinHandle<()>>);

    pub fn spawn(body: Body<'static>) -> std::io::Result<Thread> {
        Ok(Thread(Some(Builder::new().name(NAME.to_string_lossy().into()).stack_size(STACK_BYTES).spawn(body)?)))
    }

    impl Drop for Thread {
        fn drop(&mut self) {
            self.0.take().map(JoinHandle::join);
        }
    }
}
