//! What follows the encoder: pooling, then a chain of small layers, to a vector or to logits.

use super::Pooling;
use super::activation::Activation;
use super::tensors::Affine;
use crate::host::error::{Result, in_range};

/// A checkpoint has a head for one of these, or for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Embed = 0,
    Score = 1,
}

pub enum Step {
    /// activation(linear(x)) + shortcut(x)
    Dense {
        linear: Affine,
        activation: Activation,
        shortcut: Shortcut,
    },
    LayerNorm {
        norm: Affine,
        epsilon: f32,
    },
    Normalise,
}

pub enum Shortcut {
    None,
    Identity,
    Projected(Affine),
}

impl Step {
    /// The step's own weights, then its shortcut's.
    pub fn tensors(&self) -> Vec<&Affine> {
        match self {
            Self::Dense { linear, shortcut: Shortcut::Projected(projection), .. } => vec![linear, projection],
            Self::Dense { linear: only, .. } | Self::LayerNorm { norm: only, .. } => vec![only],
            Self::Normalise => vec![],
        }
    }
}

pub struct Head {
    /// Their results are joined in this order. With none, the steps run on every token.
    pub poolings: Vec<Pooling>,
    /// Whether pooling counts a prompt's tokens.
    pub pools_prompt: bool,
    pub steps: Vec<Step>,
    /// Before each step, and after the last.
    pub widths: Vec<usize>,
    /// Whether the result is then scaled to unit length.
    pub normalise: bool,
    /// How many of its values are then kept.
    pub dimension: usize,
}

/// How one call uses a head.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// [`Pooling::Checkpoint`], or what replaces the head's only mode.
    pooling: Pooling,
    /// How many leading tokens pooling leaves out.
    pub skip: usize,
    /// How many values of each row are kept.
    pub dimension: usize,
    /// Rows are divided by the length of their first so many values, if any.
    pub measured: usize,
}

impl Head {
    pub fn new(hidden: usize, poolings: Vec<Pooling>) -> Self {
        let width = hidden * poolings.len().max(1);
        Self { poolings, pools_prompt: true, steps: vec![], widths: vec![width], normalise: false, dimension: width }
    }

    pub fn push(&mut self, step: Step) {
        self.dimension = step.tensors().first().map_or(self.width(), |tensor| tensor.outputs);
        self.widths.push(self.dimension);
        self.steps.push(step);
    }

    /// Of the last step's result.
    pub fn width(&self) -> usize {
        self.widths[self.steps.len()]
    }

    pub fn is_per_token(&self) -> bool {
        self.poolings.is_empty()
    }

    /// How many rows a batch gives.
    pub fn rows(&self, tokens: usize, sequences: usize) -> usize {
        if self.is_per_token() { tokens } else { sequences }
    }

    /// Each `None` is the checkpoint's choice. As in sentence-transformers, its own scaling comes before the cut, and
    /// one that the call asks for comes after.
    pub fn summary(&self, pooling: Pooling, normalise: Option<bool>, dimension: Option<i32>) -> Result<Summary> {
        ensure!(
            pooling == Pooling::Checkpoint || self.poolings.len() == 1,
            InvalidArgument,
            "args.pooling is {pooling:?}, but the checkpoint joins {:?}; leave the choice to it",
            self.poolings
        );
        let dimension =
            dimension.map_or(Ok(self.dimension), |given| in_range("args.dimension", given, 1, self.width()))?;
        let measured = match normalise {
            Some(true) => dimension,
            None if self.normalise => self.width(),
            _ => 0,
        };
        Ok(Summary { pooling, skip: 0, dimension, measured })
    }

    /// The summary that changes nothing.
    pub fn as_saved(&self) -> Summary {
        self.summary(Pooling::Checkpoint, None, None).expect("the checkpoint's own choices are valid")
    }

    pub fn poolings_for(&self, summary: Summary) -> impl Iterator<Item = Pooling> {
        self.poolings.iter().map(move |&own| if summary.pooling == Pooling::Checkpoint { own } else { summary.pooling })
    }
}
