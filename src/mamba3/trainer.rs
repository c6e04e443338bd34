//! Training: forward, backward and AdamW, in buffers of the host's.

use super::backward::{Backward, Objective, Scratch, StateGradients};
use super::forward::{Activations, Inputs, Pass, States};
use super::ops::{Method, Op, Progress, Tuning, Update};
use super::optimiser::{Chosen, NoDecay, Optimiser, Setting};
use super::parameters::{Part, Weights};
use super::runner::Runner;
use super::{Model, Setup, cuda};
use crate::cuda::Stream;
use crate::cuda::params::{Ptr, Real};
use crate::device::Device;
use crate::host::error::{Fault, Result};
use crate::host::memory::{Arena, Buffer, Uses, check_disjoint};
use crate::host::precision::Precision;
use crate::program::Placement;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct TrainerSettings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub setup: Setup,
    pub chosen: Chosen,
}

/// The host's buffers.
#[derive(Clone, Copy)]
pub struct Memory {
    pub parameters: Buffer<u8>,
    pub gradients: Buffer<u8>,
    pub activations: Buffer<u8>,
    pub workspace: Buffer<u8>,
}

impl Memory {
    fn lasting(&self) -> [(&'static str, Buffer<u8>); 3] {
        [
            ("config.parameters", self.parameters),
            ("config.gradients", self.gradients),
            ("config.activations", self.activations),
        ]
    }
}

/// What lasts from step to step.
pub(super) struct Kept {
    /// The weights in f32, and AdamW's two moments.
    pub flat: [Buffer<f32>; 3],
    /// The matrices in 16 bits, or null.
    pub copy: Ptr<Real>,
    pub progress: Buffer<Progress>,
    tuning: Buffer<Tuning>,
}

impl TrainerSettings {
    fn carve_kept(&self, arena: &mut Arena) -> Kept {
        let (parameters, narrow) = (&self.model.parameters, self.setup.precision.bytes() == 2);
        Kept {
            flat: [(); 3].map(|()| arena.take(parameters.count)),
            copy: narrow.then(|| arena.take(2 * parameters.matrices)).into(),
            progress: arena.take(1),
            tuning: arena.take(1),
        }
    }

    fn carve_workspace(&self, arena: &mut Arena) -> (Scratch, Option<cuda::Scratch>) {
        (Scratch::carve(arena, &self.setup), self.setup.carve(arena))
    }

    pub fn parameters_size(&self) -> usize {
        Arena::measure(|arena| self.carve_kept(arena))
    }

    pub fn gradients_size(&self) -> usize {
        self.model.parameters.count * size_of::<f32>()
    }

    pub fn activations_size(&self) -> usize {
        Arena::measure(|arena| Activations::carve(arena, &self.setup))
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| self.carve_workspace(arena))
    }
}

/// How far the host's calls have come.
#[derive(Default)]
pub(super) struct Phase {
    /// The settings in force. `None` until there are weights.
    optimiser: Option<Optimiser>,
    /// The last forward, until the weights change.
    forward: Option<(Inputs, States)>,
    has_gradients: bool,
}

pub struct Trainer {
    runner: Runner,
    memory: Memory,
    activations: Activations,
    scratch: Scratch,
    phase: Mutex<Phase>,
    pub(super) kept: Kept,
    chosen: Mutex<Chosen>,
    pub(super) model: Arc<Model>,
    /// Last, because it keeps the context alive.
    pub(super) device: Device,
}

impl Trainer {
    /// Each buffer must be aligned, and have the size that the settings give.
    pub fn new(settings: TrainerSettings, memory: Memory) -> Result<Self> {
        check_disjoint(&[&memory.lasting()[..], &[("workspace", memory.workspace)]].concat())?;
        let device = Device::open(settings.placement.target)?;
        device.check_lasting(&memory.lasting())?;
        let kept = settings.carve_kept(&mut Arena::at(memory.parameters));
        let activations = Activations::carve(&mut Arena::at(memory.activations), &settings.setup);
        let (scratch, of_device) = settings.carve_workspace(&mut Arena::at(memory.workspace));
        let TrainerSettings { model, placement, setup, chosen } = settings;
        let runner =
            Runner::new(setup, &Placement { target: device.target(), ..placement }, memory.workspace, of_device)?;
        Ok(Self {
            runner,
            memory,
            activations,
            scratch,
            phase: Mutex::default(),
            kept,
            chosen: chosen.into(),
            model,
            device,
        })
    }

    pub fn setup(&self) -> &Setup {
        &self.runner.setup
    }

    pub fn uses(&self) -> Uses {
        let mut uses = self.runner.uses();
        self.memory.lasting().into_iter().for_each(|(name, buffer)| _ = uses.write(name, buffer));
        uses
    }

    pub(super) fn phase(&self) -> MutexGuard<'_, Phase> {
        self.phase.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn chosen(&self) -> MutexGuard<'_, Chosen> {
        self.chosen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The settings in force.
    pub fn optimiser(&self) -> Result<Optimiser> {
        self.phase().optimiser.ok_or_else(|| {
            error!(InvalidArgument, "the trainer has no weights yet; call m3_trainer_initialize or m3_trainer_resume")
        })
    }

    fn ready(&self) -> Result<MutexGuard<'_, Phase>> {
        self.optimiser().map(|_| self.phase())
    }

    /// Puts settings in force, and waits. They live on the device, so that a graph follows them.
    pub(super) fn tune(&self, optimiser: Optimiser, stream: Stream) -> Result {
        let parameters = &self.model.parameters;
        let undecayed = match optimiser.no_decay {
            NoDecay::Nothing => 0,
            NoDecay::DtBiasAndD => parameters.offset(Part::Norm, 0).map_or(0, |next| next - parameters.matrices),
            NoDecay::AllVectors => parameters.strides()[1],
        };
        let tuning = Tuning {
            beta1: optimiser.beta1,
            beta2: optimiser.beta2,
            undecayed: undecayed as i32,
            rate: optimiser.learning_rate as f32,
            epsilon: optimiser.epsilon as f32,
            weight_decay: optimiser.weight_decay as f32,
            max_norm: optimiser.max_gradient_norm.map_or(f32::INFINITY, |norm| norm as f32),
            growth_interval: if self.scales_loss() { optimiser.growth_interval } else { 0 },
        };
        // SAFETY: the host keeps the buffer for as long as the trainer.
        unsafe { self.device.write(self.kept.tuning, &[tuning], stream) }?;
        self.phase().optimiser = Some(optimiser);
        Ok(())
    }

    /// As if the config had given it. Waits.
    pub fn set_learning_rate(&self, learning_rate: f64, stream: Stream) -> Result {
        let optimiser = Optimiser { learning_rate, ..self.optimiser()? }.checked("")?;
        self.device.check_can_wait(stream)?;
        self.tune(optimiser, stream)?;
        let mut chosen = self.chosen();
        chosen.optimiser.learning_rate = learning_rate;
        chosen.given |= Setting::LearningRate as u32;
        Ok(())
    }

    pub(super) fn scales_loss(&self) -> bool {
        self.setup().precision == Precision::F16
    }

    pub(super) fn clear_gradients(&self, stream: Stream) -> Result {
        // SAFETY: the host keeps the buffer for as long as the trainer.
        unsafe { self.runner.run(&self.uses(), &[Op::Clear(self.memory.gradients.cast())], stream) }
    }

    /// As the products take them.
    pub(super) fn weights(&self) -> Weights<'_> {
        let master = Weights::wide(&self.model.parameters, self.kept.flat[0].into());
        if self.kept.copy.is_null() { master } else { Weights { matrices: self.kept.copy, value_bytes: 2, ..master } }
    }

    fn pass(&self, (inputs, states): (Inputs, States)) -> Pass<'_> {
        Pass { setup: self.setup(), weights: self.weights(), activations: &self.activations, inputs, states }
    }

    /// `outputs` may be null.
    ///
    /// # Safety
    /// As for [`Runner::run`]. The initial states must stay valid until the last backward.
    pub unsafe fn forward(&self, uses: &Uses, call: (Inputs, States), outputs: Ptr<f32>, stream: Stream) -> Result {
        let (mut phase, none) = (self.ready()?, Ptr::default());
        let (hidden, logits) = if self.setup().shape.logits_size > 0 { (none, outputs) } else { (outputs, none) };
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &self.pass(call).forward(Method::Chunked, hidden, logits, false), stream) }?;
        phase.forward = Some(call);
        Ok(())
    }

    /// The call that a backward would follow.
    pub fn last_forward(&self) -> Result<(Inputs, States)> {
        self.ready()?.forward.ok_or_else(|| {
            error!(
                InvalidArgument,
                "there has been no forward since the weights last changed; call m3_trainer_forward first"
            )
        })
    }

    /// # Safety
    /// As for [`Runner::run`], with the sizes of the last forward.
    pub unsafe fn backward(
        &self,
        uses: &Uses,
        (objective, status): (Objective, Ptr<u32>),
        (states, features, accumulate): (StateGradients, Ptr<f32>, bool),
        stream: Stream,
    ) -> Result {
        let (mut pass, flat) = (self.pass(self.last_forward()?), self.memory.gradients.cast::<f32>());
        pass.inputs.slots.status = status;
        let (progress, gradients) = (self.kept.progress.into(), Weights::wide(&self.model.parameters, flat.into()));
        let backward = Backward { pass, scratch: &self.scratch, progress, gradients, objective, states, features };
        let clear = (!accumulate).then_some(Op::Clear(flat));
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &Vec::from_iter(clear.into_iter().chain(backward.ops())), stream) }?;
        self.phase().has_gradients = true;
        Ok(())
    }

    /// # Safety
    /// As for [`Runner::run`]. Either pointer may be null.
    pub unsafe fn update(&self, uses: &Uses, rate: Ptr<f32>, status: Ptr<u32>, stream: Stream) -> Result {
        let (mut phase, parameters) = (self.ready()?, &self.model.parameters);
        ensure!(phase.has_gradients, InvalidArgument, "there are no gradients yet; call m3_trainer_backward first");
        let ([master, first, second], [_, vector_stride]) = (self.kept.flat.map(Ptr::from), parameters.strides());
        let update = Update {
            progress: self.kept.progress.into(),
            tuning: self.kept.tuning.into(),
            master,
            gradients: self.memory.gradients.cast().into(),
            first,
            second,
            copy: self.kept.copy,
            rate,
            status,
            squares: Ptr::default(),
            count: parameters.count as i64,
            matrices: parameters.matrices as i64,
            layer_vectors: (vector_stride * self.setup().shape.layers) as i64,
            vector_stride: vector_stride as i64,
        };
        // SAFETY: the caller's promise.
        unsafe { self.runner.run(uses, &[Op::Update(update)], stream) }?;
        phase.forward = None;
        Ok(())
    }

    /// Waits for the stream.
    pub fn progress(&self, stream: Stream) -> Result<Progress> {
        let mut progress = [Progress::default()];
        self.optimiser().and_then(|_| self.device.check_can_wait(stream))?;
        // SAFETY: the host keeps the buffer for as long as the trainer, and it has been filled.
        unsafe { self.device.read(self.kept.progress, &mut progress, stream) }?;
        Ok(progress[0])
    }

    /// Turns the faults in `progress`, which is current, into an error, once.
    pub fn tell_faults(&self, progress: Progress, stream: Stream) -> Result {
        let Progress { faults, bad_row, bad_target, .. } = progress;
        if faults == 0 {
            return Ok(());
        }
        // SAFETY: the host keeps the buffer for as long as the trainer.
        unsafe { self.device.write(self.kept.progress, &[Progress { faults: 0, bad_row: -1, ..progress }], stream) }?;
        let shape = &self.setup().shape;
        let fault = if bad_row >= 0 {
            format!(
                "target {bad_target} in row {bad_row}; a target must be from 0 to {}, or ignore_index",
                shape.outputs() - 1
            )
        } else if faults & Fault::BadOffset as u32 != 0 {
            "offsets that fall or leave its tokens".into()
        } else {
            format!("a token id outside the vocabulary of {}", shape.vocabulary_size)
        };
        Err(error!(InvalidArgument, "a batch had {fault}. No update was made from it"))
    }
}
