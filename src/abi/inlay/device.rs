//! `inlay_`: GPUs, and the memory helpers.

use crate::abi::buffers::{buffer, byte_count};
use crate::abi::convert::{self, flag, read_struct, write_struct};
use crate::abi::guard::{destroy, guard, guard_status, write_c_string};
use crate::abi::handles;
use crate::cuda::{ContextChoice, GpuFacts, Stream, gpu_count};
use crate::device::allocator::Allocator;
use crate::device::{Device, Target};
use crate::host::{Result, check_disjoint};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

c_struct! {
    struct inlay_gpu_info {
        /// NUL-terminated, such as "NVIDIA H100 80GB HBM3".
        name: [c_char; 256],
        memory_bytes: u64,
        /// The most shared memory that one block may have.
        shared_bytes: u64,
        /// Such as 90 for 9.0. Inlay needs 80 or more.
        compute_capability: i32,
        /// The newest CUDA that the driver runs, such as 13000 for 13.0.
        driver_version: i32,
    }
}

/// The number of NVIDIA GPUs, or -1 when there is no usable driver; the error then says what to install.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_gpu_count() -> i32 {
    guard(-1, gpu_count)
}

/// Fills `info`, whose sizeof is `struct_size`. Creates no context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_gpu_get_info(device_index: i32, info: *mut inlay_gpu_info, struct_size: usize) -> i32 {
    guard_status(|| {
        let (facts, mut name) = (GpuFacts::query(device_index)?, [0; 256]);
        write_c_string(&mut name, &facts.name);
        let value = inlay_gpu_info {
            struct_size: 0,
            name: name.map(|byte| byte as c_char),
            memory_bytes: facts.memory_bytes as u64,
            shared_bytes: facts.gpu.shared_bytes as u64,
            compute_capability: facts.gpu.capability as i32,
            driver_version: facts.driver_version,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

handle! {
    /// Memory and streams for a host without the CUDA toolkit. Engines never use it. Threads may share it.
    inlay_device(device) = Allocator
}

c_struct! {
    struct inlay_device_config filled by inlay_device_config_init(config) {
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// A `CUcontext`. Default: NULL, for the thread's current one, else the primary one.
        context: *mut c_void,
        /// 1 passes over the thread's current context, to reach `device_index` in any case. Default: 0.
        ignore_current_context: i64,
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_device_create(config: *const inlay_device_config) -> *mut inlay_device {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        let ignore_current = flag(named!(config.ignore_current_context))?;
        let target = match convert::target(config.device, config.device_index, config.context)? {
            Target::Cuda(ContextChoice::CurrentOrPrimary(index)) if ignore_current => {
                Target::Cuda(ContextChoice::Primary(index))
            }
            target => target,
        };
        Ok(handles::insert(Allocator::new(Device::open(target)?)))
    })
}

/// Also frees the memory and streams that are left, so destroy the models and engines that use them first.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_device_destroy(device: *mut inlay_device) -> i32 {
    destroy(device)
}

/// The device's `CUcontext`, to name in other configs. NULL on the CPU, and on failure.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_device_context(device: *const inlay_device) -> *mut c_void {
    guard(null_mut(), || match &handles::share("device", device)?.device {
        Device::Cpu => Ok(null_mut()),
        Device::Cuda(context) => Ok(context.raw() as *mut c_void),
    })
}

/// `size` bytes (1 or more) of the device's memory, aligned to 256 and not cleared.
#[unsafe(no_mangle)]
pub extern "C" fn inlay_alloc(device: *mut inlay_device, size: usize) -> *mut c_void {
    guard(null_mut(), || Ok(handles::share("device", device)?.allocate(size)? as *mut c_void))
}

/// Frees memory from `inlay_alloc`. NULL is fine; any other pointer that this device does not hold is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_free(device: *mut inlay_device, memory: *mut c_void) -> i32 {
    // SAFETY: the calling rules: nothing uses the memory any more.
    guard_status(|| unsafe { handles::share("device", device)?.free(memory.addr()) })
}

/// The body of both copies.
///
/// # Safety
/// Both pointers must lead to `size` bytes: the target's on the device if the copy goes there, and else the source's.
unsafe fn copy(
    device: *mut inlay_device,
    (target, source): (*mut c_void, *const c_void),
    size: usize,
    stream: Stream,
    to_device: bool,
) -> Result {
    let (device, size) = (&handles::share("device", device)?.device, byte_count("size", size as u64)?);
    let (target, source) = (buffer(named!(target), size, 1)?, buffer(named!(source), size, 1)?);
    check_disjoint(&[named!(source), named!(target)])?;
    let (name, on_device) = if to_device { named!(target) } else { named!(source) };
    device.check_copy(name, on_device, stream)?;
    // SAFETY: the caller's promise; the two buffers do not overlap.
    unsafe {
        match to_device {
            true => device.write(target, source.as_slice(), stream),
            false => device.read(source, target.as_mut_slice(), stream),
        }
    }
}

/// Copies `size` bytes from host to device memory, after the stream's earlier work. Waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_copy_to_device(
    device: *mut inlay_device,
    target: *mut c_void,
    source: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { copy(device, (target, source), size, stream.into(), true) })
}

/// Copies `size` bytes from device to host memory, after the stream's earlier work. Waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_copy_to_host(
    device: *mut inlay_device,
    target: *mut c_void,
    source: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { copy(device, (target, source), size, stream.into(), false) })
}

/// Sets `*stream` to a new `CUstream` that does not synchronise with the default stream, or to NULL on the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_stream_create(device: *mut inlay_device, stream: *mut *mut c_void) -> i32 {
    guard_status(|| {
        let allocator = handles::share("device", device)?;
        buffer::<usize>(named!(stream), 1, align_of::<usize>())?;
        let Stream(raw) = allocator.create_stream()?;
        // SAFETY: the calling rules; the pointer was checked for NULL and alignment.
        unsafe { stream.write(raw as *mut c_void) };
        Ok(())
    })
}

/// Waits until the stream's work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_stream_wait(device: *mut inlay_device, stream: *mut c_void) -> i32 {
    guard_status(|| handles::share("device", device)?.device.wait(stream.into()))
}

/// Destroys a stream from `inlay_stream_create`. NULL is fine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn inlay_stream_destroy(device: *mut inlay_device, stream: *mut c_void) -> i32 {
    // SAFETY: the calling rules: nothing uses the stream any more.
    guard_status(|| unsafe { handles::share("device", device)?.destroy_stream(stream.into()) })
}
