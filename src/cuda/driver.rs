//! Finding the driver, and turning its codes into errors.

use crate::error::{Error, Result, Status};
use cudarc::driver::sys;
use std::ffi::{CStr, c_char};

/// The oldest driver whose entry points cover every call made here.
const OLDEST_VERSION: i32 = 12000;
const REMEDY: &str = "install NVIDIA's driver, version 525 or later, or choose the CPU device";

/// Calls a driver function and checks its result. Valid only after [`load`] has succeeded.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*) as u32)
    };
}

/// Calls a driver function whose first argument receives its result.
macro_rules! driver_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::zeroed();
        driver!($function(&mut value, $($argument),*)).map(|()| value)
    }};
}

pub fn check(function: &str, code: u32) -> Result {
    if code == 0 {
        return Ok(());
    }
    let status =
        if code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 { Status::OutOfMemory } else { Status::Cuda };
    Err(Error { status, message: format!("{function} failed with CUDA error {code}: {}", describe(code)) })
}

/// Takes the code as an integer, because a newer driver may return one that cudarc's enum lacks.
fn describe(code: u32) -> String {
    let mut text: *const c_char = std::ptr::null();
    // SAFETY: a driver call has just returned, so the library is loaded. The signature is that of cuda.h, and the
    // text is a static string of the driver's.
    unsafe {
        if let Ok(get) = sys::culib().get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>(b"cuGetErrorString") {
            get(code, &mut text);
        }
        if text.is_null() { "no description".into() } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
    }
}

/// Loads and initialises the driver. Returns its CUDA version, such as 13000.
pub fn load() -> Result<i32> {
    // SAFETY: cudarc panics on a missing library or symbol. The first is ruled out before any call; the two
    // functions called here are in every driver, and the version check covers all others.
    unsafe {
        let names = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so and libcuda.so.1" };
        ensure!(
            sys::is_culib_present(),
            Unavailable,
            "no NVIDIA driver was found (tried {names} with the system loader); {REMEDY}"
        );
        let version = driver_get!(cuDriverGetVersion())?;
        driver!(cuInit(0))
            .map_err(|cause| error!(Unavailable, "the NVIDIA driver cannot start ({cause}); {REMEDY}"))?;
        ensure!(
            version >= OLDEST_VERSION,
            Unavailable,
            "the NVIDIA driver supports only CUDA {}.{}; {REMEDY}",
            version / 1000,
            version % 1000 / 10
        );
        Ok(version)
    }
}
