//! A trainer: the host's buffers, the order of its calls, and the optimiser's settings on the device.

use super::Model;
use super::optimiser::{Chosen, NoDecay, Optimiser, Setting};
use crate::cuda::{Gpu, Stream};
use crate::device::Device;
use crate::host::{Arena, Buffer, Fault, Files, Precision, Result, Uses, check_disjoint};
use crate::models::mamba3::training::{LEARNING_RATE, STATUS, Training, VERB, Verb};
use crate::models::mamba3::{Activations, Part, Setup};
use crate::ops::adamw::{AdamW, Progress, Tuning};
use crate::ops::sequences::Batch;
use crate::program::{Call, Engine, Placement, Settings, Value};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct TrainerSettings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub setup: Setup,
    pub chosen: Chosen,
    /// Gives one of [`MEMORY_NAMES`], by its number, if it has so many bytes. Only create needs them.
    pub memory: Box<dyn Fn(usize, usize) -> Result<Buffer<u8>>>,
}

/// The host's buffers: the parameters, the gradients and the activations.
type Memory = [Buffer<u8>; 3];
pub const MEMORY_NAMES: [&str; 3] = ["config.parameters", "config.gradients", "config.activations"];

/// What lasts from step to step.
pub(super) struct Kept {
    /// The weights in f32, and AdamW's two moments.
    pub flat: [Buffer<f32>; 3],
    /// The matrices, where they are 16-bit.
    pub copy: Option<Buffer<u8>>,
    pub progress: Buffer<Progress>,
    tuning: Buffer<Tuning>,
}

impl TrainerSettings {
    fn kept(&self, arena: &mut Arena) -> Kept {
        let (parameters, narrow) = (&self.model.parameters, self.setup.precision.bytes() == 2);
        Kept {
            flat: [(); 3].map(|()| arena.take(parameters.count)),
            copy: narrow.then(|| arena.take(2 * parameters.matrices)),
            progress: arena.take(1),
            tuning: arena.take(1),
        }
    }

    fn activations(&self, arena: &mut Arena) -> Activations {
        Activations::new(&self.setup, |bytes| arena.take(bytes).into())
    }

    fn program(&self, [parameters, gradients, activations]: Memory) -> Settings<Training> {
        let Kept { flat, copy, progress, tuning } = self.kept(&mut Arena::at(parameters));
        let (setup, parameters) = (self.setup, self.model.parameters.clone());
        let ([master, first, second], [_, vector_stride]) = (flat.map(Value::from), parameters.strides());
        let update = AdamW {
            progress: progress.into(),
            tuning: tuning.into(),
            master,
            gradients: gradients.cast().into(),
            first,
            second,
            copy: copy.map_or(Value::NONE, |copy| copy.cast().into()),
            rate: LEARNING_RATE,
            status: STATUS,
            squares: Value::NONE,
            count: parameters.count as i64,
            matrices: parameters.matrices as i64,
            layer_vectors: (vector_stride * setup.shape.layers) as i64,
            vector_stride: vector_stride as i64,
        };
        let activations = self.activations(&mut Arena::at(activations));
        Settings { description: Training { setup, parameters, update, activations }, placement: self.placement.clone() }
    }

    /// This and the kernels do not depend on where the buffers are.
    pub fn workspace_size(&self) -> Result<usize> {
        self.program([Buffer::new(0, 0); 3]).workspace_size()
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.program([Buffer::new(0, 0); 3]).precompile(gpu)
    }

    /// # Safety
    /// As for [`Settings::start`]. The other buffers must be aligned, on the device, and last as long as the trainer.
    pub unsafe fn start(mut self, workspace: impl FnOnce(usize) -> Result<Buffer<u8>>) -> Result<Trainer> {
        let buffer = |index| (self.memory)(index, self.memory_sizes()[index]);
        let (memory, device) = ([buffer(0)?, buffer(1)?, buffer(2)?], Device::open(self.placement.target)?);
        self.placement.target = device.target();
        let checked = |needed| {
            let (lasting, workspace) = (Vec::from_iter(MEMORY_NAMES.into_iter().zip(memory)), workspace(needed)?);
            check_disjoint(&[&lasting[..], &[("workspace", workspace)]].concat())?;
            device.check_lasting(&lasting).map(|()| workspace)
        };
        // SAFETY: the caller's promise.
        let engine = unsafe { self.program(memory).start(checked) }?;
        let (kept, chosen) = (self.kept(&mut Arena::at(memory[0])), self.chosen.into());
        let files = self.placement.runtime.files.clone();
        Ok(Trainer { engine, memory, phase: Mutex::default(), kept, chosen, files, model: self.model, device })
    }

    /// In the order of [`MEMORY_NAMES`].
    pub fn memory_sizes(&self) -> [usize; 3] {
        let gradients = self.model.parameters.count * size_of::<f32>();
        [Arena::measure(|arena| self.kept(arena)), gradients, Arena::measure(|arena| self.activations(arena))]
    }
}

/// What a backward pass takes over from the forward one.
#[derive(Clone, Copy)]
pub struct Forward {
    pub batch: Batch,
    pub initial_states: Option<Buffer<f32>>,
}

/// How far the host's calls have come.
#[derive(Default)]
pub(super) struct Phase {
    /// The settings in force. `None` until there are weights.
    optimiser: Option<Optimiser>,
    /// The last forward, until the weights change.
    forward: Option<Forward>,
    has_gradients: bool,
}

pub struct Trainer {
    engine: Engine<Training>,
    memory: Memory,
    phase: Mutex<Phase>,
    pub(super) kept: Kept,
    chosen: Mutex<Chosen>,
    pub(super) files: Files,
    pub(super) model: Arc<Model>,
    /// Last, because it keeps the context alive.
    pub(super) device: Device,
}

impl Trainer {
    pub fn setup(&self) -> &Setup {
        &self.engine.description.setup
    }

    pub fn uses(&self) -> Uses {
        let mut uses = self.engine.uses();
        MEMORY_NAMES.into_iter().zip(self.memory).for_each(|(name, buffer)| _ = uses.write(name, buffer));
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
        unsafe { self.engine.run(&Call::new(0, 0).with(VERB, &Verb::ClearGradients), &self.uses(), stream) }
    }

    /// # Safety
    /// As for [`Engine::run`], with the call of `forward`. Its initial states must stay valid until the last backward.
    pub unsafe fn forward(&self, forward: Forward, call: Call, uses: &Uses, stream: Stream) -> Result {
        let mut phase = self.ready()?;
        // SAFETY: the caller's promise.
        unsafe { self.engine.run(&call.with(VERB, &Verb::Forward), uses, stream) }?;
        phase.forward = Some(forward);
        Ok(())
    }

    /// The call that a backward would follow.
    pub fn last_forward(&self) -> Result<Forward> {
        self.ready()?.forward.ok_or_else(|| {
            error!(
                InvalidArgument,
                "there has been no forward since the weights last changed; call m3_trainer_forward first"
            )
        })
    }

    /// # Safety
    /// As for [`Engine::run`], with the batch and the initial states of the last forward.
    pub unsafe fn backward(&self, call: Call, accumulates: bool, uses: &Uses, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.engine.run(&call.with(VERB, &Verb::Backward { accumulates }), uses, stream) }?;
        self.phase().has_gradients = true;
        Ok(())
    }

    /// # Safety
    /// As for [`Engine::run`].
    pub unsafe fn update(&self, call: Call, uses: &Uses, stream: Stream) -> Result {
        let mut phase = self.ready()?;
        ensure!(phase.has_gradients, InvalidArgument, "there are no gradients yet; call m3_trainer_backward first");
        // SAFETY: the caller's promise.
        unsafe { self.engine.run(&call.with(VERB, &Verb::Update), uses, stream) }?;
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
