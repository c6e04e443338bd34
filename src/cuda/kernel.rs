//! Kernels loaded into a context, and their launch.

use super::{Context, Entered, Gpu, KernelSpec, Stream};
use crate::host::Result;
use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use std::cell::OnceCell;
use std::ffi::{CString, c_void};
use std::sync::Arc;

/// One kernel of a [`Kernels`] set.
#[derive(Clone, Copy)]
pub struct Kernel(usize);

/// An engine's kernels. A plan adds them without a GPU; `load` makes them ready to launch.
#[derive(Default)]
pub struct Kernels {
    specs: Vec<KernelSpec>,
    loaded: Vec<Function>,
    /// Code for an older architecture does not wait for the previous kernel, even on a GPU that could overlap them.
    may_start_early: bool,
}

struct Function {
    context: Arc<Context>,
    module: usize,
    function: usize,
}

impl Kernels {
    pub fn add(&mut self, spec: KernelSpec) -> Kernel {
        Kernel(self.specs.iter().position(|known| *known == spec).unwrap_or_else(|| {
            self.specs.push(spec);
            self.specs.len() - 1
        }))
    }

    pub fn specs(&self) -> Vec<&KernelSpec> {
        self.specs.iter().collect()
    }

    pub fn check_fit(&self, gpu: &Gpu) -> Result {
        let needed = self.specs.iter().map(|spec| spec.shared_bytes).max().unwrap_or(0);
        ensure!(
            needed <= gpu.shared_bytes,
            Unsupported,
            "the kernels need {needed} bytes of shared memory, but {} are allowed; raise max_shared_bytes, or use a \
             GPU or context that has more",
            gpu.shared_bytes
        );
        Ok(())
    }

    /// There is an image for each spec, compiled for `gpu`.
    pub(super) fn load(&mut self, context: &Arc<Context>, gpu: &Gpu, images: &[Vec<u8>]) -> Result {
        let functions = self.specs.iter().zip(images).map(|(spec, image)| Function::load(context, spec, image));
        self.loaded = functions.collect::<Result<_>>()?;
        self.may_start_early = gpu.capability >= 90;
        Ok(())
    }
}

impl Function {
    fn load(context: &Arc<Context>, spec: &KernelSpec, image: &[u8]) -> Result<Self> {
        let _entered = context.enter_relaxed()?;
        let name = CString::new(spec.name.as_str()).expect("kernel names hold no NUL");
        // SAFETY: the context is current, and the image is a whole cubin, or PTX with its NUL: fresh from NVRTC, or
        // checked against its seal.
        unsafe {
            let module = driver_get!(cuModuleLoadData(image.as_ptr().cast()))?;
            let mut loaded = Self { context: context.clone(), module: module as usize, function: 0 };
            let function = driver_get!(cuModuleGetFunction(module, name.as_ptr()))?;
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            driver!(cuFuncSetAttribute(function, attribute, spec.shared_bytes as i32))?;
            loaded.function = function as usize;
            Ok(loaded)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // Entering fails once the driver has shut down, and the module went with it.
        if let Ok(_entered) = self.context.enter_relaxed() {
            // SAFETY: the module is unloaded once, and the host keeps the engine until its queued work is done.
            let _ = unsafe { driver!(cuModuleUnload(self.module as sys::CUmodule)) };
        }
    }
}

/// Enqueues the kernels of one call.
///
/// In code for sm_90 or later, each but the first may start before the one ahead of it has ended, so all must call
/// `wait_for_previous_kernel` (kernels/common/prelude.cuh). The first waits in full for the host's earlier work.
pub struct Launcher<'a> {
    entered: Entered<'a>,
    kernels: &'a Kernels,
    stream: Stream,
    launched: usize,
    /// Whether the next kernel may start before the one ahead of it has ended.
    early: bool,
    allows_large_clusters: OnceCell<bool>,
}

impl<'a> Launcher<'a> {
    pub fn new(context: &'a Context, kernels: &'a Kernels, stream: Stream) -> Result<Self> {
        Ok(Self {
            entered: context.enter()?,
            kernels,
            stream,
            launched: 0,
            early: false,
            allows_large_clusters: OnceCell::new(),
        })
    }

    /// The context and stream, for work that is not one of the kernels.
    pub fn place(&self) -> (&Entered<'a>, Stream) {
        (&self.entered, self.stream)
    }

    /// Lets the first kernel start beside the host's last one, which hides a microsecond of a short call. That kernel
    /// must then rely on nothing that it reads before it waits.
    pub fn start_early(&mut self) {
        self.early = true;
    }

    /// Makes the next kernel start on an empty GPU, so that its blocks spread evenly. Started early, they would pile
    /// up on the first multiprocessors to come free, which halves the speed of a few long ones.
    pub fn spread_next(&mut self) {
        self.early = false;
    }

    /// Whether clusters may have more than two blocks.
    pub fn allows_large_clusters(&self) -> bool {
        *self.allows_large_clusters.get_or_init(|| self.entered.allows_large_clusters(self.stream))
    }

    pub fn multiprocessors(&self) -> usize {
        self.entered.context.gpu.multiprocessors
    }

    /// How many kernels it has enqueued.
    pub fn launched(&self) -> usize {
        self.launched
    }

    /// Whether the next kernel should take its work from the end. Turning round at every launch lets it begin with
    /// the rows that the previous kernel wrote last, which are still in L2.
    pub fn backwards(&self) -> i32 {
        self.launched as i32 % 2
    }

    /// # Safety
    /// `arguments` must point to the kernel's parameters, in order, and those must describe memory that it may use.
    pub unsafe fn launch(&mut self, kernel: Kernel, blocks: usize, arguments: &[*const c_void]) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(kernel, [blocks, 1], self.kernels.specs[kernel.0].threads, arguments) }
    }

    /// The same for a kernel that takes its shape from the launch, with at most the threads of its spec.
    pub unsafe fn launch_with(
        &mut self,
        kernel: Kernel,
        [blocks, blocks_y]: [usize; 2],
        threads: usize,
        arguments: &[*const c_void],
    ) -> Result {
        if blocks == 0 {
            return Ok(());
        }
        let spec = &self.kernels.specs[kernel.0];
        let grid = i32::try_from(blocks)
            .map_err(|_| error!(Unsupported, "{} would need {blocks} blocks; split the call", spec.name))?
            as u32;
        let function = self.kernels.loaded[kernel.0].function;
        // SAFETY: zero is a valid launch attribute, which the driver ignores; the rest is the caller's promise.
        unsafe {
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            if std::mem::replace(&mut self.early, true) && self.kernels.may_start_early {
                attributes[0].id = AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                attributes[0].value.programmaticStreamSerializationAllowed = 1;
            }
            if spec.cluster > 1 {
                attributes[1].id = AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                let size = &mut attributes[1].value.clusterDim;
                (size.x, size.y, size.z) = (spec.cluster as u32, 1, 1);
            }
            let config = sys::CUlaunchConfig {
                gridDimX: grid,
                gridDimY: blocks_y as u32,
                gridDimZ: 1,
                blockDimX: threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: spec.shared_bytes as u32,
                hStream: self.stream.raw(),
                attrs: attributes.as_mut_ptr(),
                numAttrs: attributes.len() as u32,
            };
            self.launched += 1;
            driver!(cuLaunchKernelEx(
                &config,
                function as sys::CUfunction,
                arguments.as_ptr() as _,
                std::ptr::null_mut()
            ))
            .map_err(|cause| {
                error!(Cuda, "cannot launch {}: {cause}; is the stream of the engine's context?", spec.name)
            })
        }
    }
}

/// The argument list of [`Launcher::launch`].
macro_rules! arguments {
    ($($params:expr),*) => {
        &[$(std::ptr::from_ref($params).cast()),*]
    };
}
