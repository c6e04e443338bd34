//! An opened checkpoint, and its weights once they are in the host's buffer.

use super::activation::Activation;
use super::architecture::Architecture;
use super::classifier::ClassifierConfig;
use super::head::Step;
use super::modules::Modules;
use super::sentence::Sentence;
use super::tensors::Tensors;
use super::{Head, Pooling, Task, cpu, cuda};
use crate::checkpoint::{Tokenizer, TokenizerConfig};
use crate::cuda::Stream;
use crate::device::{Device, Target};
use crate::host::error::{Error, Result};
use crate::host::memory::{Arena, Buffer};
use crate::host::precision::Precision;
use crate::ops::HalfType;
use crate::ops::operand::Operand;
use crate::weights::{Loaded, Residence};
use std::ffi::CString;
use std::path::Path;

pub struct Model {
    pub architecture: Architecture,
    pub sentence: Sentence,
    /// For each [`Task`], its head or the reason why there is none.
    pub(super) heads: [Result<Head>; 2],
    /// From logits to scores.
    pub score_activation: Activation,
    pub labels: Vec<CString>,
    pub(super) tokenizer: Option<Tokenizer>,
    /// `None` on the CPU.
    pub(super) operand: Option<Operand>,
    pub(super) tensors: Tensors,
    pub residence: Residence<()>,
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(folder: &Path, residence: Residence<()>, precision: Precision, with_tokenizer: bool) -> Result<Self> {
        let operand = match (residence.target, precision) {
            (Target::Cpu, Precision::Default | Precision::F32) => None,
            (Target::Cpu, _) => {
                return Err(error!(Unsupported, "precision is {precision:?}, but the CPU runs only F32"));
            }
            (_, Precision::F32) => Some(Operand::F32),
            (_, Precision::Tf32) => Some(Operand::Tf32),
            (_, Precision::Default | Precision::F16) => Some(Operand::Half(HalfType::F16)),
            (_, Precision::Bf16) => Some(Operand::Half(HalfType::Bf16)),
            (_, Precision::Int8) => Some(Operand::Int8),
            (_, Precision::Fp8) => Some(Operand::Fp8),
        };
        ensure!(
            folder.is_dir(),
            BadFile,
            "{} is not a folder; give the folder that holds config.json",
            folder.display()
        );
        let modules = Modules::read(folder)?;
        let architecture = Architecture::read(&modules.encoder_folder)?;
        if operand.is_some() {
            cuda::check_supported(&architecture)?;
        }
        let tokenizer_config = TokenizerConfig::read(&modules.encoder_folder)?;
        let sentence = Sentence::read(folder, &modules, &architecture, &tokenizer_config)?;
        let tensors = Tensors::open(&modules.encoder_folder, &architecture)?;
        let (heads, score_activation, labels) = read_heads(&modules, &architecture, &sentence, &tensors)?;
        let tokenizer = with_tokenizer.then(|| Tokenizer::open(&tokenizer_config, sentence.lower_case)).transpose()?;
        Ok(Self { architecture, sentence, heads, score_activation, labels, tokenizer, operand, tensors, residence })
    }

    pub fn head(&self, task: Task) -> Result<&Head> {
        self.heads[task as usize].as_ref().map_err(|why| Error { status: why.status, message: why.message.clone() })
    }

    /// The heads that there are.
    pub(super) fn heads(&self) -> impl Iterator<Item = &Head> {
        self.heads.iter().flatten()
    }

    /// Something for each step of each task's head.
    pub(super) fn for_each_step<T>(&self, mut make: impl FnMut(&Step) -> T) -> [Vec<T>; 2] {
        self.heads.each_ref().map(|head| head.iter().flat_map(|head| &head.steps).map(&mut make).collect())
    }

    /// Room for any head's rows, padded to multiples of 64 values. The first buffer starts as the head's input, and
    /// steps go from one to the other.
    pub(super) fn carve_head_rows(&self, arena: &mut Arena, tokens: usize, sequences: usize) -> [Buffer<f32>; 2] {
        let widest = |head: &Head| head.widths.iter().max().map_or(0, |width| width.next_multiple_of(64));
        let room = |head: &Head| head.rows(tokens, sequences) * widest(head);
        let second = self.heads().filter(|head| !head.steps.is_empty()).map(room).max();
        [self.heads().map(room).max(), second].map(|len| arena.take(len.unwrap_or(0)))
    }

    pub fn precision(&self) -> Precision {
        self.operand.map_or(Precision::F32, Operand::precision)
    }

    pub fn weights_size(&self) -> usize {
        match self.operand {
            None => Arena::measure(|arena| cpu::Weights::carve(arena, self)),
            Some(operand) => Arena::measure(|arena| cuda::Weights::carve(arena, self, operand)),
        }
    }

    /// # Safety
    /// `weights` must be [`Self::weights_size`] aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, weights: Buffer<u8>, stream: Stream) -> Result {
        let arena = &mut Arena::at(weights);
        // SAFETY: the caller's promise; the pieces come from the layout that gave the size.
        unsafe {
            self.residence.load(weights, stream, |loader| match (self.operand, loader.device) {
                (Some(operand), Device::Cuda(context)) => {
                    operand.check_runs_on(&context.gpu)?;
                    cuda::Weights::carve(arena, self, operand).load(self, loader)
                }
                _ => cpu::Weights::carve(arena, self).load(self, loader),
            })
        }
    }

    pub(super) fn loaded(&self) -> Result<&Loaded<()>> {
        self.residence
            .loaded()
            .ok_or_else(|| error!(InvalidArgument, "config.model has no weights yet; call mbert_model_load"))
    }
}

/// The heads, with the activation and the names of the scores. A folder that sentence-transformers would embed with
/// opens even if its classifier is not supported; asking for scores then says why.
fn read_heads(
    modules: &Modules,
    architecture: &Architecture,
    sentence: &Sentence,
    tensors: &Tensors,
) -> Result<([Result<Head>; 2], Activation, Vec<CString>)> {
    let is_reranker = || Err(error!(Unsupported, "the checkpoint is a reranker and gives no vectors; ask for scores"));
    let (mut embedding, scoring) = match modules.head(architecture.hidden)? {
        Some((Task::Embed, head)) => (Ok(head), None),
        Some((Task::Score, head)) => (is_reranker(), Some(head)),
        None if modules.listed => (is_reranker(), None),
        None => (Ok(Head::new(architecture.hidden, vec![Pooling::Mean])), None),
    };
    if let (Ok(head), Some(kept)) = (&mut embedding, sentence.truncate_dim) {
        head.dimension = head.dimension.min(kept);
    }
    let scores = ClassifierConfig::read(&modules.encoder_folder).and_then(|config| {
        let head = scoring.map_or_else(|| config.head(architecture, tensors), Ok)?;
        let activation = sentence.score_activation.map_or_else(|| config.score_activation(&head), Ok)?;
        Ok((config.labels(head.width()), activation, head))
    });
    match scores {
        Ok((labels, activation, head)) => Ok(([embedding, Ok(head)], activation, labels)),
        Err(why) if embedding.is_ok() => Ok(([embedding, Err(why)], Activation::Identity, vec![])),
        Err(why) => Err(why),
    }
}
