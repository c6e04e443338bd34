//! The guard around every export, and the thread's last error.

use super::convert::{Growable, read_struct};
use super::handles::{self, Handle};
use crate::host::{Error, Hazard, Mode, Result, Status, note_first_cores};
use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A fixed buffer: a thread-local that owns heap memory would keep the library loaded while its thread lives.
struct LastError {
    status: Status,
    text: [u8; 4096],
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = const { RefCell::new(LastError { status: Status::Ok, text: [0; 4096] }) };
    /// That of the code which made the call in progress.
    static HOST_MODE: Cell<Mode> = const { Cell::new(Mode::STANDARD) };
}

/// Runs an export's body, records how it ended, and gives `failure` for an error or a panic.
pub fn guard<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    run(failure, body, true)
}

/// The same, except that success leaves an earlier error in place.
pub fn guard_keeping_error<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    run(failure, body, false)
}

/// The panic hook belongs to this library's own copy of std. The default one would write to stderr.
fn begin() -> Result {
    static FIRST_CALL: Hazard = Hazard::new("making the first call to the library");
    FIRST_CALL.once(|| {
        if !cfg!(test) {
            std::panic::set_hook(Box::new(|_| ()));
        }
        note_first_cores();
        Ok(())
    })
}

fn run<T>(failure: T, body: impl FnOnce() -> Result<T>, erase: bool) -> T {
    let host_mode = Mode::STANDARD.enter();
    let outer_mode = HOST_MODE.replace(*host_mode);
    let result = catch_unwind(AssertUnwindSafe(|| begin().and_then(|()| body()))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(error!(Internal, "internal error: {}; please report it", text.unwrap_or("a panic")))
    });
    HOST_MODE.set(outer_mode);
    LAST_ERROR.with_borrow_mut(|last| {
        if erase {
            last.status = Status::Ok;
        }
        result.unwrap_or_else(|Error { status, message }| {
            last.status = status;
            write_message(&mut last.text, &message);
            failure
        })
    })
}

/// Runs one of the host's callbacks, in the host's floating-point mode.
///
/// Once CPython is exiting, it ends a daemon thread that enters a callback, with `pthread_exit`. Unwinding into the
/// guard would abort the process, so the thread sleeps here until the process ends.
pub fn call_host<T>(callback: impl FnOnce() -> T) -> T {
    let _own_mode = HOST_MODE.get().enter();
    let unwinding = scopeguard::guard((), |()| {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(3600));
        }
    });
    let result = callback();
    std::mem::forget(unwinding);
    result
}

/// The guard of an export that returns 0 or -1.
pub fn guard_status(body: impl FnOnce() -> Result) -> i32 {
    guard(-1, || body().map(|()| 0))
}

/// The same for one whose `body` has a handle to itself.
pub fn exclusive<H: Handle>(handle: *const H, body: impl FnOnce(&H::Value) -> Result) -> i32 {
    guard_status(|| handles::exclusively(handle, body))
}

/// The body of a `*_destroy` export.
pub fn destroy<H: Handle>(handle: *const H) -> i32 {
    guard_status(|| handles::remove(handle).map(drop))
}

/// The guard of a compute call: `body` gets the engine to itself, and the host's arguments.
///
/// # Safety
/// `args` must be NULL or lead to a struct of the size that it states.
pub unsafe fn compute<H: Handle, A: Growable>(
    engine: *const H,
    args: *const A,
    body: impl FnOnce(&H::Value, &A) -> Result,
) -> i32 {
    // SAFETY: the caller's promise.
    exclusive(engine, |engine| body(engine, &unsafe { read_struct("args", args) }?))
}

/// A message that is too long loses its middle, since its end has the remedy.
fn write_message(buffer: &mut [u8], message: &str) {
    const GAP: &str = " ... ";
    const END_BYTES: usize = 512;
    if message.len() < buffer.len() {
        return write_c_string(buffer, message);
    }
    let start_room = buffer.len() - GAP.len() - END_BYTES;
    write_c_string(&mut buffer[..start_room], message);
    let start = buffer.iter().position(|&byte| byte == 0).expect("a NUL was written");
    buffer[start..][..GAP.len()].copy_from_slice(GAP.as_bytes());
    write_c_string(&mut buffer[start + GAP.len()..], &message[message.ceil_char_boundary(message.len() - END_BYTES)..]);
}

/// Writes as many whole characters as fit, and a NUL.
pub fn write_c_string(buffer: &mut [u8], text: &str) {
    // It allocates nothing, since it also reports that memory has run out.
    let mut length = 0;
    for character in text.chars() {
        let encoded = &mut [0; 4];
        let bytes = if character == '\0' { b"\\0" } else { character.encode_utf8(encoded).as_bytes() };
        if length + bytes.len() >= buffer.len() {
            break;
        }
        buffer[length..][..bytes.len()].copy_from_slice(bytes);
        length += bytes.len();
    }
    buffer[length] = 0;
}

pub fn last_status() -> Status {
    LAST_ERROR.with_borrow(|last| last.status)
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|last| if last.status == Status::Ok { std::ptr::null() } else { last.text.as_ptr().cast() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text() -> String {
        // SAFETY: after a failure, the pointer is to this thread's NUL-terminated buffer.
        unsafe { std::ffi::CStr::from_ptr(last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_an_error_until_the_next_call() {
        assert_eq!(guard_status(|| panic!("index {}", 7)), -1);
        assert_eq!((last_status(), text().as_str()), (Status::Internal, "internal error: index 7; please report it"));
        assert_eq!(guard_status(|| Ok(())), 0);
        assert!(last_error().is_null());
    }

    #[test]
    fn a_long_message_is_cut_between_characters_and_keeps_its_remedy() {
        guard_status(|| Err(error!(BadFile, "{}; try again", "é".repeat(5000))));
        assert_eq!(text(), format!("{} ... {}; try again", "é".repeat(1789), "é".repeat(250)));
    }
}
