//! Settings that belong to one user of the library: kernel cache, library folders, files, threads and log.

use super::{Files, Location, ParallelFor};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

/// How much a log message matters.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum LogLevel {
    /// The call went on, but slower or with less than was asked.
    Warning = 1,
    /// What was found, compiled or loaded.
    Info = 2,
}

pub type Log = Box<dyn Fn(LogLevel, &str) + Send + Sync>;

pub struct Runtime {
    /// `None` switches the kernel cache off.
    pub cache_dir: Option<PathBuf>,
    /// Searched for NVIDIA's libraries before anywhere else.
    pub library_dirs: Vec<PathBuf>,
    pub files: Files,
    /// A folder of compiled kernels among those files, which is only read.
    pub shipped_kernels: Option<Location>,
    /// Call it only while the runtime [is open](Self::is_open).
    pub parallel_for: Option<ParallelFor>,
    log: Option<Log>,
    closed: AtomicBool,
}

impl Runtime {
    /// Settings left as `None` come from the environment. `library_path` is a list in the form of `PATH`.
    pub fn new(cache_dir: Option<&str>, library_path: Option<&str>, log: Option<Log>) -> Self {
        let setting = |given: Option<&str>, variable| given.map(Into::into).or_else(|| std::env::var_os(variable));
        let cache_dir = match setting(cache_dir, "INLAY_CACHE_DIR") {
            Some(dir) => (!dir.is_empty()).then(|| dir.into()),
            None => dirs::cache_dir().map(|dir| dir.join("inlay")),
        };
        let library_path = setting(library_path, "INLAY_LIBRARY_PATH").unwrap_or_default();
        let library_dirs = std::env::split_paths(&library_path).filter(|dir| !dir.as_os_str().is_empty()).collect();
        Self {
            cache_dir,
            library_dirs,
            files: Files::disk(),
            shipped_kernels: None,
            parallel_for: None,
            log,
            closed: AtomicBool::new(false),
        }
    }

    /// Call this on the host's thread only: the callback is promised never to run on one of ours.
    pub fn log(&self, level: LogLevel, message: &str) {
        if let Some(log) = self.log.as_ref().filter(|_| self.is_open()) {
            log(level, message);
        }
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Acquire)
    }

    /// Engines may outlive the host's handle, but the host's callback may not.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }
}
