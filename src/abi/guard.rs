//! The guard around every export, and the thread's last error.

use super::convert::{Growable, read_struct};
use super::handles::{self, Handle};
use crate::error::{Error, Result, Status};
use crate::unloading::Lease;
use std::cell::RefCell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A fixed buffer: a thread-local that owns heap memory would keep the library loaded while its thread lives.
struct LastError {
    status: Status,
    text: [u8; 4096],
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = const { RefCell::new(LastError { status: Status::Ok, text: [0; 4096] }) };
}

/// Runs an export's body, records how it ended, and gives `failure` for an error or a panic.
pub fn guard<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    run(failure, body, true)
}

/// The same, except that success leaves an earlier error in place.
pub fn guard_keeping_error<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    run(failure, body, false)
}

fn before_the_first_call() {
    // The hook belongs to this library's own copy of std. The default one would write to stderr.
    if !cfg!(test) {
        std::panic::set_hook(Box::new(|_| ()));
    }
    #[cfg(target_os = "linux")]
    handles::prepare_for_forks();
}

fn run<T>(failure: T, body: impl FnOnce() -> Result<T>, erase: bool) -> T {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(before_the_first_call);
    // It lasts until the error's text is freed.
    let mut lease = None;
    let leased = || {
        lease = Some(Lease::for_call()?);
        body()
    };
    let result = catch_unwind(AssertUnwindSafe(leased)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(error!(Internal, "internal error: {}; please report it", text.unwrap_or("a panic")))
    });
    LAST_ERROR.with_borrow_mut(|last| {
        if erase {
            last.status = Status::Ok;
        }
        result.unwrap_or_else(|Error { status, message }| {
            last.status = status;
            write_c_string(&mut last.text, &message);
            failure
        })
    })
}

/// The guard of an export that returns 0 or -1.
pub fn guard_status(body: impl FnOnce() -> Result) -> i32 {
    guard(-1, || body().map(|()| 0))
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
    unsafe { compute_value(-1, engine, args, |engine, args| body(engine, args).map(|()| 0)) }
}

/// The same for a call that returns a value.
///
/// # Safety
/// As for [`compute`].
pub unsafe fn compute_value<H: Handle, A: Growable, T>(
    failure: T,
    engine: *const H,
    args: *const A,
    body: impl FnOnce(&H::Value, &A) -> Result<T>,
) -> T {
    // SAFETY: the caller's promise.
    let read = || unsafe { read_struct("args", args) };
    guard(failure, || handles::exclusively(H::ARGUMENT, engine, |engine| body(engine, &read()?)))
}

/// Writes as many whole characters as fit, and a NUL.
pub fn write_c_string(buffer: &mut [u8], text: &str) {
    let text = text.replace('\0', "\\0");
    let length = text.floor_char_boundary(buffer.len() - 1);
    buffer[..length].copy_from_slice(&text.as_bytes()[..length]);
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
    fn a_long_message_is_cut_between_characters() {
        guard_status(|| Err(error!(BadFile, "{}", "é".repeat(5000))));
        assert_eq!(text(), "é".repeat(2047));
    }
}
