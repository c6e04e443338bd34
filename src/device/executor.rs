//! What runs an engine's calls: threads on the CPU, or kernels in a CUDA context.

use crate::cuda::{Compiler, Context, Gpu, Kernels, Launcher, Stream};
use crate::device::Target;
use crate::host::error::Result;
use crate::host::memory::{Buffer, Uses};
use crate::host::runtime::LogLevel;
use crate::host::threads::Threads;
use crate::program::Placement;
use std::sync::Arc;

/// A family's `Plan`, with its kernels ready to launch.
pub struct Program<Plan> {
    pub plan: Plan,
    pub context: Arc<Context>,
    kernels: Kernels,
}

pub enum Executor<Plan> {
    Cpu(Threads),
    Cuda(Program<Plan>),
}

impl Placement {
    /// Compiles into the cache every kernel that an engine would need on such a GPU.
    pub fn precompile<Plan>(&self, gpu: Gpu, plan: impl FnOnce(&mut Kernels, &Gpu) -> Plan) -> Result {
        ensure!(!self.is_cpu(), InvalidArgument, "the config is for the CPU, which has no kernels; choose CUDA");
        let (gpu, threads, mut kernels) = (gpu.within(self.limits)?, self.threads()?, Kernels::default());
        plan(&mut kernels, &gpu);
        Compiler { runtime: &self.runtime, pool: threads.pool()?, gpu }.fill_cache(&kernels.specs())
    }

    pub fn load<Plan>(
        &self,
        context: Arc<Context>,
        threads: &Threads,
        plan: impl FnOnce(&mut Kernels, &Gpu) -> Plan,
    ) -> Result<Program<Plan>> {
        let (gpu, mut kernels) = (context.gpu.within(self.limits)?, Kernels::default());
        let plan = plan(&mut kernels, &gpu);
        kernels.load(&context, &Compiler { runtime: &self.runtime, pool: threads.pool()?, gpu })?;
        self.runtime.log(LogLevel::Info, &format!("using the {} kernels for {}", gpu.path_name(), gpu.architecture()));
        Ok(Program { plan, context, kernels })
    }

    /// Opens the device. On CUDA, threads live only as long as kernels compile.
    pub fn start<Plan>(
        &self,
        workspace: Buffer<u8>,
        plan: impl FnOnce(&mut Kernels, &Gpu) -> Plan,
    ) -> Result<Executor<Plan>> {
        let threads = self.threads()?;
        let Target::Cuda(choice) = self.target else { return Ok(Executor::Cpu(threads)) };
        let context = Context::open(choice)?;
        context.enter()?.check_lasting(&[("workspace", workspace)])?;
        self.load(context.into(), &threads, plan).map(Executor::Cuda)
    }
}

impl<Plan> Program<Plan> {
    pub fn launcher(&self, stream: Stream) -> Result<Launcher<'_>> {
        Launcher::new(&self.context, &self.kernels, stream)
    }
}

impl<Plan> Executor<Plan> {
    /// Checks a call's buffers against the device and each other, then runs its statement for this device.
    pub fn run(
        &self,
        uses: &Uses,
        stream: Stream,
        cpu: impl FnOnce() + Send,
        cuda: impl FnOnce(&Plan, &mut Launcher) -> Result,
    ) -> Result {
        match self {
            Self::Cpu(threads) => {
                uses.check_apart()?;
                threads.pool().map(|pool| pool.install(cpu))
            }
            Self::Cuda(program) => {
                let mut launcher = program.launcher(stream)?;
                launcher.place().0.check_buffers(&uses.all(), stream)?;
                uses.check_apart()?;
                cuda(&program.plan, &mut launcher)
            }
        }
    }
}
