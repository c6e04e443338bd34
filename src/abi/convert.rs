//! From C's structs, integers and strings to checked Rust values.

use super::buffers::optional_buffer;
use super::guard::call_host;
use super::inlay::library::inlay_progress_callback;
use crate::cuda::ContextChoice;
use crate::device::{DeviceKind, Target};
use crate::host::{Cancel, Precision, Progress, Result, in_range};
use crate::ops::HalfType;
use std::ffi::{CStr, c_char, c_void};
use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicI32;

const LARGEST_STRUCT: usize = 4096;

/// A struct that crosses the ABI and may grow.
///
/// # Safety
/// It must be `repr(C)` without padding, start with `struct_size: u64`, and be valid for any bytes.
pub unsafe trait Growable: Sized {
    const DEFAULT: Self;
}

/// An argument with its name, from `named!`.
pub type Named<T> = (&'static str, T);

pub fn check_struct<T>(name: impl Display, pointer: *const T, size: impl FnOnce() -> u64) -> Result<usize> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is NULL; pass a struct");
    let size = size();
    ensure!(
        (8..=LARGEST_STRUCT as u64).contains(&size) && size.is_multiple_of(8),
        InvalidArgument,
        "the struct_size of {name} is {size}; fill the struct with its init call, passing its sizeof"
    );
    Ok(size as usize)
}

/// Writes the first `size` bytes of `value`, padded with zeros, and sets `struct_size`.
pub unsafe fn write_struct<T: Growable>(name: impl Display, target: *mut T, size: usize, value: &T) -> Result {
    let size = check_struct(name, target, || size as u64)?;
    // SAFETY: the host has `size` bytes at `target`, and a growable struct is plain bytes.
    unsafe {
        target.cast::<u8>().write_bytes(0, size);
        target.cast::<u8>().copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        target.cast::<u64>().write_unaligned(size as u64);
    }
    Ok(())
}

/// The body of every `*_init` export.
pub unsafe fn init<T: Growable>(target: *mut T, size: usize) {
    let name = std::any::type_name::<T>().rsplit(':').next().unwrap_or_default();
    // SAFETY: the host has `size` bytes at `target`.
    super::guard::guard((), || unsafe { write_struct(format_args!("the {name} to fill"), target, size, &T::DEFAULT) });
}

/// Reads as much as the host's struct has. The fields beyond keep their defaults.
pub unsafe fn read_struct<T: Growable>(name: &str, source: *const T) -> Result<T> {
    // SAFETY: the host's struct starts with its size and has that many bytes; a growable struct takes any bytes.
    unsafe {
        let size = check_struct(name, source, || source.cast::<u64>().read_unaligned())?;
        let (known, unknown) = std::slice::from_raw_parts(source.cast::<u8>(), size).split_at(size.min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            Unsupported,
            "{name} sets fields beyond the {} bytes that this library knows; use a newer library or leave them zero",
            size_of::<T>()
        );
        let mut value = T::DEFAULT;
        (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value)
    }
}

pub fn utf8(name: impl Display, bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| {
        error!(InvalidArgument, "{name} is not valid UTF-8 at byte {}; convert it first", cause.valid_up_to())
    })
}

/// A NUL-terminated string, or `None` for NULL.
pub unsafe fn optional_text<'a>((name, text): Named<*const c_char>) -> Result<Option<&'a str>> {
    // SAFETY: the host's strings end with a NUL and last for the call.
    (!text.is_null()).then(|| utf8(name, unsafe { CStr::from_ptr(text) }.to_bytes())).transpose()
}

pub fn flag((name, value): Named<impl Into<i128>>) -> Result<bool> {
    Ok(in_range(name, value, 0, 1)? == 1)
}

/// Checks that a float argument lies in `range`, which NaN does not.
pub fn float((name, value): Named<impl Into<f64>>, range: RangeInclusive<f32>) -> Result<f32> {
    let (value, low, high) = (value.into() as f32, range.start(), range.end());
    ensure!(range.contains(&value), InvalidArgument, "{name} is {value}; it must be from {low} to {high}");
    Ok(value)
}

/// A norm's epsilon, which keeps a row of zeros finite.
pub fn epsilon((name, value): Named<impl Into<f64>>) -> Result<f32> {
    let value = value.into() as f32;
    ensure!((1e-30..=1.0).contains(&value), InvalidArgument, "{name} is {value:e}; it must be from 1e-30 to 1");
    Ok(value)
}

pub fn multiple((name, value): Named<i32>, step: usize, most: usize) -> Result<usize> {
    let value = in_range(name, value, step, most)?;
    ensure!(value.is_multiple_of(step), InvalidArgument, "{name} is {value}; it must be a multiple of {step}");
    Ok(value)
}

/// The one of `options` whose number is `value`.
pub fn choice<T: Copy + Debug>((name, value): Named<i32>, options: &[T], number: fn(T) -> i32) -> Result<T> {
    options.iter().copied().find(|&option| number(option) == value).ok_or_else(|| {
        let known: Vec<_> = options.iter().map(|&option| format!("{} ({option:?})", number(option))).collect();
        error!(InvalidArgument, "{name} is {value}; it must be one of {}", known.join(", "))
    })
}

/// One of the three plain types, the default, or one of the `others` that the family has.
pub fn precision(given: Named<i32>, others: &[Precision]) -> Result<Precision> {
    let options = [&[Precision::Default, Precision::F32, Precision::F16, Precision::Bf16], others].concat();
    choice(given, &options, |option| option as i32)
}

/// The three fields by which every config names its device.
pub fn target(device: i32, device_index: i32, context: *mut c_void) -> Result<Target> {
    in_range("config.device_index", device_index, 0, i32::MAX as usize)?;
    Ok(match choice(("config.device", device), &[DeviceKind::Cpu, DeviceKind::Cuda], |option| option as i32)? {
        DeviceKind::Cpu => Target::Cpu,
        DeviceKind::Cuda if context.is_null() => Target::Cuda(ContextChoice::CurrentOrPrimary(device_index)),
        DeviceKind::Cuda => Target::Cuda(ContextChoice::Given(context.expose_provenance())),
    })
}

/// An argument with its name.
macro_rules! named {
    ($argument:expr) => {
        (stringify!($argument), $argument)
    };
}

/// The fields that every engine's config has, as a `Placement`.
macro_rules! placement {
    ($config:ident) => {
        placement!($config, $crate::abi::convert::target($config.device, $config.device_index, $config.context)?, None)
    };
    ($config:ident on $model:ident) => {
        placement!($config, $model.residence.target, Some($model.residence.clone()))
    };
    ($config:ident, $target:expr, $weights:expr) => {
        $crate::program::Placement {
            target: $target,
            weights: $weights,
            runtime: $crate::abi::inlay::library::runtime_or_default("config.runtime", $config.runtime)?,
            max_threads: in_range("config.max_threads", $config.max_threads, 1, i32::MAX as usize)?,
            limits: $crate::cuda::Limits {
                portable: $crate::abi::convert::flag(("config.portable", $config.portable))?,
                shared_bytes: in_range("config.max_shared_bytes", $config.max_shared_bytes, 1, i64::MAX as usize)?,
            },
        }
    };
}

/// The 16-bit type that a precision names, for a family whose default is bf16.
pub fn half_type(value: i32) -> Result<HalfType> {
    match precision(("config.precision", value), &[])? {
        Precision::Default | Precision::Bf16 => Ok(HalfType::Bf16),
        Precision::F16 => Ok(HalfType::F16),
        _ => Err(error!(Unsupported, "config.precision is F32; this family takes BF16 or F16")),
    }
}

/// # Safety
/// The flag must be NULL, or stay valid for as long as the result is used.
pub unsafe fn cancel(given: Named<*const i32>) -> Result<Cancel> {
    let flag = optional_buffer::<AtomicI32>((given.0, given.1.cast::<AtomicI32>()), 1, align_of::<AtomicI32>())?;
    // SAFETY: the caller's promise, and the alignment was checked.
    Ok(Cancel::new(flag.map(|flag| unsafe { &flag.as_slice()[0] })))
}

/// # Safety
/// The callback must stay valid for as long as the result is used.
pub unsafe fn progress(callback: inlay_progress_callback, user: *mut c_void) -> Option<Progress> {
    let (tell, user) = (callback?, user.expose_provenance());
    Some(Box::new(move |done, total| {
        // SAFETY: the caller's promise.
        call_host(|| unsafe { tell(user as *mut c_void, done as i64, total as i64) }) == 0
    }))
}

/// The fields that every model's config has, as a `Residence`. It relies on the calling rules.
macro_rules! residence {
    ($config:ident, $target:expr, $load_call:literal) => {
        std::sync::Arc::new($crate::weights::Residence::new(
            $target,
            $crate::abi::inlay::library::runtime_or_default("config.runtime", $config.runtime)?,
            $crate::weights::Loading {
                call: $load_call,
                max_threads: in_range("config.max_threads", $config.max_threads, 1, usize::MAX)?,
                progress: $crate::abi::convert::progress($config.progress, $config.progress_user),
                cancel: $crate::abi::convert::cancel(("config.cancel", $config.cancel))?,
            },
        ))
    };
}
