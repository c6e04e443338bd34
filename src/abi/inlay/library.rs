//! `inlay_`: the version, errors, the runtime handle and its diagnosis.

use super::files::{files, inlay_close_callback, inlay_open_callback, inlay_read_callback, inlay_write_callback};
use super::parallel_for::{inlay_parallel_for, parallel_for};
use crate::abi::buffers::buffer;
use crate::abi::convert::{optional_text, read_struct};
use crate::abi::guard::{self, guard, guard_status, write_c_string};
use crate::abi::handles;
use crate::cuda::Diagnosis;
use crate::host::{Log, Result, Runtime, in_range};
use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

/// Grows whenever a function, field or constant is added. Nothing is ever removed or changed.
pub const INLAY_ABI_VERSION: u32 = 2;

/// Names the layouts of the recurrent and convolution states in a host's pools. Store it with states that you save.
#[allow(dead_code, reason = "it is for the header")]
pub const INLAY_STATE_FORMAT_VERSION: u32 = 1;

/// The `INLAY_ABI_VERSION` that the loaded library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_abi_version() -> u32 {
    INLAY_ABI_VERSION
}

/// The release, such as "0.2.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Why this thread's last call failed, in UTF-8, or NULL if it succeeded. The text lasts until the thread's next
/// call, not counting calls for the version or the last error.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_last_error() -> *const c_char {
    guard::last_error()
}

/// The `inlay_status` of this thread's last call.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_last_status() -> i32 {
    guard::last_status() as i32
}

/// Readies a handle of any type for its destroy call, while another thread may still be using it. All other calls on it
/// fail from now on, and this waits for one that has it to itself: any on an engine, or a model's load. Once it has
/// succeeded, the destroy call is not `INLAY_STATUS_BUSY`. NULL is fine. It fails in a callback of that call.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_retire(handle: *const c_void) -> i32 {
    guard_status(|| handles::retire(handle))
}

handle! {
    /// The settings of one user of the library. Any number of threads and engines may share it.
    inlay_runtime(runtime) = Runtime
}

/// Receives an `inlay_log_level` and a UTF-8 message that lasts for the callback. It runs on a thread that is inside
/// a call to the library, and must not throw.
pub type inlay_log_callback =
    Option<unsafe extern "C-unwind" fn(user: *mut c_void, level: i32, message: *const c_char)>;

/// Told how much of a call is done. It runs on the calling thread and must not throw. Returning anything but 0 stops the
/// call, with `INLAY_STATUS_CANCELLED`.
pub type inlay_progress_callback = Option<unsafe extern "C-unwind" fn(user: *mut c_void, done: i64, total: i64) -> i32>;

c_struct! {
    struct inlay_runtime_config filled by inlay_runtime_config_init(config) {
        /// The folder for compiled kernels, created on demand; "" for none. Default: NULL, for `INLAY_CACHE_DIR`, else
        /// `inlay` in the user's cache folder.
        cache_dir: *const c_char,
        /// Folders in which to look for NVRTC and cuBLASLt first, separated as in `PATH`. Default: NULL, for
        /// `INLAY_LIBRARY_PATH`.
        library_path: *const c_char,
        /// Default: NULL, for no log.
        log: inlay_log_callback,
        /// Passed to `log`.
        log_user: *mut c_void,
        /// With these three, every file that is read for this runtime comes from you. They must not throw, and must stay
        /// valid until the runtime and all that was made with it are destroyed. They run only inside your calls, on the
        /// calling thread. A model's weight files are closed when the last of it and its engines and trainers is
        /// destroyed. Default: NULL, for the disk.
        open_file: inlay_open_callback,
        read_file: inlay_read_callback,
        close_file: inlay_close_callback,
        /// Only saving needs it. Default: NULL.
        write_file: inlay_write_callback,
        /// Passed to those four.
        file_user: *mut c_void,
        /// 1 lets a model's load call `read_file` from all its threads, several at once and also on one file.
        /// Default: 0, with which the calling thread does all the loading.
        concurrent_reads: i64,
        /// With it, loading, tokenising and CPU work run on your threads, and start none. Default: NULL, for workers of
        /// the library's own.
        parallel_for: inlay_parallel_for,
        /// Passed to `parallel_for`.
        parallel_for_user: *mut c_void,
        /// How many tasks it can run at once, up to 1024. A loop has no more than this, nor than a config's
        /// `max_threads`. Default: 0, for the number of cores.
        parallel_for_threads: i64,
        /// A folder that the `_precompile` calls have filled, whose kernels go before the cache's and NVRTC. It is only
        /// read, and through the file callbacks if there are any. Default: NULL, for none.
        shipped_kernels: *const c_char,
    }
}

/// Copies the settings. Loads nothing and needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_runtime_create(config: *const inlay_runtime_config) -> *mut inlay_runtime {
    // SAFETY: the calling rules. The log's callback stays valid until the handle is destroyed, which silences it, and
    // the others for as long as anything that was made with it.
    guard(null_mut(), || unsafe {
        let config = read_struct("config", config)?;
        let user = config.log_user.expose_provenance();
        let log = config.log.map(|log| -> Log {
            Box::new(move |level, message| {
                let message = CString::new(message).unwrap_or_default();
                guard::call_host(|| log(user as *mut c_void, level as i32, message.as_ptr()));
            })
        });
        let cache_dir = optional_text(named!(config.cache_dir))?;
        let mut runtime = Runtime::new(cache_dir, optional_text(named!(config.library_path))?, log);
        runtime.files = files(&config)?;
        runtime.parallel_for = parallel_for(&config)?;
        runtime.shipped_kernels = optional_text(named!(config.shipped_kernels))?.map(|folder| runtime.files.at(folder));
        Ok(handles::insert(runtime))
    })
}

/// Models and engines made with it keep working, but calls that start afterwards no longer log or use its
/// `parallel_for`.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_runtime_destroy(runtime: *mut inlay_runtime) -> i32 {
    guard_status(|| handles::remove(runtime).map(|runtime| runtime.iter().for_each(|runtime| runtime.close())))
}

/// Looks for the driver, GPUs, NVRTC, cuBLASLt and the kernel cache, as engines with this runtime would; NULL stands
/// for default settings. Returns `inlay_missing` bits, which are 0 when all is there, or -1.
///
/// `report` receives a line for each finding, with a remedy for what is missing, cut to `size` bytes with the NUL. 16
/// KiB are plenty. The wording may change in any release. The libraries that are found stay loaded; no context is
/// created.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_diagnose(runtime: *const inlay_runtime, report: *mut c_char, size: usize) -> i32 {
    guard(-1, || {
        let runtime = runtime_or_default("runtime", runtime)?;
        let report = buffer(named!(report), in_range("size", size as u64, 1, 1 << 30)?, 1)?;
        let diagnosis = Diagnosis::of(&runtime);
        // SAFETY: the calling rules; the pointer was checked.
        write_c_string(unsafe { report.as_mut_slice() }, &diagnosis.report);
        Ok(diagnosis.missing as i32)
    })
}

/// The runtime that a call names, or a default one.
pub fn runtime_or_default(name: &str, runtime: *const inlay_runtime) -> Result<Arc<Runtime>> {
    if runtime.is_null() { Ok(Runtime::new(None, None, None).into()) } else { handles::share(name, runtime) }
}
