//! The mixer alone, on the host's own weights. It keeps nothing between calls, so one serves every layer of a model.

use super::backward::{MatrixGradients, MixerScratch, StateGradients};
use super::forward::{MixerBuffers, MixerParameters, States, product, project};
use super::ops::{Admit, Enter, Method, Mix, Op, Roster};
use super::parameters::Part;
use super::runner::Runner;
use super::{Setup, cuda};
use crate::cuda::Stream;
use crate::cuda::params::{Ptr, Real};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses};
use crate::ops::sequences::slots::Slots;
use crate::program::Placement;

pub struct MixerSettings {
    pub placement: Placement,
    pub setup: Setup,
    pub padding: i32,
}

struct Workspace {
    roster: Roster,
    /// A forward pass that keeps nothing, and a backward pass, take turns in the same memory.
    buffers: MixerBuffers,
    gradients: MixerScratch,
}

impl MixerSettings {
    fn carve(&self, arena: &mut Arena) -> (Workspace, Option<cuda::Scratch>) {
        let (setup, roster) = (&self.setup, Roster::carve(arena, &self.setup));
        let shared = arena.take(Arena::measure(|arena| MixerScratch::carve(arena, setup)));
        let buffers = MixerBuffers::carve(&mut Arena::at(shared), setup, false);
        (
            Workspace { roster, buffers, gradients: MixerScratch::carve(&mut Arena::at(shared), setup) },
            setup.carve(arena),
        )
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| self.carve(arena))
    }
}

/// What forward and backward both take.
pub struct MixerCall {
    pub slots: Slots,
    pub weights: MixerParameters,
    pub input: Ptr<Real>,
    pub states: States,
    /// Where forward keeps what backward needs.
    pub activations: Option<Buffer<u8>>,
}

pub struct MixerGradients {
    pub output: Ptr<Real>,
    /// May be null.
    pub input: Ptr<Real>,
    pub weights: MixerParameters,
    pub matrices: MatrixGradients,
    pub states: StateGradients,
}

pub struct Mixer {
    runner: Runner,
    workspace: Workspace,
    pub padding: i32,
}

impl Setup {
    /// Of the mixer alone.
    pub fn activations_size(&self, tokens: usize) -> usize {
        Arena::measure(|arena| self.kept(arena, tokens))
    }

    fn kept(&self, arena: &mut Arena, tokens: usize) -> MixerBuffers {
        MixerBuffers::carve(arena, &Self { max_tokens: tokens.max(1), ..*self }, true)
    }
}

impl Mixer {
    /// `workspace` must be [`MixerSettings::workspace_size`] aligned bytes.
    pub fn new(settings: MixerSettings, workspace: Buffer<u8>) -> Result<Self> {
        let (pieces, scratch) = settings.carve(&mut Arena::at(workspace));
        let runner = Runner::new(settings.setup, &settings.placement, workspace, scratch)?;
        Ok(Self { runner, workspace: pieces, padding: settings.padding })
    }

    pub fn setup(&self) -> &Setup {
        &self.runner.setup
    }

    pub fn uses(&self) -> Uses {
        self.runner.uses()
    }

    fn prepare(&self, call: &MixerCall) -> (Admit, Mix) {
        let (setup, slots, roster) = (self.setup(), call.slots, self.workspace.roster.of(&call.slots));
        let kept = call.activations.map(|buffer| setup.kept(&mut Arena::at(buffer), slots.tokens as usize));
        let mix = kept.unwrap_or(self.workspace.buffers).mix(
            roster,
            call.weights.small,
            call.states,
            setup.shape.layer_state(),
        );
        (Admit { slots, roster, ids: Ptr::default(), vocabulary: 0 }, mix)
    }

    /// # Safety
    /// As for [`Runner::run`]. For [`Method::Step`], every sequence must have one token.
    pub unsafe fn forward(
        &self,
        uses: &Uses,
        call: &MixerCall,
        (output, method): (Ptr<Real>, Method),
        stream: Stream,
    ) -> Result {
        let ((admit, mix), slots) = (self.prepare(call), call.slots);
        let multiply = |part, operands, out| {
            project(product(self.setup().linear(part), slots.tokens, operands, Ptr::default(), out))
        };
        let (features, table, bias, residual, inputs, kept_ids) = Default::default();
        let enter = Enter { admit, features, table, bias, residual, inputs, kept_ids, gated: mix.gated, admits: 0 };
        // The chunked scan clears such rows itself.
        let may_skip_rows = ![slots.offsets, slots.sources, slots.destinations].iter().all(|given| given.is_null());
        let ops = [
            Some(Op::Admit(admit)),
            (may_skip_rows && method != Method::Chunked).then_some(Op::Enter(enter)),
            Some(multiply(Part::In, [call.input, call.weights.in_proj], mix.projected)),
            Some(Op::Mix(mix, method)),
            Some(multiply(Part::Out, [mix.gated, call.weights.out_proj], output)),
        ];
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &Vec::from_iter(ops.into_iter().flatten()), stream) }
    }

    /// # Safety
    /// As for [`Runner::run`]. The call must have activations.
    pub unsafe fn backward(&self, uses: &Uses, call: &MixerCall, gradients: &MixerGradients, stream: Stream) -> Result {
        let ((admit, mix), rows) = (self.prepare(call), [call.input, gradients.output, gradients.input]);
        let rest = self.workspace.gradients.backward(
            self.setup(),
            (mix, gradients.states),
            [call.weights, gradients.weights],
            rows,
            gradients.matrices,
        );
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &Vec::from_iter([Op::Admit(admit)].into_iter().chain(rest)), stream) }
    }
}
