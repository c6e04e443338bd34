//! Carries out lists of operations on an engine's device.

use super::ops::Op;
use super::parameters::Part;
use super::{Shape, cpu, cuda};
use crate::cuda::{Gpu, Stream};
use crate::device::executor::Executor;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses};
use crate::host::precision::Precision;
use crate::host::room::Room;
use crate::ops::linear::product::Linear;
use crate::program::Placement;

/// What an engine, a trainer or a mixer is for. It decides their buffers and kernels.
#[derive(Clone, Copy)]
pub struct Setup {
    pub shape: Shape,
    pub precision: Precision,
    pub on_cpu: bool,
    pub max_tokens: usize,
    pub max_sequences: usize,
    /// False for the mixer alone.
    pub whole_model: bool,
    /// Whether sequences may have several tokens.
    pub windows: bool,
    pub trains: bool,
}

impl Setup {
    /// The mixer alone has no residual to end in, and the host's weights have no padding.
    pub(super) fn linear(&self, part: Part) -> Linear {
        let linear = self.shape.linear(part);
        match part {
            _ if self.whole_model => linear,
            Part::In => Linear { outputs: self.shape.columns().end, ..linear },
            _ => Linear { wide: false, ..linear },
        }
    }

    /// Whether a step of this many sequences is one operation.
    pub(super) fn fuses_step(&self, sequences: usize) -> bool {
        !self.on_cpu && cuda::fuses_step(self, sequences)
    }

    /// What the device needs for itself. `None` on the CPU.
    pub(super) fn carve(&self, arena: &mut Arena) -> Option<cuda::Scratch> {
        (!self.on_cpu).then(|| cuda::Scratch::carve(arena, self))
    }

    pub fn precompile(&self, placement: &Placement, gpu: Gpu) -> Result {
        placement.precompile(gpu, |kernels, gpu| cuda::Plan::new(kernels, gpu, self))
    }
}

pub struct Runner {
    pub setup: Setup,
    workspace: Buffer<u8>,
    scratch: Option<cuda::Scratch>,
    executor: Executor<cuda::Plan>,
}

impl Runner {
    /// `scratch` comes from [`Setup::carve`], on `workspace`.
    pub fn new(
        setup: Setup,
        placement: &Placement,
        workspace: Buffer<u8>,
        scratch: Option<cuda::Scratch>,
    ) -> Result<Self> {
        let mut executor = placement.start(workspace, |kernels, gpu| cuda::Plan::new(kernels, gpu, &setup))?;
        if let (Executor::Cuda(program), Some(scratch)) = (&mut executor, &scratch) {
            program.plan.choose_products(&program.context, &placement.runtime, scratch)?;
        }
        Ok(Self { setup, workspace, scratch, executor })
    }

    pub fn uses(&self) -> Uses {
        Uses::with_workspace(self.workspace)
    }

    /// # Safety
    /// `uses` must hold every buffer of the operations, which must have their stated sizes, be within the capacities,
    /// and stay valid until the work is done.
    pub unsafe fn run(&self, uses: &Uses, ops: &[Op], stream: Stream) -> Result {
        let _room = match &self.executor {
            Executor::Cpu(threads) => {
                let threads = threads.pool()?.current_num_threads();
                let most = ops.iter().map(|op| cpu::heap_bytes(&self.setup.shape, op, threads)).max();
                Some(Room::reserve("the call", most.unwrap_or(0))?)
            }
            Executor::Cuda(_) => None,
        };
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        unsafe {
            let cpu = || ops.iter().for_each(|op| cpu::run(&self.setup.shape, op));
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                plan.run(launcher, self.scratch.as_ref().expect("CUDA has its scratch"), ops)
            })
        }
    }
}
