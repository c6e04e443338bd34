//! What follows the encoder: pooling, then a chain of small layers, to a vector or to logits.

use crate::host::{Result, in_range};
use crate::ops::Activation;
use crate::ops::norm::LayerNorm;
use crate::ops::pool::{Pooling, Summary};
use crate::weights::Affine;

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
    LayerNorm(LayerNorm),
    Normalise,
}

pub enum Shortcut {
    None,
    Identity,
    Projected(Affine),
}

pub struct Head {
    /// Their results are joined in this order. With none, the steps run on every token.
    pub poolings: Vec<Pooling>,
    /// Whether pooling counts a prompt's tokens.
    pub pools_prompt: bool,
    pub steps: Vec<Step>,
    /// Of the last step's result.
    pub width: usize,
    /// Whether the result is then scaled to unit length.
    pub normalise: bool,
    /// How many of its values are then kept.
    pub dimension: usize,
}

impl Head {
    pub fn new(hidden: usize, poolings: Vec<Pooling>) -> Self {
        let width = hidden * poolings.len().max(1);
        Self { poolings, pools_prompt: true, steps: vec![], width, normalise: false, dimension: width }
    }

    pub fn push(&mut self, step: Step) {
        if let Step::Dense { linear, .. } = &step {
            self.width = linear.outputs;
        }
        self.dimension = self.width;
        self.steps.push(step);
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
            dimension.map_or(Ok(self.dimension), |given| in_range("args.dimension", given, 1, self.width))?;
        let measured = match normalise {
            Some(true) => dimension,
            None if self.normalise => self.width,
            _ => 0,
        };
        Ok(Summary { pooling, skip: 0, dimension, measured })
    }

    /// The summary that changes nothing.
    pub fn as_saved(&self) -> Summary {
        self.summary(Pooling::Checkpoint, None, None).expect("the checkpoint's own choices are valid")
    }
}
