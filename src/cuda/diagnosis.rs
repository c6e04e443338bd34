//! What this machine has of all that the CUDA device needs, and what to do about the rest.

use super::code_target::CodeTarget;
use super::nvrtc::{Needs, Nvrtc};
use super::{Gpu, GpuFacts, Limits, blas, cache, driver, gpu_count};
use crate::host::{Result, Runtime};
use std::collections::BTreeSet;

/// The bits that `inlay_diagnose` returns. The CPU device needs none of these.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Missing {
    /// An NVIDIA driver of version 525 or later.
    Driver = 1,
    /// A GPU of compute capability 8.0 or later.
    Gpu = 2,
    /// An NVRTC for the driver and every such GPU. Only kernels that are neither shipped nor cached need it.
    Nvrtc = 4,
    /// cuBLASLt. Only Mamba-3's training needs it.
    Cublaslt = 8,
    /// A kernel cache that can be written. Without one, every create compiles what is not in the cache.
    Cache = 16,
}

#[derive(Default)]
pub struct Diagnosis {
    pub missing: u32,
    /// One line for each finding.
    pub report: String,
}

impl Diagnosis {
    pub fn of(runtime: &Runtime) -> Self {
        let mut diagnosis = Self::default();
        let driver = driver::load();
        // Without a driver, the libraries still serve to fill a cache for other machines.
        let newest_major = driver.as_ref().map_or(i32::MAX, |version| version / 1000);
        let has_driver = driver.is_ok();
        let runs = |version| format!("runs CUDA {}.{}", version / 1000, version % 1000 / 10);
        diagnosis.note("Driver", Missing::Driver, driver.map(runs));
        let mut capabilities = if has_driver { diagnosis.note_gpus() } else { BTreeSet::new() };
        if capabilities.is_empty() {
            diagnosis.missing |= Missing::Gpu as u32;
            capabilities.insert(80);
        }
        for capability in capabilities {
            let place = describe_nvrtc(runtime, newest_major, capability);
            diagnosis.note(&format!("NVRTC for sm_{capability}"), Missing::Nvrtc, place);
        }
        diagnosis.note("cuBLASLt, for training Mamba-3", Missing::Cublaslt, blas::find(runtime, newest_major));
        diagnosis.note("Kernel cache", Missing::Cache, describe_cache(runtime));
        diagnosis
    }

    fn note(&mut self, title: &str, kind: Missing, finding: Result<String>) {
        self.missing |= finding.as_ref().map_or(kind as u32, |_| 0);
        self.line(title, finding);
    }

    fn line(&mut self, title: &str, finding: Result<String>) {
        self.report += &format!("{title}: {}\n", finding.unwrap_or_else(|cause| format!("PROBLEM: {cause}")));
    }

    /// Returns the compute capabilities of the usable ones. An old GPU beside a usable one is no lack.
    fn note_gpus(&mut self) -> BTreeSet<u32> {
        let (count, mut capabilities) = (gpu_count().unwrap_or(0), BTreeSet::new());
        if count == 0 {
            self.line("GPU", Err(error!(Unavailable, "the driver shows none; check CUDA_VISIBLE_DEVICES")));
        }
        for index in 0..count {
            let finding = GpuFacts::query(index).and_then(|GpuFacts { name, memory_bytes, gpu, .. }| {
                let gpu = gpu.within(Limits { portable: false, shared_bytes: usize::MAX });
                let gpu = gpu.map_err(|cause| error!(Unsupported, "{name}: {cause}"))?;
                capabilities.insert(gpu.capability);
                let gib = memory_bytes as f64 / f64::from(1 << 30);
                Ok(format!("{name}, {gib:.1} GiB, sm_{}, with the {} kernels", gpu.capability, gpu.path_name()))
            });
            self.line(&format!("GPU {index}"), finding);
        }
        capabilities
    }
}

/// One that is too old for the GPU will do if it knows an architecture that the GPU runs.
fn describe_nvrtc(runtime: &Runtime, newest_major: i32, capability: u32) -> Result<String> {
    let gpu = Gpu { capability, multiprocessors: 1, shared_bytes: 0 };
    let find = |for_gpu: Gpu| {
        let needs = Needs { capability: for_gpu.capability, fp8_mma: gpu.has_fp8() };
        Nvrtc::find(runtime, newest_major, needs).map(|(_, place)| place)
    };
    find(gpu).or_else(|cause| {
        let describe = |target: CodeTarget| Some(format!("{}, which compiles for {target}", find(target.gpu).ok()?));
        gpu.code_targets().into_iter().find_map(describe).ok_or(cause)
    })
}

fn describe_cache(runtime: &Runtime) -> Result<String> {
    const REMEDY: &str = "name a folder in the runtime's cache_dir or in INLAY_CACHE_DIR";
    let folder = runtime.cache_dir.as_ref().ok_or_else(|| error!(Unavailable, "there is none; {REMEDY}"))?;
    let state = format!("{} holds {} kernels", folder.display(), cache::count_entries(folder));
    match cache::new_file(folder) {
        Ok(_) => Ok(state),
        Err(cause) => Err(error!(BadFile, "{state}, but cannot be written ({cause}); to keep new ones, {REMEDY}")),
    }
}
