//! How the host follows a long call, and stops it.

use super::{Error, Result};
use std::sync::atomic::{AtomicI32, Ordering};

/// A flag of the host's, which any of its threads may set. The default is never set.
#[derive(Clone, Copy, Default)]
pub struct Cancel(Option<&'static AtomicI32>);

impl Cancel {
    pub fn new(flag: Option<&'static AtomicI32>) -> Self {
        Self(flag)
    }

    pub fn is_set(self) -> bool {
        self.0.is_some_and(|flag| flag.load(Ordering::Relaxed) != 0)
    }

    pub fn check(self) -> Result {
        if self.is_set() { Err(Self::error()) } else { Ok(()) }
    }

    pub(super) fn error() -> Error {
        error!(Cancelled, "the cancel flag stopped the call; clear it before the next one")
    }

    /// Checks before and after work that cannot be interrupted.
    pub fn around<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.check().and_then(|()| work())?;
        self.check().map(|()| result)
    }
}

/// Is told how much is done, and of how much, and says whether to go on. Call it on the host's thread only.
pub type Progress = Box<dyn Fn(usize, usize) -> bool + Send + Sync>;
