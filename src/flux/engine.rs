//! An engine: a shape with capacities and a workspace. It holds no weights, so one serves every block of a model.

use super::{Finish, Input, Linear, Prepared, Quantised, Shape, Types, cpu, cuda};
use crate::cuda::params::Half;
use crate::cuda::{Gpu, Launcher, Stream};
use crate::device::executor::Executor;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses};
use crate::program::Placement;

pub struct Settings {
    pub placement: Placement,
    pub shape: Shape,
    pub types: Types,
    /// Over the whole batch.
    pub max_tokens: usize,
    pub max_batch: usize,
    /// Multiplies FP8 values as a GPU without FP8 does.
    pub widen_fp8: bool,
    /// Only CUDA has such an attention.
    pub attention_8bit: bool,
}

pub struct Engine {
    pub settings: Settings,
    workspace: Buffer<u8>,
    executor: Executor<cuda::Plan>,
}

impl Settings {
    pub fn workspace_size(&self) -> usize {
        match self.placement.is_cpu() {
            true => Arena::measure(|arena| cpu::Workspace::carve(arena, self)),
            false => Arena::measure(|arena| cuda::Workspace::carve(arena, self)),
        }
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.placement.precompile(gpu, |kernels, gpu| cuda::Plan::new(kernels, gpu, self))
    }
}

/// For each compute call, `uses` must hold all its buffers, which must have the sizes that their comments give within
/// the engine's capacities, be aligned to 16, and stay valid until the work is done.
impl Engine {
    /// # Safety
    /// `workspace` must be [`Settings::workspace_size`] aligned bytes of the device, free for each call.
    pub unsafe fn new(settings: Settings, workspace: Buffer<u8>) -> Result<Self> {
        let executor = settings.placement.start(workspace, |kernels, gpu| cuda::Plan::new(kernels, gpu, &settings))?;
        Ok(Self { settings, workspace, executor })
    }

    pub fn uses(&self) -> Uses {
        Uses::with_workspace(self.workspace)
    }

    /// With `quantised`, the products whose weights are 16-bit run in FP8, on copies that are made there first.
    pub unsafe fn forward(
        &self,
        uses: &Uses,
        (input, linear2): (&Input, &Linear),
        quantised: Option<[Quantised; 2]>,
        out: Buffer<Half>,
        stream: Stream,
    ) -> Result {
        let given = [input.linear1, *linear2];
        let copies = [0, 1].map(|index| quantised.filter(|_| given[index].scales.is_none()).map(|both| both[index]));
        let [linear1, linear2] =
            [0, 1].map(|index| copies[index].map_or(given[index], |copy| copy.in_place_of(&given[index])));
        let input = &Input { linear1, ..*input };
        let mut to_quantise = (0..2).filter_map(|index| Some((index, &given[index], copies[index]?)));
        let (settings, on_cpu) = (&self.settings, to_quantise.clone());
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        unsafe {
            let cpu = || {
                on_cpu.for_each(|(_, linear, copy)| cpu::quantise(settings, linear, copy));
                cpu::Workspace::carve(&mut Arena::at(self.workspace), settings).forward(settings, input, &linear2, out)
            };
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                let mut pass = self.pass(plan, launcher);
                to_quantise.try_for_each(|(index, linear, copy)| pass.quantise(index, linear, copy))?;
                pass.forward(input, &linear2, out)
            })
        }
    }

    pub unsafe fn prepare(&self, uses: &Uses, input: &Input, prepared: &Prepared, stream: Stream) -> Result {
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        self.executor.run(uses, stream, only_on_cuda, |plan, launcher| unsafe {
            self.pass(plan, launcher).prepare(input, prepared)
        })
    }

    pub unsafe fn finish(&self, uses: &Uses, call: &Finish, stream: Stream) -> Result {
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        self.executor
            .run(uses, stream, only_on_cuda, |plan, launcher| unsafe { self.pass(plan, launcher).finish(call) })
    }

    fn pass<'a, 'b>(&self, plan: &'a cuda::Plan, launcher: &'a mut Launcher<'b>) -> cuda::Pass<'a, 'b> {
        let workspace = cuda::Workspace::carve(&mut Arena::at(self.workspace), &self.settings);
        cuda::Pass { plan, launcher, workspace, shape: self.settings.shape }
    }
}

fn only_on_cuda() {
    unreachable!("only ssb_create's engines, which are on CUDA, run half a block")
}
