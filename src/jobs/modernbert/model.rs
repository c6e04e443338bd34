//! An opened checkpoint, and its weights once they are in the host's buffer.

use crate::checkpoint::Tokenizer;
use crate::cuda::Stream;
use crate::device::{Device, Target};
use crate::host::{Buffer, Location, Precision, Result};
use crate::models::modernbert::{Checkpoint, ModernBert};
use crate::ops::Operand;
use crate::program::{Capacity, Program};
use crate::weights::Residence;
use std::ops::Deref;
use std::sync::Arc;

/// The weights do not depend on it.
const ANY_CAPACITY: Capacity = Capacity { tokens: 1, sequences: 1 };

pub struct Model {
    checkpoint: Arc<Checkpoint>,
    pub(super) tokenizer: Option<Tokenizer>,
    pub operand: Operand,
    pub weights_size: usize,
    pub residence: Arc<Residence>,
}

impl Deref for Model {
    type Target = Checkpoint;

    fn deref(&self) -> &Checkpoint {
        &self.checkpoint
    }
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(
        folder: &Location,
        residence: Arc<Residence>,
        precision: Precision,
        with_tokenizer: bool,
    ) -> Result<Self> {
        let operand = Operand::of(match (residence.target, precision) {
            (Target::Cpu, Precision::Default) => Precision::F32,
            (Target::Cpu, Precision::F16 | Precision::Tf32 | Precision::Fp8) => {
                return Err(error!(
                    Unsupported,
                    "config.precision is {precision:?}, but the CPU runs F32, BF16 or INT8"
                ));
            }
            (_, Precision::Default) => Precision::F16,
            _ => precision,
        });
        let cancel = residence.loading.cancel;
        let checkpoint = Arc::new(cancel.around(|| Checkpoint::read(folder))?);
        let description = ModernBert { checkpoint: checkpoint.clone(), operand, capacity: ANY_CAPACITY };
        let weights_size = Program::record(&description, residence.target, None)?.weights_size;
        let open = || {
            Tokenizer::open(&checkpoint.encoder_folder, &checkpoint.tokenizer_config, checkpoint.sentence.lower_case)
        };
        Ok(Self {
            tokenizer: with_tokenizer.then(|| cancel.around(open)).transpose()?,
            checkpoint,
            operand,
            weights_size,
            residence,
        })
    }

    pub(super) fn description(&self, capacity: Capacity) -> ModernBert {
        ModernBert { checkpoint: self.checkpoint.clone(), operand: self.operand, capacity }
    }

    /// # Safety
    /// `weights` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        let program = Program::record(&self.description(ANY_CAPACITY), self.residence.target, Some(weights))?;
        // SAFETY: the caller's promise, and each of a program's jobs fills weights of its own.
        unsafe {
            self.residence.load(weights, 0, stream, |loader| {
                if let Device::Cuda(context) = loader.device {
                    self.operand.check_runs_on(&context.gpu)?;
                }
                program.load(loader)
            })
        }
    }
}
