//! FLUX.1's transformer: the whole of it over loaded weights, and its blocks over the host's.

pub mod blocks;
pub mod checkpoint;
mod scheduler;
mod single_stream;
pub mod transformer;
pub mod vae;

pub use scheduler::Scheduler;
pub use single_stream::*;

use crate::host::Precision;
use crate::weights::Source;
use std::sync::Arc;
use transformer::Transformer;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub hidden: usize,
    pub mlp: usize,
    pub double_blocks: usize,
    pub single_blocks: usize,
    /// The values of an image token as it enters, and as it leaves.
    pub input: usize,
    pub output: usize,
    /// The widths of T5's output and of CLIP's pooled vector.
    pub text: usize,
    pub pooled: usize,
    pub has_guidance: bool,
}

/// An open checkpoint, and how much of it is to be loaded.
#[derive(Clone)]
pub struct Model {
    pub sizes: Sizes,
    /// Under BFL's names.
    pub source: Arc<dyn Source>,
    /// FP8 is that of the matrices in blocks and modulations. The rest is then bf16.
    pub precision: Precision,
    /// With the embedders of image and text, and the final layer.
    pub has_blocks: bool,
    /// With the embedders of time, guidance and the pooled vector.
    pub has_modulations: bool,
}

impl Model {
    /// Its recording gives the size of the weights, and loads them.
    pub fn least_transformer(&self) -> Transformer {
        Transformer { model: self.clone(), text_tokens: 1, image_tokens: 1, widen_fp8: false, attention_8bit: false }
    }
}
