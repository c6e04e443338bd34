//! An opened checkpoint, and its weights once they are in the host's buffer.

use super::Text;
use super::kernel_limits::check_for_cuda;
use crate::checkpoint::{Generation, Gguf, Vocabulary};
use crate::cuda::Stream;
use crate::device::Target;
use crate::host::{Buffer, Cancel, Location, Precision, Result};
use crate::models::lm::{Architecture, Checkpoint, Decoder};
use crate::ops::Operand;
use crate::ops::contexts::SlotLayout;
use crate::ops::linear::Arithmetic;
use crate::program::{Capacity, Program};
use crate::weights::{Loader, Residence};
use std::sync::{Arc, OnceLock};
use xxhash_rust::xxh3::xxh3_128;

/// The weights do not depend on it.
const ANY_CAPACITY: Capacity = Capacity { tokens: 1, sequences: 1 };

pub struct Model {
    checkpoint: Arc<Checkpoint>,
    pub architecture: Arc<Architecture>,
    pub text: Option<Text>,
    pub generation: Generation,
    /// Of the activations and the KV cache.
    pub precision: Precision,
    pub arithmetic: Arithmetic,
    pub weights_size: usize,
    pub residence: Arc<Residence>,
    /// Of the checkpoint's tensors and constants, and of whether loading rounds them to 8 bits. So it is the same on
    /// every device. Loading sets it.
    pub digest: OnceLock<u128>,
    /// Whether it loads the checkpoint's multi-token head. That has a digest of its own.
    pub has_head: bool,
    pub head_digest: OnceLock<u128>,
}

fn choose_arithmetic(checkpoint: &Checkpoint, is_for_cuda: bool, precision: Precision) -> Result<Arithmetic> {
    let (activations, inputs) = match (is_for_cuda, precision) {
        (true, Precision::Default | Precision::Int8) => (checkpoint.half(), checkpoint.half()),
        (true, _) => (precision, precision),
        (false, Precision::Default) if checkpoint.has_blocks() => (Precision::F32, Precision::Int8),
        (false, Precision::Default) => (Precision::F32, Precision::F32),
        (false, Precision::F16) => {
            return Err(error!(Unsupported, "config.precision is F16, but the CPU runs F32, BF16 or INT8"));
        }
        (false, _) => (Precision::F32, precision),
    };
    Ok(Arithmetic { activations: Operand::of(activations), inputs, quantises: precision == Precision::Int8 })
}

type Parts = (Checkpoint, Option<Text>, Generation);

fn read_folder(
    folder: &Location,
    check: fn(&Architecture) -> Result,
    with_tokenizer: bool,
    cancel: Cancel,
) -> Result<Parts> {
    Gguf::refuse_folder_of_files(folder)?;
    let checkpoint = Checkpoint::read(folder, check)?;
    let text = with_tokenizer.then(|| cancel.around(|| Text::open(folder))).transpose()?;
    let generation = Generation::read(folder, checkpoint.architecture.vocabulary, end_tokens(&text))?;
    Ok((checkpoint, text, generation))
}

fn read_gguf(
    path: &Location,
    check: fn(&Architecture) -> Result,
    with_tokenizer: bool,
    cancel: Cancel,
) -> Result<Parts> {
    let Gguf { keys, tensors } = Gguf::open(path)?;
    let checkpoint = Checkpoint::of_gguf(&keys, tensors, check)?;
    let text =
        (with_tokenizer && Vocabulary::is_in(&keys)).then(|| cancel.around(|| Text::of_gguf(&keys))).transpose()?;
    let generation = Generation::of_gguf(&keys, checkpoint.architecture.vocabulary, end_tokens(&text))?;
    Ok((checkpoint, text, generation))
}

fn end_tokens(text: &Option<Text>) -> &[u32] {
    text.as_ref().map_or(&[], |text| &text.end_tokens)
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU. Unless `with_head` says, any multi-token head
    /// is taken.
    pub fn open(
        path: &Location,
        residence: Arc<Residence>,
        precision: Precision,
        with_tokenizer: bool,
        with_head: Option<bool>,
    ) -> Result<Self> {
        let is_for_cuda = !matches!(residence.target, Target::Cpu);
        ensure!(
            !is_for_cuda || precision != Precision::F32,
            Unsupported,
            "config.precision is F32, but on CUDA a language model runs in F16, BF16 or INT8"
        );
        let check = if is_for_cuda { check_for_cuda } else { |_: &Architecture| Ok(()) };
        let read = if Gguf::is_named_by(path)? { read_gguf } else { read_folder };
        let cancel = residence.loading.cancel;
        let (checkpoint, text, generation) = cancel.around(|| read(path, check, with_tokenizer, cancel))?;
        let checkpoint = Arc::new(checkpoint);
        let has_head = with_head.unwrap_or_else(|| checkpoint.has_multi_token_head());
        ensure!(
            !has_head || checkpoint.has_multi_token_head(),
            Unsupported,
            "config.multi_token_head is 1, but {} has no multi-token head of Qwen3.5 (the tensors mtp.*); set it to 0, \
             and draft by lookup",
            path.display()
        );
        let arithmetic = choose_arithmetic(&checkpoint, is_for_cuda, precision)?;
        let mut model = Self {
            generation,
            text,
            architecture: checkpoint.architecture.clone(),
            precision: arithmetic.activations.precision(),
            arithmetic,
            weights_size: 0,
            digest: OnceLock::new(),
            has_head,
            head_digest: OnceLock::new(),
            checkpoint,
            residence,
        };
        model.weights_size = model.record(None)?.weights_size;
        Ok(model)
    }

    /// The one to report: INT8 if loading or the products round to 8 bits.
    pub fn precision_in_use(&self) -> Precision {
        let Arithmetic { inputs, quantises, .. } = self.arithmetic;
        if quantises { Precision::Int8 } else { inputs }
    }

    /// The ids below this exist in the tokenizer.
    pub fn drawable(&self) -> usize {
        self.text.as_ref().map_or(usize::MAX, |text| text.id_count).clamp(1, self.architecture.vocabulary)
    }

    pub fn slot_layout(&self, context: usize) -> SlotLayout {
        let layout = self.architecture.slot_layout(context, self.precision.bytes());
        if self.has_head { layout.with_multi_token_head(self.architecture.width) } else { layout }
    }

    pub(super) fn description(&self, capacity: Capacity, context: usize) -> Decoder {
        let (checkpoint, arithmetic) = (self.checkpoint.clone(), self.arithmetic);
        Decoder {
            checkpoint,
            arithmetic,
            capacity,
            layout: self.slot_layout(context),
            drawable: self.drawable(),
            window: 1,
        }
    }

    fn record(&self, weights: Option<Buffer<u8>>) -> Result<Program> {
        Program::record(&self.description(ANY_CAPACITY, 1), self.residence.target, weights)
    }

    /// # Safety
    /// `weights` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        let program = self.record(Some(weights))?;
        let (tensors, head) = (&self.checkpoint.tensors, self.checkpoint.head_tensors().filter(|_| self.has_head));
        let digested = self.checkpoint.used_tensors().chain(head).map(|name| tensors.stored_bytes(&name));
        let digested = digested.sum::<Result<usize>>()?;
        // SAFETY: the caller's promise, and each of a program's jobs fills weights of its own.
        unsafe {
            self.residence.load(weights, digested, stream, |loader| {
                program.load(loader)?;
                if self.has_head {
                    let digest = self.digest_tensors(self.checkpoint.head_tensors(), loader)?;
                    self.head_digest.get_or_init(|| digest);
                }
                let digest = self.digest_tensors(self.checkpoint.used_tensors(), loader)?;
                let constants = xxh3_128(bytemuck::cast_slice(&self.architecture.constants()));
                let is_rounded = self.arithmetic.quantises && self.checkpoint.has_plain_matrices();
                self.digest.get_or_init(|| digest ^ constants ^ if is_rounded { xxh3_128(b"Q8_0") } else { 0 });
                Ok(())
            })
        }
    }

    /// Reads them once more: saved slots fix the digest's pieces, and loading has other ones, in other orders.
    fn digest_tensors(&self, names: impl Iterator<Item = String>, loader: &Loader) -> Result<u128> {
        let (tensors, names, mut pieces) = (&self.checkpoint.tensors, Vec::from_iter(names), Vec::new());
        for name in &names {
            pieces.extend(tensors.digest_pieces(name)?.into_iter().map(|piece| (name, piece)));
        }
        let parts = loader
            .each(&pieces, |(name, piece)| loader.advance(piece.len()).and_then(|()| tensors.digest(name, piece)))?;
        Ok(parts.into_iter().fold(0, u128::wrapping_add))
    }
}
