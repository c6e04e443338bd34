//! FLUX.1's transformer: the whole of it over loaded weights, and its blocks over the host's.

pub mod checkpoint;
mod single_stream;

pub use single_stream::*;

use crate::device::Target;
use crate::host::{Buffer, Precision, Result};
use crate::program::Program;
use crate::weights::Source;
use std::sync::Arc;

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
    /// A recording that gives the size of the weights, and loads them.
    pub fn program(&self, _target: Target, _weights: Option<Buffer<u8>>) -> Result<Program> {
        Err(error!(Unsupported, "this build cannot run a whole FLUX model"))
    }
}
