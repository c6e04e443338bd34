//! What is known about a GPU, and what of it a kernel plan may use.

use super::driver;
use crate::host::Result;
use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use std::ffi::CStr;

/// The shared memory that the portable kernels stay within: what CUDA-in-graphics leaves on a consumer card.
pub const PORTABLE_SHARED_BYTES: usize = 83 << 10;
/// Those of an H100. Which kernels a plan has cannot depend on the GPU's own, since a cache may be filled without one.
pub const PLANNED_MULTIPROCESSORS: usize = 132;

/// Each compute capability, with the shared memory that it allows a block.
const SHARED_KIB: [(u32, usize); 10] =
    [(80, 163), (86, 99), (87, 163), (89, 99), (90, 227), (100, 227), (103, 227), (110, 227), (120, 99), (121, 99)];

/// What kernel choice depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu {
    /// Such as 90 for an H100.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most that one block may have.
    pub shared_bytes: usize,
}

/// The host's restrictions on kernel choice.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub portable: bool,
    pub shared_bytes: usize,
}

impl Gpu {
    /// One GPU of each compute capability, from the oldest, to plan for those that are absent.
    pub(super) fn known() -> impl DoubleEndedIterator<Item = Self> {
        let gpu = |(capability, kib): (u32, usize)| Self { capability, multiprocessors: 1, shared_bytes: kib << 10 };
        SHARED_KIB.into_iter().map(gpu)
    }

    pub fn of_capability(capability: i32) -> Result<Self> {
        Self::known().find(|gpu| gpu.capability as i32 == capability).ok_or_else(|| {
            error!(
                InvalidArgument,
                "compute_capability is {capability}; use 80, 86, 87, 89, 90, 100, 103, 110, 120 or 121"
            )
        })
    }

    pub(super) fn query(device: CUdevice) -> Result<Self> {
        // SAFETY: the driver is loaded, since it gave out `device`.
        let get = |attribute| unsafe { driver_get!(cuDeviceGetAttribute(attribute, device)) };
        Ok(Self {
            capability: (10 * get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        })
    }

    /// The GPU as an engine under `limits` sees it.
    pub fn within(self, limits: Limits) -> Result<Self> {
        ensure!(
            self.capability >= 80,
            Unsupported,
            "the GPU has compute capability {}.{}; use one of 8.0 or later, or the CPU device",
            self.capability / 10,
            self.capability % 10
        );
        let gpu = Self { shared_bytes: self.shared_bytes.min(limits.shared_bytes), ..self };
        Ok(if limits.portable { gpu.portable() } else { gpu })
    }

    /// With the shared memory that every GPU and context has.
    pub fn portable(self) -> Self {
        Self { shared_bytes: self.shared_bytes.min(PORTABLE_SHARED_BYTES), ..self }
    }

    /// Whether the wgmma kernels apply. They are sized for the whole of Hopper's shared memory.
    pub fn has_hopper_path(&self) -> bool {
        self.capability == 90 && self.shared_bytes >= 227 << 10
    }

    pub fn path_name(&self) -> &'static str {
        if self.has_hopper_path() { "Hopper" } else { "portable" }
    }

    pub fn has_fp8(&self) -> bool {
        self.capability >= 89
    }

    /// NVRTC's name for the architecture.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability, if self.capability == 90 { "a" } else { "" })
    }
}

/// What a host may want to show or choose by.
pub struct GpuFacts {
    pub name: String,
    pub memory_bytes: usize,
    pub driver_version: i32,
    pub gpu: Gpu,
}

impl GpuFacts {
    pub fn query(index: i32) -> Result<Self> {
        let device = device_at(index)?;
        let mut name = [0u8; 256];
        // SAFETY: the driver is loaded, and writes at most the given length into `name`.
        let memory_bytes = unsafe {
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            driver_get!(cuDeviceTotalMem_v2(device))?
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, memory_bytes, driver_version: driver::load()?, gpu: Gpu::query(device)? })
    }
}

pub fn gpu_count() -> Result<i32> {
    driver::load()?;
    // SAFETY: the driver is loaded.
    unsafe { driver_get!(cuDeviceGetCount()) }
}

pub(super) fn device_at(index: i32) -> Result<CUdevice> {
    let count = gpu_count()?;
    ensure!(
        (0..count).contains(&index),
        InvalidArgument,
        "device_index is {index}, but the driver shows {count} GPUs, numbered from 0"
    );
    // SAFETY: the driver is loaded.
    unsafe { driver_get!(cuDeviceGet(index)) }
}
