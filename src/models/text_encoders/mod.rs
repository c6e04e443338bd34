//! FLUX.1's text encoders: CLIP's text model and T5's encoder. A call takes one sequence, and attends to its padding.

mod clip;
mod files;
mod t5;

pub use files::open_tokenizer;

use crate::checkpoint::TensorFile;
use crate::host::{Location, Result};
use crate::models::checks::{one_of, size};
use crate::ops::attention::Heads;
use crate::ops::linear::{Curve, Layer};
use crate::ops::{Activation, Operand, Per, Tensor};
use crate::program::{Builder, Capacity, Description, Value};
use crate::weights::{Affine, Modules};
use files::Stored;
use std::sync::Arc;

pub const IDS: Value<i32> = Value::of_host("ids");
/// A row for each token.
pub const STATES: Value<f32> = Value::of_host("hidden states");
/// Only CLIP has it.
pub const POOLED: Value<f32> = Value::of_host("pooled");
pub const STATUS: Value<u32> = Value::of_host("status");

/// The most tokens of a call.
pub const LONGEST: usize = 8192;

/// One of FLUX.1's two text encoders.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextEncoder {
    /// CLIP-L's text model, which gives the pooled vector.
    Clip = 1,
    /// T5's encoder, which gives the text's tokens.
    T5 = 2,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub hidden: usize,
    pub mlp: usize,
    pub layers: usize,
    pub heads: Heads,
    pub vocabulary: usize,
    pub max_length: usize,
}

enum Settings {
    Clip(clip::Settings),
    T5(t5::Settings),
}

pub struct Checkpoint {
    file: Arc<TensorFile>,
    /// Of the encoder's tensors.
    prefix: &'static str,
    pub sizes: Sizes,
    settings: Settings,
    /// Whether its matrices are in e4m3.
    pub is_fp8: bool,
}

impl Checkpoint {
    pub fn open(path: &Location, kind: TextEncoder) -> Result<Self> {
        let stored = Stored::open(path, kind)?;
        let (sizes, settings, matrix) = match kind {
            TextEncoder::Clip => clip::read(&stored).map(|(sizes, own)| (sizes, Settings::Clip(own), clip::MATRIX))?,
            TextEncoder::T5 => t5::read(&stored).map(|(sizes, own)| (sizes, Settings::T5(own), t5::MATRIX))?,
        };
        let Stored { file, prefix, .. } = stored;
        let is_fp8 = file.dtype(&format!("{prefix}{matrix}"))? == Some(safetensors::Dtype::F8_E4M3);
        Ok(Self { file: file.into(), prefix, sizes, settings, is_fp8 })
    }

    pub fn kind(&self) -> TextEncoder {
        if matches!(self.settings, Settings::Clip(_)) { TextEncoder::Clip } else { TextEncoder::T5 }
    }
}

impl Sizes {
    fn checked(self) -> Result<Self> {
        size("the hidden size", self.hidden, 16384)?;
        size("the MLP's size", self.mlp, 65536)?;
        size("the number of heads", self.heads.count, 256)?;
        size("a head's size", self.heads.size, 256)?;
        size("the vocabulary's size", self.vocabulary, 1 << 20)?;
        size("the number of positions", self.max_length, LONGEST).map(|_| self)
    }
}

#[derive(Clone)]
pub struct Encoder {
    pub checkpoint: Arc<Checkpoint>,
    /// Of the rows between operations. The residual stream is always f32.
    pub activations: Operand,
    /// Whether the layers' matrices are held in FP8.
    pub in_fp8: bool,
    pub max_tokens: usize,
}

impl Description for Encoder {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: self.max_tokens, sequences: 1 }
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let Checkpoint { file, prefix, settings, .. } = &*self.checkpoint;
        let w = Modules::new(file, prefix);
        let layers = match settings {
            Settings::Clip(settings) => settings.describe(b, self, &w).map(|()| clip::LAYERS)?,
            Settings::T5(settings) => settings.describe(b, self, &w).map(|()| t5::LAYERS)?,
        };
        // The file may hold other models too. GGUF's names that are left over start with "enc.".
        let layers = format!("{prefix}{layers}");
        w.check_all_are_used(|name| !name.starts_with(&layers) && !name.starts_with("enc."))?;
        w.check_none_is_left_out()
    }
}

impl Encoder {
    /// These modules, each of this shape, one below the other.
    fn layer(&self, b: &mut Builder, w: &Modules, names: &[&str], shape: [usize; 2]) -> Result<Layer> {
        let has_bias = self.checkpoint.kind() == TextEncoder::Clip;
        let parts = names.iter().map(|name| w.get(name, &shape, has_bias)).collect::<Result<Vec<Affine>>>()?;
        Ok(b.layer(parts, self.activations, self.in_fp8))
    }

    fn states(&self) -> Tensor {
        Tensor::dense(STATES.cast(), Per::Token, self.checkpoint.sizes.hidden, Operand::F32)
    }
}

/// By transformers' name.
fn curve(field: &str, name: &str) -> Result<Curve> {
    let known = [
        ("quick_gelu", Curve::QUICK_GELU),
        ("gelu", Curve::of(Activation::Gelu)),
        ("gelu_new", Curve::of(Activation::GeluTanh)),
        ("gelu_pytorch_tanh", Curve::of(Activation::GeluTanh)),
        ("relu", Curve::of(Activation::Relu)),
        ("silu", Curve::of(Activation::Silu)),
    ];
    one_of(field, name, Some(name), &known)
}
