//! FLUX.1's transformer: an opened checkpoint, and its weights once they are in the host's buffer.

mod modulations;
mod noise;
pub mod pipeline;
mod steps;
mod text;
pub mod vae;

pub use modulations::{Conditions, modulate};
pub use steps::Steps;
pub use text::{TextModel, TokenizerPlace};

use crate::cuda::Stream;
use crate::device::Target;
use crate::host::{Buffer, Location, Precision, Result};
use crate::models::flux;
use crate::models::flux::checkpoint::{Checkpoint, Lora, Quantised};
use crate::program::{Description, Program};
use crate::weights::Residence;
use std::sync::Arc;

/// Which of a FLUX checkpoint's weights a model holds.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parts {
    All = 0,
    /// What a step needs once it has its modulations.
    Blocks = 1,
    /// What makes the modulations, which is 27% of the weights.
    Modulations = 2,
}

pub struct Model {
    pub model: flux::Model,
    /// As the host named it.
    pub path: Location,
    pub residence: Arc<Residence>,
    pub weights_size: usize,
    pub changed_matrices: usize,
}

/// # Safety
/// `weights` must be as many aligned bytes of the model's device as the description has weights, and not in use.
unsafe fn load(description: &impl Description, model: &Residence, weights: Buffer<u8>, stream: Stream) -> Result {
    let program = Program::record(description, model.target, Some(weights))?;
    // SAFETY: the caller's promise, and each of a program's jobs fills weights of its own.
    unsafe { model.load(weights, 0, stream, |loader| program.load(loader)) }
}

fn choose_precision(asked: Precision, target: Target, checkpoint: &Checkpoint) -> Result<Precision> {
    match (target, asked) {
        (Target::Cpu, Precision::Default) => Ok(Precision::F32),
        (Target::Cuda(_), Precision::Default) => Ok(if checkpoint.is_fp8 { Precision::Fp8 } else { Precision::Bf16 }),
        (Target::Cuda(_), Precision::F32) => {
            Err(error!(Unsupported, "config.precision is F32, but on CUDA FLUX runs in BF16, F16 or FP8"))
        }
        _ => Ok(asked),
    }
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(
        path: &Location,
        loras: &[Lora],
        residence: Arc<Residence>,
        precision: Precision,
        parts: Parts,
    ) -> Result<Self> {
        let mut checkpoint = residence.loading.cancel.around(|| Checkpoint::open(path, loras))?;
        let precision = choose_precision(precision, residence.target, &checkpoint)?;
        checkpoint.quantised = match precision {
            Precision::Fp8 => Quantised::None,
            Precision::F32 => Quantised::Unchanged,
            _ => Quantised::All,
        };
        let changed_matrices = checkpoint.changed_matrices();
        let model = flux::Model {
            sizes: checkpoint.sizes,
            source: Arc::new(checkpoint),
            precision,
            has_blocks: parts != Parts::Modulations,
            has_modulations: parts != Parts::Blocks,
        };
        let weights_size = Program::record(&model.least_transformer(), residence.target, None)?.weights_size;
        Ok(Self { model, path: path.clone(), residence, weights_size, changed_matrices })
    }

    /// # Safety
    /// `weights` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        // SAFETY: the caller's promise, and `weights_size` is that of this description.
        unsafe { load(&self.model.least_transformer(), &self.residence, weights, stream) }
    }
}
