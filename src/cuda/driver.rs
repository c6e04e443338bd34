//! Finding the driver, calling it, and turning its codes into errors.
//!
//! cudarc gives the types and the signatures. Its loader is not used: it takes a toolkit's stub for the driver, panics
//! on a missing function, and returns codes as enums that a newer driver can exceed.

use crate::host::{Error, Result, Status};
use cudarc::driver::sys::CUresult;
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize, Ordering};

/// The oldest driver whose entry points cover every call that has no fallback.
const OLDEST_VERSION: i32 = 12000;
const REMEDY: &str = "install NVIDIA's driver, version 525 or later, or choose the CPU device";
const NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Null until it is found, and then never unloaded.
static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(std::ptr::null_mut());
/// The process that found it.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Calls a driver function and checks its result. Valid only after [`load`] has succeeded.
macro_rules! driver {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static ENTRY: $crate::cuda::driver::Entry = $crate::cuda::driver::Entry::new(stringify!($function));
        let signature: unsafe fn($(driver!(@inferred $argument)),*) -> _ = cudarc::driver::sys::$function;
        ENTRY.bind(signature).and_then(|function| $crate::cuda::driver::check(stringify!($function), function($($argument),*)))
    }};
}

/// Calls a driver function whose first argument receives its result.
macro_rules! driver_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::zeroed();
        driver!($function(&mut value, $($argument),*)).map(|()| value)
    }};
}

/// One of cudarc's functions.
pub trait Signature {
    /// The driver's own, with its code as an integer.
    type Raw: Copy;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($others:ident)*) => {
        impl<$first, $($others),*> Signature for unsafe fn($first, $($others),*) -> CUresult {
            type Raw = unsafe extern "C" fn($first, $($others),*) -> u32;
        }
        signatures!($($others)*);
    };
}
signatures!(A B C D E F G H I J K L);

/// A function of the driver, which is looked up when it is first called.
pub struct Entry {
    name: &'static str,
    address: AtomicUsize,
}

impl Entry {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    /// # Safety
    /// The signature must be that of the function of this name.
    pub unsafe fn bind<S: Signature>(&self, _signature: S) -> Result<S::Raw> {
        let mut address = self.address.load(Ordering::Relaxed);
        if address == 0 {
            // SAFETY: the pointer is null or leaked, and an address is only read here.
            let found =
                unsafe { LIBRARY.load(Ordering::Acquire).as_ref().and_then(|library| library.get(self.name).ok()) };
            address = *found.ok_or_else(|| error!(Unavailable, "the NVIDIA driver lacks {}; {REMEDY}", self.name))?;
            self.address.store(address, Ordering::Relaxed);
        }
        // SAFETY: the caller's promise; every `Raw` is a function pointer.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

pub fn check(function: &str, code: u32) -> Result {
    if code == 0 {
        return Ok(());
    }
    let status = if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 { Status::OutOfMemory } else { Status::Cuda };
    Err(Error { status, message: format!("{function} failed with CUDA error {code}: {}", describe(code)) })
}

fn describe(code: u32) -> String {
    static DESCRIBE: Entry = Entry::new("cuGetErrorString");
    let signature: unsafe fn(u32, *mut *const c_char) -> CUresult = |_, _| CUresult::CUDA_SUCCESS;
    let mut text = std::ptr::null();
    // SAFETY: the signature is that of cuda.h with the code as an integer, and the text is a static of the driver's.
    unsafe {
        if let Ok(describe) = DESCRIBE.bind(signature) {
            describe(code, &mut text);
        }
        if text.is_null() { "no description".into() } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
    }
}

/// A toolkit has a stub to link against, whose every function fails.
fn is_stub(library: &Library) -> bool {
    // SAFETY: the signature is that of cuda.h, and the function needs no initialisation.
    unsafe {
        library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion").map_or(true, |get| get(&mut 0) != 0)
    }
}

fn find() -> Result<Library> {
    // A stub has the driver's soname, so once it is open it would answer to that name too. Hence the reverse order.
    // SAFETY: opening runs a library's initialisers. These are NVIDIA's, from the places that the user's system names.
    let opened = Vec::from_iter(NAMES.iter().rev().filter_map(|&name| unsafe { Library::new(name) }.ok()));
    let tried = NAMES.join(" and ");
    ensure!(
        !opened.is_empty(),
        Unavailable,
        "no NVIDIA driver was found (tried {tried} with the system loader); {REMEDY}"
    );
    opened.into_iter().rfind(|library| !is_stub(library)).ok_or_else(|| {
        error!(
            Unavailable,
            "no NVIDIA driver was found (tried {tried}), only a CUDA toolkit's stub; take its stubs folder out of \
             LD_LIBRARY_PATH, {REMEDY}"
        )
    })
}

/// A child inherits the driver's locks without its threads, so any call could hang there.
pub(super) fn check_not_forked() -> Result {
    ensure!(
        OWNER.load(Ordering::Relaxed) == std::process::id(),
        Unavailable,
        "CUDA was in use before this process was forked, and NVIDIA's driver cannot work here; fork before that, or \
         start a new process (in Python, the \"spawn\" method)"
    );
    Ok(())
}

/// Loads and initialises the driver. Returns its CUDA version, such as 13000.
pub fn load() -> Result<i32> {
    if LIBRARY.load(Ordering::Acquire).is_null() {
        let library = Box::leak(Box::new(find()?));
        OWNER.store(std::process::id(), Ordering::Relaxed);
        LIBRARY.store(library, Ordering::Release);
    }
    check_not_forked()?;
    // SAFETY: the driver is loaded, and neither call needs more.
    let version = unsafe {
        driver!(cuInit(0)).map_err(|cause| {
            error!(
                Unavailable,
                "the NVIDIA driver cannot start ({cause}); unless CUDA_VISIBLE_DEVICES hides every GPU, {REMEDY}"
            )
        })?;
        driver_get!(cuDriverGetVersion())?
    };
    ensure!(
        version >= OLDEST_VERSION,
        Unavailable,
        "the NVIDIA driver supports only CUDA {}.{}; {REMEDY}",
        version / 1000,
        version % 1000 / 10
    );
    Ok(version)
}
