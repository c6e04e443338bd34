//! An engine: a layer's shape with capacities and a workspace. It holds no weights, so one serves a whole model.

use super::{Call, Layer, Scan, cpu, cuda};
use crate::cuda::{Gpu, Stream};
use crate::device::executor::Executor;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses};
use crate::ops::conv::ConvPool;
use crate::ops::sequences::copy_slots::{SlotCopy, SlotPart};
use crate::program::Placement;

pub struct Settings {
    pub placement: Placement,
    pub layer: Layer,
}

pub struct Engine {
    pub layer: Layer,
    workspace: Buffer<u8>,
    executor: Executor<cuda::Plan>,
}

impl Settings {
    pub fn workspace_size(&self) -> usize {
        match self.placement.is_cpu() {
            true => Arena::measure(|arena| cpu::Workspace::carve(arena, &self.layer)),
            false => Arena::measure(|arena| cuda::Workspace::carve(arena, &self.layer)),
        }
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.placement.precompile(gpu, |kernels, gpu| cuda::Plan::new(kernels, gpu, &self.layer))
    }
}

impl Engine {
    /// # Safety
    /// `workspace` must be [`Settings::workspace_size`] aligned bytes of the device, free for each call.
    pub unsafe fn new(settings: Settings, workspace: Buffer<u8>) -> Result<Self> {
        let executor =
            settings.placement.start(workspace, |kernels, gpu| cuda::Plan::new(kernels, gpu, &settings.layer))?;
        Ok(Self { layer: settings.layer, workspace, executor })
    }

    pub fn uses(&self) -> Uses {
        Uses::with_workspace(self.workspace)
    }

    /// # Safety
    /// `uses` must hold all the call's buffers, which must have the sizes and alignments of the header within the
    /// capacities, and stay valid until the work is done. To `decode`, every sequence must have one token.
    pub unsafe fn run(&self, uses: &Uses, call: &Call, decode: bool, stream: Stream) -> Result {
        let (layer, arena) = (&self.layer, || Arena::at(self.workspace));
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        unsafe {
            let cpu = || cpu::Workspace::carve(&mut arena(), layer).run(layer, call);
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                plan.run(launcher, &cuda::Workspace::carve(&mut arena(), layer), call, decode)
            })
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn flush(&self, uses: &Uses, pool: &Scan, stream: Stream) -> Result {
        // Only with an interval does CUDA look at the slots, and the CPU, which leaves nothing pending, does the same.
        let report_bad_slots = || {
            if self.layer.formats.write_interval > 1 {
                // SAFETY: the caller's promise.
                unsafe { pool.slots.places() };
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.executor.run(uses, stream, report_bad_slots, |plan, launcher| plan.flush(launcher, pool)) }
    }

    /// Copies the source slots, with their pending records applied, or resets them.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn copy_slots(
        &self,
        uses: &Uses,
        pool: &Scan,
        conv: Option<ConvPool>,
        from_zeros: bool,
        stream: Stream,
    ) -> Result {
        let layer = &self.layer;
        let states = (pool.states, pool.state_stride, layer.width() * layer.state);
        let conv = conv.map(|conv| SlotPart::convolution(conv, layer.channels()));
        let copy = SlotCopy::of_layer(pool.slots, &layer.formats, states, conv);
        let copy = if from_zeros { copy.zeroed() } else { copy };
        // SAFETY: the caller's promise.
        unsafe {
            self.executor.run(
                uses,
                stream,
                || copy.compute(),
                |plan, launcher| {
                    if !from_zeros {
                        plan.flush(launcher, &pool.flush_before())?;
                    }
                    plan.copier.launch(launcher, &copy)
                },
            )
        }
    }
}
