//! An opened checkpoint, and its weights once they are in the host's buffer.

use super::architecture::Architecture;
use super::sentence::{Modules, Sentence};
use super::tensors::Tensors;
use super::{cpu, cuda};
use crate::checkpoint::Tokenizer;
use crate::cuda::Stream;
use crate::device::{Device, Precision, Target};
use crate::error::Result;
use crate::memory::{Arena, Buffer};
use crate::ops::HalfType;
use std::path::Path;
use std::sync::OnceLock;

pub struct Model {
    pub architecture: Architecture,
    pub sentence: Sentence,
    pub(super) tokenizer: Option<Tokenizer>,
    /// `None` on the CPU.
    pub(super) half: Option<HalfType>,
    tensors: Tensors,
    pub target: Target,
    loaded: OnceLock<Loaded>,
}

pub(super) struct Loaded {
    pub device: Device,
    pub weights: Buffer<u8>,
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(folder: &Path, target: Target, precision: Precision, with_tokenizer: bool) -> Result<Self> {
        let half = match (target, precision) {
            (Target::Cpu, Precision::Default | Precision::F32) => None,
            (Target::Cuda(_), Precision::Default | Precision::F16) => Some(HalfType::F16),
            (Target::Cuda(_), Precision::Bf16) => Some(HalfType::Bf16),
            (Target::Cpu, _) => {
                return Err(error!(Unsupported, "precision is {precision:?}, but the CPU runs only F32"));
            }
            (Target::Cuda(_), _) => {
                return Err(error!(Unsupported, "precision is {precision:?}, but CUDA runs only F16 and Bf16"));
            }
        };
        ensure!(
            folder.is_dir(),
            BadFile,
            "{} is not a folder; give the folder that holds config.json",
            folder.display()
        );
        let modules = Modules::read(folder)?;
        let architecture = Architecture::read(&modules.encoder_folder)?;
        if half.is_some() {
            cuda::check_supported(&architecture)?;
        }
        let sentence = Sentence::read(folder, &modules, &architecture)?;
        let tensors = Tensors::open(&modules.encoder_folder, &architecture)?;
        let tokenizer = with_tokenizer
            .then(|| Tokenizer::open(&modules.encoder_folder.join("tokenizer.json"), sentence.lower_case))
            .transpose()?;
        Ok(Self { architecture, sentence, tokenizer, half, tensors, target, loaded: OnceLock::new() })
    }

    pub fn precision(&self) -> Precision {
        self.half.map_or(Precision::F32, HalfType::precision)
    }

    pub fn weights_size(&self) -> usize {
        match self.half {
            None => Arena::measure(|arena| cpu::Weights::carve(arena, &self.architecture)),
            Some(_) => Arena::measure(|arena| cuda::Weights::carve(arena, &self.architecture)),
        }
    }

    /// # Safety
    /// `weights` must be [`Self::weights_size`] aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        ensure!(
            self.loaded.get().is_none(),
            InvalidArgument,
            "model is already loaded; open another for a second copy"
        );
        let device = Device::open(self.target)?;
        device.check_can_wait(stream)?;
        device.check_buffers(&[("weights", weights)], stream)?;
        let (arena, architecture) = (&mut Arena::at(weights), &self.architecture);
        // SAFETY: the caller's promise; the pieces come from the layout that gave the size.
        unsafe {
            match self.half {
                None => cpu::Weights::carve(arena, architecture).load(&self.tensors, architecture)?,
                Some(half) => {
                    cuda::Weights::carve(arena, architecture).load(
                        &self.tensors,
                        architecture,
                        half,
                        &device,
                        stream,
                    )?;
                }
            }
        }
        self.loaded.get_or_init(|| Loaded { device, weights });
        Ok(())
    }

    pub(super) fn loaded(&self) -> Result<&Loaded> {
        self.loaded
            .get()
            .ok_or_else(|| error!(InvalidArgument, "config.model has no weights yet; call mbert_model_load"))
    }
}
