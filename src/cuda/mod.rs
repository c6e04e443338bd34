//! CUDA, loaded at run time: the driver, contexts, NVRTC with its cache, and launches. Knows no model.

#[macro_use]
mod driver;
#[macro_use]
mod libraries;
#[macro_use]
mod params;

pub mod blas;
mod cache;
mod code_target;
mod compiler;
mod context;
mod diagnosis;
mod gpu;
#[macro_use]
mod kernel;
mod nvrtc;
mod pinned;
mod spec;
mod supply;
mod tensor_map;
mod transfer;

pub use compiler::Compiler;
pub use context::{Context, ContextChoice, Entered, Stream};
pub use diagnosis::Diagnosis;
pub use gpu::{Gpu, GpuFacts, Limits, PLANNED_MULTIPROCESSORS, PORTABLE_SHARED_BYTES, gpu_count};
pub use kernel::{Kernel, Kernels, Launcher};
pub use params::{DeviceStruct, DeviceType, Half, Ptr, Real};
pub use pinned::Pinned;
pub use spec::KernelSpec;
pub use tensor_map::TensorMap;
