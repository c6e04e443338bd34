//! A text encoder: an opened checkpoint with its tokenizer, and its weights once they are in the host's buffer.

use crate::checkpoint::{PromptTokenizer, names_folder};
use crate::cuda::Stream;
use crate::device::Target;
use crate::host::{Buffer, Location, LogLevel, Precision, Result, in_range};
use crate::models::checks::{in_file, require};
use crate::models::text_encoders::{Checkpoint, Encoder, Sizes, TextEncoder, open_tokenizer};
use crate::ops::{HalfType, Operand};
use crate::program::Program;
use crate::weights::Residence;
use std::sync::Arc;

/// What FLUX.1 was trained with.
const USUAL_T5_LENGTH: usize = 512;

pub struct TextModel {
    /// With the least capacity.
    pub encoder: Encoder,
    pub precision: Precision,
    tokenizer: Option<PromptTokenizer>,
    pub residence: Arc<Residence>,
    pub weights_size: usize,
}

/// Where a model's tokenizer is.
pub enum TokenizerPlace {
    None,
    WithTheModel,
    At(Location),
}

impl TextModel {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(
        path: &Location,
        kind: TextEncoder,
        tokenizer: TokenizerPlace,
        residence: Arc<Residence>,
        precision: Precision,
    ) -> Result<Self> {
        let (target, cancel) = (residence.target, residence.loading.cancel);
        let checkpoint = Arc::new(cancel.around(|| Checkpoint::open(path, kind))?);
        let precision = target.choose(precision, if checkpoint.is_fp8 { Precision::Fp8 } else { Precision::Bf16 })?;
        let activations = match target {
            Target::Cpu => Operand::F32,
            Target::Cuda(_) => {
                ensure!(
                    matches!(precision, Precision::Bf16 | Precision::Fp8),
                    Unsupported,
                    "config.precision is {precision:?}, but on CUDA the text encoders run in BF16 or FP8"
                );
                in_file(path.path(), || check_kernel_limits(&checkpoint.sizes))?;
                Operand::Half(HalfType::Bf16)
            }
        };
        let encoder = Encoder { checkpoint, activations, in_fp8: precision == Precision::Fp8, max_tokens: 1 };
        let weights_size = Program::record(&encoder, target, None)?.weights_size;
        let tokenizer = cancel.around(|| match &tokenizer {
            TokenizerPlace::None => Ok(None),
            TokenizerPlace::At(folder) => open_tokenizer(folder, kind).map(Some),
            TokenizerPlace::WithTheModel => {
                ensure!(
                    names_folder(path)?,
                    InvalidArgument,
                    "config.tokenizer_path is NULL, and {} is a single file; name the folder of {}'s tokenizer, or set \
                     config.load_tokenizer to 0",
                    path.display(),
                    kind.name()
                );
                open_tokenizer(path, kind).map(Some)
            }
        })?;
        Ok(Self { encoder, precision, tokenizer, residence, weights_size })
    }

    /// # Safety
    /// `weights` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        // SAFETY: the caller's promise, and `weights_size` is that of this description.
        unsafe { super::load(&self.encoder, &self.residence, weights, stream) }
    }

    pub fn kind(&self) -> TextEncoder {
        self.encoder.checkpoint.kind()
    }

    pub fn sizes(&self) -> Sizes {
        self.encoder.checkpoint.sizes
    }

    /// The length to which diffusers cuts and pads a prompt.
    pub fn usual_length(&self) -> usize {
        let (most, saved) = (self.sizes().max_length, self.tokenizer.as_ref().and_then(|own| own.max_length));
        if self.kind() == TextEncoder::T5 { USUAL_T5_LENGTH } else { saved.unwrap_or(most).max(2).min(most) }
    }

    pub fn tokenizer(&self, name: &str) -> Result<&PromptTokenizer> {
        let lacking = || error!(InvalidArgument, "{name} has no tokenizer; open it with load_tokenizer set to 1");
        self.tokenizer.as_ref().ok_or_else(lacking)
    }

    /// A named text's ids, cut and padded to a named length, and how many of them are not padding.
    pub fn tokenise(&self, text: (&str, &str), (name, length): (&str, i64)) -> Result<(Vec<i32>, usize)> {
        let (tokenizer, Sizes { max_length, vocabulary, .. }) = (self.tokenizer("model")?, self.sizes());
        let (mut ids, kind) = (vec![0; in_range(name, length, tokenizer.framing(), max_length)?], self.kind().name());
        let (count, is_cut) = tokenizer.fill(text, &mut ids)?;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(error!(
                BadFile,
                "{kind}'s tokenizer gives the id {id}, but the model has {vocabulary} tokens; use the files of one checkpoint"
            ));
        }
        if is_cut {
            self.residence
                .runtime
                .log(LogLevel::Warning, &format!("{kind} takes only the first {length} tokens of the prompt"));
        }
        Ok((ids, count))
    }
}

fn check_kernel_limits(&Sizes { hidden, mlp, heads, .. }: &Sizes) -> Result {
    require([32, 64, 128].contains(&heads.size), "a head's size", heads.size, "32, 64 or 128 on CUDA")?;
    require(hidden.is_multiple_of(8), "the hidden size", hidden, "a multiple of 8 on CUDA")?;
    require(mlp.is_multiple_of(8), "the MLP's size", mlp, "a multiple of 8 on CUDA")
}
