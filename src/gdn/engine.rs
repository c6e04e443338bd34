//! An engine: a layer's shape with capacities and a workspace. It holds no weights, so one serves a whole model.

use super::layer::INVERSE_L2_EPSILON;
use super::{CommitParams, ConvolveParams, Layer, Rule, StepParams, cpu, cuda};
use crate::cuda::params::Ptr;
use crate::cuda::{Gpu, Stream};
use crate::device::executor::Executor;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses};
use crate::ops::sequences::copy_slots::{SlotCopy, SlotPart};
use crate::ops::sequences::slots::View;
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
    /// The CPU keeps a call's q, k and v there. On CUDA, only prefill needs any.
    pub fn workspace_size(&self) -> usize {
        match self.placement.is_cpu() {
            true => Arena::measure(|arena| arena.take::<f32>(self.layer.formats.max_tokens * self.layer.channels())),
            false => Arena::measure(|arena| cuda::Workspace::carve(arena, &self.layer)),
        }
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.placement.precompile(gpu, |kernels, gpu| cuda::Plan::new(kernels, gpu, &self.layer))
    }
}

/// For each compute call, `uses` must hold all its buffers, which must have the sizes and alignments of the header
/// within the engine's capacities, and stay valid until the work is done.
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

    /// Verify, or decode.
    pub unsafe fn window(&self, uses: &Uses, call: &StepParams, stream: Stream) -> Result {
        let (convolve, step) = self.stages(call);
        // SAFETY: the caller's promise, and `run` has checked that the buffers are apart.
        unsafe {
            let cpu = || {
                cpu::convolve(&self.layer, &convolve);
                cpu::step(&self.layer, &step, cpu::Form::Window);
            };
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                launcher.start_early();
                plan.window(launcher, call, &convolve)
            })
        }
    }

    /// The first half of [`Self::window`], into the host's buffer.
    pub unsafe fn convolve(&self, uses: &Uses, params: &ConvolveParams, stream: Stream) -> Result {
        // SAFETY: as in `window`.
        unsafe {
            self.executor.run(
                uses,
                stream,
                || cpu::convolve(&self.layer, params),
                |plan, launcher| plan.convolve(launcher, params),
            )
        }
    }

    /// The second half, from the host's buffers, or a flush.
    pub unsafe fn step(&self, uses: &Uses, params: &StepParams, stream: Stream) -> Result {
        // SAFETY: as in `window`.
        unsafe {
            self.executor.run(
                uses,
                stream,
                || cpu::step(&self.layer, params, cpu::Form::Window),
                |plan, launcher| plan.step(launcher, params),
            )
        }
    }

    pub unsafe fn commit(&self, uses: &Uses, commit: &CommitParams, defer: bool, stream: Stream) -> Result {
        let CommitParams { slots, states, state_stride, records, .. } = *commit;
        let flush = StepParams { slots, states, state_stride, records, flush: 1, ..StepParams::default() };
        let flush = (commit.replay != 0 && !defer).then_some(&flush);
        // SAFETY: as in `window`.
        unsafe {
            let cpu = || {
                cpu::commit(&self.layer, commit);
                flush.inspect(|flush| cpu::step(&self.layer, flush, cpu::Form::Window));
            };
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                launcher.start_early();
                plan.commit(launcher, commit)?;
                flush.map_or(Ok(()), |flush| plan.step(launcher, flush))
            })
        }
    }

    /// Copies the source slots of `call`, with their pending records applied, or resets them. Either way, the slots that
    /// it writes are left without records.
    pub unsafe fn copy_slots(&self, uses: &Uses, call: &StepParams, from_zeros: bool, stream: Stream) -> Result {
        let layer = &self.layer;
        let states = (call.states, call.state_stride, layer.state_values());
        let conv = SlotPart::convolution(call.conv.pool, layer.channels());
        let mut copy = SlotCopy::of_layer(call.slots, &layer.formats, states, Some(conv));
        if !call.records.is_null() {
            let head_bytes = layer.head_record_floats() * size_of::<f32>();
            copy.parts[2] = SlotPart::words(call.records, layer.records_bytes(), layer.heads, head_bytes).zeroed();
        }
        let copy = if from_zeros { copy.zeroed() } else { copy };
        let flush = (!from_zeros && !call.records.is_null()).then(|| call.flush_before());
        // SAFETY: as in `window`.
        unsafe {
            let cpu = || {
                flush.inspect(|flush| cpu::step(layer, flush, cpu::Form::Window));
                copy.compute();
            };
            self.executor.run(uses, stream, cpu, |plan, launcher| {
                flush.map_or(Ok(()), |flush| plan.step(launcher, &flush))?;
                plan.copier.launch(launcher, &copy)
            })
        }
    }

    pub unsafe fn prefill(&self, uses: &Uses, call: &StepParams, stream: Stream) -> Result {
        self.check_chunked()?;
        let (convolve, step) = self.stages(call);
        // SAFETY: as in `window`.
        unsafe {
            let cpu = || {
                cpu::convolve(&self.layer, &convolve);
                cpu::step(&self.layer, &step, cpu::Form::Prefill);
            };
            self.executor
                .run(uses, stream, cpu, |plan, launcher| plan.prefill(launcher, &self.prefill_workspace(), call))
        }
    }

    pub unsafe fn rule(&self, uses: &Uses, rule: &Rule, stream: Stream) -> Result {
        self.check_chunked()?;
        let Rule { slots, states, state_stride, qkv, gates, out, normalise } = *rule;
        let step = StepParams { slots, states, state_stride, qkv, gates, out, advance: 1, ..StepParams::default() };
        // SAFETY: as in `window`.
        unsafe {
            let cpu = || cpu::step(&self.layer, &step, cpu::Form::Rule { normalise });
            self.executor.run(uses, stream, cpu, |plan, launcher| plan.rule(launcher, &self.prefill_workspace(), rule))
        }
    }

    fn check_chunked(&self) -> Result {
        ensure!(
            !self.layer.clamp_norm,
            Unsupported,
            "config.clamp_norm is set, but the clamp has no chunked form; prefill with an engine that lacks it"
        );
        Ok(())
    }

    fn prefill_workspace(&self) -> cuda::Workspace {
        cuda::Workspace::carve(&mut Arena::at(self.workspace), &self.layer)
    }

    /// A call as two stages, which on the CPU meet in the workspace.
    fn stages(&self, step: &StepParams) -> (ConvolveParams, StepParams) {
        let rows = View::packed(self.workspace, self.layer.channels());
        let convolve = ConvolveParams {
            slots: step.slots,
            conv: step.conv,
            out: rows,
            records: if step.advance == 0 { step.records } else { Ptr::default() },
            l2_epsilon: 1.0 / INVERSE_L2_EPSILON as f32,
            out_is_f32: 1,
            advance: step.advance,
            snapshots: step.snapshots,
        };
        (convolve, StepParams { qkv: self.layer.firsts().map(|first| rows.shifted(first, size_of::<f32>())), ..*step })
    }
}
