//! The one error type: a category for programs and a message for people.

/// Why a call failed, as `inlay_last_status` reports it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The call succeeded.
    Ok = 0,
    /// An argument is wrong. The call changed nothing.
    InvalidArgument = 1,
    /// A handle is NULL, destroyed or of another type.
    InvalidHandle = 2,
    /// A handle is in use by another call.
    Busy = 3,
    /// A file is missing, unreadable or malformed.
    BadFile = 4,
    /// The request is well formed, but this library or GPU does not implement it.
    Unsupported = 5,
    /// There is no usable driver, GPU or NVRTC.
    Unavailable = 6,
    /// The driver or the kernel compiler reported an error.
    Cuda = 7,
    /// Memory or threads ran out.
    OutOfMemory = 8,
    /// A result holds an infinity or a NaN.
    NonFinite = 9,
    /// The host's progress callback or cancel flag stopped the call.
    Cancelled = 10,
    /// A bug in the library.
    Internal = 11,
}

/// The bits that a compute call ORs into its status word. The host clears the word.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Fault {
    /// An index on the device, such as a token id, was out of range. Its sequence was skipped.
    BadIndex = 1,
    /// A sequence's offsets were out of range, out of order or too far apart. It was skipped.
    BadOffset = 2,
    /// A result holds an infinity or a NaN.
    NonFinite = 4,
    /// A sequence's tokens did not fit in what was left of its slot's context. It was skipped.
    ContextFull = 8,
    /// A sequence's sampling settings were out of range, or its mask left no token to draw.
    BadSampling = 16,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub status: Status,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Makes an [`Error`] from a [`Status`] variant and a format string.
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::host::Error { status: $crate::host::Status::$status, message: format!($($message)+) }
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(error!($($error)+));
        }
    };
}

/// Checks that an integer argument lies in `low..=high`.
pub fn in_range(name: impl std::fmt::Display, value: impl Into<i128>, low: usize, high: usize) -> Result<usize> {
    let value = value.into();
    usize::try_from(value)
        .ok()
        .filter(|value| (low..=high).contains(value))
        .ok_or_else(|| error!(InvalidArgument, "{name} is {value}; it must be from {low} to {high}"))
}
