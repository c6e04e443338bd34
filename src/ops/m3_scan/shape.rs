//! The sizes that Mamba-3's operations are made for, and what follows from them. kernels/m3_scan/layer.cuh states the
//! same layouts.

use crate::ops::linear::product::padded;
use serde::{Deserialize, Serialize};

/// The function that makes the size of A from its raw value. No official checkpoint says which it has.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// 1 + v from zero up, and 1 / (1 - v) below: the authors' since June 2026, and mamba-rs's.
    HeavyTail = 1,
    /// As in mamba-ssm 2.3.2 and flash-linear-attention.
    Softplus = 2,
}

/// The fields are those of `m3_shape`, and their names are part of the stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub hidden_size: usize,
    pub layers: usize,
    pub inner_size: usize,
    pub head_size: usize,
    pub state_size: usize,
    pub groups: usize,
    pub rope_fraction: f32,
    pub a_activation: Activation,
    pub a_floor: f32,
    pub output_norm: bool,
    pub mlp_size: usize,
    pub vocabulary_size: usize,
    pub input_size: usize,
    pub logits_size: usize,
    pub tie_embeddings: bool,
    pub norm_epsilon: f32,
    pub mixer_epsilon: f32,
}

/// Where the parts of a row of the input projection start. z is first.
pub struct Columns {
    pub x: usize,
    /// B of every group, and then C.
    pub keys: [usize; 2],
    pub dt: usize,
    pub a: usize,
    pub trap: usize,
    pub theta: usize,
    pub end: usize,
}

impl Shape {
    pub fn heads(&self) -> usize {
        self.inner_size / self.head_size
    }

    /// How many pairs of keys rotate.
    pub fn angles(&self) -> usize {
        (self.state_size as f32 * self.rope_fraction) as usize / 2
    }

    pub fn columns(&self) -> Columns {
        let (b, keys, heads) = (2 * self.inner_size, self.groups * self.state_size, self.heads());
        let (dt, theta) = (b + 2 * keys, b + 2 * keys + 3 * heads);
        Columns {
            x: self.inner_size,
            keys: [b, b + keys],
            dt,
            a: dt + heads,
            trap: dt + 2 * heads,
            theta,
            end: theta + self.angles(),
        }
    }

    /// The values between the rows of the input projection's result.
    pub fn row(&self) -> usize {
        padded(self.columns().end)
    }

    /// The values of one head in each piece of a layer's state: S, v, k and the angles. A piece has all heads together.
    pub fn state_pieces(&self) -> [usize; 4] {
        [self.head_size * self.state_size, self.head_size, self.state_size, self.angles()]
    }

    /// The values between the layers of a slot.
    pub fn layer_state(&self) -> usize {
        (self.heads() * self.state_pieces().iter().sum::<usize>()).next_multiple_of(4)
    }

    pub fn slot(&self) -> usize {
        self.layers * self.layer_state()
    }

    /// The width of a token's features, where the model takes any.
    pub fn features(&self) -> usize {
        if self.input_size > 0 { self.input_size } else { self.hidden_size }
    }

    /// The width of the model's last result.
    pub fn outputs(&self) -> usize {
        if self.logits_size > 0 { self.logits_size } else { self.hidden_size }
    }
}
