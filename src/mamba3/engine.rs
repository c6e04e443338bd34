//! Inference with a loaded model.

use super::forward::{Activations, Inputs, Pass, States};
use super::ops::{Method, Op};
use super::runner::Runner;
use super::{Model, Setup, cuda};
use crate::cuda::Stream;
use crate::cuda::params::Ptr;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses, check_disjoint};
use crate::ops::sample::Sampling;
use crate::ops::sequences::copy_slots::SlotCopy;
use crate::program::Placement;
use std::sync::Arc;

pub struct EngineSettings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub setup: Setup,
    pub padding: i32,
}

/// Either buffer may be null.
pub struct Outputs {
    pub hidden: Ptr<f32>,
    pub logits: Ptr<f32>,
    pub last_only: bool,
}

impl EngineSettings {
    fn carve(&self, arena: &mut Arena) -> (Activations, Option<cuda::Scratch>) {
        // Empty sequences have a last row too.
        let rows = Setup { max_tokens: self.setup.max_tokens.max(self.setup.max_sequences), ..self.setup };
        (Activations::carve(arena, &rows), self.setup.carve(arena))
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| self.carve(arena))
    }
}

pub struct Engine {
    runner: Runner,
    activations: Activations,
    pub padding: i32,
    /// Last, because it keeps the context alive.
    model: Arc<Model>,
}

impl Engine {
    /// `workspace` must be [`EngineSettings::workspace_size`] aligned bytes.
    pub fn new(settings: EngineSettings, workspace: Buffer<u8>) -> Result<Self> {
        let (device, weights, _) = settings.model.loaded()?;
        check_disjoint(&[("the model's weights", weights), ("workspace", workspace)])?;
        let (activations, scratch) = settings.carve(&mut Arena::at(workspace));
        let placement = Placement { target: device.target(), ..settings.placement };
        let runner = Runner::new(settings.setup, &placement, workspace, scratch)?;
        Ok(Self { runner, activations, padding: settings.padding, model: settings.model })
    }

    pub fn setup(&self) -> &Setup {
        &self.runner.setup
    }

    pub fn uses(&self) -> Result<Uses> {
        let mut uses = self.runner.uses();
        uses.read("the model's weights", self.model.loaded()?.1);
        Ok(uses)
    }

    /// # Safety
    /// As for [`Runner::run`]. For [`Method::Step`], every sequence must have one token.
    pub unsafe fn run(&self, uses: &Uses, call: (Inputs, States, Outputs), method: Method, stream: Stream) -> Result {
        let ((inputs, states, outputs), weights) = (call, self.model.loaded()?.2);
        let pass = Pass { setup: self.setup(), weights, activations: &self.activations, inputs, states };
        // SAFETY: the caller's promise.
        unsafe {
            self.runner.run(uses, &pass.forward(method, outputs.hidden, outputs.logits, outputs.last_only), stream)
        }
    }

    /// # Safety
    /// As for [`Runner::run`].
    pub unsafe fn copy_states(&self, uses: &Uses, copy: SlotCopy, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &[Op::CopyStates(copy)], stream) }
    }

    /// # Safety
    /// As for [`Runner::run`].
    pub unsafe fn sample(&self, uses: &Uses, sampling: Sampling, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &[Op::Sample(sampling)], stream) }
    }
}
